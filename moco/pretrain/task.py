"""Pretraining as a task for the loop: it hands each batch to the method, and says what to check and to save."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from common import dist, hardware
from common.log import log_row
from moco.checkpoints import files
from moco.checkpoints.format import Checkpoint, Trained
from moco.checkpoints.names_on_disk import as_on_disk
from moco.checkpoints.weights import load_exactly, stored_order
from moco.engine.executor import Executor, why_no_graph
from moco.engine.fast_path import use_fast_kernels
from moco.engine.optim import optimizers
from moco.engine.run import Run
from moco.engine.step import seed_step
from moco.evaluate.features import Extractor
from moco.images.feed import Batch, TrainingFeed
from moco.images.order import Order
from moco.methods.method import Inputs, Method, Progress
from moco.models import norm
from moco.models.backbones import place
from moco.models.heads import head_name, without_head
from moco.pretrain.clock import Clock
from moco.pretrain.monitor import Monitor
from moco.pretrain.teacher import TeacherFeatures


class Pretraining:
    section = "pretrain"
    saves_sparingly = False
    clock: Clock | None = None  # of a new run with --time

    def __init__(
        self,
        run: Run,
        method: Method,
        *,
        order: Order,
        feed: TrainingFeed,
        extractor: Extractor,
        teacher: TeacherFeatures | None = None,
    ) -> None:
        self.run = run
        self.method = method
        self.options = options = method.options
        self.order = order
        self.feed = feed
        self.teacher = teacher
        precision = extractor.feed.precision

        norm_groups = method.group_norms()
        if options.freeze_bn:
            norm_groups = "frozen in the backbone"
            for network in method.children():
                if hasattr(network, head_name(network)):
                    norm.freeze_batch_norms(without_head(network))
        place(method, precision)

        self.groups = method.parameter_groups()
        parameters = [{"params": group.parameters} for group in self.groups]
        self.optimizer = optimizers.make_optimizer(
            options.optimizer, parameters, options.momentum, options.weight_decay, precision
        )
        use_fast_kernels(method, self.optimizer, precision, fast=options.fast_path, groups=norm_groups)
        self.executor = Executor(
            method,
            self.optimizer,
            precision,
            no_graph_because=self._why_no_graph(),
            clip_gradients=method.clip_gradients,
        )
        method.before_training()
        if run.resumed is not None:
            self._restore(run.resumed)
        rule = type(self.optimizer).__name__
        log_row("step", f"{rule} on a batch of {options.batch_size}; {self.executor.description}")
        self.monitor = Monitor(run, method, extractor=extractor, feed=feed)

    def _why_no_graph(self) -> str:
        if reason := why_no_graph(self.options, self.options.micro_batches):
            return reason
        if any(callable(group.weight_decay) for group in self.groups):  # each new value would need a new capture
            return "the weight decay follows a schedule"
        return ""

    def batches(self, steps: range) -> Iterator[Batch]:
        return self.feed.training(self.order, steps, self.method.view_plans(self.options))

    def step(self, batch: Batch, step: int) -> Tensor:
        seed_step(self.options.seed, step)
        progress = self._progress(step)
        lrs = [group.lr(progress) for group in self.groups]
        weight_decays = [group.weight_decay_at(progress) for group in self.groups]
        frozen = [number for number, group in enumerate(self.groups) if progress.epochs < group.frozen_epochs]
        metrics = self.executor.step([self._inputs(batch, progress)], lrs, weight_decays, frozen)
        self.method.after_step(progress)
        if self.clock is not None:
            self.clock.follow(self.run, step + 1)
        return metrics

    def _inputs(self, batch: Batch, progress: Progress) -> Inputs:
        device = dist.device()
        schedules: dict[str, Any] = self.method.schedules(progress)
        if device.type == "cuda":  # a graph would freeze plain numbers
            schedules = {name: torch.full((), float(value), device=device) for name, value in schedules.items()}
        return Inputs(
            views=batch.views,
            schedules=schedules,
            shuffle=None if batch.shuffle is None else hardware.to_device(torch.from_numpy(batch.shuffle), device),
            images=hardware.to_device(torch.from_numpy(batch.indices), device),
            teacher=None if self.teacher is None else hardware.to_device(self.teacher[batch.indices], device),
        )

    def lr(self, step: int) -> float:
        return self.groups[0].lr(self._progress(step))

    def _progress(self, step: int) -> Progress:
        """Where the clock has shortened the run, what was left of each schedule is spread over the steps that are."""
        options, total = self.run.options, self.run.total_steps
        if not (self.run.counts_steps or options.time):
            epochs = step / self.order.steps_per_epoch
            return Progress(step, epochs, epochs / options.epochs, total)
        share, since = 0.0, 0
        for changed, planned in zip(options.earlier_steps[::2], options.earlier_steps[1::2], strict=True):
            if step < changed:
                total = planned
                break
            share, since = share + (1 - share) * (changed - since) / (planned - since), changed
        epochs = (share + (1 - share) * (step - since) / max(1, total - since)) * options.epochs
        return Progress(step, epochs, epochs / options.epochs, total)

    def evaluation_is_heavy(self, *, final: bool) -> bool:
        return (self.options.knn_freq > 0 or "baselines" in self.run.state.results) and self.monitor.is_due(final=final)

    def evaluate(self, *, final: bool) -> list[str]:
        return self.monitor.check(final=final)

    def trained(self) -> Trained:
        return Trained(
            model=as_on_disk(self.method),
            optimizer=optimizers.portable_state(self.optimizer),
            scaler=self.executor.scaler.state_dict(),
            encoder=self.method.exported_name or self.method.encoder_name,
            extra=self.method.extra_state(),
        )

    @staticmethod
    def load_model(method: Method, resumed: Checkpoint) -> None:
        target = "the model that these settings describe"
        load_exactly(method, resumed.trained.model, resumed.path, target, holds=resumed.spec.arch)

    def _restore(self, resumed: Checkpoint) -> None:
        self.load_model(self.method, resumed)
        order = stored_order(self.method, resumed.trained.model)
        optimizers.load_state(self.optimizer, resumed.trained.optimizer, resumed.path, order)
        self.executor.load_scaler(resumed.trained.scaler)
        renumbered = self.method.anchor_names(order)
        for name, tensor in self.method.extra_state().items():
            if (saved := resumed.trained.extra.get(renumbered.get(name, name))) is not None:
                tensor.copy_(saved)

    def names_to_keep(self) -> tuple[list[str], list[str]]:
        state, options, epoch = self.run.state, self.options, self.run.epoch
        if state.step % self.run.steps_per_epoch:  # the end of a run of --steps, which last.pth.tar holds
            return [], []
        name = files.EPOCH.format(epoch - 1)
        lasting = epoch % options.keep_every == 0 or state.step == self.run.total_steps
        recent = [*(old for old in state.recent_files if old != name), "" if lasting else name]
        state.recent_files = recent[-options.keep_last :] if options.keep_last else []
        return [name], [old for old in recent[: -options.keep_last] if old]

    def finish(self) -> dict[str, Any]:
        summary, step = {"images": len(self.order.indices), **self.monitor.summary()}, self.run.state.step
        if not any(self.lr(done) for done in range(step)):
            why = "it paused in the heads' warm-up" if self.options.head_warmup else "its learning rate has been 0"
            summary["outcome"] = f"The backbone's weights are as they were, since {why if step else 'it took no step'}."
        return summary
