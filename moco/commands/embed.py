"""`moco embed`: each image's features, written as they are made, so that any number of images fits in memory."""

import shutil
import tempfile
import zipfile
from collections.abc import Iterable
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

import numpy as np

from common import dist
from common.errors import UsageError
from common.options import Given
from common.text import csv_rows
from moco.commands import outputs
from moco.commands.encoder import Asked
from moco.commands.table import EmbedOptions
from moco.evaluate.features import Features
from moco.samples.table import Samples, Split

_SPLITS = np.array([part.name.lower() for part in Split])


def run(given: Given) -> None:
    asked = Asked.of(EmbedOptions, given)
    options = asked.settings().options
    output = Path(options.output)
    write = {".npz": _write_npz, ".csv": _write_csv}.get(output.suffix.lower())
    if write is None:
        raise UsageError(f"-o {output}: the name must end in .npz or .csv")
    if options.patches and write is not _write_npz:
        raise UsageError(f"-o {output}: patches need an .npz file")
    outputs.check(options, [output], asked.inputs())
    with asked.open() as (backbone, extractor, data):
        batches = extractor.stream(backbone, np.arange(len(data.samples.source)), "embedding")
        if dist.rank() != 0:
            sum(1 for _ in batches)  # every rank does its share, and rank 0 writes
            return
        with outputs.creating(options, output) as partial:
            write(partial, batches, data.samples)
    skipped = len(extractor.skipped.known)
    but = f", {skipped:,} skipped" if skipped else ""
    dist.rank_zero_info(f"wrote {output}: {len(data.samples.source) - skipped:,} images{but}")


def _write_npz(path: Path, batches: Iterable[Features], samples: Samples) -> None:
    """An array's header holds its length, which is known only at the end, so the rows wait in a file."""
    with ExitStack() as stack, zipfile.ZipFile(path, "w") as archive:
        waiting = {
            name: stack.enter_context(tempfile.TemporaryFile(dir=path.parent)) for name in ("features", "patches")
        }
        parts, shapes = [], {}
        for batch in batches:
            parts.append(batch.indices)
            for name, values in {"features": batch.pooled, "patches": batch.patches}.items():
                if values is not None:
                    waiting[name].write(values.float().contiguous().cpu().numpy().data)
                    shapes[name] = tuple(values.shape[1:])
        indices = np.concatenate(parts)
        for name, shape in shapes.items():
            waiting[name].seek(0)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                header = {"descr": np.dtype(np.float32).str, "fortran_order": False, "shape": (len(indices), *shape)}
                np.lib.format.write_array_header_1_0(member, header)
                shutil.copyfileobj(waiting[name], member)
        others = {
            "paths": np.array([samples.source.name(index) for index in indices.tolist()], str),
            "labels": samples.labels[indices],
            "classes": np.array(samples.classes, str),
            "splits": _SPLITS[samples.splits[indices]],
        }
        if (tags := samples.tags) is not None:
            others |= {"tags": tags.of(indices), "tag_names": np.array(tags.names, str)}
        for name, array in others.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def _write_csv(path: Path, batches: Iterable[Features], samples: Samples) -> None:
    first = next(batches := iter(batches))
    with csv_rows(
        path, ["path", "label", "split", *(f"f{column}" for column in range(first.pooled.shape[1]))]
    ) as write:
        for batch in chain([first], batches):
            for index, values in zip(batch.indices.tolist(), batch.pooled.float().cpu().numpy(), strict=True):
                write([samples.source.name(index), samples.label_name(index), _SPLITS[samples.splits[index]], *values])
