"""From what the user gave to pretraining's request. The run, --dry-run, `moco check` and the API all start here."""

import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from common.errors import UsageError
from common.log import log_row
from common.options import Given, flag, read_config
from moco.checkpoints.format import PRETRAIN, Checkpoint
from moco.checkpoints.weights import RANDOM, DownloadError, load_weights
from moco.config.options import RECIPES, VIT_WIDTHS
from moco.config.resolve import Derived, Facts, Origin, Resolved
from moco.engine.resume import Request, load_resumed
from moco.methods.table import METHOD_FLAGS, METHODS, PretrainOptions
from moco.models.backbones import TIMM
from moco.pretrain import auto
from moco.pretrain.memory import DeviceMemory
from moco.pretrain.public import OFFLINE, with_public_weights
from moco.samples.data import Data

_V3_DEFAULTS = RECIPES / "mocov3-defaults.yaml"
_ONLY_IN_V3 = ("moco_m_cos", "moco_mlp_dim", "stop_grad_conv1", "warmup_epochs", "crop_min")  # of the two references


def request_for(given: Given, cls: type[PretrainOptions] = PretrainOptions) -> tuple[Request[Any], Checkpoint | None]:
    """And the teacher's weights. The time that loading weights takes, downloads and all, does not count for --time."""
    resumed = load_resumed(given.settings.get("resume"), PRETRAIN)
    if resumed is not None and resumed.optimizer is None:
        raise UsageError(f"{resumed.path} holds no optimizer, so it can't be resumed: start from it with --init-from")
    if resumed is not None and not resumed.is_ours and resumed.has_v3_keys and not given.recipe:
        log_row("resuming", f"a file of moco-v3, which holds no settings: those not given are {_V3_DEFAULTS.stem}")
        given = replace(
            given, recipe={n: v for n, v in read_config(cls, _V3_DEFAULTS).items() if n not in resumed.settings}
        )
    if given.settings.get("adapt") and resumed is None:
        given = with_public_weights(given)
    began, settings = time.time(), given.settings
    teacher_name = settings.get("teacher", resumed.settings.get("teacher", "") if resumed else "")
    if teacher_name == RANDOM:
        raise UsageError("--teacher needs trained weights; for no teacher, give --teacher none")
    try:
        weights = load_weights(settings["init_from"], settings) if settings.get("init_from") else None
        teacher = None if teacher_name in ("", "none") else load_weights(teacher_name)
    except DownloadError as error:
        raise UsageError(f"{error}. {OFFLINE}" if settings.get("adapt") else str(error)) from None
    if teacher is not None:
        name = os.path.abspath(teacher.path) if teacher.path.exists() else str(teacher.path)
        given = given.with_typed(teacher=name, teacher_digest=teacher.digest)
    elif teacher_name:
        given = replace(given.with_typed(teacher=None), recipe={**given.recipe, "teacher": None})
    given = replace(_with_implied_settings(given), at=given.at + time.time() - began)
    return Request(PRETRAIN, cls, given, weights, resumed, derive), teacher


def _with_implied_settings(given: Given) -> Given:
    """A flag may imply its method. --time spares the run its saves after each epoch; those by the clock remain."""
    settings, implied = given.settings, dict[str, Any]()
    if settings.get("time"):
        implied["save_freq"] = 10**6
    for name, entry in METHODS.items():
        if settings.get(entry.implied_by):
            if settings.get("method", name) != name:
                raise UsageError(f"{flag(entry.implied_by)} needs --method {name}, not {settings['method']}")
            implied |= {"method": name}
    return replace(given, recipe=implied | dict(given.recipe))


def facts_for(request: Request[Any], teacher: Checkpoint | None, data: Data, memory: DeviceMemory) -> Facts:
    def size_of(weights: Checkpoint | None) -> int | None:
        return weights.settings.get("image_size", PretrainOptions.image_size) if weights else None

    is_rigid = teacher is not None and teacher.settings.get("arch", "").startswith(TIMM)  # its ViTs take one size only
    teacher_size = None if is_rigid else size_of(teacher)
    return replace(data.facts, fits=memory.fits, weights_size=size_of(request.weights), teacher_size=teacher_size)


def derive(options: PretrainOptions, fixed: Mapping[str, Any], facts: Facts) -> dict[str, Derived]:
    derived = auto.derive(options, fixed, facts) if options.auto else {}
    options = replace(options, **{name: choice.value for name, choice in derived.items()})
    return derived | METHODS[options.method].load().derive(options, facts.devices)


def unused_flags(resolved: Resolved[PretrainOptions]) -> Iterator[str]:
    """Warnings. A run's config.yaml lists every setting, so in a recipe only other values than the default count."""
    options = resolved.options
    for name in sorted(METHOD_FLAGS - METHODS[options.method].flag_names()):
        origin, is_default = resolved.origins[name], getattr(options, name) == getattr(PretrainOptions, name)
        if origin == Origin.TYPED or (origin == Origin.RECIPE and not is_default):
            owners = " and ".join(method for method, entry in METHODS.items() if name in entry.flag_names())
            yield f"{flag(name)} has no effect with --method {options.method}: it belongs to --method {owners}"


def forgotten_defaults(resolved: Resolved[PretrainOptions]) -> Iterator[str]:
    """A command of moco-v3 parses here, and would train MoCo v1."""
    typed, options = {name for name, origin in resolved.origins.items() if origin == Origin.TYPED}, resolved.options
    is_plain = resolved.origins["method"] == Origin.DEFAULT and Origin.RECIPE not in resolved.origins.values()
    signs = typed.intersection(_ONLY_IN_V3)
    if not options.multiprocessing_distributed:  # theirs all have that flag, and these two suit v1 as well
        signs -= {"crop_min", "warmup_epochs"}
    if is_plain and typed.isdisjoint({"mlp", "aug_plus", "moco_k", "auto"}) and (signs or options.arch in VIT_WIDTHS):
        yield f"this trains MoCo v1; if the command is one of moco-v3's, add --config {_V3_DEFAULTS.stem}"
