"""Users' text files, and our words about them."""

import csv
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from common.errors import UsageError

# Given more to choose from, detection misreads short files in Windows-1252.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_FORMULA = ("=", "+", "-", "@", "\t", "\r", "\n")


Open = Callable[[], IO[bytes]]  # a file, which may lie inside an archive


def opener(path: str | Path) -> Open:
    return lambda: open(path, "rb")


def encoding_of(open_: Open, name: object) -> str:
    import chardet

    with open_() as file:
        content = file.read()
    encoding = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS)["encoding"]
    if encoding is not None:
        with suppress(UnicodeError):
            content.decode(encoding)  # where nothing fits, Windows-1252 is named unchecked
            return encoding
    raise UsageError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252: save it as CSV in UTF-8")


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
