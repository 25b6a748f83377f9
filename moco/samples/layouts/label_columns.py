"""Which columns of a table give the labels, where no flag says so."""

from collections.abc import Iterator, Sequence

import numpy as np

from common.errors import UsageError
from moco.samples.layouts.cells import (
    YES,
    YES_OR_NO,
    as_labels,
    is_binary,
    is_number,
)
from moco.samples.layouts.column import EMPTY, Column, Label, side_by_side
from moco.samples.layouts.heads import LABEL_HEADS, NO_CLASS, PREDICTED, is_id_head, place_of, title_of
from moco.samples.layouts.tables import Table, has_image_suffix, plain_head

_FEW_TAGS = 3  # so few columns of yes and no may as well be remarks, such as is_blurry
Columns = dict[int, Column[str]]  # by their numbers in the table


def tags_of_manifest(table: Table, columns: Columns) -> list[int]:
    """They may have any names, such as patient or test."""
    heads = table.heads
    numbers = list(range(1, len(heads) - 2))
    is_ours = [*heads[:1], *heads[-2:]] == ["path", "split", "group"] and heads[1:-2] != ["label"]
    return numbers if is_ours and all(number in columns and is_binary(columns[number]) for number in numbers) else []


def stated_labels(table: Table, columns: Columns) -> list[int]:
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


def doubts_about(table: Table, label: int, columns: Columns, uncertain: set[int]) -> Iterator[str]:
    """About the one column that was taken for the labels."""
    title, classes = title_of(table, label), set(columns[label].values)
    if label in uncertain and classes == {"0", "1"} and label not in table.class_names:
        yield (
            f"{title} in {table.name} has -1 beside 0 and 1: if it is a third class, rename it; if it is no label, "
            "name the column with --label-column"
        )
    for number, column in columns.items():
        head = plain_head(table.heads[number])
        is_rival = head.endswith("label") and not PREDICTED.fullmatch(head) and set(column.values) == classes
        pairs = side_by_side([column, columns[label]]).values if is_rival else []
        if any(len(set(pair) - {None}) > 1 for pair in pairs):
            yield f"{table.name} has other labels in {title}, {table.heads[number]}: choose with --label-column"


def likely_labels(table: Table, columns: Columns, rows: int) -> list[int]:
    """Many columns of yes and no, or else all that might be the label."""
    columns = {n: column for n, column in columns.items() if not any(map(has_image_suffix, column.values[:9]))}
    candidates = [n for n in _outside_boxes(table, columns) if _may_be_classes(table, n, columns, rows)]
    if answers := _of_yes_and_no(table, columns):
        heads = {number: plain_head(table.heads[number]) for number in answers}
        tags = [number for number, head in heads.items() if len(head) == 1 or not NO_CLASS.fullmatch(head)]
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
            f"{place_of(table, number, word)}: {title_of(table, number)} is {word!r}, among 0 and 1. "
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
    return bool(values) and not (is_measured or is_id or NO_CLASS.fullmatch(head))


def beside_one_hot(columns: Sequence[Column[str]]) -> int | None:
    """The place of the one column that keeps three or more others from being classes."""
    answers = np.array([column.where(lambda value: value.lower() in YES) for column in columns])
    counts = answers.sum(0)
    odd = (place for place, its in enumerate(answers) if its.any() and (counts - its == 1).all())
    return next(odd, None) if len(columns) > 3 and len(counts) >= 4 * len(columns) else None


def from_binary(columns: Sequence[Column[str]], names: Sequence[str], *, are_tags: bool) -> Column[Label]:
    """Where no row has two, they are classes, and a row without any has no label."""
    answers = [column.map(lambda value: value.lower() in YES or None) for column in columns]
    sets = side_by_side(answers).map(lambda row: tuple(name for name, yes in zip(names, row, strict=True) if yes))
    is_one_hot = max(map(len, sets.values), default=0) <= 1 and not are_tags
    labels: Column[Label] = sets.map(lambda tags: (tags[0] if tags else None) if is_one_hot else tags)
    labels.codes[~np.any([column.filled for column in columns], 0)] = EMPTY
    return labels
