"""A run in progress: how far it is, and the files that say so. Only rank 0 writes, but every rank keeps count."""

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
from moco.checkpoints import checkpoint
from moco.engine.resume import Start


@dataclass
class State:
    """Everything that a resume needs besides the model and the optimizer."""

    step: int = 0
    restarts: int = 0
    closed_step: int = -1  # the last epoch boundary whose evaluation is done
    unlogged: list[list[float]] = field(default_factory=list)  # each step's figures since the last line of the log
    timed_images: int = 0
    timed_seconds: float = 0.0
    results: dict[str, Any] = field(default_factory=dict)  # for the summary
    skipped: dict[int, str] = field(default_factory=dict)
    recent_files: list[str] = field(default_factory=list)  # epoch checkpoints to delete in turn; "" for one that lasts
    log_lengths: dict[str, int] = field(default_factory=dict)


class Run:
    def __init__(self, start: Start[Any], steps_per_epoch: int) -> None:
        self.start, self.folder, self.steps_per_epoch = start, start.folder, steps_per_epoch
        self.options = start.options
        if self.options.data is not None:  # absolute, so that the probe finds the data from anywhere
            self.options = replace(self.options, data=os.path.abspath(os.path.expanduser(self.options.data)))
        self.state = State(step=self.options.start_epoch * steps_per_epoch)
        if (resumed := start.checkpoint) is not None:
            content = resumed.content
            if resumed.is_ours:
                self.state = State(step=content["step"], restarts=content["restarts"], **content["progress"])
            else:
                self.state = State(step=int(content.get("epoch", 0)) * steps_per_epoch)
            self.state.restarts += 1
            if not start.in_place:
                self.state.recent_files, self.state.log_lengths = [], {}
            named = os.path.basename(self.options.resume)  # must last, for the same command to work again
            self.state.recent_files = ["" if name == named else name for name in self.state.recent_files]
        self._log: MetricsLog | None = None

    @property
    def epoch(self) -> int:
        """Epochs completed."""
        return self.state.step // self.steps_per_epoch

    @dist.rank_zero_only
    def open(self) -> None:
        run_folder.write_config(self.folder, self.options)
        self._log = MetricsLog(self.folder, self.state.log_lengths)
        self._log.add_hyperparameters(self.options.settings(Scope.RECIPE))

    def close(self) -> None:
        if self._log is not None:
            self._log.close()

    def log_figures(self, section: str, figures: Mapping[str, float]) -> None:
        """Under the number, from 1, of the epoch that the last step belonged to."""
        if self._log is not None:
            self._log.add_figures(section, self.state.step, -(-self.state.step // self.steps_per_epoch), figures)

    def log_picture(self, tag: str, pixels: NDArray[np.uint8]) -> None:
        if self._log is not None:
            self._log.add_picture(tag, self.state.step, pixels)

    def save(self, entries: Mapping[str, Any], also_as: Sequence[str], delete: Sequence[str]) -> None:
        """The last checkpoint is written after its copies: a run that dies in between writes them again."""
        if self._log is None:
            return
        progress = asdict(self.state) | {"log_lengths": self._log.mark()}
        content = checkpoint.serialise(
            kind=self.start.kind,
            arch=self.options.arch,
            epoch=self.epoch,
            step=progress.pop("step"),
            restarts=progress.pop("restarts"),
            progress=progress,
            settings=self.options.settings(Scope.RECIPE) | self.options.settings(Scope.RUN),
            **self.start.identity,
            **entries,
        )
        for name in also_as:
            write_atomically(self.folder / name, content)
        write_atomically(self.folder / checkpoint.LAST, content, keep_old_as=self.folder / checkpoint.PREVIOUS)
        for name in delete:
            with writing(self.folder / name):
                (self.folder / name).unlink(missing_ok=True)

    @dist.rank_zero_only
    def write_summary(self, summary: Mapping[str, Any]) -> None:
        run_folder.write_summary(self.folder, summary)
