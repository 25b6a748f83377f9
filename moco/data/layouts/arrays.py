"""Images as NumPy arrays: an .npz, an .npy, or a folder of .npy files named like an .npz's arrays."""

import bisect
import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.errors import UsageError
from moco.data.dataset import NO_LABEL, Dataset, Part, fingerprint, part_named

_IMAGE_WORDS = {"x", "images", "image", "imgs", "data"}
_LABEL_WORDS = {"y", "labels", "label", "targets", "target"}
_CLASS_KEYS = ("classes", "class_names", "label_names")
_FINGERPRINT_BYTES = 2**28  # beyond this, evenly spaced images stand for the rest


class ArraySource:
    """Several [n, height, width(, channels)] arrays, end to end."""

    def __init__(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        self._keys, self._arrays = list(arrays), list(arrays.values())
        self._starts = [0, *accumulate(map(len, self._arrays))]

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, index: int) -> NDArray[Any]:
        which = bisect.bisect_right(self._starts, index) - 1
        return self._arrays[which][index - self._starts[which]]

    def name(self, index: int) -> str:
        which = bisect.bisect_right(self._starts, index) - 1
        return f"{self._keys[which]}[{index - self._starts[which]}]"


def is_arrays(path: Path) -> bool:
    if path.is_dir():
        return any(_meaning(file.stem)[1] == "images" for file in path.glob("*.npy"))
    return path.suffix.lower() in (".npz", ".npy")


def read(path: Path) -> Dataset:
    try:
        if path.suffix.lower() == ".npz":
            with np.load(path) as archive:
                arrays = dict(archive)
        else:
            files = sorted(path.glob("*.npy")) if path.is_dir() else [path]
            arrays = {file.stem: np.load(file, mmap_mode="r") for file in files}
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        objects = "object" in str(error).lower().split(".")[0]
        cause = "it holds Python objects, which are never loaded" if objects else "it is damaged, or not NumPy's"
        raise UsageError(f"can't read {path}: {cause}") from None
    return from_arrays(path, arrays)


def from_arrays(path: Path, arrays: Mapping[str, NDArray[Any]]) -> Dataset:
    unlabelled = [key for key in arrays if "unlabel" in key.lower() and _meaning(key)[1] == "images"]
    keys = {_meaning(key): key for key in arrays if "unlabel" not in key.lower()}
    if not unlabelled and not any(
        role == "images" for _, role in keys
    ):  # unnamed, as np.savez(file, images, labels) leaves them
        stacks = [key for key, values in arrays.items() if values.ndim >= 3]
        if len(stacks) != 1:
            found = ", ".join(f"{key} {values.shape}" for key, values in arrays.items()) or "nothing"
            raise UsageError(f"{path} holds {found}: expected x_train as [n, height, width, channels], and y_train")
        keys = {(Part.TRAIN, "images"): stacks[0], (Part.TRAIN, "labels"): keys.get((Part.TRAIN, "labels"), "arr_1")}

    images, parts, texts = {}, [], []
    named = [(part, keys[part, "images"], keys.get((part, "labels"), "")) for part in Part if (part, "images") in keys]
    for part, key, label_key in named + [(Part.TRAIN, key, "") for key in unlabelled]:
        images[key] = _channels_last(path, key, arrays[key])
        parts.append(np.full(len(images[key]), part, np.int8))
        texts.append(_label_texts(path, label_key, arrays, len(images[key])))
    source = ArraySource(images)
    if not len(source):
        raise UsageError(f"no images in {path}")
    names = next(([str(name) for name in arrays[key].astype(str)] for key in _CLASS_KEYS if key in arrays), [])
    labels, classes = number_labels(np.concatenate(texts), names)
    samples = [stack[:: max(1, stack.nbytes // _FINGERPRINT_BYTES)] for stack in images.values()]
    identity = fingerprint(*samples, *parts, labels)
    return Dataset(path.name.partition(".")[0], source, np.concatenate(parts), labels, classes, identity)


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


def _meaning(key: str) -> tuple[Part, str | None]:
    """'x_train', 'trainX' and 'train_images' all mean the training split's images."""
    words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", key)}
    splits = [word for word in words if part_named(word) is not None]
    rest = words - set(splits)
    role = "images" if rest and rest <= _IMAGE_WORDS else "labels" if rest and rest <= _LABEL_WORDS else None
    return (part_named(splits[0]) if splits else None) or Part.TRAIN, role


def _channels_last(path: Path, key: str, stack: NDArray[Any]) -> NDArray[Any]:
    if stack.ndim not in (3, 4) or stack.dtype.kind not in "buif":
        raise UsageError(f"{path}: {key} is {stack.dtype} {stack.shape}; expected [n, height, width, channels] numbers")
    return stack.transpose(0, 2, 3, 1) if stack.ndim == 4 and stack.shape[1] < stack.shape[3] > 4 else stack


def _label_texts(path: Path, key: str, arrays: Mapping[str, NDArray[Any]], count: int) -> NDArray[np.str_]:
    if key not in arrays:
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
