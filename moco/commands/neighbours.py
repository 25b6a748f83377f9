"""`moco neighbours`: a picture of some images, each beside the ones that the backbone finds most alike."""

from typing import Any

import numpy as np
from PIL import Image

from common import dist
from common.errors import UsageError
from common.options import Given
from common.seeded import sample
from moco.commands import outputs
from moco.commands.encoder import Asked
from moco.commands.table import NeighboursOptions
from moco.evaluate.features import Extractor
from moco.evaluate.pictures import Shown, neighbour_sheet, spread_queries
from moco.images.skipped import Skipped
from moco.samples.data import open_data
from moco.samples.layouts import of_files
from moco.samples.split import has_classes

_MOST_PICTURES = 5000


def run(given: Given) -> None:
    asked = Asked.of(NeighboursOptions, given)
    options = asked.settings().options
    if (count := (len(options.query) or options.queries) * (1 + options.neighbours)) > _MOST_PICTURES:
        raise UsageError(f"--queries and -k ask for {count:,} pictures, and a sheet holds at most {_MOST_PICTURES:,}")
    outputs.check_outside(options.output, options.data)
    outputs.check(options, [options.output], asked.inputs(*options.query))
    outputs.check_suffix(options.output, ".png")
    own = of_files(options.query) if options.query else None
    backbone: Any
    with asked.open(trains=True) as (backbone, extractor, data):
        features = extractor.extract(backbone, sample(data.samples.train, options.knn_images, "kNN"), "embedding")
        bank = Shown(features, data.samples, extractor.feed.store)
        if own is None:
            picture = neighbour_sheet(spread_queries(bank, options.queries), bank, options.neighbours)
        else:
            settings = asked.settings(data.facts)
            with open_data(settings, own, trains=False).feed(settings, quiet=True) as feed:
                theirs = Extractor(feed, Skipped(own.source, 1), options.batch_size)
                queries = theirs.extract(backbone.uncached(), np.arange(len(own.source)), "queries")
                picture = neighbour_sheet(Shown(queries, own, feed.store), bank, options.neighbours)
    if dist.rank() == 0:
        with outputs.creating(options, options.output) as partial:
            Image.fromarray(picture).save(partial, "PNG")
    key = "; green shares its query's class, and red does not" if has_classes(data.samples) and own is None else ""
    dist.rank_zero_info(f"wrote {options.output}: queries on the left{key}")
