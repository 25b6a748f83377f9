"""Parquet files, as Hugging Face writes them: tables of paths, or tables that hold the images themselves."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from common.text import Open, opener
from moco.samples.layouts.masks import is_mask_name
from moco.samples.layouts.tables import Row, Table, as_text
from moco.samples.listing import embedded_files, parquet_file


def _embedded(file: Any) -> list[str]:
    """The columns that hold files, with those of masks last."""
    binary = [column.name for column in file.schema_arrow if "binary" in str(column.type)]
    return sorted(
        (name for name in binary if isinstance(next(embedded_files(file, name), None), bytes)), key=is_mask_name
    )


def image_columns(path: Path) -> list[str]:
    with parquet_file(str(path), opener(path)) as file:
        return _embedded(file)


def table(name: str, open_: Open) -> Table:
    """Without the columns that hold files."""
    with parquet_file(name, open_) as file:
        embedded = _embedded(file)
        heads = [head for head in file.schema_arrow.names if head not in embedded]
        metadata = file.schema_arrow.metadata or {}
        count = file.metadata.num_rows
    features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features", {})

    def rows() -> Iterator[Row]:
        with parquet_file(name, open_) as file:
            batches = file.iter_batches(4096, columns=heads)
            records = (record for batch in batches for record in batch.to_pylist()) if heads else [{}] * count
            yield from (Row(line, [as_text(record[h]) for h in heads]) for line, record in enumerate(records, 1))

    declared = {number: _class_names(features.get(head)) for number, head in enumerate(heads)}
    return Table(name, heads, rows, {number: names for number, names in declared.items() if names})


def _class_names(feature: Any) -> list[str]:
    """Of a ClassLabel, or of a list of them."""
    if isinstance(feature, list):
        return _class_names(feature[0])
    return (feature.get("names") or _class_names(feature.get("feature"))) if isinstance(feature, dict) else []
