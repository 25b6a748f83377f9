"""Drawing each view's random parameters on the host, distributed as torchvision's transforms draw them."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from common import seeded
from moco.config.spec import CROP, CROP_PHOTOS, LONGEST_PHOTO, PAD, SQUASH, SQUASH_CROP, EncoderSpec
from moco.kernels.views import VIEW, Colour, Views

_CROP_TRIES = 10
_ASPECT = 4 / 3  # of a crop, at most, either way
_LONGEST_ASPECT = 16  # of the part of a strip that is resized for a centre crop

Sizes = NDArray[np.int64]  # [n, 2]: height and width


@dataclass(frozen=True)
class Augmentation:
    """Ranges and chances. The defaults are the linear probe's: a crop and a flip."""

    crop_min: float = 0.08  # a crop's share of the image's area
    crop_max: float = 1.0
    flip_x: float = 0.5
    flip_y: float = 0.0
    quarter_turns: bool = False
    jitter: float = 0.0
    strengths: tuple[float, float, float, float] = (0.4, 0.4, 0.4, 0.1)  # brightness, contrast, saturation, hue
    grey: float = 0.0
    grey_first: bool = False  # before the jitter
    blur: float = 0.0
    sigmas: tuple[float, float] = (0.1, 2.0)
    solarise: float = 0.0

    def draw(
        self, key: tuple[int | str, ...], samples: NDArray[np.int64], sizes: Sizes, size: int, fit: str = CROP
    ) -> Views:
        """One row for each sample, which depends on the key and that sample alone."""
        views = np.zeros(len(samples), VIEW)
        views["box"] = self._boxes(seeded.uniform((*key, "crop"), samples, 2 * _CROP_TRIES + 2), sizes, fit)
        views["resized"] = size

        flip_x, flip_y, turn, jitter, grey, blur, sigma, solarise = seeded.uniform((*key, "chances"), samples, 8).T
        turns = (4 * turn).astype(int) * self.quarter_turns  # each a transposition or none, and flips
        views["transpose"] = turns % 2
        views["flip_x"] = (flip_x < self.flip_x) ^ (turns >= 2)
        views["flip_y"] = (flip_y < self.flip_y) ^ ((turns == 1) | (turns == 2))
        views["blur"] = (blur < self.blur) * (self.sigmas[0] + sigma * (self.sigmas[1] - self.sigmas[0]))
        views["solarise"] = solarise < self.solarise

        places, shares = np.split(seeded.uniform((*key, "colour"), samples, 8), 2, axis=1)
        strengths, neutral = np.array(self.strengths), np.array([1, 1, 1, 0])
        low, high = np.maximum(neutral - strengths, [0, 0, 0, -0.5]), np.minimum(neutral + strengths, [9, 9, 9, 0.5])
        order = places.argsort(1)
        jitter_slots, grey_slot = (slice(1, 5), 0) if self.grey_first else (slice(0, 4), 4)
        active = (jitter < self.jitter)[:, None] & (strengths[order] > 0)
        views["colour"][:, jitter_slots] = np.where(active, Colour.BRIGHTNESS + order, Colour.NONE)
        views["amount"][:, jitter_slots] = np.take_along_axis(low + shares * (high - low), order, 1)
        views["colour"][:, grey_slot] = np.where(grey < self.grey, Colour.SATURATION, Colour.NONE)
        return views

    def for_bands(self) -> "Augmentation":
        """Without what mixes colours. `gains` takes its place."""
        return replace(self, strengths=(self.strengths[0], 0.0, 0.0, 0.0), grey=0.0, solarise=0.0)

    def gains(self, key: tuple[int | str, ...], samples: NDArray[np.int64], bands: int) -> NDArray[np.float32]:
        """[n, bands]. Each band's varies by half of the contrast's strength."""
        draws = seeded.uniform((*key, "gains"), samples, 1 + bands)
        spread = min(1.0, self.strengths[1] / 2) * (draws[:, :1] < self.jitter)
        return (1 + spread * (2 * draws[:, 1:] - 1)).astype(np.float32)

    def _boxes(self, draws: NDArray[np.float64], sizes: Sizes, fit: str) -> NDArray[np.float64]:
        """The first of ten tries that fits, or else the largest box of an allowed aspect.

        Only a crop keeps that one in the centre. In an image that is squashed, aspects are those after squashing.
        """
        full = sizes[:, ::-1]  # width, height
        area = full.prod(1, keepdims=True) * (self.crop_min + draws[:, :_CROP_TRIES] * (self.crop_max - self.crop_min))
        is_squashed = _is_squashed(sizes, fit)
        aspect = _ASPECT ** (2 * draws[:, _CROP_TRIES:-2] - 1) * np.where(is_squashed, full[:, :1] / full[:, 1:], 1)
        tries = np.sqrt(np.stack([area * aspect, area / aspect], axis=2)).round()
        fits = ((tries > 0) & (tries <= full[:, None])).all(2)
        found = fits.any(1, keepdims=True)
        largest = np.where(is_squashed, full, np.minimum(full, (sizes * _ASPECT).round()))
        extent = np.where(found, tries[np.arange(len(tries)), fits.argmax(1)], largest)
        corner = np.where(found | (fit != CROP), draws[:, -2:] * (full - extent + 1), (full - extent) / 2)
        return np.column_stack([np.floor(corner), extent])


@dataclass(frozen=True)
class ViewPlan:
    augmentation: Augmentation
    size: int
    shuffled: bool = False  # it comes in the step's shuffled order of the global batch, as a key does in MoCo v1


def fitted(sizes: Sizes, spec: EncoderSpec) -> Views:
    """The one view that features are taken from."""
    full, target = sizes[:, ::-1], np.array(spec.image_shape[:0:-1])  # width and height
    views = np.zeros(len(sizes), VIEW)
    views["box"][:, 2:] = full
    views["resized"] = target
    shorter_side = round(spec.image_size / spec.centre_crop)
    is_cropped = np.full(len(sizes), True) if spec.fit == CROP else ~_is_long(sizes)[:, 0]
    if spec.fit == PAD:
        views["resized"] = np.maximum(1, (spec.image_size * full / sizes.max(1, keepdims=True)).round())
    elif spec.fit == SQUASH_CROP:
        views["resized"][is_cropped] = shorter_side
    elif spec.fit != SQUASH:
        shorter = full.min(1, keepdims=True)
        extent = np.minimum(full, _LONGEST_ASPECT * shorter)
        views["box"][is_cropped] = np.column_stack([(full - extent) // 2, extent])[is_cropped]
        views["resized"][is_cropped] = (shorter_side * extent // shorter)[is_cropped]
    rounded = np.floor if spec.crop_rounding == "down" and spec.fit != PAD else np.round
    views["window"] = rounded((views["resized"] - target) / 2)
    return views


def _is_long(sizes: Sizes) -> NDArray[np.bool_]:
    """[n, 1]"""
    return np.asarray(sizes.max(1, keepdims=True) > LONGEST_PHOTO * sizes.min(1, keepdims=True))


def _is_squashed(sizes: Sizes, fit: str) -> NDArray[np.bool_]:
    return (fit in (SQUASH, SQUASH_CROP)) | (_is_long(sizes) & (fit == CROP_PHOTOS))
