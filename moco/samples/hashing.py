"""Hashing a data set's images, on all cores of all ranks."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from common import console, dist, hardware
from moco.images.decode import Decoder
from moco.images.raw import UnreadableImage
from moco.images.source import Source
from moco.samples.copies import HASH, LEAST_SIDE, Hashes, hash_of, plain_hash_of

T = TypeVar("T")


def for_each_image(
    work: Callable[[int], T], order: Sequence[int], label: str
) -> Iterator[tuple[int, T | UnreadableImage]]:
    """In order, on this rank's cores, with a bounded number of results waiting."""

    def attempt(index: int) -> T | UnreadableImage:
        try:
            return work(index)
        except UnreadableImage as error:
            return error

    cores = hardware.cores_for(dist.placement())
    with (
        ThreadPoolExecutor(cores) as pool,
        console.Progress(label, len(order), unit="image", visible=dist.rank() == 0) as progress,
    ):
        for start in range(0, len(order), 16 * 2 * cores):
            chunk = order[start : start + 16 * 2 * cores]
            jobs = pool.map(lambda first: [attempt(i) for i in chunk[first : first + 16]], range(0, len(chunk), 16))  # noqa: B023
            yield from zip(chunk, (result for job in jobs for result in job), strict=True)
            progress.advance(len(chunk))


def hash_images(source: Source, decoder: Decoder, indices: NDArray[np.int64]) -> Hashes:
    decoder = replace(decoder, least_side=LEAST_SIDE)
    return _hashes(lambda index: hash_of(decoder.load_raw(source, index), decoder), indices)


def hash_each_way(source: Source, decoder: Decoder, indices: NDArray[np.int64]) -> list[Hashes]:
    """As they are read; without transparency and EXIF; and whatever range, window or bands are chosen."""
    reading = replace(decoder, least_side=LEAST_SIDE)
    have_extras: set[int] = set()

    def as_read(index: int) -> Hashes:
        raw = reading.load_raw(source, index)
        if raw.has_alpha or raw.turn != 1:
            have_extras.add(index)
        return hash_of(raw, reading)

    ways = [_hashes(as_read, indices)]
    if (rows := np.isin(indices, list(set().union(*dist.all_gather_objects(have_extras))))).any():
        ways.append(ways[0].copy())
        ways[-1][rows] = _hashes(
            lambda i: hash_of(reading.load_raw(source, i).without_extras(), reading), indices[rows]
        )
    if decoder.value_range or decoder.bands or decoder.band_names or decoder.channels:
        plain = Decoder(least_side=LEAST_SIDE, max_pixels=decoder.max_pixels, value_range=(0, np.inf))  # no windows
        ways.append(_hashes(lambda index: plain_hash_of(plain.load_raw(source, index)), indices))
    return ways


def _hashes(hash_one: Callable[[int], Hashes], indices: NDArray[np.int64]) -> Hashes:
    mine = np.array_split(indices, dist.world_size())[dist.rank()]
    hashes = np.zeros(len(mine), HASH)
    for row, (_, result) in enumerate(for_each_image(hash_one, mine.tolist(), "looking for copies")):
        if not isinstance(result, UnreadableImage):
            hashes[row] = result
    return np.concatenate(dist.all_gather_objects(hashes, "to look for copies"))
