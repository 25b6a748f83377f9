"""Zip and tar archives, and WebDataset's tar shards. All are read in place but compressed tars, which can't be."""

import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

from common.errors import UsageError
from common.text import encoding_of
from moco.data.dataset import Part
from moco.data.layouts import tree
from moco.data.layouts.index import (
    HEAD_BYTES,
    Index,
    IndexBuilder,
    Packing,
    is_hidden,
    is_image_head,
    is_image_name,
    sorted_classes,
    stamp,
)

CLASS_NAMES = "classes.txt"  # beside the shards: line n names the class that a .cls member calls n
_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
_ZIP_PACKINGS = {zipfile.ZIP_STORED: Packing.ZIP_STORED, zipfile.ZIP_DEFLATED: Packing.ZIP_DEFLATED}


def is_archive_name(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


@dataclass(frozen=True)
class _Member:
    name: str
    read: Callable[[int], bytes]  # the first n bytes, or all for -1; valid until the next member
    size: int
    offset: int
    packing: Packing | None  # None inside a compressed tar


def index(root: Path, archives: Sequence[str], spill: Path) -> Index:
    builder = IndexBuilder()
    for number, archive in enumerate(archives):
        try:
            images, labels = _list_images(root / archive, number, spill, spill_number=len(archives))
        except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise UsageError(f"{root / archive} is damaged or cut short ({error})") from None
        part = tree.part_in_file_name(archive) if len(archives) > 1 else None
        for path, size, place in sorted(images):
            name = "/".join((archive, *path) if len(archives) > 1 else path)
            builder.add(name, (part, path[:-1], labels.get(_sample_key(path))), size, place)
    if not len(builder):
        others = " or the archives beside it" if len(archives) > 1 else ""
        raise UsageError(f"no images in {root / archives[0]}{others}")

    groups: list[tuple[Part | None, tree.Folder, str | None]] = list(builder.groups)  # type: ignore[arg-type]
    by_folder, notes = tree.interpret([folder for _, folder, _ in groups])
    has_labels = any(label is not None for _, _, label in groups)
    listing = root / CLASS_NAMES
    names = listing.read_text(encoding_of(listing)).splitlines() if has_labels and listing.is_file() else []
    named = {str(number): name for number, name in enumerate(names)}
    meanings = [
        (folder_part if part is None else part, named.get(label or "", label) if has_labels else folder_class)
        for (part, _, label), (folder_part, folder_class) in zip(groups, by_folder, strict=True)
    ]
    classes = sorted_classes(meanings, as_numbers=has_labels)
    found = builder.build(root, meanings, names if set(classes) <= set(names) else classes)
    found.containers, found.notes = [*archives, str(spill)], notes
    found.stamps = [stamp(root / name) for name in ([*archives, CLASS_NAMES] if names else archives)]
    return found


def _sample_key(path: tree.Folder) -> tree.Folder:
    """WebDataset groups the members that agree up to the first dot of their file name."""
    return (*path[:-1], path[-1].partition(".")[0])


def _list_images(
    archive: Path, number: int, spill: Path, spill_number: int
) -> tuple[list[tuple[tree.Folder, int, tuple[int, int, int]]], dict[tree.Folder, str]]:
    images, labels = [], {}
    for member in _tar_members(archive) if tarfile.is_tarfile(archive) else _zip_members(archive):
        path = PurePosixPath(member.name.replace("\\", "/").lstrip("/")).parts
        if not path or any(map(is_hidden, path)):
            continue
        if path[-1].endswith(".cls"):
            labels[_sample_key(path)] = member.read(-1).decode(errors="replace").strip()
        is_image = is_image_name(path[-1])
        if is_image is False:
            continue
        content = member.read(-1) if member.packing is None else b"" if is_image else member.read(HEAD_BYTES)
        if not (is_image or is_image_head(content)):
            continue
        if member.packing is None:
            with spill.open("ab") as file:
                images.append((path, member.size, (spill_number, file.tell(), int(Packing.PLAIN))))
                file.write(content)
        else:
            images.append((path, member.size, (number, member.offset, int(member.packing))))
    return images, labels


def _tar_members(path: Path) -> Iterator[_Member]:
    try:
        archive, packing = tarfile.open(path, "r:"), Packing.PLAIN  # noqa: SIM115 - closed by the `with` below
    except tarfile.ReadError:
        archive, packing = tarfile.open(path, "r:*"), None  # noqa: SIM115

    def read(member: tarfile.TarInfo, count: int) -> bytes:
        file = archive.extractfile(member)
        return file.read(count) if file else b""

    with archive:
        for member in archive:
            # tar stores the second name of one file as a link to the first.
            stored = archive.getmember(member.linkname) if member.islnk() else member
            if stored.isfile():
                yield _Member(member.name, partial(read, stored), stored.size, stored.offset_data, packing)
        if packing is not None and path.stat().st_size < archive.offset + tarfile.BLOCKSIZE:
            raise EOFError("its end marker is missing")


def _zip_members(path: Path) -> Iterator[_Member]:
    def read(member: zipfile.ZipInfo, count: int) -> bytes:
        with archive.open(member) as file:
            return file.read(count)

    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if member.is_dir():
                continue
            if member.flag_bits & 1 or member.compress_type not in _ZIP_PACKINGS:
                raise UsageError(f"{path} is encrypted or packed by an unusual method: unpack it, and give the folder")
            packing = _ZIP_PACKINGS[member.compress_type]
            yield _Member(_zip_name(member), partial(read, member), member.compress_size, member.header_offset, packing)


def _zip_name(member: zipfile.ZipInfo) -> str:
    """Many zip programs write UTF-8 without setting the flag that says so."""
    try:
        return member.filename if member.flag_bits & 0x800 else member.filename.encode("cp437").decode()
    except UnicodeError:
        return member.filename
