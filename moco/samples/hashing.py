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
from moco.samples.copies import HASH, LEAST_SIDE, Hashes, hash_of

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
    decoder, mine = replace(decoder, least_side=LEAST_SIDE), np.array_split(indices, dist.world_size())[dist.rank()]
    hashes = np.zeros(len(mine), HASH)
    results = for_each_image(
        lambda i: hash_of(decoder.load_raw(source, i), decoder), mine.tolist(), "looking for copies"
    )
    for row, (_, result) in enumerate(results):
        if not isinstance(result, UnreadableImage):
            hashes[row] = result
    return np.concatenate(dist.all_gather_objects(hashes, "to look for copies"))
