"""What a table's columns mean: which one names the images, and which give their labels, splits and groups."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from common.errors import UsageError
from common.options import did_you_mean
from common.text import from_cell
from moco.config.options import LayoutOptions
from moco.samples.files import NamesBuilder
from moco.samples.layouts.cells import (
    YES,
    YES_OR_NO,
    Verbatim,
    as_labels,
    as_path,
    has_boxes,
    is_binary,
    is_folder_of,
    is_number,
    read_cells,
    value_of,
)
from moco.samples.layouts.column import EMPTY, Column, ColumnBuilder, Label, distinct, side_by_side
from moco.samples.layouts.draft import NONE, as_paths, few, is_of_the_path, split_named
from moco.samples.layouts.groups import INDIVIDUAL_WORDS, completed, wider
from moco.samples.layouts.masks import is_mask_name
from moco.samples.layouts.splits import split_in_name
from moco.samples.layouts.tables import PATH_HEADS, Table, has_image_suffix, names_of, plain_head
from moco.samples.seen import GROUP_WORDS
from moco.samples.table import Split

LABEL_HEADS = tuple(
    "label labels class classname category target labelname finelabel classid categoryid tags findinglabels "
    "species diagnosis dx breed choice choices".split()
)
_SPLIT_HEADS = frozenset("split set subset partition phase dataset usage".split())
GROUP_HEADS = tuple(word + id_ for word in GROUP_WORDS for id_ in ("id", "no", "number", "name", ""))
GROUP_HEADS += ("caseid", "studyid")
_SAYS_IMAGE = re.compile("image|img|photo|picture|frame|file|path", re.IGNORECASE)
_PREDICTED = re.compile(r"pred(iction|icted)?s?(class|label)?")
# They describe the file, or a place in it or on the earth.
_NO_CLASS = re.compile(
    r"[xyzwh](min|max)?|(min|max)[xy]|width|height|left|top|right|bottom|bbox|size|lat(itude)?|lon(g|gitude)?|"
    r"index|id|unnamed|k?fold|age|date|time|confidence|score|text|caption|url|licen[sc]e|author|chosen"
)
_FEW_TAGS = 3  # so few columns of yes and no may as well be remarks, such as is_blurry
_MOST_VALUES = 100_000  # a column with more different ones is no label, and is not kept unless a flag names it

Columns = dict[int, Column[str]]  # by their numbers in the table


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


def image_columns(table: Table, names_image: Callable[[str], bool]) -> list[int]:
    """Those that name images in most rows, the likeliest first. Masks come last, and labels are none."""
    return list(_ranks(table, names_image))


def rival_ids(table: Table, names_image: Callable[[str], bool]) -> Iterator[str]:
    """A doubt, where two columns name the images equally well. A count of the rows fits numbered files too."""
    for (best, rank), (other, its) in pairwise(list(_ranks(table, names_image).items())[:2]):
        if rank == its and rank.lacks_suffix and any(cells[other] != cells[best] for cells in table.sample()):
            yield (
                f"in {table.name}, both {_title(table, best)} and {_title(table, other)} may name the images: give "
                "the right one the head image"
            )


class _Rank(NamedTuple):
    is_mask: bool
    lacks_suffix: bool
    fewer_names: int
    says_nothing: bool


def _ranks(table: Table, names_image: Callable[[str], bool]) -> dict[int, _Rank]:
    sample = table.sample()
    ranks = {}
    for number, head in enumerate(table.heads):
        named = [cells[number] for cells in sample if cells[number] and names_image(cells[number])]
        is_path = any(map(has_image_suffix, named))
        if named and 2 * len(named) >= len(sample) and (is_path or plain_head(head) not in LABEL_HEADS):
            is_mask = is_mask_name(head) or is_mask_name(named[0])
            ranks[number] = _Rank(is_mask, not is_path, -len(set(named)), not _SAYS_IMAGE.search(head))
    order = sorted(ranks, key=lambda number: (ranks[number], plain_head(table.heads[number]) not in PATH_HEADS))
    return {number: ranks[number] for number in order}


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
        meaning.sources[role] = few(_title(table, number) for number in numbers)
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

    tags = _tags_of_manifest(table, columns)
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
            meaning.warnings.append(
                f"in {table.name}, each {_title(table, groups[0])} is in one row, and many rows have none: fill in any "
                f"merged cells or, if those rows are of no group, give --group-column '{_title(table, groups[0])}'"
            )
    is_sure = True
    if not options.label_column:
        labels = tags or _stated_labels(table, free)
        if not labels and not has_predictions(table):
            labels = _likely_labels(table, free, len(paths))
            is_sure = is_vouched_for or len(labels) > 1 or all(has_boxes(columns[number]) for number in labels)
    named = headed("group", "groupid")[:1]
    if named and not groups and not options.group_column and (named != labels or not is_sure):  # alone, it is the label
        (meaning.groups,) = take("groups", named)
        labels = [number for number in labels if number not in named]

    if len(labels) == 1 and is_sure and labels != tags:
        meaning.class_order = distinct(table.class_names.get(labels[0], ()))
        meaning.labels = as_labels(take("labels", labels)[0], meaning.class_order)
        if not options.label_column:
            meaning.warnings += _doubts(table, labels[0], columns, uncertain)
    elif labels and is_sure and all(is_binary(columns[number]) for number in labels):
        if not options.label_column and (unsure := sorted(uncertain.intersection(labels))):
            meaning.warnings.append(
                f"{_title(table, unsure[0])} in {table.name} has -1 beside 0 and 1: replace it, or name each column "
                "of labels with --label-column to count it as 0"
            )
        if not options.label_column and not tags and (odd := _beside_one_hot([columns[n] for n in labels])) is not None:
            meaning.warnings.append(
                f"without {_title(table, labels[odd])}, the columns of {table.name} give each image one class: name "
                "each column of labels with --label-column"
            )
        meaning.class_order = [table.heads[number] or str(place) for place, number in enumerate(labels)]
        meaning.labels = _from_binary(take("labels", labels), meaning.class_order, are_tags=bool(tags))
    elif labels and options.label_column:
        meaning.labels = as_paths(take("labels", labels))
    elif labels:
        titles = few((_title(table, number) for number in labels), 6)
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


def _title(table: Table, number: int) -> str:
    return table.heads[number] or f"column {number + 1}"


def _place(table: Table, number: int, value: str) -> str:
    cells = ((row.line, cell) for row in table.rows() for cell in row.cells[number : number + 1])
    lines = (line for line, cell in cells if value in (cell, value_of(cell)))
    return f"{table.name}, line {next(lines)}"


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
            f"{_place(table, number, value)}: the split is {value!r}; expected train, val, test or unused. "
            "Mend it, or give --split-column none"
        )
    return splits


def has_predictions(table: Table) -> bool:
    return any(_PREDICTED.fullmatch(plain_head(head)) for head in table.heads)


def _tags_of_manifest(table: Table, columns: Columns) -> list[int]:
    """They may have any names, such as patient or test."""
    heads = table.heads
    numbers = list(range(1, len(heads) - 2))
    is_ours = [*heads[:1], *heads[-2:]] == ["path", "split", "group"] and heads[1:-2] != ["label"]
    return numbers if is_ours and all(number in columns and is_binary(columns[number]) for number in numbers) else []


def _stated_labels(table: Table, columns: Columns) -> list[int]:
    """Those that are declared or headed as labels: one, or several that don't agree or that hold yes and no."""
    declared = [number for number in columns if number in table.class_names]
    eligible = [n for n in declared or columns if not any(map(has_image_suffix, columns[n].values[:9]))]
    heads = {number: plain_head(table.heads[number]) for number in eligible}
    headed = [number for wanted in LABEL_HEADS for number, head in heads.items() if head == wanted]
    if plain := [number for number in headed if heads[number] in ("label", "labels")]:
        headed = plain
    if not headed and not any(head.endswith("x") and head != "index" for head in heads.values()):
        headed = [number for number, head in heads.items() if head == "y"]
    headed = [number for number in headed if columns[number].values] or headed
    agree = all(np.array_equal(columns[number].codes, columns[headed[0]].codes) for number in headed)
    return (headed[:1] if agree else headed) or declared


def _doubts(table: Table, label: int, columns: Columns, uncertain: set[int]) -> Iterator[str]:
    """About the one column that was taken for the labels."""
    title, classes = _title(table, label), set(columns[label].values)
    if label in uncertain and classes == {"0", "1"} and label not in table.class_names:
        yield (
            f"{title} in {table.name} has -1 beside 0 and 1: if it is a third class, rename it; if it is no label, "
            "name the column with --label-column"
        )
    for number, column in columns.items():
        head = plain_head(table.heads[number])
        is_rival = head.endswith("label") and not _PREDICTED.fullmatch(head) and set(column.values) == classes
        pairs = side_by_side([column, columns[label]]).values if is_rival else []
        if any(len(set(pair) - {None}) > 1 for pair in pairs):
            yield f"{table.name} has other labels in {title}, {table.heads[number]}: choose with --label-column"


def is_id_head(head: str) -> bool:
    plain = plain_head(head)
    names_an_id = plain.endswith("id") or plain in (*INDIVIDUAL_WORDS, "mrn")
    return names_an_id and plain not in (*LABEL_HEADS, *PATH_HEADS, "id")


def may_be_ids(table: Table, number: int, column: Column[str]) -> bool:
    """Other labels and measurements tell the class too."""
    head = plain_head(table.heads[number])
    is_a_label = head.removesuffix("id").removesuffix("name").endswith(LABEL_HEADS)
    is_measured = bool(_NO_CLASS.fullmatch(head)) and head not in ("id", "date", "author")
    return not (is_a_label or is_measured or is_binary(column))


def _likely_labels(table: Table, columns: Columns, rows: int) -> list[int]:
    """Many columns of yes and no, or else all that might be the label."""
    columns = {n: column for n, column in columns.items() if not any(map(has_image_suffix, column.values[:9]))}
    candidates = [n for n in _outside_boxes(table, columns) if _may_be_classes(table, n, columns, rows)]
    if answers := _of_yes_and_no(table, columns):
        heads = {number: plain_head(table.heads[number]) for number in answers}
        tags = [number for number, head in heads.items() if len(head) == 1 or not _NO_CLASS.fullmatch(head)]
        rivals = [n for n in candidates if n not in answers and not is_id_head(table.heads[n])]
        return sorted([*tags, *rivals]) if len(tags) <= _FEW_TAGS else tags
    return [number for number in candidates if len(columns[number].values) > 1] or candidates


def _of_yes_and_no(table: Table, columns: Columns) -> list[int]:
    """Two or more. Without a header, all columns must be so."""
    binary = [number for number, column in columns.items() if column.values and is_binary(column)]
    if not binary:
        return []
    for number, column in columns.items():
        _check_answers(table, number, column)
    has_heads = any(plain_head(table.heads[number]) for number in columns)
    return binary if len(binary) > 1 and (has_heads or len(binary) == len(columns)) else []


def _check_answers(table: Table, number: int, column: Column[str]) -> None:
    """A stray word must not cost a table one of its columns of yes and no."""
    word = next((value for value in column.values if value.lower() not in YES_OR_NO and not is_number(value)), None)
    if word and column.where(lambda value: value.lower() in YES_OR_NO).sum() >= 0.9 * column.filled.sum():
        raise UsageError(
            f"{_place(table, number, word)}: {_title(table, number)} is {word!r}, among 0 and 1. "
            "Mend it, or name the labels with --label-column"
        )


def _outside_boxes(table: Table, columns: Columns) -> list[int]:
    """Without a header, the last four numbers in a row are a box."""
    if any(plain_head(table.heads[number]) for number in columns):
        return list(columns)
    numeric = {number for number, column in columns.items() if all(map(is_number, column.values))}
    runs = (range(last - 3, last + 1) for last in sorted(numeric, reverse=True))
    box = next(filter(numeric.issuperset, runs), range(0))
    return [number for number in columns if number not in box]


def _may_be_classes(table: Table, number: int, columns: Columns, rows: int) -> bool:
    """Ids are none, which differ in every row, nor are measurements, unless they are a few grades."""
    head = plain_head(table.heads[number])
    values = as_labels(columns[number]).values
    has_fractions = any(is_number(value) and not value.isdigit() for value in columns[number].values[:999])
    is_id = len(values) == rows > 1 and (bool(head) or rows > 3 or len(_outside_boxes(table, columns)) > 1)
    is_measured = has_fractions and len(values) > min(10, rows / 3)
    return bool(values) and not (is_measured or is_id or _NO_CLASS.fullmatch(head))


def _beside_one_hot(columns: Sequence[Column[str]]) -> int | None:
    """The place of the one column that keeps three or more others from being classes."""
    answers = np.array([column.where(lambda value: value.lower() in YES) for column in columns])
    counts = answers.sum(0)
    odd = (place for place, its in enumerate(answers) if its.any() and (counts - its == 1).all())
    return next(odd, None) if len(columns) > 3 and len(counts) >= 4 * len(columns) else None


def _from_binary(columns: Sequence[Column[str]], names: Sequence[str], *, are_tags: bool) -> Column[Label]:
    """Where no row has two, they are classes, and a row without any has no label."""
    answers = [column.map(lambda value: value.lower() in YES or None) for column in columns]
    sets = side_by_side(answers).map(lambda row: tuple(name for name, yes in zip(names, row, strict=True) if yes))
    is_one_hot = max(map(len, sets.values), default=0) <= 1 and not are_tags
    labels: Column[Label] = sets.map(lambda tags: (tags[0] if tags else None) if is_one_hot else tags)
    labels.codes[~np.any([column.filled for column in columns], 0)] = EMPTY
    return labels
