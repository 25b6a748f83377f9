"""An image as its file stores it, and the ways in which reading one can fail."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

_NO_DATA = (-9999, -32767, -32768)  # how rasters mark a missing value, besides NaN and huge numbers


class UnreadableImage(Exception):
    """This one image is skipped. The message says why."""


class NeedsAdvice(UnreadableImage):
    """The user could make this image readable. Found before a run, that stops it; found later, it is skipped."""


@dataclass(frozen=True)
class Raw:
    """An image's samples as stored, upright: [height, width, bands] of any number type."""

    samples: NDArray[Any]
    mode: str
    size: tuple[int, int]  # width and height before any shrinking
    has_alpha: bool = False
    are_bands: bool = False  # and not colours, even if there are three
    names: tuple[str, ...] = ()  # of the bands, in lower case, if each has its own
    is_windowed: bool = False  # DICOM, from 0 to 1 as the file says to show it
    ct_window: tuple[float, float] | None = None  # as a value range; a CT's units mean the same on every scanner
    nodata: float | None = None  # the value that the file declares missing; deep samples have NaN for it
    turn: int = 1  # EXIF's code, by which the samples were turned upright
    scale: float | None = None  # that a GeoTIFF declares for its first band
    is_inverted: bool = False  # whether the file stores white as 0, and these samples are its values turned over
    frames: int = 1  # of which this is one
    may_be_a_band: bool = False  # one of several grey pages, of which the file does not say what they are

    @classmethod
    def of(cls, samples: NDArray[Any], kind: str, **facts: Any) -> "Raw":
        samples = samples.reshape(*samples.shape[:2], -1)
        return cls(samples, f"{samples.shape[2]} x {samples.dtype} {kind}", samples.shape[1::-1], **facts)

    @property
    def is_deep(self) -> bool:
        return bool(self.samples.dtype != np.uint8)

    @property
    def bands(self) -> int:
        return int(self.samples.shape[2]) - self.has_alpha

    def without_extras(self) -> "Raw":
        """As a program saves it that drops transparency and EXIF."""
        samples = upright(self.samples[..., : self.bands], {6: 8, 8: 6}.get(self.turn, self.turn))
        return replace(self, samples=samples, has_alpha=False, turn=1)

    @property
    def is_grey(self) -> bool:
        return bool((self.samples[..., : self.bands] == self.samples[..., :1]).all())


def is_present(values: NDArray[Any]) -> NDArray[np.bool_]:
    """False where they only mark a missing value."""
    return np.asarray((np.abs(values) < np.float64(1e30)) & ~np.isin(values, _NO_DATA))


def top_of(dtype: np.dtype[Any]) -> float:
    """Of a number type's usual range."""
    return 1.0 if dtype.kind in "fb" else min(65535, np.iinfo(dtype).max)


def upright(samples: NDArray[Any], code: int) -> NDArray[Any]:
    """By EXIF's code."""
    if code > 4:
        samples = samples.swapaxes(0, 1)
    return samples[:: -1 if code in (3, 4, 7, 8) else 1, :: -1 if code in (2, 3, 6, 7) else 1]


def check_size(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise UnreadableImage(f"{width} x {height} is more than --max-pixels {max_pixels:,}")
