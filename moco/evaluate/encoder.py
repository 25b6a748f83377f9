"""Stored weights as a frozen backbone, with the settings that say how to feed it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from common.options import Given, Scope, pick
from moco.checkpoints.format import Checkpoint
from moco.config.options import ENCODER_SETTINGS, PIXEL_SETTINGS, InputOptions
from moco.config.resolve import resolve
from moco.evaluate.features import Extractor
from moco.images.routing import open_feed
from moco.images.skipped import Skipped
from moco.models.backbones import Architecture, place
from moco.models.heads import without_head
from moco.samples.data import Data

_BATCH = 64


def frozen_backbone(weights: Checkpoint | None, options: InputOptions, custom: nn.Module | None = None) -> nn.Module:
    """In eval mode, on the CPU. Without weights it is random, and the same every time."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        network = Architecture.of(options, custom).build(1)
    if weights is not None:
        weights.load_backbone(network, options)
    return without_head(network).eval()


@dataclass(frozen=True)
class Encoder:
    """Other weights that look at a run's images: its teacher, or those that it began with."""

    weights: Checkpoint
    options: InputOptions

    @classmethod
    def beside(cls, run: InputOptions, weights: Checkpoint, **settings: Any) -> "Encoder":
        """With its own size and normalisation, unless `settings` say otherwise. The files are read as the run does."""
        shared = pick(InputOptions, run.settings(Scope.RUN)) | {name: getattr(run, name) for name in PIXEL_SETTINGS}
        if run.channels != weights.settings.get("channels"):  # their normalisation is for other channels
            shared |= {"mean": run.mean, "std": run.std}
        its_own = {name: weights.settings.get(name) for name in ENCODER_SETTINGS if name not in shared}
        return cls(weights, resolve(InputOptions, Given(shared | settings, its_own)).options)

    @contextmanager
    def open(
        self, data: Data, skipped: Skipped, custom: nn.Module | None = None
    ) -> Iterator[tuple[nn.Module, Extractor]]:
        backbone = frozen_backbone(self.weights, self.options, custom)
        options = replace(self.options, batch_size=_BATCH)
        with open_feed(data, options, reused=False, quiet=True) as feed:
            place(backbone, feed.precision)
            yield backbone, Extractor(feed, skipped, options.batch_size)
