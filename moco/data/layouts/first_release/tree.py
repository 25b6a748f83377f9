"""What folder names say about splits and classes, on a disk or inside an archive."""

import re
import unicodedata
from collections.abc import Sequence

from moco.data.dataset import Part
from moco.data.layouts.first_release.builder import part_named

Folder = tuple[str, ...]


def part_in_file_name(path: str) -> Part | None:
    """The split that a shard's path names, as in imagenet-val-0003.tar or train/0003.parquet."""
    parts = [part for word in re.split(r"[^A-Za-z]+", path) if (part := part_named(word)) is not None]
    return parts[-1] if parts else None


def interpret(folders: Sequence[Folder]) -> tuple[list[tuple[Part, str | None]], list[str]]:
    """The split and class of the images in each of these folders, and notes for the user."""
    folders = _unwrapped([tuple(unicodedata.normalize("NFC", name) for name in folder) for folder in folders])
    nested = [folder for folder in folders if folder]
    if nested and all(len(folder) > 1 and not _is_split(folder) and _is_split(folder[1:]) for folder in nested):
        folders = [folder[1::-1] for folder in folders]  # class/split instead of split/class
    tops = {folder[0]: part_in_file_name(folder[0]) for folder in folders if folder}
    if None not in tops.values() and len(set(tops.values())) > 1:  # such as seg_train and seg_test
        names = {top: top if part_named(top) is not None else Part(part or 0).name for top, part in tops.items()}
        folders = [(names[folder[0]], *folder[1:]) if folder else () for folder in folders]
    splits = set(filter(_is_split, folders))
    if len(tops) > 1 and [folder[0].lower() for folder in splits] == ["train"] and len(min(splits)) == 1:
        return [(Part.TRAIN, folder[0] if folder else None) for folder in folders], []  # bus/, car/ and train/
    has_train = any(folder[0].lower().startswith("train") for folder in splits)

    below: dict[str, list[Folder]] = {}
    for folder in filter(_is_split, folders):
        below.setdefault(folder[0], []).append(folder[1:])
    seconds = [{rest[0] for rest in rests if rest} for rests in below.values()]
    # Archives often unpack to train/train/cat or train/images/cat: a lone folder that holds the classes.
    skipped = {
        top: 1
        for (top, rests), names in zip(below.items(), seconds, strict=True)
        if len(names) == 1
        and all(len(rest) > 1 for rest in rests)
        and not any(len(others) > 1 and names <= others for others in seconds)
    }

    meanings: list[tuple[Part, str | None]] = []
    unused = set()
    for folder in folders:
        part = part_named(folder[0]) if folder else None
        if part is not None:
            rest = () if folder[0].lower().startswith("unlabel") else folder[1 + skipped.get(folder[0], 0) :]
            meanings.append((part, rest[0] if rest else None))
        elif has_train:
            unused.add(f"{folder[0]}/" if folder else "the top folder")
            meanings.append((Part.UNUSED, None))
        else:
            meanings.append((Part.TRAIN, folder[0] if folder else None))
    notes = [f"images outside the splits are not used: those in {', '.join(sorted(unused))}"] if unused else []
    return meanings, notes


def _is_split(folder: Folder) -> bool:
    return bool(folder) and part_named(folder[0]) is not None


def _unwrapped(folders: list[Folder]) -> list[Folder]:
    """Without the outer folders that hold everything but a few loose images."""
    while len(tops := {folder[:1] for folder in folders if folder}) == 1 and not _is_split(min(tops)):
        folders = [folder[1:] for folder in folders]
    return folders
