"""A folder of image files, flat or nested."""

import os
from collections import Counter
from contextlib import suppress
from pathlib import Path

from moco.data.layouts.files import Stamp, is_hidden, is_image_head, stamp, suffix_of
from moco.data.layouts.first_release import tree
from moco.data.layouts.first_release.builder import HEAD_BYTES, IndexBuilder, is_image_name, sorted_classes
from moco.data.layouts.index import Index

_WITNESS_FILES = 1000  # folders show a file added, removed or renamed; this many files are watched for rewriting
_KEPT_OTHERS = 100_000


def index(root: Path) -> tuple[Index, list[str]]:
    """The images below the root, in sorted order, and the paths of other files."""
    builder, others, stamps = IndexBuilder(), list[str](), list[Stamp]()
    other_kinds = Counter[str]()
    # Each pending folder comes with its ancestors' identities: a link back to one of those is a loop.
    pending: list[tuple[tree.Folder, frozenset[tuple[int, int]]]] = [((), frozenset())]
    while pending:
        folder, ancestors = pending.pop()
        path = root.joinpath(*folder)
        status = path.stat()
        identity = (status.st_dev, status.st_ino)
        if identity in ancestors:
            continue
        stamps.append(stamp(path))
        prefix = "".join(f"{name}/" for name in folder)
        images, subfolders, other_files = _list(path)
        for image in images:
            name, _, size = image.rpartition("\0")
            builder.add(prefix + name, folder, int(size))
        other_kinds.update(suffix_of(name) for name in other_files)
        others += [prefix + name for name in other_files if len(others) < _KEPT_OTHERS]
        pending += [((*folder, name), ancestors | {identity}) for name in reversed(subfolders)]

    meanings, notes = tree.interpret(list(builder.groups))  # type: ignore[arg-type]
    found = builder.build(root, meanings, sorted_classes(meanings, as_numbers=False))
    for number in range(0, len(found), max(1, len(found) // _WITNESS_FILES)):
        with suppress(OSError):
            stamps.append(stamp(root / found.name(number)))
    if other_kinds:
        kinds = ", ".join(
            f"{count:,} .{kind}" if kind else f"{count:,} others" for kind, count in other_kinds.most_common(4)
        )
        notes.append(f"files that are not images are ignored ({kinds})")
    found.notes, found.stamps = notes, stamps
    return found, others


def _list(path: Path) -> tuple[list[str], list[str], list[str]]:
    """Sorted images, subfolders and other files. An image is 'name\\0size', the least memory for a million of them."""
    images, subfolders, others = [], [], []
    with os.scandir(path) as entries:
        for entry in entries:
            if is_hidden(entry.name):
                continue
            is_image = is_image_name(entry.name)
            try:
                if entry.is_dir():
                    if not os.path.exists(os.path.join(entry.path, "metrics.jsonl")):  # a run folder of ours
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
            if is_image:
                images.append(f"{entry.name}\0{size}")
            else:
                others.append(entry.name)
    images.sort()
    return images, sorted(subfolders), sorted(others)
