"""What a table's columns mean: which one names the images, and which give their labels, splits and groups."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from common.errors import UsageError
from common.options import did_you_mean
from common.text import from_cell
from moco.config.options import LayoutOptions
from moco.samples.files import NamesBuilder
from moco.samples.layouts.column import Column, ColumnBuilder, Label, side_by_side
from moco.samples.layouts.draft import NONE, few, is_level, part_named, words_of
from moco.samples.layouts.masks import is_mask_name
from moco.samples.layouts.splits import part_in_name, parts_of
from moco.samples.layouts.tables import PATH_HEADS, TAG_SEPARATOR, Table, has_image_suffix, plain_head
from moco.samples.table import NO_LABEL, Split

LABEL_HEADS = tuple(
    "label labels class classname category target labelname finelabel classid categoryid tags findinglabels "
    "species diagnosis dx breed".split()
)
_SPLIT_HEADS = frozenset("split set subset partition phase dataset usage".split())
_GROUP_HEADS = tuple(f"{who}{id_}" for who in "patient subject lesion slide video".split() for id_ in ("id", ""))
# They describe the file, or a place in it or on the earth.
_NO_CLASS = re.compile(
    r"[xyzwh](min|max)?|(min|max)[xy]|width|height|left|top|right|bottom|bbox|size|lat(itude)?|lon(g|gitude)?|"
    r"index|id|unnamed|k?fold|age|date|time|confidence|score|text|caption|url|licen[sc]e|author"
)
_NO_VALUE = frozenset(("", "na", "n/a", "#n/a", "nan", "null", str(NO_LABEL)))
_YES, _NO = frozenset(("1", "true", "yes")), frozenset(("0", "false", "no"))
_NUMBER = re.compile(r"-?\d+([.,]\d+)?([eE][-+]\d\d)?")
_CLASS_THEN_BOX = re.compile(r"(\S+)( -?[\d.]+){4}( .*)?")
_MOST_VALUES = 100_000  # a column with more different ones is no label, and is not kept unless a flag names it


@dataclass
class Meaning:
    """Row by row."""

    images: pa.Array
    labels: Column[Label] | None = None
    parts: Column[Split] | None = None
    groups: Column[str] | None = None
    class_order: Sequence[str] = ()
    used: list[str] = field(default_factory=list)  # for the account
    open_labels: dict[str, Column[Label]] = field(default_factory=dict)  # columns of which any might be the label
    ids: Column[str] | None = None  # by which other tables may name the images


def as_path(cell: str) -> str:
    cell = from_cell(cell)
    if cell.startswith("file://"):
        cell = unquote(cell.removeprefix("file://"))
    return os.path.expanduser(cell) if cell.startswith("~") else cell.replace("\\", "/").removeprefix("./")


def image_columns(table: Table, names_image: Callable[[str], bool]) -> list[int]:
    """Those that name images in most rows, the likeliest first. Masks come last, and labels are none."""
    sample, ranks = table.sample(), {}
    for number, head in enumerate(table.heads):
        cells = [cells[number] for cells in sample]
        named = [cell for cell in cells if cell and names_image(cell)]
        is_path = any(map(has_image_suffix, named))
        if named and 2 * len(named) >= len(cells) and (is_path or plain_head(head) not in LABEL_HEADS):
            is_mask = is_mask_name(head) or is_mask_name(named[0])
            ranks[number] = (is_mask, not is_path, -len(set(named)), plain_head(head) not in PATH_HEADS)
    return sorted(ranks, key=ranks.__getitem__)


def interpret(
    table: Table,
    images: int | None,
    options: LayoutOptions,
    keeps: Callable[[int, str], bool] = lambda line, path: True,
) -> Meaning:
    """`keeps` is asked about each row, by its line and its image."""
    asked = {"label": options.label_column, "split": [options.split_column], "group": [options.group_column]}
    named = {role: _numbers(table, names) for role, names in asked.items()}
    paths, columns = _read(table, images, {number for found in named.values() for number in found}, keeps)
    meaning, heads = Meaning(paths), [plain_head(head) for head in table.heads]

    def take(role: str, numbers: Sequence[int]) -> list[Column[str]]:
        meaning.used.append(f"{role} from {few(_title(table, number) for number in numbers)}")
        for number in numbers:
            columns.pop(number, None)
        return [taken[number] for number in numbers]

    taken = dict(columns)
    meaning.ids = next((column for column in columns.values() if len(column.values) == len(paths) > 1), None)
    # A lone column may have its head in the table's name, as in train_test_split.txt.
    words = words_of(table.name.rpartition("/")[2])
    titles = list(table.heads)
    if (
        len(columns) == 1
        and not any(titles)
        and (named_as := _SPLIT_HEADS.intersection(words) & {"split", "partition"})
    ):
        is_flag = "train" in words and _is_binary(*columns.values())
        titles[min(columns)] = "is_train" if is_flag else min(named_as)
    guessed = [] if options.split_column else [n for n in columns if _is_split(titles[n], columns[n])]
    if numbers := named["split"] or guessed[:1]:
        meaning.parts = _parts(table, numbers[0], take("splits", numbers)[0], titles[numbers[0]])
    guessed = [] if options.group_column else [n for head in _GROUP_HEADS for n in columns if heads[n] == head]
    if numbers := named["group"] or guessed[:1]:
        meaning.groups = take("groups", numbers)[0]

    numbers = named["label"] if options.label_column else _label_columns(table, columns, len(paths))
    if len(numbers) > 1 and all(_is_binary(taken[number]) for number in numbers):
        meaning.class_order = [table.heads[number] or str(place) for place, number in enumerate(numbers)]
        meaning.labels = _from_binary(take("labels", numbers), meaning.class_order)
    elif len(numbers) > 1 and not options.label_column:
        meaning.open_labels = {_title(table, number): _labels(table, number, columns[number]) for number in numbers}
    elif len(numbers) > 1:
        levels = side_by_side(take("labels", numbers))
        meaning.labels = levels.map(lambda names: None if None in names else "/".join(map(str, names)))
    elif numbers:
        meaning.labels = _labels(table, numbers[0], take("labels", numbers)[0])
        meaning.class_order = table.class_names.get(numbers[0], ())
    if numbers and not options.group_column and meaning.groups is None:  # alone, it may be the label
        meaning.groups = next((take("groups", [n])[0] for n in list(columns) if heads[n] == "group"), None)
    return meaning


def missing_column(tables: Sequence[Table], options: LayoutOptions) -> str:
    """Words for a column that a flag names and none of these has."""
    heads = [head for table in tables for head in table.heads if head]
    flags = [*(("label", name) for name in options.label_column), ("split", options.split_column)]
    for role, name in [*flags, ("group", options.group_column)]:
        if name not in ("", NONE) and not is_level(name) and not any(_numbers(table, [name]) for table in tables):
            known = did_you_mean(name, heads) or (f"; there are {few(dict.fromkeys(heads), 12)}" if heads else "")
            return f"--{role}-column {name}: no table that names these images has such a column{known}"
    return ""


def _numbers(table: Table, names: Iterable[str]) -> list[int]:
    """A column is named by its head, in any case, or by its number from 1."""
    known = {str(number + 1): number for number in range(len(table.heads))}
    known |= {head.casefold(): number for number, head in enumerate(table.heads) if head}
    return [known[name.casefold()] for name in names if name.casefold() in known]


def _title(table: Table, number: int) -> str:
    return table.heads[number] or f"column {number + 1}"


def _read(
    table: Table, images: int | None, needed: set[int], keeps: Callable[[int, str], bool]
) -> tuple[pa.Array, dict[int, Column[str]]]:
    paths, builders = NamesBuilder(), {n: ColumnBuilder[str]() for n in range(len(table.heads)) if n != images}
    for count, (line, cells) in enumerate(table.rows()):
        cells += [""] * (len(table.heads) - len(cells))
        path = "" if images is None else as_path(cells[images])
        if keeps(line, path):
            paths.append(path)
            for number, builder in builders.items():
                builder.append(cells[number])
        if count % _MOST_VALUES == 0:
            builders = {n: b for n, b in builders.items() if len(b.known) < max(_MOST_VALUES, count / 2) or n in needed}
    return paths.build(), {n: _values(builder.build(), n in table.class_names) for n, builder in builders.items()}


def _values(column: Column[str], is_declared: bool) -> Column[str]:
    """Where there is only 1 besides, -1 means no; except among declared classes."""
    is_signed = set(column.values) - {""} == {"1", "-1"} and not is_declared
    return column.map(lambda cell: "0" if is_signed and cell == "-1" else _value(cell))


def _value(cell: str) -> str | None:
    if _NUMBER.fullmatch(cell) and not (cell.isascii() and cell.isdigit()):  # 3.0 and 3e+00 are 3, but 003 is a name
        number = Decimal(cell.replace(",", "."))
        cell = f"{number.to_integral():f}" if number == number.to_integral() else cell
    return None if cell.lower() in _NO_VALUE else from_cell(cell)


def _is_binary(column: Column[str]) -> bool:
    return all(value.lower() in _YES | _NO for value in column.values)


def _is_number(value: str) -> bool:
    return bool(re.fullmatch(r"-?[\d.,]+(e[-+]?\d+)?", value))


def _is_split(head: str, column: Column[str]) -> bool:
    named = [part_named(value) is not None for value in column.values]
    if plain_head(head) in _SPLIT_HEADS:
        return any(part_in_name(value) is not None for value in column.values) or set(column.values) == set("012")
    return bool(named) and (all(named) or (part_in_name(head) is not None and _is_binary(column) and _is_flag(head)))


def _is_flag(head: str) -> bool:
    """is_valid is; a one-hot column of the class train is not."""
    return plain_head(head).startswith("is") or plain_head(head) in ("test", "val", "valid", "validation", "training")


def _parts(table: Table, number: int, column: Column[str], head: str) -> Column[Split]:
    parts = parts_of(column, part_in_name(head))
    if (unknown := column.filled & ~parts.filled).any():
        value = column.values[column.codes[unknown.argmax()]]
        raise UsageError(
            f"{_place(table, number, value)}: the split is {value!r}; expected train, val, test or unused. "
            "Mend it, or give --split-column none"
        )
    return parts


def _place(table: Table, number: int, value: str) -> str:
    line = next(line for line, cells in table.rows() if cells[number:] and _value(cells[number]) == value)
    return f"{table.name}, line {line}"


def _check_answers(table: Table, columns: dict[int, Column[str]]) -> None:
    """A stray word must not cost a table one of its columns of yes and no."""
    for number, column in columns.items():
        is_answer = [value.lower() in _YES | _NO for value in column.values]
        words = (value for value, fits in zip(column.values, is_answer, strict=True) if not (fits or _is_number(value)))
        if (word := next(words, None)) and column.spread(is_answer, False).sum() >= 0.9 * column.filled.sum():
            raise UsageError(
                f"{_place(table, number, word)}: {_title(table, number)} is {word!r}, among 0 and 1. "
                "Mend it, or name the labels with --label-column"
            )


def _label_columns(table: Table, columns: dict[int, Column[str]], rows: int) -> list[int]:
    """One column, or those of yes and no, or else all that might be the label."""
    heads = {number: plain_head(table.heads[number]) for number in columns}
    declared = {number: head for number, head in heads.items() if number in table.class_names}
    free = {n: column for n, column in columns.items() if not any(map(has_image_suffix, column.values[:9]))}
    for wanted in (
        *LABEL_HEADS,
        *(() if any(head.endswith("x") and head != "index" for head in heads.values()) else ("y",)),
    ):
        named = [number for number, head in (declared or heads).items() if head == wanted and number in free]
        if len(named) == 1 or (named and all(_is_binary(free[number]) for number in named)):
            return named
    if declared:
        return list(declared)
    binary = [number for number, column in free.items() if column.values and _is_binary(column)]
    if binary:
        _check_answers(table, free)
    if len(binary) > 1 and (any(heads.values()) or len(binary) == len(free)):
        return [number for number in binary if not _NO_CLASS.fullmatch(heads[number]) or len(heads[number]) == 1]
    if not any(heads.values()):  # four numbers in a row are a box
        numeric = {number for number, column in free.items() if all(map(_is_number, column.values))}
        box = next(({*range(n - 3, n + 1)} for n in sorted(numeric)[::-1] if {*range(n - 3, n)} <= numeric), set())
        free = {number: column for number, column in free.items() if number not in box}

    def may_be_classes(number: int) -> bool:
        values = _labels(table, number, free[number]).values
        has_fractions = any(_is_number(value) and not value.isdigit() for value in free[number].values[:999])
        is_count = len(values) == rows > 1 and (bool(heads[number]) or rows > 3 or len(free) > 1)
        return bool(values) and not (has_fractions or is_count or _NO_CLASS.fullmatch(heads[number]))

    candidates = list(filter(may_be_classes, free))
    return [number for number in candidates if len(free[number].values) > 1] or candidates


def _from_binary(columns: Sequence[Column[str]], names: Sequence[str]) -> Column[Label]:
    """Where no row has two, they are classes, and a row without any has no label."""
    answers = [column.map(lambda value: value.lower() in _YES or None) for column in columns]
    sets = side_by_side(answers).map(lambda row: tuple(name for name, yes in zip(names, row, strict=True) if yes))
    is_one_hot = max(map(len, sets.values), default=0) <= 1
    labels: Column[Label] = sets.map(lambda tags: (tags[0] if tags else None) if is_one_hot else tags)
    labels.codes[~np.any([column.filled for column in columns], 0)] = -1
    return labels


def _labels(table: Table, number: int, column: Column[str]) -> Column[Label]:
    if column.values and all(_CLASS_THEN_BOX.fullmatch(value) for value in column.values):
        return column.map(lambda value: value.partition(" ")[0])
    names = {str(label): name for label, name in enumerate(table.class_names.get(number, ()))}
    if (separator := _tag_separator(column.values)) is None:
        return column.map(lambda value: names.get(value, value))
    return column.map(lambda value: tuple(sorted({names.get(tag, tag) for tag in _tags(value, separator)})))


def _tags(value: str, separator: str) -> list[str]:
    pieces = value[1:-1].split(",") if value[0] + value[-1] == "[]" else value.split(separator)
    return [tag for piece in pieces if (tag := piece.strip(" '\""))]


def _tag_separator(values: Sequence[str]) -> str | None:
    """A class's name may hold spaces and commas too. Tags show by recurring in combinations of several lengths."""
    if any(TAG_SEPARATOR in value or value[0] + value[-1] == "[]" for value in values):
        return TAG_SEPARATOR
    for separator in (";", ",", " "):
        sets = [_tags(value, separator) for value in values]
        counts = Counter(tag for tags in sets for tag in tags)
        if max(map(len, sets), default=0) > 1:
            recur = max(counts.values()) > 1 and (separator == ";" or len(counts) < len(values))
            are_numbers = all(tag.isdecimal() for tag in counts) and separator != ","
            return separator if are_numbers or (recur and len(set(map(len, sets))) > 1) else None
    return None
