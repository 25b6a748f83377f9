"""For `moco check`: the images that occur more than once, with those that can spoil a score first."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common.text import csv_rows
from moco.samples.copies import Hashes, copy_sets
from moco.samples.table import Samples, Split

HEADS = ("path", "copy", "kind", "problem", "split", "copy_split", "label", "copy_label")


@dataclass(frozen=True)
class Pair:
    first: int
    copy: int
    is_exact: bool
    crosses_splits: bool
    has_two_labels: bool


def find_pairs(samples: Samples, hashes: Hashes) -> list[Pair]:
    """Each copy with the first image that it repeats."""
    (same, near), parts, pairs = copy_sets(hashes), samples.splits, []
    for copy in np.flatnonzero(near != np.arange(len(near))).tolist():
        first = int(same[copy] if same[copy] != copy else near[copy])
        labels = {samples.label_name(first), samples.label_name(copy)} - {""}
        crosses = parts[first] != parts[copy] and Split.UNUSED not in parts[[first, copy]]
        pairs.append(Pair(first, copy, bool(same[copy] != copy), bool(crosses), len(labels) > 1))
    return sorted(pairs, key=lambda pair: (-pair.crosses_splits - pair.has_two_labels, pair.first))


def write_pairs(path: Path, samples: Samples, pairs: list[Pair]) -> None:
    with csv_rows(path, HEADS) as write:
        for pair in pairs:
            both = (pair.first, pair.copy)
            problems = {"crosses splits": pair.crosses_splits, "two labels": pair.has_two_labels}
            write(
                [
                    *map(samples.source.name, both),
                    "exact" if pair.is_exact else "near",
                    ", ".join(words for words, holds in problems.items() if holds),
                    *(Split(samples.splits[index]).name.lower() for index in both),
                    *map(samples.label_name, both),
                ]
            )
