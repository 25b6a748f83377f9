"""The one training loop, for every method and for the probe."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from common import console, dist, hardware, run_folder, stop
from common.errors import RunError, Stopped
from common.log import log_row
from common.text import counted
from moco.checkpoints import migration
from moco.checkpoints.format import Trained
from moco.engine.executor import Executor
from moco.engine.meter import Meter
from moco.engine.profiling import profiled
from moco.engine.run import Run
from moco.images.feed import Batch
from moco.images.order import PADDING

_ACCURACIES = ("contrastive_top1", "train_top1")  # a task has one of them
_SHARE_FOR_SAVING = 0.05


class Task(Protocol):
    """What is being trained."""

    section: str  # of TensorBoard
    saves_sparingly: bool  # after an epoch, only if that leaves most of the time to training
    executor: Executor

    def batches(self, steps: range) -> Iterator[Batch]: ...

    def step(self, batch: Batch, step: int) -> Tensor: ...

    def lr(self, step: int) -> float: ...

    def evaluation_is_heavy(self, *, final: bool) -> bool:
        """Whether `evaluate` would now run the network, and so could fail for lack of memory."""

    def evaluate(self, *, final: bool) -> list[str]:
        """Called at the start, after each epoch, and when --max-steps stops the run. Returns names to save under."""

    def trained(self) -> Trained: ...

    def names_to_keep(self) -> tuple[list[str], list[str]]:
        """At the end of an epoch: names to save under, and older names to delete."""

    def finish(self) -> dict[str, Any]:
        """The task's part of the summary."""


class Loop:
    def __init__(self, task: Task, run: Run) -> None:
        self.task = task
        self.run = run
        self.state = run.state
        self.options = run.options
        self.skipped = run.skipped
        self._on_device: list[Tensor] = []  # metrics of the steps that the host has not looked at yet
        self._meter = Meter()
        self._saved_at, self._saving_seconds = time.monotonic(), 0.0
        self._vote: Callable[[], list[int]] | None = None

    @property
    def total(self) -> int:
        """--time may lower it as the run goes."""
        return self.run.total_steps

    @property
    def last(self) -> int:
        return self.total if self.options.max_steps is None else min(self.total, self.options.max_steps)

    def train(self) -> dict[str, Any]:
        """Train to the end, or to --max-steps, and return the summary."""
        state, run, epochs = self.state, self.run, round(self.total / self.run.steps_per_epoch, 1)
        if self.total:
            log_row("schedule", f"{epochs:g} epochs of {counted(run.steps_per_epoch, 'step')}, {self.total:,} in total")
        if run.resumed is not None:
            log_row("resuming", f"{run.resumed.path}, at step {state.step:,} (restart {state.restarts})")
        log_row("run folder", str(run.folder))
        if self.options.dry_run:
            dist.rank_zero_info("dry run: nothing was trained or written")
            return {}
        if run.is_in_place and state.closed_step >= self.total:
            more = "--steps" if run.counts_steps else "--epochs"
            dist.rank_zero_info(f"this run is finished; to extend it, give --resume {run.folder} and more {more}")
            state.restarts -= 1
            stored = dist.from_rank_zero(
                lambda: migration.summary(run_folder.read_summary(run.folder)), "to read the summary"
            )
            is_final = stored.get("finished") and stored["step"] == state.step
            return stored | {"folder": str(run.folder)} if is_final else self._summarise()
        with closing(run), stop.deferred():
            run.open()
            try:
                self._train()
            except Stopped:
                self._save()
                dist.rank_zero_info(f"saved at step {state.step:,} in {run.folder}; the same command resumes")
                raise
            return self._summarise()

    def _train(self) -> None:
        state, run = self.state, self.run
        if self._at_an_end() and state.closed_step != state.step:
            self._close_epoch(save=run.resumed is not None or state.step >= self.last)
        batches = self.task.batches(range(state.step, self.last))
        if self.options.profile and dist.rank() == 0:
            batches = profiled(batches, run.folder / "trace.json")
        self._meter = Meter()
        with console.Progress("", self.last, state.step, unit="step", visible=dist.rank() == 0) as progress:
            for batch in self._meter.timed(batches):
                self._stop_or_save_together()
                progress.label = f"epoch {run.epoch + 1}/{-(-self.total // run.steps_per_epoch)}"
                self._on_device.append(self.task.step(batch, state.step))
                self.skipped.note(batch.unreadable)
                state.step += 1
                self._meter.count(int((batch.indices != PADDING).sum()) * dist.world_size())
                progress.advance()
                if state.step % self.options.print_freq == 0 or state.step == self.total:
                    progress.report(self._log())
                if self._at_an_end():
                    save = state.step == self.last or (
                        run.epoch % self.options.save_freq == 0 and self._can_afford_a_save()
                    )
                    if save and self.task.evaluation_is_heavy(final=state.step >= self.total):
                        self._save()
                    self._close_epoch(save)
                if state.step >= self.last:
                    break
            if state.step < self.total:
                # What is logged after this save is cut off on resuming, so the logs match an unbroken run's.
                if state.closed_step != state.step:
                    self._save()
                if state.unlogged:
                    progress.report(self._log())
        if state.step < self.total:
            self._evaluate_at_pause()

    def _can_afford_a_save(self) -> bool:
        if not self.task.saves_sparingly:
            return True
        is_due = time.monotonic() - self._saved_at >= self._saving_seconds / _SHARE_FOR_SAVING
        return bool(dist.start_host_max(is_due, purpose="to decide on a save")()[0])

    def _at_an_end(self) -> bool:
        """Of an epoch, or of a run that ends within one."""
        return self.state.step % self.run.steps_per_epoch == 0 or self.state.step == self.total

    def _stop_or_save_together(self) -> None:
        """On GPUs the ranks act on their votes of a step ago, so that no host waits for another before a launch."""

        def vote() -> Callable[[], list[int]]:
            save_due = time.monotonic() - self._saved_at >= 60 * self.options.save_minutes
            return dist.start_host_max(stop.requested(), save_due, purpose="to reach the next step")

        signal_number, save_due = (self._vote or vote())()
        if signal_number:
            raise Stopped(signal_number)
        if save_due:
            self._save()
        if dist.device().type == "cuda" and dist.world_size() > 1:
            self._vote = vote()

    def _evaluate(self, *, final: bool) -> list[str]:
        if self.task.evaluation_is_heavy(final=final):
            self.task.executor.make_room()
        return self.task.evaluate(final=final)

    def _evaluate_at_pause(self) -> None:
        with suppress(Stopped):  # saved already, and with the logs as they must be resumed
            self._evaluate(final=True)
        dist.rank_zero_info(f"paused at --max-steps {self.last:,}; without that flag, the same command goes on")

    def _close_epoch(self, save: bool) -> None:
        with self._meter.paused():
            self._fetch_metrics()
            names = self._evaluate(final=self.state.step >= self.total)
            self.state.closed_step = self.state.step
            if names and not save and self.task.saves_sparingly:
                self.run.save_later(self.task.trained(), names)
            elif save or names:
                kept, outdated = self.task.names_to_keep() if save and self.state.step else ([], [])
                self._save(names + kept, outdated)

    def _fetch_metrics(self) -> None:
        """The one place where the host waits for the device's results."""
        self.skipped.announce()
        if not self._on_device:
            return
        rows = (dist.all_sum(torch.stack(self._on_device)) / dist.world_size()).tolist()
        if self.state.metric_names != self.task.executor.metric_names:  # a new run, or the code has changed
            self.state.unlogged = []
            self.state.metric_names = self.task.executor.metric_names
        self._on_device = []
        for step, (loss, *_) in enumerate(rows, self.state.step - len(rows) + 1):
            if not math.isfinite(loss):
                raise self._diverged(f"the loss is {loss} at step {step:,}")
        self.state.unlogged += rows

    def _log(self) -> str:
        self._fetch_metrics()
        means = np.mean(self.state.unlogged, axis=0).tolist()
        metrics = dict(zip(self.state.metric_names, means, strict=True))
        shown = [
            f"acc {value:.1f}" if name in _ACCURACIES else f"{name} {value:.4f}" for name, value in metrics.items()
        ]
        self.state.unlogged, self.state.results["loss"] = [], metrics["loss"]
        metrics["lr"] = self.task.lr(self.state.step - 1)
        line = "  ".join([*shown, f"lr {metrics['lr']:.3g}"])
        warm, (images, seconds, waited) = self._meter.warm, self._meter.take()
        if images:
            if warm:
                self.state.timed_images += images
                self.state.timed_seconds += seconds
            speed = self.state.timed_images / self.state.timed_seconds if self.state.timed_images else images / seconds
            self.state.results["images_per_second"] = speed
            metrics |= {"images_per_second": images / seconds, "data_wait_share": waited / seconds}
            line += f"  {images / seconds:,.0f} images/s  data {waited / seconds:.0%}"
        self.run.log_metrics(self.task.section, metrics)
        try:
            self.skipped.check()
        except RunError:
            self._save()
            raise
        return line

    def _save(self, also_as: Sequence[str] = (), delete: Sequence[str] = ()) -> None:
        began = time.monotonic()
        with self._meter.paused():
            self._fetch_metrics()
            trained = self.task.trained()

            def write() -> None:
                if not all(torch.stack([tensor.isfinite().all() for tensor in trained.model.values()]).tolist()):
                    raise self._diverged(f"the weights are not finite after step {self.state.step:,}")
                self.run.save(trained, also_as, delete)

            dist.from_rank_zero(write, "to save")
        self._saved_at, self._saving_seconds = time.monotonic(), time.monotonic() - began

    def _diverged(self, what: str) -> RunError:
        is_fp16 = hardware.choose_precision(self.options.precision, dist.device()) == "fp16"
        cause = "fp16 overflowed: try --precision bf16 or fp32, or" if is_fp16 else "the learning rate is too high: try"
        lr = self.task.lr(max(0, self.state.step - 1))
        return RunError(f"{what}. Most likely {cause} a lower --lr (now {lr:g}). No checkpoint was overwritten")

    def _summarise(self) -> dict[str, Any]:
        state = self.state
        self.skipped.announce()
        summary = {
            "step": state.step,
            "epoch": self.run.epoch,
            "finished": state.step >= self.total,
            "restarts": state.restarts,
            "loss": state.results.get("loss"),
            "images_per_second": state.results.get("images_per_second"),
            "skipped": len(state.skipped),
            **self.task.finish(),
            "skipped_files": sorted(state.skipped.values()),
        }
        if state.skipped:
            dist.rank_zero_info(f"{len(state.skipped):,} unreadable images were skipped; summary.json names them")
        self.run.write_summary(summary)
        return summary | {"folder": str(self.run.folder)}
