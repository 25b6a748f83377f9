"""Every file below a folder. Archives and Parquet files of images count as folders, and nothing is interpreted yet."""

import os
import re
import shutil
import tarfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np

from common.errors import UsageError
from common.text import opener
from moco.samples.cache import copy_of
from moco.samples.layouts import imagenet, parquet
from moco.samples.layouts.archives import Member, is_compressed, tar_members, zip_members
from moco.samples.layouts.column import ColumnBuilder, Label
from moco.samples.layouts.draft import Draft, Folder, Shard, by_folder, few
from moco.samples.layouts.files import (
    ARRAY,
    HEAD_BYTES,
    Files,
    FilesBuilder,
    Packing,
    Stamp,
    is_archive_name,
    is_hidden,
    is_image_head,
    is_image_name,
    stamp,
    suffix_of,
)
from moco.samples.layouts.globs import Globs
from moco.samples.layouts.roles import interpret
from moco.samples.layouts.splits import part_in_name
from moco.samples.layouts.tables import Table

STRAY_IMAGES = 3  # a preview picture or two beside the shards does not make a folder of images
PACKED = ".path.txt"  # `moco pack` gives each sample such a member
_DEEPEST = 4  # archives within archives
_WATCHED_FILES = 1000  # folders show a file added, removed or renamed; this many files are watched for rewriting
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError)


class Listing:
    def __init__(self, root: Path, globs: Globs) -> None:
        self.root, self.globs = root, globs
        self.tops: dict[str, None] = {}  # every folder at the top, with images or without
        self.notes, self.warnings, self.stamps = list[str](), list[str](), list[Stamp]()
        self.class_order: list[str] = []
        self.tables: list[Table] = []  # Parquet files of images
        self.is_packed = False
        self._images, self._documents, self._containers = FilesBuilder(), FilesBuilder(), list[str]()
        self._folders, self._labels = ColumnBuilder[Folder](), ColumnBuilder[Label]()
        self._groups = ColumnBuilder[str]()
        self._packs: list[str] = []  # archives and Parquet files that lie loose
        self._unwanted = Counter[Folder]()
        self._unpacked = np.empty(0, np.int64)  # the sorted hashes of the loose images' names and sizes

    def walk(self) -> None:
        # Each pending folder comes with its ancestors' identities: a link back to one of those is a loop.
        pending: list[tuple[Folder, frozenset[tuple[int, int]]]] = [((), frozenset())]
        while pending:
            folder, ancestors = pending.pop()
            path = self.root.joinpath(*folder)
            status = path.stat()
            if (identity := (status.st_dev, status.st_ino)) in ancestors:
                continue
            self.stamps.append(stamp(path))
            prefix, (entries, subfolders) = "".join(f"{name}/" for name in folder), _list(path)
            for entry in entries:
                name, size, is_image = entry.rsplit("\0", 2)
                if is_image:
                    self._add_image(prefix + name, folder, int(size))
                elif self.globs.excludes(prefix + name) or imagenet.is_devkit(name):
                    continue
                elif is_archive_name(name) or (suffix_of(name) == "parquet" and parquet.image_columns(path / name)):
                    self._packs.append(prefix + name)
                else:
                    self._documents.add(prefix + name, int(size))
            self.tops |= {} if folder else dict.fromkeys(subfolders)
            pending += [((*folder, name), ancestors | {identity}) for name in reversed(subfolders)]
        self._open_packs_that_belong()

    def open_packs(self, names: Sequence[str]) -> None:
        """The samples of a lone archive are named as they are inside it."""
        is_alone = len(names) == 1 and not len(self._images)
        for name in names:
            path, folder = self.root / name, tuple(name.split("/")[:-1])
            self.stamps.append(stamp(path))
            try:
                if suffix_of(name) == "parquet":
                    self._add_parquet(path, name, folder)
                else:
                    self._add_archive(path, "" if is_alone and not folder else name, folder, depth=0)
            except _DAMAGE as error:
                raise UsageError(f"{path} is damaged or cut short ({error})") from None

    def result(self) -> tuple[Draft, Files]:
        """The images, and all other files."""
        samples = Draft.of(self._images.build(self.root, self._containers), self._folders.build())
        samples.labels, samples.groups = self._labels.build(), self._groups.build()
        samples.class_order = self.class_order if samples.labels.values else None
        if self._unwanted:
            self.notes.append(f"left out by --include or --exclude: the images in {by_folder(self._unwanted)}")
        for number in range(0, len(samples), max(1, len(samples) // _WATCHED_FILES)):
            with suppress(OSError):
                self.stamps += [stamp(self.root / samples.names[number])] if samples.files.is_loose(number) else []
        samples.notes, samples.warnings, samples.stamps = self.notes, self.warnings + self.globs.warnings(), self.stamps
        return samples, self._documents.build(self.root, self._containers)

    def _add_image(
        self,
        name: str,
        folder: Folder,
        size: int,
        place: Sequence[int] = (),
        label: Label | None = None,
        group: str = "",
    ) -> None:
        if self.globs and not self.globs.wants(name):
            self._unwanted[folder] += 1
            return
        self._images.add(name, size, place)
        self._folders.append(folder)
        self._labels.append(label)
        self._groups.append(group or None)

    def _open_packs_that_belong(self) -> None:
        """Beside loose images, those are the ones named for a split, inside a split, or like the folders near them."""
        if not self._packs or len(self._images) <= STRAY_IMAGES:
            self._drop_strays()
            self.open_packs(self._packs)
            return
        loose_bytes = self._note_unpacked()
        shapes = {_shape("/".join(folder)) for folder in self._folders.known}
        wanted, copies, strangers = list[str](), list[str](), list[str]()
        for name in self._packs:
            parts = name.split("/")
            first = None if suffix_of(name) == "parquet" else _first_image(self.root / name)
            is_begun = first is not None and self._is_unpacked(*first)
            if first is None and suffix_of(name) != "parquet":
                self._documents.add(name, (self.root / name).stat().st_size)
            elif is_begun and (self.root / name).stat().st_size <= loose_bytes and not name.endswith(".tar"):
                copies.append(name)
            elif is_begun or _shape(_stem(name)) in shapes or self.globs.asks_for(parts[-1]):
                wanted.append(name)
            else:
                (wanted if any(part_in_name(part) is not None for part in parts) else strangers).append(name)
        if copies:
            self.notes.append(f"left out, as unpacked already: {few(copies)}")
        if strangers:
            self.warnings.append(
                f"the images inside {few(strangers)} are not read: add --include '*' --include "
                f"'{strangers[0].rpartition('/')[2]}' to read them, or --exclude to say that this is right"
            )
        self.open_packs(wanted)

    def _note_unpacked(self) -> int:
        """Returns how large a tar of all loose images would be, at most."""
        loose = self._images.build(self.root)  # it holds the builder's arrays, which can't grow while it lives
        pairs = zip(loose.names, loose.sizes.tolist(), strict=True)
        self._unpacked = np.sort(np.fromiter((hash((name.rpartition("/")[2], size)) for name, size in pairs), np.int64))
        return int(loose.sizes.sum()) + 1024 * len(loose)

    def _drop_strays(self) -> None:
        if (
            self._packs
            and len(self._images)
            and any(suffix_of(name) == "parquet" or _first_image(self.root / name) for name in self._packs[:9])
        ):
            self.notes.append(f"left out, as strays beside archives: {few(self._images.build(self.root).names)}")
            self._images, self._folders = FilesBuilder(), ColumnBuilder()
            self._labels, self._groups = ColumnBuilder(), ColumnBuilder()

    def _is_unpacked(self, name: str, size: int) -> bool:
        key = hash((name, size))
        return bool(
            len(self._unpacked) and self._unpacked[self._unpacked.searchsorted(key) % len(self._unpacked)] == key
        )

    def _add_archive(self, path: Path, name: str, folder: Folder, depth: int) -> None:
        if not tarfile.is_tarfile(path):
            self._add_members(zip_members(path), name, folder, (self._container(path), 0), depth)
            return
        with tarfile.open(path) as archive:
            if is_compressed(archive):
                archive.fileobj.seek(0)  # type: ignore[union-attr]
                self._add_archive(self._copy(path, "", archive.fileobj), name, folder, depth)  # type: ignore[arg-type]
            else:
                self._add_members(tar_members(archive), name, folder, (self._container(path), 0), depth)

    def _add_members(
        self, members: Iterator[Member], name: str, folder: Folder, start: tuple[int, int], depth: int
    ) -> None:
        prefix, images, fields, copies = f"{name}/" if name else "", [], dict[tuple[str, str], str](), 0
        for member in members:
            inner = "/".join(part for part in member.name.replace("\\", "/").split("/") if part not in ("", "."))
            *above, base = inner.split("/")
            if not base or is_hidden(base) or any(map(is_hidden, above)):
                continue
            place = (start[0], start[1] + member.offset, member.packing or Packing.PLAIN)
            is_image = is_image_name(base)
            if is_image or suffix_of(base) == ARRAY or (is_image is None and is_image_head(member.read(HEAD_BYTES))):
                if self._is_unpacked(base, member.full_size):
                    copies += 1
                else:
                    images.append((inner.replace("/", "\0"), member.size, place))  # so that they sort folder by folder
            elif base.endswith((".cls", ".group")):
                fields[_sample_key(inner), suffix_of(base)] = member.read().decode(errors="replace").strip()
            elif base.endswith(PACKED):
                self.is_packed = True
            elif self.globs.excludes(prefix + inner):
                continue
            elif is_archive_name(base) and depth < _DEEPEST:
                self._add_inner(member, prefix + inner, (*folder, *_as_shard(name), *above), place[:2], depth + 1)
            else:
                self._documents.add(prefix + inner, member.size, place)
        if copies:
            self.notes.append(f"left out, as unpacked already: {copies:,} images of {name}")
        # An archive of bare images stands for a folder of its name, unless it is one of a numbered series.
        is_class = name and not fields and not _NUMBERED.search(_stem(name)) and all("\0" not in i[0] for i in images)
        folder = (*folder, _stem(name).rpartition("/")[2]) if is_class else (*folder, *_as_shard(name))
        for inner, size, place in sorted(images):
            inner = inner.replace("\0", "/")
            label, group = (fields.get((_sample_key(inner), kind), "") if fields else "" for kind in ("cls", "group"))
            self._add_image(
                prefix + inner,
                (*folder, *inner.split("/")[:-1]),
                size,
                place,
                None if label in ("", "-1") else label,
                group,
            )

    def _add_inner(self, member: Member, name: str, folder: Folder, start: tuple[int, int], depth: int) -> None:
        """A plain tar inside a plain tar is read in place."""
        with member.open() as file:
            if member.packing == Packing.PLAIN and name.lower().endswith(".tar"):
                with tarfile.open(fileobj=file, mode="r:") as archive:
                    self._add_members(tar_members(archive), name, folder, start, depth)
            else:
                self._add_archive(self._copy(Path(self._containers[start[0]]), start[1], file), name, folder, depth)

    def _add_parquet(self, path: Path, name: str, folder: Folder) -> None:
        """A row can't be read alone, so the images are copied out."""
        column, *others = parquet.image_columns(path)
        self.tables.append(table := parquet.table(name, opener(path)))
        meaning = interpret(table, None, self.globs.options)
        copy = copy_of(path, column, lambda out: out.writelines(parquet.images(path, column)))
        container, folder = self._container(copy), (*folder, *_as_shard(name))
        with copy.open("rb") as out:
            for row, content in enumerate(parquet.images(path, column)):
                label = meaning.labels.at(row) if meaning.labels else None
                group = meaning.groups.at(row) if meaning.groups else None
                part = meaning.parts.at(row) if meaning.parts else None
                where = folder if part is None else (*folder[:-1], Shard(part.name.lower()))
                place = (container, out.tell(), Packing.PLAIN)
                self._add_image(f"{name}[{row}]", where, len(content), place, label, group or "")
                out.seek(len(content), 1)
        self.class_order = self.class_order or list(meaning.class_order)
        note = ", ".join([f"images from {column}", *meaning.used, *(f"{other} left out" for other in others)])
        self.notes += [] if note in self.notes else [note]
        doubt = f"the labels may be in {few(meaning.open_labels, 6)}: choose with --label-column"
        self.warnings += [doubt] if meaning.open_labels and doubt not in self.warnings else []

    def _container(self, path: Path) -> int:
        self._containers.append(str(path))
        self.stamps.append(stamp(path))
        return len(self._containers) - 1

    def _copy(self, original: Path, part: object, file: IO[bytes]) -> Path:
        return copy_of(original, part, lambda out: shutil.copyfileobj(file, out))


_NUMBERED = re.compile(r"(^|[/_. -]|shard|part)\d+$")


def _stem(name: str) -> str:
    return re.sub(r"(?i)(\.tar)?\.\w+$", "", name)


def _as_shard(name: str) -> Folder:
    """All shards of a series are one."""
    return (Shard(re.sub(r"[_. -]*\d+(-of-\d+(-\w+)?)?$", "", _stem(name).rpartition("/")[2])),) if name else ()


def _shape(path: str) -> str:
    return re.sub(r"\d", "0", path)


def _sample_key(path: str) -> str:
    """WebDataset groups the members that agree up to the first dot of their file name."""
    folder, slash, name = path.rpartition("/")
    return folder + slash + name.partition(".")[0]


def _first_image(path: Path) -> tuple[str, int] | None:
    """The name and size of an archive's first image, or of an archive inside it."""

    def first(members: Iterator[Member]) -> tuple[str, int] | None:
        for member in members:
            name = member.name.replace("\\", "/").rpartition("/")[2]
            if name.lower().endswith(".tar") and member.packing == Packing.PLAIN:
                with tarfile.open(fileobj=member.open()) as inner:
                    return first(tar_members(inner))
            if (is_image_name(name) or is_archive_name(name)) and not is_hidden(name):
                return name, member.full_size
        return None

    try:
        if not tarfile.is_tarfile(path):
            return first(zip_members(path))
        with tarfile.open(path) as archive:
            return first(tar_members(archive))
    except (*_DAMAGE, UsageError):
        return path.name, 0  # it may hold images; if it belongs to the data, reading it will say what is wrong


def _list(path: Path) -> tuple[list[str], list[str]]:
    """Sorted files and subfolders. A file is its name, size and a mark for an image in one string, to spare memory."""
    files, subfolders = [], []
    with os.scandir(path) as entries:
        for entry in entries:
            if is_hidden(entry.name):
                continue
            is_image = suffix_of(entry.name) == ARRAY or is_image_name(entry.name)
            try:
                if entry.is_dir():
                    is_a_run = os.path.exists(os.path.join(entry.path, "metrics.jsonl"))
                    if not is_a_run and not imagenet.is_devkit(entry.name):
                        subfolders.append(entry.name)
                    continue
                size = entry.stat().st_size
                if not entry.is_file():
                    continue  # reading a pipe or a device would never end
                if is_image is None:
                    with open(entry.path, "rb") as file:
                        is_image = is_image_head(file.read(HEAD_BYTES))
            except OSError:  # a broken link: if it is named like an image, it is reported like any unreadable one
                size = 0
            files.append(f"{entry.name}\0{size}\0{'image' if is_image else ''}")
    files.sort()
    return files, sorted(subfolders)
