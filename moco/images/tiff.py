"""TIFF, as tifffile's series and axes and the file's own tags describe it."""

import io
import logging
import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import IO, Any
from xml.etree import ElementTree

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from moco.images.raw import Raw, UnreadableImage, check_size, is_present, top_of, upright

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_MOST_BANDS = 1024
_PILLOW_MODES = {PHOTOMETRIC.SEPARATED: ("CMYK", 4), PHOTOMETRIC.CIELAB: ("LAB", 3), PHOTOMETRIC.YCBCR: ("YCbCr", 3)}

# It logs each flaw of each file, every epoch. A file that can't be read is named once, by us.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def read(
    content: bytes,
    max_pixels: int,
    is_alpha: Callable[[NDArray[Any]], bool],
    *,
    offsets: bool = False,
    unit: float | None = None,
) -> Raw:
    """Of the first series: all bands, at the first time and the middle depth. `is_alpha` judges a tagged last band."""
    with io.BytesIO(content) as stream:  # tifffile's objects form cycles, which would keep the content in memory
        series, *others = series_in(stream)
        raw = _read(series, others, max_pixels, is_alpha)
        return _with_offsets(raw, series, unit) if offsets and raw.is_deep else raw


def _with_offsets(raw: Raw, series: Any, unit: float | None) -> Raw:
    """GDAL's, in this unit or else the file's own. Sentinel-2, for one, stores every value 1,000 higher since 2022."""
    scales, offsets = _per_band(series, "scale"), _per_band(series, "offset")
    own = np.array([float(scales.get(n) or 0) or unit or 1 for n in range(raw.samples.shape[2])])
    shifts = np.array([float(offsets.get(n) or 0) for n in range(len(own))]) / (unit or own)
    factors = own / (unit or own)
    raw = replace(raw, scale=float(own[0]) if scales.get(0) else None)
    if not shifts.any() and (factors == 1).all():
        return raw
    brought = raw.samples * factors.astype(np.float32) + shifts.astype(np.float32)
    return replace(raw, samples=np.where(is_present(raw.samples), brought, raw.samples))


def _per_band(series: Any, role: str) -> dict[int, str]:
    """What GDAL's metadata says of each."""
    with suppress(ElementTree.ParseError, ValueError):
        items = ElementTree.fromstring(series.keyframe.tags.valueof("GDAL_METADATA", "")).findall("Item[@sample]")
        return {int(item.attrib["sample"]): (item.text or "").strip() for item in items if item.get("role") == role}
    return {}


def _read(series: Any, others: list[Any], max_pixels: int, is_alpha: Callable[[NDArray[Any]], bool]) -> Raw:
    page = series.keyframe
    axes, shape = axes_of(series)
    check_size(shape[axes.index("X")], shape[axes.index("Y")], max_pixels)
    if series.dtype.kind not in "buif":
        raise UnreadableImage(f"it holds {series.dtype} numbers")
    stored, frames = _one_frame(series, axes, shape)
    are_bands = "C" in axes and stored.shape[2] > 1
    samples = _as_shown(stored, page, are_bands)
    extra = tuple(page.extrasamples)
    may_be_alpha = extra != (EXTRASAMPLE.UNSPECIFIED,) and (extra or page.photometric == PHOTOMETRIC.RGB)
    has_alpha = bool(may_be_alpha) and samples.shape[2] in (2, 4) and not are_bands and is_alpha(samples)
    if has_alpha and extra == (EXTRASAMPLE.ASSOCALPHA,):  # its colours were multiplied by it
        top = top_of(samples.dtype)
        samples[..., :-1] = (samples[..., :-1] * np.float32(top) / samples[..., -1:].clip(min=1e-6)).clip(max=top)
    nodata = None
    with suppress(TypeError, ValueError):  # most files declare none
        nodata = float(page.tags.valueof("GDAL_NODATA"))
        if samples.itemsize > 1 and not has_alpha:
            samples = np.where(stored == nodata, np.nan, samples.astype(np.float32))
    names = _band_names(series)
    return Raw.of(
        upright(samples, int(page.tags.valueof("Orientation", 1))),
        "TIFF",
        has_alpha=has_alpha,
        are_bands=are_bands,
        names=names if len(names) == len(set(names) - {""}) == samples.shape[2] > 1 else (),
        nodata=nodata,
        is_inverted=page.photometric == PHOTOMETRIC.MINISWHITE and page.bitspersample >= 8,
        frames=frames + len(others),
        may_be_a_band=samples.shape[2] == 1 and _has_unnamed_pages(series, axes, others),
    )


def series_in(stream: IO[bytes]) -> list[Any]:
    """Without previews."""
    try:
        found = tifffile.TiffFile(stream).series
    except (ValueError, KeyError, IndexError):  # its metadata can't be followed without the other files of its set
        found = tifffile.TiffFile(stream, offset=0, is_ome=False, is_mmstack=False).series
    if not found:
        raise UnreadableImage("it is a TIFF file without an image")
    return [series for series in found if not (series.keyframe.is_reduced or series.keyframe.is_mask)] or found


def axes_of(series: Any) -> tuple[str, tuple[int, ...]]:
    """With their lengths. Of an array that was saved without names for its axes, tifffile calls the last two YX."""
    names = series.axes.replace("E", "C")
    if "Y" not in names:  # such as CHW
        names = re.sub("[^CS]{2}(?=[CS]*$)", "YX", names)
    kept = [(axis, size) for axis, size in zip(names, series.shape, strict=True) if size > 1 or axis in "YX"]
    axes = "".join(axis for axis, _ in kept)
    shape = tuple(size for _, size in kept)
    if axes == "QYX":
        first, middle, last = shape
        if last < min(first, middle) or first == middle != last:
            return "YXC", shape
        if first <= min(middle, last, _MOST_BANDS):
            return "CYX", shape
    return axes, shape


def _has_unnamed_pages(series: Any, axes: str, others: list[Any]) -> bool:
    """I and Q are tifffile's names for axes without one. Pages that were appended one by one are a series each."""
    are_appended = series.kind == "shaped" and any(other.shape == series.shape for other in others)
    return are_appended or not set(axes).isdisjoint("IQ")


def _one_frame(series: Any, axes: str, shape: tuple[int, ...]) -> tuple[NDArray[Any], int]:
    """[height, width, bands], and how many such frames the file holds."""
    outer = 0  # this many axes run over pages, so that only the wanted pages need decoding
    if series.dataoffset is None:
        outer = next(count for count in range(len(shape) + 1) if math.prod(shape[:count]) == len(series))
    is_here = np.reshape([page is not None for page in series] if outer else True, shape[:outer])  # or in other files
    places, frames = [], 1
    for number, axis in enumerate(axes):
        present = np.unique(is_here.nonzero()[number]) if number < outer else np.arange(shape[number])
        if axis not in "YXCS":  # S are a pixel's samples
            frames *= len(present)
            present = present[[len(present) // 2 if axis == "Z" else 0]]
        places.append(present)

    if outer:
        numbers = np.ravel_multi_index(np.ix_(*places[:outer]), shape[:outer])
        values = np.stack([series[int(number)].asarray(maxworkers=1) for number in numbers.flat])
        values = values.reshape(*numbers.shape, *shape[outer:])
    else:
        values = series.asarray(maxworkers=1).reshape(shape)
    for number in range(outer, len(axes)):
        if len(places[number]) < shape[number]:
            values = values.take(places[number], number)
    values = np.moveaxis(values, (axes.index("Y"), axes.index("X")), (0, 1))
    return values.reshape(*values.shape[:2], -1), frames


def _band_names(series: Any) -> tuple[str, ...]:
    """From the metadata of OME, of ImageJ, of GDAL or of `moco pack`."""
    if described := _per_band(series, "description"):
        return tuple(name.lower() for _, name in sorted(described.items()))
    if series.kind == "shaped":
        return tuple(str(name).lower() for name in series.parent.shaped_metadata[0].get("band_names") or ())
    if series.kind == "imagej":  # it labels each plane, and the channels run fastest
        metadata = series.parent.imagej_metadata
        return tuple(str(name).strip().lower() for name in metadata.get("Labels", ())[: metadata.get("channels", 1)])
    if series.kind != "ome":
        return ()
    channels = ElementTree.fromstring(series.parent.ome_metadata).findall("{*}Image[1]/{*}Pixels/{*}Channel")
    return tuple(channel.get("Name", "").strip().lower() for channel in channels)


def _as_shown(samples: NDArray[Any], page: Any, are_bands: bool) -> NDArray[Any]:
    """As grey or RGB, with high values white, and followed by any extra samples."""
    kind, count = page.photometric, samples.shape[2] - len(page.extrasamples)
    if kind == PHOTOMETRIC.PALETTE and not are_bands:
        colours = page.colormap.T >> (8 if page.colormap.max() > 255 else 0)  # some programs store 8 bits
        return np.dstack([colours[samples[..., 0].astype(np.intp)], samples[..., 1:]]).astype(np.uint8)
    if page.bitspersample in range(1, 8):
        samples = (samples * (255 / (2**page.bitspersample - 1))).round().astype(np.uint8)
    if kind == PHOTOMETRIC.MINISWHITE:
        white = {"u": 2 ** max(8, page.bitspersample) - 1, "i": -1, "f": 1}[samples.dtype.kind]
        return np.dstack([white - samples[..., :count], samples[..., count:]])
    mode, colours = _PILLOW_MODES.get(kind, ("", 0))
    is_rgb_already = kind == PHOTOMETRIC.YCBCR and page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG)
    if count != colours or is_rgb_already:
        return samples
    in_bytes = (samples >> 8 * (samples.itemsize - 1)).astype(np.uint8)
    picture = Image.frombytes(mode, samples.shape[1::-1], in_bytes[..., :count].tobytes())
    return np.dstack([np.asarray(picture.convert("RGB")), in_bytes[..., count:]])
