"""What every layout is read into: images by number, and which of them train and which validate."""

import hashlib
import os
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from common import seeded

NO_LABEL = -1
HELD_OUT_SHARE, HELD_OUT_MOST = 0.1, 5000

Content = bytes | NDArray[Any] | Image.Image  # an encoded file, or pixels


class Part(IntEnum):
    TRAIN = 0
    VAL = 1
    TEST = 2
    UNUSED = 3


_PART_NAMES = {
    **dict.fromkeys(("train", "training", "unlabeled", "unlabelled"), Part.TRAIN),
    **dict.fromkeys(("val", "valid", "validation"), Part.VAL),
    **dict.fromkeys(("test", "testing"), Part.TEST),
}


def part_named(name: str) -> Part | None:
    return _PART_NAMES.get(name.strip().lower())


class Source(Protocol):
    """Images by number. `read` is called from several threads."""

    def __len__(self) -> int: ...

    def read(self, index: int) -> Content: ...

    def name(self, index: int) -> str: ...


@dataclass(frozen=True)
class Names:
    """Millions of paths in two arrays, which can be mapped from disk. As a list they would take 3 times the memory."""

    text: NDArray[np.uint8]
    ends: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, index: int) -> str:
        return os.fsdecode(self.text[self.ends[index - 1] if index else 0 : self.ends[index]].tobytes())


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
class Dataset:
    name: str
    source: Source
    parts: NDArray[np.int8]
    labels: NDArray[np.int32]  # into `classes`, or NO_LABEL
    classes: Sequence[str]
    fingerprint: str  # changes with the data, but not with its place; file sizes come after a slash
    notes: Sequence[str] = field(default_factory=tuple)  # what the user should know about how it was read

    @cached_property
    def train(self) -> NDArray[np.int64]:
        """The images to pretrain on, with or without labels. Data with no training split is used whole."""
        train = np.flatnonzero(self.parts == Part.TRAIN)
        return train if len(train) else np.flatnonzero(self.parts != Part.UNUSED)

    @cached_property
    def labelled(self) -> "Labelled | None":
        """The images to fit and to score a classifier on, if the labels allow it."""
        train = self.train[self.labels[self.train] != NO_LABEL]
        known = np.unique(self.labels[train])
        if len(known) < 2:
            return None
        for part in (Part.VAL, Part.TEST) if (self.parts == Part.TRAIN).any() else ():
            val = np.flatnonzero((self.parts == part) & (self.labels != NO_LABEL))
            if np.isin(self.labels[val], known).any():
                return Labelled(train, val, part.name.lower())
        train, val = hold_out(train, self.labels)
        return Labelled(train, val, "held out") if len(val) else None


@dataclass(frozen=True)
class Labelled:
    train: NDArray[np.int64]
    val: NDArray[np.int64]
    val_name: str


def stratified(indices: NDArray[np.int64], labels: NDArray[np.int32], share: float, purpose: str) -> NDArray[np.bool_]:
    """Choose this share of each class, and at least one image. The choice is the same for every run on the data."""
    shuffled = seeded.permutation((purpose,), len(indices))
    by_class = shuffled[np.argsort(labels[indices][shuffled], kind="stable")]
    counts = np.unique(labels[indices], return_counts=True)[1]
    place_in_class = np.arange(len(indices)) - np.repeat(counts.cumsum() - counts, counts)
    chosen = np.zeros(len(indices), bool)
    chosen[by_class] = place_in_class < np.repeat(np.maximum(1, np.round(share * counts)), counts)
    return chosen


def hold_out(indices: NDArray[np.int64], labels: NDArray[np.int32]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Split into images to keep and images held out. A class of one image is kept."""
    held = stratified(indices, labels, min(HELD_OUT_SHARE, HELD_OUT_MOST / len(indices)), "hold out")
    held &= np.bincount(labels[indices])[labels[indices]] > 1
    return indices[~held], indices[held]


def sample(indices: NDArray[np.int64], most: int, purpose: str) -> NDArray[np.int64]:
    """At most this many, in their order. The choice is the same for every run on the data."""
    if len(indices) <= most:
        return indices
    return indices[np.sort(seeded.permutation((purpose,), len(indices))[:most])]
