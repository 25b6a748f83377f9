"""Tables of any format as rows of text. Nothing here knows what a column means."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from statistics import median_low
from typing import Any, NamedTuple

from common.errors import UsageError
from common.text import Open, encoding_of
from moco.samples.listing import IMAGE_SUFFIXES, suffix_of

TEXT_SUFFIXES = frozenset("txt csv tsv lst list".split())
JSON_SUFFIXES = frozenset("json jsonl ndjson".split())
PATH_HEADS = frozenset(
    "path filepath file filename image imagepath imagename img imgpath name id imageid imageindex".split()
)
SAMPLE_ROWS = 200
_DEEPEST = 6
TAG_SEPARATOR = "|"
NESTED = ">"  # between the keys that lead to a value in nested JSON
_SPACES = " "  # as a separator: a path, then words after its extension
_PATH_THEN_WORDS = re.compile(rf"(.+\.(?:{'|'.join(IMAGE_SUFFIXES)}))(?:\s+(.*))?", re.IGNORECASE)

NamesImage = Callable[[str], bool]


class Row(NamedTuple):
    line: int
    cells: list[str]  # without padding, and without the empty ones at the end


@dataclass(frozen=True)
class Table:
    name: str
    heads: list[str]  # one for each column; all are empty without a header
    rows: Callable[[], Iterator[Row]]
    class_names: Mapping[int, list[str]] = field(default_factory=dict)  # of the columns that are declared as classes
    notes: Sequence[str] = ()

    def sample(self) -> list[list[str]]:
        return [cells + [""] * (len(self.heads) - len(cells)) for _, cells in islice(self.rows(), SAMPLE_ROWS)]


def has_image_suffix(cell: str) -> bool:
    return suffix_of(cell) in IMAGE_SUFFIXES or cell.endswith(".npy")


def plain_head(head: str) -> str:
    return re.sub(r"[^a-z]", "", head.rpartition(NESTED)[2].lower())


def names_of(head: str) -> set[str]:
    """By which a flag may ask for it: a nested key also by itself, or as meta.patient."""
    return {name.casefold() for name in (head, head.replace(NESTED, "."), head.rpartition(NESTED)[2]) if name}


def from_records(name: str, records: Callable[[], Iterable[tuple[int, Mapping[str, Any]]]]) -> Table:
    heads = list(dict.fromkeys(head for _, record in islice(records(), 50 * SAMPLE_ROWS) for head in record))
    return Table(name, heads, lambda: (Row(n, [as_text(record.get(h)) for h in heads]) for n, record in records()))


def as_text(value: Any) -> str:
    if isinstance(value, dict):  # Hugging Face's image without its bytes
        return as_text(value.get("path"))
    if isinstance(value, list):
        return TAG_SEPARATOR.join(filter(None, map(as_text, value)))
    return "" if value is None else str(value).strip()


def from_json(name: str, open_: Open, names_image: NamesImage) -> Table:
    """A record a line, a list of records, or an object from each image to its label or from each class to images."""
    with open_() as file:
        raw = file.read()
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeError:
        raise UsageError(f"{name} is not valid JSON: save it in UTF-8") from None

    def parse(part: str, line: int) -> Any:
        try:
            return json.loads(part)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{name}, line {line + getattr(error, 'lineno', 1) - 1}: not valid JSON") from None

    def as_record(item: Any) -> Mapping[str, Any]:
        if isinstance(item, dict):
            return flattened(item)
        return {str(number): cell for number, cell in enumerate(item if isinstance(item, list) else [item], 1)}

    def lines() -> Iterator[tuple[int, Mapping[str, Any]]]:
        for number, line in enumerate(io.StringIO(text, newline=None), 1):
            if line.strip():
                yield number, as_record(parse(line, number))

    if suffix_of(name) != "json":
        return from_records(name, lines)
    content = parse(text, 1)
    listed = _listed(content, names_image)
    table = from_records(name, lambda: enumerate(map(as_record, listed), 1))
    classes = content.get("classes") if isinstance(content, dict) else None
    if isinstance(classes, list) and "label" in table.heads:
        return replace(table, class_names={table.heads.index("label"): list(map(as_text, classes))})
    return table


def images_in_json(name: str, open_: Open) -> Table:
    """The records under `images`, as COCO's format has them beside others that are not read."""
    with open_() as file:
        content = json.load(file)
    records = content.get("images") if isinstance(content, dict) else None
    listed = [flattened(it) for it in records if isinstance(it, dict)] if isinstance(records, list) else []
    return from_records(name, lambda: enumerate(listed, 1))


def flattened(record: Mapping[str, Any], depth: int = 0) -> dict[str, Any]:
    """Nested objects become columns, and those in a list give lists. Predictions and skipped tasks give none."""
    flat: dict[str, Any] = {}
    for key, value in record.items():
        parts = value if isinstance(value, list) else [value]
        if not parts or not all(isinstance(part, dict) for part in parts) or depth == _DEEPEST:
            flat[key] = value
        elif not key.startswith("predict"):
            for part in (part for part in parts if not part.get("was_cancelled")):
                for inner, cell in flattened(part, depth + 1).items():
                    flat.setdefault(f"{key}{NESTED}{inner}", []).append(cell)
    return flat


def _listed(content: Any, names_image: NamesImage) -> list[Any]:
    if not isinstance(content, dict):
        return content if isinstance(content, list) else []
    if isinstance(content.get("labels"), dict) and any(map(names_image, content["labels"])):
        content = content["labels"]
    lists = {key: items for key, items in content.items() if isinstance(items, list) and items}
    are_words = all(isinstance(items[0], str) for items in lists.values())
    keys = list(islice(content, SAMPLE_ROWS))
    lists_images = are_words and any(names_image(items[0]) for items in lists.values())  # a class's key names a folder
    if any(map(has_image_suffix, keys)) or (any(map(names_image, keys)) and not lists_images):
        return [{"path": key, **(it if isinstance(it, dict) else {"label": it})} for key, it in content.items()]
    if are_words:  # the keys are classes, or splits
        return [{"path": path, "key": key} for key, paths in lists.items() for path in paths]
    return next(iter(lists.values())) if len(lists) == 1 else []


def from_text(name: str, open_: Open, names_image: NamesImage) -> Table:
    """As people and spreadsheets save it: with any usual separator, and perhaps titles, comments and no header."""
    encoding = encoding_of(open_, name)
    with io.TextIOWrapper(open_(), encoding) as text:
        lines = list(islice(text, SAMPLE_ROWS))
    separator = _separator(name, lines, names_image)
    sample = list(_split(name, lines, separator))
    start = next((number for number, row in enumerate(sample) if any(map(names_image, row.cells))), None)
    if start is None:  # ids that can't be checked yet: only a header can say where they begin
        start = next((n + 1 for n, row in enumerate(sample) if PATH_HEADS & set(map(plain_head, row.cells))), 0)
    if not sample[start:]:
        raise UsageError(f"{name} lists no images")
    widths = [len(row.cells) for row in sample[start:]]
    usual = max(width for width in widths if widths.count(width) * 10 >= len(widths) or width == min(widths))
    header = _header([row.cells for row in sample[:start]], usual)
    first_line = sample[start].line
    if len(header) == usual - 1 > 1 and not PATH_HEADS & set(map(plain_head, header)):  # the images' has no head
        header = ["", *header]
    width = max(len(header), median_low(widths)) if header else usual  # columns may have no head, at the end too
    if any(len(cells) == len(header) > 1 and any(map(names_image, cells)) for _, cells in sample[start:]):
        width = len(header)  # so a longer row has a separator in a cell

    def rows() -> Iterator[Row]:
        with io.TextIOWrapper(open_(), encoding) as text:
            for row in _split(name, text, separator):
                if row.line < first_line or row.cells == header:
                    continue
                if len(row.cells) > width and separator == _SPACES and width > 1:  # a last cell with spaces
                    row.cells[width - 1 :] = [" ".join(row.cells[width - 1 :])]
                elif len(row.cells) > width:
                    raise UsageError(
                        f"{name}, line {row.line}: {len(row.cells)} cells, not {width}; quote a cell with a separator"
                    )
                yield row

    heads = header + [""] * (width - len(header))
    if heads == ["", ""] and (word := re.search("split|partition", name.rpartition("/")[2])):
        heads[1] = word[0]  # the table's name says what its one column holds
    return Table(name, heads, rows, notes=encoding_notes(name, open_, encoding))


def encoding_notes(name: str, open_: Open, encoding: str) -> list[str]:
    """Nothing tells Windows-1252 for sure from other code pages, but its languages' words are mostly ASCII."""
    if encoding.lower().startswith("utf"):
        return []
    with io.TextIOWrapper(open_(), encoding) as text:
        words = {word for line in text if not line.isascii() for word in re.split(r"[,;\t\n /]", line)}
    odd = sorted(word for word in words if not word.isascii())
    letters = "".join(word for word in odd if len(word) > 1)
    if 2 * sum(map(str.isascii, letters)) < len(letters):
        raise UsageError(f"{name} is not UTF-8, and would read as {odd[0]!r} in {encoding}: save it as CSV in UTF-8")
    return [
        f"{name} is not UTF-8, and is read as {encoding}, as in {word!r}; if that is wrong, save it as UTF-8"
        for word in odd[:1]
    ]


def _header(above: Sequence[list[str]], width: int) -> list[str]:
    """Among the rows above the first image. A title is narrower, and a row whose image is missing has numbers."""
    if known := [cells for cells in above if PATH_HEADS & set(map(plain_head, cells))]:
        return known[-1]
    wide = [cells for cells in above if len(cells) >= max(2, width - 1) and not any(map(has_image_suffix, cells))]
    return next((cells for cells in wide if len(cells) < width or not cells[0][:1].isdigit()), [])


def _words(line: str) -> list[str]:
    match = _PATH_THEN_WORDS.fullmatch(line)
    return [match[1], *(match[2] or "").split()] if match else line.split()


def _split(name: str, lines: Iterable[str], separator: str) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter="\t" if separator == _SPACES else separator, skipinitialspace=True)
    begin = 1
    try:
        for raw in reader:
            if reader.line_num > begin:
                _check_quotes(name, begin, raw, separator)
            cells = [cell.strip() for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            if separator == _SPACES and len(cells) == 1:
                cells = _words(cells[0])
            is_comment = cells and cells[0].startswith(("#", "```")) and not any(map(has_image_suffix, cells))
            if cells and not is_comment and cells != ["\x1a"]:
                yield Row(begin, cells)
            begin = reader.line_num + 1
    except (csv.Error, UnicodeError) as error:
        raise UsageError(f"{name}, line {begin}: {error}; is a quote there never closed?") from None


def _check_quotes(name: str, line: int, cells: list[str], separator: str) -> None:
    """A cell may have several lines, but not lines that are rows."""
    for swallowed in (text for cell in cells for text in cell.splitlines()[1:]):
        pieces = [piece.strip(' "') for piece in swallowed.split(separator)]
        if any(map(has_image_suffix, pieces)) or (separator != _SPACES and len(pieces) >= max(2, len(cells))):
            raise UsageError(f"{name}, line {line}: a quote is not closed, and takes in the rows after it")


def _separator(name: str, lines: list[str], names_image: NamesImage) -> str:
    """The one that sets images apart in the most rows, and then splits the most rows."""

    def split(separator: str) -> list[list[str]]:
        return [row.cells for line in lines for row in _split(name, [line], separator)]

    def score(separator: str) -> tuple[int, int, bool]:
        rows = split(separator)
        naming = [cells for cells in rows if any(map(names_image, cells))]
        return len(naming), sum(len(cells) > 1 for cells in naming or rows), separator != _SPACES

    best = max(("\t", ",", ";", "|", _SPACES), key=score)
    rows = [cells for cells in split(best) if any(map(has_image_suffix, cells))]
    # Bare paths with a comma in them are not two columns.
    is_whole = all(has_image_suffix(best.join(cells)) for cells in rows) and any(len(cells) == 1 for cells in rows)
    return _SPACES if is_whole and any(len(cells) > 1 for cells in rows) else best
