"""The table of samples as a CSV file, which reads back as the same data."""

import os
from pathlib import Path

import numpy as np

from common.text import csv_rows
from moco.samples.table import NO_LABEL, Samples, Split

INSIDE = "::"  # between the data's path and the name of an image that is no file of its own


def write_manifest(path: Path, samples: Samples, data: str) -> None:
    """Tags get a column each, so that an image with none differs from one without labels."""
    tags = samples.tags
    groups = samples.groups
    with csv_rows(path, ["path", *(tags.names if tags else ["label"]), "split", "group"]) as write:
        for index in range(len(samples.source)):
            if tags is None:
                labels: list[object] = [samples.label_name(index)]
            else:
                is_labelled = tags.set_of[index] != NO_LABEL
                labels = [int(has) if is_labelled else "" for has in tags.of(np.array([index]))[0]]
            group = "" if groups is None or groups[index] < 0 else samples.group_names[groups[index]]
            write([_place(samples, index, data), *labels, Split(samples.splits[index]).name.lower(), group])


def _place(samples: Samples, index: int, data: str) -> str:
    file = samples.source.file(index)
    return file or f"{samples.origin or os.path.abspath(os.path.expanduser(data))}{INSIDE}{samples.source.name(index)}"
