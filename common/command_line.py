"""From a command line to the settings that it gives, and each command's --help."""

import argparse
import inspect
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import Field, dataclass
from functools import partial
from typing import Any, NoReturn

from common.errors import UsageError
from common.options import Given, Options, convert, did_you_mean, flag, shape_of, specs_of
from common.recipes import Recipes

_NUMBERS = re.compile(r"([-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?(,|$))+")


@dataclass(frozen=True)
class Command:
    """--help lists the `common` flags, and --help-all every one. Names have spaces between them."""

    about: str
    options: type[Options]
    common: str
    without: str = ""  # settings of `options` that would do nothing here, and so are no flags
    variants: tuple[type[Options], ...] = ()  # further settings, of which a run takes one class's
    recipes: Recipes | None = None  # without them, the command has no --config

    @property
    def specs(self) -> dict[str, Field[Any]]:
        specs = specs_of(self.options, *self.variants)
        return {name: spec for name, spec in specs.items() if name not in self.without.split()}

    def parse(self, argv: Sequence[str] | None, prog: str | None = None) -> Given:
        """Converted to their types. Defaults are left out, so that callers can tell what was typed."""
        specs = self.specs
        words = self._numbers_joined(sys.argv[1:] if argv is None else argv)
        namespace, extra = self._parser(prog, shows_all="--help-all" in words).parse_known_intermixed_args(words)
        if unknown := [word.partition("=")[0] for word in extra if word.startswith("-")]:
            known = [name for spec in specs.values() if not spec.metadata["positional"] for name in _spellings(spec)]
            raise UsageError(f"unknown flag {unknown[0]}{did_you_mean(unknown[0], [*known, '--config'])}")
        if extra:
            raise UsageError(f"unexpected argument {extra[0]!r}; put quotes around a path with spaces")
        typed = vars(namespace)
        config = typed.pop("config", None)
        recipe = self.recipes.read(config, [self.options, *self.variants]) if config and self.recipes else {}
        return Given({name: convert(specs[name], value) for name, value in typed.items() if value is not None}, recipe)

    def _numbers_joined(self, argv: Sequence[str]) -> list[str]:
        """`--mean 1 2 3 DIR` becomes `--mean=1,2,3 DIR`. argparse would take DIR for one more of the numbers."""
        lists = {name: spec for spec in self.specs.values() if _is_list_of_numbers(spec) for name in _spellings(spec)}
        words = []
        rest = list(argv)
        while rest:
            word = rest.pop(0)
            numbers: list[str] = []
            while word in lists and rest and _NUMBERS.fullmatch(rest[0]):
                if len(numbers) == lists[word].metadata["count"] and os.path.isdir(rest[0]):  # such as 2024
                    break
                numbers.append(rest.pop(0))
            words.append(f"{word}={','.join(numbers)}" if numbers else word)
        return words

    def _parser(self, prog: str | None, *, shows_all: bool) -> argparse.ArgumentParser:
        unplaced = self.specs
        first = [unplaced.pop(name) for name in self.common.split()]
        usage = " ".join(["%(prog)s [options]", *filter(None, (spec.metadata["positional"] for spec in first))])
        # No abbreviations: one that works today would turn ambiguous when a flag is added.
        parser = _Parser(
            prog,
            usage,
            self.about,
            formatter_class=partial(argparse.HelpFormatter, max_help_position=36),
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
        )
        parser.add_argument("--help-all", action="help", help="show every flag")
        group = parser.add_argument_group("most used")
        if self.recipes is not None:
            group.add_argument("--config", help=f"a YAML file of settings, or one of: {', '.join(self.recipes.names)}")
        for spec in first:
            _add_flag(group, spec, shown=True)
        for owner in (*self.options.__mro__, *self.variants):  # each lists its flags under its docstring's first line
            if names := [name for name in inspect.get_annotations(owner) if name in unplaced]:
                group = parser.add_argument_group((owner.__doc__ or "").splitlines()[0])
                for name in names:
                    _add_flag(group, unplaced.pop(name), shown=shows_all)
        return parser


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


class _Once(argparse.Action):
    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, spelling: str | None = None) -> None:
        if getattr(namespace, self.dest, value) != value:
            raise UsageError(f"{spelling} takes one value, and is given twice")
        setattr(namespace, self.dest, value)


def _spellings(spec: Field[Any]) -> tuple[str, ...]:
    return (*spec.metadata["aliases"], flag(spec.name))


def _is_list_of_numbers(spec: Field[Any]) -> bool:
    kind, is_list, _ = shape_of(spec)
    return is_list and kind is not str


def _add_flag(group: Any, spec: Field[Any], *, shown: bool) -> None:
    kind, is_list, _ = shape_of(spec)
    meta = spec.metadata
    default = " ".join(map(str, spec.default)) if isinstance(spec.default, tuple) else spec.default
    text = meta["help"] if default in (None, "") or kind is bool else f"{meta['help']} (default: {default})"
    text = text.replace("%", "%%") if shown else argparse.SUPPRESS
    if meta["positional"]:
        nargs = "*" if is_list else "?"
        group.add_argument(spec.name, metavar=meta["positional"], nargs=nargs, default=None, help=text)
    elif kind is bool:
        group.add_argument(*_spellings(spec), dest=spec.name, action=argparse.BooleanOptionalAction, help=text)
    else:
        metavar = "|".join(meta["choices"]) if meta["choices"] else {int: "N", float: "X", str: "TEXT"}[kind]
        how: dict[str, Any] = {"action": "append"} if meta["repeated"] else {"nargs": "*" if is_list else None}
        if meta["once"]:
            how = {"action": _Once}
        if _is_list_of_numbers(spec):  # they come joined
            how, metavar = {"nargs": "?", "const": ()}, f"{metavar} ..."
        group.add_argument(*_spellings(spec), dest=spec.name, metavar=metavar, help=text, **how)
