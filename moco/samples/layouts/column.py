"""A column of a table whose values repeat: each value once, and a code for each row."""

import json
import unicodedata
from array import array
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from moco.samples.table import NO_LABEL, coded

T = TypeVar("T", bound=Hashable)
U = TypeVar("U", bound=Hashable)
Label = str | tuple[str, ...]  # a class, or any number of tags
EMPTY = -1


@dataclass(frozen=True)
class Column(Generic[T]):
    codes: NDArray[np.int32]  # into `values`, or EMPTY
    values: list[T]

    @classmethod
    def of(cls, cells: Iterable[T | None]) -> "Column[T]":
        builder = ColumnBuilder[T]()
        for cell in cells:
            builder.append(cell)
        return builder.build()

    @classmethod
    def empty(cls, length: int) -> "Column[T]":
        return cls(np.full(length, EMPTY, np.int32), [])

    @property
    def filled(self) -> NDArray[np.bool_]:
        return self.codes != EMPTY

    def at(self, row: int) -> T | None:
        return None if self.codes[row] == EMPTY else self.values[self.codes[row]]

    def spread(self, results: Sequence[Any], otherwise: Any) -> NDArray[Any]:
        """From one result for each value to one for each row."""
        return np.array([*results, otherwise])[self.codes]

    def where(self, test: Callable[[T], Any]) -> NDArray[np.bool_]:
        return self.spread([bool(test(value)) for value in self.values], False)

    def map(self, function: Callable[[T], U | None]) -> "Column[U]":
        mapped = Column.of([*map(function, self.values), None])
        return Column(mapped.codes[self.codes], mapped.values)

    def take(self, rows: NDArray[Any]) -> "Column[T]":
        """Without the values that those rows don't have."""
        codes = self.codes[rows]
        used = np.bincount(codes + 1, minlength=len(self.values) + 1)[1:] > 0
        renumbered = np.append(used.cumsum() - 1, EMPTY).astype(np.int32)
        return Column(renumbered[codes], [self.values[code] for code in np.flatnonzero(used)])

    def with_rows(self, rows: NDArray[Any], other: "Column[T]") -> "Column[T]":
        """A copy in which these rows have the other's values, where it has any."""
        values = list(dict.fromkeys([*self.values, *other.values]))
        number = {value: code for code, value in enumerate(values)}
        codes = self.codes.copy()
        codes[rows[other.filled]] = other.spread([number[value] for value in other.values], EMPTY)[other.filled]
        return Column(codes, values)


class ColumnBuilder(Generic[T]):
    def __init__(self) -> None:
        self._codes = array("i")
        self.known: dict[T, int] = {}

    def append(self, value: T | None) -> None:
        self._codes.append(EMPTY if value is None else self.known.setdefault(value, len(self.known)))

    def build(self) -> Column[T]:
        return Column(np.frombuffer(self._codes, np.int32), list(self.known))


def side_by_side(columns: Sequence[Column[Any]]) -> Column[tuple[Any, ...]]:
    """Each row's values as one."""
    combinations, codes = np.unique(np.stack([column.codes for column in columns], 1), axis=0, return_inverse=True)
    values = [
        tuple(None if code == EMPTY else column.values[code] for column, code in zip(columns, row, strict=True))
        for row in combinations.tolist()
    ]
    return Column(codes.astype(np.int32), values)


def distinct(names: Sequence[str]) -> list[str]:
    """A list of classes may give two of them one name. The later ones get their numbers too."""
    firsts = {name: number for number, name in reversed(list(enumerate(names)))}
    return [name if firsts[name] == number else f"{name} ({number})" for number, name in enumerate(names)]


def usual_spellings(labels: Column[Label]) -> dict[str, str]:
    """From Cat and cat. to cat, if that is the commonest. Of symbols, such as a and A or Co and CO, the case counts."""
    counts = Counter[str]()
    for label, count in zip(labels.values, np.bincount(labels.codes[labels.filled]).tolist(), strict=False):
        counts.update(dict.fromkeys([label] if isinstance(label, str) else label, count))
    usual: dict[str, str] = {}
    spellings = {}
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        plain = unicodedata.normalize("NFKC", name).casefold().rstrip(". ")
        if len(plain) > 2 and usual.setdefault(plain, name) != name:
            spellings[name] = usual[plain]
    return spellings


def numbered(labels: Column[Label], order: Sequence[str] | None) -> tuple[pa.DictionaryArray, list[str] | None]:
    """As a Samples has them: the column, and the names of the tags if they are tags.

    The names come in `order` if that holds them all. If not, numbers sort by value; but with no order at all, they are
    folders' names, and sort as text, as in torchvision's ImageFolder.
    """
    labels = labels.take(np.arange(len(labels.codes)))
    sets = [value if isinstance(value, tuple) else (value,) for value in labels.values]
    names = sorted({name for names in sets for name in names})
    if order and set(names) <= set(order):
        names = list(dict.fromkeys(order))
    elif order is not None and all(name.isdecimal() for name in names):
        names.sort(key=lambda name: (len(name.lstrip("0")), name.lstrip("0")))
    number = {name: label for label, name in enumerate(names)}
    if all(len(tags) == 1 for tags in sets):
        return coded(labels.spread([number[name] for (name,) in sets], NO_LABEL), names), None
    # pandas can't open a dictionary whose values are Arrow's lists, so they are JSON's.
    return coded(labels.codes, (json.dumps(sorted(tags, key=number.__getitem__)) for tags in sets)), names
