"""The files that lie in folders, archives and Parquet files. Nothing here guesses what they mean."""

import os
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from io import BufferedReader
from pathlib import Path
from typing import IO, Any, NamedTuple

import pyarrow as pa

from common.errors import UsageError
from common.options import did_you_mean
from common.text import Open, opener
from moco.samples.cache import copy_of
from moco.samples.files import Packing, Place

Folder = tuple[str, ...]

IMAGE_SUFFIXES = frozenset(
    "jpg jpeg jpe jfif png apng bmp dib gif tif tiff webp avif heic heif jp2 j2k mpo ppm pgm pbm pnm pfm tga dcm "
    "dicom".split()
)
ARRAY = "npy"  # an image only where there are no others, since masks and features are stored so too
DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError)
_OTHER_SUFFIXES = frozenset("txt json jsonl xml csv tsv md yaml yml cls py html pdf xmp aae npy npz db ini".split())
_CAMERA_RAW_SUFFIXES = frozenset("cr2 nef arw dng orf rw2 pef".split())  # TIFF outside, but only a thumbnail reads
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
_SYSTEM_NAMES = frozenset("__macosx thumbs.db desktop.ini @eadir $recycle.bin lost+found __pycache__ dicomdir".split())
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"II*\0", b"MM\0*", b"II+\0", b"MM\0+", b"\0\0\0\x0cjP")
_BRANDS = (b"WEBP", b"avif", b"heic", b"heix", b"mif1")  # at byte 8
_ZIP_PACKINGS = {zipfile.ZIP_STORED: Packing.ZIP_STORED, zipfile.ZIP_DEFLATED: Packing.ZIP_DEFLATED}


def suffix_of(name: str) -> str:
    return name.rpartition(".")[2].lower() if "." in name else ""


def without_suffix(path: str) -> str:
    """Only an image's extension goes: a dot may as well belong to an id."""
    stem, dot, suffix = path.rpartition(".")
    return stem.removesuffix(".ome") if dot and (suffix.lower() in IMAGE_SUFFIXES or suffix == ARRAY) else path


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_NAMES


def is_archive_name(name: str) -> bool:
    return name.lower().endswith(_ARCHIVE_SUFFIXES)


def is_archive(path: Path) -> bool:
    is_spreadsheet = suffix_of(path.name) in ("xlsx", "ods")  # which is a zip archive too
    return tarfile.is_tarfile(path) or (zipfile.is_zipfile(path) and not is_spreadsheet)


def is_image(name: str, open_: Open) -> bool:
    """By its extension or, where that is unknown, its content."""
    suffix = suffix_of(name)
    if suffix in IMAGE_SUFFIXES:
        return True
    if suffix in _OTHER_SUFFIXES or suffix in _CAMERA_RAW_SUFFIXES:
        return False
    head = _head(open_)
    is_bmp = head[:2] == b"BM" and head[6:10] == bytes(4)
    return head.startswith(_SIGNATURES) or head[8:12] in _BRANDS or is_bmp or head[128:] == b"DICM"


def is_dicom(open_: Open) -> bool:
    return _head(open_)[128:] == b"DICM"


def _head(open_: Open) -> bytes:
    try:
        with open_() as file:
            return file.read(132)
    except (OSError, ValueError):
        return b""


def absolute(location: str | os.PathLike[str]) -> Path:
    return Path(os.path.abspath(Path(location).expanduser()))


def is_range(path: Path) -> bool:
    return "{" in path.name and not path.exists()


def check_exists(location: str | os.PathLike[str]) -> None:
    path = absolute(location)
    if not path.exists() and not is_range(path):
        beside = os.listdir(path.parent) if path.parent.is_dir() else []
        raise UsageError(f"no such folder or file: {location}{did_you_mean(path.name, beside)}")


def shards(path: Path) -> list[str]:
    """shard-{000..003}.tar stands for four files."""
    from braceexpand import braceexpand

    try:
        names = list(braceexpand(path.name))
    except ValueError:
        raise UsageError(f"no such folder or file: {path}") from None
    for name in names:
        if not (path.parent / name).is_file():
            raise UsageError(f"no such file: {path.parent / name}, which {path.name} takes in")
    return names


def walk(root: Path) -> Iterator[tuple[Folder, list[str]]]:
    """Each folder and the names of its files, in order. Links are followed, and the folders of runs are left out."""
    # Each pending folder comes with its ancestors' identities: a link back to one of those is a loop.
    pending: list[tuple[Folder, frozenset[tuple[int, int]]]] = [((), frozenset())]
    while pending:
        folder, ancestors = pending.pop()
        path = root.joinpath(*folder)
        status = path.stat()
        identity = (status.st_dev, status.st_ino)
        if identity in ancestors:
            continue
        files, subfolders = _list(path)
        yield folder, files
        for name in reversed(subfolders):
            if not os.path.exists(path / name / "metrics.jsonl"):
                pending.append(((*folder, name), ancestors | {identity}))


def _list(path: Path) -> tuple[list[str], list[str]]:
    """Reading a pipe or a device would never end. A broken link stays, to be reported like any unreadable file."""
    files = []
    subfolders = []
    with os.scandir(path) as entries:
        for entry in entries:
            if is_hidden(entry.name):
                continue
            if (entry.is_symlink() and not os.path.exists(entry)) or entry.is_file():
                files.append(entry.name)
            elif entry.is_dir():
                subfolders.append(entry.name)
    return sorted(files), sorted(subfolders)


class Member(NamedTuple):
    name: str
    size: int  # as stored
    place: Place
    full_size: int
    open: Open  # valid until the next member

    def read(self) -> bytes:
        with self.open() as file:
            return file.read()


class Containers:
    """The files that members lie in. What can't be read in place is copied into the cache first."""

    def __init__(self) -> None:
        self.paths: list[str] = []

    def members(self, path: Path) -> Iterator[Member]:
        if not tarfile.is_tarfile(path):
            yield from _visible(zip_members(path, self._number(path)))
            return
        with tarfile.open(path) as archive:
            stream: Any = archive.fileobj
            if isinstance(stream, BufferedReader):
                yield from _visible(tar_members(archive, self._number(path)))
            else:  # compressed
                stream.seek(0)
                yield from self.members(copy_of(path, "", partial(shutil.copyfileobj, stream)))

    def members_of(self, inner: Member) -> Iterator[Member]:
        """Of an archive inside another."""
        container, offset, packing = inner.place
        with inner.open() as file:
            if packing == Packing.PLAIN and suffix_of(inner.name) == "tar":
                with tarfile.open(fileobj=file, mode="r:") as archive:
                    yield from _visible(tar_members(archive, container, offset))
            else:
                yield from self.members(copy_of(Path(self.paths[container]), offset, partial(shutil.copyfileobj, file)))

    def rows(self, path: Path, column: str) -> Iterator[tuple[int, Place]]:
        """The size and place of each file in this column of a Parquet file."""

        def contents() -> Iterator[bytes]:
            with parquet_file(str(path), opener(path)) as file:
                yield from (content or b"" for content in embedded_files(file, column))

        container = self._number(copy_of(path, column, lambda out: out.writelines(contents())))
        offset = 0
        for size in map(len, contents()):
            yield size, Place(container, offset, Packing.PLAIN)
            offset += size

    def _number(self, path: Path) -> int:
        self.paths.append(str(path))
        return len(self.paths) - 1


def _visible(members: Iterator[Member]) -> Iterator[Member]:
    for member in members:
        parts = [part for part in member.name.replace("\\", "/").split("/") if part not in ("", ".")]
        if parts and not any(map(is_hidden, parts)):
            yield Member("/".join(parts), *member[1:])


def tar_members(archive: tarfile.TarFile, container: int = 0, start: int = 0) -> Iterator[Member]:
    """`start` is where the archive begins in its container."""
    stream: Any = archive.fileobj
    stored: dict[str, tuple[int, int]] = {}

    def open_(offset: int, size: int) -> IO[bytes]:
        member = tarfile.TarInfo()
        member.offset_data = offset
        member.size = size
        return archive.extractfile(member)  # type: ignore[return-value]

    while (member := archive.next()) is not None:
        archive.members.clear()  # type: ignore[attr-defined]  # or it would keep millions
        if member.isfile():
            stored[member.name] = (member.offset_data, member.size)
        # tar stores the second name of one file as a link to the first.
        if found := stored.get(member.linkname if member.islnk() else member.name):
            offset, size = found
            yield Member(
                member.name, size, Place(container, start + offset, Packing.PLAIN), size, partial(open_, *found)
            )
    if stream.seek(0, os.SEEK_END) < archive.offset + tarfile.BLOCKSIZE:
        raise EOFError("its end marker is missing")


def zip_members(path: Path, container: int = 0) -> Iterator[Member]:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if member.is_dir():
                continue
            if member.flag_bits & 1 or member.compress_type not in _ZIP_PACKINGS:
                raise UsageError(f"{path} is encrypted or packed by an unusual method: unpack it, and give the folder")
            place = Place(container, member.header_offset, _ZIP_PACKINGS[member.compress_type])
            yield Member(
                _zip_name(member), member.compress_size, place, member.file_size, partial(archive.open, member)
            )


def _zip_name(member: zipfile.ZipInfo) -> str:
    """Many zip programs write UTF-8 without setting the flag that says so."""
    try:
        return member.filename if member.flag_bits & 0x800 else member.filename.encode("cp437").decode()
    except UnicodeError:
        return member.filename


@contextmanager
def readable(path: Path) -> Iterator[None]:
    try:
        yield
    except DAMAGE as error:
        raise UsageError(f"{path} is damaged or cut short ({error})") from None
    except OSError as error:
        raise UsageError(f"can't read {error.filename or path}: {error.strerror or error}") from None


@contextmanager
def parquet_file(name: str, open_: Open) -> Iterator[Any]:
    from pyarrow.parquet import ParquetFile  # it takes memory that a folder's index has better use for

    try:
        with open_() as file:
            yield ParquetFile(file)
    except pa.ArrowException as error:
        raise UsageError(f"{name} is not a readable Parquet file ({error})") from None


def embedded_files(file: Any, column: str) -> Iterator[bytes | None]:
    for batch in file.iter_batches(256, columns=[column]):
        yield from (cell.get("bytes") if isinstance(cell, dict) else cell for cell in batch.column(0).to_pylist())


def checksum(name: str, open_: Open) -> int:
    """Of a file's bytes. A Parquet file's leaves out the images in it, which have stamps of their own."""
    total = 0
    if suffix_of(name) != "parquet":
        with open_() as file:
            while block := file.read(2**20):
                total = zlib.crc32(block, total)
        return total
    with parquet_file(name, open_) as file:
        leaves = [
            leaf for leaf in file.schema if leaf.physical_type != "BYTE_ARRAY" or leaf.logical_type.type != "NONE"
        ]
        total = zlib.crc32((file.schema_arrow.metadata or {}).get(b"huggingface", b""))
        for batch in file.iter_batches(4096, columns=[leaf.path for leaf in leaves]):
            for record in batch.to_pylist():
                total = zlib.crc32(ascii(record).encode(), total)
    return total
