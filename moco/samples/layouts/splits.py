"""What the names of folders, shards and lists say about splits."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from common.errors import UsageError
from moco.samples.layouts.column import Column
from moco.samples.layouts.draft import Draft, Shard, few, part_named, shown, words_of
from moco.samples.layouts.globs import Globs
from moco.samples.listing import Folder
from moco.samples.table import Split

# Words that say where images are kept, and nothing about them.
PLAIN_WORDS = frozenset(
    "image images img imgs photos pictures pics jpg jpeg jpegs png rgb data dataset set split input inputs "
    "files".split()
)


class Placed(NamedTuple):
    part: Split
    rest: Folder  # without the levels that named the split; empty for images that are to have no class


def part_in_name(name: str) -> Split | None:
    """The split that any word of a name stands for, as in train2017 or imagenet-val-0003.tar."""
    name = re.sub(r"(?i)(?<![a-z])(train|val|test)(?=(list|set|data|files)(?![a-z]))", r"\1_", name)
    words = words_of(re.sub(r"(?i)train[_ -]?val(id(ation)?)?|(?<=hold)[_ -](?=out)", _joined, name))
    return next((part for word in reversed(words) if (part := part_named(word)) is not None), None)


def _joined(match: re.Match[str]) -> str:
    return "trainval" if len(match[0]) > 1 else ""


def _is_plainly_a_split(name: str) -> bool:
    """val_256 is; test_tube may be a class."""
    others = [word for word in words_of(name) if part_named(word) is None and word not in PLAIN_WORDS]
    return part_named(name) is not None or (part_in_name(name) is not None and (not others or isinstance(name, Shard)))


def _is_unlabelled(name: str) -> bool:
    return any(word.startswith("unlabel") for word in words_of(name))


def place_folders(folders: Iterable[Folder], globs: Globs) -> dict[Folder, Placed]:
    """Each folder's split. A level names splits if its folders, taken together, read like splits."""
    folders = list(folders)
    children: dict[Folder, dict[str, bool]] = defaultdict(dict)  # and whether each has folders of its own
    for folder in folders:
        for depth, name in enumerate(folder):
            below = children[folder[:depth]]
            below[name] = below.get(name, False) or depth + 1 < len(folder)
    splits = {parent: _splits_among(names) for parent, names in children.items()}
    has_training = {
        parent: any(part == Split.TRAIN and not _is_unlabelled(name) for name, part in named.items())
        for parent, named in splits.items()
    }

    def place(folder: Folder) -> Placed:
        part, rest, has_class = None, list[str](), True
        for depth, name in enumerate(folder):
            parent = folder[:depth]
            # Within a split, only a whole set of splits counts: train/train/ beside train/bus/ is a class.
            counts = part is None or len(set(splits[parent].values())) > 1 or len(children[parent]) == 1
            if counts and name in splits[parent]:
                part = splits[parent][name]
            elif counts and has_training[parent] and not globs.asks_for(name):
                return Placed(Split.UNUSED, ())
            elif not isinstance(name, Shard):
                rest.append(name)
            has_class &= not _is_unlabelled(name)
        if part is None and (has_training.get(folder) or (not folder and any(has_training.values()))):
            return Placed(Split.UNUSED, ())
        return Placed(part or Split.TRAIN, tuple(rest) if has_class else ())

    return {folder: place(folder) for folder in folders}


def _splits_among(siblings: Mapping[str, bool]) -> dict[str, Split]:
    named = {name: part for name in siblings if (part := part_in_name(name)) is not None}
    if len(siblings) == 1 or (len(set(named.values())) > 1 and 2 * len(named) >= len(siblings)):
        return named
    plain = {name: part for name, part in named.items() if _is_plainly_a_split(name)}
    if [name.lower() for name in plain] == ["train"] and not any(siblings[n] or isinstance(n, Shard) for n in plain):
        return {}  # bus/, car/ and train/
    return plain


def split_by_folders(samples: Draft, globs: Globs) -> Column[Folder]:
    """Returns what is left of each sample's folder, to take its class from."""
    placed = place_folders(samples.folders.values, globs)
    samples.splits = samples.folders.spread([placed[f].part for f in samples.folders.values], 0).astype(np.int8)
    unused = [folder for folder, where in placed.items() if where.part == Split.UNUSED]
    if unused:
        words = f"images outside the splits are not used: those in {samples.places(samples.splits == Split.UNUSED)}"
        if any(unused):
            top = next(name for folder in unused for name in folder if not _is_shared(name, placed))
            glob = f"{top}*" if isinstance(top, Shard) else top
            samples.warn(
                f"{words}. To train on them, add --include '*' --include '{glob}'; to say that this is right, --exclude"
            )
        else:
            samples.note(words)
    for part in (Split.TRAIN, Split.VAL, Split.TEST) if (samples.splits != Split.TRAIN).any() else ():
        if tops := dict.fromkeys(_top(folder, part) for folder, where in placed.items() if where.part == part):
            samples.note(f"{part.name.lower()}: {few(map(shown, tops))}")
    return samples.folders.map(lambda folder: placed[folder].rest or None)


def _is_shared(name: str, placed: Mapping[Folder, Placed]) -> bool:
    return all(name in folder for folder in placed if folder) and len(placed) > 1


def _top(folder: Folder, part: Split) -> Folder:
    depth = next((depth for depth, name in enumerate(folder) if part_in_name(name) == part), 0)
    return folder[: depth + 1]


def parts_of(column: Column[str], flag_of_truth: Split | None = None) -> Column[Split]:
    """A column of splits: their names; 0, 1 and 2; or yes and no, where its head names the split for yes."""
    truths = dict.fromkeys(("1", "true", "yes"), True) | dict.fromkeys(("0", "false", "no"), False)
    if flag_of_truth is not None and all(value.lower() in truths for value in column.values):
        other = Split.TEST if flag_of_truth == Split.TRAIN else Split.TRAIN
        return column.map(lambda value: flag_of_truth if truths[value.lower()] else other)
    if set(column.values) == {"0", "1", "2"}:
        return column.map(lambda value: Split(int(value)))
    return column.map(lambda value: Split.UNUSED if value.lower() == "unused" else part_in_name(value))


def check_training(samples: Draft, tops: Iterable[str], globs: Globs, *, is_alone: bool) -> None:
    """Validation images never stand in for a training split that is there but holds nothing readable."""
    if (samples.splits == Split.TRAIN).any():
        return
    for name in tops:
        if part_in_name(name) == Split.TRAIN and not globs:
            raise UsageError(
                f"the training split {name} holds no images that can be read: unpack or mend it, or name the other "
                "splits with --include to train on those"
            )
    account = samples.account.notes if is_alone else samples.account.warnings
    account.append("there is no training split, so all images train; if that is meant, give --split-column none")
