"""The training images without a label: those to label next, and those that a probe also learns from."""

import numpy as np
from numpy.typing import NDArray

from common import seeded
from moco.images.decode import Decoder
from moco.samples.copies import Hashes, copy_sets, is_known
from moco.samples.draws import Indices
from moco.samples.hashing import hash_images
from moco.samples.table import Samples, Split


def unlabelled(samples: Samples) -> Indices:
    """In an order that new labels don't change, so that each round finds the first ones' features in the cache.

    The groups of a validation or test split are left out, unless that leaves nothing.
    """
    order = seeded.permutation(("unlabelled",), len(samples))
    images = order[np.isin(order, samples.train) & ~samples.has_label[order]]
    is_apart = ~shares_a_group(samples, images, np.flatnonzero(np.isin(samples.splits, (Split.VAL, Split.TEST))))
    return images[is_apart] if is_apart.any() else images


def shares_a_group(samples: Samples, images: Indices, others: Indices) -> NDArray[np.bool_]:
    if (groups := samples.groups) is None:
        return np.zeros(len(images), bool)
    return np.isin(groups[images], groups[others]) & (groups[images] >= 0)


def originals(samples: Samples, decoder: Decoder, images: Indices, known: Hashes) -> tuple[Indices, Hashes]:
    """Those that can be read, and are no copies of an earlier one or of a known one."""
    hashes = hash_images(samples.source, decoder, images)
    first_copy = copy_sets(np.concatenate([known, hashes]))[1][len(known) :]
    is_new = is_known(hashes) & (first_copy == len(known) + np.arange(len(images)))
    return images[is_new], hashes[is_new]
