"""The one place where a command's settings are decided. It reads no file and asks no device.

From weakest to strongest: defaults, what the data and the device suggest, what comes with the weights, what a resumed
checkpoint says, the YAML recipe, and the flags. If the output folder holds this run already, what it began with takes
the place of the first two.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from enum import StrEnum
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from common.errors import UsageError
from common.options import Given, Scope, flag, pick
from moco.config import released
from moco.config.options import LAYOUT_SETTINGS, PIXEL_SETTINGS, InputOptions

O = TypeVar("O", bound=InputOptions)  # noqa: E741


class Origin(StrEnum):
    DEFAULT = "default"
    DERIVED = "derived"
    WEIGHTS = "weights"
    CHECKPOINT = "checkpoint"  # of the run that goes on
    RECIPE = "recipe"  # the YAML file; not to be confused with Scope.RECIPE, the settings that decide the result
    TYPED = "typed"


_NOT_GIVEN = (Origin.DEFAULT, Origin.DERIVED)


@dataclass(frozen=True)
class Stored:
    """What a checkpoint says about its settings: all of them if it is ours, and else what its tensors give away."""

    path: Path
    settings: Mapping[str, Any]
    is_ours: bool = True
    origins: Mapping[str, str] = field(default_factory=dict)  # the first release did not record them


@dataclass(frozen=True)
class Facts:
    """About the data and the devices."""

    images: int  # to train on
    side: int  # of a typical image
    mean: tuple[float, ...]
    std: tuple[float, ...]
    pixels: Mapping[str, Any] = field(default_factory=dict)  # the PIXEL_SETTINGS that the data was found to need
    device: str = "cpu"
    devices: int = 1
    weights_size: int | None = None  # of the images that the starting weights were trained on
    teacher_size: int | None = None  # the same for a teacher that can take other sizes
    fits: Callable[[Any], bool] = lambda options: True  # into a device's memory


class Derived(NamedTuple):
    value: Any
    reason: str = ""  # for the log; without one, it is not shown


Derive = Callable[[Any, Mapping[str, Any], Facts], dict[str, Derived]]  # from the options, and those that are fixed


def derive_nothing(options: InputOptions, fixed: Mapping[str, Any], facts: Facts) -> dict[str, Derived]:
    return {}


@dataclass(frozen=True)
class Resolved(Generic[O]):
    options: O
    origins: Mapping[str, Origin]
    derived: Mapping[str, Derived]

    def naming(self) -> dict[str, Any]:
        """What names a run's folder. It must come out the same for the same command, in every release."""
        recipe = self.options.settings(Scope.RECIPE)
        given = {name: value for name, value in recipe.items() if self.origins[name] not in _NOT_GIVEN}
        return released.naming(type(self.options), given)


def resolve(
    cls: type[O],
    given: Given,
    *,
    weights: Stored | None = None,
    resumed: Stored | None = None,
    earlier: Stored | None = None,
    may_extend: bool = False,
    facts: Facts | None = None,
    derive: Derive = derive_nothing,
) -> Resolved[O]:
    """Without `facts`, nothing is derived: that gives the settings that are needed to open the data.

    `weights` is what the backbone starts from, `resumed` what --resume names, and `earlier` the run that the output
    folder holds already. Only if it `may_extend` that run can a command ask for more epochs than it has.
    """
    layers: dict[Origin, Mapping[str, Any]] = {}
    if weights is not None and not (resumed and resumed.is_ours):
        layers[Origin.WEIGHTS] = _inherited(cls, given, weights)
    if resumed is not None:
        layers[Origin.CHECKPOINT] = _recipe_of(cls, resumed) | pick(cls, resumed.settings)
    layers |= {Origin.RECIPE: given.recipe, Origin.TYPED: given.typed}
    origins = {spec.name: Origin.DEFAULT for spec in fields(cls)}
    fixed: dict[str, Any] = {}

    def add(origin: Origin, settings: Mapping[str, Any]) -> None:
        for name, value in settings.items():
            if value is not None:
                fixed[name], origins[name] = value, origin

    has_bands = (earlier.settings if earlier else facts.pixels if facts else {}).get("channels")
    for origin, settings in layers.items():
        is_for_rgb = has_bands and origin != Origin.TYPED and not settings.get("channels")
        add(origin, {name: value for name, value in settings.items() if not (is_for_rgb and name in ("mean", "std"))})
    if resumed is not None and (differences := _differences(resumed, cls(**fixed), may_extend=True)):
        raise UsageError(
            f"{resumed.path} was trained with other settings: {differences}. A resume can only add --epochs; to start "
            f"a new run from its weights, use {cls.weights_flag}"
        )
    derived: dict[str, Derived] = {}
    if earlier is None and resumed is None and weights is not None and _is_their_data(given, weights):
        add(
            Origin.DERIVED, {name: value for name, value in _their_reading(weights, fixed).items() if name not in fixed}
        )
    if earlier is not None:
        add(Origin.CHECKPOINT, {n: value for n, value in _not_given_then(cls, earlier).items() if n not in fixed})
        if differences := _differences(earlier, cls(**fixed), may_extend=may_extend):
            folder = earlier.path.parent
            raise UsageError(
                f"{folder} holds a run with other settings: {differences}. Give another --output-dir, "
                f"or continue that run with --resume {folder}, which may add --epochs"
            )
    elif facts is not None:
        seen = {**facts.pixels, **({"mean": facts.mean, "std": facts.std} if has_bands else {})}
        add(Origin.DERIVED, {name: value for name, value in seen.items() if name not in fixed})
        derived = {name: choice for name, choice in derive(cls(**fixed), fixed, facts).items() if name not in fixed}
        add(Origin.DERIVED, {name: choice.value for name, choice in derived.items()})
    options = cls(**fixed)
    if facts is not None:
        options.check_channels()
    return Resolved(options, origins, derived)


def _is_their_data(given: Given, weights: Stored) -> bool:
    data = given.settings.get("data")
    return data is not None and os.path.abspath(os.path.expanduser(data)) == weights.settings.get("data")


def _inherited(cls: type[InputOptions], given: Given, weights: Stored) -> dict[str, Any]:
    """How their data was laid out holds for that data alone."""
    is_their_data = "data" not in given.settings or _is_their_data(given, weights)
    names = [name for name in cls.inherited(given.settings) if is_their_data or name not in LAYOUT_SETTINGS]
    return {name: weights.settings.get(name) for name in names}


def _their_reading(weights: Stored, fixed: Mapping[str, Any]) -> dict[str, Any]:
    """New training on the weights' own data reads it as they did, unless other bands are asked for."""
    names = [*LAYOUT_SETTINGS]
    if fixed.keys().isdisjoint(("bands", "channels")):
        names += [*PIXEL_SETTINGS, *(("mean", "std") if weights.settings.get("channels") else ())]
    return {name: weights.settings.get(name) for name in names}


def _recipe_of(cls: type[InputOptions], run: Stored) -> dict[str, Any]:
    """A setting that is newer than one of our runs had its first default there."""
    defaults, names = released.defaults(cls), {spec.name for spec in fields(cls)}
    if unknown := [name for name, origin in run.origins.items() if name not in names and origin != Origin.DEFAULT]:
        raise UsageError(
            f"{run.path} was trained with {flag(unknown[0])}, which this version of the code does not have"
        )
    known = {name: value for name, value in run.settings.items() if name in defaults}
    return defaults | known if run.is_ours else known


def _not_given_then(cls: type[InputOptions], run: Stored) -> dict[str, Any]:
    """The settings that a run's command did not give. They stay as they were, whatever defaults and rules say now."""
    defaults, derived = released.defaults(cls), {"value_range", "bn_groups"}
    if run.origins:
        derived |= {name for name, origin in run.origins.items() if origin in _NOT_GIVEN}
    elif run.settings.get("auto"):
        derived |= released.AUTO
    return {name: value for name, value in _recipe_of(cls, run).items() if name in derived or value == defaults[name]}


def _differences(run: Stored, options: InputOptions, *, may_extend: bool) -> str:
    stored, wanted = _recipe_of(type(options), run), options.settings(Scope.RECIPE)
    changed = [name for name in wanted if name in stored and stored[name] != wanted[name]]
    length = "steps" if stored.get("steps") else "epochs"
    if may_extend and length in changed and (wanted[length] or 0) > stored[length]:
        changed.remove(length)
    return ", ".join(f"{flag(name)} {stored[name]} there, {wanted[name]} here" for name in changed)
