"""Files that are named for one image each, as a.json is for a.jpg. Those in JSON make a table, with a row each."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from moco.config.options import LayoutOptions
from moco.samples.files import Files
from moco.samples.layouts.draft import Draft
from moco.samples.layouts.heads import GROUP_HEADS, LABEL_HEADS
from moco.samples.layouts.joins import Finder
from moco.samples.layouts.splits import split_in_name
from moco.samples.layouts.tables import SAMPLE_ROWS, Table, flattened, from_records, names_of, plain_head
from moco.samples.listing import suffix_of, without_suffix

_HEADS = frozenset({*GROUP_HEADS, "group", "split"})
_LONGEST_ID = 64
_FIELD = re.compile(r"[^.]*((?:\.[^\W\d]+\d?)*)")  # in WebDataset's k.rgb.jpg, the key ends at the first dot


class Sidecars:
    def __init__(self, draft: Draft, documents: Files, finder: Finder) -> None:
        self.numbers: list[int] = []  # of those in JSON
        self._documents = documents
        self._finder = finder
        self._has_labels = bool(draft.labels.values)
        stems = (without_suffix(name.rpartition("/")[2]) for name in islice(draft, SAMPLE_ROWS))
        self._fields = sorted({match[1] for stem in stems if (match := _FIELD.fullmatch(stem))})[:8]

    def add(self, number: int) -> bool:
        """Whether this document is one."""
        name = self._documents.name(number)
        if not self._owners(name) or split_in_name(name.rpartition("/")[2]) is not None:
            return False
        if suffix_of(name) == "json":
            self.numbers.append(number)
        return True

    def table(self, options: LayoutOptions) -> Table | None:
        """Unless they hold no labels, splits or groups."""
        asked = {name.casefold() for name in (*options.label_column, options.split_column, options.group_column)}

        def used(content: dict[str, Any]) -> dict[str, Any]:
            """A nested label is that of a box or a shape, not of the image."""
            labels = {key: it for key, it in content.items() if plain_head(key) in LABEL_HEADS and not self._has_labels}
            is_labelled = self._has_labels or bool(labels or options.label_column)
            return labels | {
                key: it
                for key, it in flattened(content).items()
                if plain_head(key) in _HEADS or asked & names_of(key) or (is_labelled and _may_be_an_id(key, it))
            }

        def records() -> Iterator[tuple[int, dict[str, Any]]]:
            for number in self.numbers:
                with suppress(ValueError, RecursionError):
                    if isinstance(content := json.loads(self._documents.read(number)), dict):
                        for owner in self._owners(self._documents.name(number)):
                            yield number, {"path": owner, **used(content)}

        if not any(len(record) > 1 for _, record in islice(records(), 20)):
            return None
        return from_records("the JSON files beside the images", records)

    def _owners(self, name: str) -> list[str]:
        """The images that have its stem, or else its key; or its folder, as with a/a_labels.json."""
        folder, slash, base = name.rpartition("/")
        stem = without_suffix(base.rpartition(".")[0])
        own = folder.rpartition("/")[2]
        by_key = [stem.partition(".")[0] + field for field in self._fields if _FIELD.fullmatch(stem)]
        for guesses in ([stem], by_key, [own] if stem.startswith(own) else []):
            if owners := [folder + slash + guess for guess in guesses if self._finder.names_image(guess)]:
                return owners
        return []


def _may_be_an_id(key: str, value: Any) -> bool:
    return not isinstance(value, dict | float) and len(str(value)) <= _LONGEST_ID and plain_head(key) not in LABEL_HEADS
