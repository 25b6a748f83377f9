"""MoCo from Python. Settings are the command line's flags, with underscores: `batch_size=128`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from common import dist
from common.dist import LaunchOptions
from common.errors import RunError, UsageError
from common.options import Options, did_you_mean, find_config, pick, read_config
from moco.commands.encoder import EncoderOptions, load_backbone
from moco.commands.frame import explained
from moco.config.lincls import LinclsOptions
from moco.config.options import RECIPES
from moco.config.pretrain import PretrainOptions
from moco.data.dataset import Dataset
from moco.data.decode import Decoder
from moco.data.feed import Feed, TrainingFeed
from moco.data.opening import decoder_for
from moco.data.own import Transform, TransformFeed, from_torch
from moco.data.pixels import table_of
from moco.data.views import centre_crops
from moco.kernels.views import Canvas, Images, render
from moco.lincls import setup as lincls_command
from moco.pretrain import setup as pretrain_command

__all__ = ["RunError", "UsageError", "lincls", "load", "pretrain"]

Location = str | os.PathLike[str]


def pretrain(
    data: Any = None,
    *,
    val: Any = None,
    backbone: nn.Module | None = None,
    transform: Transform | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Pretrain, or resume, and return the summary with the run's `folder`.

    `data` is a path, or a PyTorch Dataset of images, beside which `val` may be another. `backbone` maps a batch of
    images to features; it is copied, not changed. `transform` makes one normalised view from a Pillow image.
    """
    given, dataset = _settings(PretrainOptions, settings, data, val)

    def training_feed(feed: Feed) -> TrainingFeed:
        return feed if transform is None else TransformFeed(feed, transform, given.get("workers"))

    with dist.session(LaunchOptions(**pick(LaunchOptions, given))), explained():
        return pretrain_command.pretrain(
            given | {"own_transform": transform is not None}, dataset, backbone, training_feed
        )


def lincls(
    pretrained: Location, data: Any = None, *, val: Any = None, backbone: nn.Module | None = None, **settings: Any
) -> dict[str, Any]:
    """Probe a checkpoint or run folder, and return the summary. Pass `backbone` if pretraining had one."""
    given, dataset = _settings(LinclsOptions, settings | {"pretrained": pretrained}, data, val)
    with dist.session(LaunchOptions(**pick(LaunchOptions, given))), explained():
        return lincls_command.lincls(given, dataset, backbone)


def load(checkpoint: Location, *, backbone: nn.Module | None = None) -> tuple[nn.Module, "Preprocess"]:
    """A checkpoint's backbone, in eval mode on the CPU, and the function that prepares an image for it."""
    network, options = load_backbone(EncoderOptions, {"checkpoint": os.fspath(checkpoint)}, backbone)
    canvas = Canvas(options.image_size, options.mean, options.std, torch.device("cpu"))
    return network, Preprocess(decoder_for(options), canvas, options.centre_crop)


@dataclass(frozen=True)
class Preprocess:
    """From a path, a Pillow image, encoded bytes or a [height, width, channels] array to a [3, size, size] tensor."""

    decoder: Decoder
    canvas: Canvas
    centre_crop: float

    def __call__(self, image: Location | Image.Image | bytes | np.ndarray[Any, Any]) -> Tensor:
        content = Path(image).read_bytes() if isinstance(image, str | os.PathLike) else image
        pixels = np.array(self.decoder.to_rgb(self.decoder.open(content)), order="C")
        images = Images(torch.from_numpy(pixels).flatten(), table_of([pixels.shape[:2]]))
        return render(images, centre_crops(images.sizes, self.canvas.size, self.centre_crop), self.canvas)[0]


def _settings(
    cls: type[Options], settings: Mapping[str, Any], data: Any, val: Any
) -> tuple[dict[str, Any], Dataset | None]:
    given = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in settings.items()}
    if (config := given.pop("config", None)) is not None:
        given = read_config(cls, find_config(config, RECIPES)) | given
    names = [spec.name for spec in fields(cls)]
    for name in given.keys() - names:
        raise UsageError(f"unknown setting {name!r}{did_you_mean(name, names)}")
    if data is not None and not isinstance(data, str | os.PathLike):
        return given | {"data": None}, from_torch(data, val)
    if val is not None:
        raise UsageError("`val` goes with a Dataset; in a folder, put the validation images in val/")
    return given | ({} if data is None else {"data": os.fspath(data)}), None
