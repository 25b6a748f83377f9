"""Images known by their content: exact copies, and near ones that were resized or saved again.

A perceptual hash holds the coarse frequencies of an image's brightness. Hashes are sorted in several random orders that
keep similar ones together, and each is compared with its neighbours only, so the time grows about linearly.
"""

import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from common import seeded
from moco.images.decode import Decoder
from moco.images.raw import Raw, top_of

_SIDE, _HIGHEST = 32, 9  # of the thumbnail, and the sum of a wave's two frequencies
_WAVES = np.array([(down, along) for down in range(_HIGHEST + 1) for along in range(_HIGHEST + 1 - down)][1:])
_COSINES = np.cos(np.pi * np.arange(_HIGHEST + 1)[:, None] * (np.arange(_SIDE) + 0.5) / _SIDE).astype(np.float32)
_LENGTH = 200  # of the vector of waves, which is stored in bytes
# Checkpoints hold these, so neither the layout nor the way to compute them may change.
HASH = np.dtype([("waves", np.int8, len(_WAVES)), ("colour", np.uint8, 3), ("side", np.uint8), ("digest", np.uint8, 6)])
LEAST_SIDE = 128  # to decode at

_NEAR, _COLOUR_LEVELS = 0.22 * _LENGTH, 8
_LUMA = np.array([0.299, 0.587, 0.114])
# Where images look alike, a copy must be this much nearer than an image's usual neighbours. One that was shrunk below
# the thumbnail's size has lost more.
_SHARE_OF_USUAL, _SHARE_IF_SHRUNK = 0.28, 0.5
_ORDERS, _WINDOW, _MOST_BITS, _LANDMARKS = 20, 8, 12, 4096

Hashes = NDArray[np.void]


def hash_of(raw: Raw, decoder: Decoder) -> Hashes:
    pixels, result = decoder.pixels(raw), np.zeros((), HASH)
    result["digest"] = list(hashlib.blake2b(np.ascontiguousarray(pixels).data, digest_size=6).digest())
    result["side"] = min(255, *raw.size)
    planes = np.ascontiguousarray(pixels.transpose(2, 0, 1), np.float32)
    means = planes.mean((1, 2)) * (255 / top_of(pixels.dtype))
    result["colour"] = np.resize(means, 3).round()
    small = np.asarray(Image.fromarray(planes.mean(0)).resize((_SIDE, _SIDE), Image.Resampling.BICUBIC))
    waves = (_COSINES @ small @ _COSINES.T)[*_WAVES.T] * np.hypot(*_WAVES.T) ** 0.5  # in photos, finer waves are weaker
    result["waves"] = (waves * (_LENGTH / max(float(np.linalg.norm(waves)), 1.0))).round().clip(-127, 127)
    return result


def plain_hash_of(raw: Raw) -> Hashes:
    """Whatever range and bands are chosen. Of values that make no picture by themselves, it matches only the same."""
    if not raw.is_deep and raw.bands in (1, 3):
        return hash_of(raw, Decoder(least_side=LEAST_SIDE))
    values = np.ascontiguousarray(raw.samples, np.float32)
    return np.frombuffer(hashlib.blake2b(values.data, digest_size=HASH.itemsize).digest(), HASH).reshape(())


def is_known(hashes: Hashes) -> NDArray[np.bool_]:
    """An unreadable image has zeros."""
    return np.asarray(hashes["digest"].any(1))


def copy_sets(hashes: Hashes) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For each image, the first one that has the same pixels, and the first of all its copies, near ones too."""
    known = np.flatnonzero(is_known(hashes))
    _, firsts, distinct_of = np.unique(
        hashes["digest"][known].copy().view("V6"), return_index=True, return_inverse=True
    )
    same = np.arange(len(hashes))
    same[known] = known[firsts][distinct_of.ravel()]
    near = known[firsts][_near_pairs(hashes[known[firsts]])]
    return same, joined(len(hashes), [np.column_stack([np.arange(len(hashes)), same]), near])


def joined(count: int, pairs: Sequence[NDArray[np.int64]]) -> NDArray[np.int64]:
    """For each of `count` items, the first item that a chain of these pairs links it with."""
    from scipy.sparse import coo_array, csgraph

    first, second = np.concatenate(pairs).T
    links = coo_array((np.ones(len(first), bool), (first, second)), shape=(count, count))
    components = csgraph.connected_components(links, directed=False)[1]
    return np.unique(components, return_index=True)[1][components]


def chains(numbers: NDArray[np.integer]) -> NDArray[np.int64]:
    """Pairs that link the places with equal numbers, except -1."""
    order = np.argsort(numbers, kind="stable")
    pairs = np.column_stack([order[:-1], order[1:]])
    return pairs[(numbers[pairs[:, 0]] == numbers[pairs[:, 1]]) & (numbers[pairs[:, 0]] >= 0)]


def _near_pairs(hashes: Hashes) -> NDArray[np.int64]:
    if len(hashes) < 2:
        return np.empty((0, 2), np.int64)
    waves, colours = hashes["waves"].astype(np.float32), hashes["colour"].astype(np.int16)
    centred, found = waves - waves.mean(0) / 2, []
    for order_number in range(_ORDERS):
        planes = seeded.uniform(("copies", order_number), np.arange(len(_WAVES)), 64).astype(np.float32) - 0.5
        keys = np.packbits(centred @ planes > 0, axis=1).view(">u8")[:, 0].astype(np.uint64)
        order = keys.argsort(kind="stable")
        for gap in range(1, _WINDOW + 1):
            pairs = np.column_stack([order[:-gap], order[gap:]])
            pairs = pairs[np.bitwise_count(keys[pairs[:, 0]] ^ keys[pairs[:, 1]]) <= _MOST_BITS]
            is_near = np.linalg.norm(waves[pairs[:, 0]] - waves[pairs[:, 1]], axis=1) < _NEAR
            found.append(np.sort(pairs[is_near]))
    pairs = np.unique(np.concatenate(found), axis=0)
    pairs = pairs[_have_like_colours(colours[pairs[:, 0]], colours[pairs[:, 1]])]
    distances = np.linalg.norm(waves[pairs[:, 0]] - waves[pairs[:, 1]], axis=1)
    involved, places = np.unique(pairs, return_inverse=True)
    usual = _usual_distances(waves[involved], waves)[places.reshape(pairs.shape)].min(1, initial=np.inf)
    sides = hashes["side"][pairs]
    is_shrunk = sides.min(1, initial=255) < np.minimum(_SIDE, sides.max(1, initial=0))
    return pairs[distances < np.where(is_shrunk, _SHARE_IF_SHRUNK, _SHARE_OF_USUAL) * usual]


def _have_like_colours(first: NDArray[np.int16], second: NDArray[np.int16]) -> NDArray[np.bool_]:
    """Or one is the other, saved in grey."""
    are_alike = (np.abs(first - second) <= _COLOUR_LEVELS).all(1)
    has_a_grey = (np.ptp(first, axis=1) == 0) | (np.ptp(second, axis=1) == 0)
    return np.asarray(are_alike | (has_a_grey & (np.abs((first - second) @ _LUMA) <= _COLOUR_LEVELS)))


def _usual_distances(some: NDArray[np.float32], every: NDArray[np.float32]) -> NDArray[np.float32]:
    """To the eighth nearest in a fixed sample, so that an image's own few copies don't count."""
    if len(every) < 16:
        return np.full(len(some), np.inf, np.float32)
    sample = every[seeded.permutation(("copies",), len(every))[:_LANDMARKS]]
    parts = [np.empty(0, np.float32)]
    for start in range(0, len(some), 4096):
        part = some[start : start + 4096]
        squares = (part**2).sum(1)[:, None] - 2 * part @ sample.T + (sample**2).sum(1)
        parts.append(np.sqrt(np.partition(squares, 8, axis=1)[:, 8].clip(min=0)))
    return np.concatenate(parts)
