"""Which folder a command writes to, and which checkpoint it goes on from. Anything doubtful is refused here."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from common import dist, run_folder
from common.errors import UsageError
from common.options import Scope, flag, pick
from moco.checkpoints import checkpoint
from moco.checkpoints.checkpoint import Checkpoint
from moco.config.options import TrainingOptions
from moco.data.dataset import Dataset

O = TypeVar("O", bound=TrainingOptions)  # noqa: E741
_OUR_FILES = ("*.pth.tar", run_folder.CONFIG, run_folder.SUMMARY, "metrics.jsonl")


@dataclass(frozen=True)
class Start(Generic[O]):
    kind: str
    options: O
    folder: Path
    checkpoint: Checkpoint | None  # to go on from
    identity: dict[str, Any]  # what the run was made from besides its settings; goes into its checkpoints

    @property
    def in_place(self) -> bool:
        """Whether the checkpoint is the folder's own, so that the folder's logs and files continue."""
        return (
            self.checkpoint is not None and self.checkpoint.is_ours and _same(self.checkpoint.path.parent, self.folder)
        )


def load_resumed(location: str, kind: str) -> Checkpoint:
    """Only rank 0 reads it, so the nodes need no shared file system."""
    resumed = dist.from_rank_zero(lambda: checkpoint.load(location), "to read the checkpoint")
    if resumed.kind != kind:
        other = "--init-from" if kind == checkpoint.PRETRAIN else "--pretrained"
        raise UsageError(
            f"--resume needs {checkpoint.KINDS[kind]}, but {resumed.path} is {checkpoint.KINDS[resumed.kind]}; "
            f"{other} takes its backbone"
        )
    return resumed


def settings_of(cls: type[O], resumed: Checkpoint | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """What the user gave, over what a resumed checkpoint says. Only its length may change."""
    if resumed is None:
        return dict(given)
    stored = pick(cls, resumed.settings)
    recipe = _recipe(cls, stored) if resumed.is_ours else stored
    wanted = {
        name: value for name, value in cls(**stored | dict(given)).settings(Scope.RECIPE).items() if name in given
    }
    if wanted.get("epochs", 0) > recipe.get("epochs", 0):
        del wanted["epochs"]
    if differences := run_folder.describe_differences(recipe, {k: v for k, v in wanted.items() if v is not None}):
        raise UsageError(
            f"{resumed.path} was trained with other settings: {differences}. A resume can only add --epochs; "
            f"to start a new run from its weights, use {_restart_flag(resumed.kind)}"
        )
    return stored | {name: value for name, value in given.items() if value is not None}


@contextmanager
def start_run(
    kind: str,
    folder: Path,
    asked: O,
    dataset: Dataset,
    resumed: Checkpoint | None,
    weights: Checkpoint | None,
    derive: Callable[[O], O],
    open_names: Collection[str],
) -> Iterator[Start[O]]:
    """Hold the run's folder. `weights` is the checkpoint that a new run takes its backbone from.

    `open_names` are the settings that a new run derives from its data and devices, with `derive`, and that an
    existing run has already fixed.
    """
    identity: dict[str, Any] = {
        "data": {"fingerprint": dataset.fingerprint, "images": len(dataset.source), "classes": list(dataset.classes)},
        "weights": weights.digest if weights else resumed.content.get("weights") if resumed else None,
        "resumed_from": resumed.digest if resumed else None,
    }
    with ExitStack() as stack:

        def claim() -> Checkpoint | None:
            if not asked.dry_run:
                stack.enter_context(run_folder.locked(folder))
            return _own_checkpoint(folder, kind, asked.dry_run)

        own = dist.from_rank_zero(claim, "to open the run folder")
        extended = own is not None and resumed is not None and _same(resumed.path.parent, folder)
        if own is not None:
            options = replace(asked, **{name: own.settings[name] for name in open_names if name in own.settings})
            _check_same_run(own, options, identity, extended)
            identity |= {"resumed_from": own.content["resumed_from"]}
            if resumed is not None and resumed.content.get("step", 0) < own.content["step"]:
                dist.rank_zero_info(
                    f"{folder} is further on than {resumed.path}, so it goes on from its own newest checkpoint; "
                    "to branch off instead, give a new --output-dir"
                )
        else:
            options = derive(asked)
        start = own or resumed
        if start is not None and start.is_ours:
            _check_same_data(start, identity["data"], asked)
        yield Start(kind, options, folder, start, identity)


def beyond_defaults(options: TrainingOptions) -> dict[str, Any]:
    """What names a run. Defaults are left out, so that a release which adds a setting still finds older runs."""
    defaults = _recipe(type(options), {})
    return {name: value for name, value in options.settings(Scope.RECIPE).items() if value != defaults[name]}


def choose_folder(
    kind: str,
    asked: TrainingOptions,
    dataset: Dataset,
    resumed: Checkpoint | None,
    weights: Checkpoint | None,
    naming: Mapping[str, Any],
) -> Path:
    def choose() -> Path:
        if asked.output_dir is not None:
            return Path(asked.output_dir).expanduser()
        if resumed is not None and resumed.is_ours and run_folder.is_ours(resumed.path.parent):
            return resumed.path.parent
        return run_folder.default_folder(
            kind, dataset.name, [naming, weights and weights.digest, resumed and resumed.digest]
        )

    return dist.from_rank_zero(choose, "to name the run")


def _own_checkpoint(folder: Path, kind: str, dry_run: bool) -> Checkpoint | None:
    if not (checkpoint.is_run_folder(folder) or run_folder.is_ours(folder)):
        if foreign := [path for pattern in _OUR_FILES for path in folder.glob(pattern)]:
            raise UsageError(f"{folder} holds {foreign[0].name} but no run of ours: give another --output-dir")
        return None
    own = checkpoint.load_newest(folder)
    if own is None:
        return None
    if not own.is_ours or own.kind != kind:
        raise UsageError(f"{folder} holds {checkpoint.KINDS[own.kind]} from another run: give another --output-dir")
    last = folder / checkpoint.LAST
    if own.path != last and last.exists() and not dry_run:  # or the next save would rotate it over the good one
        last.replace(folder / f"{checkpoint.LAST}.damaged")
    return own


def _check_same_run(own: Checkpoint, options: TrainingOptions, identity: Mapping[str, Any], extended: bool) -> None:
    folder, stored, wanted = own.path.parent, _recipe(type(options), own.settings), options.settings(Scope.RECIPE)
    if extended and wanted["epochs"] > stored["epochs"]:
        del wanted["epochs"]
    if differences := run_folder.describe_differences(stored, wanted):
        raise UsageError(
            f"{folder} holds a run with other settings: {differences}. Give another --output-dir, "
            f"or continue that run with --resume {folder}, which may add --epochs"
        )
    if identity["weights"] != own.content["weights"]:
        raise UsageError(
            f"{folder} holds a run that began from other {_restart_flag(own.kind)} weights: give another --output-dir"
        )
    if not extended and identity["resumed_from"] not in (None, own.content["resumed_from"]):
        raise UsageError(f"{folder} holds a run that did not begin from {options.resume}: give another --output-dir")


def _check_same_data(start: Checkpoint, now: Mapping[str, Any], options: TrainingOptions) -> None:
    then = start.content["data"]
    if then["fingerprint"] == now["fingerprint"]:
        return
    same_names = then["fingerprint"].partition("/")[0] == now["fingerprint"].partition("/")[0]
    if same_names and start.content["progress"]["skipped"]:
        dist.rank_zero_warn("files have changed in size since the last save; they are taken to be the bad ones, mended")
        return
    if then["images"] != now["images"]:
        change = f"{then['images']:,} images then, {now['images']:,} now"
    elif then["classes"] != now["classes"]:
        change = f"classes differ: {', '.join(sorted(set(then['classes']) ^ set(now['classes']))[:5])}"
    else:
        change = "as many images, but with other names, sizes or labels"
    fresh = f"--init-from {start.path} and " if start.kind == checkpoint.PRETRAIN else ""
    raise UsageError(
        f"{options.data or 'the data'} is not the data that {start.path} was trained on ({change}). If that "
        "data has moved, "
        f"name its new place; to train on this data, give {fresh}a new --output-dir"
    )


def _recipe(cls: type[TrainingOptions], settings: Mapping[str, Any]) -> dict[str, Any]:
    """A setting that is newer than the stored ones had its default then."""
    values = {f.name: settings.get(f.name, f.default) for f in fields(cls) if f.metadata["scope"] == Scope.RECIPE}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


def _restart_flag(kind: str) -> str:
    return flag("init_from" if kind == checkpoint.PRETRAIN else "pretrained")


def _same(first: Path, second: Path) -> bool:
    return os.path.realpath(first) == os.path.realpath(second)
