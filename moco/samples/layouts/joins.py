"""Finding the images that a table's cells name: by the end of their path, their name, their stem, or their folder."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from moco.samples.files import decoded
from moco.samples.layouts.cells import as_path
from moco.samples.layouts.column import Column, T
from moco.samples.layouts.draft import Draft
from moco.samples.layouts.manifest import INSIDE
from moco.samples.listing import Folder, without_suffix
from moco.samples.table import Split

_BANDS = re.compile(r"[_. -]?\{[^{}/]*\}")  # in the name of an image that has a file for each band
_UPLOADED = re.compile(r"(upload.*/)[0-9a-f]{8}-")  # a server keeps uploads apart by a random prefix
_DEEPEST = 8
_NEITHER, _ZEROS, _BOTH = range(3)  # what counts in a name: its leading zeros, and its extension too

Index = tuple[NDArray[np.int64], NDArray[np.int64]]  # sorted keys, and the sample of each


class Pairs(NamedTuple):
    rows: NDArray[np.int64]
    samples: NDArray[np.int64]
    ambiguous: int = 0  # rows that fit several images
    by_folder: bool = False

    def rows_found(self) -> int:
        return int(np.count_nonzero(np.bincount(self.rows)))  # spares the memory of np.unique's hash table


def _key(path: str, depth: int, kept: int = _NEITHER) -> int:
    """Of a path's last levels. An id may have lost its extension, and its leading zeros too."""
    path = path.rpartition(INSIDE)[2]
    if kept != _BOTH:
        path = without_suffix(_BANDS.sub("", path) if "{" in path else path)
    end = "/".join(path.rsplit("/", depth)[-depth:])
    return hash(end.lstrip("0") if end.isdecimal() and kept == _NEITHER else unicodedata.normalize("NFC", end))


def _keys(paths: Iterable[str], depth: int, kept: int) -> NDArray[np.int64]:
    return np.fromiter((_key(path, depth, kept) for path in paths), np.int64)


def _sort(draft: Draft, depth: int, kept: int) -> Index:
    keys = _keys(draft, depth, kept)
    order = keys.argsort()
    return keys[order], order


class Finder:
    """A cell may also name a folder, such as a patient's, and so all images in it."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self.has_classes = len(draft.labels.values) > 1
        self._sorted = cache(partial(_sort, draft))  # a bound method would keep all this alive, in a cycle
        self._folders = {_key(name, 1) for folder in draft.folders.values for name in folder}

    def names_image(self, cell: str) -> bool:
        return bool(cell) and self._is_known(self._own_name(as_path(cell)))

    def _is_known(self, path: str) -> bool:
        key = _key(path, 1)
        keys, _ = self._sorted(1, _NEITHER)
        return bool(key in self._folders or keys[keys.searchsorted(key) % len(keys)] == key)

    def _own_name(self, path: str) -> str:
        path = path.strip("/")
        return _UPLOADED.sub(r"\1", path) if "upload" in path and not self._is_known(path) else path

    def join_each_split(
        self, cells: pa.Array, beside: Folder, split: Split | None, splits: Column[Split] | None
    ) -> Pairs:
        """Where the splits' folders hold the same names, a row's own split says which it means."""
        if splits is None or not len(cells) or len(np.unique(self._draft.splits)) < 2:
            return self.join(cells, beside, split)
        parts = []
        for code in np.unique(splits.codes).tolist():
            its = np.flatnonzero(splits.codes == code)
            pairs = self.join(cells.take(its), beside, splits.at(its[0]) if code >= 0 else split)
            parts.append(pairs._replace(rows=its[pairs.rows]))
        rows, samples, ambiguous, by_folder = zip(*parts, strict=True)
        return Pairs(np.concatenate(rows), np.concatenate(samples), sum(ambiguous), any(by_folder))

    def join(self, cells: pa.Array, beside: Folder, split: Split | None) -> Pairs:
        """Where a name occurs in several folders, the table's own folder and the split in its name decide."""
        depth = min(_DEEPEST, max(cell.rpartition(INSIDE)[2].strip("/").count("/") + 1 for cell in decoded(cells)))
        left = np.arange(len(cells))
        rows = []
        samples = []
        ambiguous = 0
        for tried in range(depth, 0, -1):
            found, fits = self._match(cells if len(left) == len(cells) else cells.take(left), tried, beside, split)
            matched = found >= 0
            unclear = fits > 1
            rows.append(left[matched])
            samples.append(found[matched])
            # A path that fits in full is not cut further: the rest of the table's are missing, not elsewhere.
            left = left[~matched & ~unclear]
            ambiguous += int(unclear.sum())
            if not len(left) or 10 * len(left) < len(cells):
                break
        by_file = Pairs(np.concatenate(rows), np.concatenate(samples), ambiguous)
        if 2 * len(by_file.rows) > len(cells):
            return by_file
        # A video's id may also be the number of a frame.
        return max(by_file, self._join_folders(cells, depth), key=Pairs.rows_found)

    def _match(
        self, cells: pa.Array, depth: int, beside: Folder, split: Split | None, kept: int = _NEITHER
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """For each cell, its one sample or -1, and how many fit. Where several do, more of its name counts."""
        wanted, key_of = np.unique(_keys(map(self._own_name, decoded(cells)), depth, kept), return_inverse=True)
        found, fits = (values[key_of] for values in self._look_up(wanted, self._sorted(depth, kept), beside, split))
        if kept != _BOTH and len(unclear := np.flatnonzero(fits > 1)):
            found[unclear] = self._match(cells.take(unclear), depth, beside, split, kept + 1)[0]
        return found, np.where(found >= 0, 1, fits)

    def _look_up(
        self, wanted: NDArray[np.int64], index: Index, beside: Folder, split: Split | None
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        keys, order = index
        starts = keys.searchsorted(wanted)
        counts = keys.searchsorted(wanted, "right") - starts
        owners = np.repeat(np.arange(len(wanted)), counts)
        candidates = order[np.arange(len(owners)) + np.repeat(starts - (counts.cumsum() - counts), counts)]
        near = self._draft.folders.take(candidates).where(lambda folder: folder[: len(beside)] == beside)
        in_split = self._draft.splits[candidates] == (split or Split.TRAIN)
        anywhere = np.ones_like(near)
        scopes = (near & in_split, near, in_split, anywhere) if split is not None else (near, anywhere, in_split)
        scope = max(scopes, key=lambda scope: (np.bincount(owners[scope]) == 1).sum())
        fits = np.bincount(owners[scope], minlength=len(wanted))
        found = np.full(len(wanted), -1)
        found[owners[scope]] = candidates[scope]
        return np.where(fits == 1, found, -1), fits if scope.any() else counts

    def _join_folders(self, cells: pa.Array, deepest: int) -> Pairs:
        """By as much of their paths as fits, and never by so little that two of them look alike."""
        folders = self._draft.folders
        rows = np.empty(0, np.int64)
        distinct = 0
        for depth in range(deepest, 0, -1):
            row_of = {_key(cell.strip("/"), depth): row for row, cell in enumerate(decoded(cells))}
            distinct = distinct or len(row_of)
            if (rows >= 0).any() or len(row_of) < distinct:
                break
            keys = ([_key("/".join(path[:end]), depth) for end in range(len(path), 0, -1)] for path in folders.values)
            rows = folders.spread([next((row_of[key] for key in its if key in row_of), -1) for its in keys], -1)
        return Pairs(rows[rows >= 0], np.flatnonzero(rows >= 0), by_folder=True)


def by_sample(column: Column[T], pairs: Pairs) -> tuple[NDArray[np.int64], Column[T], dict[int, Sequence[T]]]:
    """The samples that get a value, those values, and by place the several values of samples whose rows disagree."""
    filled = column.filled[pairs.rows]
    # The distinct pairs by sorting, which takes less memory than np.unique's hash table.
    both = np.sort(pairs.samples[filled] * len(column.values) + column.codes[pairs.rows[filled]])
    owners, codes = np.divmod(both[np.diff(both, prepend=-1) > 0], max(1, len(column.values)))
    samples, firsts, counts = np.unique(owners, return_index=True, return_counts=True)
    several: dict[int, Sequence[T]] = {
        place: [column.values[code] for code in codes[firsts[place] : firsts[place] + counts[place]]]
        for place in np.flatnonzero(counts > 1).tolist()
    }
    return samples, Column(codes[firsts].astype(np.int32), column.values), several
