"""Which of a folder's files are its images, and which of its archives and Parquet files belong to them."""

import re
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from common.text import opener
from moco.samples import listing
from moco.samples.cache import stamp
from moco.samples.files import Files, FilesBuilder, NamesBuilder, Place, decoded, size_of
from moco.samples.layouts import imagenet, parquet
from moco.samples.layouts.column import Column, ColumnBuilder, Label
from moco.samples.layouts.draft import Account, Draft, Shard, by_folder, few
from moco.samples.layouts.globs import Globs
from moco.samples.layouts.roles import interpret
from moco.samples.layouts.splits import split_in_name
from moco.samples.layouts.tables import Table
from moco.samples.listing import ARRAY, Folder, Member, is_archive_name, is_image, suffix_of

_STRAY_IMAGES = 3  # a preview picture or two beside the shards does not make a folder of images
PACKED = ".path.txt"  # `moco pack` gives each sample such a member
_DEEPEST = 4  # archives within archives
_NUMBERED = re.compile(r"(^|[/_. -]|shard|part)\d+$")
_MOST_SPARE = 100_000  # rows of a column whose cells all differ: it may repeat in the next file
_LOOSE = Place()


class Listing:
    def __init__(self, root: Path, globs: Globs) -> None:
        self.root = root
        self.globs = globs
        self.account = Account()
        self.tops: list[str] = []  # every folder at the top, with images or without
        self.tables: list[Table] = []  # Parquet files of images
        self.is_packed = False
        self._class_order: Sequence[str] = ()
        self._containers = listing.Containers()
        self._documents = FilesBuilder()
        self._left_out = NamesBuilder()
        self._unwanted = Counter[Folder]()
        self._unpacked = np.empty(0, np.int64)  # the sorted hashes of the loose images' names and sizes
        self._images = FilesBuilder()
        self._folders = ColumnBuilder[Folder]()
        self._labels = ColumnBuilder[Label]()
        self._groups = ColumnBuilder[str]()
        self._stored_paths = NamesBuilder()
        self._spare: list[tuple[str, NDArray[np.int64], Column[str]]] = []  # a head, rows, and their cells

    def walk(self) -> None:
        packs = []
        for folder, names in listing.walk(self.root):
            self.account.watched.append(stamp(self.root.joinpath(*folder)))
            if len(folder) == 1:
                self.tops.append(folder[0])
            prefix = "".join(f"{name}/" for name in folder)
            is_kit = imagenet.is_devkit(prefix)
            for base in names:
                name = prefix + base
                path = f"{self.root}/{name}"
                if not is_kit and (suffix_of(base) == ARRAY or is_image(base, opener(path))):
                    self._add_image(name, folder, size_of(path, otherwise=0), _LOOSE)
                elif self.globs.excludes(name) or imagenet.is_devkit(name):
                    self._left_out.append(name)
                elif is_archive_name(base) or (suffix_of(base) == "parquet" and parquet.image_columns(Path(path))):
                    packs.append(name)
                    self._left_out.append(name)
                else:
                    self._documents.add(name, size_of(path, otherwise=0), _LOOSE)
        are_strays = len(self._images) <= _STRAY_IMAGES
        self.open_packs(packs if are_strays or not packs else self._packs_that_belong(packs))

    def open_packs(self, names: Sequence[str]) -> None:
        """The samples of a lone archive are named as they are inside it."""
        is_alone = len(names) == 1 and len(self._images) <= _STRAY_IMAGES
        for name in names:
            path = self.root / name
            folder = tuple(name.split("/")[:-1])
            self.account.watched.append(stamp(path))
            with listing.readable(path):
                if suffix_of(name) == "parquet":
                    self._add_parquet(path, name, folder)
                else:
                    shown = "" if is_alone and not folder else name
                    self.account.opened[name] = _prefix(shown)
                    self._add_members(self._containers.members(path), shown, folder, depth=0)

    def result(self) -> tuple[Draft, Files]:
        """The images, and all other files."""
        documents = self._documents.build(self.root, self._containers.paths)
        draft = Draft(self._images.build(self.root, self._containers.paths), self._folders.build(), self.account)
        draft.labels = self._labels.build()
        draft.groups = self._groups.build()
        draft.stored_paths = self._stored_paths.build() if self.tables else None
        for spare in self._spare:
            draft.add_spare(*spare)
        draft.class_order = self._class_order if draft.labels.values else None
        if self._unwanted:
            draft.note(f"left out by --include or --exclude: the images in {by_folder(self._unwanted)}")
        self.account.unmatched_globs = self.globs.unmatched()
        self.account.watched += map(stamp, self._containers.paths)
        self.account.others += [documents.names, self._left_out.build()]
        # So that the draft may free what it leaves out.
        del self._images, self._folders, self._labels, self._groups, self._stored_paths, self._spare
        is_loose = draft.files.is_loose
        if 0 < is_loose.sum() <= _STRAY_IMAGES and not is_loose.all():
            draft.note(f"left out, as strays beside archives: {few(decoded(draft.names.filter(is_loose)))}")
            draft.leave_out(is_loose)
        return draft, documents

    def _add_image(
        self,
        name: str,
        folder: Folder,
        size: int,
        place: Place,
        label: Label | None = None,
        group: str | None = None,
        stored_path: str | None = None,
    ) -> None:
        if self.globs and not self.globs.wants(name):
            self._unwanted[folder] += 1
            self._left_out.append(name)
            return
        self._images.add(name, size, place)
        self._folders.append(folder)
        self._labels.append(label)
        self._groups.append(group or None)
        self._stored_paths.append(stored_path or "")

    def _packs_that_belong(self, packs: Sequence[str]) -> list[str]:
        """Beside loose images, those are the ones named for a split, inside a split, or like the folders near them."""
        loose = self._images.build(self.root)
        pairs = zip(decoded(loose.names), loose.sizes.tolist(), strict=True)
        self._unpacked = np.sort(np.fromiter((hash((name.rpartition("/")[2], size)) for name, size in pairs), np.int64))
        shapes = {_shape("/".join(folder)) for folder in self._folders.known}

        def belongs(name: str) -> bool:
            parts = name.split("/")
            if suffix_of(name) not in ("tar", "zip", "parquet") and any((self.root / _stem(name)).glob("*")):
                return False  # it is unpacked, and listing it would take a copy in the cache
            is_of_a_split = any(split_in_name(part) is not None for part in parts)
            return is_of_a_split or _shape(_stem(name)) in shapes or self.globs.asks_for(parts[-1])

        if others := [name for name in packs if not belongs(name)]:
            flags = f"--include '*' --include '{others[0].rpartition('/')[2]}'"
            self.account.notes.append(f"not opened: {few(others)}; {flags} would add its images")
        return list(filter(belongs, packs))

    def _is_unpacked(self, name: str, size: int) -> bool:
        if not len(self._unpacked):
            return False
        key = hash((name, size))
        return bool(self._unpacked[self._unpacked.searchsorted(key) % len(self._unpacked)] == key)

    def _add_members(self, members: Iterator[Member], archive: str, folder: Folder, depth: int) -> None:
        prefix = _prefix(archive)
        images = []
        fields: dict[tuple[str, str], str] = {}
        copies = 0
        for member in members:
            *above, base = member.name.split("/")
            name = prefix + member.name
            is_picture = suffix_of(base) == ARRAY or is_image(base, member.open)
            if is_picture and self._is_unpacked(base, member.full_size):
                copies += 1
                self._left_out.append(name)
            elif is_picture:  # with \0 for /, they sort folder by folder
                images.append((member.name.replace("/", "\0"), member.size, member.place))
            elif base.endswith((".cls", ".group")):
                content = member.read()
                fields[_sample_key(member.name), suffix_of(base)] = content.decode(errors="replace").strip()
                self.account.checksums.add(name, zlib.crc32(content))
            elif base.endswith(PACKED):
                self.is_packed = True
            elif self.globs.excludes(name):
                self._left_out.append(name)
            elif is_archive_name(base) and depth < _DEEPEST:
                self.account.opened[name] = _prefix(name)
                self._add_members(
                    self._containers.members_of(member), name, (*folder, *_as_shard(archive), *above), depth + 1
                )
            else:
                self._documents.add(name, member.size, member.place)
        if copies:
            self.account.notes.append(f"left out, as unpacked already: {copies:,} images of {archive}")
        # An archive of bare images stands for a folder of its name, unless it is one of a numbered series.
        is_bare = not fields and all("\0" not in inner for inner, _, _ in images)
        if archive and is_bare and not _NUMBERED.search(_stem(archive)):
            folder = (*folder, _stem(archive).rpartition("/")[2])
        else:
            folder = (*folder, *_as_shard(archive))
        for inner, size, place in sorted(images):
            inner = inner.replace("\0", "/")
            key = _sample_key(inner)
            label = fields.get((key, "cls"))
            if label in ("", "-1"):
                label = None
            self._add_image(
                prefix + inner, (*folder, *inner.split("/")[:-1]), size, place, label, fields.get((key, "group"))
            )

    def _add_parquet(self, path: Path, name: str, folder: Folder) -> None:
        column, *others = parquet.image_columns(path)
        folder = tuple(level for level in folder if "=" not in level)  # the others are columns
        table = parquet.table(name, opener(path))
        self.tables.append(table)
        self.account.opened[name] = column
        self.account.checksums.add(name, listing.checksum(name, opener(path)))
        meaning = interpret(table, None, self.globs.options, is_vouched_for=True)
        paths = parquet.stored_paths(path, column)
        first = len(self._images)
        kept: list[int] = []
        for row, (size, place) in enumerate(self._containers.rows(path, column)):
            label = meaning.labels.at(row) if meaning.labels else None
            group = meaning.groups.at(row) if meaning.groups else None
            split = meaning.splits.at(row) if meaning.splits else None
            shard = _as_shard(name) if split is None else (Shard(split.name.lower()),)
            self._add_image(f"{name}[{row}]", (*folder, *shard), size, place, label, group, paths[row])
            if len(self._images) > first + len(kept):
                kept.append(row)
        for head, cells in meaning.spare.items():
            if len(cells.values) < len(kept) or first < _MOST_SPARE:
                self._spare.append((head, first + np.arange(len(kept)), cells.take(np.array(kept, np.int64))))
        self.account.group_heads += meaning.group_heads
        self._class_order = self._class_order or meaning.class_order
        note = ", ".join([f"images from {column}", *meaning.account(), *(f"{other} left out" for other in others)])
        if note not in self.account.notes:
            self.account.notes.append(note)
        warnings = [*meaning.warnings, *meaning.label_warnings]
        self.account.warnings += [warning for warning in warnings if warning not in self.account.warnings]


def _prefix(archive: str) -> str:
    return f"{archive}/" if archive else ""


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
