"""From a deep image's values to levels between black and white.

A network sees 0 to 1 for the values within a range. Those beyond it are clipped, unless the range has tails: room below
0 and above 1, which ever farther values approach and never reach.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_PERCENTILES = (0.05, 99.95)  # so that a few hot pixels don't darken everything
_LEAST_TAIL = 0.05
_MOST_TAILS = (0.5, 16.0)  # views scale the brightness from the lower tail's end, so that one is short
_ODD_IMAGES = 0.02  # the share whose extremes don't widen the tails

FORMULA = (
    "x = (value - low) / (high - low); c = clip(x, 0, 1); room = below if x < 0 else above; "
    "level = c + room * (x - c) / (room + abs(x - c))"
)


def scaled(values: NDArray[Any], ends: Sequence[float], tails: Sequence[float] | None, top: int) -> NDArray[Any]:
    """[height, width, bands] from 0 to `top`, tails included. `ends` are a pair for all bands or each. NaN is black."""
    low, span = np.array(ends[::2], np.float32), np.subtract(ends[1::2], ends[::2])
    with np.errstate(over="ignore"):
        x = np.nan_to_num(values.astype(np.float32) - low, copy=False)
        if tails is None:
            return x.clip(0, np.float32(span)) * np.float32(top / span)
        x = (x / np.float32(span)).clip(-1e30, 1e30)
    below, above = tails
    within = x.clip(0, 1)
    room = np.where(x < 0, np.float32(below), np.float32(above))
    return (below + within + room * (x - within) / (room + np.abs(x - within))) * (top / (below + 1 + above))


def measure(pixels: NDArray[Any], extremes: NDArray[Any]) -> tuple[tuple[float, ...], tuple[float, ...] | None]:
    """Ends and tails, from a sample's [pixels, bands] and its images' [images, 2, bands]. NaN is a missing value."""
    lowest, highest = np.fmin.reduce(extremes[:, 0]), np.fmax.reduce(extremes[:, 1])
    ends = np.array([_ends(*band) for band in zip(pixels.T, lowest, highest, strict=True)])
    low, high = ends.T
    if (low == 0).all() and np.isin(high, (1, 255, 65535)).all() and not ((lowest < 0) | (highest > high)).any():
        return tuple(ends.ravel().tolist()), None
    reaches = np.nan_to_num(np.stack([low - extremes[:, 0], extremes[:, 1] - high]) / (high - low)).max(2)
    rooms = np.quantile(reaches, 1 - _ODD_IMAGES, axis=1, method="lower")
    return tuple(ends.ravel().tolist()), tuple(rooms.clip(_LEAST_TAIL, _MOST_TAILS).round(2).tolist())


def _ends(values: NDArray[Any], lowest: float, highest: float) -> tuple[float, float]:
    if not len(values := values[~np.isnan(values)]):
        return 0.0, 1.0
    low, high = np.percentile(values, _PERCENTILES)
    for top in (1.0, 255.0, 65535.0):  # ordinary pictures, which fill a usual scale
        if lowest >= 0 and highest <= top and high - low > top / 2:
            return 0.0, top
    if high == low:  # a flat background, with little on it
        low, high = lowest, highest
    low, high = (float(f"{end:.6g}") for end in (low, high))
    return low, high if high > low else low + max(1.0, abs(low) / 1000)


def is_off_scale(pixels: NDArray[Any], ends: Sequence[float]) -> bool:
    """Whether [pixels, bands] are plainly in other units: all below the range, mostly far above it, or fractions.

    A usual scale has no tails, so there it is enough that many lie well outside it, as those from -1 to 1 do.
    """
    if not len(pixels := pixels[~np.isnan(pixels).any(1)]):
        return False
    low, high = np.array(ends[::2]), np.array(ends[1::2])
    are_fractions = np.abs(pixels).max() <= 2 and (pixels % 1).any() and (high - low > 100).all()
    is_usual = (low == 0).all() and np.isin(high, (1, 255)).all()
    if is_usual and (np.abs(pixels / high - 0.5) > 0.75).mean() > 0.25:
        return True
    return bool(are_fractions or (pixels < low).all() or (np.median(pixels, 0) > 2 * high - low).all())
