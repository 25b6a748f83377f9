"""A first look at a data set: what a sample of its images says about their size, depth and colour."""

import os
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.errors import UsageError
from common.seeded import sample
from moco.images import levels
from moco.images.decode import WINDOWS, Decoder
from moco.images.raw import NeedsAdvice, Raw, UnreadableImage, is_present
from moco.images.source import Source

SAMPLE = 256
_KEPT_SIDE = 64
_MOST_OFF_SCALE = 0.2  # of the images
_MOST_FAR_ABOVE = 0.15  # of the pixels
_LEAST_STD = 0.02


@dataclass(frozen=True)
class Survey:
    decoder: Decoder  # the given one, with what was found for it
    sizes: tuple[tuple[int, int], ...] = ((1, 1),)  # width and height of each sampled image
    frames: int = 1  # the most in any file, of which one is read
    may_be_bands: bool = False  # whether most files hold grey pages, and don't say what those are
    has_windows: bool = False
    has_names: bool = False  # for the bands
    has_8_bits: bool = False  # whether any image is not deep
    is_off_scale: bool = False  # whether the range would show the deep images nearly blank
    mean: tuple[float, ...] = (0.5,)
    std: tuple[float, ...] = (0.5,)

    @property
    def typical_side(self) -> int:
        return int(np.median(np.min(self.sizes, axis=1)))

    def mean_bytes(self, decoder: Decoder) -> float:
        pixel = max(3, self.decoder.channels or 3) * decoder.dtype.itemsize
        return float(pixel * np.mean([w * h / decoder.shrink_factor(w, h) ** 2 for w, h in self.sizes]))


@dataclass(frozen=True)
class _Look:
    name: str
    raw: Raw  # evenly spaced pixels
    extremes: Raw  # each band's lowest and highest value, which even spacing would miss


def survey(
    source: Source, images: NDArray[np.int64], decoder: Decoder, *, measures: bool = True, is_strict: bool = True
) -> Survey:
    """Refuses images that the decoder does not fit; unless it `is_strict`, only if most are such.

    If it `measures`, it finds the range and the bands' names that the decoder lacks.
    """
    decoder = replace(decoder, least_side=_KEPT_SIDE)
    indices = sample(images, SAMPLE, "survey").tolist()
    adds_offsets = decoder.value_offsets or (measures and not decoder.value_range)
    looks, errors = _look_at(source, indices, replace(decoder, value_offsets=adds_offsets))
    if any(look.raw.is_deep and look.raw.mode.endswith("TIFF") for look in looks):
        decoder = replace(decoder, value_offsets=adds_offsets)
    if measures and not decoder.value_range:
        if scales := Counter(look.raw.scale for look in looks if look.raw.scale):
            decoder = replace(decoder, value_unit=scales.most_common(1)[0][0])
            looks, errors = _look_at(source, indices, decoder)
        deep = [look.raw for look in looks if look.raw.is_deep]
        if len(windows := {raw.ct_window for raw in deep}) == 1:  # the one that later files are to be read in too
            decoder = replace(decoder, value_range=windows.pop())
        if decoder.value_range or len({raw.is_windowed for raw in deep}) > 1:
            looks, errors = _look_at(source, indices, replace(decoder, value_range=(0, np.inf)))  # all without windows
    misfits = [str(error) for error in errors if isinstance(error, NeedsAdvice)]
    if is_strict and not misfits and len(errors) > len(looks):
        raise UsageError(f"{len(errors)} of {len(indices)} images tried can't be read, such as {errors[0]}")

    if is_strict and looks:
        decoder = replace(decoder, channels=decoder.channels or _channels(looks, decoder))
    if decoder.value_range and len(decoder.value_range) not in (2, 2 * (count := decoder.channels or 3)):
        raise UsageError(f"--value-range takes 2 values, or {2 * count}, not {len(decoder.value_range)}")
    if measures and not decoder.band_names:
        decoder = replace(decoder, band_names=_band_names(looks, decoder))
    if measures and decoder.bands and len(counts := {look.raw.bands for look in looks} - {1}) == 1:
        decoder = replace(decoder, bands_in_file=decoder.bands_in_file or counts.pop())
    looks = _passing(looks, decoder.chosen, misfits)
    if measures and not decoder.value_range:
        decoder = _with_range(looks, decoder)
    looks = _passing(looks, decoder.pixels, misfits)
    if misfits and (is_strict or len(misfits) >= len(looks)):
        raise UsageError(misfits[0])
    return _summary([look.raw for look in looks], decoder) if looks else Survey(decoder)


def _look_at(source: Source, indices: list[int], decoder: Decoder) -> tuple[list[_Look], list[Exception]]:
    def look(index: int) -> _Look | Exception:
        try:
            raw = decoder.load_raw(source, index)
        except UnreadableImage as error:
            return type(error)(f"{source.name(index)}: {error}")
        step = max(1, min(raw.samples.shape[:2]) // (_KEPT_SIDE if raw.bands <= 16 else _KEPT_SIDE // 4))
        spaced = replace(raw, samples=raw.samples[::step, ::step].copy())
        extremes = _extremes(_present(raw.samples if raw.is_deep else spaced.samples))
        return _Look(source.name(index), spaced, replace(raw, samples=extremes[None]))

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        results = list(pool.map(look, indices))
    return [one for one in results if isinstance(one, _Look)], [one for one in results if isinstance(one, Exception)]


def _passing(looks: list[_Look], step: Callable[[Raw], object], misfits: list[str]) -> list[_Look]:
    passing = []
    for look in looks:
        try:
            step(look.raw)
            passing.append(look)
        except NeedsAdvice as error:
            misfits.append(f"{look.name}: {error}")
    return passing


def _channels(looks: list[_Look], decoder: Decoder) -> int | None:
    """One band is grey and three are colours, unless the file says otherwise."""
    chosen = decoder.band_names or decoder.bands or ()
    counts = Counter((len(chosen) or look.raw.bands, look.raw.are_bands and not chosen) for look in looks)
    count, are_bands = counts.most_common(1)[0][0]
    return count if are_bands or count not in (1, 3) else None


def _band_names(looks: list[_Look], decoder: Decoder) -> tuple[str, ...] | None:
    """In the commonest order. --bands means places, so it gets names only if the files agree on them.

    Labels that differ from file to file, as ImageJ's often do, are no names.
    """
    orders = Counter(look.raw.names for look in looks if len(look.raw.names) >= max(decoder.bands or [1]))
    if len({frozenset(names) for names in orders}) > max(1, orders.total() / 2):
        return None
    if not decoder.bands:
        return orders.most_common(1)[0][0] if orders else None
    chosen = {tuple(names[band - 1] for band in decoder.bands) for names in orders}
    return chosen.pop() if len(chosen) == 1 else None


def _with_range(looks: list[_Look], decoder: Decoder) -> Decoder:
    """Colours share one, so that their balance stays. Each band has its own."""
    if not (deep := [look for look in looks if look.raw.is_deep]):
        return decoder
    if deep[0].raw.is_windowed:
        return replace(decoder, value_range=WINDOWS)
    width = decoder.channels or 1
    pixels = np.concatenate([_present(decoder.chosen(look.raw)).reshape(-1, width) for look in deep])
    extremes = np.array([_extremes(decoder.chosen(look.extremes).reshape(1, -1, width)) for look in deep])
    ends, tails = levels.measure(pixels.astype(np.float64), extremes.astype(np.float64))
    return replace(decoder, value_range=ends, value_tails=tails)


def _summary(raws: list[Raw], decoder: Decoder) -> Survey:
    count = decoder.channels or 3
    values, pixels = [], []  # [pixels, count] of each image, with NaN for those that are missing
    passed = 0
    for raw in raws:
        shown = decoder.fractions(decoder.pixels(raw)).astype(np.float64)
        present = np.broadcast_to(_present(decoder.chosen(raw)), shown.shape).reshape(-1, count)
        some = slice(-passed % 7, None, 7)  # every seventh pixel of all images
        pixels.append(np.where(np.isnan(present[some]), np.nan, shown.reshape(-1, count)[some]))
        passed += len(present)
        if raw.is_deep:
            values.append(present)
    sampled = np.concatenate(pixels)
    sampled[:, np.isnan(sampled).all(0)] = 0
    return Survey(
        decoder,
        sizes=tuple(raw.size for raw in raws),
        frames=max(raw.frames for raw in raws),
        may_be_bands=2 * sum(raw.may_be_a_band for raw in raws) > len(raws),
        has_windows=any(raw.is_windowed for raw in raws),
        has_names=any(raw.names for raw in raws),
        has_8_bits=not all(raw.is_deep for raw in raws),
        is_off_scale=bool(values) and _are_off_scale(values, decoder),
        mean=tuple(np.nanmean(sampled, 0).round(3).tolist()),
        std=tuple(np.nanstd(sampled, 0).clip(min=_LEAST_STD).round(3).tolist()),
    )


def _are_off_scale(images: list[NDArray[Any]], decoder: Decoder) -> bool:
    """As a whole, since a dark image may not show it. Hardly any values lay above a measured range."""
    ends, pixels = decoder.value_range or (0, 1), np.concatenate(images)
    low, high = np.array(ends[::2]), np.array(ends[1::2])
    off = sum(levels.is_off_scale(image, ends) and (image > low).any() for image in images)
    is_far_above = decoder.value_tails is not None and (pixels > 2 * high - low).mean() > _MOST_FAR_ABOVE
    return bool(is_far_above or off > max(2, _MOST_OFF_SCALE * len(images)) or levels.is_off_scale(pixels, ends))


def _present(values: NDArray[Any]) -> NDArray[np.float32]:
    """With NaN for those that are missing."""
    return np.where(is_present(values), values, np.float32("nan")).astype(np.float32, copy=False)


def _extremes(values: NDArray[Any]) -> NDArray[Any]:
    """[2, bands] of [height, width, bands], without NaN."""
    return np.stack([np.fmin.reduce(values, (0, 1)), np.fmax.reduce(values, (0, 1))])
