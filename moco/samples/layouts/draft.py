"""The table that the rules fill in, one after another: a row for each sample."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import repeat
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from common.errors import UsageError
from common.text import opener
from moco.config.options import LayoutOptions
from moco.samples.cache import stamp
from moco.samples.files import Files, decoded
from moco.samples.layouts.column import Column, Label, distinct, numbered, side_by_side, usual_spellings
from moco.samples.listing import Folder, absolute, checksum, without_suffix
from moco.samples.seen import kind_of, plain_id
from moco.samples.table import Checksums, Provenance, Samples, Split, Stamp, coded, pack_others

NONE = "none"  # as the value of a flag, it turns a rule off
_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training", "trainval", "labeled", "labelled", "unlabeled", "unlabelled"), Split.TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), Split.VAL),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "holdout", "heldout"), Split.TEST),
}
_OF_THE_PATH = re.compile(r"(folder(?!-)|stem|stem:(?=-))(?P<number>-?[1-9]\d?)")
_PARTS = re.compile(r"(?<![^\W_])(?=[a-f]*\d)[\da-f]{6,}(?![^\W_])|\d+|[^\W\d_]+", re.IGNORECASE)


class Shard(str):
    """An archive or Parquet file as a level of folders. Its name may tell a split, but never a class."""


@dataclass
class Account:
    """What was read and what was left out: in words for the user, and as facts for the Provenance."""

    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    watched: list[Stamp] = field(default_factory=list)
    opened: dict[str, str] = field(default_factory=dict)
    label_tables: dict[str, int] = field(default_factory=dict)
    unmatched_globs: Sequence[str] = ()
    has_chosen_labels: bool = False
    group_heads: list[str] = field(default_factory=list)
    packed_band_names: Sequence[str] = ()
    rival_masks: Sequence[str] = ()
    others: list[pa.Array] = field(default_factory=list)
    checksums: Checksums = field(default_factory=Checksums)


class Draft:
    def __init__(self, files: Files, folders: Column[Folder] | None = None, account: Account | None = None) -> None:
        if folders is None:
            paths = Column.of(name.rpartition("/")[0] for name in decoded(files.names))
            folders = paths.map(lambda path: tuple(filter(None, path.split("/"))))
        self.files = files
        self.folders = folders
        self.account = account or Account()
        self.names = files.names
        self.splits = np.zeros(len(files), np.int8)
        self.labels = Column[Label].empty(len(files))
        self.groups = Column[str].empty(len(files))
        self.spare: dict[str, Column[str]] = {}  # columns of tables that have no role, and may hold ids
        self.stored_paths: pa.Array | None = None  # that Parquet files keep with their images; empty for other images
        self.masks: pa.Array | None = None
        self.class_order: Sequence[str] | None = None  # see `numbered`
        self.class_folders: Sequence[str] = ()  # where the classes are folders
        self.folder_warnings: list[str] = []  # about those
        self.classes_may_be_groups = False  # they are named like ids, and so give way to a table's labels
        self.packed_bands: tuple[int, ...] | None = None

    @classmethod
    def named(cls, names: pa.Array) -> "Draft":
        """Of images that lie elsewhere. The caller gives the finished table their places and stamps."""
        return cls(Files.loose("", names, np.zeros(len(names), np.int64)))

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[str]:
        return decoded(self.names)

    def name(self, row: int | np.integer) -> str:
        return os.fsdecode(self.names[int(row)].as_py())

    def note(self, words: str) -> None:
        self.account.notes.append(words)

    def warn(self, words: str) -> None:
        self.account.warnings.append(words)

    def watch(self, files: Files, rows: Iterable[int]) -> None:
        """Files whose content has been read, and may change while their size does not."""
        for path in filter(None, map(files.file, rows)):
            with suppress(OSError):
                self.account.watched.append(stamp(path))

    def depends_on(self, path: Path) -> None:
        """A file beside the images that says something of their labels."""
        self.account.watched.append(stamp(path))
        self.account.checksums.add(os.path.relpath(path, self.files.root), checksum(path.name, opener(path)))

    @property
    def width(self) -> int:
        """Files of one sample."""
        return len(self.files) // max(1, len(self))

    def keep(self, rows: NDArray[np.int64]) -> None:
        width = self.width
        self.files = self.files.take((width * rows[:, None] + np.arange(width)).flatten())
        self.names = self.files.names if width == 1 else self.names.take(rows)
        self.splits = self.splits[rows]
        self.folders = self.folders.take(rows)
        self.labels = self.labels.take(rows)
        self.groups = self.groups.take(rows)
        self.spare = {head: column.take(rows) for head, column in self.spare.items()}
        if self.stored_paths is not None:
            self.stored_paths = self.stored_paths.take(rows)
        if self.masks is not None:
            self.masks = self.masks.take(rows)

    def leave_out(self, unwanted: NDArray[np.bool_]) -> None:
        self.account.others.append(self.names.filter(unwanted))
        self.keep(np.flatnonzero(~unwanted))

    def places(self, rows: NDArray[np.int64] | NDArray[np.bool_]) -> str:
        """For the account: the folders of these samples, with their counts."""
        chosen = self.folders.take(rows)
        return by_folder(Counter(dict(zip(chosen.values, np.bincount(chosen.codes).tolist(), strict=True))))

    def name_classes(self, names: Sequence[str]) -> None:
        """Of labels that are numbers from 0, or that are just the numbers from 1 to the last name's."""
        names = distinct(names)
        first = int(set(self.labels.values) == {str(number + 1) for number in range(len(names))})
        named: dict[Label, str] = {str(number): name for number, name in enumerate(names, first)}
        numbers = [label for label in self.labels.values if isinstance(label, str) and label.isdecimal()]
        if names and (unnamed := sorted(set(numbers) - named.keys() - set(names))):
            self.warn(
                f"the label {unnamed[0]} has no name among the {len(names)} that are listed: list a name for each"
            )
        self.labels = self.labels.map(lambda label: named.get(label, label))
        self.class_order = names or self.class_order

    def forget_classes(self) -> None:
        self.labels = Column.empty(len(self))
        self.class_folders = ()
        self.folder_warnings = []

    def level_of(self, path: str) -> str:
        """The column that has this folder."""
        name = path.rpartition("/")[2]
        return next((f"folder{folder.index(name) + 1}" for folder in self.folders.values if name in folder), "folder1")

    def apply_levels(self, options: LayoutOptions) -> None:
        """Where a flag names a level of folders, or a part of the names, as its column."""
        if levels := [self._level(name) for name in options.label_column if is_of_the_path(name)]:
            self.labels = side_by_side(levels).map(lambda names: "/".join(filter(None, names)) or None)
            self.class_order = None
            self.class_folders = sorted(map(str, self.labels.values))
        if is_of_the_path(options.split_column):
            parts = self._level(options.split_column).map(split_named)
            self.splits = parts.spread(parts.values, Split.UNUSED).astype(np.int8)
        if is_of_the_path(options.group_column):
            self.groups = self._level(options.group_column)

    def _level(self, name: str) -> Column[str]:
        if not (column := self.column(name)).values:
            what = "level of folders" if name.startswith("folder") else "part of a file's name"
            raise UsageError(f"{name} names a {what} that no image has, as {self.name(0)} shows")
        return column

    def column(self, name: str) -> Column[str]:
        """Of the paths, or a spare one."""
        if not (match := _OF_THE_PATH.fullmatch(name)):
            return self.spare[name]
        number = int(match["number"])
        if ":" in name:
            return Column.of("_".join(parts[:number]) or None for parts in self.stems())

        def pick(items: Sequence[str]) -> str | None:
            return str(items[number - (number > 0)]) if len(items) >= abs(number) else None

        return self.folders.map(pick) if name.startswith("folder") else Column.of(map(pick, self.stems()))

    def stems(self) -> Iterator[list[str]]:
        """The words, numbers and hashes in each file's name. A row of an array has none."""
        stored = repeat("") if self.stored_paths is None else decoded(self.stored_paths)
        for name, path in zip(self, stored, strict=False):
            base = (path or ("" if name.endswith("]") else name)).rpartition("/")[2]
            yield _PARTS.findall(without_suffix(base))

    def add_spare(self, head: str, rows: NDArray[np.int64], column: Column[str]) -> None:
        self.spare[head] = self.spare.get(head, Column.empty(len(self))).with_rows(rows, column)

    def join_spellings(self) -> None:
        """Of classes that no list has declared."""
        if self.class_order or not (usual := usual_spellings(self.labels)):
            return

        def respelled(label: Label) -> Label:
            if isinstance(label, str):
                return usual.get(label, label)
            return tuple(sorted({usual.get(tag, tag) for tag in label}))

        self.labels = self.labels.map(respelled)
        self.class_folders = [name for name in self.class_folders if name not in usual]
        self.note("one class in several spellings: " + few(f"{other!r} is {name!r}" for other, name in usual.items()))

    def finish(self) -> Samples:
        account = self.account
        if self.class_folders:
            self.note(f"classes: the folders {few(self.class_folders)}")
        provenance = Provenance(
            root=self.files.root,
            containers=self.files.containers,
            watched=account.watched,
            opened=account.opened,
            label_tables=account.label_tables,
            unmatched_globs=account.unmatched_globs,
            has_chosen_labels=account.has_chosen_labels,
            group_kind=kind_of([*account.group_heads, *self.groups.values[:1]]),
            packed_band_names=account.packed_band_names,
            rival_masks=account.rival_masks,
            others=pack_others(account.others, account.checksums),
        )
        labels, tag_names = numbered(self.labels, self.class_order)
        spellings: dict[str, str] = {}
        groups = self.groups.take(np.arange(len(self))).map(lambda name: spellings.setdefault(plain_id(name), name))
        columns = {
            "name": self.names,
            **self.files.as_columns(self.width),
            "split": self.splits,
            "label": labels,
            "mask": pa.nulls(len(self), pa.large_binary()) if self.masks is None else self.masks,
            "group": coded(groups.codes, groups.values),
        }
        return Samples(
            "",
            pa.table(columns),
            provenance,
            tag_names=tag_names,
            notes=account.notes,
            warnings=[*self.folder_warnings, *account.warnings],
            packed_bands=self.packed_bands,
        )


def as_paths(levels: Sequence[Column[str]]) -> Column[Label]:
    """Several columns as one class, such as cat/tabby."""
    return side_by_side(levels).map(lambda names: None if None in names else "/".join(map(str, names)))


def label_table_names(options: LayoutOptions) -> list[str]:
    """What --labels names: files by their absolute paths, and else paths inside the data."""
    return [str(absolute(name)) if name != NONE and absolute(name).is_file() else name for name in options.labels]


def split_named(name: str) -> Split | None:
    return _SPLIT_NAMES.get(name.strip().lower().replace("_", "").replace("-", ""))


def is_of_the_path(column: str) -> bool:
    """folder1 is the top level of folders; stem1 is the first part of a name, stem-1 the last, stem:-1 the rest."""
    return bool(_OF_THE_PATH.fullmatch(column))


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
