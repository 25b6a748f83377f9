"""Rendering views: a pure function from pixels and one row of parameters a view to a normalised batch.

In order: crop and resize (antialiased bilinear), transpose and flip, colour operations, blur, solarise, normalise.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from common.hardware import to_device

COLOUR_SLOTS = 5
LUMA = (0.299, 0.587, 0.114)
_CACHED_PIXELS = 2**16  # a CPU works through this many at a time, so that they stay in its cache


class Colour(IntEnum):
    NONE = 0
    BRIGHTNESS = 1
    CONTRAST = 2  # at most once in a view
    SATURATION = 3  # by 0, this makes grey
    HUE = 4


VIEW = np.dtype(
    [
        ("box", np.float32, 4),  # left, top, width and height in the image
        ("resized", np.float32, 2),  # the width and height that the box is resized to
        ("window", np.float32, 2),  # left and top of the square that is kept of that; what lies outside is black
        ("transpose", np.float32),
        ("flip_x", np.float32),
        ("flip_y", np.float32),
        ("blur", np.float32),  # sigma in pixels; 0 for none
        ("solarise", np.float32),
        ("colour", np.float32, COLOUR_SLOTS),  # operations, in order
        ("amount", np.float32, COLOUR_SLOTS),
    ]
)
Views = NDArray[np.void]
Operation = Callable[[Tensor, Tensor], Tensor]  # images and an amount for each; it may overwrite the images


@dataclass(frozen=True)
class Images:
    """Images of any sizes, in one buffer."""

    pixels: Tensor  # flat uint8 or int16; each image is [height, width, 3], or several of those in a row for its bands
    table: NDArray[np.int64]  # [n, 3]: offset, height and width

    def __getitem__(self, rows: NDArray[np.int64]) -> "Images":
        return Images(self.pixels, self.table[rows])

    @property
    def sizes(self) -> NDArray[np.int64]:
        return self.table[:, 1:]

    @property
    def white(self) -> int:
        return 2**15 - 1 if self.pixels.dtype == torch.int16 else 255

    def with_rows(self, rows: NDArray[np.int64], others: "Images") -> "Images":
        """A copy in which these rows are the other images."""
        table, shared = self.table.copy(), others.pixels is self.pixels
        table[rows] = others.table + np.array([0 if shared else len(self.pixels), 0, 0])
        return Images(self.pixels if shared else torch.cat([self.pixels, others.pixels]), table)


@dataclass(frozen=True)
class Canvas:
    """The batch to make."""

    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    device: torch.device
    dtype: torch.dtype = torch.float32
    memory_format: torch.memory_format = torch.contiguous_format
    has_bands: bool = False  # and no colours
    is_deep: bool = False  # its pixels come as int16
    is_bgr: bool = False  # see `bands.render_any`
    # Only the plain twin serves other values of these, and only for views that are not augmented.
    resample: str = "bilinear"
    width: int | None = None  # if it is not `size`

    @property
    def channels(self) -> int:
        return len(self.mean)

    def empty(self, count: int) -> Tensor:
        shape = (count, self.channels, self.size, self.width or self.size)
        return torch.empty(shape, dtype=self.dtype, device=self.device, memory_format=self.memory_format)


def render(images: Images, views: Views, canvas: Canvas) -> Tensor:
    """[n, 3, size, size]. The pixels' device resizes them, and the canvas's device does the rest."""
    out = canvas.empty(len(views))
    std = torch.tensor(canvas.std).view(3, 1, 1)
    scale, shift = to_device(torch.stack([1 / std, -torch.tensor(canvas.mean).view(3, 1, 1) / std]), canvas.device)
    step = max(1, _CACHED_PIXELS // canvas.size**2 if canvas.device.type == "cpu" else len(views))
    for start in range(0, len(views), step):
        part = views[start : start + step]
        x = _crop(images.pixels, images.table[start : start + step], part, canvas)
        # Grey pictures stay grey whatever is done to them, so one channel can stand for all three.
        is_grey = not x.is_cuda and torch.equal(x[:, 0], x[:, 1]) and torch.equal(x[:, 0], x[:, 2])
        x = to_device(x[:, :1] if is_grey else x, canvas.device)
        x = x.to(torch.float32, memory_format=torch.contiguous_format).mul_(1 / images.white)
        for name, turn in _TURNS.items():
            _apply(turn, x, part[name] > 0, part[name])
        for slot in range(COLOUR_SLOTS):
            for colour, operation in (_GREY_OPERATIONS if is_grey else _COLOUR_OPERATIONS).items():
                _apply(operation, x, part["colour"][:, slot] == colour, part["amount"][:, slot])
        _apply(partial(_blur, largest_sigma=part["blur"].max()), x, part["blur"] > 0, part["blur"])
        _apply(lambda x, _: torch.minimum(x, 1 - x), x, part["solarise"] > 0, part["solarise"])
        out[start : start + step] = torch.addcmul(shift, x, scale)
    return out


def _crop(pixels: Tensor, table: NDArray[np.int64], views: Views, canvas: Canvas) -> Tensor:
    crops, geometry = [], np.column_stack([views[name] for name in ("box", "resized", "window")]).astype(int)
    for (offset, _, width), row in zip(table.tolist(), geometry.tolist(), strict=True):
        x, y, w, h, resized_w, resized_h, left, top = row
        box = pixels.as_strided((1, 3, h, w), (3 * width * h, 1, 3 * width, 3), offset + 3 * (y * width + x))
        # On bytes in channels-last order, this takes the same vectorised route as Pillow-SIMD.
        box = box.float() if box.dtype == torch.int16 or box.is_cuda else box
        mode = canvas.resample.replace("nearest", "nearest-exact")
        resized = F.interpolate(box, (resized_h, resized_w), mode=mode, antialias=mode != "nearest-exact")
        if mode == "bicubic" and resized.is_floating_point():  # it overshoots
            resized.clamp_(0, torch.iinfo(pixels.dtype).max)
        # A negative margin cuts off.
        margins = (-left, left + (canvas.width or canvas.size) - resized_w, -top, top + canvas.size - resized_h)
        crops.append(F.pad(resized, margins) if any(margins) else resized)
    return torch.cat(crops)


def _apply(operation: Operation, x: Tensor, chosen: NDArray[np.bool_], amounts: NDArray[np.float32]) -> None:
    """Run the operation on the chosen images of x. The choice is made on the host, so a GPU is never waited for."""
    if not chosen.any():
        return
    amount = to_device(torch.from_numpy(amounts[chosen]), x.device).view(-1, 1, 1, 1)
    if chosen.all():
        x.copy_(operation(x, amount))
    else:
        rows = to_device(torch.from_numpy(chosen.nonzero()[0]), x.device)
        x.index_copy_(0, rows, operation(x.index_select(0, rows), amount))


def _grey(x: Tensor) -> Tensor:
    if x.shape[1] == 1:
        return x
    red, green, blue = x.split(1, dim=1)
    return (red * LUMA[0]).add_(green, alpha=LUMA[1]).add_(blue, alpha=LUMA[2])


def _brightness(x: Tensor, amount: Tensor) -> Tensor:
    return x.mul_(amount).clamp_(0, 1)


def _contrast(x: Tensor, amount: Tensor) -> Tensor:
    mean = _grey(x).mean((2, 3), keepdim=True)
    return x.mul_(amount).add_(mean * (1 - amount)).clamp_(0, 1)


def _saturation(x: Tensor, amount: Tensor) -> Tensor:
    grey = _grey(x).mul_(1 - amount)
    return x.mul_(amount).add_(grey).clamp_(0, 1)


def _hue(x: Tensor, amount: Tensor) -> Tensor:
    """Turn the hue, in sixths of a circle, without a branch.

    Scaled to fill 0..1, a colour lies on a hexagon, and its distance from red along the edges is 1 - r + g + b
    on the green side, and the negative of that on the blue side.
    """
    red, green, blue = x.split(1, dim=1)
    low, high = torch.minimum(torch.minimum(red, green), blue), torch.maximum(torch.maximum(red, green), blue)
    chroma = high.sub_(low)
    distance = (green + blue).sub_(red).sub_(low).div_(chroma.clamp(min=1e-12)).add_(1)
    hue = distance.copysign_(green - blue).add_(6 * amount)
    for channel, peak in zip((red, green, blue), (0, 2, 4), strict=True):
        away = hue - peak
        away.sub_((away * (1 / 6)).round_(), alpha=6).abs_()
        torch.addcmul(low, chroma, away.neg_().add_(2).clamp_(0, 1), out=channel)
    return x


def _blur(x: Tensor, sigma: Tensor, largest_sigma: float) -> Tensor:
    """A Gaussian cut off at three sigma, with the edges repeated."""
    size, radius = x.shape[-1], math.ceil(3 * largest_sigma)
    offsets = torch.arange(-radius, radius + 1, device=x.device).view(-1, 1, 1, 1, 1)
    weights = (-0.5 * (offsets / sigma) ** 2).exp() * (offsets.abs() <= (3 * sigma).ceil())
    weights /= weights.sum(0)
    x = F.pad(x, [radius] * 4, mode="replicate")
    for axis in (2, 3):
        blurred = x.narrow(axis, 0, size) * weights[0]
        for tap in range(1, len(weights)):
            blurred.addcmul_(x.narrow(axis, tap, size), weights[tap])
        x = blurred
    return x


_TURNS: dict[str, Operation] = {
    "transpose": lambda x, _: x.mT.contiguous(),
    "flip_x": lambda x, _: x.flip(3),
    "flip_y": lambda x, _: x.flip(2),
}
_GREY_OPERATIONS = {Colour.BRIGHTNESS: _brightness, Colour.CONTRAST: _contrast}
_COLOUR_OPERATIONS = _GREY_OPERATIONS | {Colour.SATURATION: _saturation, Colour.HUE: _hue}
