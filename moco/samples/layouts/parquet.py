"""Parquet files, as Hugging Face writes them: tables of paths, or tables that hold the images themselves."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from common.errors import UsageError
from common.extras import require
from common.text import Open, opener
from moco.samples.layouts.masks import is_mask_name
from moco.samples.layouts.tables import Row, Table, as_text


@contextmanager
def _opened(name: str, open_: Open) -> Iterator[Any]:
    arrow, parquet = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet")
    try:
        with open_() as file:
            yield parquet.ParquetFile(file)
    except arrow.ArrowException as error:
        raise UsageError(f"{name} is not a readable Parquet file ({error})") from None


def _cells(file: Any, column: str) -> Iterator[bytes | None]:
    for batch in file.iter_batches(256, columns=[column]):
        yield from (cell.get("bytes") if isinstance(cell, dict) else cell for cell in batch.column(0).to_pylist())


def _embedded(file: Any) -> list[str]:
    """The columns that hold files, with those of masks last."""
    binary = [column.name for column in file.schema_arrow if "binary" in str(column.type)]
    return sorted((name for name in binary if isinstance(next(_cells(file, name), None), bytes)), key=is_mask_name)


def image_columns(path: Path) -> list[str]:
    with _opened(str(path), opener(path)) as file:
        return _embedded(file)


def images(path: Path, column: str) -> Iterator[bytes]:
    with _opened(str(path), opener(path)) as file:
        yield from (content or b"" for content in _cells(file, column))


def table(name: str, open_: Open) -> Table:
    """Without the columns that hold files."""
    with _opened(name, open_) as file:
        embedded, metadata = _embedded(file), file.schema_arrow.metadata or {}
        heads, count = [head for head in file.schema_arrow.names if head not in embedded], file.metadata.num_rows
    features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features", {})

    def rows() -> Iterator[Row]:
        with _opened(name, open_) as file:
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
