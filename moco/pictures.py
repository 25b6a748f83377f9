"""Contact sheets."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchvision.utils import make_grid

from common import dist
from moco.data.feed import Batch

_PAIRS, _COLUMNS = 16, 8


def to_bytes(views: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """Undo the normalisation."""
    scale, shift = (torch.tensor(values).view(3, 1, 1) for values in (std, mean))
    return (255 * (views.float().cpu() * scale + shift)).round().clamp(0, 255).byte()


def sheet(pictures: Tensor, columns: int, padding: int = 2) -> NDArray[np.uint8]:
    return make_grid(pictures, columns, padding, pad_value=255).permute(1, 2, 0).contiguous().numpy()


def pair_sheet(batch: Batch, mean: Sequence[float], std: Sequence[float]) -> NDArray[np.uint8]:
    """The two views of an image side by side. All ranks must call this together."""
    first, second = batch.views
    if batch.shuffle is not None:
        second = dist.permute(second, torch.from_numpy(batch.shuffle.argsort()))
    return sheet(to_bytes(torch.stack([first[:_PAIRS], second[:_PAIRS]], 1).flatten(0, 1), mean, std), _COLUMNS)
