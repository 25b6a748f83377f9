"""Images as NumPy arrays: an .npz, an .npy, or a folder of .npy files named like an .npz's arrays."""

import bisect
import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import accumulate, compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from common.errors import UsageError
from moco.config.options import LayoutOptions
from moco.images.scientific import has_channels_first
from moco.images.source import Source
from moco.samples.files import Files, encoded
from moco.samples.layouts.cells import as_path, is_a_scale
from moco.samples.layouts.column import Column, Label, distinct
from moco.samples.layouts.draft import NONE, Draft, split_named, words_of
from moco.samples.layouts.groups import find_groups, wider
from moco.samples.layouts.ids import weigh_ids
from moco.samples.layouts.labelling import label_from_tables
from moco.samples.layouts.listed import root_of
from moco.samples.seen import GROUP_WORDS
from moco.samples.table import NO_LABEL, Samples, Split

Arrays = Mapping[str, NDArray[Any]]

_ROLES = {
    "images": {"x", "images", "image", "imgs", "data"},
    "labels": {"y", "labels", "label", "targets", "target"},
    "groups": {word + ending for word in (*GROUP_WORDS, "group") for ending in ("", "s")} | {"id", "ids"},
}
_CLASS_KEYS = ("classes", "class_names", "label_names")
_STAMPED_BYTES = 2**28  # beyond this, evenly spaced images stand for the rest


class ArraySource(Source):
    """The arrays that are `opened` (see Provenance), end to end, as [n, height, width(, channels)]."""

    def __init__(self, arrays: Arrays, opened: Mapping[str, str]) -> None:
        self._keys = list(opened)
        self.arrays = [
            arrays[key].transpose(0, 2, 3, 1) if how.startswith("NCHW") else arrays[key] for key, how in opened.items()
        ]
        self._starts = [0, *accumulate(map(len, self.arrays))]

    def stamps(self) -> NDArray[np.int64]:
        stamps = np.zeros(len(self), np.int64)
        for start, stack in zip(self._starts, self.arrays, strict=False):
            for row in range(0, len(stack), max(1, stack.nbytes // _STAMPED_BYTES)):
                stamps[start + row] = zlib.crc32(stack[row].tobytes())
        return stamps

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, index: int) -> NDArray[Any]:
        which = bisect.bisect_right(self._starts, index) - 1
        return self.arrays[which][index - self._starts[which]]

    def name(self, index: int) -> str:
        which = bisect.bisect_right(self._starts, index) - 1
        return f"{self._keys[which]}[{index - self._starts[which]}]"


def is_arrays(path: Path) -> bool:
    if path.is_dir():
        return any(_meaning(file.stem)[1] == "images" for file in path.glob("*.npy"))
    return path.suffix.lower() in (".npz", ".npy")


def load(path: Path) -> Arrays:
    try:
        if path.suffix.lower() == ".npz":
            with np.load(path) as archive:
                return dict(archive)
        files = sorted(path.glob("*.npy")) if path.is_dir() else [path]
        return {file.stem: np.load(file, mmap_mode="r") for file in files}
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        objects = "object" in str(error).lower().split(".")[0]
        cause = "it holds Python objects, which are never loaded" if objects else "it is damaged, or not NumPy's"
        raise UsageError(f"can't read {path}: {cause}") from None


def checksum(values: NDArray[Any]) -> int:
    """Of the values, whatever type they are stored as."""
    return zlib.crc32(ascii(values.tolist()).encode())


class _Stack(NamedTuple):
    split: Split
    images: str  # an array's name
    labels: str  # likewise; it need not exist


def from_arrays(path: Path, arrays: Arrays, options: LayoutOptions) -> Samples:
    stacks = _stacks(path, arrays)
    keys = [stack.images for stack in stacks]
    source = None
    if all(_lists_paths(arrays[key]) for key in keys):
        draft = _listed(path, [as_path(cell) for key in keys for cell in arrays[key].astype(str)])
    else:
        opened = {key: f"{_axes(path, key, arrays[key])} {arrays[key].shape}" for key in keys}
        source = ArraySource(arrays, opened)
        draft = Draft.named(encoded(map(source.name, range(len(source)))))
        draft.account.opened = opened
    if not len(draft):
        raise UsageError(f"no images in {path}")
    draft.splits = np.repeat([stack.split for stack in stacks], [len(arrays[key]) for key in keys]).astype(np.int8)
    _give_labels(draft, path, arrays, stacks)

    used = {*keys, *(stack.labels for stack in stacks), *_CLASS_KEYS}
    used |= _give_groups(draft, arrays, options, used)
    if options.labels not in ((), (NONE,)):
        label_from_tables(draft, Files.loose(path.parent, encoded([])), options, columns_seen=())
        draft.join_spellings()
        draft.account.watched = []  # they would stand for the arrays too
    if source is None:
        find_groups(draft, options)
    weigh_ids(draft, options)

    draft.account.others.append(encoded(arrays))
    for key, values in sorted(arrays.items()):
        if key in used and values.ndim <= 2:
            draft.account.checksums.add(key, checksum(values))
    if unused := [f"{key} {values.shape}" for key, values in arrays.items() if key not in used]:
        draft.note(f"not used as images or labels, which are named like x_train and y_val: {', '.join(unused)}")
    samples = replace(draft.finish(), name=path.name.partition(".")[0], held=source).with_provenance(kind="arrays")
    return samples if source is None else samples.with_columns(place=np.arange(len(source)), stamp=source.stamps())


def _stacks(path: Path, arrays: Arrays) -> list[_Stack]:
    """By their names; or the only one, as np.savez(file, images, labels) leaves it."""
    keys = {_meaning(key): key for key in arrays if "unlabel" not in key.lower()}
    stacks = [_Stack(s, keys[s, "images"], keys.get((s, "labels"), "")) for s in Split if (s, "images") in keys]
    stacks += [
        _Stack(Split.TRAIN, key, "") for key in arrays if "unlabel" in key.lower() and _meaning(key)[1] == "images"
    ]
    if stacks:
        return stacks
    unnamed = [key for key, values in arrays.items() if values.ndim >= 3 or _lists_paths(values)]
    if len(unnamed) != 1:
        found = ", ".join(f"{key} {values.shape}" for key, values in arrays.items()) or "nothing"
        raise UsageError(f"{path} holds {found}: expected x_train as [n, height, width, channels], and y_train")
    return [_Stack(Split.TRAIN, unnamed[0], keys.get((Split.TRAIN, "labels"), "arr_1"))]


def _lists_paths(values: NDArray[Any]) -> bool:
    return values.ndim == 1 and values.dtype.kind in "US" and bool(len(values)) and "." in str(values[0])


def _listed(path: Path, paths: list[str]) -> Draft:
    if (root := root_of(path / "images" if path.is_dir() else path, paths[:200])) is None:
        raise UsageError(f"most files listed in {path} don't exist, such as {paths[0]!r}")
    return Draft(Files.loose(root, encoded(paths)))


def _give_labels(draft: Draft, path: Path, arrays: Arrays, stacks: Sequence[_Stack]) -> None:
    names: list[str] = next((arrays[key].astype(str).tolist() for key in _CLASS_KEYS if key in arrays), [])
    given = [arrays[stack.labels] for stack in stacks if stack.labels in arrays]
    is_given = np.repeat([stack.labels in arrays for stack in stacks], [len(arrays[stack.images]) for stack in stacks])
    if _are_tags(given, int(is_given.sum())):
        sets, codes = np.unique(np.concatenate(given).astype(bool), axis=0, return_inverse=True)
        names = distinct(names) if len(names) == sets.shape[1] else list(map(str, range(sets.shape[1])))
        tags = Column[Label](codes.astype(np.int32), [tuple(compress(names, row)) for row in sets])
        draft.labels = draft.labels.with_rows(np.flatnonzero(is_given), tags)
    else:
        texts = [_label_texts(path, stack.labels, arrays, len(arrays[stack.images])) for stack in stacks]
        draft.labels = from_texts(np.concatenate(texts))
        draft.name_classes(names)
    draft.class_order = distinct(names)


def _give_groups(draft: Draft, arrays: Arrays, options: LayoutOptions, used: set[str]) -> set[str]:
    """From such arrays as patient_train, whose names are returned. Others of that shape are spare columns."""
    keys: dict[str, list[str]] = {}
    for key, values in arrays.items():
        split, role = _meaning(key)
        rows = np.flatnonzero(draft.splits == split)
        if key not in used and role != "labels" and values.shape in (rows.shape, (len(rows), 1), (1, len(rows))):
            head = "_".join(word for word in words_of(key) if split_named(word) is None)
            draft.add_spare(head, rows, from_texts(values.ravel().astype(str)).map(str))
            keys.setdefault(head, []).append(key)
    named = [head for head in keys if _meaning(head)[1] == "groups"]
    if options.group_column not in ("", NONE):
        named = [head for head in keys if options.group_column in (head, *keys[head])]
        if not named and options.labels in ((), (NONE,)):
            raise UsageError(f"arrays have no column {options.group_column}: write a table with moco check --manifest")
    if not named:
        return set()
    draft.account.group_heads += named
    draft.groups = reduce(wider, map(draft.spare.pop, named))
    draft.note(f"groups from {', '.join(key for head in named for key in keys[head])}")
    return {key for head in named for key in keys[head]}


def _are_tags(given: Sequence[NDArray[Any]], count: int) -> bool:
    """Columns of yes and no that are not one-hot."""
    if not given or any(labels.ndim != 2 or labels.shape[1:] != given[0].shape[1:] for labels in given):
        return False
    whole = np.concatenate(given)
    is_binary = whole.dtype.kind in "buif" and len(whole) == count and np.isin(whole, (0, 1)).all()
    return bool(is_binary and whole.shape[1] > 1 and (whole.sum(1) != 1).any())


def from_texts(texts: NDArray[np.str_]) -> Column[Label]:
    column = Column[Label].of(texts.tolist())
    no_labels = ("",) if is_a_scale(map(str, column.values)) else ("", str(NO_LABEL))
    return column.map(lambda text: None if text in no_labels else text)


def _meaning(key: str) -> tuple[Split, str | None]:
    """'x_train', 'trainX' and 'train_images' all mean the training split's images."""
    words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", key)}
    splits = [word for word in words if split_named(word) is not None]
    rest = words - set(splits)
    role = next((role for role, its in _ROLES.items() if rest <= its and rest - {"id", "ids"}), None)
    return (split_named(splits[0]) if splits else None) or Split.TRAIN, role


def _axes(path: Path, key: str, stack: NDArray[Any]) -> str:
    if stack.ndim not in (3, 4) or stack.dtype.kind not in "buif":
        raise UsageError(f"{path}: {key} is {stack.dtype} {stack.shape}; expected [n, height, width, channels] numbers")
    return "NCHW" if stack.ndim == 4 and has_channels_first(stack.shape[1:]) else "NHWC"


def _label_texts(path: Path, key: str, arrays: Arrays, count: int) -> NDArray[np.str_]:
    if key not in arrays or arrays[key].ndim > 2:  # those are masks
        return np.full(count, "")
    labels = arrays[key]
    if labels.ndim == 2 and 1 in labels.shape:
        labels = labels.reshape(-1)
    elif labels.ndim == 2 and labels.dtype.kind in "buif" and ((labels != 0).sum(1) == 1).all():
        labels = labels.argmax(1)  # one-hot
    if labels.shape != (count,):
        raise UsageError(f"{path}: {key} has shape {arrays[key].shape}; expected one label for each of {count} images")
    if labels.dtype.kind == "f":
        whole = np.nan_to_num(labels)
        if (whole != whole.round()).any():
            raise UsageError(f"{path}: {key} holds fractions; labels must be classes")
        return np.where(np.isnan(labels), "", whole.astype(np.int64).astype(str))
    return labels.astype(str)
