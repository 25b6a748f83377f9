"""What the commands that take a checkpoint share: its backbone, ready to run on some data."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from torch import nn

from common.errors import UsageError
from common.options import Given
from moco.checkpoints.weights import load_weights
from moco.commands.table import EncoderOptions
from moco.config.options import CUSTOM
from moco.config.resolve import resolve
from moco.data.account import Data, describe_data, open_data
from moco.data.routing import open_feed
from moco.data.skipped import Skipped
from moco.evaluate.encoder import frozen_backbone
from moco.evaluate.features import Extractor
from moco.models.backbones import place

E = TypeVar("E", bound=EncoderOptions)


def load_backbone(cls: type[E], given: Given, custom: nn.Module | None = None) -> tuple[nn.Module, E]:
    """In eval mode, on the CPU."""
    if not given.settings.get("checkpoint"):
        raise UsageError("no checkpoint given: name one, or a run folder, as CKPT")
    weights = load_weights(given.settings["checkpoint"])
    given = given if custom is None else given.with_typed(arch=CUSTOM)
    options = resolve(cls, given, weights=weights.stored if weights else None).options
    return frozen_backbone(weights, options, custom), options


@contextmanager
def open_extractor(backbone: nn.Module, options: EncoderOptions) -> Iterator[tuple[Extractor, Data]]:
    data = open_data(options)
    options = replace(options, value_range=data.survey.value_range)
    describe_data(data, options)
    skipped = Skipped(data.dataset.source, options.max_skipped)
    with open_feed(data, options, reused=False) as feed:
        place(backbone, feed.precision)
        yield Extractor(feed, skipped, options.batch_size), data
    skipped.check()
