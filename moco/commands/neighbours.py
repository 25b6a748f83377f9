"""`moco neighbours`: a picture of some images, each beside the ones that the backbone finds most alike."""

from pathlib import Path

from PIL import Image

from common import dist
from common.files import check_output, creating
from common.options import Given
from moco.commands.encoder import Asked
from moco.commands.table import NeighboursOptions
from moco.data.dataset import sample
from moco.evaluate.pictures import neighbour_sheet


def run(given: Given) -> None:
    asked = Asked.of(NeighboursOptions, given)
    options = asked.options()
    check_output(options.output, options.data)
    with asked.open() as (backbone, extractor, data):
        features = extractor.extract(backbone, sample(data.dataset.train, options.knn_images, "kNN"), "embedding")
        picture = neighbour_sheet(features, data.dataset, extractor.feed.store, options.queries, options.neighbours)
    if dist.rank() == 0:
        with creating(Path(options.output)) as partial:
            Image.fromarray(picture).save(partial, "PNG")
    key = "; green shares its query's class, and red does not" if data.dataset.labelled else ""
    dist.rank_zero_info(f"wrote {options.output}: queries on the left{key}")
