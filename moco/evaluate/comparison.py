"""Was it worth it? A run's kNN accuracy against that of other weights, image by image.

Each baseline is scored once, before training, on as many images as its share of the time allows. What it got right is
kept with the run, so that the run can compare itself at any stop.
"""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from common import dist, hardware
from moco.config.options import TrainingOptions
from moco.evaluate.features import Extractor, Features, evaluating
from moco.evaluate.knn import knn_hits
from moco.evaluate.scores import paired_gain
from moco.samples.split import draw
from moco.samples.table import Role, Samples

_FEWEST, _MOST_BANK, _MOST_QUERIES = 150, 10_000, 5_000  # images
_TIMED_IMAGES = 16

Row = dict[str, Any]


def seconds_an_image(backbone: nn.Module, extractor: Extractor) -> float:
    """The network's alone, on the slowest rank."""
    feed = extractor.feed
    images = feed.canvas.empty(
        min(_TIMED_IMAGES * (16 if feed.canvas.device.type == "cuda" else 1), extractor.batch_size)
    )
    with torch.no_grad(), evaluating(backbone), hardware.autocast(feed.canvas.device, feed.precision):
        backbone(images.zero_() if feed.canvas.device.type == "cuda" else images.zero_()[:2])
        hardware.synchronize(feed.canvas.device)
        began = time.perf_counter()
        backbone(images)
        hardware.synchronize(feed.canvas.device)
    return max(dist.all_gather_objects((time.perf_counter() - began) / len(images)))


def score_baseline(
    backbone: nn.Module, extractor: Extractor, samples: Samples, options: TrainingOptions, seconds: float
) -> Row:
    cost = seconds_an_image(backbone, extractor)
    affordable = max(_FEWEST, int(seconds * dist.world_size() / cost))
    queries = min(len(samples.in_role(Role.SCORES)), _MOST_QUERIES, affordable // 2)
    while not len(draw(samples, Role.SCORES, queries)):  # so far, all leak
        queries *= 2
    sizes = {"bank": min(len(samples.teaching), _MOST_BANK, affordable - queries), "queries": queries}
    bank, asked = _extract(backbone, extractor, samples, **sizes)
    right = asked.indices[knn_hits(bank, asked, samples, options.knn_k, options.knn_t)]
    return sizes | {"size": extractor.feed.canvas.size, "ms_an_image": 1000 * cost, "right": right.tolist()}


def compare(
    backbone: nn.Module, extractor: Extractor, samples: Samples, options: TrainingOptions, baselines: Sequence[Row]
) -> Row:
    """For the summary. The samples are nested, so ours needs one pass, over the largest."""
    largest = {name: max(baseline[name] for baseline in baselines) for name in ("bank", "queries")}
    features, rows = _extract(backbone, extractor, samples, **largest), []
    for baseline in baselines:
        wanted = _samples(samples, baseline["bank"], baseline["queries"])
        bank, asked = (found[np.isin(found.indices, part)] for found, part in zip(features, wanted, strict=True))
        ours = knn_hits(bank, asked, samples, options.knn_k, options.knn_t)
        theirs = np.isin(asked.indices, baseline["right"])
        scores = {"top1": 100 * float(theirs.mean()), "our_top1": 100 * float(ours.mean())}
        gain = paired_gain(ours, theirs, samples.units[asked.indices])
        rows.append({key: baseline[key] for key in baseline if key != "right"} | scores | gain)
    ms = 1000 * seconds_an_image(backbone, extractor)
    return {"size": extractor.feed.canvas.size, "ms_an_image": ms, "rivals": rows}


def _samples(samples: Samples, bank: int, queries: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    return draw(samples, Role.TEACHES, bank), draw(samples, Role.SCORES, queries)


def _extract(backbone: nn.Module, extractor: Extractor, samples: Samples, bank: int, queries: int) -> list[Features]:
    return [extractor.extract(backbone, images, "comparison") for images in _samples(samples, bank, queries)]
