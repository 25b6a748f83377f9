"""What its layouts share: which files are images, the names of splits, and collecting an index."""

from array import array
from collections.abc import Hashable, Sequence
from pathlib import Path

import numpy as np

from moco.data.dataset import NO_LABEL, Part
from moco.data.layouts import files
from moco.data.layouts.index import Index

IMAGE_SUFFIXES = files.IMAGE_SUFFIXES - files.DICOM_SUFFIXES
HEAD_BYTES = 12  # too few to show DICOM
_PART_NAMES = {
    **dict.fromkeys(("train", "training", "unlabeled", "unlabelled"), Part.TRAIN),
    **dict.fromkeys(("val", "valid", "validation"), Part.VAL),
    **dict.fromkeys(("test", "testing"), Part.TEST),
}


def part_named(name: str) -> Part | None:
    return _PART_NAMES.get(name.strip().lower())


def is_image_name(name: str) -> bool | None:
    return None if files.suffix_of(name) in files.DICOM_SUFFIXES else files.is_image_name(name)


class IndexBuilder:
    """Collects images one by one. Each belongs to a group, such as its folder, whose split and class come later."""

    def __init__(self) -> None:
        self.groups: dict[Hashable, int] = {}
        self._files, self._group_of = files.FilesBuilder(), array("i")

    def __len__(self) -> int:
        return len(self._group_of)

    def add(self, name: str, group: Hashable, size: int | None = None, place: Sequence[int] = ()) -> None:
        self._files.add(name, size, place)
        self._group_of.append(self.groups.setdefault(group, len(self.groups)))

    def build(
        self,
        root: Path,
        meanings: Sequence[tuple[Part, str | None]],
        classes: Sequence[str],
        containers: Sequence[str] = (),
    ) -> Index:
        """`meanings` holds each group's split and class, in the order of `groups`."""
        number = {name: label for label, name in enumerate(classes)}
        parts = np.array([part for part, _ in meanings], np.int8)
        labels = np.array([NO_LABEL if name is None else number[name] for _, name in meanings], np.int32)
        group_of, found = np.frombuffer(self._group_of, np.int32), self._files.build(root, containers)
        return Index(found, found.names, parts[group_of], labels[group_of], list(classes))


def sorted_classes(meanings: Sequence[tuple[Part, str | None]], *, as_numbers: bool) -> list[str]:
    names = sorted({name for _, name in meanings if name is not None})
    return sorted(names, key=int) if as_numbers and all(name.isdecimal() for name in names) else names
