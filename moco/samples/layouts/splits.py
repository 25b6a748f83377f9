"""What the names of folders, shards and lists say about splits."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from common.errors import UsageError
from moco.samples.layouts.column import Column
from moco.samples.layouts.draft import Draft, Shard, few, shown, split_named, words_of
from moco.samples.layouts.globs import Globs
from moco.samples.listing import Folder
from moco.samples.table import Split

# Words that say where images are kept, and nothing about them.
PLAIN_WORDS = frozenset(
    "image images img imgs photos pictures pics jpg jpeg jpegs png rgb data dataset set split input inputs "
    "files".split()
)


class Placed(NamedTuple):
    split: Split
    rest: Folder  # without the levels that named the split; empty for images that are to have no class


def split_in_name(name: str) -> Split | None:
    """The split that any word of a name stands for, as in train2017 or imagenet-val-0003.tar."""
    name = re.sub(r"(?i)(?<![a-z])(train|val|test)(?=(list|set|data|files)(?![a-z]))", r"\1_", name)
    words = words_of(re.sub(r"(?i)train[_ -]?val(id(ation)?)?|(?<=hold)[_ -](?=out)", _joined, name))
    return next((split for word in reversed(words) if (split := split_named(word)) is not None), None)


def _joined(match: re.Match[str]) -> str:
    return "trainval" if len(match[0]) > 1 else ""


def is_plainly_a_split(name: str) -> bool:
    """val_256 is; test_tube may be a class."""
    if split_named(name) is not None:
        return True
    others = [word for word in words_of(name) if split_named(word) is None and word not in PLAIN_WORDS]
    return split_in_name(name) is not None and (not others or isinstance(name, Shard))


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
        parent: any(split == Split.TRAIN and not _is_unlabelled(name) for name, split in named.items())
        for parent, named in splits.items()
    }

    def place(folder: Folder) -> Placed:
        split = None
        rest = []
        has_class = True
        for depth, name in enumerate(folder):
            parent = folder[:depth]
            # Within a split, only a whole set of splits counts: train/train/ beside train/bus/ is a class.
            counts = split is None or len(set(splits[parent].values())) > 1 or len(children[parent]) == 1
            if counts and name in splits[parent]:
                split = splits[parent][name]
            elif counts and has_training[parent] and not globs.asks_for(name):
                return Placed(Split.UNUSED, ())
            elif not isinstance(name, Shard):
                rest.append(name)
            has_class &= not _is_unlabelled(name)
        if split is None and (has_training.get(folder) or (not folder and any(has_training.values()))):
            return Placed(Split.UNUSED, ())
        return Placed(split or Split.TRAIN, tuple(rest) if has_class else ())

    return {folder: place(folder) for folder in folders}


def _splits_among(siblings: Mapping[str, bool]) -> dict[str, Split]:
    named = {name: split for name in siblings if (split := split_in_name(name)) is not None}
    if len(siblings) == 1 or (len(set(named.values())) > 1 and 2 * len(named) >= len(siblings)):
        return named
    plain = {name: split for name, split in named.items() if is_plainly_a_split(name)}
    if [name.lower() for name in plain] == ["train"] and not any(siblings[n] or isinstance(n, Shard) for n in plain):
        return {}  # bus/, car/ and train/
    return plain


def split_by_folders(draft: Draft, globs: Globs) -> Column[Folder]:
    """Returns what is left of each sample's folder, to take its class from."""
    placed = place_folders(draft.folders.values, globs)
    draft.splits = draft.folders.spread([placed[f].split for f in draft.folders.values], 0).astype(np.int8)
    if (unused := draft.splits == Split.UNUSED).any():
        places = draft.places(unused)
        draft.note(f"outside the splits, and not used: {places}; --include '*' --include FOLDER would train on them")
    for split in (Split.TRAIN, Split.VAL, Split.TEST) if (draft.splits != Split.TRAIN).any() else ():
        if tops := dict.fromkeys(_top(folder, split) for folder, where in placed.items() if where.split == split):
            draft.note(f"{split.name.lower()}: {few(map(shown, tops))}")
    return draft.folders.map(lambda folder: placed[folder].rest or None)


def _top(folder: Folder, split: Split) -> Folder:
    depth = next((depth for depth, name in enumerate(folder) if split_in_name(name) == split), 0)
    return folder[: depth + 1]


def check_training(draft: Draft, tops: Iterable[str], globs: Globs) -> None:
    """Validation images never stand in for a training split that is there but holds nothing readable."""
    if (draft.splits == Split.TRAIN).any():
        return
    for name in tops:
        if split_in_name(name) == Split.TRAIN and not globs:
            raise UsageError(
                f"the training split {name} holds no images that can be read: unpack or mend it, or name the other "
                "splits with --include to train on those"
            )
    draft.note("there is no training split, so all images train")
