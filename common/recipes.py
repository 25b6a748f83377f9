"""--config: a YAML file of `name: value` lines."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from common.errors import UsageError
from common.options import Options, convert, did_you_mean, specs_of

_LONGEST = 2**18  # bytes


@dataclass(frozen=True)
class Recipes:
    folder: Path  # of the bundled ones
    migrate: Callable[[dict[str, Any]], dict[str, Any]] = dict

    @property
    def names(self) -> list[str]:
        return sorted(path.stem for path in self.folder.glob("*.yaml"))

    def read(self, name: str | os.PathLike[str], classes: Sequence[type[Options]]) -> dict[str, Any]:
        """A bundled recipe, a file, or a run folder's. It may hold the settings of any of these classes."""
        path = self.find(os.fspath(name), classes[0].recipe_suffix)
        specs = specs_of(*classes)
        aliases = {_key(alias): spec.name for spec in specs.values() for alias in spec.metadata["aliases"]}
        texts = {}
        for line, key, value in _read_yaml(path):
            key = aliases.get(_key(key), _key(key))
            if key in texts:
                raise UsageError(f"{path}, line {line}: {key} is set twice")
            texts[key] = value
        texts = self.migrate(texts)
        try:
            for key in texts.keys() - specs.keys():
                raise UsageError(f"unknown setting {key!r}{did_you_mean(key, specs)}")
            return {key: convert(specs[key], value) for key, value in texts.items()}
        except UsageError as error:
            raise UsageError(f"{path}: {error}") from None

    def find(self, name: str, suffix: str = "") -> Path:
        path = Path(name).expanduser()
        bundled = [self.folder / file for file in (f"{name}{suffix}.yaml", f"{name}.yaml", name)]
        for candidate in (path, *bundled, path / "config.yaml"):
            if os.path.isfile(candidate):
                return candidate
        known = f"({', '.join(self.names)}){did_you_mean(name, self.names)}"
        raise UsageError(f"--config {name}: no such file or recipe {known}")


def _key(name: str) -> str:
    return name.strip().lstrip("-").replace("-", "_").lower()


class _Loader(yaml.SafeLoader):
    def peek(self, index: int = 0) -> str:
        """Tabs and no-break spaces separate as spaces do. Within a value, they stay."""
        char = super().peek(index)
        return " " if char in "\t\xa0" else char


def _read_yaml(path: Path) -> list[tuple[int, str, Any]]:
    """Values stay text for their field's type to read: YAML's own guesses make 1e-4 a string and 010 eight."""
    try:
        if path.stat().st_size > _LONGEST:
            raise UsageError(f"{path} is too long for a recipe, which has at most {_LONGEST:,} bytes")
        documents = [node for node in yaml.compose_all(path.read_bytes(), _Loader) if not node.tag.endswith(":null")]
    except OSError as error:
        raise UsageError(f"can't read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{path}{line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError, OverflowError):
        raise UsageError(f"{path} is not a YAML text file: save it as UTF-8") from None
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply: a setting takes one value, or one list") from None
    if len(documents) != 1 or not isinstance(documents[0], yaml.MappingNode):
        raise UsageError(f"{path} must hold one `name: value` line for each setting")

    def scalar(node: yaml.Node) -> Any:
        if not isinstance(node, yaml.ScalarNode):  # aliases are never expanded, so they can't multiply
            raise UsageError(f"{path}, line {node.start_mark.line + 1}: a setting takes one value, or one list")
        if node.tag not in _Loader.yaml_constructors:
            raise UsageError(f"{path}, line {node.start_mark.line + 1}: not valid YAML here: the tag {node.tag}")
        return None if node.tag.endswith(":null") else node.value

    def value(node: yaml.Node) -> Any:
        return [scalar(item) for item in node.value] if isinstance(node, yaml.SequenceNode) else scalar(node)

    return [(key.start_mark.line + 1, str(scalar(key)), value(node)) for key, node in documents[0].value]
