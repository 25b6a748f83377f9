"""A user's own PyTorch Dataset."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from common.errors import UsageError
from moco.images.source import Content, Source
from moco.samples.files import encoded
from moco.samples.layouts.arrays import checksum, from_texts
from moco.samples.layouts.column import distinct
from moco.samples.layouts.draft import Draft
from moco.samples.table import Samples, Split


class _OwnSource(Source):
    """Items are images, or tuples that begin with one: Pillow images, arrays, tensors, encoded bytes or paths."""

    def __init__(self, train: Any, val: Any) -> None:
        self._train = train
        self._val = val

    def __len__(self) -> int:
        return len(self._train) + len(self._val)

    def read(self, index: int) -> Content:
        item = self._train[index] if index < len(self._train) else self._val[index - len(self._train)]
        image = item["image"] if isinstance(item, dict) else item[0] if isinstance(item, tuple | list) else item
        if isinstance(image, Tensor):
            return image.movedim(0, -1).numpy() if image.ndim == 3 else image.numpy()
        if isinstance(image, str | os.PathLike):
            with open(image, "rb") as file:
                return file.read()
        if not isinstance(image, bytes | np.ndarray | Image.Image):
            raise UsageError(
                f"the data set gives a {type(image).__name__}; expected an image, or a tuple that begins with one"
            )
        return image

    def name(self, index: int) -> str:
        return f"train[{index}]" if index < len(self._train) else f"val[{index - len(self._train)}]"


def from_torch(train: Any, val: Any = None) -> Samples:
    """Labels come from `targets` or `labels`, and their names from `classes`, as torchvision's data sets have them."""
    splits = {Split.TRAIN: train, Split.VAL: () if val is None else val}
    indexable = all(hasattr(split, "__len__") and hasattr(split, "__getitem__") for split in splits.values())
    if not indexable or not len(train):
        raise UsageError("the data must be a path, or a data set with a length above 0 and items by number")
    # Each split may number its classes differently, so labels are matched by name.
    texts = [_label_names(split, getattr(train, "classes", ())) for split in splits.values()]
    source = _OwnSource(*splits.values())
    rows = np.arange(len(source))
    draft = Draft.named(encoded(map(source.name, rows.tolist())))
    draft.labels = from_texts(np.concatenate(texts))
    draft.class_order = ()
    draft.splits = np.concatenate([np.full(len(split), part, np.int8) for part, split in splits.items()])
    for part, names in zip(splits, texts, strict=True):  # items may be random, so only their labels identify them
        draft.account.checksums.add(f"the {part.name.lower()} set's list of targets", checksum(names))
    samples = draft.finish().with_columns(place=rows).with_provenance(kind="dataset")
    return replace(samples, name=type(train).__name__, held=source)


def _label_names(split: Any, default_classes: Sequence[Any]) -> NDArray[np.str_]:
    labels = getattr(split, "targets", getattr(split, "labels", None))
    classes = distinct([str(name) for name in getattr(split, "classes", default_classes)])
    names = {str(number): name for number, name in enumerate(classes)}
    texts = [""] * len(split) if labels is None else np.asarray(labels).astype(str).tolist()
    return np.array([names.get(text, text) for text in texts], str)
