"""Tables that are joined to images give them labels, splits and groups. Where two disagree, the user must choose."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from moco.config.options import LayoutOptions
from moco.samples.layouts import tables
from moco.samples.layouts.column import Column, Label
from moco.samples.layouts.draft import Draft
from moco.samples.layouts.groups import wider
from moco.samples.layouts.heads import has_predictions
from moco.samples.layouts.joins import Pairs, by_sample
from moco.samples.layouts.roles import Meaning
from moco.samples.layouts.tables import Table
from moco.samples.table import Split

CHOSEN, RANDOM = "chosen", "random"  # the column in which `moco select` says how, and its word for a fair draw
_RATERS = re.compile("annotator|rater|labell?er|worker|completedby")


def is_a_selection(table: Table) -> bool:
    return {"number", "path", CHOSEN} <= set(map(tables.plain_head, table.heads))


@dataclass
class Joined:
    table: Table
    meaning: Meaning
    pairs: Pairs
    documents: Sequence[int] = ()  # that it was found in
    listed_split: Split | None = None  # the one in its name, if it has no column of splits

    @property
    def name(self) -> str:
        return self.table.name

    @property
    def is_a_selection(self) -> bool:
        return is_a_selection(self.table)

    @property
    def favours_some(self) -> bool:
        """Whether it is a selection that is no random sample."""
        if not self.is_a_selection:
            return False
        column = list(map(tables.plain_head, self.table.heads)).index(CHOSEN)
        return any(RANDOM not in cells[column:][:1] for _, cells in self.table.rows())

    @property
    def is_unused(self) -> bool:
        is_mentioned = self.account() or self.meaning.warnings or self.meaning.label_warnings
        return len(self.table.heads) > 1 and not is_mentioned

    def account(self) -> list[str]:
        listed = [] if self.listed_split is None else [f"the {self.listed_split.name.lower()} split"]
        return [*self.meaning.account(), *listed]

    def give_groups(self, draft: Draft) -> None:
        """And the columns that may turn out to be groups."""
        if self.meaning.groups is not None:
            given = Column[str].empty(len(draft)).with_rows(*by_sample(self.meaning.groups, self.pairs)[:2])
            draft.groups = wider(given, draft.groups)
            draft.account.group_heads += self.meaning.group_heads
        if not self.is_a_selection:
            for head, column in self.meaning.spare.items():
                draft.add_spare(head, *by_sample(column, self.pairs)[:2])

    def labels(self) -> tuple[NDArray[np.int64], Column[Label]]:
        """The samples that it labels, and how. An image whose rows have different labels has them all, as tags."""
        samples, labels, several = by_sample(self.meaning.labels or Column.empty(len(self.meaning.images)), self.pairs)
        merged: Column[Label] = Column.of(
            tuple(sorted({tag for label in values for tag in (label if isinstance(label, tuple) else [label])}))
            for values in several.values()
        )
        return samples, labels.with_rows(np.array([*several], np.int64), merged)


def apply_tables(
    draft: Draft, joined: Sequence[Joined], *, options: LayoutOptions, gives_labels: bool, gives_splits: bool
) -> None:
    """The last two say that the tables overrule the folders."""
    _give_labels(draft, joined, overrules=gives_labels, is_asked=bool(options.label_column))
    _give_splits(draft, joined, overrules=gives_splits)
    for each in joined:
        each.give_groups(draft)
    _account(draft, joined)


def _give_labels(draft: Draft, joined: Sequence[Joined], *, overrules: bool, is_asked: bool) -> None:
    """A table may rename the folders' classes, and so label further images. A selection may add to them."""
    given = [(each, *each.labels()) for each in joined if each.meaning.labels]
    gives_way = draft.classes_may_be_groups and not any(_renaming(draft.labels, *its[1:]) for its in given)
    adds = all(each.is_a_selection and not draft.labels.filled[each.pairs.samples].any() for each in joined)
    if given and (overrules or gives_way) and not adds:
        draft.forget_classes()
    for each, _, labels in given:
        raters = [head for head in each.table.heads if _RATERS.match(tables.plain_head(head))]
        if raters and not is_asked and _have_disagreed(each, labels, each.table.heads.index(raters[0])):
            draft.warn(
                f"rows of {each.name} give one image different labels, by their {raters[0]}: keep one row for each, "
                f"or take them all as tags with --label-column {each.meaning.sources['labels']}"
            )
    known = draft.labels
    for each in joined:
        if not given and (overrules or not known.filled[each.pairs.samples].all()):
            draft.account.warnings += each.meaning.label_warnings

    renamed: dict[Label, Label] = {}
    for _, rows, labels in given:
        renamed |= _renaming(known, rows, labels)
    result = known
    for each, rows, labels in given:
        labels = labels.map(lambda label: renamed.get(label, label))
        before = result
        result = before.with_rows(rows, labels)
        clashes = rows[before.filled[rows] & (before.codes[rows] != result.codes[rows])]
        if len(clashes) or (known.values and len(rows) and not adds and set(labels.values).isdisjoint(known.values)):
            draft.warn(
                f"{each.name} has other labels than {'the folders' if known.values else 'the other tables'}, as for "
                f"{draft.name(clashes[0] if len(clashes) else rows[0])}, so no table's are used: for its, give "
                f"--labels '{each.name}', and likewise for each other table that counts; or else --labels none"
            )
            return
        if not is_asked and _are_numbers_and_words(before, labels):
            draft.warn(
                f"of {each.name} and another table, one numbers the classes and one names them: write them alike or, "
                "if they are other classes, give --label-column"
            )
        if not known.values:
            draft.class_order = draft.class_order or each.meaning.class_order
    draft.labels = result
    draft.account.has_chosen_labels |= any(len(rows) and each.favours_some for each, rows, _ in given)


def _are_numbers_and_words(*columns: Column[Label]) -> bool:
    """Then both may mean the same classes."""
    kinds = [{str(label).isdecimal() for label in column.values} for column in columns if len(column.values) > 1]
    return {True} in kinds and {False} in kinds


def _have_disagreed(each: Joined, labels: Column[Label], raters: int) -> bool:
    """Whether the labels of several raters became tags: from rows of their own, or from one row that lists them."""
    has_tags = any(not isinstance(label, str) and len(label) > 1 for label in labels.values)
    lists_raters = has_tags and any(
        tables.TAG_SEPARATOR in "".join(cells[raters:][:1]) for _, cells in each.table.rows()
    )
    return lists_raters or bool(set(labels.values) - set((each.meaning.labels or labels).values))


def _renaming(known: Column[Label], rows: NDArray[np.int64], labels: Column[Label]) -> dict[Label, Label]:
    """From a table's labels to the known ones of the same images. Empty unless that is one to one."""
    both = known.filled[rows] & labels.filled
    pairs = np.unique(labels.codes[both] * np.int64(len(known.values)) + known.codes[rows[both]])
    theirs, ours = np.divmod(pairs, max(1, len(known.values)))
    if len(np.unique(theirs)) < len(pairs) or len(np.unique(ours)) < len(pairs):
        return {}
    return {labels.values[their]: known.values[our] for their, our in zip(theirs, ours, strict=True)}


def _give_splits(draft: Draft, joined: Sequence[Joined], *, overrules: bool) -> None:
    """What any row holds out never trains. Unless asked to, no table moves an image out of val/ or test/."""
    splits = np.full(len(draft), -1, np.int8)
    for each in joined:
        if (column := each.meaning.splits) is not None:
            given = column.spread(column.values, -1).astype(np.int8)[each.pairs.rows]
        elif each.listed_split is not None:
            given = np.full(len(each.pairs.rows), each.listed_split, np.int8)
        else:
            continue
        before = splits[each.pairs.samples]
        clashes = (np.minimum(before, given) == Split.TRAIN) & (before != given)
        if 2 * clashes.sum() > max(2, len(given)):  # as the lists of several folds do
            draft.warn(
                f"{each.name} and another table put most of its images in different splits, so no table's are used: "
                "choose with --labels, once for each table"
            )
            return
        np.maximum.at(splits, each.pairs.samples, given)
    is_free = (draft.splits == Split.TRAIN) | (draft.splits == Split.UNUSED) | overrules
    draft.splits = np.where((splits >= 0) & is_free, splits, draft.splits).astype(np.int8)


def _account(draft: Draft, joined: Sequence[Joined]) -> None:
    notes = []
    for each in joined:
        draft.account.notes += each.table.notes
        if has_predictions(each.table) and not each.meaning.labels:
            draft.note(f"{each.name} holds predictions, which are no labels")
        draft.account.warnings += each.meaning.warnings
        if each.pairs.ambiguous:
            draft.warn(
                f"{each.pairs.ambiguous:,} rows of {each.name} fit several images, and are not used: give them more "
                "of their paths, leave out the other images with --exclude, or give --labels none"
            )
        if each.account():
            rows = len(each.meaning.images)
            absent = 0 if each.pairs.by_folder else rows - each.pairs.rows_found() - each.pairs.ambiguous
            but = f"; {absent:,} of its {rows:,} rows name no image that is here" if absent else ""
            notes.append(f"{each.name}: {', '.join(each.account())}{but}")
    draft.account.notes += notes[:6]
    if len(notes) > 6:
        draft.note(f"and {len(notes) - 6:,} more tables")
