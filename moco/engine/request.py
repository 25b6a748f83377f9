"""What a command asks to train, and which folder that means."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from common import dist, run_folder
from common.errors import UsageError
from common.options import Given, Scope, names_in
from moco.checkpoints import files, migration
from moco.checkpoints.format import KINDS, PRETRAIN, Checkpoint
from moco.checkpoints.importers import checkpoint_in
from moco.checkpoints.weights import Weights
from moco.config.options import TrainingOptions
from moco.config.resolve import differences, stated
from moco.samples.layouts import data_name
from moco.samples.table import Samples

_RUNS = Path("runs")


@dataclass(frozen=True)
class Request:
    kind: str
    given: Given
    options_for: Callable[[Mapping[str, Any]], type[TrainingOptions]]  # the class of a run that has these settings
    weights: Weights | None = None  # that a new run takes its backbone from
    teacher: Weights | None = None
    resumed: Checkpoint | None = None  # that --resume names
    own_samples: Samples | None = None  # of a user's Dataset
    own_transform: bool = False
    objects: str | None = None  # see `objects.digest_of`

    @property
    def stated(self) -> dict[str, Any]:
        """By the user, or else by the weights."""
        return stated(self.options_for(self.given.settings), replace(self.given, implied={}), self.weights)[0]

    @property
    def begins_from(self) -> dict[str, Any]:
        """The parts of a run's `Lineage` that the command itself names."""
        inherited = self.resumed.lineage if self.resumed else None
        return {
            "weights": self.weights.digest if self.weights else inherited and inherited.weights,
            "teacher": self.teacher.digest if self.teacher else None,
            "resumed_from": self.resumed.digest if self.resumed else None,
            "own_transform": self.own_transform,
            "objects": self.objects,
        }

    def has_teacher(self, digest: str | None) -> bool:
        return self.teacher.are(digest) if self.teacher else digest is None

    def resumes(self, run: Checkpoint) -> bool:
        """Whether --resume names a checkpoint in that one's folder."""
        return self.resumed is not None and is_same_folder(self.resumed.path.parent, run.path.parent)

    def unlike(self, run: Checkpoint) -> str:
        """How that run is not the one that is asked for, in words that follow "a run". Empty if it is."""
        if run.kind != self.kind or run.lineage is None:
            return "of another kind"
        cls, then, now = self.options_for(run.settings), run.lineage, self.begins_from
        if found := differences(cls, self.given, self.weights, run, is_resume=self.resumed is not None):
            return f"with other settings: {found}"
        if now["weights"] != then.weights and not (self.weights and self.weights.are(then.weights)):
            return f"that began from other {cls.weights_flag} weights"
        if not self.has_teacher(then.teacher):
            return "that has another --teacher"
        if now["own_transform"] != then.own_transform:
            return "with a transform of your own" if then.own_transform else "without a transform of your own"
        if then.objects not in (None, self.objects) and self.resumed is None:
            return "with another backbone or transform of your own"
        if now["resumed_from"] not in (None, then.resumed_from) and not self.resumes(run):
            return f"that did not begin from {self.given.settings['resume']}"
        return ""

    def folder(self) -> Path:
        return dist.from_rank_zero(self._folder, "to find the run")

    def _folder(self) -> Path:
        if (named := self.given.settings.get("output_dir")) is not None:
            return Path(named).expanduser()
        if self.resumed and self.resumed.lineage and run_folder.is_ours(self.resumed.path.parent):
            return self.resumed.path.parent
        new = _RUNS / f"{self._stem}{self._digest()}"
        return new if files.is_run_folder(new) else next(filter(self._is_held_by, self.known_folders()), new)

    def known_folders(self) -> list[Path]:
        """Where this command's run may be already, the newest first."""
        if (named := self.given.settings.get("output_dir")) is not None:
            return [Path(named).expanduser()]
        return sorted(_RUNS.glob(self._stem + 8 * "[0-9a-f]"), key=os.path.getmtime, reverse=True)

    @property
    def _stem(self) -> str:
        location = self.stated.get("data") or (self.resumed and self.resumed.settings.get("data")) or ""
        name = self.own_samples.name if self.own_samples is not None else data_name(location)
        return "{}-{}-".format(self.kind, re.sub(r"[^\w.-]+", "_", name)[:40])

    def _digest(self) -> str:
        """Only keeps new runs apart. It may change, since a run is found by what it stores."""
        recipe = names_in(self.options_for(self.given.settings), Scope.RECIPE)
        settings = {name: value for name, value in self.given.settings.items() if name in recipe}
        identity = json.dumps([settings, self.begins_from, self._own_data], sort_keys=True, default=str)
        return hashlib.sha256(identity.encode()).hexdigest()[:8]

    @property
    def _own_data(self) -> str | None:
        """A Dataset has no name that would keep its runs apart from another's."""
        return None if self.own_samples is None else self.own_samples.digest

    def _is_held_by(self, folder: Path) -> bool:
        run = files.peek(folder)
        if run is None or run.lineage is None or run.lineage.resumed_from != self.begins_from["resumed_from"]:
            return False
        if self.own_samples is not None and run.lineage.data.digest not in ("", self._own_data):
            return False
        with suppress(UsageError):  # such as a method that is not known here
            digests = run.lineage.weights, run.lineage.resumed_from
            return not self.unlike(run) and migration.may_have_given(
                self.stated, folder, run.settings, run.origins, *digests
            )
        return False


def load_resumed(location: str | None, kind: str) -> Checkpoint | None:
    """Only rank 0 reads it, so the nodes need no shared file system."""
    if not location:
        return None
    resumed = dist.from_rank_zero(lambda: checkpoint_in(files.load(location)), "to read the checkpoint")
    if resumed.kind != kind:
        other = "--init-from" if kind == PRETRAIN else "--pretrained"
        raise UsageError(
            f"--resume needs {KINDS[kind]}, but {resumed.path} is {KINDS[resumed.kind]}; {other} takes its backbone"
        )
    return resumed


def is_same_folder(first: Path, second: Path) -> bool:
    return os.path.realpath(first) == os.path.realpath(second)
