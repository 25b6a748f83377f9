"""Files by number, loose or inside archives, and where their bytes lie."""

import io
import os
import re
import struct
import zlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

LOOSE = -1  # as a container: the file lies at its name
MISSING = -1  # as a size
FILE = pa.schema(
    {"name": pa.large_binary(), "size": pa.int64(), "container": pa.int32(), "offset": pa.int64(), "packing": pa.int8()}
)
BATCH = 2**14  # of Python's objects at a time, which take several times the memory of Arrow's


class Packing(IntEnum):
    PLAIN = 0
    ZIP_STORED = 1
    ZIP_DEFLATED = 2


class Place(NamedTuple):
    container: int = LOOSE
    offset: int = 0
    packing: Packing = Packing.PLAIN


class NamesBuilder:
    """Names as bytes, since a file's need not be UTF-8. Arrow takes over the buffers without a copy."""

    def __init__(self) -> None:
        self._text = bytearray()
        self._ends = array("q", [0])

    def append(self, name: str) -> None:
        self._text += os.fsencode(name)
        self._ends.append(len(self._text))

    def build(self) -> pa.LargeBinaryArray:
        buffers = [None, pa.py_buffer(self._ends), pa.py_buffer(self._text)]
        return pa.Array.from_buffers(pa.large_binary(), len(self._ends) - 1, buffers)


def encoded(names: Iterable[str]) -> pa.LargeBinaryArray:
    builder = NamesBuilder()
    for name in names:
        builder.append(name)
    return builder.build()


def size_of(path: str, otherwise: int = MISSING) -> int:
    try:
        return os.stat(path).st_size
    except (OSError, ValueError):
        return otherwise


def decoded(names: pa.Array) -> Iterator[str]:
    for start in range(0, len(names), BATCH):
        yield from map(os.fsdecode, names[start : start + BATCH].to_numpy(zero_copy_only=False))


def whole(column: pa.ChunkedArray) -> pa.Array:
    """`combine_chunks` would copy a lone chunk too."""
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


@dataclass(frozen=True)
class Files:
    table: pa.Table  # of FILE. A size is as stored, and a container counts in `containers`
    root: str  # what names and containers are relative to
    containers: Sequence[str] = ()

    @classmethod
    def of(cls, samples: pa.Table, root: str, containers: Sequence[str]) -> "Files":
        """Those in the column `place`."""
        table = pa.Table.from_struct_array(whole(samples["place"]).flatten())
        if "name" not in table.column_names:
            table = table.add_column(0, "name", samples["name"])
        return cls(table, root, containers)

    @classmethod
    def loose(cls, root: str | os.PathLike[str], names: pa.Array, sizes: NDArray[np.int64] | None = None) -> "Files":
        if sizes is None:
            sizes = np.fromiter((size_of(os.path.join(root, name)) for name in decoded(names)), np.int64, len(names))
        places = [np.full(len(names), LOOSE, np.int32), np.zeros(len(names), np.int64), np.zeros(len(names), np.int8)]
        return cls(pa.table([names, sizes, *places], schema=FILE), os.fspath(root))

    def as_columns(self, width: int = 1) -> dict[str, pa.Array]:
        """The place and stamp of images that have this many files each. A lone file has its image's name."""
        fields = FILE.names if width > 1 else FILE.names[1:]
        places = pa.StructArray.from_arrays([whole(self.table[field]) for field in fields], fields)
        sizes = self.sizes.reshape(-1, width).sum(1) if width > 1 else self.sizes
        return {"place": pa.FixedSizeListArray.from_arrays(places, width), "stamp": pa.array(sizes)}

    def __len__(self) -> int:
        return len(self.table)

    @cached_property
    def names(self) -> pa.LargeBinaryArray:
        return whole(self.table["name"])

    @cached_property
    def sizes(self) -> NDArray[np.int64]:
        return self.table["size"].to_numpy()

    @cached_property
    def is_loose(self) -> NDArray[np.bool_]:
        return self.table["container"].to_numpy() == LOOSE

    def have_other_sizes(self) -> bool:
        """Than the loose ones have on disk."""
        now = Files.loose(self.root, self.names.filter(self.is_loose)).sizes
        return not np.array_equal(now.clip(min=0), self.sizes[self.is_loose].clip(min=0))

    def name(self, index: int) -> str:
        return os.fsdecode(self.names[index].as_py())

    def file(self, index: int) -> str | None:
        return os.path.abspath(os.path.join(self.root, self.name(index))) if self.is_loose[index] else None

    def state(self, index: int) -> tuple[object, ...]:
        """Where its bytes lie, and what the system says of the file that holds them."""
        path, offset = self.name(index), 0
        if not self.is_loose[index]:
            path, offset = self.containers[self.table["container"][index].as_py()], self.table["offset"][index].as_py()
        status = os.stat(path := os.path.abspath(os.path.join(self.root, path)))
        return path, offset, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def open(self, index: int) -> IO[bytes]:
        if self.is_loose[index]:
            return open(os.path.join(self.root, self.name(index)), "rb")
        return io.BytesIO(self.read(index))

    def read(self, index: int) -> bytes:
        if self.is_loose[index]:
            with self.open(index) as file:
                return file.read()
        size, container, offset, packing = (self.table[field][index].as_py() for field in FILE.names[1:])
        with open(os.path.join(self.root, self.containers[container]), "rb") as file:
            file.seek(offset)
            if packing != Packing.PLAIN:  # skip the member's header, which ends in a name and an extra field
                file.seek(sum(struct.unpack("<26xHH", file.read(30))), os.SEEK_CUR)
            content = file.read(size)
        return zlib.decompress(content, -zlib.MAX_WBITS) if packing == Packing.ZIP_DEFLATED else content

    def take(self, rows: NDArray[Any]) -> "Files":
        return replace(self, table=self.table.take(rows))

    def followed_by(self, other: "Files") -> "Files":
        """With the other's containers, unless it has none."""
        tables = [files.table for files in (self, other) if len(files)] or [self.table]
        return Files(pa.concat_tables(tables).combine_chunks(), self.root, other.containers or self.containers)


class FilesBuilder:
    def __init__(self) -> None:
        self._names = NamesBuilder()
        self._numbers = [array(code) for code in "qiqb"]  # as FILE has them

    def __len__(self) -> int:
        return len(self._numbers[0])

    def add(self, name: str, size: int, place: Place) -> None:
        self._names.append(name)
        for column, number in zip(self._numbers, (size, *place), strict=True):
            column.append(number)

    def build(self, root: str | os.PathLike[str], containers: Sequence[str] = ()) -> Files:
        """Nothing can be added while the result lives."""
        table = pa.table([self._names.build(), *map(np.asarray, self._numbers)], schema=FILE)
        return Files(table, os.fspath(root), containers)


@dataclass(frozen=True)
class BandFiles:
    """Images that have a file for each band, equally many in a row."""

    files: Files
    names: pa.LargeBinaryArray

    def __len__(self) -> int:
        return len(self.names)

    def read(self, index: int) -> dict[str, bytes]:
        """By the bands' names, which the image's own lists, as in well1_{dapi,gfp}.png."""
        width = len(self.files) // len(self)
        lists = [words.split(",") for words in re.findall(r"\{([^{}]*)\}", self.name(index))]
        bands = next(words for words in reversed(lists) if len(words) == width)
        return {band: self.files.read(index * width + place) for place, band in enumerate(bands)}

    def name(self, index: int) -> str:
        return os.fsdecode(self.names[index].as_py())

    def file(self, index: int) -> None:
        return None
