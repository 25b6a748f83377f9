"""A trained probe as a whole: from images to calibrated chances."""

import torch
from torch import Tensor, nn

from common import dist
from common.errors import UsageError
from moco.checkpoints.format import KINDS, LINCLS, Checkpoint
from moco.config.options import InputOptions
from moco.evaluate.scores import chances
from moco.models.backbones import Architecture
from moco.models.heads import get_head


def trained_network(probe: Checkpoint, options: InputOptions, custom: nn.Module | None) -> nn.Module:
    """With its head, in eval mode, on the CPU."""
    with torch.random.fork_rng(devices=[]):
        network = Architecture.of(options, custom).build(len(probe.head[1]))
    probe.load_model(network, options)
    return network.eval()


class Classifier(nn.Module):
    def __init__(self, probe: Checkpoint | None, options: InputOptions, custom: nn.Module | None) -> None:
        super().__init__()
        if probe is None or probe.kind != LINCLS:
            what = "random weights" if probe is None else f"{probe.path}, which is {KINDS[probe.kind]}"
            raise UsageError(
                f"there is no classifier in {what}: name a probe's folder, which moco lincls --cache-features makes"
            )
        self.network, self.has_tags = trained_network(probe, options, custom), probe.has_tags
        self.names = probe.class_names([str(number) for number in range(len(probe.head[1]))])
        if probe.sharpness is None:
            dist.rank_zero_warn(f"{probe.path} was not calibrated, so its confidences may be far too high")
        with torch.no_grad():
            for parameter in get_head(self.network).parameters():
                parameter *= probe.sharpness or 1
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        return chances(self.network(images).float(), tags=self.has_tags)
