"""Which folder a command writes to, and which checkpoint it goes on from. Anything doubtful is refused here."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from common import dist, run_folder
from common.errors import UsageError
from common.log import log_row
from common.options import Given, check_limits, flag
from moco.checkpoints import files
from moco.checkpoints.format import KINDS, NOTHING, PRETRAIN, Checkpoint, DataRecord, Lineage
from moco.config import released
from moco.config.options import TrainingOptions
from moco.config.resolve import Derive, Facts, Origin, Resolved, derive_nothing, resolve
from moco.samples.layouts import data_name
from moco.samples.table import Samples

O = TypeVar("O", bound=TrainingOptions)  # noqa: E741
_OUR_FILES = ("*.pth.tar", run_folder.CONFIG, run_folder.SUMMARY, "metrics.jsonl")


@dataclass(frozen=True)
class Request(Generic[O]):
    """What a command asks to train, with the checkpoints that it names."""

    kind: str
    cls: type[O]
    given: Given
    weights: Checkpoint | None  # that a new run takes its backbone from
    resumed: Checkpoint | None
    derive: Derive = derive_nothing

    def resolve(self, facts: Facts | None = None, earlier: Checkpoint | None = None) -> Resolved[O]:
        return resolve(
            self.cls,
            self.given,
            weights=self.weights.stored if self.weights else None,
            resumed=self.resumed.stored if self.resumed else None,
            earlier=earlier.stored if earlier else None,
            may_extend=self.names_the_run_of(earlier),
            facts=facts,
            derive=self.derive,
        )

    def names_the_run_of(self, checkpoint: Checkpoint | None) -> bool:
        return bool(checkpoint and self.resumed and _same(self.resumed.path.parent, checkpoint.path.parent))

    def to_open(self, samples: Samples | None) -> O:
        """The settings to open the data with. If the run has begun already, they have the rules that it began with."""
        options = self.resolve().options
        folder = self.folder(samples.name if samples else data_name(options.data or ""))

        def its_settings() -> dict[str, Any]:
            return run_folder.read_settings(folder) if files.is_run_folder(folder) else {}

        stored = dist.from_rank_zero(its_settings, "to look at the run folder")
        check_limits(self.cls, self.given.settings, exempt=stored or (self.resumed.settings if self.resumed else {}))
        return replace(options, **{name: stored.get(name, first) for name, first in released.RULES.items() if stored})

    def folder(self, data: str) -> Path:
        asked, weights, resumed = self.resolve(), self.weights, self.resumed

        def choose() -> Path:
            if asked.options.output_dir is not None:
                return Path(asked.options.output_dir).expanduser()
            if resumed is not None and resumed.is_ours and run_folder.is_ours(resumed.path.parent):
                return resumed.path.parent
            identity = [asked.naming(), weights and weights.digest, resumed and resumed.digest]
            return run_folder.default_folder(self.kind, data, identity)

        return dist.from_rank_zero(choose, "to name the run")


@dataclass(frozen=True)
class Start(Generic[O]):
    kind: str
    resolved: Resolved[O]
    folder: Path
    checkpoint: Checkpoint | None  # to go on from
    lineage: Lineage

    def with_measured(self, **settings: Any) -> "Start[O]":
        """Record what was decided by the clock as derived settings, which every resume keeps."""
        resolved = replace(self.resolved, options=replace(self.resolved.options, **settings))
        origins = {**self.lineage.origins, **dict.fromkeys(settings, Origin.DERIVED)}
        return replace(self, resolved=resolved, lineage=self.lineage._replace(origins=origins))

    def with_teacher(self, teacher: Checkpoint | None) -> "Start[O]":
        """What labels have taught a teacher, it passes on."""
        if self.checkpoint is not None or teacher is None or (taught := teacher.backbone_taught) is None:
            return self
        both = taught if self.lineage.fine_tuning is None else NOTHING
        return replace(self, lineage=self.lineage._replace(fine_tuning=both))

    def forget_tensors(self, request: Request[O]) -> None:
        """Once the model has them, or a run would hold its checkpoints in memory to its end."""
        for checkpoint in filter(None, (self.checkpoint, request.resumed, request.weights)):
            checkpoint.forget_tensors()

    @property
    def in_place(self) -> bool:
        """Whether the checkpoint is the folder's own, so that the folder's logs and files continue."""
        return (
            self.checkpoint is not None and self.checkpoint.is_ours and _same(self.checkpoint.path.parent, self.folder)
        )


def load_resumed(location: str | None, kind: str) -> Checkpoint | None:
    """Only rank 0 reads it, so the nodes need no shared file system."""
    if not location:
        return None
    resumed = dist.from_rank_zero(lambda: files.load(location), "to read the checkpoint")
    if resumed.kind != kind:
        other = "--init-from" if kind == PRETRAIN else "--pretrained"
        raise UsageError(
            f"--resume needs {KINDS[kind]}, but {resumed.path} is {KINDS[resumed.kind]}; {other} takes its backbone"
        )
    return resumed


@contextmanager
def start_run(request: Request[O], samples: Samples, facts: Facts) -> Iterator[Start[O]]:
    """Hold the run's folder. If a run is there already, it must be this one, and goes on."""
    folder, dry_run, resumed = request.folder(samples.name), request.resolve().options.dry_run, request.resumed
    with ExitStack() as stack:

        def claim() -> Checkpoint | None:
            if not dry_run:
                stack.enter_context(run_folder.locked(folder))
            return _newest_in(folder, request.kind, dry_run)

        earlier = dist.from_rank_zero(claim, "to open the run folder")
        resolved = request.resolve(facts, earlier)
        log_derived(resolved)
        lineage = _lineage(request, resolved, samples)
        if earlier is not None:
            _check_same_beginning(request, earlier, lineage)
            lineage = earlier.lineage._replace(data=lineage.data)
            if resumed is not None and resumed.step < earlier.step:
                dist.rank_zero_info(
                    f"{folder} is further on than {resumed.path}, so it goes on from its own newest checkpoint; "
                    "to branch off instead, give a new --output-dir"
                )
        if request.weights and resumed and not (resumed.is_ours and resumed.lineage.weights == lineage.weights):
            dist.rank_zero_warn(f"{request.cls.weights_flag} has no effect: all weights come from --resume")
        checkpoint = earlier or resumed
        if checkpoint is not None and checkpoint.is_ours:
            _check_same_data(checkpoint, lineage.data, resolved.options)
        yield Start(request.kind, resolved, folder, checkpoint, lineage)


def log_derived(resolved: Resolved[Any]) -> None:
    for name, (value, reason) in resolved.derived.items():
        if isinstance(value, bool):
            setting = flag(name if value else f"no_{name}")
        else:
            setting = " ".join(map(str, [flag(name), *(value if isinstance(value, tuple) else [value])]))
        if reason:
            log_row("auto", f"{setting:<26} {reason}")


def _lineage(request: Request[O], resolved: Resolved[O], samples: Samples) -> Lineage:
    weights, resumed = request.weights, request.resumed
    inherited = resumed.lineage if resumed and resumed.is_ours else None
    return Lineage(
        data=DataRecord(samples.fingerprint, len(samples.source), list(samples.outputs)),
        weights=weights.digest if weights else inherited and inherited.weights,
        resumed_from=resumed.digest if resumed else None,
        origins=resolved.origins,
        fine_tuning=inherited.fine_tuning if inherited else weights.backbone_taught if weights else None,
    )


def _newest_in(folder: Path, kind: str, dry_run: bool) -> Checkpoint | None:
    if not (files.is_run_folder(folder) or run_folder.is_ours(folder)):
        if foreign := [path for pattern in _OUR_FILES for path in folder.glob(pattern)]:
            raise UsageError(f"{folder} holds {foreign[0].name} but no run of ours: give another --output-dir")
        return None
    newest = files.load_newest(folder)
    if newest is None:
        return None
    if not newest.is_ours or newest.kind != kind:
        raise UsageError(f"{folder} holds {KINDS[newest.kind]} from another run: give another --output-dir")
    last = folder / files.LAST
    if newest.path != last and last.exists() and not dry_run:  # or the next save would rotate it over the good one
        last.replace(folder / f"{files.LAST}.damaged")
    return newest


def _check_same_beginning(request: Request[O], earlier: Checkpoint, now: Lineage) -> None:
    if now.weights != earlier.lineage.weights:
        how = f"began from other {request.cls.weights_flag} weights"
    elif now.resumed_from not in (None, earlier.lineage.resumed_from) and not request.names_the_run_of(earlier):
        how = f"did not begin from {request.given.settings['resume']}"
    else:
        return
    raise UsageError(f"{earlier.path.parent} holds a run that {how}: give another --output-dir")


def _check_same_data(start: Checkpoint, now: DataRecord, options: TrainingOptions) -> None:
    then = start.lineage.data
    if then.fingerprint == now.fingerprint:
        return
    if then.fingerprint.partition("/")[0] == now.fingerprint.partition("/")[0] and start.state(0)["skipped"]:
        dist.rank_zero_warn("files have changed in size since the last save; they are taken to be the bad ones, mended")
        return
    if then.images != now.images:
        change = f"{then.images:,} images then, {now.images:,} now"
    elif then.classes != now.classes:
        change = f"classes differ: {', '.join(sorted(set(then.classes) ^ set(now.classes))[:5])}"
    else:
        change = "as many images, but with other names, sizes or labels"
    fresh = f"--init-from {start.path} and " if start.kind == PRETRAIN else ""
    raise UsageError(
        f"{options.data or 'the data'} is not the data that {start.path} was trained on ({change}). If that data has "
        f"moved, name its new place; to train on this data, give {fresh}a new --output-dir"
    )


def _same(first: Path, second: Path) -> bool:
    return os.path.realpath(first) == os.path.realpath(second)
