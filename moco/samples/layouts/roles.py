"""Giving a table's columns their roles: labels, splits, groups, or none."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import reduce

import pyarrow as pa

from common.errors import UsageError
from common.options import did_you_mean
from common.text import from_cell
from moco.config.options import LayoutOptions
from moco.samples.files import NamesBuilder
from moco.samples.layouts.cells import (
    YES,
    Verbatim,
    as_labels,
    as_path,
    has_boxes,
    is_binary,
    is_folder_of,
    read_cells,
)
from moco.samples.layouts.column import Column, ColumnBuilder, Label, distinct
from moco.samples.layouts.draft import NONE, as_paths, few, is_of_the_path, split_named
from moco.samples.layouts.groups import completed, wider
from moco.samples.layouts.heads import (
    GROUP_HEADS,
    has_predictions,
    may_be_ids,
    place_of,
    title_of,
)
from moco.samples.layouts.label_columns import (
    Columns,
    beside_one_hot,
    doubts_about,
    from_binary,
    likely_labels,
    stated_labels,
    tags_of_manifest,
)
from moco.samples.layouts.splits import split_in_name
from moco.samples.layouts.tables import Table, names_of, plain_head
from moco.samples.table import Split

_SPLIT_HEADS = frozenset("split set subset partition phase dataset usage".split())
_MOST_VALUES = 100_000  # a column with more different ones is no label, and is not kept unless a flag names it


@dataclass
class Meaning:
    """Row by row."""

    images: pa.Array
    labels: Column[Label] | None = None
    splits: Column[Split] | None = None
    groups: Column[str] | None = None
    spare: dict[str, Column[str]] = field(default_factory=dict)  # see Draft
    group_heads: list[str] = field(default_factory=list)
    class_order: Sequence[str] = ()
    sources: dict[str, str] = field(default_factory=dict)  # the titles of the columns of labels, splits and groups
    warnings: list[str] = field(default_factory=list)
    label_warnings: list[str] = field(default_factory=list)  # which matter only if nothing else labels the images

    def drop(self, role: str) -> None:
        setattr(self, role, None)
        self.sources.pop(role, None)

    def account(self) -> list[str]:
        return [f"{role} from {titles}" for role, titles in self.sources.items()]


def interpret(
    table: Table,
    images: int | None,
    options: LayoutOptions,
    keeps: Callable[[int, str], bool] = lambda line, path: True,
    *,
    is_vouched_for: bool,
) -> Meaning:
    """`keeps` is asked about each row, by its line and its image.

    Only in a table that the user or its own name vouches for is a column the label for want of any other.
    """
    labels = _numbers(table, options.label_column)
    splits = _numbers(table, [options.split_column])
    groups = _numbers(table, [options.group_column])
    paths, columns, uncertain = _read(table, images, {*labels, *splits, *groups}, keeps)
    meaning = Meaning(paths)
    free = dict(columns)  # those that have no role yet

    def take(role: str, numbers: Sequence[int]) -> list[Column[str]]:
        meaning.sources[role] = few(title_of(table, number) for number in numbers)
        for number in numbers:
            free.pop(number, None)
            if role == "groups":
                meaning.group_heads.append(table.heads[number])
            if role == "groups" and (names := table.class_names.get(number)):  # each file may number them anew
                by_number = {str(place): name for place, name in enumerate(names)}
                columns[number] = columns[number].map(by_number.get)
        return [columns[number] for number in numbers]

    def headed(*heads: str) -> list[int]:
        return [number for head in heads for number in free if plain_head(table.heads[number]) == head]

    tags = tags_of_manifest(table, columns)
    for number in tags:
        del free[number]
    numbered = [number for number, column in free.items() if _numbers_splits(table.heads[number], column)]
    for number in numbered:
        del free[number]
    if not options.split_column:
        splits = [number for number, column in free.items() if _names_splits(table.heads[number], column)]
    if numbered and not splits and not options.split_column and numbered[0] not in labels:
        head = table.heads[numbered[0]]
        meaning.warnings.append(
            f"the numbers under {head} in {table.name} are not used: if 0, 1 and 2 are train, val and test, give "
            f"--split-column {head}; if they are classes, --label-column {head}; and else --split-column none"
        )
    if splits:
        meaning.splits = _splits(table, splits[0], *take("splits", splits[:1]))
    if not options.group_column:
        groups = headed(*GROUP_HEADS)
    if groups:
        gaps = not columns[groups[0]].filled.all()
        meaning.groups = reduce(completed, take("groups", groups if gaps else groups[:1]))
        if not options.group_column and _is_merged(columns[groups[0]]):
            title = title_of(table, groups[0])
            meaning.warnings.append(
                f"in {table.name}, each {title} is in one row, and many rows have none: fill in any "
                f"merged cells or, if those rows are of no group, give --group-column '{title}'"
            )
    is_sure = True
    if not options.label_column:
        labels = tags or stated_labels(table, free)
        if not labels and not has_predictions(table):
            labels = likely_labels(table, free, len(paths))
            is_sure = is_vouched_for or len(labels) > 1 or all(has_boxes(columns[number]) for number in labels)
    named = headed("group", "groupid")[:1]
    if named and not groups and not options.group_column and (named != labels or not is_sure):  # alone, it is the label
        (meaning.groups,) = take("groups", named)
        labels = [number for number in labels if number not in named]

    if len(labels) == 1 and is_sure and labels != tags:
        meaning.class_order = distinct(table.class_names.get(labels[0], ()))
        meaning.labels = as_labels(take("labels", labels)[0], meaning.class_order)
        if not options.label_column:
            meaning.warnings += doubts_about(table, labels[0], columns, uncertain)
    elif labels and is_sure and all(is_binary(columns[number]) for number in labels):
        if not options.label_column and (unsure := sorted(uncertain.intersection(labels))):
            meaning.warnings.append(
                f"{title_of(table, unsure[0])} in {table.name} has -1 beside 0 and 1: replace it, or name each column "
                "of labels with --label-column to count it as 0"
            )
        if not options.label_column and not tags and (odd := beside_one_hot([columns[n] for n in labels])) is not None:
            meaning.warnings.append(
                f"without {title_of(table, labels[odd])}, the columns of {table.name} give each image one class: name "
                "each column of labels with --label-column"
            )
        meaning.class_order = [table.heads[number] or str(place) for place, number in enumerate(labels)]
        meaning.labels = from_binary(take("labels", labels), meaning.class_order, are_tags=bool(tags))
    elif labels and options.label_column:
        meaning.labels = as_paths(take("labels", labels))
    elif labels:
        titles = few((title_of(table, number) for number in labels), 6)
        meaning.label_warnings.append(f"{table.name} may have labels in {titles}: choose with --label-column")
    for number in groups[1:]:  # a video may hold two subjects
        ids, before = columns[number], meaning.groups
        is_label = is_sure and number in labels
        are_ids = not is_label and len(ids.values) > 2 and all(re.search(r"\d", name) for name in ids.values)
        if are_ids and before is not None and len(wider(before, ids).values) < len(before.values):
            meaning.groups = wider(before, *take("groups", [number]))
    if not has_predictions(table):
        meaning.spare = {
            table.heads[n] or str(n + 1): column for n, column in free.items() if may_be_ids(table, n, column)
        }
    return meaning


def check_columns(tables: Sequence[Table], options: LayoutOptions, others: Sequence[Table] = ()) -> None:
    """Each column that a flag names must be in one of these. The groups' may be in the `others`."""
    heads = [head for table in tables for head in table.heads if head]
    flags = [*(("label", name) for name in options.label_column), ("split", options.split_column)]
    for role, name in [*flags, ("group", options.group_column)]:
        is_there = any(has_columns(table, [name]) for table in [*tables, *(others if role == "group" else ())])
        if name not in ("", NONE) and not is_of_the_path(name) and not is_there:
            known = did_you_mean(name, heads) or (f"; there are {few(dict.fromkeys(heads), 12)}" if heads else "")
            raise UsageError(f"--{role}-column {name}: no table that names these images has such a column{known}")


def has_columns(table: Table, names: Iterable[str]) -> bool:
    return bool(_numbers(table, names))


def _numbers(table: Table, names: Iterable[str]) -> list[int]:
    """A column is named by its head, in any case, or by its number from 1."""
    known = {str(number + 1): number for number in range(len(table.heads))}
    known |= {name: number for number, head in enumerate(table.heads) for name in names_of(head)}
    known |= {head.casefold(): number for number, head in enumerate(table.heads) if head}
    return [known[name.casefold()] for name in names if name.casefold() in known]


def _read(
    table: Table, images: int | None, needed: set[int], keeps: Callable[[int, str], bool]
) -> tuple[pa.Array, Columns, set[int]]:
    """With the numbers of the columns that hold -1 beside 0."""
    paths = NamesBuilder()
    builders = {number: ColumnBuilder[str]() for number in range(len(table.heads)) if number != images}
    for count, (line, cells) in enumerate(table.rows()):
        cells += [""] * (len(table.heads) - len(cells))
        path = "" if images is None else as_path(cells[images])
        if keeps(line, path):
            paths.append(path)
            for number, builder in builders.items():
                name = from_cell(cells[number])
                builder.append(Verbatim(name) if is_folder_of(name, path) else cells[number])
        if count % _MOST_VALUES == 0:
            builders = {n: b for n, b in builders.items() if len(b.known) < max(_MOST_VALUES, count / 2) or n in needed}
    columns = {n: read_cells(builder.build(), is_declared=n in table.class_names) for n, builder in builders.items()}
    uncertain = {
        n for n, its in builders.items() if its.known.keys() & {"-1", "-1.0"} and its.known.keys() & {"0", "0.0"}
    }
    return paths.build(), columns, uncertain


def _is_merged(column: Column[str]) -> bool:
    """A spreadsheet saves a cell that spans several rows in the first of them."""
    return 1 < len(column.values) == column.filled.sum() <= 0.75 * len(column.codes) and bool(column.filled[0])


def _names_splits(head: str, column: Column[str]) -> bool:
    """By its values; or as a flag, which is_valid is, and a one-hot column of the class train is not."""
    plain = plain_head(head)
    if plain in _SPLIT_HEADS:
        return any(split_in_name(value) is not None for value in column.values)
    is_flag = plain.startswith("is") or plain in ("test", "val", "valid", "validation", "training")
    is_flag &= split_in_name(head) is not None and is_binary(column)
    return bool(column.values) and (is_flag or all(split_named(value) is not None for value in column.values))


def _numbers_splits(head: str, column: Column[str]) -> bool:
    if set(column.values) == {"0", "1"}:
        return plain_head(head) in ("split", "partition")
    return set(column.values) == {"0", "1", "2"} and plain_head(head) in _SPLIT_HEADS


def _splits(table: Table, number: int, column: Column[str]) -> Column[Split]:
    """From their names; from 0, 1 and 2; or from yes and no, where the head names the split for yes."""
    if (if_yes := split_in_name(table.heads[number])) is not None and is_binary(column):
        if_no = Split.TEST if if_yes == Split.TRAIN else Split.TRAIN
        return column.map(lambda value: if_yes if value.lower() in YES else if_no)
    if set(column.values) == {"0", "1", "2"}:
        return column.map(lambda value: Split(int(value)))
    splits = column.map(lambda value: Split.UNUSED if value.lower() == "unused" else split_in_name(value))
    if (unknown := column.filled & ~splits.filled).any():
        value = column.values[column.codes[unknown.argmax()]]
        raise UsageError(
            f"{place_of(table, number, value)}: the split is {value!r}; expected train, val, test or unused. "
            "Mend it, or give --split-column none"
        )
    return splits
