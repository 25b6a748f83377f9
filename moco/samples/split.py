"""The one split."""

import numpy as np
from numpy.typing import NDArray

from common import seeded

HELD_OUT_SHARE, HELD_OUT_MOST = 0.1, 5000


def stratified(indices: NDArray[np.int64], labels: NDArray[np.int32], share: float, purpose: str) -> NDArray[np.bool_]:
    """Choose this share of each class, and at least one image. The choice is the same for every run on the data."""
    shuffled = seeded.permutation((purpose,), len(indices))
    by_class = shuffled[np.argsort(labels[indices][shuffled], kind="stable")]
    counts = np.unique(labels[indices], return_counts=True)[1]
    place_in_class = np.arange(len(indices)) - np.repeat(counts.cumsum() - counts, counts)
    chosen = np.zeros(len(indices), bool)
    chosen[by_class] = place_in_class < np.repeat(np.maximum(1, np.round(share * counts)), counts)
    return chosen


def hold_out(
    indices: NDArray[np.int64], labels: NDArray[np.int32], groups: NDArray[np.int32] | None = None
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Split into images to keep and images held out, in whole groups. A class of one image or group is kept."""
    firsts, unit_of = units(indices, groups)
    held = stratified(firsts, labels, min(HELD_OUT_SHARE, HELD_OUT_MOST / len(indices)), "hold out")
    held &= np.bincount(labels[firsts])[labels[firsts]] > 1
    return indices[~held[unit_of]], indices[held[unit_of]]


def units(indices: NDArray[np.int64], groups: NDArray[np.int32] | None) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """A unit is a group, or an image that is in none. Returns each unit's first image, and each image's unit."""
    if groups is None:
        return indices, np.arange(len(indices))
    keys = np.where(groups[indices] < 0, indices, len(groups) + groups[indices].astype(np.int64))
    _, firsts, unit_of = np.unique(keys, return_index=True, return_inverse=True)
    return indices[firsts], unit_of
