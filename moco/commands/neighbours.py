"""`moco neighbours`: a picture of some images, each beside the ones that the backbone finds most alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from common import dist
from common.files import creating
from common.options import option
from moco.commands.encoder import EncoderOptions, load_backbone, open_extractor
from moco.commands.frame import run_command
from moco.data.dataset import sample
from moco.data.opening import check_output
from moco.evaluate.pictures import neighbour_sheet


@dataclass(frozen=True)
class NeighboursOptions(EncoderOptions):
    """the picture"""

    output: str = option("neighbours.png", "a PNG file", "-o")
    queries: int = option(10, "rows", low=1)
    neighbours: int = option(8, "images beside each query", "-k", low=1)
    knn_images: int = option(50_000, "images to look among, at most", low=2)


def main(argv: Sequence[str] | None = None, prog: str | None = None) -> int:
    return run_command(neighbours, NeighboursOptions, argv, prog, "Draw images beside their nearest neighbours.")


def neighbours(given: Mapping[str, Any]) -> None:
    backbone, options = load_backbone(NeighboursOptions, given)
    check_output(options.output, options.data)
    with open_extractor(backbone, options) as (extractor, data):
        features = extractor.extract(backbone, sample(data.dataset.train, options.knn_images, "kNN"), "embedding")
        picture = neighbour_sheet(features, data.dataset, extractor.feed.store, options.queries, options.neighbours)
    if dist.rank() == 0:
        with creating(Path(options.output)) as partial:
            Image.fromarray(picture).save(partial, "PNG")
    key = "; green shares its query's class, and red does not" * (data.dataset.labelled is not None)
    dist.rank_zero_info(f"wrote {options.output}: queries on the left{key}")
