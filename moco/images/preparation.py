"""How a library prepares a photo for its model, measured on test pictures: no family needs a rule of its own."""

from collections.abc import Callable
from dataclasses import replace
from itertools import count, product
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from moco.config.spec import CROP_PHOTOS, RESAMPLINGS, ROUNDINGS, SQUASH, SQUASH_CROP, EncoderSpec
from moco.images.pixels import alone
from moco.images.views import fitted
from moco.kernels.views import Canvas, render

Prepare = Callable[[Image.Image], Any]  # to [3, size, size]

SETTINGS = ("image_size", "fit", "centre_crop", "crop_rounding", "resample", "mean", "std", "bgr")
_HEIGHT, _WIDTH = 256, 384
_TOLERANCE = 1.0  # grey levels, on average


class Irreproducible(Exception):
    """The message says how, in words that follow "it prepares images"."""


def settings_of(prepare: Prepare) -> dict[str, Any]:
    """Those of an EncoderSpec that give the same input."""
    spec = _geometry(prepare, _colours(prepare))
    picture = _detailed_picture(spec)
    theirs = _levels(prepare, picture, spec)
    choices = (replace(spec, resample=how, crop_rounding=to) for how, to in product(RESAMPLINGS, ROUNDINGS))
    errors = {choice: float(np.abs(_ours(picture, choice) - theirs).mean()) for choice in choices}
    best = min(errors, key=errors.__getitem__)
    if not errors[best] <= _TOLERANCE:
        raise Irreproducible(f"in a way that we can't repeat: ours is {errors[best]:.1f} grey levels off")
    return {name: getattr(best, name) for name in SETTINGS}


def _prepared(prepare: Prepare, picture: NDArray[np.uint8]) -> NDArray[np.float64]:
    pixels = np.asarray(prepare(Image.fromarray(picture)), np.float64)
    if pixels.ndim != 3 or pixels.shape[0] != 3 or pixels.shape[1] != pixels.shape[2]:
        raise Irreproducible(f"as {list(pixels.shape)}, which is no square of three colours")
    return pixels


def _colours(prepare: Prepare) -> EncoderSpec:
    """The size, the order of the channels, and their normalisation."""
    colours = [(0, 0, 0), (255, 255, 255), (255, 0, 0)]
    black, white, red = (_prepared(prepare, np.full((48, 64, 3), colour, np.uint8)) for colour in colours)
    size = black.shape[1]
    black, white, red = (pixels[:, size // 2, size // 2] for pixels in (black, white, red))
    if not (white > black).all():
        raise Irreproducible("by their own brightness")
    is_bgr = bool(red[2] > black[2])
    order = slice(None, None, -1 if is_bgr else 1)
    mean, std = (
        tuple((values[order].round(6) + 0).tolist()) for values in (-black / (white - black), 1 / (white - black))
    )
    return EncoderSpec(image_size=size, mean=mean, std=std, bgr=is_bgr)


def _levels(prepare: Prepare, picture: NDArray[np.uint8], spec: EncoderSpec) -> NDArray[np.float64]:
    """As RGB from 0 to 255."""
    pixels = _prepared(prepare, picture)[:: -1 if spec.bgr else 1]
    if pixels.shape[1] != spec.image_size:
        raise Irreproducible("at a size that depends on their own")
    return 255 * (pixels * np.reshape(spec.std, (3, 1, 1)) + np.reshape(spec.mean, (3, 1, 1)))


def _geometry(prepare: Prepare, spec: EncoderSpec) -> EncoderSpec:
    """Red rises to the right and green downwards, so their slopes show what the picture was resized to."""
    rows, columns = np.mgrid[:_HEIGHT, :_WIDTH]
    ramps = np.dstack([columns * 256 // _WIDTH, rows * 256 // _HEIGHT, 0 * rows]).astype(np.uint8)
    red, green, _ = _levels(prepare, ramps, spec)
    inner = np.arange(1, spec.image_size - 1)
    slopes = [np.polyfit(inner, line[inner], 1)[0] for line in (red.mean(0), green.mean(1))]
    if min(slopes) <= 0.01:
        raise Irreproducible("turned or mixed")
    width, height = (max(spec.image_size, round(256 / slope)) for slope in slopes)
    if width > 1.25 * height:
        return replace(spec, fit=CROP_PHOTOS, centre_crop=spec.image_size / height)
    return replace(spec, fit=SQUASH if height == spec.image_size else SQUASH_CROP, centre_crop=spec.image_size / height)


def _detailed_picture(spec: EncoderSpec) -> NDArray[np.uint8]:
    """It shows a shift by one pixel. Its margins for a crop are such that ways of rounding differ."""
    resized = round(spec.image_size / spec.centre_crop)
    height = resized * 3 // 2
    width = next(each for each in count(height * 4 // 3) if (resized * each // height - spec.image_size) % 4 == 3)
    blocks = np.random.default_rng(0).integers(32, 224, (height // 4 + 1, width // 4 + 1, 3), np.uint8)
    return np.ascontiguousarray(blocks.repeat(4, 0).repeat(4, 1)[:height, :width])


def _ours(picture: NDArray[np.uint8], spec: EncoderSpec) -> NDArray[np.float32]:
    images = alone(picture)
    canvas = Canvas(spec.image_size, (0.0,) * 3, (1 / 255,) * 3, torch.device("cpu"), resample=spec.resample)
    return render(images, fitted(images.sizes, spec), canvas)[0].numpy()
