"""The teacher's features of every training image: taken once through the frozen pass, and held in half precision."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from common import dist, seeded
from common.log import log_row
from common.seeded import sample
from moco.evaluate.comparison import seconds_an_image
from moco.evaluate.encoder import Encoder, frozen_backbone
from moco.evaluate.features import LOOKED_UP
from moco.images.skipped import Skipped
from moco.samples.data import Data

_MEAN_IMAGES = 16_384


class TeacherFeatures:
    """Centred on their mean, and of unit length."""

    def __init__(self, rows: NDArray[np.floating], images: NDArray[np.int64]) -> None:
        self._rows = rows  # a row of zeros stands for an unreadable image
        self._images = images  # ascending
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
        return self._rows[np.searchsorted(self._images, images)].astype(np.float32)


def training_images(data: Data, most: int | None) -> NDArray[np.int64]:
    """Ascending. Each choice holds every smaller one."""
    return np.sort(in_turn(data)[:most])


def images_that_fit(teacher: Encoder, data: Data, seconds: float) -> int | None:
    """How many the teacher will have got through after this time, with those in the cache. None if that is all."""
    images = in_turn(data)
    with teacher.open(data, Skipped(data.samples.source, 1)) as (backbone, extractor):
        affordable = int(seconds * dist.world_size() / seconds_an_image(backbone, extractor))
        for start in range(0, len(images) if affordable < len(images) else 0, LOOKED_UP):
            some = images[start : start + LOOKED_UP]
            new = np.flatnonzero(~np.isin(some, backbone.look_up(some)[1]))
            if len(new) > affordable:
                return start + int(new[affordable])
            affordable -= len(new)
    return None


def teacher_features(teacher: Encoder, data: Data, images: NDArray[np.int64], *, dry_run: bool) -> TeacherFeatures:
    """Of `training_images`. A dry run gets stand-ins."""
    log_row("teacher", f"{teacher.weights.path} at {teacher.spec.image_size} px, on {len(images):,} images")
    if dry_run:
        with torch.no_grad():
            features = frozen_backbone(teacher.weights, teacher.spec)(torch.ones(1, *teacher.spec.image_shape))
        return TeacherFeatures(np.broadcast_to(features.numpy(), (len(images), features.shape[1])), images)
    skipped, rows = Skipped(data.samples.source, teacher.settings.options.max_skipped), np.empty(0, np.float16)
    with teacher.open(data, skipped) as (backbone, extractor):
        for part in extractor.stream(backbone, images, "the teacher's pass"):
            if not len(rows):
                rows = np.zeros((len(images), part.pooled.shape[1]), np.float16)
            rows[np.searchsorted(images, part.indices)] = F.normalize(part.pooled.float(), dim=1).cpu().numpy()
    skipped.check()
    return TeacherFeatures(rows, images)


def in_turn(data: Data) -> NDArray[np.int64]:
    """The training images, in the order in which a sample of them grows."""
    train = data.samples.train
    return train[seeded.permutation(("train",), len(train))]
