"""A user's own PyTorch Dataset."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from common.errors import UsageError
from moco.config.options import LayoutOptions
from moco.images.source import Content, Source
from moco.samples.files import encoded
from moco.samples.layouts.arrays import checksum, from_texts
from moco.samples.layouts.column import distinct
from moco.samples.layouts.draft import Draft
from moco.samples.layouts.groups import find_groups
from moco.samples.layouts.ids import weigh_ids
from moco.samples.layouts.roles import check_columns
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


def from_torch(train: Any, val: Any = None, group_column: str = "") -> Samples:
    """As in torchvision: labels from `targets` or `labels`, their names from `classes`, and groups from `samples`."""
    splits = {Split.TRAIN: train, Split.VAL: () if val is None else val}
    indexable = all(hasattr(split, "__len__") and hasattr(split, "__getitem__") for split in splits.values())
    if not indexable or not len(train):
        raise UsageError("the data must be a path, or a data set with a length above 0 and items by number")
    # Each split may number its classes differently, so labels are matched by name.
    texts = [_label_names(split, getattr(train, "classes", ())) for split in splits.values()]
    source = _OwnSource(*splits.values())
    rows = np.arange(len(source))
    names = encoded(map(source.name, rows.tolist()))
    paths = [path for split in splits.values() for path in _paths(split)]
    draft = Draft.named(encoded(paths) if len(paths) == len(rows) else names)
    draft.labels = from_texts(np.concatenate(texts))
    draft.class_order = ()
    draft.splits = np.concatenate([np.full(len(split), part, np.int8) for part, split in splits.items()])
    for part, labels in zip(splits, texts, strict=True):  # items may be random, so only their labels identify them
        draft.account.checksums.add(f"the {part.name.lower()} set's list of targets", checksum(labels))
    options = LayoutOptions(group_column=group_column)
    check_columns([], options)
    draft.apply_levels(options)
    find_groups(draft, options)
    weigh_ids(draft, options)
    samples = draft.finish().with_columns(name=names, place=rows).with_provenance(kind="dataset")
    return replace(samples, name=type(train).__name__, held=source)


def _paths(split: Any) -> list[str]:
    """Those of an ImageFolder, from its root."""
    from torchvision.datasets import DatasetFolder

    if not isinstance(split, DatasetFolder):
        return []
    return [PurePath(os.path.relpath(path, split.root)).as_posix() for path, _ in split.samples]


def _label_names(split: Any, default_classes: Sequence[Any]) -> NDArray[np.str_]:
    labels = getattr(split, "targets", getattr(split, "labels", None))
    classes = distinct([str(name) for name in getattr(split, "classes", default_classes)])
    names = {str(number): name for number, name in enumerate(classes)}
    texts = [""] * len(split) if labels is None else np.asarray(labels).astype(str).tolist()
    return np.array([names.get(text, text) for text in texts], str)
