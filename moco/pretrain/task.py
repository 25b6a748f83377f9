"""Pretraining as a task for the loop: it hands each batch to the method, and says what to check and to save."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from common import dist, hardware, seeded, torch_private
from common.log import log_row
from moco.checkpoints import files
from moco.checkpoints.format import Checkpoint, Trained
from moco.engine.executor import Executor, why_no_graph
from moco.engine.fast_path import use_fast_kernels
from moco.engine.optim import optimizers
from moco.engine.run import Run
from moco.evaluate.features import Extractor
from moco.images.feed import Batch, TrainingFeed
from moco.images.order import Order
from moco.methods.method import Inputs, Method
from moco.models import norm
from moco.models.backbones import NAMES, place
from moco.models.heads import head_name, without_head
from moco.pretrain.monitor import Monitor
from moco.pretrain.teacher import TeacherFeatures
from moco.samples.table import Samples

_RISING_STEPS = 10


class Pretraining:
    section, saves_sparingly = "pretrain", False

    def __init__(
        self,
        run: Run,
        method: Method,
        *,
        samples: Samples,
        order: Order,
        feed: TrainingFeed,
        extractor: Extractor,
        teacher: TeacherFeatures | None = None,
    ) -> None:
        self.run, self.method, self.options, self.order, self.feed = run, method, method.options, order, feed
        self.teacher, options, precision = teacher, method.options, extractor.feed.precision
        groups = method.group_norms()
        if options.freeze_bn:
            groups = "frozen in the backbone"
            for network in method.children():
                if hasattr(network, head_name(network)):
                    norm.freeze_batch_norms(without_head(network))
        place(method, precision)
        self.optimizer = optimizers.make_optimizer(
            options.optimizer, self._parameter_groups(), options.momentum, options.weight_decay, precision
        )
        use_fast_kernels(method, self.optimizer, precision, fast=options.fast_path, groups=groups)
        no_graph_because = why_no_graph(options, options.micro_batches)
        self.executor = Executor(method, self.optimizer, precision, no_graph_because=no_graph_because)
        self._anchored: list[Tensor] = list(without_head(method.encoder).parameters()) if options.anchor else []
        self._anchors = [weight.detach().clone() for weight in self._anchored]
        if run.start.checkpoint is not None:
            self._restore(run.start.checkpoint)
        rule = type(self.optimizer).__name__
        log_row("step", f"{rule} on a batch of {options.batch_size}; {self.executor.description}")
        self.monitor = Monitor(run, method, samples=samples, extractor=extractor, feed=feed)

    def _parameter_groups(self) -> list[dict[str, Any]]:
        """A key encoder's parameters are listed too, though they get no gradient: that is the reference's layout."""
        parameters = list(self.method.parameters())
        if not self.options.head_warmup and self.options.head_lr_scale == 1:
            return [{"params": parameters}]
        backbone = set(without_head(self.method.encoder).parameters())
        return [{"params": [p for p in parameters if (p in backbone) == wanted]} for wanted in (True, False)]

    def batches(self, steps: range) -> Iterator[Batch]:
        return self.feed.training(self.order, steps, self.method.view_plans(self.options))

    def step(self, batch: Batch, step: int) -> Tensor:
        device = dist.device()
        if self.options.arch not in NAMES:  # it may have dropout
            torch.manual_seed(seeded.integer((self.options.seed, step, dist.rank())))
        momentum = self.method.momentum(self._epochs_done(step))
        inputs = Inputs(
            views=batch.views,
            momentum=torch.full((), momentum, device=device) if device.type == "cuda" else momentum,
            shuffle=None if batch.shuffle is None else hardware.to_device(torch.from_numpy(batch.shuffle), device),
            images=hardware.to_device(torch.from_numpy(batch.indices), device),
            teacher=None if self.teacher is None else hardware.to_device(self.teacher[batch.indices], device),
        )
        heads_lr = self.method.lr(self._epochs_done(step)) * self.options.head_lr_scale
        metrics = self.executor.step([inputs], [self.lr(step), heads_lr][: len(self.optimizer.param_groups)])
        if self._anchors:
            with torch.no_grad():
                torch_private.foreach_lerp_(self._anchored, self._anchors, min(1, self.options.anchor * self.lr(step)))
        return metrics

    def lr(self, step: int) -> float:
        """The backbone's. After the heads' warm-up, it rises from 0."""
        lr, warmup = self.method.lr(self._epochs_done(step)), self.options.head_warmup
        return lr * min(1, max(0, step + 1 - warmup) / _RISING_STEPS) if warmup else lr

    def _epochs_done(self, step: int) -> float:
        """Of the schedule, which --steps stretches or shrinks."""
        if self.options.steps or self.options.time:
            return step / self.run.total_steps * self.options.epochs
        return step / self.order.steps_per_epoch

    def evaluation_is_heavy(self, *, final: bool) -> bool:
        return (self.options.knn_freq > 0 or "rivals" in self.run.state.results) and self.monitor.is_due(final=final)

    def evaluate(self, *, final: bool) -> list[str]:
        return self.monitor.check(final=final)

    def trained(self) -> Trained:
        return Trained(
            model=self.method.state_dict(),
            optimizer=optimizers.portable_state(self.optimizer),
            scaler=self.executor.scaler.state_dict(),
            encoder=self.method.encoder_name,
            extra=self._extra_state(),
        )

    def _extra_state(self) -> dict[str, Tensor]:
        return self.method.extra_state() | {f"anchor.{number}": weight for number, weight in enumerate(self._anchors)}

    def _restore(self, resumed: Checkpoint) -> None:
        resumed.load_model(self.method, self.options)
        optimizers.load_state(self.optimizer, resumed.optimizer, resumed.path)
        self.executor.load_scaler(resumed.scaler)
        for name, tensor in self._extra_state().items():
            if (saved := resumed.extra(name)) is not None:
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
        return {"images": len(self.order.indices), **self.monitor.summary()}
