"""Which folders are classes."""

import re
import unicodedata

import numpy as np

from moco.samples.layouts.column import EMPTY, Column, Label
from moco.samples.layouts.draft import Draft, few
from moco.samples.layouts.groups import are_shared, children_of, is_portion, parents_of_individuals, without_wrappers
from moco.samples.listing import Folder
from moco.samples.table import Split

_NO_LABEL = re.compile(r"(no|not|non|un)[_ -]?(label|annotat|tag|sort|classif)[a-z]*", re.IGNORECASE)
_ABSENCE = re.compile(r"label|tag|^no[_ -]", re.IGNORECASE)


def classes_from_folders(draft: Draft, folders: Column[Folder]) -> None:
    """A class is a folder's whole path, less the levels that say nothing about what its images show."""
    folders = folders.map(lambda folder: tuple(unicodedata.normalize("NFC", name) for name in folder))
    folders = _without_individuals(draft, without_wrappers(folders))
    folders = _unwrapped_in_each_split(draft, _unwrapped(folders))
    folders = _one_factor(draft, _unwrapped(_without_unlabelled(draft, folders)))
    holders = set(folders.values)  # a folder that holds images takes in those below it
    labels: Column[Label] = folders.map(
        lambda folder: "/".join(next(folder[:n] for n in range(1, len(folder) + 1) if folder[:n] in holders))
    )
    names = sorted(map(str, labels.values))
    if len(names) < 2:
        draft.forget_classes()
        draft.labels = labels
    elif plain := next((name for name in names if name.lower() in ("image", "images", "imgs", "jpegimages")), None):
        draft.forget_classes()
        draft.note(
            f"the folders {few(names)} all count as images, and not as classes: choose with --include '{plain}', "
            f"or make them classes with --label-column {draft.level_of(plain)}"
        )
    else:
        _warn_of_doubtful_classes(draft, names)
        draft.class_folders = names
        draft.labels = labels


def _warn_of_doubtful_classes(draft: Draft, names: list[str]) -> None:
    if "train" in names and len(names) == 2:
        draft.folder_warnings.append(
            f"the folders {few(names)} are read as classes, but may be splits: give --label-column "
            f"{draft.level_of('train')}, or rename the other to val"
        )
    tops = {name.partition("/")[0] for name in names}
    if len(tops) < len(names) and max(map(len, tops)) > 1:
        draft.folder_warnings.append(
            f"each innermost folder is read as a class, such as {max(names, key=len)}, but they may be "
            f"{few(sorted(tops))}: give --label-column {draft.level_of(min(tops))}, and again for each further level"
        )


def groups_if_no_split_shares_them(draft: Draft) -> None:
    """Cities, videos and people lie in one split each. Classes don't."""
    trained = set(draft.labels.take(draft.splits == Split.TRAIN).values)
    scored = set(draft.labels.take(np.isin(draft.splits, (Split.VAL, Split.TEST))).values)
    if len(trained) > 1 and scored and trained.isdisjoint(scored):
        names = sorted(map(str, trained))
        draft.note(
            f"groups, as no two splits share one: the folders {few(names)}; --label-column "
            f"{draft.level_of(names[0])} would make them classes"
        )
        draft.groups = draft.groups if draft.groups.values else draft.labels.map(str)
        draft.forget_classes()


def _without_individuals(draft: Draft, folders: Column[Folder]) -> Column[Folder]:
    """And without levels of mere portions. Where there are no other labels, folders that splits share are classes."""
    sizes = np.bincount(folders.codes[folders.filled], minlength=len(folders.values))
    if is_one_each := len(sizes) > 2 and sizes.max() == 1 and not are_shared(draft, folders):
        draft.note("each image has a folder of its own, which is no class")
    children = children_of(folders.values)
    dropped = parents_of_individuals(children)
    dropped |= {parent for parent, names in children.items() if len(names) > 1 and all(map(is_portion, names))}

    def rest_of(folder: Folder) -> Folder | None:
        kept = folder[:-1] if is_one_each else folder
        return tuple(name for depth, name in enumerate(kept) if folder[:depth] not in dropped) or None

    has_other_labels = len(folders.map(rest_of).values) > 1 or draft.masks is not None
    if () in dropped and not has_other_labels and are_shared(draft, folders.map(lambda it: it[:1])):
        dropped.remove(())
        draft.classes_may_be_groups = True
    return folders.map(rest_of)


def _without_unlabelled(draft: Draft, folders: Column[Folder]) -> Column[Folder]:
    """Beside no_cap/ or has_label/, or a lone other folder, no_label/ says what its images show."""
    tops = {folder[0] for folder in folders.values}
    unlabelled = set(filter(_NO_LABEL.fullmatch, tops))
    others = tops - unlabelled
    if not unlabelled or len(others) < 2 or any(map(_ABSENCE.search, others)):
        return folders
    name = min(unlabelled)
    draft.note(f"unlabelled: the images in {name}/; --label-column {draft.level_of(name)} would make them a class")
    return folders.map(lambda folder: None if folder[0] in unlabelled else folder)


def _unwrapped(folders: Column[Folder]) -> Column[Folder]:
    """Without the outer and inner levels that all have alike."""
    folders = without_wrappers(folders)
    while len(ends := {folder[-1] for folder in folders.values if len(folder) > 1}) == 1 and (
        is_portion(*ends) or all(len(folder) > 1 for folder in folders.values)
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
        elif (is_portion(*tops) or tops == {"unknown"}) and all(len(folder) == 1 for folder in mine.values):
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
        draft.folder_warnings.append(
            f"the classes are read as {levels[depth]}, but may be {levels[1 - depth]}: name their level of folders, "
            "such as --label-column folder2, or both levels"
        )
    return folders.map(lambda folder: folder[depth : depth + 1] or None)
