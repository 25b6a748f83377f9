"""Which folders are classes."""

import re
import unicodedata
from collections import defaultdict

import numpy as np

from moco.samples.layouts.column import EMPTY, Column, Label
from moco.samples.layouts.draft import Draft, few, words_of
from moco.samples.layouts.splits import PLAIN_WORDS
from moco.samples.listing import Folder
from moco.samples.table import Split

# Followed by a number, these name one individual, whose images are a group, or else a mere portion of the files.
_INDIVIDUALS = frozenset(
    "patient pat pt subject subj sub case study series scan exam visit slide plate well site scene session sample "
    "specimen patch tile video vid clip seq sequence".split()
)
_PORTIONS = PLAIN_WORDS | frozenset("part batch chunk shard subset fold folder dir disk volume vol".split())
_CODE = re.compile(r"(?=.*\d)[0-9a-f-]{16,}|[\d.]{16,}|(19|20)\d\d[-_]?[01]\d[-_]?[0-3]\d", re.IGNORECASE)  # or a date


def classes_from_folders(draft: Draft, folders: Column[Folder]) -> None:
    """A class is a folder's whole path, less the levels that say nothing about what its images show."""
    folders = folders.map(lambda folder: tuple(unicodedata.normalize("NFC", name) for name in folder))
    folders = _without_individuals(draft, folders)
    folders = _unwrapped_in_each_split(draft, _unwrapped(folders))
    folders = _one_factor(draft, _unwrapped(folders))
    holders = set(folders.values)  # a folder that holds images takes in those below it
    labels: Column[Label] = folders.map(
        lambda folder: "/".join(next(folder[:n] for n in range(1, len(folder) + 1) if folder[:n] in holders))
    )
    names = sorted(map(str, labels.values))
    if len(names) < 2:
        draft.labels = labels
    elif plain := next((name for name in names if name.lower() in ("image", "images", "imgs", "jpegimages")), None):
        draft.warn(
            f"the folders {few(names)} all count as images, and not as classes: choose with --include '{plain}', "
            f"or make them classes with --label-column {level_of(draft, plain)}"
        )
    else:
        _warn_of_doubtful_classes(draft, names)
        draft.class_folders = names
        draft.labels = labels


def _warn_of_doubtful_classes(draft: Draft, names: list[str]) -> None:
    if "train" in names and len(names) == 2:
        draft.warn(f"the folders {few(names)} are read as classes; if they are not, give --label-column none")
    tops = {name.partition("/")[0] for name in names}
    if len(tops) < len(names) and max(map(len, tops)) > 1:
        draft.warn(
            f"each innermost folder is read as a class, such as {max(names, key=len)}; for {few(sorted(tops))} "
            f"instead, give --label-column {level_of(draft, min(tops))}, or repeat that flag for each level"
        )


def groups_if_no_split_shares_them(draft: Draft, from_folders: Column[Label]) -> None:
    """Cities, videos and people lie in one split each. Classes don't."""
    if draft.labels is not from_folders and draft.labels.values != from_folders.values:
        return
    trained = set(draft.labels.take(draft.splits == Split.TRAIN).values)
    scored = set(draft.labels.take(np.isin(draft.splits, (Split.VAL, Split.TEST))).values)
    if len(trained) > 1 and scored and trained.isdisjoint(scored):
        names = sorted(map(str, trained))
        draft.class_folders = ()
        draft.warn(
            f"the folders {few(names)} are read as groups, as no two splits share one; if they are classes, give "
            f"--label-column {level_of(draft, names[0])}, and if not, --labels TABLE or --label-column none"
        )
        draft.groups = draft.groups if draft.groups.values else draft.labels.map(str)
        draft.labels = Column.empty(len(draft))


def level_of(draft: Draft, path: str) -> str:
    """The column that has this folder."""
    name = path.rpartition("/")[2]
    return next((f"folder{folder.index(name) + 1}" for folder in draft.folders.values if name in folder), "folder1")


def _is_portion(name: str) -> bool:
    words = words_of(name)
    return bool(words) and (set(words) <= PLAIN_WORDS or (words[-1] in _PORTIONS and any(map(str.isdigit, name))))


def _without_individuals(draft: Draft, folders: Column[Folder]) -> Column[Folder]:
    """A level of folders is dropped where its names are ids. The topmost such level gives the groups."""
    siblings: dict[Folder, set[str]] = defaultdict(set)
    for folder in folders.values:
        for depth, name in enumerate(folder):
            siblings[folder[:depth]].add(name)
    sizes = np.bincount(folders.codes[folders.filled], minlength=len(folders.values))
    is_one_each = len(sizes) > 2 and sizes.max() == 1  # a folder for each image
    classes = {parent for parent in siblings if parent and len(siblings[parent[:-1]]) > 1}
    ids = {parent for parent, names in siblings.items() if _are_ids(names)}
    ids |= {parent for parent in classes if _are_a_series(siblings[parent])}
    dropped = ids | {parent for parent, names in siblings.items() if len(names) > 1 and all(map(_is_portion, names))}

    def group_of(folder: Folder) -> str | None:
        return next(("/".join(folder[: depth + 1]) for depth in range(len(folder)) if folder[:depth] in ids), None)

    def rest_of(folder: Folder) -> Folder | None:
        kept = folder[:-1] if is_one_each else folder
        return tuple(name for depth, name in enumerate(kept) if folder[:depth] not in dropped) or None

    if is_one_each:
        draft.note("each image has a folder of its own, which is no class")
    elif (groups := folders.map(group_of)).values:
        draft.groups = groups
        names = few(name.rpartition("/")[2] for name in groups.values)
        level = level_of(draft, groups.values[0])
        draft.note(f"groups, not classes: the folders {names}; --label-column {level} would make them classes")
    return folders.map(rest_of)


def _are_a_series(names: set[str]) -> bool:
    """Below a class, folders whose names differ only in numbers are its clips or sittings."""
    shapes = {re.sub(r"\d+", "0", name) for name in names}
    return len(shapes) == 1 and "0" in min(shapes)


def _are_ids(names: set[str]) -> bool:
    def is_id(name: str) -> bool:
        words = words_of(name)
        return bool(_CODE.search(name)) or (any(map(str.isdigit, name)) and not _INDIVIDUALS.isdisjoint(words))

    if all(name.isdecimal() and len(name) < 19 for name in names):  # classes are numbered without wide gaps
        return len(names) > 2 and max(map(int, names)) > max(2500, 20 * len(names))
    return sum(map(is_id, names)) >= 0.8 * len(names)


def _unwrapped(folders: Column[Folder]) -> Column[Folder]:
    """Without the outer and inner levels that all have alike."""
    while len({folder[0] for folder in folders.values}) == 1:
        folders = folders.map(lambda folder: folder[1:] or None)
    while len(ends := {folder[-1] for folder in folders.values if len(folder) > 1}) == 1 and (
        _is_portion(*ends) or all(len(folder) > 1 for folder in folders.values)
    ):
        folders = folders.map(lambda folder: folder[:-1] if len(folder) > 1 else folder)
    return folders


def _unwrapped_in_each_split(draft: Draft, folders: Column[Folder]) -> Column[Folder]:
    """train/images/cat beside val/cat."""
    for split in np.unique(draft.splits):
        rows = np.flatnonzero(draft.splits == split)
        mine = folders.take(rows)
        others = folders.take(draft.splits != split)
        tops = {folder[0] for folder in mine.values}
        if len(tops) != 1 or not tops.isdisjoint(folder[0] for folder in others.values if folder[1:]):
            continue
        if all(len(folder) > 1 for folder in mine.values):
            folders = folders.with_rows(rows, mine.map(lambda folder: folder[1:]))
        elif _is_portion(*tops) and all(len(folder) == 1 for folder in mine.values):
            folders.codes[rows] = EMPTY
    return folders.take(np.arange(len(draft)))


def _one_factor(draft: Draft, folders: Column[Folder]) -> Column[Folder]:
    """Where the same folders lie under each of the top ones, as in site/class, only one of the levels is the class."""
    pairs = {folder[:2] for folder in folders.take(draft.splits == Split.TRAIN).values if len(folder) > 1}
    upper = {pair[0] for pair in pairs}
    lower = {pair[1] for pair in pairs}
    if not pairs or 2 * len(lower) > len(pairs):
        return folders
    depth = int(len(lower) > len(upper))
    if len(lower) > 1:
        levels = [few(sorted(upper)), few(sorted(lower))]
        draft.warn(
            f"the classes are read as {levels[depth]}, but may be {levels[1 - depth]}: name their level of folders, "
            "such as --label-column folder2, or both levels"
        )
    return folders.map(lambda folder: folder[depth : depth + 1] or None)
