"""`moco knn`: classify the validation images by their nearest training images."""

from common import dist
from common.errors import UsageError
from common.options import Given
from common.seeded import sample
from moco.commands.encoder import Asked
from moco.commands.table import KnnOptions
from moco.evaluate.knn import knn_hits
from moco.evaluate.scores import repetition, wilson_interval
from moco.lincls.division import check_labels, divide, taught_the_backbone


def run(given: Given) -> None:
    asked = Asked.of(KnnOptions, given)
    options = asked.options()
    with asked.open() as (backbone, extractor, data):
        if data.samples.tags is not None:
            raise UsageError(
                "kNN needs one class for each image, and these have tags: use moco lincls --cache-features"
            )
        check_labels(data.samples, options)
        parts = divide(data, asked.options(data.facts), holds_out=True, before=taught_the_backbone(asked.weights))
        bank = extractor.extract(backbone, sample(parts.train, options.knn_images, "kNN"), "training images")
        queries = extractor.extract(backbone, parts.val, "validation")
    hits = knn_hits(bank, queries, data.samples, options.knn_k, options.knn_t)
    top1, count = 100 * float(hits.mean()), len(hits)
    low, high = wilson_interval(top1, count / repetition(hits, parts.sets[queries.indices]))
    dist.rank_zero_info(f"kNN top-1 {top1:.2f} on {count:,} images (95% interval {low:.1f} to {high:.1f})")
