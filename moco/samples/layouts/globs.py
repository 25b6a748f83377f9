"""--include and --exclude. A glob matches a whole path, or any stretch of its folders and name."""

import fnmatch
import re
from collections.abc import Iterable

from moco.config.options import LayoutOptions


class Globs:
    def __init__(self, options: LayoutOptions) -> None:
        self.options = options
        self._include = _compiled(options.include)
        self._exclude = _compiled(options.exclude)
        self._unused = {*self._include, *self._exclude}

    def __bool__(self) -> bool:
        return bool(self._include or self._exclude)

    def excludes(self, path: str) -> bool:
        return self._matches(self._exclude, path)

    def wants(self, path: str) -> bool:
        return (not self._include or self._matches(self._include, path)) and not self.excludes(path)

    def asks_for(self, name: str) -> bool:
        """Whether an --include spells out this folder or archive. That overrules a rule which would leave it out."""
        return any(
            part.strip("*") and fnmatch.fnmatch(name, part) for glob in self._include for part in glob.split("/")
        )

    def spells(self, word: str, name: str) -> bool:
        """The same for a file, by a word of its name."""
        return any(word in glob.lower() for glob in self._include) and self.asks_for(name)

    def unmatched(self) -> list[str]:
        return sorted(self._unused)

    def _matches(self, patterns: dict[str, re.Pattern[str]], path: str) -> bool:
        matching = [glob for glob, pattern in patterns.items() if pattern.match(f"/{path}/")]
        self._unused.difference_update(matching)
        return bool(matching)


def _compiled(globs: Iterable[str]) -> dict[str, re.Pattern[str]]:
    return {glob: re.compile(fnmatch.translate(f"*/{glob.removeprefix('./').strip('/')}/*")) for glob in globs}
