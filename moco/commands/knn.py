"""`moco knn`: classify the validation images by their nearest training images."""

from common import dist
from common.errors import UsageError
from common.options import Given
from moco.commands.encoder import Asked
from moco.commands.table import KnnOptions
from moco.evaluate.knn import knn_hits, voters
from moco.evaluate.scores import repetition, wilson_interval
from moco.samples.seen import NOTHING
from moco.samples.split import check_labels, check_recorded, check_score, divide, draw, scores_chosen_images
from moco.samples.table import Role


def run(given: Given) -> None:
    asked = Asked.of(KnnOptions, given)
    options = asked.settings().options
    with asked.open(trains=True) as (backbone, extractor, data):
        if data.samples.tags is not None:
            raise UsageError(
                "kNN needs one class for each image, and these have tags: use moco lincls --cache-features"
            )
        check_labels(data.samples, options.data)
        seen = asked.weights.seen if asked.weights else NOTHING
        check_recorded(seen, is_assumed=options.unseen)
        decoder = extractor.feed.store.decoder
        samples, _ = divide(
            data.samples, decoder, seen, most_teaching=options.knn_images, max_skipped=options.max_skipped
        )
        check_score(samples)
        bank = extractor.extract(backbone, draw(samples, Role.TEACHES, options.knn_images), "training images")
        queries = extractor.extract(backbone, samples.scoring, "validation")
    hits = knn_hits(bank, queries, samples, options.knn_k, options.knn_t)
    top1, count = 100 * float(hits.mean()), len(hits)
    low, high = wilson_interval(top1, count / repetition(hits, samples.units[queries.indices]))
    if (k := voters(bank, options.knn_k)) < options.knn_k:
        dist.rank_zero_info(f"k is {k}, not {options.knn_k}: at most a tenth of the {len(bank.indices):,} images vote")
    which = "chosen images" if scores_chosen_images(samples) else f"images (95% interval {low:.1f} to {high:.1f})"
    dist.rank_zero_info(f"kNN top-1 {top1:.2f} on {count:,} {which}")
