"""Settings as frozen dataclasses, filled from flags and a YAML file. Flags beat the file; the file beats defaults."""

import difflib
import inspect
import math
import time
import types
import typing
from collections.abc import Collection, Iterable, Mapping
from dataclasses import Field, dataclass, field, fields, replace
from enum import Enum
from typing import Any, ClassVar, TypeVar

from common.errors import UsageError

T = TypeVar("T")
_LARGEST = {int: 10**9, float: 1e30}  # for a number without a limit of its own
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


class Scope(Enum):
    RECIPE = "recipe"  # decides the result, and is fixed once the run has begun
    RUN = "run"  # may change from one start of a run to the next
    LAUNCH = "launch"  # belongs to one start alone


def option(
    default: T,
    help: str,
    *aliases: str,
    scope: Scope = Scope.RECIPE,
    choices: Collection[str] | None = None,
    low: float | None = None,
    high: float | None = None,
    count: int | None = None,
    repeated: bool = False,
    once: bool = False,
    positional: str | None = None,
) -> T:
    """A dataclass field with its flag's help, other names and limits.

    `count` is a list's usual length. A `repeated` flag is given once for each item, which may then hold spaces.
    Of others the last counts, unless a second would seem to add to the first: such a flag is taken `once`.
    """
    metadata = {
        "help": help,
        "aliases": aliases,
        "scope": scope,
        "choices": choices,
        "low": low,
        "high": high,
        "count": count,
        "repeated": repeated,
        "once": once,
        "positional": positional,
    }
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Options:
    """Converts its own fields, so that flags, files and Python callers meet the same rules."""

    recipe_suffix: ClassVar[str] = ""  # --config NAME prefers the recipe with this after its name

    def __init_subclass__(cls) -> None:
        """A plain `epochs: int = 100` gives an inherited setting another default, and keeps the rest of it."""
        inherited = {spec.name: spec for spec in fields(cls)}
        for name in inherited.keys() & inspect.get_annotations(cls):
            if not isinstance(default := getattr(cls, name), Field):
                setattr(cls, name, field(default=default, metadata=inherited[name].metadata))

    def __post_init__(self) -> None:
        for spec in fields(self):
            object.__setattr__(self, spec.name, convert(spec, getattr(self, spec.name)))

    def settings(self, *scopes: Scope) -> dict[str, Any]:
        """The values of these scopes, as types that YAML, JSON and `weights_only` loading all accept."""
        return plain({name: getattr(self, name) for name in names_in(type(self), *scopes)})


@dataclass(frozen=True)
class Given:
    """What the user gave. None counts as not given."""

    typed: Mapping[str, Any]
    recipe: Mapping[str, Any] = field(default_factory=dict)
    implied: Mapping[str, Any] = field(default_factory=dict)  # by those two, which beat it
    at: float = field(default_factory=time.time, compare=False)  # when the command began

    @property
    def settings(self) -> dict[str, Any]:
        layers = (self.implied, self.recipe, self.typed)
        return {name: value for layer in layers for name, value in layer.items() if value is not None}

    def with_typed(self, **settings: Any) -> "Given":
        return replace(self, typed={**self.typed, **settings})

    def with_implied(self, **settings: Any) -> "Given":
        return replace(self, implied={**self.implied, **settings})

    def with_recipe(self, settings: Mapping[str, Any]) -> "Given":
        """As the recipe's first lines, which all that was given beats."""
        return replace(self, recipe={**settings, **self.recipe})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def did_you_mean(word: str, known: Iterable[str]) -> str:
    known = list(known)
    nearest = [name for name in known if name.startswith(word)] or difflib.get_close_matches(word, known, 1)
    return f"; did you mean {nearest[0]}?" if nearest else ""


def specs_of(*classes: type[Options]) -> dict[str, Field[Any]]:
    """The fields of all of them by name. Where two have a name, the first class speaks."""
    specs: dict[str, Field[Any]] = {}
    for cls in classes:
        for spec in fields(cls):
            specs.setdefault(spec.name, spec)
    return specs


def names_in(cls: type[Options], *scopes: Scope) -> list[str]:
    return [spec.name for spec in fields(cls) if spec.metadata["scope"] in scopes]


def pick(cls: type[Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those that this dataclass knows."""
    return {spec.name: settings[spec.name] for spec in fields(cls) if spec.name in settings}


def plain(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: list(value) if isinstance(value, tuple) else value for name, value in settings.items()}


def shape_of(spec: Field[Any]) -> tuple[type, bool, bool]:
    """A field's scalar type, whether it is a list of those, and whether it may be None."""
    kind: Any = spec.type
    optional = isinstance(kind, types.UnionType)
    if optional:
        kind = typing.get_args(kind)[0]
    is_list = typing.get_origin(kind) is tuple
    return typing.get_args(kind)[0] if is_list else kind, is_list, optional


def convert(spec: Field[Any], value: Any) -> Any:
    """To the field's type, from text or from a Python value."""
    _, is_list, optional = shape_of(spec)
    if value is None and optional:
        return None
    if not is_list or value is None:
        return _scalar(spec, value)
    if not isinstance(value, list | tuple):
        value = [value] if spec.metadata["repeated"] else str(value).replace(",", " ").split()
    return tuple(_scalar(spec, item) for item in value)


def _scalar(spec: Field[Any], value: Any) -> Any:
    name = spec.metadata["positional"] or flag(spec.name)
    if value is None or isinstance(value, list | tuple | dict):
        raise UsageError(f"{name} needs a value" if value is None else f"{name} takes one value, not {value}")
    kind = shape_of(spec)[0]
    text = str(value)
    try:
        return _READERS[kind](text)
    except (KeyError, ValueError, OverflowError):
        raise UsageError(f"{name} must be {_KINDS[kind]}, not {text[:40]!r}") from None


def _number(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number


def _whole_number(text: str) -> int:
    """Also as 1e3. A float would round a long seed."""
    if not _number(text).is_integer():
        raise ValueError(text)
    return int(text) if text.isdecimal() else int(float(text))


def _text(text: str) -> str:
    if "\0" in text:
        raise ValueError(text)
    return text


_READERS: dict[type, Any] = {
    int: _whole_number,
    float: _number,
    str: _text,
    bool: lambda text: _BOOLEANS[text.strip().lower()],
}
_KINDS = {int: "a whole number", float: "a number", str: "text without a null character", bool: "true or false"}


def check_limits(cls: type[Options], given: Mapping[str, Any]) -> None:
    """Of what a user gives. Stored settings are never checked, so no new limit can stop a run that has begun."""
    for spec in fields(cls):
        if given.get(spec.name) is None:
            continue
        values = convert(spec, given[spec.name])
        for value in values if isinstance(values, tuple) else [values]:
            _check_limit(spec, value)


def _check_limit(spec: Field[Any], value: Any) -> None:
    name, limits = flag(spec.name), spec.metadata
    if (choices := limits["choices"]) and value not in choices:
        hint = did_you_mean(value.lower(), choices) or f"; choose from {', '.join(choices)}"
        raise UsageError(f"{name} {value} is not known{hint}")
    if largest := _LARGEST.get(type(value)):
        low = -largest if limits["low"] is None else limits["low"]
        high = largest if limits["high"] is None else limits["high"]
        if not low <= value <= high:
            bound = f"at most {high:,}" if value > high else f"at least {low:,}"
            raise UsageError(f"{name} must be {bound}, not {value:g}")
