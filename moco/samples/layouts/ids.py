"""Ids that no word announces, as in P07_1.png: any spare column, level of folders or part of the files' names.

Whatever it is called, an id flatters a score if a probe could learn it in place of the class. Such ids become groups
where that costs the split little. Elsewhere they may as well be kinds of a class, as breeds are, and the user must say.
"""

from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from moco.config.options import LayoutOptions
from moco.samples.layouts.column import Column, Label, side_by_side
from moco.samples.layouts.draft import Draft, few, is_of_the_path, split_named
from moco.samples.layouts.groups import INDIVIDUAL_WORDS, united, wider
from moco.samples.layouts.heads import is_id_head
from moco.samples.layouts.splits import split_in_name
from moco.samples.layouts.tables import plain_head
from moco.samples.table import Split

_TRIED = 5000  # images, to choose the columns that are worth making for all
_MOST_PARTS = 8
_LEAST_KAPPA = 0.25
_LEAST_DEVIATIONS = 3  # standard ones, of kappa from 0
_MANY = 5  # ids in a class. Fewer that tell nothing of it are cameras or views
_MOST_LOST = 0.1  # of the images that would score, by being left out or by lacking any to learn their class from


def weigh_ids(draft: Draft, options: LayoutOptions) -> None:
    """Unless a flag gives the groups. Those that were found already may grow."""
    labels = _labels(draft)
    if options.group_column or options.group_pattern or not labels.filled.any():
        return
    some = copy(draft)
    some.keep(_firsts_of_each_class(labels))
    general, particular = _columns(some)
    tried = {name: _Ids(some, name) for name in [*general, *particular]}
    telling = filter(_Ids.give_the_class_away, tried.values())
    for best in sorted(telling, key=lambda ids: -ids.kappa * ids.column.filled.mean()):
        ids = _Ids(draft, best.name)
        if ids.give_the_class_away() and not _settle(draft, ids):
            return
    for name in general:
        if not draft.groups.values and tried[name].are_a_series():
            _settle(draft, _Ids(draft, name))
            return


@dataclass
class _Ids:
    draft: Draft
    name: str

    @cached_property
    def column(self) -> Column[str]:
        return self.draft.column(self.name)

    @cached_property
    def _units(self) -> NDArray[np.int32]:
        """[n, 2]: an id and a label for each group, and for each other file's name. Splits often number theirs anew."""
        draft, labels = self.draft, _labels(self.draft)
        stems = Column.of(tuple(part for part in parts if split_named(part) is None) or None for parts in draft.stems())
        alone = np.where(stems.filled, stems.codes, len(draft) + np.arange(len(draft)))
        units = np.where(draft.groups.filled, -1 - draft.groups.codes, alone)
        rows = np.column_stack([self.column.codes, labels.codes, units])[self.column.filled & labels.filled]
        return np.unique(rows, axis=0)[:, :2]

    @cached_property
    def _per_class(self) -> int:
        """How many ids of equal size would be as likely to be shared by two images of a class."""
        units = self._units if _has_classes(self.draft) else self._units * np.array([1, 0], np.int32)
        return round((2 * _pairs(units[:, 1]) + len(units)) / max(1, 2 * _pairs(units) + len(units)))

    @cached_property
    def kappa(self) -> float:
        """How far the images of one id agree on their class, from 0 by chance to 1."""
        if not _pairs(self._units[:, 0]) or not 0 < self._chance < 1:
            return 0.0
        return (_pairs(self._units) / _pairs(self._units[:, 0]) - self._chance) / (1 - self._chance)

    @cached_property
    def _chance(self) -> float:
        labels = self._units[:, 1]
        return _pairs(labels) / _pairs(np.zeros_like(labels))

    @property
    def are_codes(self) -> bool:
        """Those that repeat. A kind is called by a word."""
        codes = self._units[:, 0]
        has_digit = np.array([any(map(str.isdigit, value)) for value in self.column.values])
        repeated = codes[np.bincount(codes)[codes] > 1]
        return 2 * has_digit[repeated].sum() > len(repeated)

    @property
    def are_announced(self) -> bool:
        return not is_of_the_path(self.name) and is_id_head(self.name)

    @property
    def _vary_within_groups(self) -> bool:
        """As the count of a patient's images does."""
        rows = self.column.filled & self.draft.groups.filled
        groups = self.draft.groups.take(rows)
        return len(side_by_side([groups, self.column.take(rows)]).values) > 1.5 * len(groups.values)

    def give_the_class_away(self) -> bool:
        ids, labels = self._units.T
        classes = len(np.unique(labels)) if _has_classes(self.draft) else 1
        if self.kappa < _LEAST_KAPPA or len(np.unique(ids)) <= classes or self._vary_within_groups:
            return False
        # Tags may go with a kind of image, and the start of a name may hold its class beside a view.
        least = _MANY if classes == 1 or self.name.startswith("stem:") else 2
        are_finer = len(np.unique(ids)) >= 2 * classes and self._per_class >= least
        deviations = self.kappa * (_pairs(ids) * (1 - self._chance) / self._chance) ** 0.5
        # Words in the names of downloaded photos tell the class too, but many of those occur once.
        are_a_scheme = self.are_codes or (np.bincount(ids)[ids] > 1).mean() >= 0.9
        return self.are_announced or (are_finer and are_a_scheme and deviations >= _LEAST_DEVIATIONS)

    def are_a_series(self) -> bool:
        """Each class may count its own from 1; and masks have no class to give away."""
        values = self.column.values
        if self._per_class < _MANY or 2 * len(np.unique(self._units, axis=0)) > len(self._units):
            return False
        if len(self.draft.labels.values) < 2:
            return True
        if not is_of_the_path(self.name):
            return plain_head(self.name).removesuffix("id").removesuffix("no") in INDIVIDUAL_WORDS
        return all(value.isdecimal() and len(value) < 9 and int(value) <= 2 * len(values) for value in values)


def _settle(draft: Draft, ids: _Ids) -> bool:
    """Whether the ids have become groups. If not, the labels are in doubt."""
    groups = united(wider(draft.groups, ids.column), ids.column)
    examples = few(ids.column.take(_labels(draft).filled).values)
    if _costs_little(draft, groups, ids) or (ids.are_announced and ids.give_the_class_away()):
        draft.groups = groups
        draft.note(f"groups from {ids.name}: {examples}; if they are no individuals, give --group-column none")
        return True
    draft.warn(
        f"{examples} in {_place(ids.name)} may be individuals, which a score must not share with what taught: give "
        f"--group-column '{ids.name}' or, if they are not, --group-column none"
    )
    return False


def _costs_little(draft: Draft, groups: Column[str], ids: _Ids) -> bool:
    labels = _labels(draft)
    trains = labels.filled & (draft.splits == Split.TRAIN)
    scores = labels.filled & np.isin(draft.splits, (Split.VAL, Split.TEST))
    if trains.any() and scores.any():
        return bool(np.isin(groups.codes[scores], groups.codes[trains & groups.filled]).mean() <= _MOST_LOST)
    classes = labels.codes[labels.filled] * _has_classes(draft)
    units = np.where(groups.filled, groups.codes, -1 - np.arange(len(draft)))[labels.filled]
    units_of_class = np.bincount(np.unique(np.column_stack([classes, units]), axis=0)[:, 0])
    return ids.are_codes and bool((units_of_class[classes] < 2).mean() <= _MOST_LOST)


def _place(name: str) -> str:
    return "the paths" if is_of_the_path(name) else "a column"


def _labels(draft: Draft) -> Column[Label]:
    """One class is none. Without classes, all images that have a mask are of one class."""
    if len(draft.labels.values) > 1:
        return draft.labels
    if draft.masks is None:
        return Column.empty(len(draft))
    return Column(np.asarray(draft.masks.is_valid(), np.int32) - 1, ["mask"])


def _has_classes(draft: Draft) -> bool:
    """And not tags, of which each individual may have a set of their own."""
    return all(isinstance(label, str) or len(label) == 1 for label in draft.labels.values[:999])


def _firsts_of_each_class(labels: Column[Label]) -> NDArray[np.int64]:
    """Neighbours in a listing share their ids, where images drawn at random seldom would."""
    rows = np.flatnonzero(labels.filled)
    rows = rows[labels.codes[rows].argsort(kind="stable")]
    places = np.arange(len(rows)) - labels.codes[rows].searchsorted(labels.codes[rows])
    return np.sort(rows[places.argsort(kind="stable")[:_TRIED]])


def _columns(draft: Draft) -> tuple[list[str], list[str]]:
    """Those that vary, the likeliest first. Apart come the parts that count images, or differ in their meaning."""

    def varying(names: Iterable[str]) -> list[str]:
        return [name for name in names if len(draft.column(name).values) > 1]

    lengths = {len(parts) for parts in draft.stems()}
    places = range(1, min(_MOST_PARTS, max(lengths)) + 1)
    spare = varying(sorted(draft.spare, key=lambda head: not is_id_head(head)))
    levels = varying(f"folder{depth + 1}" for depth in range(max(map(len, draft.folders.values))))
    levels = [name for name in levels if all(split_in_name(it) is None for it in draft.column(name).values)]
    parts = varying(f"stem{place}" for place in places)
    starts = varying(f"stem:-{count}" for count in (3, 2, 1))
    if len(lengths) == 1:
        return [*spare, *levels, *parts[:-1], *starts], parts[-1:]
    return [*spare, *levels, *parts[:1], *starts], [*parts[1:], *varying(f"stem-{place}" for place in places)]


def _pairs(rows: NDArray[np.integer]) -> int:
    """Of rows that are alike."""
    counts = np.unique(rows, axis=0, return_counts=True)[1]
    return int(counts @ (counts - 1)) // 2
