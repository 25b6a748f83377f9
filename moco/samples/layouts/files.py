"""Files by number, loose or inside archives: their names, what kind they are, and where their bytes lie."""

import io
import os
import struct
import zlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from moco.samples.layouts.names import Names, NamesBuilder

DICOM_SUFFIXES = frozenset({"dcm", "dicom"})
IMAGE_SUFFIXES = DICOM_SUFFIXES | frozenset(
    "jpg jpeg jpe jfif png apng bmp dib gif tif tiff webp avif heic heif jp2 j2k mpo ppm pgm pbm pnm pfm tga".split()
)
ARRAY = "npy"  # an image only where there are no others, since masks and features are stored so too
HEAD_BYTES = 132
_OTHER_SUFFIXES = frozenset("txt json jsonl xml csv tsv md yaml yml cls py html pdf xmp aae npy npz db ini".split())
_CAMERA_RAW_SUFFIXES = frozenset("cr2 nef arw dng orf rw2 pef".split())  # TIFF outside, but only a thumbnail reads
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
_SYSTEM_NAMES = frozenset("__macosx thumbs.db desktop.ini @eadir $recycle.bin lost+found __pycache__ dicomdir".split())
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"II*\0", b"MM\0*", b"II+\0", b"MM\0+", b"\0\0\0\x0cjP")
_BRANDS = (b"WEBP", b"avif", b"heic", b"heix", b"mif1")  # at byte 8


def suffix_of(name: str) -> str:
    return name.rpartition(".")[2].lower() if "." in name else ""


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_NAMES


def is_archive_name(name: str) -> bool:
    return name.lower().endswith(_ARCHIVE_SUFFIXES)


def is_image_name(name: str) -> bool | None:
    """None where only the content can tell."""
    suffix = suffix_of(name)
    if suffix in IMAGE_SUFFIXES:
        return True
    return False if suffix in _OTHER_SUFFIXES or suffix in _CAMERA_RAW_SUFFIXES else None


def is_image_head(head: bytes) -> bool:
    is_bmp = head[:2] == b"BM" and head[6:10] == bytes(4)
    return head.startswith(_SIGNATURES) or head[8:12] in _BRANDS or is_bmp or is_dicom_head(head)


def is_dicom_head(head: bytes) -> bool:
    return head[128:132] == b"DICM"


def without_suffix(path: str) -> str:
    """Only an image's extension goes: a dot may as well belong to an id."""
    stem, dot, suffix = path.rpartition(".")
    return stem.removesuffix(".ome") if dot and (suffix.lower() in IMAGE_SUFFIXES or suffix == ARRAY) else path


class Packing(IntEnum):
    PLAIN = 0
    ZIP_STORED = 1
    ZIP_DEFLATED = 2


Place = tuple[int, int, int]  # container, offset and Packing
LOOSE: Place = (-1, 0, Packing.PLAIN)
Stamp = tuple[str, int, int]  # a path with its time of change and size: while these hold, the index does


def stamp(path: str | Path) -> Stamp:
    status = os.stat(path)
    return str(path), status.st_mtime_ns, status.st_size


@dataclass(frozen=True)
class Files:
    root: str  # what relative names and containers are relative to
    names: Names
    sizes: NDArray[np.int64]  # in bytes, as stored; empty where the layout does not tell
    places: NDArray[np.int64]  # [n, 3]; empty where all are loose
    containers: list[str]

    @classmethod
    def loose(cls, root: Path, names: Names) -> "Files":
        return cls(str(root), names, np.empty(0, np.int64), np.empty((0, 3), np.int64), [])

    def __len__(self) -> int:
        return len(self.names)

    def file(self, index: int) -> str | None:
        return os.path.abspath(os.path.join(self.root, self.names[index])) if self.is_loose(index) else None

    def open(self, index: int) -> IO[bytes]:
        if self.is_loose(index):
            return open(os.path.join(self.root, self.names[index]), "rb")
        return io.BytesIO(self.read(index))

    def name(self, index: int) -> str:
        return self.names[index]

    def read(self, index: int) -> bytes:
        container, offset, packing = self.places[index].tolist() if len(self.places) else LOOSE
        if container < 0:
            with open(os.path.join(self.root, self.names[index]), "rb") as file:
                return file.read()
        with open(os.path.join(self.root, self.containers[container]), "rb") as file:
            file.seek(offset)
            if packing != Packing.PLAIN:  # skip the member's header, which ends in a name and an extra field
                file.seek(sum(struct.unpack("<26xHH", file.read(30))), os.SEEK_CUR)
            content = file.read(int(self.sizes[index]))
        return zlib.decompress(content, -zlib.MAX_WBITS) if packing == Packing.ZIP_DEFLATED else content

    def is_loose(self, index: int) -> bool:
        return not len(self.places) or bool(self.places[index, 0] < 0)

    def take(self, rows: NDArray[np.int64]) -> "Files":
        sizes, places = (values[rows] if len(values) else values for values in (self.sizes, self.places))
        return replace(self, names=self.names.take(rows), sizes=sizes, places=places)


class FilesBuilder:
    def __init__(self) -> None:
        self._names, self._sizes, self._places = NamesBuilder(), array("q"), array("q")

    def __len__(self) -> int:
        return len(self._sizes)

    def add(self, name: str, size: int | None = None, place: Sequence[int] = ()) -> None:
        """Loose files, which have no `place`, come first."""
        if place and not self._places:
            self._places = array("q", LOOSE) * len(self._sizes)
        self._names.append(name)
        self._places.extend(place)
        if size is not None:
            self._sizes.append(size)

    def build(self, root: Path, containers: Sequence[str] = ()) -> Files:
        sizes, places = np.frombuffer(self._sizes, np.int64), np.frombuffer(self._places, np.int64).reshape(-1, 3)
        return Files(str(root), self._names.build(), sizes, places, list(containers))
