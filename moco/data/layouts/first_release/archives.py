"""Zip and tar archives, and WebDataset's tar shards. All are read in place but compressed tars, which can't be."""

import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from common.errors import UsageError
from common.text import encoding_of, opener
from moco.data.dataset import Part
from moco.data.layouts.archives import Member, tar_members, zip_members
from moco.data.layouts.files import Packing, is_hidden, is_image_head, stamp
from moco.data.layouts.first_release import tree
from moco.data.layouts.first_release.builder import HEAD_BYTES, IndexBuilder, is_image_name, sorted_classes
from moco.data.layouts.index import Index

CLASS_NAMES = "classes.txt"  # beside the shards: line n names the class that a .cls member calls n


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
    names = (
        listing.read_text(encoding_of(opener(listing), listing)).splitlines()
        if has_labels and listing.is_file()
        else []
    )
    named = {str(number): name for number, name in enumerate(names)}
    meanings = [
        (folder_part if part is None else part, named.get(label or "", label) if has_labels else folder_class)
        for (part, _, label), (folder_part, folder_class) in zip(groups, by_folder, strict=True)
    ]
    classes = sorted_classes(meanings, as_numbers=has_labels)
    found = builder.build(root, meanings, names if set(classes) <= set(names) else classes, [*archives, str(spill)])
    found.notes = notes
    found.stamps = [stamp(root / name) for name in ([*archives, CLASS_NAMES] if names else archives)]
    return found


def _sample_key(path: tree.Folder) -> tree.Folder:
    """WebDataset groups the members that agree up to the first dot of their file name."""
    return (*path[:-1], path[-1].partition(".")[0])


def _list_images(
    archive: Path, number: int, spill: Path, spill_number: int
) -> tuple[list[tuple[tree.Folder, int, tuple[int, int, int]]], dict[tree.Folder, str]]:
    images, labels = [], {}
    for member in _members(archive):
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


def _members(path: Path) -> Iterator[Member]:
    if tarfile.is_tarfile(path):
        with tarfile.open(path) as archive:
            yield from tar_members(archive)
    else:
        yield from zip_members(path)
