"""What the commands that take a checkpoint share: its backbone, ready to run on some data."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import nn

from common import dist, hardware
from common.errors import UsageError
from common.options import option, pick
from moco.checkpoints.weights import encoder_settings, load_weights
from moco.config.options import RUN, InputOptions
from moco.data.dataset import Dataset
from moco.data.opening import Data, describe_data, open_data, open_feed
from moco.data.skipped import Skipped
from moco.engine.executor import place
from moco.evaluate.features import Extractor
from moco.models.backbones import CUSTOM, without_head


@dataclass(frozen=True)
class EncoderOptions(InputOptions):
    """the encoder (data and backbone default to the checkpoint's)"""

    checkpoint: str = option(
        "", "a checkpoint or run folder; or random, torchvision/NAME, timm/NAME", scope=RUN, positional="CKPT"
    )


E = TypeVar("E", bound=EncoderOptions)


def load_backbone(cls: type[E], given: Mapping[str, Any], custom: nn.Module | None = None) -> tuple[nn.Module, E]:
    """In eval mode, on the CPU."""
    if not given.get("checkpoint"):
        raise UsageError("no checkpoint given: name one, or a run folder, as CKPT")
    weights = load_weights(given["checkpoint"])
    stored = weights.settings if weights else {}
    inherited = encoder_settings(weights) | pick(
        cls, {name: stored[name] for name in ("data", "knn_k", "knn_t") if name in stored}
    )
    if custom is not None:
        inherited["arch"] = CUSTOM
    options = cls(**inherited | dict(given))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = options.architecture(custom).build(1)
    if weights is not None:
        weights.load_backbone(network, options.arch)
    return without_head(network).eval(), options


@contextmanager
def open_extractor(
    backbone: nn.Module, options: EncoderOptions, dataset: Dataset | None = None
) -> Iterator[tuple[Extractor, Data]]:
    data = open_data(options, dataset)
    options = replace(options, value_range=data.survey.value_range)
    describe_data(data, options)
    precision = hardware.choose_precision(options.precision, dist.device())
    place(backbone, precision)
    with open_feed(data, options, reused=False) as feed:
        skipped = Skipped(data.dataset.source, options.max_skipped)
        yield Extractor(feed, skipped, options.batch_size, precision), data
    skipped.check()
