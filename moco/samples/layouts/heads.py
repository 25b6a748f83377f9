"""What a table's heads say of its columns, and how a message names them."""

import re

from moco.samples.layouts.cells import (
    is_binary,
    value_of,
)
from moco.samples.layouts.column import Column
from moco.samples.layouts.groups import INDIVIDUAL_WORDS
from moco.samples.layouts.tables import PATH_HEADS, Table, plain_head
from moco.samples.seen import GROUP_WORDS

LABEL_HEADS = tuple(
    "label labels class classname category target labelname finelabel classid categoryid tags findinglabels "
    "species diagnosis dx breed choice choices".split()
)
GROUP_HEADS = tuple(word + id_ for word in GROUP_WORDS for id_ in ("id", "no", "number", "name", ""))
GROUP_HEADS += ("caseid", "studyid")
PREDICTED = re.compile(r"pred(iction|icted)?s?(class|label)?")
# They describe the file, or a place in it or on the earth.
NO_CLASS = re.compile(
    r"[xyzwh](min|max)?|(min|max)[xy]|width|height|left|top|right|bottom|bbox|size|lat(itude)?|lon(g|gitude)?|"
    r"index|id|unnamed|k?fold|age|date|time|confidence|score|text|caption|url|licen[sc]e|author|chosen"
)


def title_of(table: Table, number: int) -> str:
    return table.heads[number] or f"column {number + 1}"


def place_of(table: Table, number: int, value: str) -> str:
    cells = ((row.line, cell) for row in table.rows() for cell in row.cells[number : number + 1])
    lines = (line for line, cell in cells if value in (cell, value_of(cell)))
    return f"{table.name}, line {next(lines)}"


def has_predictions(table: Table) -> bool:
    return any(PREDICTED.fullmatch(plain_head(head)) for head in table.heads)


def is_id_head(head: str) -> bool:
    plain = plain_head(head)
    names_an_id = plain.endswith("id") or plain in (*INDIVIDUAL_WORDS, "mrn")
    return names_an_id and plain not in (*LABEL_HEADS, *PATH_HEADS, "id")


def may_be_ids(table: Table, number: int, column: Column[str]) -> bool:
    """Other labels and measurements tell the class too."""
    head = plain_head(table.heads[number])
    is_a_label = head.removesuffix("id").removesuffix("name").endswith(LABEL_HEADS)
    is_measured = bool(NO_CLASS.fullmatch(head)) and head not in ("id", "date", "author")
    return not (is_a_label or is_measured or is_binary(column))
