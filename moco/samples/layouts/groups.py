"""The patients, slides and videos that paths, headers and ids name, whatever gave the images and their labels."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import PurePosixPath

import numpy as np

from common.seeded import sample
from moco.config.options import LayoutOptions
from moco.images import dicom
from moco.samples.copies import chains, joined
from moco.samples.files import decoded
from moco.samples.layouts.column import Column, side_by_side
from moco.samples.layouts.draft import Draft, Shard, few, words_of
from moco.samples.layouts.splits import PLAIN_WORDS, is_plainly_a_split
from moco.samples.listing import Folder, is_dicom
from moco.samples.seen import GROUP_WORDS, PERSON_WORDS
from moco.samples.table import Split

_TRIED = 64  # files, to see whether there is DICOM among them, or ids in their names
# Followed by a number, these name one individual, whose images are a group, or else a mere portion of the files.
_INDIVIDUALS = frozenset(
    "pat pt subj sub case study series scan exam visit plate well site scene session sample specimen patch tile vid "
    "clip seq sequence".split()
).union(GROUP_WORDS)
# In files' names and columns' heads, where the first three number the images themselves.
# As folders, the last three are often classes.
INDIVIDUAL_WORDS = _INDIVIDUALS - {"sample", "patch", "tile"} | {"person", "animal", "mouse"}
_ID = r"(?<![a-z])({})[-_ ]?(?:id|no)?[-_ ]?(?:{})"
_NUMBER = r"(?=\d*[a-f][\da-f])[\da-f]{6,}(?![\da-z])|[a-z]?\d+"  # or a hash; but 007a and 007b are both 007
_ANY_NAME = rf"{_NUMBER}|(?<=[-_ ])[\da-z]+"  # after a word that has numbers in other files
_ANY_ID = re.compile(_ID.format("|".join(sorted(INDIVIDUAL_WORDS)), _NUMBER))
_PEOPLE = "|".join(PERSON_WORDS)
_A_PERSON = re.compile(_ID.format(_PEOPLE, _ANY_NAME))  # also by initials
_A_NUMBERED_PERSON = re.compile(_ID.format(_PEOPLE, _NUMBER) + r"(?![\da-z]*\.\w+$)")  # patient1.png is a mere count
_ORIGINAL = re.compile(r"^.+(?=\.rf\.[0-9a-f]{32})")  # as Roboflow names the augmented variants of one image
_PORTIONS = PLAIN_WORDS | frozenset("part batch chunk shard subset fold folder dir disk volume vol".split())
_CODE = re.compile(r"(?=.*\d)[0-9a-f-]{16,}|[\d.]{16,}|(19|20)\d\d[-_]?[01]\d[-_]?[0-3]\d", re.IGNORECASE)  # or a date


def find_groups(draft: Draft, options: LayoutOptions) -> None:
    """Unless a flag gives them. They add to those that tables have given."""
    if options.group_column or options.group_pattern:
        return
    some = sample(np.arange(len(draft)), _TRIED, "dicom").tolist()
    if draft.width == 1 and any(is_dicom(partial(draft.files.open, row)) for row in some):
        patients = _from_dicom(draft)
        if len(patients.values) > 1:
            draft.watch(draft.files, range(len(draft)))
            draft.groups = wider(patients, draft.groups)
            draft.account.group_heads.append("patient")
            draft.note(f"groups: the {len(patients.values):,} patients or studies that the DICOM files name")
    folders = wider(_from_folders(draft), _below_the_classes(draft, options))
    if _tell_individuals_apart(draft, folders):
        before = draft.groups
        draft.groups = wider(before, folders)
        if draft.groups.values != before.values:
            flag = f"--label-column {draft.level_of(folders.values[0])}"
            draft.note(f"groups, not classes: the folders {few(folders.values)}; {flag} would make them classes")
    named = _from_file_names(draft, some)
    if draft.stored_paths is not None:
        stored = Column.of(map(_id_in, decoded(draft.stored_paths)))
        named = wider(named, stored) if _tell_individuals_apart(draft, stored) else named
    for ids, place in ((named, "names"), (_people_in_paths(draft, some), "paths")):
        before, draft.groups = draft.groups, wider(draft.groups, ids)
        if draft.groups.values != before.values:
            draft.note(f"groups: {few(ids.values)} in the files' {place}")


def wider(first: Column[str], second: Column[str]) -> Column[str]:
    """Images that share either are of one group, under the names of whichever holds the other's whole.

    If one of the second's spans most of the first's, as visit 1 does, the second only fills the first's gaps.
    """
    rows = np.arange(len(first.codes))
    both = first.filled & second.filled
    inner, outer = first.take(both), second.take(both)
    pairs = side_by_side([inner, outer]).values
    if len(outer.values) < len(inner.values) == len(pairs):
        return first.with_rows(rows, second).take(rows)
    named = second.with_rows(rows, first).take(rows)
    spans = Counter(its for _, its in pairs)
    if len(pairs) == len(spans) or 2 * max(spans.values()) > len(inner.values):
        return named
    return united(named, second)


def united(first: Column[str], second: Column[str]) -> Column[str]:
    """Under the first's names, which are not to have gaps where the second has none."""
    return first.take(joined(len(first.codes), [chains(first.codes), chains(second.codes)]))


def _from_dicom(draft: Draft) -> Column[str]:
    """Anonymisers blank the patient, or give all one name, but keep a study together."""
    headers = Column.of(dicom.patient_and_study(partial(draft.files.open, row)) for row in range(len(draft)))
    if len({patient for patient, _ in headers.values} - {""}) > 1:
        return headers.map(lambda header: header[0] or header[1] or None)
    studies = headers.map(lambda header: header[1] or None)
    is_telling = len(studies.values) < studies.filled.sum() and not _are_the_classes(draft, studies)
    return studies if is_telling else Column.empty(len(draft))


def _from_folders(draft: Draft) -> Column[str]:
    """By the topmost level of ids. One name is one group, under whichever class or split it lies."""
    folders = without_wrappers(draft.folders.map(_own_levels))
    children = children_of(folders.values)
    parents = parents_of_individuals(children)
    tops = folders.map(lambda folder: folder[0])
    if _are_the_classes(draft, tops):
        parents.discard(())
    elif _are_a_series(children[()]) and not is_portion(tops.values[0]) and _stand_beside_the_classes(draft, folders):
        parents.add(())
    return folders.map(lambda folder: next((name for n, name in enumerate(folder) if folder[:n] in parents), None))


def _below_the_classes(draft: Draft, options: LayoutOptions) -> Column[str]:
    """Under the level that a flag makes the classes. Folders that the user's splits share are kinds, as breeds are."""
    depths = [int(name.removeprefix("folder")) for name in options.label_column if re.fullmatch(r"folder\d+", name)]
    if not depths:
        return Column.empty(len(draft))
    below = draft.folders.map(lambda folder: _own_levels(folder[max(depths) :])).map(lambda folder: folder[:1])
    if are_shared(draft, below) and not all(_A_PERSON.match(name.lower()) for (name,) in below.values):
        return Column.empty(len(draft))
    return below.map(lambda folder: None if is_portion(folder[0]) else folder[0])


def _own_levels(folder: Folder) -> Folder | None:
    return tuple(name for name in folder if not isinstance(name, Shard) and not is_plainly_a_split(name)) or None


def _from_file_names(draft: Draft, some: list[int]) -> Column[str]:
    """By the first id that tells individuals apart. Names such as scan_1.png, with nothing more, are a mere count."""
    stems = [PurePosixPath(draft.name(row)).stem.lower() for row in some]
    found = (match for ids in (_ANY_ID, _A_PERSON) for stem in stems for match in ids.finditer(stem))
    words = dict.fromkeys(match[1] for match in found if match[0] != match.string)
    variants = [_ORIGINAL] if any(map(_ORIGINAL.search, stems)) else []
    for pattern in [*(re.compile(_ID.format(word, _ANY_NAME)) for word in words), *variants]:
        matches = map(pattern.search, (name.rpartition("/")[2].lower() for name in draft))
        ids = Column.of(match and match[0] for match in matches)
        if _tell_individuals_apart(draft, ids):
            return ids
    return Column.empty(len(draft))


def _people_in_paths(draft: Draft, some: list[int]) -> Column[str]:
    """Anywhere in an image's path or its mask's. A person holds whatever else is named there, as visits and slides."""
    for paths in (draft.names, *([] if draft.masks is None else [draft.masks.fill_null(b"")])):
        if any(_A_NUMBERED_PERSON.search(path.lower()) for path in decoded(paths.take(some))):
            matches = (_A_NUMBERED_PERSON.search(path.lower()) for path in decoded(paths))
            if _tell_individuals_apart(draft, ids := Column.of(match and match[0] for match in matches)):
                return ids
    return Column.empty(len(draft))


def _id_in(path: str) -> str | None:
    """The first individual that a file's path names."""
    stem = PurePosixPath(path).stem.lower()
    match = _ANY_ID.search(path.lower()) or _ORIGINAL.search(stem)
    return match[0] if match and match[0] != stem else None


def completed(groups: Column[str], others: Column[str]) -> Column[str]:
    """A row without a patient has its lesion's, or else stays with the other images of its lesion."""
    owners = {other: group for other, group in side_by_side([others, groups]).values if group is not None}
    gaps = np.flatnonzero(~groups.filled)
    return groups.with_rows(gaps, others.take(gaps).map(lambda other: owners.get(other, other)))


def _tell_individuals_apart(draft: Draft, ids: Column[str]) -> bool:
    return 1 < len(ids.values) < ids.filled.sum() and not _are_the_classes(draft, ids)


def _stand_beside_the_classes(draft: Draft, folders: Column[Folder]) -> bool:
    """Whether a table puts several of the top folders in each class, or the classes are the folders inside them."""
    if _each_has_one_label(draft, folders.map(lambda folder: folder[0])):
        return len(draft.labels.values) > 1 and not are_shared(draft, folders)
    return _are_the_classes(draft, folders.map(lambda folder: folder[1] if folder[1:] else None))


def _are_the_classes(draft: Draft, level: Column[str]) -> bool:
    return len(level.values) <= len(draft.labels.values) and _each_has_one_label(draft, level)


def _each_has_one_label(draft: Draft, groups: Column[str]) -> bool:
    rows = draft.labels.filled & groups.filled
    labels = draft.labels.codes[rows]
    any_label = np.zeros(len(groups.values), np.int32)
    any_label[groups.codes[rows]] = labels
    return bool(rows.any()) and np.array_equal(any_label[groups.codes[rows]], labels)


def are_shared(draft: Draft, folders: Column[Folder]) -> bool:
    """Whether most folders of the scoring splits are in the training split too."""
    trained = set(folders.take(draft.splits == Split.TRAIN).values)
    scored = set(folders.take(np.isin(draft.splits, (Split.VAL, Split.TEST))).values)
    return 2 * len(scored & trained) > len(scored)


def without_wrappers(folders: Column[Folder]) -> Column[Folder]:
    """Without the outer levels that all have alike."""
    while len({folder[0] for folder in folders.values}) == 1:
        folders = folders.map(lambda folder: folder[1:] or None)
    return folders


def children_of(folders: Iterable[Folder]) -> Mapping[Folder, set[str]]:
    children: dict[Folder, set[str]] = defaultdict(set)
    for folder in folders:
        for depth, name in enumerate(folder):
            children[folder[:depth]].add(name)
    return children


def parents_of_individuals(children: Mapping[Folder, set[str]]) -> set[Folder]:
    """The folders that hold ids, or a numbered series below a class, such as its clips or sittings."""
    classes = {parent for parent in children if parent and len(children[parent[:-1]]) > 1}
    series = {parent for parent in classes if _are_a_series(children[parent])}
    return series | {parent for parent, names in children.items() if _are_ids(names)}


def is_portion(name: str) -> bool:
    words = words_of(name)
    return bool(words) and (set(words) <= PLAIN_WORDS or (words[-1] in _PORTIONS and any(map(str.isdigit, name))))


def _are_a_series(names: set[str]) -> bool:
    shapes = {re.sub(r"\d+", "0", name) for name in names}
    return len(shapes) == 1 and "0" in min(shapes)


def _are_ids(names: set[str]) -> bool:
    def is_id(name: str) -> bool:
        words = words_of(name)
        return bool(_CODE.search(name)) or (any(map(str.isdigit, name)) and not _INDIVIDUALS.isdisjoint(words))

    if all(name.isdecimal() and len(name) < 19 for name in names):  # classes are numbered without wide gaps
        return len(names) > 2 and max(map(int, names)) > max(2500, 20 * len(names))
    return sum(map(is_id, names)) >= 0.8 * len(names)
