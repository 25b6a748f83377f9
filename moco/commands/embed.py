"""`moco embed`: each image's features, written as they are made, so that any number of images fits in memory."""

import csv
import shutil
import tempfile
import zipfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from common import dist
from common.errors import UsageError
from common.files import creating
from common.options import Given
from moco.commands.encoder import load_backbone, open_extractor
from moco.commands.table import EmbedOptions
from moco.data.dataset import NO_LABEL, Dataset, Part
from moco.evaluate.features import Features

_SPLITS = np.array([part.name.lower() for part in Part])


def run(given: Given) -> None:
    backbone, options = load_backbone(EmbedOptions, given)
    output = Path(options.output)
    write = {".npz": _write_npz, ".csv": _write_csv}.get(output.suffix.lower())
    if write is None:
        raise UsageError(f"-o {output}: the name must end in .npz or .csv")
    if options.data and output.exists() and Path(options.data).exists() and output.samefile(options.data):
        raise UsageError(f"-o {output} would overwrite the data")
    with open_extractor(backbone, options) as (extractor, data):
        batches = extractor.stream(backbone, np.arange(len(data.dataset.source)), "embedding")
        if dist.rank() != 0:
            sum(1 for _ in batches)  # every rank does its share, and rank 0 writes
            return
        with creating(output) as partial:
            write(partial, batches, data.dataset)
    skipped = len(extractor.skipped.known)
    but = f", {skipped:,} skipped" if skipped else ""
    dist.rank_zero_info(f"wrote {output}: {len(data.dataset.source) - skipped:,} images{but}")


def _write_npz(path: Path, batches: Iterable[Features], dataset: Dataset) -> None:
    """An array's header holds its length, which is known only at the end, so the rows wait in a file."""
    with tempfile.TemporaryFile(dir=path.parent) as rows, zipfile.ZipFile(path, "w") as archive:
        parts, width = [], 0
        for batch in batches:
            rows.write(batch.values.float().cpu().numpy().tobytes())
            parts.append(batch.indices)
            width = batch.values.shape[1]
        indices = np.concatenate(parts)
        rows.seek(0)
        with archive.open("features.npy", "w", force_zip64=True) as member:
            header = {"descr": np.dtype(np.float32).str, "fortran_order": False, "shape": (len(indices), width)}
            np.lib.format.write_array_header_1_0(member, header)
            shutil.copyfileobj(rows, member)
        others = {
            "paths": np.array([dataset.source.name(index) for index in indices.tolist()], str),
            "labels": dataset.labels[indices],
            "classes": np.array(dataset.classes, str),
            "splits": _SPLITS[dataset.parts[indices]],
        }
        for name, values in others.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, values, allow_pickle=False)


def _write_csv(path: Path, batches: Iterable[Features], dataset: Dataset) -> None:
    # The byte-order mark makes Excel read UTF-8; pandas skips it.
    with path.open("w", newline="", encoding="utf-8-sig", errors="backslashreplace") as file:
        writer = csv.writer(file)
        for number, batch in enumerate(batches):
            if number == 0:
                writer.writerow(["path", "label", "split", *(f"f{column}" for column in range(batch.values.shape[1]))])
            for index, values in zip(batch.indices.tolist(), batch.values.tolist(), strict=True):
                label = "" if dataset.labels[index] == NO_LABEL else dataset.classes[dataset.labels[index]]
                texts = [_as_text(dataset.source.name(index)), _as_text(label), _SPLITS[dataset.parts[index]]]
                writer.writerow([*texts, *(f"{value:.9g}" for value in values)])


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    return "'" + cell if cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r", "\n")) else cell
