"""`moco predict` with a probe of masks: a mask for each image, and a table of the classes' areas."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from common import dist
from common.errors import RunError, UsageError
from common.text import counted, csv_rows
from moco.checkpoints.weights import Weights
from moco.commands import outputs
from moco.commands.table import PredictOptions
from moco.config.resolve import GIVEN, Settings
from moco.evaluate.segmenter import Segmenter
from moco.images.masks import save_prediction
from moco.images.skipped import Skipped
from moco.samples.data import Data
from moco.samples.files import decoded

_FOLDER, _AREAS = "predicted", "areas.csv"


def masks(probe: Weights, data: Data, settings: Settings[PredictOptions], custom: Any) -> Iterator[dict[str, Any]]:
    """A row for each image, whose `mask` is a Pillow image. Every rank gets them all."""
    if settings.options.least_sure:
        raise UsageError("--least-sure goes with a probe of classes; moco select chooses images for any weights")
    segmenter, source = Segmenter(probe, settings.spec, custom), data.samples.source
    tiler, skipped = segmenter.tiler(data.decoder(settings), settings.options.precision), Skipped(source, 1)
    heads, images = [f"pixels of {name}" for name in segmenter.names], iter(range(len(source)))
    for found in tiler.pixels(skipped, np.arange(len(source)), "predicting"):
        mine = [tiler.classify(pixels, segmenter.head.weight, segmenter.head.bias) for _, pixels in found]
        for its, image in zip(dist.all_gather_objects(mine), images, strict=False):
            row = {"path": source.name(image), "mask": None, **dict.fromkeys(heads), "error": ""}
            if not its:
                yield row | {"error": skipped.known[image].removeprefix(f"{row['path']}: ")}
                continue
            areas = np.bincount(its[0].ravel(), minlength=len(heads)).tolist()
            yield row | {"mask": segmenter.legend.picture(its[0]), **dict(zip(heads, areas, strict=True))}


def write_masks(
    rows: Iterator[dict[str, Any]], data: Data, settings: Settings[PredictOptions], inputs: list[Any]
) -> None:
    options = settings.options
    folder = Path(options.output if settings.origins["output"] in GIVEN else _FOLDER)
    if folder.is_file() or folder.suffix.lower() == ".csv":
        raise UsageError(f"-o {folder}: masks go into a folder")
    outputs.check_outside(str(folder), options.data)
    names = _file_names(list(decoded(data.samples.names())))
    sources = map(data.samples.source.file, range(len(names)))
    outputs.check(options, [folder / name for name in (*names, _AREAS)], [*inputs, *sources])
    table = []
    for row, name in zip(rows, names, strict=True):
        if row["mask"] is not None and dist.rank() == 0:
            with outputs.creating(options, folder / name) as partial:
                save_prediction(row["mask"], partial)
        table.append(row | {"mask": "" if row["mask"] is None else name})
    if (failed := sum(bool(row["error"]) for row in table)) == len(table):
        raise RunError(f"none of the images can be read: {table[0]['path']}: {table[0]['error']}")
    if dist.rank() == 0:
        with outputs.creating(options, folder / _AREAS) as partial, csv_rows(partial, list(table[0])) as write:
            for row in table:
                write(row.values())
    but = f"; {counted(failed, 'image')} can't be read" if failed else ""
    dist.rank_zero_info(f"wrote {counted(len(table) - failed, 'mask')} into {folder}, with {_AREAS}{but}")


def _file_names(names: list[str]) -> list[str]:
    """Each image's own path, kept inside the folder. a.jpg and a.png get a.jpg.png and a.png.png."""
    paths = [PurePosixPath(*(part for part in name.split("/") if part not in ("", ".", ".."))) for name in names]
    stems = Counter(path.with_suffix("") for path in paths)
    return [f"{path.with_suffix('') if stems[path.with_suffix('')] == 1 else path}.png" for path in paths]
