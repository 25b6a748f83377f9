"""Features for each place in an image, from any backbone that has a map."""

from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models import RegNet, ResNet, ShuffleNetV2

from common.errors import UsageError
from moco.config.spec import EncoderSpec
from moco.models.backbones import MISFITS, ConvNet, Headed, accepts, patch_side
from moco.models.heads import get_head
from moco.models.transformers import ImageFeatures
from moco.models.vit import VisionTransformer

_LAST_STAGES = {
    ResNet: ("layer3", "layer4"),
    RegNet: ("trunk_output.block3", "trunk_output.block4"),
    ShuffleNetV2: ("stage3", "conv5"),
    ConvNet: ("features.5", "features.8"),
}


class Encoded(NamedTuple):
    pooled: Tensor  # [N, D]
    patches: Tensor  # [N, h, w, D'], over all of each image


class WithPatches(nn.Module):
    """A ViT's patch tokens; or the last two stages, side by side at the finer one's stride.

    Images of any height and width are resized to whole patches, or to the one size that the backbone takes.
    """

    def __init__(self, backbone: nn.Module, spec: EncoderSpec) -> None:
        super().__init__()
        self.backbone = backbone
        self.size = size = spec.image_size
        channels = spec.image_shape[0]
        try:
            with torch.no_grad():
                if isinstance(body := getattr(backbone, "body", None), ImageFeatures):
                    body.check_maps((channels, size, size))
                maps = self._maps(torch.zeros(1, channels, size, size))[1]
        except MISFITS as error:
            raise UsageError(f"the output of {spec.arch} can't be laid out as patches: {error}") from None
        sides = [each.shape[2] for each in maps]
        finer = [number for number, side in enumerate(sides) if side > sides[-1]]
        self.stages = [0, 1] if type(backbone) in _LAST_STAGES else [*finer[-1:], len(maps) - 1]
        # A network that cuts its image into patches would drop what is left over.
        patch = patch_side(backbone)
        self.step = patch * max(1, round(size // patch / sides[-1])) if patch > 1 else 1
        self.whole_step = self.step if patch > 1 else 32  # sides that are multiples of this are covered evenly
        whole = size + -size % self.step
        self.is_fixed = not accepts(backbone, (channels, whole, whole + max(self.step, 32 // self.step * self.step)))
        self.train(backbone.training)

    def forward(self, images: Tensor) -> Encoded:
        if self.is_fixed:
            images = F.interpolate(images, (self.size, self.size), mode="bilinear", antialias=True)
        elif self.step > 1:
            whole = [(side + self.step - 1) // self.step * self.step for side in images.shape[2:]]
            images = F.interpolate(images, whole, mode="bilinear")
        pooled, maps = self._maps(images)
        finest, *coarser = (maps[number] for number in self.stages)
        resized = (F.interpolate(each, finest.shape[2:], mode="bilinear") for each in coarser)
        # In its place, the head holds the metric or nothing.
        return Encoded(get_head(self.backbone)(pooled), torch.cat([finest, *resized], 1).permute(0, 2, 3, 1))

    def _maps(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The pooled features, and [N, D, h, w] of at least the last two stages."""
        network: Any = self.backbone.body if isinstance(self.backbone, Headed) else self.backbone
        if isinstance(network, VisionTransformer):
            tokens, grid = network.tokens(images)
            tokens = network.norm(tokens)
            return tokens[:, 0], [tokens[:, 1:].mT.unflatten(2, grid)]
        if isinstance(network, ImageFeatures):
            return network.with_maps(images, self.size)
        if hasattr(network, "forward_intermediates"):  # timm's
            last, maps = network.forward_intermediates(images, indices=2, norm=True)
            return network.forward_head(last).flatten(1), maps
        if type(network) not in _LAST_STAGES:
            raise UsageError("this backbone shows no map for patches: it needs timm's forward_intermediates")
        maps = []
        with ExitStack() as hooks:
            for name in _LAST_STAGES[type(network)]:
                stage = network.get_submodule(name)
                hooks.enter_context(stage.register_forward_hook(lambda _, __, output: maps.append(output)))
            return network(images).flatten(1), maps
