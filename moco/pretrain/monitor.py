"""What watches over pretraining between epochs: kNN where there are labels, health, and pictures of the views."""

import sys
from typing import Any

import numpy as np
import torch

from common import dist
from common.metrics import TENSORBOARD
from common.seeded import sample
from moco.checkpoints import files
from moco.engine.run import Run
from moco.evaluate import comparison, health
from moco.evaluate.features import Extractor, Features
from moco.evaluate.knn import can_score, knn_hits
from moco.evaluate.pictures import Shown, neighbour_sheet, pair_sheet, spread_queries, thumbnails
from moco.evaluate.projector import write_projector
from moco.evaluate.scores import paired_gain
from moco.images.feed import Batch, TrainingFeed
from moco.images.order import Order
from moco.images.pixels import PixelStore
from moco.methods.method import Method
from moco.models import norm
from moco.models.heads import without_head
from moco.samples.split import draw
from moco.samples.table import Role

KNN_QUERIES = 10_000
_SHOWN = 1024
_HEALTH_SHARE = 0.01  # of the images trained on between checks; each costs about as much as training on it
_SHARE_OF_TIME, _FEWEST_IMAGES = 0.015, 100
_HEALTH_LEAST, _HEALTH_MOST = 256, 2048


class Monitor:
    def __init__(self, run: Run, method: Method, *, extractor: Extractor, feed: TrainingFeed) -> None:
        self.run = run
        self.samples = run.samples
        self.method = method
        self.options = method.options
        self.encoder = method.exported
        self.plans = method.paired_plans(method.options)
        self.extractor = extractor
        self.feed = feed
        self.order = Order(
            run.samples.train, self.options.batch_size, seed=-1, drop_last=True
        )  # the same at every check

    def is_due(self, *, final: bool) -> bool:
        """Before the first step, after the first epoch, every --knn-freq epochs, and at the end.

        With --time, only at the start and the end.
        """
        epoch, every = self.run.epoch, self.options.knn_freq
        if "checked_step" not in self.run.state.results or final:
            return True
        return not self.options.time and (epoch == 1 or (every > 0 and epoch % every == 0))

    def check(self, *, final: bool) -> list[str]:
        options, state = self.options, self.run.state
        first, due = "checked_step" not in state.results, self.is_due(final=final)
        if due:
            dist.broadcast(norm.running_statistics(self.method))  # rank 0's follow group 0
        if final and options.knn_freq:
            self._show_features()
        if final and (baselines := state.results.get("baselines")):
            backbone = without_head(self.encoder)
            state.results["comparison"] = comparison.compare(backbone, self.extractor, self.samples, options, baselines)
        if not due or state.results.get("checked_step") == state.step:
            return []
        self.run.log_picture("views/pairs", pair_sheet(self.feed, self.order, self.plans, options))
        metrics, batches = {}, self._sample_batches() if options.knn_freq else []
        if batches:
            torch.manual_seed(0)  # for a backbone with dropout
            metrics = self._knn() | health.measure(self.method, batches, self.extractor.feed.precision)
        state.results["checked_step"] = state.step
        if not metrics:
            return []

        self.run.log_metrics("monitor", metrics)
        start = state.results.setdefault("at_start", metrics)
        is_best = not first and metrics.get("knn_top1", -1) > state.results.get("best_knn_top1", -1)
        is_best &= state.step % self.run.steps_per_epoch == 0
        state.results |= {"latest": metrics} | ({"best_knn_top1": metrics["knn_top1"]} if is_best else {})
        knn = f"kNN {metrics['knn_top1']:.2f}  " if "knn_top1" in metrics else ""
        when = "before training" if state.step == 0 else f"after step {state.step:,}"
        dist.rank_zero_info(f"{when}: {knn}{health.describe(metrics)}")
        self._warn(start, metrics, min(len(self.samples.train), len(batches) * options.batch_size))
        return [files.BEST] if is_best else []

    def _warn(self, start: dict[str, float], metrics: dict[str, float], images: int) -> None:
        state = self.run.state
        share_done = state.step / max(1, self.run.total_steps)
        shuffles = any(plan.shuffled for plan in self.plans)
        found = health.diagnose(start, metrics, state.step, share_done, images=images, shuffles=shuffles)
        if "baselines" in state.results:  # the comparison says that, with an interval
            found.pop("worse than the start", None)
        for name in found.keys() - state.results.get("warnings", {}).keys():
            dist.rank_zero_warn(found[name])
        state.results["warnings"] = found

    def _affordable(self) -> int:
        """Images for each part of a check. With --time, that is decided once, from the network's speed."""
        if not self.options.seconds:
            return sys.maxsize
        if "affordable_images" not in (results := self.run.state.results):
            cost = comparison.seconds_an_image(self.encoder, self.extractor) / dist.world_size()
            results["affordable_images"] = max(_FEWEST_IMAGES, int(_SHARE_OF_TIME * self.options.seconds / cost))
        return int(results["affordable_images"])

    def images_at_the_end(self) -> int:
        """Those that the last check passes through the network besides the first check's."""
        baselines = self.run.state.results.get("baselines", [])
        shown = min(_SHOWN, self._affordable(), len(self.samples.train)) if self.options.knn_freq else 0
        return shown + max((baseline["bank"] + baseline["queries"] for baseline in baselines), default=0)

    def _sample_batches(self) -> list[Batch]:
        options, images = self.options, len(self.samples.train)
        wanted = min(_HEALTH_MOST, _HEALTH_SHARE * images * min(options.knn_freq, options.epochs / 2))
        wanted = min(max(wanted, min(_HEALTH_LEAST, images)), self._affordable() / 4)  # each passes four times
        count = max(2, int(wanted) // options.batch_size)
        return list(self.feed.training(self.order, range(count), self.plans))

    def _knn(self) -> dict[str, float]:
        options, samples = self.options, self.samples
        if not can_score(samples):
            return {}
        network = self.encoder if options.knn_features == "head" else without_head(self.encoder)
        teaching = draw(samples, Role.TEACHES, min(options.knn_images, self._affordable()))
        scoring = draw(samples, Role.SCORES, min(KNN_QUERIES, self._affordable()))
        if not len(scoring):
            return {}
        bank = self.extractor.extract(network, teaching, "kNN bank")
        queries = self.extractor.extract(network, scoring, "kNN queries")
        hits = knn_hits(bank, queries, samples, options.knn_k, options.knn_t)
        metrics = {"knn_top1": 100 * int(hits.sum()) / len(hits)}
        results = self.run.state.results
        if "at_start" not in results:
            results["knn_at_start"] = {"asked": queries.indices.tolist(), "right": queries.indices[hits].tolist()}
        elif start := results.get("knn_at_start"):
            both = np.isin(queries.indices, start["asked"])
            images = queries.indices[both]
            gain = paired_gain(hits[both], np.isin(images, start["right"]), samples.units[images])
            metrics["knn_gain_low"], metrics["knn_gain_high"] = gain["gain_interval"]
        return metrics

    def _show_features(self) -> None:
        indices = sample(self.samples.train, min(_SHOWN, self._affordable()), "shown")
        features = self.extractor.extract(without_head(self.encoder), indices, "projector")
        show_features(self.run, features, self.extractor.feed.store)

    def summary(self) -> dict[str, Any]:
        results = self.run.state.results
        latest, start = results.get("latest", {}), results.get("at_start", {})
        return {
            "knn_top1": latest.get("knn_top1"),
            "knn_top1_at_start": start.get("knn_top1"),
            "best_knn_top1": results.get("best_knn_top1"),
            "health": {name: value for name, value in latest.items() if not name.startswith("knn")},
            "warnings": results.get("warnings", {}),
            **({"comparison": results.get("comparison", {})} if "baselines" in results else {}),
        }


def show_features(run: Run, features: Features, store: PixelStore) -> None:
    """Nearest neighbours and the projector."""

    def draw() -> None:
        shown = Shown(features, run.samples, store)
        run.log_picture("features/neighbours", neighbour_sheet(spread_queries(shown, 6), shown, k=5))
        write_projector(run.folder / TENSORBOARD, features, run.samples, thumbnails(store, features.indices, 32))

    dist.from_rank_zero(draw, "to draw the features")
