"""Which folders are classes."""

import re
import unicodedata
from collections import defaultdict

import numpy as np

from moco.samples.layouts.column import Column, Label
from moco.samples.layouts.draft import Draft, few, words_of
from moco.samples.layouts.splits import PLAIN_WORDS
from moco.samples.listing import Folder
from moco.samples.table import Split

# Followed by a number, these name one individual, whose images are a group, or else a mere portion of the files.
_INDIVIDUALS = frozenset(
    "patient pat pt subject subj sub case study series scan exam visit slide plate well site scene session sample "
    "specimen patch tile video vid clip seq sequence".split()
)
_PORTIONS = PLAIN_WORDS | frozenset("part batch chunk shard subset fold folder dir disk volume vol canon nikon".split())
_CODE = re.compile(r"(?=.*\d)[0-9a-f-]{16,}|[\d.]{16,}|(19|20)\d\d[-_]?[01]\d[-_]?[0-3]\d", re.IGNORECASE)  # or a date
_ROLES = frozenset("left right hr lr input target source before after gt depth thumbs thumbnails original".split())


def classes_from_folders(samples: Draft, folders: Column[Folder]) -> None:
    """A class is a folder's whole path, less the levels that say nothing about what its images show."""
    folders = folders.map(lambda folder: tuple(unicodedata.normalize("NFC", name) for name in folder))
    folders = _without_individuals(samples, folders)
    folders = _unwrapped(folders)
    for part in np.unique(samples.splits):  # train/images/cat beside val/cat
        rows = np.flatnonzero(samples.splits == part)
        mine, others = folders.take(rows), folders.take(samples.splits != part)
        tops = {folder[0] for folder in mine.values}
        if len(tops) == 1 and tops.isdisjoint(folder[0] for folder in others.values if folder[1:]):
            if all(len(folder) > 1 for folder in mine.values):
                folders = folders.with_rows(rows, mine.map(lambda folder: folder[1:]))
            elif _is_portion(*tops) and all(len(folder) == 1 for folder in mine.values):
                folders.codes[rows] = -1
    folders = _one_factor(samples, _unwrapped(folders.take(np.arange(len(samples)))))
    holders = set(folders.values)  # a folder that holds images takes in those below it
    labels: Column[Label] = folders.map(
        lambda folder: "/".join(next(folder[:n] for n in range(1, len(folder) + 1) if folder[:n] in holders))
    )
    names = sorted(map(str, labels.values))
    plain = [name for name in names if name.lower() in ("image", "images", "imgs", "jpegimages")]
    if len(names) > 1 and plain:
        samples.warn(
            f"the folders {few(names)} all count as images, and not as classes: choose with --include '{plain[0]}', "
            f"or make them classes with --label-column {level_of(samples, plain[0])}"
        )
        return
    roles = sum(name.lower() in _ROLES or name in ("A", "B") for name in names)
    if len(names) > 1 and (2 * roles > len(names) or ("train" in names and len(names) == 2)):
        samples.warn(f"the folders {few(names)} are read as classes; if they are not, give --label-column none")
    if len(tops := {name.partition("/")[0] for name in names}) < len(names) and max(map(len, tops)) > 1:
        samples.warn(
            f"each innermost folder is read as a class, such as {max(names, key=len)}; for {few(sorted(tops))} "
            f"instead, give --label-column {level_of(samples, min(tops))}, or repeat that flag for each level"
        )
    if len(names) > 1:
        samples.class_folders = names
    samples.labels = labels


def groups_if_no_split_shares_them(samples: Draft, from_folders: Column[Label]) -> None:
    """Cities, videos and people lie in one split each. Classes don't."""
    if samples.labels is not from_folders and samples.labels.values != from_folders.values:
        return
    trains, scores = samples.splits == Split.TRAIN, np.isin(samples.splits, (Split.VAL, Split.TEST))
    trained, scored = (set(samples.labels.take(rows).values) for rows in (trains, scores))
    if len(trained) > 1 and scored and trained.isdisjoint(scored):
        names = sorted(map(str, trained))
        samples.class_folders = ()
        samples.warn(
            f"the folders {few(names)} are read as groups, as no two splits share one; if they are classes, give "
            f"--label-column {level_of(samples, names[0])}, and if not, --labels TABLE or --label-column none"
        )
        samples.groups = samples.groups if samples.groups.values else samples.labels.map(str)
        samples.labels = Column.empty(len(samples))


def level_of(samples: Draft, path: str) -> str:
    """The column that has this folder."""
    name = path.rpartition("/")[2]
    return next((f"folder{folder.index(name) + 1}" for folder in samples.folders.values if name in folder), "folder1")


def _is_portion(name: str) -> bool:
    words = words_of(name)
    return bool(words) and (set(words) <= PLAIN_WORDS or (words[-1] in _PORTIONS and any(map(str.isdigit, name))))


def _without_individuals(samples: Draft, folders: Column[Folder]) -> Column[Folder]:
    """A level of folders is dropped where its names are ids. The topmost such level gives the groups."""
    siblings: dict[Folder, set[str]] = defaultdict(set)
    for folder in folders.values:
        for depth, name in enumerate(folder):
            siblings[folder[:depth]].add(name)
    sizes = np.bincount(folders.codes[folders.filled], minlength=len(folders.values))
    is_one_each = len(sizes) > 2 and sizes.max() == 1  # a folder for each image
    ids = {parent for parent, names in siblings.items() if _are_ids(names)}
    ids |= {
        parent
        for parent, names in siblings.items()
        if parent and len(siblings[parent[:-1]]) > 1 and _are_a_series(names)
    }
    dropped = ids | {parent for parent, names in siblings.items() if len(names) > 1 and all(map(_is_portion, names))}

    def group_of(folder: Folder) -> str | None:
        return next(("/".join(folder[: depth + 1]) for depth in range(len(folder)) if folder[:depth] in ids), None)

    def rest_of(folder: Folder) -> Folder | None:
        kept = folder[:-1] if is_one_each else folder
        return tuple(name for depth, name in enumerate(kept) if folder[:depth] not in dropped) or None

    if is_one_each:
        samples.note("each image has a folder of its own, which is no class")
    elif (groups := folders.map(group_of)).values:
        samples.groups = groups
        names, level = few(name.rpartition("/")[2] for name in groups.values), level_of(samples, groups.values[0])
        samples.note(f"groups, not classes: the folders {names}; --label-column {level} would make them classes")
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


def _one_factor(samples: Draft, folders: Column[Folder]) -> Column[Folder]:
    """Where the same folders lie under each of the top ones, as in site/class, only one of the levels is the class."""
    pairs = {folder[:2] for folder in folders.take(samples.splits == Split.TRAIN).values if len(folder) > 1}
    upper, lower = ({pair[depth] for pair in pairs} for depth in (0, 1))
    if not pairs or 2 * len(lower) > len(pairs):
        return folders
    depth = int(len(lower) > len(upper))
    if len(lower) > 1:
        taken, other = (sorted(names) for names in ((lower, upper) if depth else (upper, lower)))
        samples.warn(
            f"the classes are read as {few(taken)}, but may be {few(other)}: name their level of folders, such as "
            "--label-column folder2, or both levels"
        )
    return folders.map(lambda folder: folder[depth : depth + 1] or None)
