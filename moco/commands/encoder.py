"""What the commands that take a checkpoint share: its backbone, ready to run on some data."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from torch import nn

from common.errors import UsageError
from common.options import Given, check_limits
from moco.checkpoints.format import Checkpoint
from moco.checkpoints.weights import load_weights
from moco.commands.table import EncoderOptions
from moco.config.options import CUSTOM
from moco.config.resolve import Facts, resolve
from moco.evaluate.encoder import frozen_backbone
from moco.evaluate.features import Extractor
from moco.images.routing import open_feed
from moco.images.skipped import Skipped
from moco.models.backbones import place
from moco.samples.data import Data, describe_data, open_data
from moco.samples.table import Samples

E = TypeVar("E", bound=EncoderOptions)


@dataclass(frozen=True)
class Asked(Generic[E]):
    """A command's settings, with the weights that they name."""

    cls: type[E]
    given: Given
    weights: Checkpoint | None
    custom: nn.Module | None

    @classmethod
    def of(cls, options: type[E], given: Given, custom: nn.Module | None = None) -> "Asked[E]":
        if not given.settings.get("checkpoint"):
            raise UsageError("no checkpoint given: name one, or a run folder, as CKPT")
        weights = load_weights(given.settings["checkpoint"], given.settings)
        check_limits(options, given.settings, exempt=weights.settings if weights else None)
        return cls(options, given if custom is None else given.with_typed(arch=CUSTOM), weights, custom)

    def options(self, facts: Facts | None = None) -> E:
        return resolve(self.cls, self.given, weights=self.weights.stored if self.weights else None, facts=facts).options

    def inputs(self, *more: str) -> list[str | Path | None]:
        options = self.options()
        return [self.weights.path if self.weights else None, options.data, *options.labels, *more]

    def backbone(self, options: E) -> nn.Module:
        """In eval mode, on the CPU."""
        options.check_channels()
        return frozen_backbone(self.weights, options, self.custom)

    @contextmanager
    def open(self, samples: Samples | None = None) -> Iterator[tuple[nn.Module, Extractor, Data]]:
        data = open_data(self.options(), samples)
        options = self.options(data.facts)
        backbone = self.backbone(options)
        describe_data(data, options)
        skipped = Skipped(data.samples.source, options.max_skipped)
        with open_feed(data, options, reused=False) as feed:
            place(backbone, feed.precision)
            yield backbone, Extractor(feed, skipped, options.batch_size), data
        skipped.check()
