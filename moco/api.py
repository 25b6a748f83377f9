"""MoCo from Python. Settings are the command line's flags, with underscores: `batch_size=128`."""

import multiprocessing
import os
import random
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from common import dist
from common.errors import RunError, UsageError
from common.launch_options import LaunchOptions
from common.options import Given, Options, convert, did_you_mean, pick, specs_of
from moco.checkpoints.migration import RECIPES
from moco.commands.encoder import Asked
from moco.commands.frame import explained
from moco.commands.predict import predictions
from moco.commands.select import selection
from moco.commands.table import PatchOptions, PredictOptions, SelectOptions
from moco.config.lincls import LinclsOptions
from moco.config.spec import EncoderSpec
from moco.images.decode import Decoder, hide_pillow_warnings
from moco.images.feed import plainly_fitted
from moco.images.pixels import alone
from moco.images.routing import canvas_for
from moco.images.transform import Transform
from moco.kernels.views import Canvas
from moco.lincls import setup as lincls_setup
from moco.methods.method import Method
from moco.methods.table import METHOD_OPTIONS
from moco.pretrain import setup as pretrain_setup
from moco.samples.checksums import stamped
from moco.samples.layouts.pytorch import from_torch
from moco.samples.table import Samples

__all__ = ["RunError", "UsageError", "lincls", "load", "predict", "pretrain", "select"]

Location = str | os.PathLike[str]


def pretrain(
    data: Any = None,
    *,
    val: Any = None,
    backbone: nn.Module | None = None,
    transform: Transform | None = None,
    method: str | type[Method] | None = None,
    teacher: Location | nn.Module | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Pretrain, or resume, and return the summary with the run's `folder`.

    `data` is a path, or a PyTorch Dataset of images, beside which `val` may be another. `backbone` maps a batch of
    images to features; it is copied, not changed. `transform` makes one normalised view from a Pillow image.
    `method` is the name of one of ours, or a class of your own, whose `Options` then add to the settings.
    `teacher` names weights, or is a module like `backbone`.
    """
    own_method = method if isinstance(method, type) else None
    classes = METHOD_OPTIONS if own_method is None else (own_method.Options,)
    module = teacher if isinstance(teacher, nn.Module) else None
    named = {"method": None if own_method else method, "teacher": teacher if module is None else None}
    given, samples = _given(classes, settings | named, data, val)
    with _as_a_guest(given):
        samples = samples and stamped(samples)
        return pretrain_setup.pretrain(
            given, samples, backbone=backbone, transform=transform, own_method=own_method, teacher_module=module
        )


def lincls(
    pretrained: Location, data: Any = None, *, val: Any = None, backbone: nn.Module | None = None, **settings: Any
) -> dict[str, Any]:
    """Probe a checkpoint or run folder, and return the summary. Pass `backbone` if pretraining had one."""
    given, samples = _given([LinclsOptions], settings | {"pretrained": pretrained}, data, val)
    with _as_a_guest(given):
        return lincls_setup.lincls(given, samples and stamped(samples), backbone)


def predict(
    probe: Location, data: Any = None, *, backbone: nn.Module | None = None, **settings: Any
) -> list[dict[str, Any]]:
    """The rows that `moco predict` writes. `data` is a path, a list of image files, or a PyTorch Dataset."""
    if isinstance(data, list | tuple) and data and all(isinstance(item, str | os.PathLike) for item in data):
        data, settings = data[0], settings | {"files": [os.fspath(item) for item in data[1:]]}
    given, samples = _given([PredictOptions], settings | {"checkpoint": probe}, data, None)
    with _as_a_guest(given):
        return list(predictions(Asked.of(PredictOptions, given, backbone), samples))


def select(
    weights: Location, data: Any = None, n: int | None = None, *, backbone: nn.Module | None = None, **settings: Any
) -> list[dict[str, Any]]:
    """The rows that `moco select` writes: `n` images to label. `weights` may be a probe."""
    given, samples = _given([SelectOptions], {"count": n, **settings, "checkpoint": weights}, data, None)
    with _as_a_guest(given):
        return selection(Asked.of(SelectOptions, given, backbone), samples)[0]


def load(checkpoint: Location, *, backbone: nn.Module | None = None, **settings: Any) -> tuple[nn.Module, "Preprocess"]:
    """A checkpoint's backbone, in eval mode on the CPU, and the function that prepares an image for it.

    With `patches=True`, the backbone takes any height and width, and returns `pooled` and `patches` as a named tuple.
    """
    given, _ = _given([PatchOptions], settings | {"checkpoint": checkpoint}, None, None)
    asked = Asked.of(PatchOptions, given, backbone)
    spec, decoder = asked.settings().spec, Decoder.of(asked.settings())
    return asked.backbone(spec), Preprocess(decoder, canvas_for(spec, decoder), spec)


@dataclass(frozen=True)
class Preprocess:
    """From a path, a Pillow image, encoded bytes or a [height, width, channels] array to [channels, size, size].

    An image with a file for each band is a list of those in the network's order, or a dict by the bands' names.
    """

    decoder: Decoder
    canvas: Canvas
    spec: EncoderSpec

    def __call__(
        self, image: Location | Image.Image | bytes | np.ndarray[Any, Any] | list[Any] | dict[str, Any]
    ) -> Tensor:
        def read(item: Any) -> Any:
            if isinstance(item, Tensor):
                raise UsageError("give an image as a path, a Pillow image, bytes or a [height, width, channels] array")
            return Path(item).read_bytes() if isinstance(item, str | os.PathLike) else item

        content = [read(band) for band in image] if isinstance(image, list) else read(image)
        if isinstance(image, dict):
            content = {name: read(band) for name, band in image.items()}
        with warnings.catch_warnings():
            hide_pillow_warnings()
            images = alone(self.decoder.pixels(self.decoder.open(content)))
        return plainly_fitted(images, self.spec, self.canvas)[0]


def _given(
    classes: Sequence[type[Options]], settings: Mapping[str, Any], data: Any, val: Any
) -> tuple[Given, Samples | None]:
    typed = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in settings.items()}
    recipe = RECIPES.read(config, classes) if (config := typed.pop("config", None)) else {}
    specs = specs_of(*classes)
    for name in typed.keys() - specs.keys():
        raise UsageError(f"unknown setting {name!r}{did_you_mean(name, specs)}")
    typed = {name: convert(specs[name], value) for name, value in typed.items() if value is not None}
    if data is not None and not isinstance(data, str | os.PathLike):
        return Given(typed, recipe | {"data": None}), from_torch(data, val, (recipe | typed).get("group_column", ""))
    if val is not None:
        raise UsageError("`val` goes with a Dataset; in a folder, put the validation images in val/")
    return Given(typed | {"data": data and os.fspath(data)}, recipe), None


@contextmanager
def _as_a_guest(given: Given) -> Iterator[None]:
    """Be one rank of the job, and leave the caller's process as it was."""
    if multiprocessing.parent_process() is None and multiprocessing.current_process().name != "MainProcess":
        raise UsageError('a worker process imports your script: put its work under `if __name__ == "__main__":`')
    with ExitStack() as stack:
        stack.enter_context(dist.session(LaunchOptions(**pick(LaunchOptions, given.settings))))
        stack.enter_context(torch.random.fork_rng([dist.device()] if dist.device().type == "cuda" else []))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(setattr, Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)
        with explained():
            yield
