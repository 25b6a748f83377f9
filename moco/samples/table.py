"""What every layout is read into: a table of images by number, each with its split, label and group."""

import hashlib
import os
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from itertools import compress, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moco.images.source import Content, Source
from moco.samples.split import hold_out

NO_LABEL = -1


class Split(IntEnum):
    TRAIN = 0
    VAL = 1
    TEST = 2
    UNUSED = 3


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


def fingerprint(*arrays: NDArray[Any]) -> str:
    digest = hashlib.sha256()
    for values in arrays:
        digest.update(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:16]


@dataclass(frozen=True)
class Tags:
    """Labels of which an image has any number."""

    names: Sequence[str]
    sets: NDArray[np.bool_]  # [combination, tag]
    set_of: NDArray[np.int32]  # each image's combination, or NO_LABEL

    def of(self, indices: NDArray[np.int64]) -> NDArray[np.bool_]:
        """[n, tag]; an image without labels has none."""
        return self.sets[self.set_of[indices]] & (self.set_of[indices, None] != NO_LABEL)


@dataclass(frozen=True)
class _Subset:
    whole: Source
    rows: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, index: int) -> Content:
        return self.whole.read(int(self.rows[index]))

    def name(self, index: int) -> str:
        return self.whole.name(int(self.rows[index]))

    def file(self, index: int) -> str | None:
        return self.whole.file(int(self.rows[index]))


@dataclass(frozen=True)
class Samples:
    name: str
    source: Source
    splits: NDArray[np.int8]
    labels: NDArray[np.int32]  # into `classes`, or NO_LABEL
    classes: Sequence[str]
    fingerprint: str  # changes with the data, but not with its place; file sizes come after a slash
    notes: Sequence[str] = ()  # what was read as what, and what was left out
    doubts: Sequence[str] = ()  # what may have been read wrongly, each with the flag that settles it
    tags: Tags | None = None  # in place of classes
    groups: NDArray[np.int32] | None = None  # into `group_names`, or -1. No split that we make divides a group
    group_names: Sequence[str] = ()
    packed_bands: tuple[int, ...] | None = None  # those that `moco pack` kept; empty if it did not record them
    origin: str = ""  # for a table of names, the data that they were found in

    @property
    def outputs(self) -> Sequence[str]:
        """A classifier's: the classes, or the tags."""
        return self.classes if self.tags is None else self.tags.names

    @property
    def has_label(self) -> NDArray[np.bool_]:
        return np.asarray((self.labels if self.tags is None else self.tags.set_of) != NO_LABEL)

    def targets(self, indices: NDArray[np.int64]) -> NDArray[Any]:
        """[n] class numbers, or [n, tag]."""
        return self.labels[indices].astype(np.int64) if self.tags is None else self.tags.of(indices)

    def label_name(self, index: int) -> str:
        """Its class, or its tags with bars between them; or else empty."""
        if self.tags is not None:
            return "|".join(compress(self.tags.names, self.tags.of(np.array([index]))[0]))
        return "" if self.labels[index] == NO_LABEL else self.classes[self.labels[index]]

    def subset(self, rows: NDArray[np.int64]) -> "Samples":
        return replace(
            self,
            source=_Subset(self.source, rows),
            splits=self.splits[rows],
            labels=self.labels[rows],
            fingerprint=f"{fingerprint(rows)}{self.fingerprint}",
            tags=self.tags and replace(self.tags, set_of=self.tags.set_of[rows]),
            groups=None if self.groups is None else self.groups[rows],
        )

    @cached_property
    def train(self) -> NDArray[np.int64]:
        """The images to pretrain on, with or without labels. Data with no training split is used whole."""
        train = np.flatnonzero(self.splits == Split.TRAIN)
        return train if len(train) else np.flatnonzero(self.splits != Split.UNUSED)

    @cached_property
    def labelled(self) -> "Labelled | None":
        """The images to fit and to score a classifier on, if the labels allow it."""
        train = self.train[self.labels[self.train] != NO_LABEL]
        known = np.unique(self.labels[train])
        if len(known) < 2:
            return None
        for part in (Split.VAL, Split.TEST) if (self.splits == Split.TRAIN).any() else ():
            val = np.flatnonzero((self.splits == part) & (self.labels != NO_LABEL))
            if np.isin(self.labels[val], known).any():
                return Labelled(train, val, part.name.lower())
        train, val = hold_out(train, self.labels, self.groups)
        return Labelled(train, val, "held out") if len(val) else None


@dataclass(frozen=True)
class Labelled:
    train: NDArray[np.int64]
    val: NDArray[np.int64]
    val_name: str
