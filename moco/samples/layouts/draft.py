"""The table that the rules fill in, one after another: a row for each sample."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from common.errors import UsageError
from moco.config.options import LayoutOptions
from moco.samples.files import FILE, encoded
from moco.samples.files import Files as Placed
from moco.samples.layouts.column import Column, Label, numbered, side_by_side
from moco.samples.layouts.files import LOOSE, Files, Stamp
from moco.samples.layouts.names import Names, part_named
from moco.samples.table import Provenance, Samples, Split, coded, new_table, tag_column

Folder = tuple[str, ...]
NONE = "none"  # as the value of a flag, it turns a rule off


class Shard(str):
    """An archive or Parquet file as a level of folders. Its name may tell a split, but never a class."""


@dataclass
class Draft:
    files: Files
    names: Names
    folders: Column[Folder]
    splits: NDArray[np.int8]
    labels: Column[Label]
    groups: Column[str]
    masks: pa.Array | None = None
    class_order: Sequence[str] | None = None  # see `numbered`
    packed_bands: tuple[int, ...] | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    stamps: list[Stamp] = field(default_factory=list)

    @classmethod
    def of(cls, files: Files, folders: Column[Folder]) -> "Draft":
        count = len(files)
        return cls(files, files.names, folders, np.zeros(count, np.int8), Column.empty(count), Column.empty(count))

    @classmethod
    def named(cls, files: Files) -> "Draft":
        folders = Column.of(name.rpartition("/")[0] for name in files.names)
        return cls.of(files, folders.map(lambda folder: tuple(filter(None, folder.split("/")))))

    def __len__(self) -> int:
        return len(self.names)

    @property
    def width(self) -> int:
        """Files of one sample."""
        return len(self.files) // max(1, len(self))

    def keep(self, rows: NDArray[np.int64]) -> None:
        if self.width == 1:
            self.files = self.files.take(rows)
            self.names = self.files.names
        else:
            self.files = self.files.take((self.width * rows[:, None] + np.arange(self.width)).flatten())
            self.names = self.names.take(rows)
        self.splits, self.folders = self.splits[rows], self.folders.take(rows)
        self.masks = None if self.masks is None else self.masks.take(rows)
        self.labels, self.groups = self.labels.take(rows), self.groups.take(rows)

    def places(self, rows: NDArray[np.int64] | NDArray[np.bool_]) -> str:
        """For the account: the folders of these samples, with their counts."""
        chosen = self.folders.take(rows)
        return by_folder(Counter(dict(zip(chosen.values, np.bincount(chosen.codes).tolist(), strict=True))))

    def apply_levels(self, options: LayoutOptions) -> None:
        """Where a flag names a level of folders as its column."""
        if levels := [self._level(name) for name in options.label_column if is_level(name)]:
            self.labels = side_by_side(levels).map(lambda names: None if None in names else "/".join(map(str, names)))
            self.class_order = None
            self.notes.append(f"classes: the folders {few(sorted(map(str, self.labels.values)))}")
        if is_level(options.split_column):
            parts = self._level(options.split_column).map(part_named)
            self.splits = parts.spread(parts.values, Split.UNUSED).astype(np.int8)
        if is_level(options.group_column):
            self.groups = self._level(options.group_column)

    def _level(self, name: str) -> Column[str]:
        depth = int(name.removeprefix("folder"))
        column = self.folders.map(lambda folder: str(folder[depth - 1]) if len(folder) >= depth else None)
        if not column.values:
            raise UsageError(f"{name} names a level of folders that no image has, as {self.names[0]} shows")
        return column

    def finish(self, name: str) -> Samples:
        labels, classes, tags = numbered(self.labels, self.class_order)
        groups = self.groups.take(np.arange(len(self)))
        old = self.files
        sizes = (
            old.sizes
            if len(old.sizes)
            else np.fromiter((_size(os.path.join(old.root, n)) for n in old.names), np.int64)
        )
        places = old.places if len(old.places) else np.tile(LOOSE, (len(old), 1))
        listed = pa.table([encoded(old.names), sizes, *places.T], names=FILE.names).cast(FILE)
        table = new_table(encoded(self.names), **Placed(listed, old.root).as_columns(self.width))
        provenance = Provenance(root=old.root, containers=old.containers, watched=self.stamps)
        samples = Samples(
            name, table, provenance, None, tags and tags.names, self.notes, self.warnings, self.packed_bands
        )
        if self.masks is not None:
            samples = samples.with_columns(mask=self.masks)
        label = tag_column(tags) if tags else coded(labels, classes)
        return samples.with_columns(split=self.splits, label=label, group=coded(groups.codes, groups.values))


def _size(path: str) -> int:
    try:
        return os.stat(path).st_size
    except (OSError, ValueError):
        return -1


def is_level(column: str) -> bool:
    """folder1 is the top level of folders, folder2 the next."""
    return bool(re.fullmatch(r"folder[1-9]\d?", column))


def shown(folder: Folder) -> str:
    if not folder:
        return "the top folder"
    return "/".join(folder) + ("*" if isinstance(folder[-1], Shard) else "/")


def by_folder(counts: Counter[Folder]) -> str:
    return few([f"{shown(folder)} ({count:,})" for folder, count in counts.most_common()])


def few(names: Iterable[str], most: int = 3) -> str:
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def words_of(name: str) -> list[str]:
    """'JPEGImages_v2' has jpeg, images and v."""
    return [word.lower() for word in re.findall(r"[A-Z]?[^\W\dA-Z_]+|[A-Z]+(?![^\W\dA-Z_])", name)]
