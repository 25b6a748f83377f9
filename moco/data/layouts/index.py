"""The index of a layout that keeps encoded images: where each one's bytes are, its split and its class."""

import os
import struct
import zlib
from array import array
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from moco.data.dataset import NO_LABEL, Dataset, Names, NamesBuilder, Part, fingerprint

IMAGE_SUFFIXES = frozenset(
    "jpg jpeg jpe jfif png apng bmp dib gif tif tiff webp avif heic heif jp2 j2k mpo ppm pgm pbm pnm pfm tga".split()
)
_OTHER_SUFFIXES = frozenset("txt json jsonl xml csv tsv md yaml yml cls py html pdf xmp aae npy npz db ini".split())
_SYSTEM_NAMES = frozenset(
    {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found", "__pycache__"}
)
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"II*\0", b"MM\0*", b"II+\0", b"MM\0+", b"\0\0\0\x0cjP")
_BRANDS = (b"WEBP", b"avif", b"heic", b"heix", b"mif1")  # at byte 8
_CAMERA_RAW_SUFFIXES = frozenset("cr2 nef arw dng orf rw2 pef".split())  # TIFF outside, but only a thumbnail reads
HEAD_BYTES = 12


def suffix_of(name: str) -> str:
    return name.rpartition(".")[2].lower() if "." in name else ""


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_NAMES


def is_image_name(name: str) -> bool | None:
    """None where only the content can tell."""
    suffix = suffix_of(name)
    if suffix in IMAGE_SUFFIXES:
        return True
    return False if suffix in _OTHER_SUFFIXES or suffix in _CAMERA_RAW_SUFFIXES else None


def is_image_head(head: bytes) -> bool:
    return head.startswith(_SIGNATURES) or head[8:12] in _BRANDS or (head[:2] == b"BM" and head[6:10] == bytes(4))


class Packing(IntEnum):
    PLAIN = 0
    ZIP_STORED = 1
    ZIP_DEFLATED = 2


Stamp = tuple[str, int, int]  # a path with its time of change and size: while these hold, the index does


def stamp(path: str | Path) -> Stamp:
    status = os.stat(path)
    return str(path), status.st_mtime_ns, status.st_size


@dataclass
class Index:
    root: str  # what relative names and containers are relative to
    names: Names
    parts: NDArray[np.int8]
    labels: NDArray[np.int32]
    sizes: NDArray[np.int64]  # in bytes; empty where the layout does not tell
    places: NDArray[np.int64]  # [n, 3]: container, offset and Packing; empty where each image is a file
    classes: list[str]
    containers: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    stamps: list[Stamp] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.names)

    def name(self, index: int) -> str:
        return self.names[index]

    def read(self, index: int) -> bytes:
        if not self.containers:
            with open(os.path.join(self.root, self.names[index]), "rb") as file:
                return file.read()
        container, offset, packing = self.places[index].tolist()
        with open(os.path.join(self.root, self.containers[container]), "rb") as file:
            file.seek(offset)
            if packing != Packing.PLAIN:  # skip the member's header, which ends in a name and an extra field
                file.seek(sum(struct.unpack("<26xHH", file.read(30))), os.SEEK_CUR)
            content = file.read(int(self.sizes[index]))
        return zlib.decompress(content, -zlib.MAX_WBITS) if packing == Packing.ZIP_DEFLATED else content

    def dataset(self, path: Path) -> Dataset:
        name = path.name if path.is_dir() else path.name.partition(".")[0]
        identity = f"{fingerprint(self.names.text, self.parts, self.labels)}/{fingerprint(self.sizes)}"
        return Dataset(name, self, self.parts, self.labels, self.classes, identity, self.notes)


class IndexBuilder:
    """Collects images one by one. Each belongs to a group, such as its folder, whose split and class come later."""

    def __init__(self) -> None:
        self.groups: dict[Hashable, int] = {}
        self._names = NamesBuilder()
        self._group_of, self._sizes, self._places = array("i"), array("q"), array("q")

    def __len__(self) -> int:
        return len(self._group_of)

    def add(self, name: str, group: Hashable, size: int | None = None, place: Sequence[int] = ()) -> None:
        self._names.append(name)
        self._group_of.append(self.groups.setdefault(group, len(self.groups)))
        if size is not None:
            self._sizes.append(size)
            self._places.extend(place)

    def build(self, root: Path, meanings: Sequence[tuple[Part, str | None]], classes: Sequence[str]) -> Index:
        """`meanings` holds each group's split and class, in the order of `groups`."""
        number = {name: label for label, name in enumerate(classes)}
        parts = np.array([part for part, _ in meanings], np.int8)
        labels = np.array([NO_LABEL if name is None else number[name] for _, name in meanings], np.int32)
        group_of = np.frombuffer(self._group_of, np.int32)
        sizes, places = np.frombuffer(self._sizes, np.int64), np.frombuffer(self._places, np.int64).reshape(-1, 3)
        return Index(str(root), self._names.build(), parts[group_of], labels[group_of], sizes, places, list(classes))


def sorted_classes(meanings: Sequence[tuple[Part, str | None]], *, as_numbers: bool) -> list[str]:
    """Folder names sort as text, as torchvision's ImageFolder has them; labels that are all numbers, by value."""
    names = sorted({name for _, name in meanings if name is not None})
    return sorted(names, key=int) if as_numbers and all(name.isdecimal() for name in names) else names
