"""`moco knn`: classify the validation images by their nearest training images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from common import dist
from common.options import option
from moco.commands.encoder import EncoderOptions, load_backbone, open_extractor
from moco.commands.frame import run_command
from moco.data.dataset import sample
from moco.data.opening import labelled_images
from moco.evaluate.knn import knn_top1
from moco.evaluate.scores import wilson_interval


@dataclass(frozen=True)
class KnnOptions(EncoderOptions):
    """the classifier"""

    knn_k: int = option(200, "neighbours that vote; at most a tenth of the images", low=1)
    knn_t: float = option(0.1, "a neighbour's vote weighs exp(similarity / this)", above=0)
    knn_images: int = option(50_000, "training images to look among, at most", low=1)


def main(argv: Sequence[str] | None = None, prog: str | None = None) -> int:
    return run_command(knn, KnnOptions, argv, prog, "Classify the validation images by their nearest training images.")


def knn(given: Mapping[str, Any]) -> None:
    backbone, options = load_backbone(KnnOptions, given)
    with open_extractor(backbone, options) as (extractor, data):
        labelled = labelled_images(data, options)
        bank = extractor.extract(backbone, sample(labelled.train, options.knn_images, "kNN"), "training images")
        queries = extractor.extract(backbone, labelled.val, "validation")
    top1, count = knn_top1(bank, queries, data.dataset, options.knn_k, options.knn_t), len(queries.indices)
    low, high = wilson_interval(top1, count)
    dist.rank_zero_info(f"kNN top-1 {top1:.2f} on {count:,} images (95% interval {low:.1f} to {high:.1f})")
