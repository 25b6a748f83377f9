"""The images whose labels have taught a network. Known by content and group, they can't score it anywhere."""

from dataclasses import dataclass

import numpy as np

from moco.samples.copies import HASH, Hashes


@dataclass(frozen=True, eq=False)
class Seen:
    hashes: Hashes
    groups: tuple[str, ...] = ()
    is_complete: bool = True  # or else others have taught it too, which were not recorded

    def __bool__(self) -> bool:
        return len(self.hashes) > 0 or not self.is_complete

    def __or__(self, other: "Seen") -> "Seen":
        hashes = np.concatenate([self.hashes, other.hashes])
        return Seen(hashes, (*self.groups, *other.groups), self.is_complete and other.is_complete)


NOTHING = Seen(np.empty(0, HASH))
UNRECORDED = Seen(np.empty(0, HASH), is_complete=False)
