"""Parquet files, as Hugging Face writes them: tables of paths, or tables that hold the images themselves."""

import io
import json
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeGuard
from urllib.parse import unquote

import pyarrow as pa

from common.text import Open, opener
from moco.samples.layouts.masks import is_mask_name
from moco.samples.layouts.tables import NESTED, Row, Table, as_text, plain_head
from moco.samples.listing import embedded_files, is_image, parquet_file

_TRIED = 16
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def _features(file: Any) -> dict[str, Any]:
    metadata = file.schema_arrow.metadata or {}
    return dict(json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features", {}))


def _embedded(file: Any) -> dict[str, list[bytes]]:
    """The columns that hold bytes, each with the first that it has."""
    binary = [column.name for column in file.schema_arrow if "binary" in str(column.type)]
    firsts = {name: [*islice(filter(_is_bytes, embedded_files(file, name)), _TRIED)] for name in binary}
    return {name: contents for name, contents in firsts.items() if contents}


def _is_bytes(cell: Any) -> TypeGuard[bytes]:
    return isinstance(cell, bytes)


def image_columns(path: Path) -> list[str]:
    """Those that the schema declares as images, or else that hold some; with those of masks last."""
    with parquet_file(str(path), opener(path)) as file:
        embedded = _embedded(file)
        schema = file.schema_arrow
        features = _features(file)

    def is_declared(name: str) -> bool:
        if isinstance(feature := features.get(name), dict):
            return feature.get("_type") == "Image"
        return bool(pa.types.is_struct(schema.field(name).type))

    def holds_images(name: str) -> bool:
        openers = (partial(io.BytesIO, content) for content in embedded[name])
        return plain_head(name) in ("image", "img") or any(is_image(f".{name}", open_) for open_ in openers)

    return sorted([*filter(is_declared, embedded)] or filter(holds_images, embedded), key=is_mask_name)


def stored_paths(path: Path, column: str) -> list[str | None]:
    """Hugging Face keeps each image's original path beside its bytes."""
    with parquet_file(str(path), opener(path)) as file:
        kind = file.schema_arrow.field(column).type
        if not pa.types.is_struct(kind) or kind.get_field_index("path") < 0:
            return [None] * int(file.metadata.num_rows)
        return [cell and cell["path"] for cell in file.read([f"{column}.path"]).column(0).to_pylist()]


def partitions_in(name: str) -> dict[str, str]:
    """A folder such as patient=7 is a column of the files below it, as pyarrow and Spark write them."""
    pairs = (folder.split("=", 1) for folder in name.split("/")[:-1] if "=" in folder)
    return {head: "" if value == _NULL_PARTITION else unquote(value) for head, value in pairs}


def table(name: str, open_: Open) -> Table:
    """Without the columns that hold files, and with those that its folders stand for."""
    partitions = partitions_in(name)
    with parquet_file(name, open_) as file:
        embedded = _embedded(file)
        heads = [head for head in file.schema_arrow.names if head not in embedded]
        nested = [(head, key) for head in heads for key in _plain_fields(file.schema_arrow.field(head).type)]
        partitions = {head: value for head, value in partitions.items() if head not in heads}
        features = _features(file)
        count = file.metadata.num_rows

    def rows() -> Iterator[Row]:
        with parquet_file(name, open_) as file:
            batches = file.iter_batches(4096, columns=heads)
            records = (record for batch in batches for record in batch.to_pylist()) if heads else [{}] * count
            for line, record in enumerate(records, 1):
                cells = [*(record[head] for head in heads), *((record[head] or {}).get(key) for head, key in nested)]
                yield Row(line, [*map(as_text, cells), *partitions.values()])

    declared = {number: _class_names(features.get(head)) for number, head in enumerate(heads)}
    all_heads = [*heads, *map(NESTED.join, nested), *partitions]
    return Table(name, all_heads, rows, {number: names for number, names in declared.items() if names})


def _plain_fields(kind: pa.DataType) -> list[str]:
    """Of a struct. Its path is the cell itself, and its lists describe boxes and the like, not the image."""
    fields = kind if pa.types.is_struct(kind) else []
    return [one.name for one in fields if not pa.types.is_nested(one.type) and one.name not in ("path", "bytes")]


def _class_names(feature: Any) -> list[str]:
    """Of a ClassLabel, or of a list of them."""
    if isinstance(feature, list):
        return _class_names(feature[0])
    return (feature.get("names") or _class_names(feature.get("feature"))) if isinstance(feature, dict) else []
