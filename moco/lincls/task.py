"""Training and scoring the probe's heads."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from common import dist, hardware, seeded
from common.errors import RunError
from common.log import log_row
from common.seeded import sample
from common.text import counted
from moco.checkpoints import files
from moco.checkpoints.format import Checkpoint, Sweep, Trained
from moco.checkpoints.importers import head_in
from moco.checkpoints.names_on_disk import as_on_disk
from moco.checkpoints.weights import stored_order
from moco.config.lincls import LinclsOptions
from moco.config.schedules import lr_factor
from moco.engine.executor import Executor, why_no_graph
from moco.engine.fast_path import use_fast_kernels
from moco.engine.optim import optimizers
from moco.engine.run import Run
from moco.evaluate import familiar, scores
from moco.evaluate.features import Extractor, Features
from moco.evaluate.frozen import Frozen
from moco.evaluate.knn import knn_top1
from moco.evaluate.result import KNN, Result
from moco.evaluate.verdict import describe, describe_in_full
from moco.images.feed import Batch
from moco.images.order import PADDING, Order
from moco.images.views import Augmentation, ViewPlan
from moco.lincls.heads import (
    SWEEP,
    SWEEPS,
    LearningRate,
    Probe,
    Subsets,
    better_side,
    calibrated_error,
    lrs_that_fit,
    rows_that_fit,
)
from moco.lincls.outcome import Predictions, with_copies, write_outcome
from moco.models import norm
from moco.models.backbones import place
from moco.models.heads import get_head, head_name
from moco.models.metric import Metric, with_metric
from moco.samples.seen import Seen
from moco.samples.split import draw, strata
from moco.samples.table import Role

_FINETUNE_LR, REFERENCE_LR = 0.01, 30.0
_SCALE_IMAGES = 1024
_STILL_RISING = 1.0  # points gained in the last quarter of the epochs


class Probing:
    section, saves_sparingly = "probe", True

    def __init__(
        self, run: Run, network: nn.Module, metric: Metric | None, *, seen: Seen, order: Order, extractor: Extractor
    ) -> None:
        self.run = run
        self.samples = samples = run.samples
        self.seen = seen
        self.metric = metric
        self.order = order
        self.extractor = extractor
        self.options: LinclsOptions = run.options
        options, resumed = self.options, run.resumed
        wants_sweep = options.lr is None and not options.finetune
        self.head_name, head = head_name(network), get_head(network)
        if resumed is not None:  # it keeps the rows that it began with
            most_rows = len(_sweep_of(resumed).heads[0]) // head.out_features
        else:
            most_rows = rows_that_fit(head, len(self.samples.teaching))
        self.subsets = Subsets.of(samples.teaching, strata(samples), wants_sweep, most_rows, samples.units)
        self.sweeps = len(self.subsets.held_out) > 0
        lone = options.lr if options.lr is not None else _FINETUNE_LR if options.finetune else REFERENCE_LR
        lone *= options.batch_size / 256 if options.scale_lr else 1
        backbone, rows = with_metric(network, metric), self.subsets.membership.shape[1]
        self.lrs: Sequence[LearningRate] = (LearningRate(lone, options.standardise),)
        if self.sweeps:  # the stored tensors are a weight and a bias for each, and the scales
            self.lrs = SWEEPS[len(_sweep_of(resumed).heads) // 2] if resumed is not None else lrs_that_fit(head, rows)

        norm_groups = norm.synchronise_batch_norms(backbone) if options.finetune else ""
        if options.finetune and dist.world_size() > 1:
            norm.check_separable(backbone, run.settings.spec.image_shape)
        self.backbone = backbone if options.finetune else Frozen(backbone, extractor.feed, samples, options)
        self.probe = Probe(backbone, head, self.lrs, rows, finetune=options.finetune)
        self.probe.skips_backbone = options.cache_features
        place(self.probe, extractor.feed.precision)
        groups = [{"params": [*head]} for head in zip(self.probe.weights, self.probe.biases, strict=True)]
        groups[0]["params"][:0] = [parameter for parameter in backbone.parameters() if parameter.requires_grad]
        self.optimizer = optimizers.make_optimizer("sgd", groups, options.momentum, options.weight_decay)
        if options.finetune:
            use_fast_kernels(
                backbone, self.optimizer, extractor.feed.precision, fast=options.fast_path, groups=norm_groups
            )
        self.executor = Executor(
            self.probe,
            self.optimizer,
            extractor.feed.precision,
            no_graph_because=why_no_graph(options),
            full_gradients=not options.finetune,
        )
        self._frozen = {} if options.finetune else copy.deepcopy(backbone.state_dict())
        self._features: dict[str, Features] = {}
        self._familiar = resumed.trained.familiar if resumed is not None and not options.finetune else None
        held_out = len(self.subsets.held_out)
        choice = f"{counted(len(self.lrs), 'learning rate')}, compared on {held_out:,} held-out training images"
        kind = f"{options.arch}, {'fine-tuned' if options.finetune else 'frozen'}; {head.in_features} features"
        log_row("probe", f"{kind}; {choice if self.sweeps else f'learning rate {self.lrs[0]}'}")
        if self.sweeps and not self.subsets.few_labels:
            also = ", and the classifier leaves out the held-out images" if rows == 1 else ""
            log_row("", f"to save memory, there are no figures for 1% and 10% of the labels{also}")
        if self.sweeps and len(self.lrs) < len(SWEEP):
            log_row("", f"to save memory, the learning rates are only {', '.join(map(str, self.lrs))}")
        if resumed is not None:
            self._restore(resumed)
        elif self.lrs[-1].standardised and not options.dry_run:
            if options.cache_features:
                self._stored_features("training images", self.samples.teaching)
            scale_images = sample(self.samples.teaching, _SCALE_IMAGES, "scales")
            self.probe.measure_scales(self._features_of("feature scales", scale_images).pooled)
        self.probe.shown.fill_(self.chosen)

    @property
    def chosen(self) -> int:
        return int(self.run.state.results.get("chosen", len(self.lrs) * 3 // 4))

    def batches(self, steps: range) -> Iterator[Batch]:
        if not self.options.cache_features:
            plans = [ViewPlan(Augmentation(crop_min=self.options.crop_min), self.options.image_size)]
            yield from self.extractor.feed.training(self.order, steps, plans)
            return
        cached = self._stored_features("training images", self.samples.teaching)
        for step in steps:
            indices = self.order.batch(step)[dist.share(self.order.batch_size)]
            rows = np.searchsorted(cached.indices, indices).clip(max=len(cached.indices) - 1)
            values = cached.pooled[hardware.to_device(torch.from_numpy(rows), dist.device())]
            yield Batch([values], np.where(cached.indices[rows] == indices, indices, PADDING), {})

    def step(self, batch: Batch, step: int) -> Tensor:
        if self.options.finetune:
            torch.manual_seed(seeded.integer((self.options.seed, step, dist.rank())))  # for a backbone with dropout
        membership = self.subsets.membership
        # Each row's mean is over its images in the global batch. DDP averages over ranks, which undoes the factor.
        shares = membership[batch.indices] * (dist.world_size() / membership[self.order.batch(step)].sum(0).clip(min=1))
        labels = self.samples.targets(np.where(batch.indices == PADDING, self.samples.teaching[0], batch.indices))
        inputs = (torch.from_numpy(labels), torch.from_numpy(shares).float())
        on_device = [hardware.to_device(tensor, dist.device()) for tensor in inputs]
        return self.executor.step([batch.views[0], *on_device], [lr.value * self._factor(step) for lr in self.lrs])

    def lr(self, step: int) -> float:
        return self.lrs[self.chosen].value * self._factor(step)

    def _factor(self, step: int) -> float:
        epoch = step // self.order.steps_per_epoch
        return lr_factor(epoch, self.options.epochs, cos=self.options.cos, milestones=self.options.schedule)

    def evaluation_is_heavy(self, *, final: bool) -> bool:
        return final or self.options.finetune or "validation" not in self._features

    def evaluate(self, *, final: bool) -> list[str]:
        state, options = self.run.state, self.options
        if state.step == 0 and not final:
            return []
        if options.finetune:
            self._features.clear()
            dist.broadcast(norm.running_statistics(self.probe))
        val = self._features_of("validation", self.samples.scoring)
        chosen, details = self._best_lr(self.subsets.choosing_row), {}
        logits, labels = F.linear(val.pooled, *self.probe.head(chosen)), val.labels(self.samples)
        metrics = scores.accuracies(logits, labels, len(self.samples.outputs))
        temperature, headline = scores.fit_temperature(logits, labels), scores.headline(metrics)
        if final:
            details = self._outcome(Predictions(val.indices, logits / temperature, labels), chosen)
            details |= self._sweep_details(val)
            if options.knn_images and self.samples.tags is None:
                bank = self._features_of("training images", draw(self.samples, Role.TEACHES, options.knn_images))
                metrics["knn_top1"] = knn_top1(bank, val, self.samples, options.knn_k, options.knn_t)
            known = self._known()
            self._familiar = dist.from_rank_zero(lambda: familiar.fit_to(known, self.samples), "to measure the images")

        ends_epoch = state.step % self.run.steps_per_epoch == 0
        is_best = ends_epoch and metrics[headline] > state.results.get("best_top1", -1)
        state.results |= details | metrics | {"chosen": chosen, "temperature": temperature, "val_images": len(labels)}
        state.results |= {"best_top1": metrics[headline]} if is_best else {}
        if options.finetune and ends_epoch:
            state.results["by_epoch"] = [*state.results.get("by_epoch", []), metrics[headline]]
        self.probe.shown.fill_(chosen)
        self.run.log_metrics("validation", metrics)
        if final or not options.cache_features:
            dist.rank_zero_info(
                f"epoch {self.run.epoch}/{options.epochs}  {describe(metrics)}  at learning rate {self.lrs[chosen]}"
            )
        return [files.BEST] if is_best else []

    def _known(self) -> Features:
        """Without the metric. A fine-tuned backbone finds the images that taught it more ordinary than others."""
        if self.options.finetune:
            return self._features_of("validation", self.samples.scoring)
        images = draw(self.samples, Role.TEACHES, familiar.MOST_KNOWN)
        if self.metric is None:
            return self._features_of("training images", images)
        return self.extractor.extract(cast(Frozen, self.backbone).without_metric(), images, "training images")

    def _outcome(self, scored: Predictions, chosen: int) -> dict[str, Any]:
        copies, store = None, self.extractor.feed.store
        if len(self.samples.left_out):
            seen = self._features_of("copies", self.samples.left_out)
            copies = Predictions(
                seen.indices, F.linear(seen.pooled, *self.probe.head(chosen)), seen.labels(self.samples)
            )
        dist.from_rank_zero(lambda: write_outcome(self.run, store, scored), "to list the mistakes")
        return scored.metrics(self.samples.outputs, self.samples) | with_copies(scored, copies)

    def _features_of(self, name: str, indices: NDArray[np.int64]) -> Features:
        return self._stored_features(name, indices).float()

    def _stored_features(self, name: str, indices: NDArray[np.int64]) -> Features:
        """A frozen backbone sees each image once: its features are the same after every epoch."""
        for known in self._features.values():
            rows = np.isin(known.indices, indices)
            if rows.sum() >= len(indices) - np.isin(indices, list(self.run.state.skipped)).sum():
                return known if rows.all() else known[rows]
        self._features[name] = self.extractor.extract(self.backbone, indices, name, compact=True)
        return self._features[name]

    def _held_out_errors(self, row: int) -> list[float]:
        held_out = self._features_of("held-out images", self.subsets.held_out)
        labels, heads = held_out.labels(self.samples), (self.probe.head(lr, row) for lr in range(len(self.lrs)))
        return torch.stack([calibrated_error(F.linear(held_out.pooled, *head), labels) for head in heads]).tolist()

    def _best_lr(self, row: int) -> int:
        return int(np.argmin(self._held_out_errors(row))) if self.sweeps else 0

    def _sweep_details(self, val: Features) -> dict[str, Any]:
        if not self.sweeps:
            return {}
        few = {}
        for share, row in self.subsets.few_labels.items():
            logits = F.linear(val.pooled, *self.probe.head(self._best_lr(row), row))
            metrics = scores.accuracies(logits, val.labels(self.samples), 0)
            few[f"{share:.0%}"] = metrics[scores.headline(metrics)]
        by_lr = dict(zip(map(str, self.lrs), self._held_out_errors(self.subsets.choosing_row), strict=True))
        return {"held_out_error_by_rate": by_lr, "few_label_top1": few}

    def trained(self) -> Trained:
        """The model and its optimizer hold the chosen head alone, as the reference's do."""
        weight, bias = self.probe.head(self.chosen)
        model = as_on_disk(self.probe.backbone) | {f"{self.head_name}.weight": weight, f"{self.head_name}.bias": bias}
        optimizer, sweep = optimizers.portable_state(self.optimizer), None
        if self.lrs[-1].standardised:
            sweep = Sweep(optimizer, self._trained_tensors())
            optimizer = optimizers.one_group(optimizer, self.chosen, rows=len(bias))
        return Trained(
            model=model,
            optimizer=optimizer,
            scaler=self.executor.scaler.state_dict(),
            best_top1=self.run.state.results.get("best_top1", 0.0),
            metric=self.metric,
            sweep=sweep,
            seen=self.seen,
            temperature=self.run.state.results.get("temperature"),
            has_tags=self.samples.tags is not None,
            is_deep_only=not self.run.data.survey.has_8_bits,
            familiar=self._familiar,
        )

    def _trained_tensors(self) -> list[Tensor]:
        heads = [*self.probe.weights, *self.probe.biases]
        return [*heads, self.probe.standard] if self.lrs[-1].standardised else heads

    @torch.no_grad()
    def _restore(self, resumed: Checkpoint) -> None:
        for ours, theirs in zip(self._trained_tensors(), _sweep_of(resumed).heads, strict=True):
            ours.copy_(theirs)
        order = stored_order(self.probe.backbone, resumed.trained.model)
        optimizers.load_state(self.optimizer, _sweep_of(resumed).optimizer, resumed.path, order)
        self.executor.load_scaler(resumed.trained.scaler)

    def names_to_keep(self) -> tuple[list[str], list[str]]:
        return [files.PROBE_EPOCH], []

    def finish(self) -> dict[str, Any]:
        now = self.probe.backbone.state_dict()
        if changed := [name for name, value in self._frozen.items() if not torch.equal(value, now[name])]:
            raise RunError(f"the frozen backbone changed during training, in {changed[0]}; its scores mean nothing")
        results, lr = dict(self.run.state.results), self.lrs[self.chosen]
        results.pop("chosen", None)
        by_epoch = results.pop("by_epoch", [])
        earlier = by_epoch[: -max(1, len(by_epoch) // 4)]
        if earlier and by_epoch[-1] == max(by_epoch) and by_epoch[-1] >= max(earlier) + _STILL_RISING:
            dist.rank_zero_warn(
                f"the score was still rising at the end, from {max(earlier):.1f} to {by_epoch[-1]:.1f}: go on with "
                f"--resume {self.run.folder} and more --epochs"
            )
        held_out = list(results.get("held_out_error_by_rate", {}).values())
        if held_out and (side := better_side(held_out, self.chosen)):
            dist.rank_zero_warn(
                f"the best learning rate, {lr}, is at the edge of those tried: a {side} --lr may do better"
            )
        if (result := Result.of(results)).metric != KNN:
            checked = "\nthe backbone is unchanged" if self._frozen else ""
            dist.rank_zero_info(describe_in_full(result) + checked)
        return {
            "top1": None,
            "top5": None,
            "solver": self.options.solver,
            "knn_top1": None,
            **results,
            "lr": lr.value,
            "standardised": lr.standardised,
            "classes": len(self.samples.outputs),
            "class_names": list(self.samples.outputs),
        }


def _sweep_of(probe: Checkpoint) -> Sweep:
    """One that trained a single head has no more than the reference's keys."""
    return probe.trained.sweep or Sweep(probe.trained.optimizer, list(head_in(probe.trained.model)))
