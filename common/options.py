"""Settings as frozen dataclasses, filled from flags and a YAML file. Flags beat the file; the file beats defaults."""

import difflib
import math
import os
import time
import types
import typing
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import Field, dataclass, field, fields, replace
from enum import Enum
from pathlib import Path
from typing import Any, TypeVar

import yaml

from common.errors import UsageError
from common.text import encoding_of, opener

T = TypeVar("T")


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
    count: int | None = None,
    repeated: bool = False,
    positional: str | None = None,
) -> T:
    """A dataclass field with its flag's help, other names and limits.

    `count` is a list's usual length. A `repeated` flag is given once for each item, which may then hold spaces.
    """
    limits = {"choices": choices, "low": low, "above": above, "high": high, "count": count, "repeated": repeated}
    return field(
        default=default, metadata={"help": help, "aliases": aliases, "scope": scope, "positional": positional, **limits}
    )


@dataclass(frozen=True)
class Options:
    """Converts and checks its own fields, so that flags, files and Python callers meet the same rules."""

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


def find_config(name: str, recipes: Path) -> Path:
    path = Path(name).expanduser()
    for candidate in (path, recipes / f"{name}.yaml", recipes / name, path / "config.yaml"):
        if candidate.is_file():
            return candidate
    names = sorted(path.stem for path in recipes.glob("*.yaml"))
    raise UsageError(f"--config {name}: no such file or recipe ({', '.join(names)}){did_you_mean(name, names)}")


def read_config(cls: type[Options], path: Path) -> dict[str, Any]:
    specs = {_key(name): spec for spec in fields(cls) for name in (spec.name, *spec.metadata["aliases"])}
    settings: dict[str, Any] = {}
    for key, value in _read_yaml(path).items():
        spec = specs.get(_key(str(key)))
        if spec is None:
            names = [spec.name for spec in fields(cls)]
            raise UsageError(f"{path}: unknown setting {key!r}{did_you_mean(_key(str(key)), names)}")
        if spec.name in settings:
            raise UsageError(f"{path}: {spec.name} is set twice")
        try:
            settings[spec.name] = convert(spec, value)
        except UsageError as error:
            raise UsageError(f"{path}: {error}") from None
    return settings


def _key(name: str) -> str:
    return name.strip().lstrip("-").replace("-", "_").lower()


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text for the field's type to read. YAML's own guesses make 1e-4 a string and 010 eight."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        keys = [key.value for key, _ in node.value]
        for index, key in enumerate(keys):
            if key in keys[:index]:
                raise yaml.MarkedYAMLError(problem=f"{key} is set twice", problem_mark=node.value[index][0].start_mark)
        return super().construct_mapping(node, deep)


for _tag in ("int", "float", "bool", "timestamp"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda loader, node: node.value)


def _read_yaml(path: Path) -> dict[Any, Any]:
    try:
        # Tabs and no-break spaces look like spaces, but YAML does not take them for any.
        documents = yaml.load_all(
            path.read_text(encoding_of(opener(path), path)).replace("\t", "  ").replace("\xa0", " "),
            _TextLoader,
        )
        contents = [document for document in documents if document is not None]
    except OSError as error:
        raise UsageError(f"can't read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{path}{line}: not valid YAML: {error.problem}") from None
    except yaml.YAMLError:
        raise UsageError(f"{path} is not a YAML text file") from None
    if len(contents) != 1 or not isinstance(contents[0], dict):
        raise UsageError(f"{path} must hold one `name: value` line for each setting")
    return contents[0]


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
    text = str(value)
    if kind is str:
        if limits["choices"] and text not in limits["choices"]:
            hint = did_you_mean(text.lower(), limits["choices"]) or f"; choose from {', '.join(limits['choices'])}"
            raise UsageError(f"{name} {text} is not known{hint}")
        return text
    if kind is bool:
        if text.strip().lower() not in _BOOLEANS:
            raise UsageError(f"{name} must be true or false, not {text!r}")
        return _BOOLEANS[text.strip().lower()]
    try:
        number: float = int(text) if text.strip().lstrip("-").isdigit() else float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number) or (kind is int and number != int(number)):
        hint = "; put the data before this flag" if os.path.exists(text) else ""
        raise UsageError(f"{name} must be a {'whole number' if kind is int else 'number'}, not {text!r}{hint}")
    if limits["low"] is not None and number < limits["low"]:
        raise UsageError(f"{name} must be at least {limits['low']}, not {text}")
    if limits["above"] is not None and number <= limits["above"]:
        raise UsageError(f"{name} must be above {limits['above']}, not {text}")
    if limits["high"] is not None and number > limits["high"]:
        raise UsageError(f"{name} must be at most {limits['high']}, not {text}")
    return kind(number)
