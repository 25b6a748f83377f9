import os
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moco.samples.table import Split

_PART_NAMES = {
    **dict.fromkeys(("train", "training", "trainval", "labeled", "labelled", "unlabeled", "unlabelled"), Split.TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), Split.VAL),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "holdout", "heldout"), Split.TEST),
}


def part_named(name: str) -> Split | None:
    return _PART_NAMES.get(name.strip().lower().replace("_", "").replace("-", ""))


@dataclass(frozen=True)
class Names:
    """Millions of paths in two arrays, which can be mapped from disk. As a list they would take 3 times the memory."""

    text: NDArray[np.uint8]
    ends: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, index: int | np.integer[Any]) -> str:
        return os.fsdecode(self.text[self.ends[index - 1] if index else 0 : self.ends[index]].tobytes())

    def __iter__(self) -> Iterator[str]:
        for first in range(0, len(self), 2**16):  # far quicker than one by one
            start = int(self.ends[first - 1]) if first else 0
            ends = (self.ends[first : first + 2**16] - start).tolist()
            text = self.text[start : start + ends[-1]].tobytes()
            yield from (os.fsdecode(text[begin:end]) for begin, end in pairwise([0, *ends]))

    @classmethod
    def of(cls, names: Iterable[str]) -> "Names":
        builder = NamesBuilder()
        for name in names:
            builder.append(name)
        return builder.build()

    def take(self, rows: NDArray[np.int64]) -> "Names":
        return Names.of(map(self.__getitem__, rows))


class NamesBuilder:
    def __init__(self) -> None:
        self._text, self._ends = bytearray(), array("q")

    def append(self, name: str) -> None:
        self._text += os.fsencode(name)
        self._ends.append(len(self._text))

    def build(self) -> Names:
        return Names(np.frombuffer(self._text, np.uint8), np.frombuffer(self._ends, np.int64))
