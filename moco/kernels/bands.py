"""Views of any number of bands. They are stored and rendered three at a time, by the kernels that serve RGB."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from common.hardware import to_device
from moco.kernels.views import Canvas, Images, Views


def to_colours(channels: int) -> Tensor:
    """[3, channels]: red is the mean of bands 1, 4, 7 and so on. A colour that gets no band is the mean of all."""
    shares = (torch.arange(channels) % 3 == torch.arange(3)[:, None]).float()
    shares[channels:] = 1
    return shares / shares.sum(1, keepdim=True)


def composite(x: Tensor) -> Tensor:
    """From [n, channels, height, width] to RGB, for pictures."""
    return x if x.shape[1] == 3 else torch.einsum("nbyx,cb->ncyx", x.float(), to_colours(x.shape[1]))


def in_threes(picture: NDArray[np.generic]) -> NDArray[np.generic]:
    """From [height, width, channels] to the order in which `Images` holds them: [threes, height, width, 3]."""
    if picture.shape[2] == 3:
        return picture[None]
    padded = np.pad(picture, [(0, 0), (0, 0), (0, -picture.shape[2] % 3)])
    return padded.reshape(*picture.shape[:2], -1, 3).transpose(2, 0, 1, 3)


def as_colours(canvas: Canvas) -> Canvas:
    """The canvas that the kernels render on."""
    if not canvas.has_bands:
        return canvas
    plain = {"mean": (0.0,) * 3, "std": (1.0,) * 3, "dtype": torch.float32, "memory_format": torch.contiguous_format}
    return replace(canvas, has_bands=False, **plain)  # type: ignore[arg-type]


def render_any(
    render: Callable[[Images, Views, Canvas], Tensor],
    images: Images,
    views: Views,
    canvas: Canvas,
    gains: NDArray[np.float32] | None = None,
) -> Tensor:
    """[n, channels, size, size]. With bands, the views may mix no colours, and `gains` is [n, channels]."""
    if not canvas.has_bands:
        x = render(images, views, canvas)
        return x.flip(1) if canvas.is_bgr else x
    threes = -(-canvas.channels // 3)
    table = images.table.repeat(threes, 0)
    table[:, 0] += np.tile(np.arange(threes), len(views)) * 3 * table[:, 1] * table[:, 2]
    x = render(Images(images.pixels, table), views.repeat(threes), as_colours(canvas))
    x = x.unflatten(0, (len(views), threes)).flatten(1, 2)[:, : canvas.channels]
    if gains is not None:
        x = (x * to_device(torch.from_numpy(gains), x.device)[:, :, None, None]).clamp_(max=1)
    mean, std = to_device(torch.tensor([canvas.mean, canvas.std]), x.device)[:, :, None, None]
    return canvas.empty(len(views)).copy_((x - mean) / std)
