"""Doing one thing to every image of a data set."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from common import console, dist, hardware
from common.errors import UsageError
from moco.data.raw import UnreadableImage

T = TypeVar("T")


def for_each_image(
    work: Callable[[int], T], order: Sequence[int], label: str
) -> Iterator[tuple[int, T | UnreadableImage]]:
    """In order, on all cores, with a bounded number of results waiting."""

    if dist.world_size() > 1:
        raise UsageError("this command runs in one process, on all cores: start it without a launcher or --nprocs")

    def attempt(index: int) -> T | UnreadableImage:
        try:
            return work(index)
        except UnreadableImage as error:
            return error

    with (
        ThreadPoolExecutor(hardware.cores_for(dist.placement())) as pool,
        console.Progress(label, len(order), unit="image", visible=True) as progress,
    ):
        for start in range(0, len(order), 256):
            chunk = order[start : start + 256]
            yield from zip(chunk, pool.map(attempt, chunk), strict=True)
            progress.advance(len(chunk))
