"""A run in progress: how far it is, and the files that say so. Only rank 0 writes, but every rank keeps count."""

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common import dist, run_folder
from common.files import write_atomically, writing
from common.metrics import MetricsLog
from common.options import Scope
from moco.checkpoints import files
from moco.checkpoints.format import LINCLS, Trained, serialise
from moco.engine.resume import Start
from moco.images.skipped import Skipped
from moco.images.source import Source


@dataclass
class State:
    """Everything that a resume needs besides the model and the optimizer."""

    step: int = 0
    restarts: int = 0
    closed_step: int = -1  # the last epoch boundary whose evaluation is done
    unlogged: list[list[float]] = field(default_factory=list)  # each step's metrics since the last line of the log
    metric_names: list[str] = field(default_factory=list)  # of their columns
    timed_images: int = 0
    timed_seconds: float = 0.0
    results: dict[str, Any] = field(default_factory=dict)  # for the summary
    skipped: dict[int, str] = field(default_factory=dict)
    recent_files: list[str] = field(default_factory=list)  # epoch checkpoints to delete in turn; "" for one that lasts
    log_lengths: dict[str, int] = field(default_factory=dict)


class Run:
    def __init__(self, start: Start[Any], source: Source, steps_per_epoch: int) -> None:
        self.start, self.folder, self.steps_per_epoch = start, start.folder, steps_per_epoch
        self.options = start.resolved.options
        if self.options.data is not None:  # absolute, so that the probe finds the data from anywhere
            self.options = replace(self.options, data=os.path.abspath(os.path.expanduser(self.options.data)))
        tables = tuple(os.path.abspath(name) if os.path.isfile(name) else name for name in self.options.labels)
        self.options = replace(self.options, labels=tables)
        self.state = State(step=self.options.start_epoch * steps_per_epoch)
        if start.checkpoint is not None:
            self.state = State(**start.checkpoint.state(steps_per_epoch))
            self.state.restarts += 1
            if not start.in_place:
                self.state.recent_files, self.state.log_lengths = [], {}
            named = os.path.basename(self.options.resume)  # must last, for the same command to work again
            self.state.recent_files = ["" if name == named else name for name in self.state.recent_files]
        self.skipped = Skipped(source, self.options.max_skipped, self.state.skipped)
        self._log: MetricsLog | None = None
        self._waiting: dict[str, tuple[Trained, dict[str, Any]]] = {}

    @property
    def epoch(self) -> int:
        """Epochs completed."""
        return self.state.step // self.steps_per_epoch

    @property
    def total_steps(self) -> int:
        return getattr(self.options, "steps", None) or self.options.epochs * self.steps_per_epoch

    def fix_steps(self, steps: int) -> None:
        self.options, self.start = replace(self.options, steps=steps), self.start.with_measured(steps=steps)
        if self._log is not None:
            run_folder.write_config(self.folder, self.options)

    @dist.rank_zero_only
    def open(self) -> None:
        if self._log is not None:
            return
        run_folder.write_config(self.folder, self.options)
        self._log = MetricsLog(self.folder, self.state.log_lengths)
        self._log.add_hyperparameters(self.options.settings(Scope.RECIPE))

    def close(self) -> None:
        if self._log is not None:
            self._log.close()

    def log_metrics(self, section: str, metrics: Mapping[str, float]) -> None:
        """Under the number, from 1, of the epoch that the last step belonged to."""
        if self._log is not None:
            self._log.add_metrics(section, self.state.step, -(-self.state.step // self.steps_per_epoch), metrics)

    def log_picture(self, tag: str, pixels: NDArray[np.uint8]) -> None:
        if self._log is not None:
            self._log.add_picture(tag, self.state.step, pixels)

    def save_later(self, trained: Trained, names: Sequence[str]) -> None:
        """As it is now, but written with the next save, unless a newer one takes its place."""
        if self._log is not None:
            self._waiting |= dict.fromkeys(names, copy.deepcopy((trained, self._state())))

    def save(self, trained: Trained, also_as: Sequence[str], delete: Sequence[str]) -> None:
        """The last checkpoint is written after its copies: a run that dies in between writes them again."""
        if self._log is None:
            return
        for name, waiting in self._waiting.items():
            if name not in also_as:
                write_atomically(self.folder / name, self._serialise(*waiting))
        self._waiting.clear()
        content, twin = self._serialise(trained, self._state()), None
        for name in also_as:
            write_atomically(self.folder / name, content, same_as=twin)
            twin = self.folder / name if self.start.kind == LINCLS else None  # pretraining's are worth real copies
        write_atomically(self.folder / files.LAST, content, keep_old_as=self.folder / files.PREVIOUS, same_as=twin)
        for name in delete:
            with writing(self.folder / name):
                (self.folder / name).unlink(missing_ok=True)

    def _state(self) -> dict[str, Any]:
        return asdict(self.state) | {"log_lengths": self._log.mark() if self._log else {}}

    def _serialise(self, trained: Trained, state: Mapping[str, Any]) -> memoryview:
        settings, epoch = self.options.settings(Scope.RECIPE, Scope.RUN), state["step"] // self.steps_per_epoch
        return serialise(self.start.kind, settings, self.start.lineage, trained, epoch=epoch, state=state)

    @dist.rank_zero_only
    def write_summary(self, summary: Mapping[str, Any]) -> None:
        run_folder.write_summary(self.folder, summary)
