"""What a table's cells say: a path, nothing, yes or no, a class, or tags."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from urllib.parse import unquote

from common.text import from_cell
from moco.samples.layouts.column import Column, Label
from moco.samples.layouts.tables import TAG_SEPARATOR
from moco.samples.table import NO_LABEL

YES = frozenset(("1", "true", "yes"))
YES_OR_NO = YES | {"0", "false", "no"}
_NO_VALUE = frozenset(("", "na", "n/a", "#n/a", "nan", "null", "unlabeled", "unlabelled", str(NO_LABEL)))
_NUMBER = re.compile(r"-?\d+([.,]\d+)?([eE][-+]\d\d)?")
_MINUS_ONE = re.compile(r"-1([.,]0+)?")
_CLASS_THEN_BOX = re.compile(r"(\S+)( -?[\d.]+){4}( .*)?")


class Verbatim(str):
    """A name, whatever it looks like: one of the folders in its row's path, or a cell that is a JSON string."""


def is_folder_of(cell: str, path: str) -> bool:
    return bool(cell) and f"/{cell}/" in "/" + path.replace("::", "/")


def as_path(cell: str) -> str:
    cell = from_cell(cell)
    if cell.startswith("file://"):
        return unquote(cell.removeprefix("file://"), errors="surrogateescape")
    return os.path.expanduser(cell) if cell.startswith("~") else cell.replace("\\", "/").removeprefix("./")


def read_cells(column: Column[str], *, is_declared: bool = False) -> Column[str]:
    """Where there is only 1 besides, -1 means no; except among declared classes. Beside -2, it is a number.

    `?` is no value, unless other marks are classes too.
    """
    is_signed = set(column.values) - {""} == {"1", "-1"} and not is_declared
    if not is_declared and not any(len(cell) == 1 and not cell.isalnum() for cell in set(column.values) - {"?"}):
        column = column.map(lambda cell: None if type(cell) is str and cell == "?" else cell)
    minus_one = "0" if is_signed else "-1" if is_a_scale(column.values) else None
    return column.map(lambda cell: minus_one if type(cell) is str and _MINUS_ONE.fullmatch(cell) else value_of(cell))


def is_a_scale(cells: Iterable[str]) -> bool:
    """Whether -1 is one of several negative steps."""
    return not {"-2", "-2.0"}.isdisjoint(cells)


def value_of(cell: str) -> str | None:
    if isinstance(cell, Verbatim):
        return cell
    if cell.startswith('"'):
        with suppress(ValueError):
            return Verbatim(json.loads(cell)) or None
    if _NUMBER.fullmatch(cell) and not (cell.isascii() and cell.isdigit()):  # 3.0 and 3e+00 are 3, but 003 is a name
        number = Decimal(cell.replace(",", "."))
        cell = f"{number.to_integral():f}" if number == number.to_integral() else cell
    return None if cell.lower() in _NO_VALUE else from_cell(cell)


def is_binary(column: Column[str]) -> bool:
    return all(value.lower() in YES_OR_NO for value in column.values)


def is_number(value: str) -> bool:
    return bool(re.fullmatch(r"-?[\d.,]+(e[-+]?\d+)?", value))


def has_boxes(column: Column[str]) -> bool:
    """Each cell is a class, and then the corners of a box."""
    return bool(column.values) and all(type(cell) is str and _CLASS_THEN_BOX.fullmatch(cell) for cell in column.values)


def as_labels(column: Column[str], class_names: Sequence[str] = ()) -> Column[Label]:
    if has_boxes(column):
        return column.map(lambda value: value.partition(" ")[0])
    names = {str(label): name for label, name in enumerate(class_names)}
    separator = _tag_separator(column.values)

    def label(value: str) -> Label:
        if separator is None or isinstance(value, Verbatim):
            return names.get(value, str(value))
        return tuple(sorted({names.get(tag, tag) for tag in _tags(value, separator)}))

    return column.map(label)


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
