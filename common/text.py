"""Users' text files, and our words about them."""

import csv
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from charset_normalizer import from_bytes

from common.errors import UsageError

# Of those that can decode a file, the first is taken. The library's own ranking misreads short files, even UTF-8.
_PREFERENCE = {"utf_16": 0, "utf_8": 1, "cp1252": 2, "cp932": 3, "utf_16_le": 4, "utf_16_be": 4}
_FORMULA = ("=", "+", "-", "@", "\t", "\r", "\n")


Open = Callable[[], IO[bytes]]  # a file, which may lie inside an archive


def opener(path: Path) -> Open:
    return lambda: path.open("rb")


def encoding_of(open_: Open, name: object) -> str:
    with open_() as file:
        matches = from_bytes(file.read(), cp_isolation=[*_PREFERENCE], threshold=9)
    if not (readings := [match for match in matches if "\0" not in str(match)]):
        raise UsageError(f"{name} is not text: if it is a spreadsheet, save it as CSV")
    encoding = min(readings, key=lambda match: (_PREFERENCE[match.encoding], match.chaos)).encoding
    return "utf_8_sig" if encoding == "utf_8" else encoding


def as_cell(text: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    return "'" + text if text.lstrip(" ").startswith(_FORMULA) else text


def from_cell(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and cell[1:].lstrip(" ").startswith(_FORMULA) else cell


@contextmanager
def csv_rows(path: Path, header: Sequence[str]) -> Iterator[Callable[[Iterable[object]], object]]:
    """Yields a function that writes a row. The byte-order mark makes Excel read UTF-8; pandas skips it."""
    with path.open("w", newline="", encoding="utf-8-sig", errors="backslashreplace") as file:
        writer = csv.writer(file)
        writer.writerow(map(as_cell, header))
        yield lambda cells: writer.writerow(as_cell(cell) if isinstance(cell, str) else cell for cell in cells)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
