"""The members of zip and tar archives."""

import os
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from io import BufferedReader
from pathlib import Path
from typing import IO, NamedTuple

from common.errors import UsageError
from moco.samples.layouts.files import Packing

_ZIP_PACKINGS = {zipfile.ZIP_STORED: Packing.ZIP_STORED, zipfile.ZIP_DEFLATED: Packing.ZIP_DEFLATED}


class Member(NamedTuple):
    name: str
    open: Callable[[], IO[bytes]]  # valid until the next member
    size: int  # as stored
    offset: int
    packing: Packing | None  # None inside a compressed tar
    full_size: int

    def read(self, count: int = -1) -> bytes:
        with self.open() as file:
            return file.read(count)


def is_compressed(archive: tarfile.TarFile) -> bool:
    return not isinstance(archive.fileobj, BufferedReader)


def tar_members(archive: tarfile.TarFile) -> Iterator[Member]:
    packing, stored = None if is_compressed(archive) else Packing.PLAIN, dict[str, tuple[int, int]]()

    def open_(offset: int, size: int) -> IO[bytes]:
        member = tarfile.TarInfo()
        member.offset_data, member.size = offset, size
        return archive.extractfile(member)  # type: ignore[return-value]

    while (member := archive.next()) is not None:
        archive.members.clear()  # type: ignore[attr-defined]  # or it would keep millions
        if member.isfile():
            stored[member.name] = member.offset_data, member.size
        # tar stores the second name of one file as a link to the first.
        if found := stored.get(member.linkname if member.islnk() else member.name):
            yield Member(member.name, partial(open_, *found), found[1], found[0], packing, found[1])
    if packing is not None and archive.fileobj.seek(0, os.SEEK_END) < archive.offset + tarfile.BLOCKSIZE:  # type: ignore[union-attr,operator,call-arg]
        raise EOFError("its end marker is missing")


def zip_members(path: Path) -> Iterator[Member]:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if member.is_dir():
                continue
            if member.flag_bits & 1 or member.compress_type not in _ZIP_PACKINGS:
                raise UsageError(f"{path} is encrypted or packed by an unusual method: unpack it, and give the folder")
            yield Member(
                _zip_name(member),
                partial(archive.open, member),
                member.compress_size,
                member.header_offset,
                _ZIP_PACKINGS[member.compress_type],
                member.file_size,
            )


def _zip_name(member: zipfile.ZipInfo) -> str:
    """Many zip programs write UTF-8 without setting the flag that says so."""
    try:
        return member.filename if member.flag_bits & 0x800 else member.filename.encode("cp437").decode()
    except UnicodeError:
        return member.filename
