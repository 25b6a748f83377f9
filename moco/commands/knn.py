"""`moco knn`: classify the validation images by their nearest training images."""

from common import dist
from common.options import Given
from moco.commands.encoder import Asked
from moco.commands.table import KnnOptions
from moco.data.account import labelled_images
from moco.data.dataset import sample
from moco.evaluate.knn import knn_top1
from moco.evaluate.scores import wilson_interval


def run(given: Given) -> None:
    asked = Asked.of(KnnOptions, given)
    options = asked.options()
    with asked.open() as (backbone, extractor, data):
        labelled = labelled_images(data, options)
        bank = extractor.extract(backbone, sample(labelled.train, options.knn_images, "kNN"), "training images")
        queries = extractor.extract(backbone, labelled.val, "validation")
    top1, count = knn_top1(bank, queries, data.dataset, options.knn_k, options.knn_t), len(queries.indices)
    low, high = wilson_interval(top1, count)
    dist.rank_zero_info(f"kNN top-1 {top1:.2f} on {count:,} images (95% interval {low:.1f} to {high:.1f})")
