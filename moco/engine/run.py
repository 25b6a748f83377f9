"""A run in progress: how far it is, and the files that say so. Only rank 0 writes, but every rank keeps count."""

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common import dist, run_folder
from common.files import write_atomically, writing
from common.metrics import MetricsLog
from common.options import Scope
from moco.checkpoints import files
from moco.checkpoints.format import LINCLS, Checkpoint, Lineage, Trained, serialise
from moco.config.resolve import Origin, Settings
from moco.engine.request import Request, is_same_folder
from moco.images.skipped import Skipped
from moco.samples import stored
from moco.samples.data import Data
from moco.samples.table import Samples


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
    """A folder, with the kind, settings, samples and state of what is trained in it. `resume.open_run` makes one."""

    def __init__(
        self, kind: str, folder: Path, settings: Settings[Any], data: Data, lineage: Lineage, resumed: Checkpoint | None
    ) -> None:
        self.kind = kind
        self.folder = folder
        self.settings = replace(settings, options=_with_absolute_paths(settings.options))
        self.data = data
        self.lineage = lineage
        self.resumed = resumed  # the checkpoint to go on from
        self.steps_per_epoch = 1
        self.state = State() if resumed is None else State(**resumed.state)
        if resumed is not None:
            self.state.restarts += 1
            if not self.is_in_place:
                self.state.recent_files = []
                self.state.log_lengths = {}
            named = os.path.basename(self.options.resume)  # must last, for the same command to work again
            self.state.recent_files = ["" if name == named else name for name in self.state.recent_files]
        self.skipped = Skipped(self.samples.source, self.options.max_skipped, self.state.skipped)
        self._log: MetricsLog | None = None
        self._waiting: dict[str, tuple[Trained, dict[str, Any]]] = {}

    @property
    def options(self) -> Any:
        return self.settings.options

    @property
    def samples(self) -> Samples:
        return self.data.samples

    @samples.setter
    def samples(self, samples: Samples) -> None:
        self.data = replace(self.data, samples=samples)

    @property
    def is_in_place(self) -> bool:
        """Whether the checkpoint is the folder's own, so that the folder's logs and files continue."""
        return bool(self.resumed and self.resumed.lineage and is_same_folder(self.resumed.path.parent, self.folder))

    def release(self, request: Request) -> None:
        """Once the model has their tensors, or a run would hold its weights and checkpoints in memory to its end."""
        for weights in filter(None, (request.weights, request.teacher)):
            weights.release()
        for checkpoint in filter(None, (request.resumed, self.resumed)):
            checkpoint.trained.release()

    def schedule(self, steps_per_epoch: int) -> None:
        """A checkpoint that knows no step in epochs of this length goes on from the start of its epoch."""
        self.steps_per_epoch = steps_per_epoch
        if self.resumed is None:
            self.state.step = self.options.start_epoch * steps_per_epoch
        elif self.resumed.lineage is None or (self.epoch != self.resumed.epoch and not self.counts_steps):
            was_closed = self.state.closed_step == self.state.step
            self.state.step = self.resumed.epoch * steps_per_epoch
            self.state.closed_step = self.state.step if was_closed else -1

    @property
    def epoch(self) -> int:
        """Epochs completed."""
        return self.state.step // self.steps_per_epoch

    @property
    def total_steps(self) -> int:
        return self.options.steps if self.counts_steps else self.options.epochs * self.steps_per_epoch

    @property
    def counts_steps(self) -> bool:
        """And not epochs."""
        return getattr(self.options, "steps", None) is not None

    def record(self, **settings: Any) -> None:
        """What the clock has decided becomes a derived setting, which every resume keeps."""
        options = replace(self.options, **settings)
        origins = {**self.settings.origins, **dict.fromkeys(settings, Origin.DERIVED)}
        self.settings = replace(self.settings, options=options, origins=origins)
        if self._log is not None:
            run_folder.write_config(self.folder, self.options)

    @dist.rank_zero_only
    def open(self) -> None:
        if self._log is not None:
            return
        run_folder.write_config(self.folder, self.options)
        write_atomically(self.folder / files.SAMPLES, memoryview(stored.serialise(self.samples)))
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
            twin = self.folder / name if self.kind == LINCLS else None  # pretraining's are worth real copies
        write_atomically(self.folder / files.LAST, content, keep_old_as=self.folder / files.PREVIOUS, same_as=twin)
        for name in delete:
            with writing(self.folder / name):
                (self.folder / name).unlink(missing_ok=True)

    def _state(self) -> dict[str, Any]:
        return asdict(self.state) | {"log_lengths": self._log.mark() if self._log else {}}

    def _serialise(self, trained: Trained, state: Mapping[str, Any]) -> memoryview:
        checkpoint = Checkpoint(
            kind=self.kind,
            settings=self.options.settings(Scope.RECIPE, Scope.RUN),
            origins=self.settings.origins,
            spec=self.settings.spec,
            lineage=self.lineage,
            epoch=state["step"] // self.steps_per_epoch,
            state=state,
            trained=trained,
        )
        return serialise(checkpoint)

    @dist.rank_zero_only
    def write_summary(self, summary: Mapping[str, Any]) -> None:
        run_folder.write_summary(self.folder, summary)


def _with_absolute_paths(options: Any) -> Any:
    """So that a probe finds the data from anywhere."""
    data = options.data and os.path.abspath(os.path.expanduser(options.data))
    tables = tuple(os.path.abspath(name) if os.path.isfile(name) else name for name in options.labels)
    return replace(options, data=data, labels=tables)
