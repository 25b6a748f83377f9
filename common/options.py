"""Settings as frozen dataclasses, filled from flags and a YAML file. Flags beat the file; the file beats defaults."""

import argparse
import difflib
import math
import os
import types
import typing
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from enum import Enum
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import yaml

from common.errors import UsageError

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
    positional: str | None = None,
) -> T:
    """A dataclass field with its flag's help, other names and limits. `count` fixes a list's length."""
    limits = {"choices": choices, "low": low, "above": above, "high": high, "count": count}
    return field(
        default=default, metadata={"help": help, "aliases": aliases, "scope": scope, "positional": positional, **limits}
    )


@dataclass(frozen=True)
class Options:
    """Converts and checks its own fields, so that flags, files and Python callers meet the same rules."""

    def __post_init__(self) -> None:
        for spec in fields(self):
            object.__setattr__(self, spec.name, _convert(spec, getattr(self, spec.name)))

    def settings(self, *scopes: Scope) -> dict[str, Any]:
        """The values of these scopes, as types that YAML, JSON and `weights_only` loading all accept."""
        chosen = {spec.name: getattr(self, spec.name) for spec in fields(self) if spec.metadata["scope"] in scopes}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in chosen.items()}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def did_you_mean(word: str, known: Iterable[str]) -> str:
    known = list(known)
    nearest = [name for name in known if name.startswith(word)] or difflib.get_close_matches(word, known, 1)
    return f"; did you mean {nearest[0]}?" if nearest else ""


def pick(cls: type[Options], given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that this class knows."""
    return {spec.name: given[spec.name] for spec in fields(cls) if spec.name in given}


def parse(
    cls: type[Options], argv: Sequence[str] | None, *, prog: str | None, description: str, recipes: Path | None
) -> dict[str, Any]:
    """The settings that the user gave, converted and checked. Defaults are left out, so callers can tell."""
    parser = _build_parser(cls, prog, description, recipes)
    namespace, extra = parser.parse_known_intermixed_args(argv)
    if extra:
        word = next((word for word in extra if word.startswith("-")), None)
        if word is None:
            raise UsageError(f"unexpected argument {extra[0]!r}; put quotes around a path with spaces")
        name = word.partition("=")[0]
        raise UsageError(f"unknown flag {name}{did_you_mean(name, parser._option_string_actions)}")
    flags = vars(namespace)
    config = flags.pop("config", None)
    from_file = read_config(cls, find_config(config, recipes)) if config is not None and recipes else {}
    specs = {spec.name: spec for spec in fields(cls)}
    return from_file | {name: _convert(specs[name], value) for name, value in flags.items() if value is not None}


def find_config(name: str, recipes: Path) -> Path:
    path = Path(name).expanduser()
    for candidate in (path, recipes / f"{name}.yaml", recipes / name, path / "config.yaml"):
        if candidate.is_file():
            return candidate
    names = _recipe_names(recipes)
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
            settings[spec.name] = _convert(spec, value)
        except UsageError as error:
            raise UsageError(f"{path}: {error}") from None
    return settings


def _key(name: str) -> str:
    return name.strip().lstrip("-").replace("-", "_").lower()


def _recipe_names(recipes: Path) -> list[str]:
    return sorted(path.stem for path in recipes.glob("*.yaml"))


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
        raw = path.read_bytes()
        try:
            text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        except UnicodeDecodeError:
            text = raw.decode("cp1252", "replace")
        # Tabs and no-break spaces look like spaces, but YAML does not take them for any.
        documents = yaml.load_all(text.replace("\t", "  ").replace("\xa0", " "), _TextLoader)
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


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def _build_parser(cls: type[Options], prog: str | None, description: str, recipes: Path | None) -> _Parser:
    # No abbreviations: one that works today would turn ambiguous when a flag is added.
    parser = _Parser(prog, None, description, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    if recipes is not None:
        parser.add_argument("--config", help=f"a YAML file of settings, or one of: {', '.join(_recipe_names(recipes))}")
    unplaced = {spec.name: spec for spec in fields(cls)}
    for owner in cls.__mro__:  # each class lists its own flags, under the first line of its docstring
        own = [unplaced.pop(name) for name in vars(owner).get("__annotations__", ()) if name in unplaced]
        group = parser.add_argument_group((owner.__doc__ or "").splitlines()[0])
        for spec in own:
            _add_flag(group, spec)
    parser.usage = " ".join(
        ["%(prog)s [options]", *(str(action.metavar) for action in parser._get_positional_actions())]
    )
    return parser


def _add_flag(group: argparse._ArgumentGroup, spec: Field[Any]) -> None:
    kind, is_list, _ = _shape(spec)
    meta = spec.metadata
    shown = " ".join(map(str, spec.default)) if isinstance(spec.default, tuple) else spec.default
    text = (meta["help"] + (f" (default: {shown})" if shown not in (None, "") and kind is not bool else "")).replace(
        "%", "%%"
    )
    names = (*meta["aliases"], flag(spec.name))
    if meta["positional"]:
        group.add_argument(
            spec.name, metavar=meta["positional"], nargs="*" if is_list else "?", default=None, help=text
        )
    elif kind is bool:
        group.add_argument(*names, dest=spec.name, action=argparse.BooleanOptionalAction, help=text)
    else:
        few = meta["choices"] and len(meta["choices"]) < 6
        metavar = "|".join(meta["choices"]) if few else {int: "N", float: "X", str: "TEXT"}[kind]
        nargs = (meta["count"] or "*") if is_list else None
        group.add_argument(*names, dest=spec.name, nargs=nargs, metavar=metavar, help=text)  # type: ignore[arg-type]


def _shape(spec: Field[Any]) -> tuple[type, bool, bool]:
    """A field's scalar type, whether it is a list of those, and whether it may be None."""
    kind: Any = spec.type
    optional = isinstance(kind, types.UnionType)
    if optional:
        kind = typing.get_args(kind)[0]
    is_list = typing.get_origin(kind) is tuple
    return typing.get_args(kind)[0] if is_list else kind, is_list, optional


def _convert(spec: Field[Any], value: Any) -> Any:
    kind, is_list, optional = _shape(spec)
    name = spec.metadata["positional"] or flag(spec.name)
    if value is None:
        if not optional:
            raise UsageError(f"{name} needs a value")
        return None
    if not is_list:
        return _convert_scalar(name, kind, value, spec.metadata)
    items = value if isinstance(value, list | tuple) else str(value).replace(",", " ").split()
    if spec.metadata["count"] not in (None, len(items)):
        raise UsageError(f"{name} takes {spec.metadata['count']} values, not {len(items)}")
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
        raise UsageError(f"{name} must be a {'whole ' * (kind is int)}number, not {text!r}{hint}")
    if limits["low"] is not None and number < limits["low"]:
        raise UsageError(f"{name} must be at least {limits['low']}, not {text}")
    if limits["above"] is not None and number <= limits["above"]:
        raise UsageError(f"{name} must be above {limits['above']}, not {text}")
    if limits["high"] is not None and number > limits["high"]:
        raise UsageError(f"{name} must be at most {limits['high']}, not {text}")
    return kind(number)
