"""Fixed draws of labelled images, class by class and in whole units. Each is the same for every run on the data."""

import numpy as np
from numpy.typing import NDArray

from common import seeded
from common.errors import UsageError

HELD_OUT_SHARE, HELD_OUT_MOST = 0.1, 5000

Indices = NDArray[np.int64]


def stratified(indices: Indices, labels: NDArray[np.int32], share: float, purpose: str) -> NDArray[np.bool_]:
    """Choose this share of each class, and at least one image."""
    shuffled = seeded.permutation((purpose,), len(indices))
    by_class = shuffled[np.argsort(labels[indices][shuffled], kind="stable")]
    counts = np.unique(labels[indices], return_counts=True)[1]
    place_in_class = np.arange(len(indices)) - np.repeat(counts.cumsum() - counts, counts)
    chosen = np.zeros(len(indices), bool)
    chosen[by_class] = place_in_class < np.repeat(np.maximum(1, np.round(share * counts)), counts)
    return chosen


def hold_out(
    indices: Indices, labels: NDArray[np.int32], units: NDArray[np.int32] | None = None
) -> tuple[Indices, Indices]:
    """Split into images to keep and images held out, in whole units. A class of one unit is kept."""
    firsts, unit_of = _by_unit(indices, units)
    held = stratified(firsts, labels, min(HELD_OUT_SHARE, HELD_OUT_MOST / len(indices)), "hold out")
    held &= np.bincount(labels[firsts])[labels[firsts]] > 1
    return indices[~held[unit_of]], indices[held[unit_of]]


def assign_folds(indices: Indices, labels: NDArray[np.int32], units: NDArray[np.int32], count: int) -> Indices:
    """For each image, its fold. Whole units are dealt out class by class, so that the folds are alike."""
    firsts, unit_of = _by_unit(indices, units)
    if len(firsts) < 2:
        raise UsageError("cross-validation needs two images that are neither copies nor of one group")
    shuffled = seeded.permutation(("folds",), len(firsts))
    dealt = shuffled[np.argsort(labels[firsts][shuffled], kind="stable")]
    return (dealt.argsort() % min(count, len(firsts)))[unit_of]


def _by_unit(indices: Indices, units: NDArray[np.int32] | None) -> tuple[Indices, Indices]:
    """Each unit's first image, and each image's place among those. An image whose unit is -1 stands alone."""
    if units is None:
        return indices, np.arange(len(indices))
    keys = np.where(units[indices] < 0, indices, len(units) + units[indices].astype(np.int64))
    _, firsts, unit_of = np.unique(keys, return_index=True, return_inverse=True)
    return indices[firsts], unit_of
