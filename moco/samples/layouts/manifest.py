"""The table of samples as a CSV file, which reads back as the same data."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

import numpy as np

from common.text import csv_rows
from moco.samples.layouts.cells import as_labels, as_path, is_folder_of, read_cells
from moco.samples.layouts.column import Column
from moco.samples.table import NO_LABEL, Samples, Split

INSIDE = "::"  # between the data's path and the name of an image that is no file of its own


def write_manifest(path: Path, samples: Samples, data: str) -> None:
    """Tags get a column each, so that an image with none differs from one without labels."""
    tags = samples.tags
    groups = samples.groups
    plain_classes = _read_back(samples.classes)
    plain_groups = _read_back(samples.group_names)
    marks = ["number", "chosen"] if samples.provenance.has_chosen_labels else []  # as `moco select` marks its table
    with csv_rows(path, ["path", *(tags.names if tags else ["label"]), "split", "group", *marks]) as write:
        for index in range(len(samples.source)):
            place = _place(samples, index, data)
            if tags is None:
                labels: list[object] = [_cell(samples.label_name(index), place, plain_classes)]
            else:
                is_labelled = tags.set_of[index] != NO_LABEL
                labels = [int(has) if is_labelled else "" for has in tags.of(np.array([index]))[0]]
            group = "" if groups is None or groups[index] < 0 else samples.group_names[groups[index]]
            row = [place, *labels, Split(samples.splits[index]).name.lower(), _cell(group, place, plain_groups)]
            write([*row, index + 1, "by select"] if marks else row)


def _read_back(names: Sequence[str]) -> bool:
    """NA would be read as no label, a|b as tags, and 1.0 as 1."""
    return all(map(_is_tidy, names)) and as_labels(read_cells(Column.of(names))).values == list(names)


def _is_tidy(text: str) -> bool:
    return text.isprintable() and text == text.strip() and not text.startswith(("'", '"'))


def _cell(name: str, place: str, is_plain: bool) -> str:
    if not name or is_plain or (_is_tidy(name) and is_folder_of(name, as_path(place))):
        return name
    return json.dumps(name, ensure_ascii=not name.isprintable())


def _place(samples: Samples, index: int, data: str) -> str:
    origin = samples.origin or os.path.abspath(os.path.expanduser(data))
    place = samples.source.file(index) or f"{origin}{INSIDE}{samples.source.name(index)}"
    is_plain = _is_tidy(place) and as_path(place) == place.replace(os.sep, "/")
    return place if is_plain else f"file://{quote(os.fsencode(place), safe='/:')}"
