"""A text or CSV list of paths, with optional labels and splits, as people and spreadsheets save it."""

import csv
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from urllib.parse import unquote

from common.errors import UsageError
from common.text import encoding_of, opener
from moco.data.dataset import NO_LABEL, Part
from moco.data.layouts.files import stamp, suffix_of
from moco.data.layouts.first_release.builder import IMAGE_SUFFIXES, IndexBuilder, part_named, sorted_classes
from moco.data.layouts.index import Index

_SAMPLE_LINES = 200
_SPACES = " "  # as a separator: a path, then words after its extension
_PATH_HEADS = {"path", "filepath", "file", "filename", "image", "imagepath", "imagename", "img", "imgpath", "name"}
_LABEL_HEADS = ("label", "labels", "class", "classname", "category", "target", "labelname", "classid", "y")
_SPLIT_HEADS = ("split", "set", "subset", "partition", "phase", "dataset")
_NO_VALUE = {"", "na", "n/a", "#n/a", "nan", "null", str(NO_LABEL)}
_PATH_THEN_WORDS = re.compile(rf"(.+\.(?:{'|'.join(IMAGE_SUFFIXES)}))(?:\s+(.*))?", re.IGNORECASE)

Row = tuple[int, list[str]]  # the line number and the cells


@dataclass(frozen=True)
class _Columns:
    first_line: int
    header: list[str]
    width: int
    path: int
    label: int | None
    split: int | None


def index(file: Path) -> Index:
    with file.open(encoding=encoding_of(opener(file), file), newline=None) as text:
        sample = list(islice(text, _SAMPLE_LINES))
        separator = _separator(file, sample)
        rows = list(_rows(file, sample, separator))
        columns = _columns(file, rows)
        paths = [
            _path(cells[columns.path]) for line, cells in rows if line >= columns.first_line and cells[columns.path :]
        ]
        root = _root(file, paths)
        text.seek(0)
        builder = IndexBuilder()
        for line, cells in _rows(file, text, separator):
            if line >= columns.first_line and cells != columns.header:
                builder.add(*_entry(file, line, cells, columns))
    meanings: list[tuple[Part, str | None]] = list(builder.groups)  # type: ignore[arg-type]
    found = builder.build(root, meanings, sorted_classes(meanings, as_numbers=True))
    if columns.label is None and columns.width > 1 + (columns.split is not None):
        found.notes.append(f"no column of {file.name} is read as labels; to use one, name it 'label'")
    found.stamps = [stamp(file), stamp(root)]
    return found


def _entry(file: Path, line: int, cells: list[str], columns: _Columns) -> tuple[str, tuple[Part, str | None]]:
    if len(cells) > columns.width:
        raise UsageError(f"{file}, line {line}: {len(cells)} cells, not {columns.width}; quote a cell with a separator")
    cells += [""] * (columns.width - len(cells))
    if not cells[columns.path]:
        raise UsageError(f"{file}, line {line}: no path")
    split = "train" if columns.split is None else cells[columns.split]
    meaning = _meaning(split, "" if columns.label is None else cells[columns.label])
    if meaning is None:
        raise UsageError(f"{file}, line {line}: the split is {split!r}; expected train, val or test")
    return _path(cells[columns.path]), meaning


@cache
def _meaning(split: str, label: str) -> tuple[Part, str | None] | None:
    part = part_named(split)
    label = re.sub(r"^(-?\d+)[.,]0+$", r"\1", label)  # a spreadsheet's 3.0
    return None if part is None else (part, None if label.lower() in _NO_VALUE else label)


def _path(cell: str) -> str:
    if cell.startswith("file://"):
        cell = unquote(cell.removeprefix("file://"))
    return os.path.expanduser(cell) if cell.startswith("~") else cell.replace("\\", "/").removeprefix("./")


def _rows(file: Path, lines: Iterable[str], separator: str) -> Iterator[Row]:
    """Rows without the padding around their cells, empty cells at their end, or comments."""
    reader = csv.reader(lines, delimiter="\t" if separator == _SPACES else separator, skipinitialspace=True)
    try:
        for raw in reader:
            cells = [cell.strip() for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            if separator == _SPACES and len(cells) == 1:
                match = _PATH_THEN_WORDS.fullmatch(cells[0])
                if match:
                    cells = [match[1], *(match[2] or "").split()]
                elif _head(cells[0].split()[0]) in _PATH_HEADS:
                    cells = cells[0].split()
            if (
                cells
                and not (cells[0].startswith(("#", "```")) and not any(map(_is_path, cells)))
                and cells != ["\x1a"]
            ):
                yield reader.line_num, cells
    except (csv.Error, UnicodeError) as error:
        raise UsageError(f"{file}, line {reader.line_num}: {error}") from None


def _is_path(cell: str) -> bool:
    return suffix_of(cell) in IMAGE_SUFFIXES


def _head(cell: str) -> str:
    return re.sub(r"[^a-z]", "", cell.lower())


def _separator(file: Path, sample: list[str]) -> str:
    """The one that sets image paths apart in the most rows, and then splits them most evenly."""

    def score(separator: str) -> tuple[int, int]:
        rows = [cells for _, cells in _rows(file, sample, separator)]
        with_paths = [cells for cells in rows if any(map(_is_path, cells))]
        return len(with_paths), sum(len(cells) > 1 for cells in with_paths or rows)

    best = max((_SPACES, "\t", ",", ";", "|"), key=score)
    rows = [cells for _, cells in _rows(file, sample, best) if any(map(_is_path, cells))]
    # Bare paths with a comma in them are not two columns.
    whole = all(_is_path(best.join(cells)) for cells in rows) and any(len(cells) == 1 for cells in rows)
    return _SPACES if whole else best


def _columns(file: Path, rows: list[Row]) -> _Columns:
    start = next((number for number, (_, cells) in enumerate(rows) if any(map(_is_path, cells))), None)
    if start is None:  # files without extensions: only a header can say where the paths are
        start = next((n + 1 for n, (_, cells) in enumerate(rows) if _PATH_HEADS & set(map(_head, cells))), 0)
    if not rows[start:]:
        raise UsageError(f"{file} lists no images")
    body = [cells for _, cells in rows[start:]]
    known = {*_PATH_HEADS, *_LABEL_HEADS, *_SPLIT_HEADS}
    above = [cells for _, cells in reversed(rows[:start])]
    header = next((cells for cells in above if known & set(map(_head, cells))), [])
    heads = [_head(cell) for cell in header]
    widths = [len(cells) for cells in body]
    width = max(len(header), *(count for count in widths if not header and widths.count(count) * 10 >= len(widths)), 1)

    def named(wanted: Iterable[str]) -> int | None:
        return next((heads.index(head) for head in wanted if head in heads), None)

    def filled(column: int) -> list[str]:
        return [cells[column] for cells in body if column < len(cells) and cells[column]]

    path = next((n for n, cell in enumerate(body[0]) if _is_path(cell)), named(sorted(_PATH_HEADS)) or 0)
    width = max(width, path + 1)
    others = [column for column in range(width) if column != path and filled(column)]
    split = named(_SPLIT_HEADS[:1])
    if split is None:
        # Under a head such as 'subset', one split's name is enough: any other word there is then reported.
        enough = {n: any if n < len(heads) and heads[n] in _SPLIT_HEADS else all for n in others}
        split = next((n for n in others if enough[n](part_named(cell) is not None for cell in filled(n))), None)
    label = named(_LABEL_HEADS)
    others = [column for column in others if column != split]
    if label is None and not header and len(others) > 1:
        raise UsageError(f"{file} has {width} columns and no header: add one that names 'path' and 'label'")
    if label is None and len(others) == 1 and (not header or len(set(filled(others[0]))) < len(body)):
        label = others[0]
    return _Columns(rows[start][0], header, width, path, label, split)


def _root(file: Path, paths: list[str]) -> Path:
    """The folder that the paths are relative to: near the list, or else the current one."""
    home = file.parent
    for root in (home, home / file.stem, home / "images", Path.cwd(), home.parent):
        if 2 * sum(os.path.isfile(root / path) for path in paths) >= len(paths):
            return root
    missing = next(path for path in paths if not os.path.isfile(home / path))
    raise UsageError(f"most files listed in {file} don't exist, such as {missing!r} (looked for it from {home})")
