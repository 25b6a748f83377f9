"""Unreadable images: named once for the whole run, counted, and fatal past a share."""

from collections.abc import Mapping

from common import dist
from common.errors import RunError
from moco.images.source import Source


class Skipped:
    def __init__(self, source: Source, most: float, known: dict[int, str] | None = None) -> None:
        self.source, self.most = source, most
        self.known = {} if known is None else known  # index: name and reason; the same on all ranks
        self._new: dict[int, str] = {}
        if len(self.known) > most * len(source):  # the last start stopped for these; they may be readable now
            self.known.clear()

    def note(self, unreadable: Mapping[int, str]) -> None:
        self._new |= {index: reason for index, reason in unreadable.items() if index not in self.known}

    def announce(self) -> None:
        """Pool what the ranks have noted. All of them must call this together."""
        new = {index: reason for found in dist.all_gather_objects(self._new) for index, reason in found.items()}
        self._new = {}
        for index in sorted(new):
            self.known[index] = f"{self.source.name(index)}: {new[index]}"
            dist.rank_zero_warn(f"skipping {self.known[index]}")

    def check(self) -> None:
        if len(self.known) > self.most * len(self.source):
            raise RunError(
                f"{len(self.known):,} of {len(self.source):,} images can't be read, which is more than "
                f"--max-skipped {self.most:g}: mend them (moco check lists them), or raise the limit"
            )
