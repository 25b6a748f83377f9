"""Training speed. It counts waiting for data, but not start-up, evaluation or saving."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from common import dist, hardware

T = TypeVar("T")


class Meter:
    def __init__(self) -> None:
        self._images, self._seconds, self._waited = 0, 0.0, 0.0
        self._since: float | None = time.perf_counter()
        self.warm = False

    def timed(self, batches: Iterable[T]) -> Iterator[T]:
        asked = time.perf_counter()
        for batch in batches:
            self._waited += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

    def count(self, images: int) -> None:
        if not self.warm and self._images:  # the first step compiles and tunes; it counts only if it is the only one
            self._images, self._seconds, self._waited, self.warm = 0, 0.0, 0.0, True
        self._images += images
        if not self.warm:
            self._settle()

    @contextmanager
    def paused(self) -> Iterator[None]:
        if self._since is None:
            yield
            return
        self._settle()
        self._since = None
        try:
            yield
        finally:
            self._since = time.perf_counter()

    def take(self) -> tuple[int, float, float]:
        """Images, seconds and seconds of waiting since the last call."""
        self._settle()
        taken = self._images, self._seconds, self._waited
        self.warm |= self._images > 0
        self._images, self._seconds, self._waited = 0, 0.0, 0.0
        return taken

    def _settle(self) -> None:
        if self._since is not None:
            hardware.synchronize(dist.device())  # queued steps belong to the time before now
            now = time.perf_counter()
            self._seconds, self._since = self._seconds + now - self._since, now
