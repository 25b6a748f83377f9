"""The one place where a command's settings are decided. It reads no file and asks no device.

For something new, from weakest to strongest: defaults, what the data and the device suggest, what comes with the
weights, the YAML recipe, and the flags. A run that has begun keeps its recipe, and decides nothing again.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from os.path import abspath, expanduser
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from common.errors import UsageError
from common.options import Given, Scope, check_limits, convert, flag, names_in, pick, specs_of
from moco.config.options import LAYOUT_SETTINGS, InputOptions
from moco.config.spec import CROP, PAD, PIXEL_SETTINGS, SQUASH, EncoderSpec

O = TypeVar("O", bound=InputOptions, covariant=True)  # noqa: E741


class Origin(StrEnum):
    DEFAULT = "default"
    DERIVED = "derived"
    WEIGHTS = "weights"
    RECIPE = "recipe"  # the YAML file; not to be confused with Scope.RECIPE, the settings that decide the result
    TYPED = "typed"


GIVEN = (Origin.RECIPE, Origin.TYPED)
# Each holds only for that value of its leader.
_LEADERS = {
    "value_tails": "value_range",
    "value_offsets": "value_range",
    "value_unit": "value_range",
    "band_names": "bands",
    "bands_in_file": "bands",
    "arch_config": "arch",
    "revision": "arch",
}


@dataclass(frozen=True)
class Settings(Generic[O]):
    options: O
    spec: EncoderSpec
    origins: Mapping[str, str] = field(default_factory=dict)
    reasons: Mapping[str, str] = field(default_factory=dict)  # for those that were derived just now
    inherited_globs: Sequence[str] = ()  # of --exclude, to which the given ones add
    their_label_column: Sequence[str] = ()  # of the weights' run, which other data does not inherit


class Pretrained(Protocol):
    """What `Weights` say of themselves."""

    @property
    def spec(self) -> EncoderSpec: ...

    @property
    def trained_with(self) -> Mapping[str, Any]: ...


class Begun(Protocol):
    """What a `Checkpoint` says of its run."""

    @property
    def path(self) -> Path: ...

    @property
    def settings(self) -> Mapping[str, Any]: ...

    @property
    def origins(self) -> Mapping[str, str]: ...

    @property
    def spec(self) -> EncoderSpec: ...


@dataclass(frozen=True)
class Facts:
    """About the data and the devices."""

    images: int  # to train on
    side: int  # of a typical image
    mean: tuple[float, ...]
    std: tuple[float, ...]
    value_range: tuple[float, ...] | None = None
    value_tails: tuple[float, ...] | None = None
    value_offsets: bool | None = None
    value_unit: float | None = None
    bands: tuple[int, ...] | None = None
    bands_in_file: int | None = None
    band_names: tuple[str, ...] | None = None
    channels: int | None = None
    device: str = "cpu"
    devices: int = 1
    weights_size: int | None = None  # of the images that the starting weights were trained on
    teacher_size: int | None = None  # the same for a teacher
    nearest_size: Callable[[int], int] = int  # that the backbone takes
    teachers_nearest_size: Callable[[int], int] = int
    fits: Callable[[Any], bool] = lambda options: True  # into a device's memory


class Derived(NamedTuple):
    value: Any
    reason: str = ""  # for the log; without one, it is not shown


Derive = Callable[[Any, Mapping[str, Any], Facts], dict[str, Derived]]  # from the options, and those that are fixed


def resolve(
    cls: type[O],
    given: Given,
    weights: Pretrained | None = None,
    facts: Facts | None = None,
    derive: Derive | None = None,
) -> Settings[O]:
    """Without `facts`, nothing is derived: that gives the settings that are needed to open the data."""
    check_limits(cls, given.settings)
    values, origins = stated(cls, given, weights, has_bands=bool(facts and facts.channels))
    derived: dict[str, Derived] = {}
    if facts is not None:
        measured = {name: getattr(facts, name) for name in PIXEL_SETTINGS if hasattr(facts, name)}
        if facts.channels:
            measured |= {"mean": facts.mean, "std": facts.std}
        values = {name: value for name, value in measured.items() if value is not None} | values
        if derive is not None:
            derived = derive(cls(**pick(cls, values)), values, facts)
            values = {name: choice.value for name, choice in derived.items()} | values
    options = cls(**pick(cls, values))
    spec = EncoderSpec.of(values | vars(options))
    if facts is not None:
        spec.check_channels()
    origins = dict.fromkeys(vars(options), Origin.DEFAULT) | dict.fromkeys(values, Origin.DERIVED) | origins
    reasons = {name: choice.reason for name, choice in derived.items() if choice.reason}
    inherited = _inherited(cls, given, weights) if weights else {}
    heads = weights.trained_with.get("label_column") if weights else None
    return Settings(options, spec, pick(cls, origins), reasons, inherited.get("exclude") or (), tuple(heads or ()))


def go_on(cls: type[O], given: Given, run: Begun, *, is_resume: bool) -> Settings[O]:
    """For a command without `differences` from the run. Only --resume brings back flags that are left out now."""
    specs, recipe = specs_of(cls), names_in(cls, Scope.RECIPE)
    for name, origin in run.origins.items():
        if name not in specs and origin != Origin.DEFAULT:
            raise UsageError(f"{run.path} was trained with {flag(name)}, which this version of the code does not have")
    kept = {
        name: value
        for name, value in pick(cls, run.settings).items()
        if is_resume or name in recipe or run.origins.get(name) not in GIVEN
    }
    changed = {name: value for name, value in pick(cls, given.settings).items() if name not in recipe}
    changed |= _extension(given, run)
    check_limits(cls, changed)
    origins = dict.fromkeys(specs, Origin.DEFAULT) | {name: run.origins[name] for name in kept if name in run.origins}
    return Settings(cls(**kept | changed), run.spec, origins | dict.fromkeys(changed, Origin.TYPED))


def differences(
    cls: type[InputOptions], given: Given, weights: Pretrained | None, run: Begun, *, is_resume: bool
) -> str:
    """Empty if this command means that run. --resume may leave settings out, and may make the run longer."""
    values, origins = stated(cls, given, weights, has_bands=bool(run.spec.channels))
    specs, found = specs_of(cls), []
    for name in names_in(cls, Scope.RECIPE):
        then = convert(specs[name], run.settings.get(name, specs[name].default))
        now = convert(specs[name], values.get(name, specs[name].default))
        if name == "arch_config" and then is None:  # it was not stored
            continue
        if origins.get(name) in GIVEN:
            if now != then and not (is_resume and name in _extension(given, run)):
                found.append(f"{flag(name)} {then} there, {now} here")
        elif is_resume:
            continue
        elif name in given.implied:
            if now != then and run.origins.get(name, Origin.DEFAULT) != Origin.DEFAULT:
                found.append(f"{flag(name)} {then} there, {now} here")
        elif run.origins.get(name) in GIVEN:
            if values.get("auto"):
                found.append(f"{flag(name)} {then} there, left to auto here")
            elif now != then:
                found.append(f"{flag(name)} {then} there, {now} here")
    return ", ".join(found)


def _extension(given: Given, run: Begun) -> dict[str, Any]:
    length = "steps" if run.settings.get("steps") is not None else "epochs"
    wanted = given.settings.get(length)
    return {length: wanted} if wanted and wanted > run.settings.get(length, wanted) else {}


def stated(
    cls: type[InputOptions], given: Given, weights: Pretrained | None, *, has_bands: bool = False
) -> tuple[dict[str, Any], dict[str, Origin]]:
    """The values that the weights and the user state, and who stated each."""
    layers = {
        Origin.DERIVED: given.implied,
        Origin.WEIGHTS: _inherited(cls, given, weights) if weights else {},
        Origin.RECIPE: given.recipe,
        Origin.TYPED: given.typed,
    }
    values: dict[str, Any] = {}
    origins: dict[str, Origin] = {}
    for origin, layer in layers.items():
        is_for_rgb = origin != Origin.TYPED and len(layer.get("mean") or ()) != layer.get("channels")
        for follower, name in _LEADERS.items():
            if layer.get(name) is not None and list(layer[name]) != list(values.get(name, ())):
                values.pop(follower, None)
                origins.pop(follower, None)
        for name, value in _with_its_fit(layer).items():
            if value is not None and not (has_bands and is_for_rgb and name in ("mean", "std")):
                is_added = name == "exclude" and origins.get(name) == Origin.WEIGHTS
                values[name] = tuple(dict.fromkeys([*values[name], *value])) if is_added else value
                origins[name] = origin
    return values, origins


def _with_its_fit(layer: Mapping[str, Any]) -> dict[str, Any]:
    """Whoever states a share to crop means a crop, and whoever asks for the whole image means no margin."""
    if layer.get("fit") in (PAD, SQUASH) and layer.get("centre_crop") is None:
        return {**layer, "centre_crop": 1.0}
    if layer.get("centre_crop") is not None and layer.get("fit") is None:
        return {**layer, "fit": CROP}
    return dict(layer)


def _inherited(cls: type[InputOptions], given: Given, weights: Pretrained) -> dict[str, Any]:
    """How their data was read holds for that data alone, unless other bands are asked for."""
    theirs = {**weights.trained_with, **vars(weights.spec), "arch": weights.spec.arch or None}
    names = set(cls.inherited(given.settings))
    data = given.settings.get("data")
    is_their_data = "data" in names if data is None else abspath(expanduser(data)) == theirs.get("data")
    if is_their_data:
        names.update(LAYOUT_SETTINGS)
        if given.settings.keys().isdisjoint(("bands", "band_names", "channels")):
            names.update(PIXEL_SETTINGS)
    return {name: theirs.get(name) for name in names}
