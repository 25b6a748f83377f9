"""What every layout is read into: one Arrow table, with a row for each image.

| column | holds |
| --- | --- |
| name | its path in the data, or such a name as x_train[7] |
| place | where its files lie; or, in arrays and a user's Dataset, its number |
| stamp | its files' size; in arrays and a user's Dataset, a checksum of its pixels |
| checksum | in a run's table, of its files' content; -1 where a large data set's sample left it out |
| split | a Split |
| label | its class, or a JSON list of its tags; or null |
| mask | the name of its mask file, or null |
| group | its patient, site or video, or null. No split that we make divides a group |
| role | a Role. This column and the next two are added by `split.divide` |
| unit | its copies and its group, as one number; -1 where it was not compared |
| leaks | whether it owes something to an image that has taught, and so must not score |

Labels and groups are dictionary-encoded, and their numbers are those of the dictionaries.
"""

import hashlib
import json
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from itertools import compress
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from moco.images.source import Content, Source
from moco.samples.files import BandFiles, Files, NamesBuilder, decoded, whole

NO_LABEL = -1
_ANY_TEXT = "surrogatepass"  # a class may be named by a folder whose name is not UTF-8
_OTHERS = pa.schema({"name": pa.large_binary(), "checksum": pa.int64()})

Stamp = tuple[str, int, int]  # a path, with its time of change and its size


class Split(IntEnum):
    TRAIN = 0
    VAL = 1
    TEST = 2
    UNUSED = 3


class Role(IntEnum):
    NONE = 0
    TEACHES = 1
    SCORES = 2  # unless it leaks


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
class Provenance:
    """What it takes to read the rows' places, and to find them again without a guess."""

    kind: Literal["files", "arrays", "cifar", "dataset"] = "files"
    location: str = ""  # the data's absolute path
    root: str = ""  # see Files
    containers: Sequence[str] = ()
    watched: Sequence[Stamp] = ()  # while these hold, so do the places
    # What images were read from: an archive and what its members' names begin with, a Parquet file and its column, or
    # an array and its order of axes and shape.
    opened: Mapping[str, str] = field(default_factory=dict)
    listed_in: int | None = None  # where the data is a table of paths or names, its checksum
    label_tables: Mapping[str, int] = field(default_factory=dict)  # what --labels named, with checksums
    unmatched_globs: Sequence[str] = ()  # of --include and --exclude
    has_chosen_labels: bool = False  # of images that `moco select` chose, which are no random sample
    group_kind: str = ""  # see `seen.kind_of`
    packed_band_names: Sequence[str] = ()  # of the bands that `moco pack` chose, which its pictures can't hold
    rival_masks: Sequence[str] = ()  # two of one image, if any has several
    others: bytes = b""  # see `pack_others`


@dataclass(frozen=True, eq=False)
class Samples:
    name: str
    table: pa.Table
    provenance: Provenance = field(default_factory=Provenance)
    held: Source | None = None  # images that are no files: arrays, or a user's Dataset
    tag_names: Sequence[str] | None = None  # where the labels are tags
    notes: Sequence[str] = ()  # what was read as what, and what was left out
    warnings: Sequence[str] = ()  # what may be misread, and the flag that settles it. Any one stops a score
    packed_bands: tuple[int, ...] | None = None  # those that `moco pack` kept; empty if it did not record them
    origin: str = ""  # for a table of names, the data that they were found in

    def __len__(self) -> int:
        return len(self.table)

    def names(self) -> pa.LargeBinaryArray:
        return whole(self.table["name"])

    def column(self, name: str) -> NDArray[Any] | None:
        """Read-only. Of labels and groups, it gives the numbers."""
        return _as_numpy(whole(self.table[name])) if name in self.table.column_names else None

    def with_columns(self, **columns: NDArray[Any] | pa.Array) -> "Samples":
        """Adds them, or replaces those of the same names."""
        present = dict(zip(self.table.column_names, self.table.columns, strict=True))
        return replace(self, table=pa.table(present | columns))

    def with_provenance(self, **facts: Any) -> "Samples":
        return replace(self, provenance=replace(self.provenance, **facts))

    def subset(self, rows: NDArray[np.int64]) -> "Samples":
        return replace(self, table=self.table.take(rows))

    @cached_property
    def files(self) -> Files:
        """Unless the images are `held`. An image's band files come in a row."""
        return Files.of(self.table, self.provenance.root, self.provenance.containers)

    def file_sizes(self) -> NDArray[np.int64]:
        return self.files.sizes if self.held is None else np.empty(0, np.int64)

    @cached_property
    def source(self) -> Source:
        if self.held is None:
            return self.files if len(self.files) == len(self) else BandFiles(self.files, self.names())
        rows = self.table["place"].to_numpy()
        return self.held if np.array_equal(rows, np.arange(len(self.held))) else Subset(self.held, rows)

    @cached_property
    def splits(self) -> NDArray[np.int8]:
        return np.array(self.table["split"])

    @cached_property
    def labels(self) -> NDArray[np.int32]:
        """Into `classes`, or NO_LABEL."""
        if self.tags is not None:
            return np.full(len(self), NO_LABEL, np.int32)
        return _codes(whole(self.table["label"]))

    @cached_property
    def classes(self) -> Sequence[str]:
        return self._values("label") if self.tags is None else []

    @cached_property
    def tags(self) -> Tags | None:
        if self.tag_names is None:
            return None
        combinations = self._values("label")
        numbers = {name: number for number, name in enumerate(self.tag_names)}
        sets = np.zeros((len(combinations), len(self.tag_names)), bool)
        for row, combination in zip(sets, combinations, strict=True):
            row[[numbers[name] for name in json.loads(combination)]] = True
        return Tags(self.tag_names, sets, _codes(whole(self.table["label"])))

    @cached_property
    def groups(self) -> NDArray[np.int32] | None:
        """Into `group_names`, or -1."""
        return _codes(whole(self.table["group"])) if self.group_names else None

    @cached_property
    def group_names(self) -> Sequence[str]:
        return self._values("group")

    @property
    def outputs(self) -> Sequence[str]:
        """A classifier's: the classes, or the tags."""
        return self.classes if self.tags is None else self.tags.names

    @cached_property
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

    @cached_property
    def train(self) -> NDArray[np.int64]:
        """The images to pretrain on, with or without labels. Data with no training split is used whole."""
        train = np.flatnonzero(self.splits == Split.TRAIN)
        return train if len(train) else np.flatnonzero(self.splits != Split.UNUSED)

    @cached_property
    def digest(self) -> str:
        """Of names, stamps, splits, labels and groups: it changes with the data, but not with its place."""
        digest = hashlib.sha256(json.dumps([self.tag_names, self._values("label"), self.group_names]).encode())
        names = self.names()
        _, offsets, text = names.buffers()
        ends = np.frombuffer(offsets, np.int64, len(names) + 1, 8 * names.offset)
        digest.update(np.diff(ends).data)
        digest.update(text[ends[0] : ends[-1]])
        for name in ("stamp", "split", "label", "group"):
            digest.update(_as_numpy(whole(self.table[name])).data)
        return digest.hexdigest()[:16]

    def _values(self, name: str) -> list[str]:
        return [value.decode(errors=_ANY_TEXT) for value in whole(self.table[name]).dictionary.to_pylist()]

    @property
    def is_divided(self) -> bool:
        return "leaks" in self.table.column_names

    def in_role(self, role: Role) -> NDArray[np.int64]:
        return np.flatnonzero(self.table["role"].to_numpy() == role)

    @cached_property
    def units(self) -> NDArray[np.int32]:
        return np.array(self.table["unit"])

    @cached_property
    def leaks(self) -> NDArray[np.bool_]:
        return np.array(self.table["leaks"])

    @cached_property
    def teaching(self) -> NDArray[np.int64]:
        return self.in_role(Role.TEACHES)

    @cached_property
    def scoring(self) -> NDArray[np.int64]:
        """Empty where cross-validation scores."""
        return np.setdiff1d(self.in_role(Role.SCORES), self.left_out, assume_unique=True)

    @cached_property
    def left_out(self) -> NDArray[np.int64]:
        """Those that would have scored."""
        images = self.in_role(Role.SCORES)
        return images[self.leaks[images]]


@dataclass(frozen=True)
class Subset:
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


class Checksums:
    """Of the files or arrays that gave labels, splits or groups. Shards have one such file for each image."""

    def __init__(self) -> None:
        self.names = NamesBuilder()
        self.values = array("q")

    def add(self, name: str, checksum: int) -> None:
        self.names.append(name)
        self.values.append(checksum)


def pack_others(names: Sequence[pa.Array], checksums: Checksums) -> bytes:
    """The data's files or arrays that are no samples, so that a resume can tell which are new, and which edited."""
    tables = [pa.table([part, pa.nulls(len(part), pa.int64())], schema=_OTHERS) for part in names]
    tables.append(pa.table([checksums.names.build(), np.asarray(checksums.values)], schema=_OTHERS))
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, _OTHERS, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write_table(pa.concat_tables(tables))
    return bytes(sink.getvalue())


def unpack_others(others: bytes) -> tuple[pa.Array, dict[str, int]]:
    """All names, and the checksums."""
    table = pa.ipc.open_stream(others).read_all() if others else _OTHERS.empty_table()
    read = table.drop_null()
    return whole(table["name"]), dict(zip(decoded(whole(read["name"])), read["checksum"].to_pylist(), strict=True))


def coded(codes: NDArray[Any], values: Iterable[str]) -> pa.DictionaryArray:
    """A column of labels or groups. A code below 0 is null."""
    dictionary = pa.array([value.encode(errors=_ANY_TEXT) for value in values], pa.large_binary())
    return pa.DictionaryArray.from_arrays(pa.array(codes, pa.int32(), mask=codes < 0), dictionary)


def _codes(column: pa.DictionaryArray) -> NDArray[np.int32]:
    return np.array(column.indices.fill_null(NO_LABEL))


def _as_numpy(column: pa.Array) -> NDArray[Any]:
    return _codes(column) if pa.types.is_dictionary(column.type) else column.to_numpy(zero_copy_only=False)
