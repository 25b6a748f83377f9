"""The teacher's features of every training image: computed once, kept on disk, and mapped by all ranks of a node."""

import hashlib
import os
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from filelock import FileLock
from numpy.typing import NDArray
from torch import Tensor

from common import dist, hardware, seeded
from common.files import write_atomically, writing
from common.log import log_row
from common.seeded import sample
from moco.evaluate.comparison import seconds_an_image
from moco.evaluate.encoder import Encoder, frozen_backbone
from moco.images.skipped import Skipped
from moco.samples.cache import cache_folder
from moco.samples.checksums import state_of
from moco.samples.data import Data

_STORED = np.float16  # unit vectors
_MARK_SECONDS = 10  # between notes of how far the pass is, from where a stopped one goes on
_MEAN_IMAGES = 16_384


class TeacherFeatures:
    """Centred on their mean, and of unit length. Memory holds only the rows that are asked for."""

    def __init__(self, rows: NDArray[np.floating], images: NDArray[np.int64]) -> None:
        self._rows = rows  # a row of zeros stands for an unreadable image
        self._row_of = images.argsort()
        self._images = images[self._row_of]
        self._mean = torch.from_numpy(self._read(self._readable(_MEAN_IMAGES))).mean(0)

    def __getitem__(self, images: NDArray[np.int64]) -> Tensor:
        return F.normalize(torch.from_numpy(self._read(images)) - self._mean, dim=1)

    def bank(self, most: int) -> tuple[Tensor, Tensor]:
        """The features of up to so many images, and their numbers."""
        images = self._readable(most)
        return self[images], torch.from_numpy(images)

    def _readable(self, most: int) -> NDArray[np.int64]:
        images = sample(self._images, most, "teacher")
        return images[self._read(images).any(1)]

    def _read(self, images: NDArray[np.int64]) -> NDArray[np.float32]:
        return self._rows[self._row_of[np.searchsorted(self._images, images)]].astype(np.float32)


def training_images(data: Data, most: int | None) -> NDArray[np.int64]:
    """In an order in which every smaller choice comes first, so that one file of features serves them all."""
    train = data.samples.train
    return train[seeded.permutation(("train",), len(train))[:most]]


def images_that_fit(teacher: Encoder, data: Data, seconds: float) -> int | None:
    """How many the teacher will have got through after this time. None if that is all of them."""
    count = min(dist.all_gather_objects(_written(_path(teacher, data))[0]))
    if count < len(data.samples.train):
        with teacher.open(data, Skipped(data.samples.source, 1)) as (backbone, extractor):
            count += int(seconds * dist.world_size() / seconds_an_image(backbone, extractor))
    return count if count < len(data.samples.train) else None


def teacher_features(teacher: Encoder, data: Data, images: NDArray[np.int64], *, dry_run: bool) -> TeacherFeatures:
    """Of `training_images`. A dry run gets stand-ins."""
    size, path = teacher.spec.image_size, _path(teacher, data)
    done = min(dist.all_gather_objects(_written(path)[0]))
    state = "are kept in" if done >= len(images) else "go to"
    log_row("teacher", f"{teacher.weights.path} at {size} px; its features of {len(images):,} images {state} {path}")
    if dry_run:
        with torch.no_grad():
            features = frozen_backbone(teacher.weights, teacher.spec)(torch.ones(1, *teacher.spec.image_shape))
        return TeacherFeatures(np.broadcast_to(features.numpy(), (len(images), features.shape[1])), images)
    if done < len(images):
        _compute(teacher, data, images, path, done)
    dist.barrier("to finish the teacher's pass")
    return TeacherFeatures(np.memmap(path, _STORED, "r", shape=(len(images), _written(path)[1])), images)


def _path(teacher: Encoder, data: Data) -> Path:
    options = teacher.settings.options
    precision = hardware.choose_precision(options.precision, dist.device())
    key = (teacher.weights.digest, teacher.spec, precision, options.decode, options.max_pixels, state_of(data.samples))
    return cache_folder() / "teacher" / f"{hashlib.sha256(ascii(key).encode()).hexdigest()[:24]}.f16"


def _written(path: Path) -> tuple[int, int]:
    """Rows and columns."""
    with suppress(OSError, ValueError):
        rows, width = map(int, path.with_suffix(".done").read_text().split())
        if path.stat().st_size >= rows * width * np.dtype(_STORED).itemsize:
            return rows, width
    return 0, 0


def _compute(teacher: Encoder, data: Data, images: NDArray[np.int64], path: Path, done: int) -> None:
    """All ranks share the work, and each node's first writes all of it."""
    marked = time.monotonic()
    skipped, waiting = Skipped(data.samples.source, teacher.settings.options.max_skipped), list[NDArray[np.float16]]()

    row_of = np.zeros(len(data.samples), np.int64)
    row_of[images] = np.arange(len(images))

    def write() -> None:
        if dist.local_rank() == 0 and waiting:
            _append(path, np.concatenate(waiting), end=done)
        waiting.clear()

    with teacher.open(data, skipped) as (backbone, extractor):
        try:
            for batch in extractor.stream(backbone, images[done:], "the teacher's pass"):
                places = row_of[batch.indices] - done
                if len(places):
                    rows = np.zeros((places[-1] + 1, batch.pooled.shape[1]), _STORED)
                    rows[places] = F.normalize(batch.pooled.float(), dim=1).cpu().numpy()
                    waiting.append(rows)
                    done += len(rows)
                if time.monotonic() - marked > _MARK_SECONDS:
                    write()
                    marked = time.monotonic()
            skipped.check()
            waiting.append(np.zeros((len(images) - done, batch.pooled.shape[1]), _STORED))  # unreadable ones at the end
            done = len(images)
        finally:
            write()


def _append(path: Path, rows: NDArray[np.float16], end: int) -> None:
    """Two runs may be at it together. Rows that one has written stay, so that neither sees them change."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")), path.open("ab") as file:
            have, row_bytes = _written(path)[0], rows.itemsize * rows.shape[1]
            if end - len(rows) <= have < end:
                file.truncate(have * row_bytes)
                file.write(rows[have - end :].tobytes())
                file.flush()
                os.fsync(file.fileno())
                write_atomically(path.with_suffix(".done"), f"{end} {rows.shape[1]}".encode())
