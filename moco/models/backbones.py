"""The networks that can be trained. Each ends in one linear layer, its head; what comes before is the backbone."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torchvision
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from common import dist, hardware, torch_private
from common.errors import UsageError
from common.extras import require
from common.options import did_you_mean
from moco.config.options import CUSTOM, VIT_PATCHES, VIT_WIDTHS, InputOptions
from moco.models import transformers
from moco.models.bands import take_channels
from moco.models.heads import get_head, without_head
from moco.models.norm import running_statistics
from moco.models.transformers import HUGGING_FACE
from moco.models.vit import VisionTransformer

_FAMILIES = ("resnet", "resnext", "wide_resnet", "regnet", "shufflenet")
VIT_HEADS = 12  # also in ViT-S, where timm has 6
NAMES = (
    *(name for name in torchvision.models.list_models(torchvision.models) if name.startswith(_FAMILIES)),
    *VIT_WIDTHS,
    "convnet",
)
TIMM = "timm/"


@dataclass(frozen=True)
class Architecture:
    arch: str
    stem: str = "standard"
    image_size: int = 224
    vit_heads: int | None = None
    custom: nn.Module | None = None  # a user's own backbone, for the arch "custom"
    channels: int = 3
    vit_patch: int | None = None
    stem_padding: int | None = None

    def __post_init__(self) -> None:
        if self.arch == CUSTOM and self.custom is None:
            raise UsageError("this run has a backbone of your own: use it from Python, and pass that as `backbone`")
        if self.arch not in (*NAMES, CUSTOM) and not self.arch.startswith((TIMM, HUGGING_FACE)):
            hint = did_you_mean(self.arch, NAMES) or f"; choose from {', '.join(NAMES)}"
            raise UsageError(f"--arch {self.arch} is not known{hint}")
        if self.arch in VIT_WIDTHS and self.image_size % self.patch:
            raise UsageError(f"--image-size {self.image_size} is no multiple of {self.arch}'s {self.patch} px patches")
        if self.arch in VIT_WIDTHS and "_conv" in self.arch and self.patch != VIT_PATCHES["standard"]:
            raise UsageError(f"{self.arch} has patches of 16 px, so it can't take --stem small or --vit-patch")
        if self.arch in VIT_WIDTHS and VIT_WIDTHS[self.arch] % self.heads:
            raise UsageError(f"--vit-heads {self.heads} does not divide {self.arch}'s width of {VIT_WIDTHS[self.arch]}")

    @classmethod
    def of(cls, options: InputOptions, custom: nn.Module | None = None) -> "Architecture":
        names = ("arch", "stem", "image_size", "vit_heads", "vit_patch", "stem_padding")
        return cls(**{name: getattr(options, name) for name in names}, custom=custom, channels=options.channels or 3)

    @property
    def patch(self) -> int:
        return self.vit_patch or VIT_PATCHES[self.stem]

    @property
    def heads(self) -> int:
        return self.vit_heads or VIT_HEADS

    def build(self, num_classes: int) -> nn.Module:
        if self.custom is not None:
            return self._headed(copy.deepcopy(self.custom), num_classes)
        if self.arch.startswith(TIMM):
            timm, name = require("timm", "timm"), self.arch.removeprefix(TIMM)
            if not timm.is_model(name):
                raise UsageError(f"timm has no model {name}{did_you_mean(name, timm.list_models())}")
            return self._headed(timm.create_model(name, num_classes=0), num_classes)
        if self.arch.startswith(HUGGING_FACE):
            return self._headed(transformers.build(self.arch.removeprefix(HUGGING_FACE)), num_classes)
        network = self._ours(num_classes)
        take_channels(network, self.channels)
        return network

    def _headed(self, body: nn.Module, num_classes: int) -> nn.Module:
        take_channels(body, self.channels)
        return Headed(body, (self.channels, self.image_size, self.image_size), num_classes)

    def _ours(self, num_classes: int) -> nn.Module:
        if self.arch in VIT_WIDTHS:
            sizes = {
                "heads": self.heads,
                "image_size": self.image_size,
                "patch": self.patch,
                "num_classes": num_classes,
            }
            return VisionTransformer(VIT_WIDTHS[self.arch], **sizes, conv_stem="_conv" in self.arch)
        if self.arch == "convnet":
            return ConvNet(num_classes)
        network = torchvision.models.get_model(self.arch, num_classes=num_classes)
        if self.stem == "small":
            _shrink_stem(network, 1 if self.stem_padding is None else self.stem_padding)
        return network


def _shrink_stem(network: Any, padding: int) -> None:
    """A 3x3 convolution at stride 1 and no pooling, which leaves a 32 px image something to work on."""
    if isinstance(network, torchvision.models.ResNet):
        network.conv1 = nn.Conv2d(3, network.conv1.out_channels, 3, padding=padding, bias=False)
    else:  # RegNet's and ShuffleNet's are 3x3 already
        next(layer for layer in network.modules() if isinstance(layer, nn.Conv2d)).stride = (1, 1)
    if hasattr(network, "maxpool"):
        network.maxpool = nn.Identity()


class ConvNet(nn.Module):
    """Three convolutions: small enough to learn from thumbnails within a minute on a laptop."""

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs, stride in ((3, 32, 2), (32, 64, 2), (64, 128, 1)):
            layers += [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(True)]
        self.features = nn.Sequential(*layers)
        self.fc = nn.Linear(128, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.fc(self.features(images).mean((2, 3)))


class Headed(nn.Module):
    """Any module that turns images into features, with a head put after it."""

    def __init__(self, body: nn.Module, image_shape: tuple[int, int, int], num_classes: int) -> None:
        super().__init__()
        self.body = body.eval()
        try:
            with torch.no_grad():
                features = self.body(torch.zeros(2, *image_shape)).flatten(1)
        except (RuntimeError, AssertionError, AttributeError, TypeError, ValueError) as error:
            raise UsageError(
                f"the backbone must turn images of {list(image_shape)} (--image-size) into one tensor: {error}"
            ) from None
        self.fc = nn.Linear(features.shape[1], num_classes)
        self.train()

    def forward(self, images: Tensor) -> Tensor:
        return self.fc(self.body(images).flatten(1))


def place(model: nn.Module, precision: str) -> None:
    """Move it to this rank's device, in the memory order that is fastest there."""
    device = dist.device()
    model.to(device=device, memory_format=hardware.memory_format(device, precision))  # type: ignore[call-overload]


def encode(network: nn.Module, images: Tensor, micro_batches: int) -> Tensor:
    """`network(images)`, holding only one micro-batch's backbone activations at a time.

    The backward pass computes them again. The head, and so the loss, sees the whole batch. The running statistics
    follow the first micro-batch, as they follow the first group.
    """
    if micro_batches == 1:
        return network(images)
    backbone = without_head(network)

    def features(part: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return backbone(part)
        contexts = lambda: (nullcontext(), statistics_kept(backbone))  # noqa: E731 - for forward and for recomputing
        return checkpoint(backbone, part, use_reentrant=False, context_fn=contexts)

    first, *rest = images.chunk(micro_batches)
    parts = [features(first)]
    with statistics_kept(backbone):
        parts += map(features, rest)
    return get_head(network)(torch.cat(parts))


@contextmanager
def statistics_kept(network: nn.Module) -> Iterator[None]:
    """Undo what happens to BatchNorm's running statistics inside."""
    buffers = [buffer.data for buffer in running_statistics(network)]  # unseen by autograd, which holds on to them
    before = [buffer.clone() for buffer in buffers]
    try:
        yield
    finally:
        if buffers:
            torch_private.foreach_copy_(buffers, before)
