"""Images as NumPy arrays: an .npz, an .npy, or a folder of .npy files named like an .npz's arrays."""

import bisect
import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from common.errors import UsageError
from moco.images.scientific import has_channels_first
from moco.images.source import Source
from moco.samples.files import Files, encoded
from moco.samples.layouts.draft import Draft, split_named
from moco.samples.layouts.listed import root_of
from moco.samples.layouts.masks import is_mask_name
from moco.samples.layouts.roles import as_path
from moco.samples.table import NO_LABEL, Checksums, Samples, Split, Tags, coded, new_table, pack_others, tag_column

Arrays = Mapping[str, NDArray[Any]]

_IMAGE_WORDS = {"x", "images", "image", "imgs", "data"}
_LABEL_WORDS = {"y", "labels", "label", "targets", "target"}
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


def from_arrays(path: Path, arrays: Arrays) -> Samples:
    stacks = _stacks(path, arrays)
    keys = [stack.images for stack in stacks]
    if all(_lists_paths(arrays[key]) for key in keys):
        samples = _listed(path, [as_path(cell) for key in keys for cell in arrays[key].astype(str)])
    else:
        opened = {key: f"{_axes(path, key, arrays[key])} {arrays[key].shape}" for key in keys}
        source = ArraySource(arrays, opened)
        table = new_table(encoded(map(source.name, range(len(source)))), np.arange(len(source)), source.stamps())
        samples = Samples("", table, held=source).with_provenance(opened=opened)
    if not len(samples):
        raise UsageError(f"no images in {path}")

    names: list[str] = next((arrays[key].astype(str).tolist() for key in _CLASS_KEYS if key in arrays), [])
    if tags := _tags([(arrays.get(stack.labels), len(arrays[stack.images])) for stack in stacks], names):
        samples = replace(samples.with_columns(label=tag_column(tags)), tag_names=tags.names)
    else:
        texts = [_label_texts(path, stack.labels, arrays, len(arrays[stack.images])) for stack in stacks]
        samples = samples.with_columns(label=coded(*number_labels(np.concatenate(texts), names)))
    splits = np.repeat([stack.split for stack in stacks], [len(arrays[key]) for key in keys]).astype(np.int8)

    used = arrays.keys() & {*keys, *(stack.labels for stack in stacks), *_CLASS_KEYS}
    unused = sorted(arrays.keys() - used)
    checksums = Checksums()
    for key in sorted(used):
        if arrays[key].ndim <= 2:
            checksums.add(key, checksum(arrays[key]))
    warnings = [
        f"the array {key} {arrays[key].shape} is not used: name it like x_train, x_val or x_test, if it holds images"
        for key in unused
        if arrays[key].ndim >= 3 and not is_mask_name(key)
    ]
    notes = [f"not used: the arrays {', '.join(unused)}"] if unused and not warnings else []
    samples = samples.with_provenance(kind="arrays", others=pack_others([encoded(arrays)], checksums))
    return replace(samples.with_columns(split=splits), name=path.name.partition(".")[0], notes=notes, warnings=warnings)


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


def _listed(path: Path, paths: list[str]) -> Samples:
    if (root := root_of(path / "images" if path.is_dir() else path, paths[:200])) is None:
        raise UsageError(f"most files listed in {path} don't exist, such as {paths[0]!r}")
    return Draft(Files.loose(root, encoded(paths))).finish()


def _tags(splits: Sequence[tuple[NDArray[Any] | None, int]], names: Sequence[str]) -> Tags | None:
    """From each split's labels and length, if those are columns of yes and no that are not one-hot."""
    given = [labels for labels, _ in splits if labels is not None]
    if not given or any(labels.ndim != 2 or labels.shape[1:] != given[0].shape[1:] for labels in given):
        return None
    whole = np.concatenate(given)
    is_given = np.repeat([labels is not None for labels, _ in splits], [n for _, n in splits])
    is_binary = whole.dtype.kind in "buif" and len(whole) == is_given.sum() and np.isin(whole, (0, 1)).all()
    if not is_binary or whole.shape[1] == 1 or (whole.sum(1) == 1).all():
        return None
    sets, codes = np.unique(whole.astype(bool), axis=0, return_inverse=True)
    set_of = np.full(len(is_given), NO_LABEL, np.int32)
    set_of[is_given] = codes
    return Tags(names if len(names) == whole.shape[1] else list(map(str, range(whole.shape[1]))), sets, set_of)


def number_labels(texts: NDArray[np.str_], names: Sequence[str]) -> tuple[NDArray[np.int32], list[str]]:
    """Labels and classes from each image's label as text. `names`, if given, names the numeric labels."""
    distinct, inverse = np.unique(texts, return_inverse=True)
    present = [str(text) for text in distinct if text not in ("", str(NO_LABEL))]
    if all(text.isdecimal() for text in present):
        present.sort(key=int)
        if present and int(present[-1]) < len(names):
            present = [str(number) for number in range(len(names))]
        else:
            names = present
    else:
        names = present
    number = {text: label for label, text in enumerate(present)}
    return np.array([number.get(text, NO_LABEL) for text in distinct], np.int32)[inverse], list(names)


def _meaning(key: str) -> tuple[Split, str | None]:
    """'x_train', 'trainX' and 'train_images' all mean the training split's images."""
    words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", key)}
    splits = [word for word in words if split_named(word) is not None]
    rest = words - set(splits)
    role = "images" if rest and rest <= _IMAGE_WORDS else "labels" if rest and rest <= _LABEL_WORDS else None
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
        labels = np.nan_to_num(labels, nan=NO_LABEL)
        if (labels != labels.round()).any():
            raise UsageError(f"{path}: {key} holds fractions; labels must be classes")
        labels = labels.astype(np.int64)
    return labels.astype(str)
