"""Parquet files as Hugging Face stores images. A row can't be read alone, so the images are copied out once."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from common.errors import UsageError
from common.extras import require
from moco.data.dataset import NO_LABEL, Part
from moco.data.layouts.files import Packing, stamp
from moco.data.layouts.first_release import tree
from moco.data.layouts.first_release.builder import IndexBuilder, sorted_classes
from moco.data.layouts.index import Index

_LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "category", "target")


def index(root: Path, files: Sequence[str], spill: Path) -> Index:
    arrow, parquet = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet")
    builder, names = IndexBuilder(), list[str]()
    with spill.open("wb") as out:
        for file in files:
            part = tree.part_in_file_name(file) or Part.TRAIN
            try:
                table = parquet.ParquetFile(root / file)
                image, label, names = _columns(root / file, table.schema_arrow)
                batches = table.iter_batches(256, columns=[image, label] if label else [image])
                for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
                    cell, value = row[image], row.get(label)
                    content = (cell["bytes"] if isinstance(cell, dict) else cell) or b""
                    known = isinstance(value, int) and 0 <= value < len(names)
                    text = names[value] if known else None if value in (None, NO_LABEL) else str(value)
                    builder.add(f"{file}[{number}]", (part, text), len(content), (0, out.tell(), Packing.PLAIN))
                    out.write(content)
            except arrow.ArrowException as error:
                raise UsageError(f"{root / file} is not a readable Parquet file ({error})") from None
    if not len(builder):
        raise UsageError(f"no images in {root / files[0]}")
    meanings: list[tuple[Part, str | None]] = list(builder.groups)  # type: ignore[arg-type]
    classes = sorted_classes(meanings, as_numbers=True)
    classes = list(dict.fromkeys(names)) if set(classes) <= set(names) else classes
    found = builder.build(root, meanings, classes, [str(spill)])
    found.stamps = [stamp(root / file) for file in files]
    return found


def _columns(path: Path, schema: Any) -> tuple[str, str | None, list[str]]:
    """The image column, the label column, and the class names that Hugging Face keeps in the metadata."""
    images = [column.name for column in schema if "binary" in str(column.type)]
    if not images:
        raise UsageError(f"{path} has no column of image bytes; its columns are {', '.join(schema.names)}")
    label = next((name for wanted in _LABEL_COLUMNS for name in schema.names if name.lower() == wanted), None)
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    return images[0], label, features.get(label, {}).get("names", [])
