"""A trained probe of masks as a whole: from images to a map of probabilities."""

import torch.nn.functional as F
from torch import Tensor, nn

from common.errors import UsageError
from moco.checkpoints.weights import Weights
from moco.config.spec import EncoderSpec
from moco.evaluate.encoder import frozen_backbone
from moco.evaluate.tiles import Tiler
from moco.images.decode import Decoder
from moco.models.patches import WithPatches
from moco.samples.legend import Legend


class Segmenter(nn.Module):
    has_tags, outputs = False, ("probabilities",)

    def __init__(self, probe: Weights, spec: EncoderSpec, custom: nn.Module | None) -> None:
        super().__init__()
        if probe.head is None or probe.head.legend is None:
            raise UsageError(f"{probe.path} is no probe of masks")
        self.spec, self.head = spec, probe.head
        self.patches = WithPatches(frozen_backbone(probe, spec, custom), spec)
        self.legend = Legend(**probe.head.legend)
        self.names = list(self.legend.names)
        self.scale: float = probe.trained_with["mask_scale"]
        self.eval()

    @property
    def resizing(self) -> tuple[float, int]:
        """Of an image's sides: by this factor, and then up to a multiple of this."""
        return self.scale, self.patches.whole_step

    def tiler(self, decoder: Decoder, precision: str) -> Tiler:
        return Tiler.of(self.patches.backbone, self.spec, decoder, precision, self.scale)

    def forward(self, images: Tensor) -> Tensor:
        """[N, classes, height, width], at the images' size."""
        logits = F.linear(self.patches(images).patches, self.head.weight, self.head.bias).permute(0, 3, 1, 2)
        return F.interpolate(logits, images.shape[2:], mode="bilinear").softmax(1)
