"""What the commands that take a checkpoint share: its backbone, ready to run on some data."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from torch import nn

from common.errors import UsageError
from common.options import Given
from moco.checkpoints.named import load_weights
from moco.checkpoints.weights import Weights
from moco.commands.table import EncoderOptions
from moco.config.options import refuse_idle
from moco.config.resolve import Facts, Settings, resolve
from moco.config.spec import CROP_PHOTOS, CUSTOM, SQUASH, EncoderSpec
from moco.evaluate.encoder import frozen_backbone
from moco.evaluate.features import Extractor
from moco.evaluate.frozen import Frozen
from moco.images.skipped import Skipped
from moco.models.backbones import place
from moco.models.patches import WithPatches
from moco.samples.data import Data, describe_data, open_data
from moco.samples.table import Samples

E = TypeVar("E", bound=EncoderOptions)


@dataclass(frozen=True)
class Asked(Generic[E]):
    """A command's settings, with the weights that they name."""

    cls: type[E]
    given: Given
    weights: Weights | None
    custom: nn.Module | None

    @classmethod
    def of(cls, options: type[E], given: Given, custom: nn.Module | None = None) -> "Asked[E]":
        if not given.settings.get("checkpoint"):
            raise UsageError("no checkpoint given: name one, or a run folder, as CKPT")
        weights = load_weights(given.settings["checkpoint"], given.settings)
        if given.settings.get("patches") and given.settings.keys().isdisjoint(("fit", "centre_crop")):
            given = given.with_typed(fit=SQUASH)
        given = given.with_implied(fit=CROP_PHOTOS)  # for random weights; all others bring their own
        asked = cls(options, given if custom is None else given.with_typed(arch=CUSTOM), weights, custom)
        refuse_idle(given.typed, asked.settings().options.idle())
        return asked

    def settings(self, facts: Facts | None = None) -> Settings[E]:
        return resolve(self.cls, self.given, self.weights, facts)

    def inputs(self, *more: str) -> list[str | Path | None]:
        options = self.settings().options
        return [self.weights.path if self.weights else None, options.data, *options.labels, *more]

    def frozen(self, spec: EncoderSpec) -> nn.Module:
        """In eval mode, on the CPU."""
        spec.check_channels()
        return frozen_backbone(self.weights, spec, self.custom)

    def backbone(self, spec: EncoderSpec) -> nn.Module:
        """The same, with its patches if they are asked for."""
        return WithPatches(self.frozen(spec), spec) if self.given.settings.get("patches") else self.frozen(spec)

    @contextmanager
    def open(self, own: Samples | None = None, *, trains: bool = False) -> Iterator[tuple[nn.Module, Extractor, Data]]:
        """A kNN bank `trains`: its queries are read as its own images are."""
        data = open_data(self.settings(), own, trains=trains)
        settings = self.settings(data.facts)
        backbone = self.backbone(settings.spec)
        if self.weights is not None:
            self.weights.release()
        describe_data(data, settings)
        skipped = Skipped(data.samples.source, settings.options.max_skipped)
        with data.feed(settings) as feed:
            if isinstance(backbone, WithPatches):
                place(backbone, feed.precision)
            else:
                backbone = Frozen(backbone, feed, data.samples, settings.options)
            yield backbone, Extractor(feed, skipped, settings.options.batch_size), data
        skipped.check()
