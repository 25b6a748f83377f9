"""Pretraining as a task for the loop: it hands each batch to the method, and says what to check and to save."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from common import dist, hardware, seeded
from common.log import log_row
from moco.checkpoints import files
from moco.checkpoints.format import Checkpoint, Trained
from moco.data.dataset import Dataset
from moco.data.feed import Batch, TrainingFeed
from moco.data.order import Order
from moco.engine.executor import Executor, why_no_graph
from moco.engine.fast_path import use_fast_kernels
from moco.engine.optim import optimizers
from moco.engine.run import Run
from moco.evaluate.features import Extractor
from moco.methods.method import Inputs, Method
from moco.models.backbones import NAMES, place
from moco.pretrain.monitor import Monitor


class Pretraining:
    section = "pretrain"

    def __init__(
        self, run: Run, method: Method, *, dataset: Dataset, order: Order, feed: TrainingFeed, extractor: Extractor
    ) -> None:
        self.run, self.method, self.options, self.order, self.feed = run, method, method.options, order, feed
        options, precision = method.options, extractor.feed.precision
        groups = method.group_norms()
        place(method, precision)
        # A key encoder's parameters are listed too, though they get no gradient: that is the reference's layout.
        self.optimizer = optimizers.make_optimizer(
            options.optimizer,
            [{"params": list(method.parameters())}],
            options.momentum,
            options.weight_decay,
            precision,
        )
        use_fast_kernels(method, self.optimizer, precision, fast=options.fast_path, groups=groups)
        no_graph_because = why_no_graph(options, options.micro_batches)
        self.executor = Executor(method, self.optimizer, precision, no_graph_because=no_graph_because)
        if run.start.checkpoint is not None:
            self._restore(run.start.checkpoint)
        rule = type(self.optimizer).__name__
        log_row("step", f"{rule} on a batch of {options.batch_size}; {self.executor.description}")
        self.monitor = Monitor(run, method, dataset=dataset, extractor=extractor, feed=feed)

    def batches(self, steps: range) -> Iterator[Batch]:
        return self.feed.training(self.order, steps, self.method.view_plans(self.options))

    def step(self, batch: Batch, step: int) -> Tensor:
        device = dist.device()
        if self.options.arch not in NAMES:  # it may have dropout
            torch.manual_seed(seeded.integer((self.options.seed, step, dist.rank())))
        momentum = self.method.momentum(step / self.order.steps_per_epoch)
        inputs = Inputs(
            views=batch.views,
            momentum=torch.full((), momentum, device=device) if device.type == "cuda" else momentum,
            shuffle=None if batch.shuffle is None else hardware.to_device(torch.from_numpy(batch.shuffle), device),
            images=hardware.to_device(torch.from_numpy(batch.indices), device),
        )
        return self.executor.step([inputs], [self.lr(step)])

    def lr(self, step: int) -> float:
        return self.method.lr(step / self.order.steps_per_epoch)

    def evaluation_is_heavy(self, *, final: bool) -> bool:
        return self.options.knn_freq > 0 and self.monitor.is_due(final=final)

    def evaluate(self, *, final: bool) -> list[str]:
        return self.monitor.check(final=final)

    def trained(self) -> Trained:
        return Trained(
            model=self.method.state_dict(),
            optimizer=optimizers.portable_state(self.optimizer),
            scaler=self.executor.scaler.state_dict(),
            encoder=self.method.encoder_name,
            extra=self.method.extra_state(),
        )

    def _restore(self, resumed: Checkpoint) -> None:
        resumed.load_model(self.method)
        optimizers.load_state(self.optimizer, resumed.optimizer, resumed.path)
        self.executor.load_scaler(resumed.scaler)
        for name, tensor in self.method.extra_state().items():
            if (saved := resumed.extra(name)) is not None:
                tensor.copy_(saved)

    def names_to_keep(self) -> tuple[list[str], list[str]]:
        state, options, epoch = self.run.state, self.options, self.run.epoch
        name, lasting = files.EPOCH.format(epoch - 1), epoch % options.keep_every == 0 or epoch == options.epochs
        recent = [*(old for old in state.recent_files if old != name), "" if lasting else name]
        state.recent_files = recent[-options.keep_last :] if options.keep_last else []
        return [name], [old for old in recent[: -options.keep_last] if old]

    def finish(self) -> dict[str, Any]:
        return {"images": len(self.order.indices), **self.monitor.summary()}
