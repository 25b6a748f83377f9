"""From what the user gave to pretraining's settings. The run, --dry-run, `moco check` and the API all come this way."""

import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

from common.errors import UsageError
from common.log import log_row
from common.options import Given, did_you_mean, flag, specs_of
from moco.checkpoints.format import PRETRAIN, Checkpoint
from moco.checkpoints.importers import has_v3_keys
from moco.checkpoints.migration import RECIPES
from moco.checkpoints.named import RANDOM, DownloadError, load_weights
from moco.checkpoints.weights import Weights
from moco.config.options import refuse_idle
from moco.config.pretrain import PretrainOptions
from moco.config.resolve import Derived, Facts, Pretrained, Settings, resolve, stated
from moco.config.spec import CUSTOM, PAD, SQUASH, VIT_WIDTHS, EncoderSpec
from moco.engine.request import Request, load_resumed
from moco.methods.method import Method
from moco.methods.table import METHOD_OPTIONS, METHODS
from moco.models.backbones import nearest_size
from moco.pretrain import auto, public
from moco.pretrain.memory import DeviceMemory
from moco.pretrain.public import OFFLINE
from moco.samples.data import Data

_V3_DEFAULTS = "mocov3-defaults"
_ONLY_IN_V3 = ("moco_m_cos", "moco_mlp_dim", "stop_grad_conv1", "warmup_epochs", "crop_min")  # of the two references
_QUEUE_FLAGS = ("moco_k", "mlp", "aug_plus")
_REFERENCE_FLAGS = (*_QUEUE_FLAGS, "schedule", "momentum")  # a command of the reference's always passes


def method_class(settings: Mapping[str, Any], own: type[Method] | None = None) -> type[Method]:
    """`own` is a user's, which goes by its class's name."""
    name = settings.get("method", PretrainOptions.method)
    if own is not None and name == own.__name__:
        return own
    if name not in METHODS:
        hint = did_you_mean(name.lower(), METHODS) or f"; choose from {', '.join(METHODS)}"
        raise UsageError(f"--method {name} is not known{hint}. From Python, pass a method of your own as `method`")
    return METHODS[name].load()


def request_for(
    given: Given, own: type[Method] | None = None, own_teacher: Weights | None = None, **of_the_caller: Any
) -> Request:
    """The time that loading weights takes, downloads and all, does not count for --time."""
    resumed = load_resumed(given.settings.get("resume"), PRETRAIN)
    if own_teacher is not None:
        given = given.with_typed(teacher=CUSTOM)

    def loaded(given: Given) -> Request:
        return replace(_with_weights(given, own, own_teacher, resumed), **of_the_caller)

    if resumed is not None:
        return loaded(_with_what_is_resumed(given, resumed))
    if not given.settings.get("adapt"):
        return loaded(given)
    bare = Request(PRETRAIN, given, lambda _: PretrainOptions, **of_the_caller)
    return public.adapting(bare, loaded, has_own_method=own is not None)


def _with_weights(
    given: Given, own: type[Method] | None, own_teacher: Weights | None, resumed: Checkpoint | None
) -> Request:
    began = time.time()
    teacher_name = given.settings.get("teacher", resumed.settings.get("teacher", "") if resumed else "")
    if teacher_name == CUSTOM and own_teacher is None:
        raise UsageError("this run has a teacher of your own: use it from Python, and pass that as `teacher`")
    weights, teacher = _load_start_and_teacher(given.settings, "" if own_teacher else teacher_name)
    if own_teacher is not None:
        teacher = own_teacher
    elif teacher is not None:
        given = given.with_typed(teacher=os.path.abspath(teacher.path) if teacher.path.exists() else str(teacher.path))
        if teacher.trained_on and teacher.spec.fit in (PAD, SQUASH):  # a run of ours that saw whole images
            given = given.with_implied(fit=teacher.spec.fit)
    elif teacher_name:
        given = given.with_typed(teacher="")
    given = replace(with_implied(given, own), at=given.at + time.time() - began)
    return Request(PRETRAIN, given, lambda settings: method_class(settings, own).Options, weights, teacher, resumed)


def decide(given: Given, weights: Pretrained | None, facts: Facts, own: type[Method] | None = None) -> Settings[Any]:
    """A new run's settings: first its method, and then what that method and --config auto derive."""
    _check_not_moco_v3s(given)
    reasons = {}
    fixed = stated(PretrainOptions, given, weights, has_bands=bool(facts.channels))[0]
    if fixed.get("auto") and "method" not in fixed:
        name, reasons["method"] = auto.choose_method(fixed, facts)
        given = given.with_implied(method=name)
    method = method_class(given.settings, own)
    _check_other_methods_flags(given, method.Options)

    def derive(options: PretrainOptions, fixed: Mapping[str, Any], facts: Facts) -> dict[str, Derived]:
        derived = auto.derive(method, options, fixed, facts) if options.auto and not method.has_stages else {}
        options = replace(options, **{name: choice.value for name, choice in derived.items()})
        return derived | method.derive(options, {**fixed, **derived}, facts)

    settings = resolve(method.Options, given, weights, facts, derive)
    refuse_idle(
        given.typed, {name: why for name, why in settings.options.idle().items() if name not in _REFERENCE_FLAGS}
    )
    if given.typed.get("freeze_bn") and not (weights or settings.options.resume or settings.spec.arch == CUSTOM):
        raise UsageError("--freeze-bn keeps the statistics of trained weights, and there are none: give --init-from")
    return replace(settings, reasons={**reasons, **settings.reasons})


def facts_for(request: Request, data: Data, memory: DeviceMemory) -> Facts:
    weights, teacher = request.weights, request.teacher
    spec = EncoderSpec.of({**request.stated, "channels": data.facts.channels})
    return replace(
        data.facts,
        fits=memory.fits,
        weights_size=weights.spec.image_size if weights else None,
        teacher_size=teacher.spec.image_size if teacher and teacher.module is None else None,
        nearest_size=cache(partial(nearest_size, spec)),
        teachers_nearest_size=cache(partial(nearest_size, teacher.spec)) if teacher else int,
    )


def warnings_about(given: Given, settings: Settings[PretrainOptions]) -> Iterator[str]:
    options = settings.options
    for name in _of_other_methods(given.settings, type(options)):
        # A run's config.yaml may list them, so in a recipe only other values than the default count.
        if name in given.typed or given.settings[name] != specs_of(*METHOD_OPTIONS)[name].default:
            yield _has_no_effect(name, options.method)
    for name, why in options.idle().items():
        if name in _REFERENCE_FLAGS and given.typed.get(name) is not None:
            yield f"{flag(name)} has no effect {why}"


def _with_what_is_resumed(given: Given, resumed: Checkpoint) -> Given:
    if not resumed.trained.optimizer:
        raise UsageError(f"{resumed.path} holds no optimizer, so it can't be resumed: start from it with --init-from")
    if resumed.lineage is not None:
        return given
    if has_v3_keys(resumed.trained.model) and not given.recipe:
        log_row("resuming", f"a file of moco-v3, which holds no settings: those not given are {_V3_DEFAULTS}")
        return given.with_recipe(
            {**RECIPES.read(RECIPES.folder / f"{_V3_DEFAULTS}.yaml", METHOD_OPTIONS), **resumed.settings}
        )
    return given.with_recipe(resumed.settings)


def _load_start_and_teacher(settings: Mapping[str, Any], teacher: str) -> tuple[Weights | None, Weights | None]:
    if teacher == RANDOM:
        raise UsageError("--teacher needs trained weights; for no teacher, give --teacher none")
    try:
        start = load_weights(settings["init_from"], settings) if settings.get("init_from") else None
        return start, None if teacher in ("", "none") else load_weights(
            teacher, {"metric": settings.get("metric", True)}
        )
    except DownloadError as error:
        raise UsageError(f"{error}. {OFFLINE}" if settings.get("adapt") else str(error)) from None


def with_implied(given: Given, own: type[Method] | None = None) -> Given:
    """A flag may imply its method, or auto. --time spares the run its saves after each epoch."""
    if given.settings.get("init_from", RANDOM) not in ("", RANDOM) and "lr" not in given.recipe:
        given = given.with_implied(auto=True)  # the defaults are for random weights, and would ruin trained ones
        if "lr" in given.typed and "auto" not in {**given.recipe, **given.typed}:
            given = given.with_implied(optimizer=PretrainOptions.optimizer)  # which that --lr was meant for
    settings = given.settings
    if settings.get("time"):
        given = given.with_implied(save_freq=10**6)
    if own is not None:
        return given.with_typed(method=own.__name__)
    for name, entry in METHODS.items():
        if settings.get(entry.implied_by):
            if settings.get("method", name) != name:
                raise UsageError(f"{flag(entry.implied_by)} needs --method {name}, not {settings['method']}")
            return given.with_implied(method=name)
    for name, entry in METHODS.items():
        if settings.get("auto") and "method" not in settings and not entry.own_settings().isdisjoint(settings):
            return given.with_implied(method=name)
    return given


def _check_not_moco_v3s(given: Given) -> None:
    """Its commands name no method, and would train MoCo v1 here."""
    settings = given.settings
    signs = given.typed.keys() & _ONLY_IN_V3
    if not settings.get("multiprocessing_distributed"):  # theirs all have that flag, and these two suit v1 as well
        signs -= {"crop_min", "warmup_epochs"}
    elif settings.get("arch") in VIT_WIDTHS:
        signs.add("arch")
    if signs and not given.recipe and settings.keys().isdisjoint({*_QUEUE_FLAGS, "auto", "method"}):
        raise UsageError(
            f"{flag(min(signs))} suggests a command of moco-v3's: add --config {_V3_DEFAULTS} or, for MoCo v1, "
            "--method queue"
        )


def _check_other_methods_flags(given: Given, cls: type[PretrainOptions]) -> None:
    typed = {name: value for name, value in given.typed.items() if value is not None}
    for name in _of_other_methods(typed, cls):
        if name not in _REFERENCE_FLAGS:
            raise UsageError(_has_no_effect(name, given.settings.get("method", cls.method)))
    if cls in METHOD_OPTIONS and not given.settings.get("teacher"):  # a user's method may have a teacher of its own
        for name in typed:
            if name.startswith("teacher_"):
                raise UsageError(f"{flag(name)} has no effect without --teacher")


def _of_other_methods(settings: Mapping[str, Any], cls: type[PretrainOptions]) -> list[str]:
    return sorted((specs_of(*METHOD_OPTIONS).keys() - specs_of(cls).keys()) & settings.keys())


def _has_no_effect(setting: str, method: str) -> str:
    owners = " and ".join(name for name, entry in METHODS.items() if setting in entry.own_settings())
    return f"{flag(setting)} has no effect with --method {method}: it belongs to --method {owners}"
