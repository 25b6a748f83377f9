"""Stored weights as a frozen backbone, with the settings that say how to feed it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from common.options import Scope, pick
from moco.checkpoints.weights import Weights
from moco.config.options import InputOptions
from moco.config.resolve import Settings
from moco.config.spec import PIXEL_SETTINGS, EncoderSpec
from moco.evaluate.features import Extractor
from moco.evaluate.frozen import Frozen
from moco.images.skipped import Skipped
from moco.models.backbones import build
from moco.models.metric import with_metric
from moco.samples.data import Data

_BATCH = 64


def frozen_backbone(weights: Weights | None, spec: EncoderSpec, custom: nn.Module | None = None) -> nn.Module:
    """With their metric, in eval mode, on the CPU. Without weights it is random, and the same every time."""
    custom = weights.module if weights and weights.module else custom
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        network = build(spec, 1, custom, is_drawn=weights is None)
    if weights is not None:
        weights.load_into(network, spec)
    return with_metric(network, weights.metric if weights else None).eval()


@dataclass(frozen=True)
class Encoder:
    """Other weights that look at a run's images: its teacher, or those that it began with."""

    weights: Weights
    settings: Settings[InputOptions]

    @classmethod
    def beside(cls, run: Settings[InputOptions], weights: Weights, **changes: Any) -> "Encoder":
        """With its own size and normalisation, but for `changes` to its spec. Files are read as the run does."""
        spec = vars(weights.spec) | {name: getattr(run.spec, name) for name in PIXEL_SETTINGS}
        if run.spec.channels != weights.spec.channels:  # their normalisation is for other channels
            spec |= {"mean": run.spec.mean, "std": run.spec.std}
        spec |= {"arch": weights.spec.arch or InputOptions.arch}
        spec |= {name: value for name, value in changes.items() if value is not None}
        kept = {"keep_features": run.options.keep_features}
        options = InputOptions(**pick(InputOptions, run.options.settings(Scope.RUN) | kept | spec))
        return cls(weights, Settings(options, EncoderSpec(**spec)))

    @property
    def spec(self) -> EncoderSpec:
        return self.settings.spec

    @contextmanager
    def open(self, data: Data, skipped: Skipped, custom: nn.Module | None = None) -> Iterator[tuple[Frozen, Extractor]]:
        backbone = frozen_backbone(self.weights, self.spec, custom)
        with data.feed(self.settings, quiet=True) as feed:
            yield Frozen(backbone, feed, data.samples, self.settings.options), Extractor(feed, skipped, _BATCH)
