"""After the steps: solve the metric and, with labels, keep the best of the start, the metric alone and the whole."""

import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from common import console, dist, seeded
from moco.engine.run import Run
from moco.evaluate.features import Extractor, Features
from moco.evaluate.knn import can_score, directions, knn_hits
from moco.evaluate.scores import paired_gain
from moco.evaluate.verdict import KEPT_START, START
from moco.images.feed import FixedView
from moco.methods.refine import Refine
from moco.models.heads import get_head
from moco.models.metric import Metric, solve_metric
from moco.pretrain.clock import Clock
from moco.pretrain.refining.passes import run_on
from moco.pretrain.teacher import in_turn
from moco.samples.split import draw
from moco.samples.table import Role, Samples

FEWEST_IMAGES, MOST_IMAGES = 256, 4096  # for a metric
THE_START, METRIC_ALONE, THE_WHOLE = KEPT_START, "the metric alone", "the trained blocks"
_FEWEST_LABELS, _LABELS_A_CLASS, _DRAWS = 40, 10, 20
_FEWEST_QUERIES = 100
_CHUNK = 32  # images on a CPU, between looks at the clock


@dataclass(frozen=True)
class Candidate:
    is_trained: bool
    metric: Metric | None

    def features(self, both: Features) -> Features:
        """`both` holds the start's features and the trained blocks', or only one of those."""
        pooled = both.pooled[:, -1 if self.is_trained else 0].cpu()
        return Features(pooled if self.metric is None else self.metric.exactly(pooled), both.indices)


def can_choose(samples: Samples) -> bool:
    return can_score(samples) and len(samples.teaching) >= _FEWEST_LABELS


def verdict_images(run: Run, metric_images: int) -> int:
    """Those that score."""
    if not can_score(run.samples):
        return 0
    return min(len(run.samples.scoring), max(_FEWEST_QUERIES, metric_images // 4))


class Ending:
    def __init__(self, run: Run, method: Refine, extractor: Extractor, clock: Clock | None) -> None:
        self.run, self.samples, self.method, self.extractor, self.clock = run, run.samples, method, extractor, clock
        options = run.options
        networks = [method.start] if not options.steps or can_score(run.samples) else []
        networks += [method.student] if options.steps else []
        self.halves = [method.halves(network, options.image_size) for network in networks]

    def conclude(self) -> tuple[Candidate, Features, dict[str, Any]]:
        """What the run keeps, its features of some training images, and the figures for the summary."""
        options, samples, began = self.run.options, self.samples, time.perf_counter()
        scored: Any = (
            draw(samples, Role.SCORES, verdict_images(self.run, options.metric_images)) if can_score(samples) else []
        )
        queries = run_on(np.asarray(scored), self._both, self.extractor, "comparison") if len(scored) else None
        whole, views = self._pairs()
        passes = len(scored) + len(whole.indices) + len(views.indices)
        ms = 1000 * (time.perf_counter() - began) * dist.world_size() / passes
        candidates, scores = dist.from_rank_zero(lambda: self._candidates(whole, views), "to solve the metric")
        name = max(scores, key=scores.__getitem__) if scores and not options.train_anyway else [*candidates][-1]
        figures: dict[str, Any] = {"kept": name, "few_label_scores": scores}
        if queries is not None and name != THE_START:
            figures["comparison"] = self._comparison(candidates[name], candidates[THE_START], whole, queries, ms)
        return candidates[name], candidates[name].features(whole), figures

    def _both(self, images: Tensor) -> Tensor:
        """[N, 1 or 2, width]. They share the frozen blocks."""
        tokens = self.halves[0].lower(images)
        return torch.stack([halves.upper(tokens).float() for halves in self.halves], 1)

    def _pairs(self) -> tuple[Features, Features]:
        """Of images, and of a view of each at the same size. The clock may decide how many, and that is recorded."""
        options = self.run.options
        query = replace(self.method.view_plans(options)[0], size=options.image_size)
        view = FixedView(query, (options.seed, "metric"))
        clock = self.clock if self.clock and self.clock.may_choose_images and options.metric_images else None
        planned = options.metric_images or FEWEST_IMAGES  # without a metric, whole images still judge the result
        images = self._in_turn()[: MOST_IMAGES if clock else planned]
        size = _CHUNK * dist.world_size() * (1 if dist.device().type == "cpu" else 16)
        whole, views, done, began = [], [], 0, time.time()
        with console.Progress("the metric", planned, unit="image", visible=dist.rank() == 0) as progress:
            while done < len(images):
                some = images[done : done + size]
                whole.append(run_on(some, self._both, self.extractor, ""))
                if options.metric_images:
                    views.append(run_on(some, self._both, self.extractor, "", view))
                progress.advance(min(len(some), max(0, planned - done)))
                done += len(some)
                if clock and done >= FEWEST_IMAGES and clock.is_up(after=(time.time() - began) * size / done):
                    break
        if clock:
            self.run.record(metric_images=done)
        return Features.joined(whole), Features.joined(views) if views else whole[0][images[:0]]

    def _in_turn(self) -> NDArray[np.int64]:
        """Labelled images take every other place, as they also judge the result."""
        images = in_turn(self.run.data)
        is_labelled = self._teaches(images)
        places = np.where(is_labelled, is_labelled.cumsum(), (~is_labelled).cumsum())
        return images[places.argsort(kind="stable")]

    def _teaches(self, images: NDArray[np.int64]) -> NDArray[np.bool_]:
        if not can_score(self.samples):
            return np.zeros(len(images), bool)
        return np.isin(images, self.samples.teaching) & (self.samples.units[images] >= 0)

    def _candidates(self, whole: Features, views: Features) -> tuple[dict[str, Candidate], dict[str, float]]:
        """From the least changed to the most, with their scores if there are labels."""
        options = self.run.options

        def solved(column: int) -> Metric | None:
            return solve_metric(whole.pooled[:, column], views.pooled[:, column]) if len(views.indices) > 1 else None

        candidates = {THE_START: starting(self.method)}
        if options.metric_images and (not options.steps or len(self.halves) == 2):
            candidates[METRIC_ALONE] = Candidate(is_trained=False, metric=solved(0))
        if options.steps:
            candidates[THE_WHOLE] = Candidate(is_trained=True, metric=solved(-1))
        if not can_choose(self.samples):
            return candidates, {}
        is_labelled = self._teaches(whole.indices)
        scores = {
            name: few_label_score(it.features(whole), is_labelled, self.samples) for name, it in candidates.items()
        }
        return candidates, scores if np.isfinite(list(scores.values())).all() else {}

    def _comparison(
        self, ours: Candidate, start: Candidate, whole: Features, queries: Features, ms: float
    ) -> dict[str, Any]:
        options, bank = self.run.options, whole[self._teaches(whole.indices)]
        hits, theirs = (
            knn_hits(it.features(bank), it.features(queries), self.samples, options.knn_k, options.knn_t)
            for it in (ours, start)
        )
        cost = {"size": options.image_size, "ms_an_image": ms}
        row = {"name": START, "weights": options.init_from, "bank": len(bank.indices), "queries": len(hits)}
        row |= {"top1": 100 * float(theirs.mean()), "our_top1": 100 * float(hits.mean())}
        return cost | {"rivals": [row | cost | paired_gain(hits, theirs, self.samples.units[queries.indices])]}


def starting(method: Refine) -> Candidate:
    metric = get_head(method.start)
    weight = metric.weight.cpu()
    return Candidate(False, None if torch.equal(weight, torch.eye(len(weight))) else Metric(weight, metric.bias.cpu()))


def few_label_score(features: Features, is_labelled: NDArray[np.bool_], samples: Samples) -> float:
    """Ridge regression from a few labels a class, on the other labelled images that owe those nothing. In percent."""
    x = directions(features.pooled.double())[np.flatnonzero(is_labelled)]
    images = features.indices[is_labelled]
    labels, units = samples.labels[images].astype(np.int64), samples.units[images]
    hot, hits = F.one_hot(torch.from_numpy(labels)).double(), []
    for number in range(_DRAWS):
        order = seeded.permutation(("few labels", number), len(images))
        if samples.groups is not None:  # whole groups teach, or else none might be left to score
            order = order[seeded.permutation(("groups", number), units.max() + 1)[units[order]].argsort(kind="stable")]
        classes = [order[labels[order] == label] for label in np.unique(labels)]
        few = np.concatenate([rows[: min(_LABELS_A_CLASS, (len(rows) + 1) // 2)] for rows in classes])
        others = np.flatnonzero(~np.isin(units, units[few]))
        weights = x[few].T @ torch.linalg.solve(x[few] @ x[few].T + torch.eye(len(few)), hot[few])
        hits.append((x[others] @ weights).argmax(1) == torch.from_numpy(labels[others]))
    return 100 * float(torch.cat(hits).double().mean())
