"""Settings as frozen dataclasses, filled from flags and a YAML file. Flags beat the file; the file beats defaults."""

import difflib
import math
import os
import re
import time
import types
import typing
from collections.abc import Collection, Iterable, Mapping
from dataclasses import Field, dataclass, field, fields, replace
from enum import Enum
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import yaml

from common.errors import UsageError
from common.text import encoding_of, opener

T = TypeVar("T")
MOST_WHOLE, MOST_REAL = 10**9, 1e30  # for a setting without a limit of its own
_LONGEST_YAML, _LONGEST_NUMBER = 2**18, 60  # bytes, and characters


class Scope(Enum):
    RECIPE = "recipe"  # decides the result: hashed into the run's name, and fixed once the run has begun
    RUN = "run"  # may change from one start of a run to the next
    LAUNCH = "launch"  # belongs to one start alone


def option(
    default: T,
    help: str,
    *aliases: str,
    scope: Scope = Scope.RECIPE,
    choices: Collection[str] | None = None,
    low: float | None = None,
    above: float | None = None,
    high: float | None = None,
    least: float | None = None,
    most: float | None = None,
    count: int | None = None,
    repeated: bool = False,
    positional: str | None = None,
) -> T:
    """A dataclass field with its flag's help, other names and limits.

    `low`, `above` and `high` bound what makes sense. `least` and `most` keep out the absurd: see `check_limits`.
    `count` is a list's usual length. A `repeated` flag is given once for each item, which may then hold spaces.
    """
    metadata: dict[str, Any] = {"help": help, "aliases": aliases, "scope": scope, "positional": positional}
    metadata |= {"choices": choices, "count": count, "repeated": repeated}
    metadata |= {"low": low, "above": above, "high": high, "least": least, "most": most}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Options:
    """Converts and checks its own fields, so that flags, files and Python callers meet the same rules."""

    recipe_suffix: ClassVar[str] = ""  # --config NAME prefers the recipe with this after its name

    def __post_init__(self) -> None:
        for spec in fields(self):
            object.__setattr__(self, spec.name, convert(spec, getattr(self, spec.name)))

    def settings(self, *scopes: Scope) -> dict[str, Any]:
        """The values of these scopes, as types that YAML, JSON and `weights_only` loading all accept."""
        chosen = {spec.name: getattr(self, spec.name) for spec in fields(self) if spec.metadata["scope"] in scopes}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in chosen.items()}


@dataclass(frozen=True)
class Given:
    """What the user gave. None counts as not given."""

    typed: Mapping[str, Any]
    recipe: Mapping[str, Any] = field(default_factory=dict)
    at: float = field(default_factory=time.time, compare=False)  # when the command began

    @property
    def settings(self) -> dict[str, Any]:
        return {
            name: value for layer in (self.recipe, self.typed) for name, value in layer.items() if value is not None
        }

    def with_typed(self, **settings: Any) -> "Given":
        return replace(self, typed={**self.typed, **settings})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def did_you_mean(word: str, known: Iterable[str]) -> str:
    known = list(known)
    nearest = [name for name in known if name.startswith(word)] or difflib.get_close_matches(word, known, 1)
    return f"; did you mean {nearest[0]}?" if nearest else ""


def pick(cls: type[Options], given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that this class knows."""
    return {spec.name: given[spec.name] for spec in fields(cls) if spec.name in given}


def check_limits(cls: type[Options], given: Mapping[str, Any], exempt: Mapping[str, Any] | None = None) -> None:
    """For what a user gives. A value that a run has already is `exempt`, so that no new limit ever stops that run."""
    for spec in fields(cls):
        value = convert(spec, given.get(spec.name, spec.default))
        kind, is_list, _ = shape_of(spec)
        limits = spec.metadata
        if value is None or kind not in (int, float):
            continue
        if exempt and exempt.get(spec.name) == (list(value) if is_list else value):
            continue
        most = limits["most"] or (MOST_WHOLE if kind is int else MOST_REAL)
        least = limits["least"] if limits["least"] is not None else 1 / MOST_REAL if limits["above"] == 0 else -most
        for number in value if is_list else [value]:
            if not least <= number <= most:
                bound = f"at most {most:,}" if number > most else f"at least {least:,}"
                raise UsageError(f"{flag(spec.name)} must be {bound}, not {number}")


def find_config(cls: type[Options], name: str, recipes: Path) -> Path:
    path = Path(name).expanduser()
    for candidate in (
        path,
        recipes / f"{name}{cls.recipe_suffix}.yaml",
        recipes / f"{name}.yaml",
        recipes / name,
        path / "config.yaml",
    ):
        if os.path.isfile(candidate):
            return candidate
    names = sorted(path.stem for path in recipes.glob("*.yaml"))
    raise UsageError(f"--config {name}: no such file or recipe ({', '.join(names)}){did_you_mean(name, names)}")


def read_config(cls: type[Options], path: Path) -> dict[str, Any]:
    specs = {_key(name): spec for spec in fields(cls) for name in (spec.name, *spec.metadata["aliases"])}
    settings: dict[str, Any] = {}
    for line, key, value in _read_yaml(path):
        spec = specs.get(_key(str(key)))
        if spec is None:
            names = [spec.name for spec in fields(cls)]
            raise UsageError(f"{path}: unknown setting {key!r}{did_you_mean(_key(str(key)), names)}")
        if spec.name in settings:
            raise UsageError(f"{path}, line {line}: {spec.name} is set twice")
        try:
            settings[spec.name] = convert(spec, value)
        except UsageError as error:
            raise UsageError(f"{path}: {error}") from None
    return settings


def _key(name: str) -> str:
    return name.strip().lstrip("-").replace("-", "_").lower()


# Tabs and no-break spaces look like spaces, but YAML does not take them for any. Within a value, they stay.
_LOOKS_LIKE_SPACE = re.compile(r"^[ \xa0]*(?:-|[\w-]+[ \xa0]*:)?[ \xa0]*|[ \xa0]+(?=#|$)", re.MULTILINE)


def _read_yaml(path: Path) -> list[tuple[int, str, Any]]:
    """Values stay text for their field's type to read: YAML's own guesses make 1e-4 a string and 010 eight."""
    try:
        if path.stat().st_size > _LONGEST_YAML:
            raise UsageError(f"{path} is too long for a recipe, which has at most {_LONGEST_YAML:,} bytes")
        text = path.read_text(encoding_of(opener(path), path)).replace("\t", "  ")
        text = _LOOKS_LIKE_SPACE.sub(lambda match: match[0].replace("\xa0", " "), text)
        documents = [node for node in yaml.compose_all(text, yaml.SafeLoader) if not node.tag.endswith(":null")]
    except OSError as error:
        raise UsageError(f"can't read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{path}{line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError, OverflowError):
        raise UsageError(f"{path} is not a YAML text file") from None
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply: a setting takes one value, or one list") from None
    if len(documents) != 1 or not isinstance(documents[0], yaml.MappingNode):
        raise UsageError(f"{path} must hold one `name: value` line for each setting")

    def scalar(node: yaml.Node) -> Any:
        if not isinstance(node, yaml.ScalarNode):  # aliases are never expanded, so they can't multiply
            raise UsageError(f"{path}, line {node.start_mark.line + 1}: a setting takes one value, or one list")
        if node.tag.rpartition(":")[2] not in ("str", "int", "float", "bool", "null", "timestamp", "value", "merge"):
            raise UsageError(f"{path}, line {node.start_mark.line + 1}: not valid YAML here: the tag {node.tag}")
        return None if node.tag.endswith(":null") else node.value

    return [
        (
            key.start_mark.line + 1,
            str(scalar(key)),
            [*map(scalar, node.value)] if isinstance(node, yaml.SequenceNode) else scalar(node),
        )
        for key, node in documents[0].value
    ]


def shape_of(spec: Field[Any]) -> tuple[type, bool, bool]:
    """A field's scalar type, whether it is a list of those, and whether it may be None."""
    kind: Any = spec.type
    optional = isinstance(kind, types.UnionType)
    if optional:
        kind = typing.get_args(kind)[0]
    is_list = typing.get_origin(kind) is tuple
    return typing.get_args(kind)[0] if is_list else kind, is_list, optional


def convert(spec: Field[Any], value: Any) -> Any:
    kind, is_list, optional = shape_of(spec)
    name = spec.metadata["positional"] or flag(spec.name)
    if value is None:
        if not optional:
            raise UsageError(f"{name} needs a value")
        return None
    if not is_list:
        return _convert_scalar(name, kind, value, spec.metadata)
    if isinstance(value, list | tuple):
        items = value
    else:
        items = [value] if spec.metadata["repeated"] else str(value).replace(",", " ").split()
    return tuple(_convert_scalar(name, kind, item, spec.metadata) for item in items)


_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


def _convert_scalar(name: str, kind: type, value: Any, limits: Mapping[str, Any]) -> Any:
    if isinstance(value, list | tuple | dict):
        raise UsageError(f"{name} takes one value, not {value}")
    text = str(value) if not isinstance(value, int) or abs(value) < 10**99 else "9" * 99  # Python refuses huge ones
    if kind is str:
        if "\0" in text:
            raise UsageError(f"{name} can't hold a null character")
        if limits["choices"] and text not in limits["choices"]:
            hint = did_you_mean(text.lower(), limits["choices"]) or f"; choose from {', '.join(limits['choices'])}"
            raise UsageError(f"{name} {text} is not known{hint}")
        return text
    if kind is bool:
        if text.strip().lower() not in _BOOLEANS:
            raise UsageError(f"{name} must be true or false, not {text!r}")
        return _BOOLEANS[text.strip().lower()]
    try:
        if len(text) > _LONGEST_NUMBER:
            raise UsageError(f"{name} must be a number of usual size, not {text[:20]}... ({len(text):,} characters)")
        number: float = int(text) if text.strip().lstrip("-").isdigit() else float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number) or (kind is int and number != int(number)):
        raise UsageError(f"{name} must be a {'whole number' if kind is int else 'number'}, not {text!r}")
    if limits["low"] is not None and number < limits["low"]:
        raise UsageError(f"{name} must be at least {limits['low']}, not {text}")
    if limits["above"] is not None and number <= limits["above"]:
        raise UsageError(f"{name} must be above {limits['above']}, not {text}")
    if limits["high"] is not None and number > limits["high"]:
        raise UsageError(f"{name} must be at most {limits['high']}, not {text}")
    return kind(number)
