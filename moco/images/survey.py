"""A first look at a data set: what a sample of its images says about their size, depth and colour."""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from common.errors import UsageError
from common.seeded import sample
from moco.images.decode import WINDOWS, Decoder
from moco.images.raw import NeedsAdvice, Raw, UnreadableImage, top_of
from moco.images.source import Source

SAMPLE = 256
RANGE_PERCENTILES = (0.05, 99.95)  # so that a few hot pixels don't darken everything
_KEPT_SIDE = 64
_NO_DATA = (-9999, -32767, -32768)  # how rasters mark a missing value, besides NaN and huge numbers
_LEAST_STD = 0.02


@dataclass(frozen=True)
class Survey:
    sizes: tuple[tuple[int, int], ...]  # width and height of each sampled image
    value_range: tuple[float, ...] | None  # the one given, or else measured; None if all are 8-bit
    channels: int | None  # None for RGB and grey
    frames: int  # in a typical file, of which one is read
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @property
    def is_blank(self) -> bool:
        return max(self.std) <= _LEAST_STD

    @property
    def typical_side(self) -> int:
        return int(np.median(np.min(self.sizes, axis=1)))

    def mean_bytes(self, decoder: Decoder) -> float:
        pixel = max(3, self.channels or 3) * decoder.dtype.itemsize
        return float(pixel * np.mean([w * h / decoder.shrink_factor(w, h) ** 2 for w, h in self.sizes]))


def survey(source: Source, images: NDArray[np.int64], decoder: Decoder, *, is_strict: bool = True) -> Survey:
    """Unless it `is_strict`, images that can't be read as the decoder is set are no reason to stop."""
    decoder = replace(decoder, least_side=_KEPT_SIDE)

    def look(index: int) -> Raw | str:
        try:
            raw = decoder.load_raw(source, index)
            if not is_strict:
                decoder.chosen(raw)
        except UnreadableImage as error:
            if is_strict and isinstance(error, NeedsAdvice):
                raise UsageError(f"{source.name(index)}: {error}") from None
            return f"{source.name(index)}: {error}"
        step = max(1, min(raw.samples.shape[:2]) // (_KEPT_SIDE if raw.bands <= 16 else _KEPT_SIDE // 4))
        return replace(raw, samples=raw.samples[::step, ::step].copy())

    indices = sample(images, SAMPLE, "survey").tolist()
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        looks = list(pool.map(look, indices))
    raws = [raw for raw in looks if isinstance(raw, Raw)]
    if not raws and not is_strict:
        return Survey(((1, 1),), decoder.value_range, decoder.channels, frames=1, mean=(0.5,), std=(0.5,))
    if is_strict and 2 * len(raws) < len(looks):
        reason = next(reason for reason in looks if isinstance(reason, str))
        raise UsageError(f"{len(looks) - len(raws)} of {len(looks)} images tried can't be read, such as {reason}")

    decoder = replace(decoder, channels=decoder.channels or _channels(raws, decoder))
    for index, raw in zip(indices, looks, strict=True):
        try:
            if isinstance(raw, Raw):
                decoder.chosen(raw)
        except NeedsAdvice as error:
            raise UsageError(f"{source.name(index)}: {error}") from None
    decoder = replace(decoder, value_range=decoder.value_range or _value_range(raws, decoder))
    if decoder.value_range and len(decoder.value_range) not in (2, 2 * (count := decoder.channels or 3)):
        raise UsageError(f"--value-range takes 2 values, or {2 * count}, not {len(decoder.value_range)}")
    pixels = np.concatenate([_present(raw, decoder) for raw in raws])[::7]
    pixels[:, np.isnan(pixels).all(0)] = 0
    mean, std = np.nanmean(pixels, 0), np.nanstd(pixels, 0).clip(min=_LEAST_STD)
    return Survey(
        sizes=tuple(raw.size for raw in raws),
        value_range=decoder.value_range,
        channels=decoder.channels,
        frames=int(np.median([raw.frames for raw in raws])),
        mean=tuple(mean.round(3).tolist()),
        std=tuple(std.round(3).tolist()),
    )


def _channels(raws: list[Raw], decoder: Decoder) -> int | None:
    """One band is grey and three are colours, unless the file says otherwise."""
    counts = Counter((len(decoder.bands or ()) or raw.bands, raw.are_bands and not decoder.bands) for raw in raws)
    count, are_bands = counts.most_common(1)[0][0]
    return count if are_bands or count not in (1, 3) else None


def _is_missing(raw: Raw, decoder: Decoder) -> NDArray[np.bool_]:
    values = decoder.chosen(raw).astype(np.float64)
    return ~(np.abs(values) < 1e30) | np.isin(values, _NO_DATA) | (values == raw.nodata)


def _present(raw: Raw, decoder: Decoder) -> NDArray[np.float64]:
    """[pixels, channels] from 0 to 1, with NaN for those that are missing."""
    pixels = np.where(_is_missing(raw, decoder), np.nan, decoder.pixels(raw) / top_of(decoder.dtype))
    return pixels.reshape(-1, pixels.shape[2])


def _value_range(raws: list[Raw], decoder: Decoder) -> tuple[float, ...] | None:
    """Colours share one, so that their balance stays. Each band has its own."""
    if not (deep := [raw for raw in raws if raw.is_deep]):
        return None
    if any(raw.is_windowed for raw in deep):
        return WINDOWS
    values = [np.where(_is_missing(raw, decoder), np.nan, decoder.chosen(raw).astype(np.float64)) for raw in deep]
    columns = np.concatenate([samples.reshape(-1, decoder.channels or 1) for samples in values]).T
    return tuple(end for column in columns for end in _ends(column[~np.isnan(column)]))


def _ends(values: NDArray[np.float64]) -> tuple[float, float]:
    if not len(values):
        return (0.0, 1.0)
    low, high = (float(f"{value:.6g}") for value in np.percentile(values, RANGE_PERCENTILES))
    for top in (1.0, 255.0):  # ordinary pictures that were only converted to a wider type
        if values.min() >= 0 and values.max() <= top and high - low > top / 2:
            return (0.0, top)
    return (low, high if high > low else low + 1)
