"""Noticing images that have changed, though their names and sizes have not."""

import pickle
import zlib
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from common import seeded
from moco.images.source import Content, Source
from moco.images.transform import seed_all
from moco.samples.table import Samples

UNREAD = -1
_MOST_IMAGES, _MOST_BYTES = 20_000, 2**29  # of larger data, a fixed sample is read
_TRIED_TWICE = 16


@dataclass(frozen=True)
class Seeded(Source):
    """A Dataset may augment its items."""

    dataset: Source

    def __len__(self) -> int:
        return len(self.dataset)

    def read(self, index: int) -> Content:
        seed_all(index)
        return self.dataset.read(index)

    def name(self, index: int) -> str:
        return self.dataset.name(index)


def checksums(source: Source) -> NDArray[np.int64]:
    """Of each image's content, or UNREAD."""
    column = np.full(len(source), UNREAD)
    total = 0
    for index in seeded.permutation(("checksums",), len(source))[:_MOST_IMAGES].tolist():
        content = _content(source, index)
        column[index] = zlib.crc32(content)
        total += len(content)
        if total > _MOST_BYTES:
            break
    return column


def stamped(dataset: Samples) -> Samples:
    """A user's Dataset. One whose items are drawn by a generator of its own is known by its length and labels alone."""
    source = Seeded(dataset.source)
    if any(_content(source, index) != _content(source, index) for index in range(min(_TRIED_TWICE, len(source)))):
        return dataset
    return dataset.with_columns(stamp=checksums(source))


def identity(samples: Samples, index: int) -> bytes:
    """For a cache's key: it changes with any edit of the image. Empty if that can't be read.

    Files are known by their place and their times, of which no program can set that of the last change. Arrays and a
    Dataset's items are known by their content.
    """
    with suppress(Exception):  # a user's Dataset may raise anything
        if samples.held is not None:
            kind = samples.provenance.kind
            source = Seeded(samples.source) if kind == "dataset" else samples.source
            return pickle.dumps((kind, source.read(index)))
        files, width = samples.files, len(samples.files) // len(samples)
        return ascii([files.state(row) for row in range(index * width, (index + 1) * width)]).encode()
    return b""


def _content(source: Source, index: int) -> bytes:
    """Empty if it can't be read, which is reported when it is needed."""
    with suppress(Exception):  # a user's Dataset may raise anything
        content = source.read(index)
        files = list(content.values()) if isinstance(content, dict) else content
        parts = files if isinstance(files, list) else [files]
        return b"".join(part if isinstance(part, bytes) else part.tobytes() for part in parts)
    return b""
