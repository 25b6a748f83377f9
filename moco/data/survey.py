"""A first look at a data set: what a sample of its images says about their size, depth and colour."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from common.errors import UsageError
from moco.data.dataset import Dataset, sample
from moco.data.decode import Decoder, NeedsAdvice, Raw, UnreadableImage

SAMPLE = 256
RANGE_PERCENTILES = (0.05, 99.95)  # so that a few hot pixels don't darken everything
_KEPT_SIDE = 64
_NO_DATA = (-9999, -32767, -32768)  # how rasters mark a missing value, besides NaN and huge numbers
_LEAST_STD = 0.02


@dataclass(frozen=True)
class Survey:
    sizes: tuple[tuple[int, int], ...]  # width and height of each sampled image
    value_range: tuple[float, ...] | None  # the one given, or else measured; None if all are 8-bit
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @property
    def is_blank(self) -> bool:
        return max(self.std) <= _LEAST_STD

    @property
    def typical_side(self) -> int:
        return int(np.median(np.min(self.sizes, axis=1)))

    def mean_bytes(self, decoder: Decoder) -> float:
        return float(np.mean([3 * w * h / decoder.shrink_factor(w, h) ** 2 for w, h in self.sizes]))


def survey(dataset: Dataset, decoder: Decoder) -> Survey:
    decoder = replace(decoder, least_side=_KEPT_SIDE)

    def look(index: int) -> Raw | str:
        try:
            raw = decoder.load_raw(dataset.source, index)
        except NeedsAdvice as error:
            raise UsageError(f"{dataset.source.name(index)}: {error}") from None
        except UnreadableImage as error:
            return f"{dataset.source.name(index)}: {error}"
        step = max(1, min(raw.samples.shape[:2]) // _KEPT_SIDE)
        return replace(raw, samples=raw.samples[::step, ::step].copy())

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        looks = list(pool.map(look, sample(dataset.train, SAMPLE, "survey").tolist()))
    raws = [raw for raw in looks if isinstance(raw, Raw)]
    if 2 * len(raws) < len(looks):
        reason = next(reason for reason in looks if isinstance(reason, str))
        raise UsageError(f"{len(looks) - len(raws)} of {len(looks)} images tried can't be read, such as {reason}")

    decoder = replace(decoder, value_range=decoder.value_range or _value_range(raws, decoder))
    pixels = np.concatenate([decoder.to_rgb(raw).reshape(-1, 3) for raw in raws])[::7] / 255
    mean, std = (tuple(values.round(3).tolist()) for values in (pixels.mean(0), pixels.std(0).clip(min=_LEAST_STD)))
    return Survey(tuple(raw.size for raw in raws), decoder.value_range, mean, std)


def _value_range(raws: list[Raw], decoder: Decoder) -> tuple[float, ...] | None:
    deep = [raw.samples[..., : raw.samples.shape[2] - raw.has_alpha] for raw in raws if raw.is_deep]
    if not deep:
        return None
    if decoder.bands:
        deep = [samples[..., np.array(decoder.bands) - 1] if samples.shape[2] > 1 else samples for samples in deep]
    values = np.concatenate([samples.reshape(-1).astype(np.float64) for samples in deep])
    values = values[(np.abs(values) < 1e30) & ~np.isin(values, _NO_DATA)]
    if not len(values):
        return (0.0, 1.0)
    low, high = (float(f"{value:.6g}") for value in np.percentile(values, RANGE_PERCENTILES))
    for top in (1.0, 255.0):  # ordinary pictures that were only converted to a wider type
        if values.min() >= 0 and values.max() <= top and high - low > top / 2:
            return (0.0, top)
    return (low, high if high > low else low + 1)
