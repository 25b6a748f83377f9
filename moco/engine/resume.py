"""Opening a run: a new one, or one that has begun and goes on. Anything doubtful is refused here."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from common import dist, run_folder
from common.errors import UsageError
from common.log import log_row
from common.options import flag
from common.text import counted
from moco.checkpoints import files
from moco.checkpoints.format import KINDS, LINCLS, PRETRAIN, Checkpoint, DataRecord, Lineage
from moco.checkpoints.importers import checkpoint_in
from moco.checkpoints.migration.data import Match, compare, with_its_split
from moco.checkpoints.migration.encoders import was_misread
from moco.checkpoints.migration.pixels import misread_image
from moco.config.options import TrainingOptions
from moco.config.resolve import Settings, differences, go_on, resolve
from moco.config.spec import CUSTOM
from moco.engine.request import Request, is_same_folder
from moco.engine.run import Run
from moco.models.backbones import check_spec, with_its_config
from moco.samples import stored
from moco.samples.checksums import UNREAD, checksums
from moco.samples.data import Data, list_asked, list_samples
from moco.samples.ipc import deserialise
from moco.samples.seen import NOTHING
from moco.samples.table import Samples

Decide = Callable[[Data], Settings[Any]]  # a new run's settings, once its data has been seen


@contextmanager
def open_run(request: Request, decide: Decide) -> Iterator[Run]:
    """Hold the run's folder. If a run is there already, it must be this one."""
    folder, dry_run = request.folder(), bool(request.given.settings.get("dry_run"))
    with ExitStack() as stack:

        def claim() -> Checkpoint | None:
            if not dry_run:
                stack.enter_context(run_folder.locked(folder))
            return _newest_in(folder, request.kind, dry_run)

        earlier = dist.from_rank_zero(claim, "to open the run folder")
        _check_resumed(request, folder)
        if earlier is not None:
            _check_earlier(request, earlier)
        begun = earlier or request.resumed
        if begun is None or begun.lineage is None:
            yield _new_run(request, folder, decide)
        else:
            lineage = begun.lineage if earlier else begun.lineage._replace(**request.begins_from)
            yield _begun_run(request, folder, begun, lineage)


def log_derived(settings: Settings[Any]) -> None:
    options = settings.options
    for name, reason in settings.reasons.items():
        if name == "epochs" and (options.time or options.steps is not None):  # they only scale the schedules then
            continue
        value = getattr(options, name)
        if isinstance(value, bool):
            setting = flag(name if value else f"no_{name}")
        else:
            setting = " ".join(map(str, [flag(name), *(value if isinstance(value, tuple) else [value])]))
        log_row("auto", f"{setting:<26} {reason}")


def _new_run(request: Request, folder: Path, decide: Decide) -> Run:
    """It may go on from another program's checkpoint."""
    asked = resolve(request.options_for(request.given.settings), request.given, request.weights)
    if asked.spec.arch != CUSTOM and not getattr(asked.options, "auto", False):
        check_spec(asked.spec)  # before the data is listed, which can take minutes
    data = Data.of(_with_checksums(list_asked(asked, request.own_samples)), asked)
    data.check_pages(asked)
    settings = _standing_alone(decide(data))
    backbone_seen = NOTHING
    for weights in filter(None, (request.weights, request.teacher)):
        backbone_seen |= weights.seen
    lineage = Lineage(data=DataRecord.of(data.samples), backbone_seen=backbone_seen, **request.begins_from)
    return Run(request.kind, folder, settings, data, lineage, request.resumed)


def _begun_run(request: Request, folder: Path, begun: Checkpoint, lineage: Lineage) -> Run:
    settings = go_on(request.options_for(begun.settings), request.given, begun, is_resume=request.resumed is not None)
    settings = _standing_alone(settings)
    if begun.kind == LINCLS and was_misread(lineage.data, settings.spec):
        raise UsageError(f"{begun.path} was begun by a release that misread this backbone: give a new --output-dir")
    try:
        samples = _by_its_table(begun, lineage.data, settings.options, request.own_samples)
        if samples is None:
            samples, begun = _by_the_rules(begun, lineage.data, settings.options, request.own_samples)
            samples = _with_checksums(samples)
    except stored.ChangedData as change:
        raise _other_data(
            begun, settings.options, f"is not the data that {begun.path} was trained on ({change})"
        ) from None
    if name := misread_image(lineage.data, begun.spec, samples.source):
        if begun.kind == LINCLS:
            raise UsageError(
                f"{begun.path} was begun by a release that misread files such as {name}: give a new --output-dir"
            )
        dist.rank_zero_warn(f"files such as {name} were misread when this run began: it goes on by today's reading")
    lineage = lineage._replace(data=DataRecord.of(samples))
    return Run(request.kind, folder, settings, Data.of(samples, settings), lineage, begun)


def _standing_alone(settings: Settings[Any]) -> Settings[Any]:
    spec = dist.from_rank_zero(lambda: with_its_config(settings.spec), "to read the model's config")
    return replace(settings, spec=spec, options=replace(settings.options, arch_config=spec.arch_config))


def _by_its_table(begun: Checkpoint, then: DataRecord, options: TrainingOptions, own: Samples | None) -> Samples | None:
    """None if the run's table does not lie beside the checkpoint."""

    def read() -> bytes | None:
        with suppress(OSError, stored.DamagedTable):
            content = begun.path.with_name(files.SAMPLES).read_bytes()
            return content if DataRecord.of(deserialise(content)).reading == then.reading else None
        return None

    table, data = dist.from_rank_zero(read, "to read the run's table"), options.data if own is None else own
    if table is None or data is None:
        return None
    is_finished = dist.from_rank_zero(lambda: run_folder.read_summary(begun.path.parent), "to read").get("finished")
    mended = bool(begun.state["skipped"]) and bool(options.resume or not is_finished)
    samples = dist.once_per_node_first(
        lambda: stored.rejoin(table, data, options, may_have_mended=mended, minds_labels=begun.kind == LINCLS),
        "to find the images",
    )
    samples = _with_checksums(samples)
    changed = _changed(deserialise(table), samples)
    if mended and begun.epoch:  # it has met every bad file by now
        unexplained = [index for index in changed if index not in begun.state["skipped"]]
    else:
        unexplained = [] if mended else changed
    if unexplained:
        raise stored.ChangedData(
            f"{counted(len(unexplained), 'image')} changed, such as {samples.source.name(unexplained[0])}"
        )
    if changed:
        _warn_of_mended_files()
    return samples


def _with_checksums(samples: Samples) -> Samples:
    """Of files. Other images have theirs as stamps."""
    if samples.held is not None:
        return samples
    return samples.with_columns(checksum=dist.from_rank_zero(lambda: checksums(samples.source), "to read the images"))


def _changed(then: Samples, now: Samples) -> list[int]:
    is_changed = then.table["stamp"].to_numpy() != now.table["stamp"].to_numpy()
    old, new = then.column("checksum"), now.column("checksum")
    if old is not None and new is not None:
        is_changed |= (old != new) & (old != UNREAD) & (new != UNREAD)
    return list(map(int, np.flatnonzero(is_changed)))


def _by_the_rules(
    begun: Checkpoint, then: DataRecord, options: TrainingOptions, own: Samples | None
) -> tuple[Samples, Checkpoint]:
    """Under another reading, the checkpoint loses what it knew of images by their numbers."""
    samples = list_samples(options, own)
    match = dist.from_rank_zero(lambda: compare(then, samples), "to compare the data")
    if match == Match.RESIZED:
        if samples.held is not None or not begun.state["skipped"]:
            raise stored.ChangedData("the same names and labels, but other sizes or pixels")
        _warn_of_mended_files()
    if match in (Match.SAME, Match.RESIZED):
        return with_its_split(then, samples), begun

    change = _change(then, samples)
    if own is not None and own.held is not None:  # no rule reads a Dataset
        raise stored.ChangedData(change)
    if begun.kind == LINCLS and (then.classes != list(samples.outputs) or begun.trained.seen is None):
        raise _other_data(begun, options, f"is not the data that {begun.path} was trained on ({change})")
    if match == Match.UNSURE and not options.reread_data:
        raise _other_data(
            begun,
            options,
            f"does not read as it did for {begun.path} ({change}). If only our rules for reading it have changed, "
            "--reread-data goes on",
        )
    dist.rank_zero_warn(f"the data was read differently when this run began ({change}): it goes on by today's reading")
    results = {
        name: value for name, value in begun.state["results"].items() if name not in ("baselines", "knn_at_start")
    }
    return samples, replace(begun, state={**begun.state, "skipped": {}, "results": results})


def _change(then: DataRecord, samples: Samples) -> str:
    if then.images != len(samples):
        return f"{then.images:,} images then, {len(samples):,} now"
    if differing := sorted(set(then.classes) ^ set(samples.outputs)):
        return f"classes differ: {', '.join(differing[:5])}"
    return "as many images, but with other names, pixels or labels"


def _other_data(begun: Checkpoint, options: TrainingOptions, how: str) -> UsageError:
    fresh = f"--init-from {begun.path} and " if begun.kind == PRETRAIN else ""
    return UsageError(
        f"{options.data or 'the data'} {how}. If that data has moved, name its new place; to train on this data, "
        f"give {fresh}a new --output-dir"
    )


def _warn_of_mended_files() -> None:
    dist.rank_zero_warn("files have changed since the last save; they are taken to be the bad ones, mended")


def _newest_in(folder: Path, kind: str, dry_run: bool) -> Checkpoint | None:
    if not (files.is_run_folder(folder) or run_folder.is_ours(folder)):
        if foreign := [path for pattern in run_folder.FILES for path in folder.glob(pattern)]:
            raise UsageError(f"{folder} holds {foreign[0].name} but no run of ours: give another --output-dir")
        return None
    if (file := files.load_newest(folder)) is None:
        return None
    newest = checkpoint_in(file)
    if newest.lineage is None or newest.kind != kind:
        raise UsageError(f"{folder} holds {KINDS[newest.kind]} from another run: give another --output-dir")
    last = folder / files.LAST
    if newest.path != last and last.exists() and not dry_run:  # or the next save would rotate it over the good one
        last.replace(folder / f"{files.LAST}.damaged")
    return newest


def _check_resumed(request: Request, folder: Path) -> None:
    if (resumed := request.resumed) is None:
        return
    cls, given = request.options_for({**request.given.settings, **resumed.settings}), request.given
    if resumed.lineage is None:  # of its settings, only some are known
        given = replace(given, typed={n: v for n, v in given.settings.items() if n in resumed.settings}, recipe={})
    if found := differences(cls, given, None, resumed, is_resume=True):
        raise UsageError(
            f"{resumed.path} was trained with other settings: {found}. A resume can only add --epochs; to start a new "
            f"run from its weights, use {cls.weights_flag}"
        )
    if resumed.lineage and resumed.lineage.own_transform and not request.own_transform:
        raise UsageError("this run has a transform of your own: use it from Python, and pass that as `transform`")
    if resumed.lineage and not request.has_teacher(resumed.lineage.teacher):
        raise UsageError(f"{resumed.path} was trained with another --teacher, or with other weights under its name")
    if request.weights and not (resumed.lineage and request.weights.are(resumed.lineage.weights)):
        unused = f"{cls.weights_flag} has no effect: all weights come from --resume"
        if request.kind == PRETRAIN:
            raise UsageError(f"{unused}, and that run did not begin from these. Give one of the two")
        if resumed.lineage is None or not is_same_folder(resumed.path.parent, folder):  # or else it is refused next
            dist.rank_zero_warn(unused)  # the reference's commands have both


def _check_earlier(request: Request, earlier: Checkpoint) -> None:
    folder, resumed = earlier.path.parent, request.resumed
    if how := request.unlike(earlier):
        raise UsageError(
            f"{folder} holds a run {how}. Give another --output-dir, or continue that run with --resume {folder}, "
            "which may add --epochs"
        )
    if resumed is not None and resumed.step < earlier.step:
        dist.rank_zero_info(
            f"{folder} is further on than {resumed.path}, so it goes on from its own newest checkpoint; "
            "to branch off instead, give a new --output-dir"
        )
