"""A mask's file as one number for each pixel: a grey level, an index or a colour."""

import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, PngImagePlugin

from common.errors import UsageError
from moco.images.decode import Decoder, orientation
from moco.images.raw import UnreadableImage, upright
from moco.images.source import Source

WHITE = 255
COLOUR = 2**24  # a colour that is no grey has this value, plus 0xRRGGBB
_MISSING = 2**16 - 1  # stands for one that is no such number
_PREDICTED = "moco predict"  # a key in the PNG
_PALETTED = (b"\x89PNG", b"GIF8", b"BM")


@dataclass(frozen=True)
class Look:
    """What one mask shows of how all are to be read."""

    name: str
    values: list[int]
    indices: list[int]  # of those, in a file with a palette
    solid: set[int]  # the values that fill 3 x 3 pixels somewhere
    hues: set[int]  # of the solid and bright ones: which of their channels are bright
    between: int  # pixels that are neither dark nor bright
    filling: int  # of those, the ones inside such an area
    are_single: bool  # whether each value above 0 is one region
    is_lossy: bool
    is_grey: bool
    nodata: int | None


@dataclass(frozen=True)
class Mask:
    name: str
    shown: NDArray[np.int32]
    indices: NDArray[np.uint8] | None
    is_lossy: bool
    is_grey: bool  # as a file
    nodata: int | None  # the value that a GeoTIFF declares missing

    @classmethod
    def read(cls, source: Source, index: int, max_pixels: int) -> "Mask":
        decoder, name = Decoder(max_pixels=max_pixels), source.name(index)
        try:
            raw = decoder.load_raw(source, index)
        except UnreadableImage as error:
            raise UsageError(f"the mask {name} can't be read: {error}") from None
        samples, content, indices = raw.samples[..., : raw.bands], source.read(index), None
        assert isinstance(content, bytes)
        if raw.is_inverted and samples.dtype.kind == "u":  # as ImageJ saves its masks; their numbers are the labels
            samples = np.iinfo(samples.dtype).max - samples
        nodata = None if raw.nodata is None else int(raw.nodata) if 0 <= raw.nodata < _MISSING else _MISSING
        samples = samples if nodata is None else np.nan_to_num(samples, nan=nodata)
        if raw.bands not in (1, 3) or (samples != samples // 1).any() or samples.min() < 0:
            raise UsageError(f"the mask {name} is {raw.mode}, and not of whole numbers from 0 or of colours")
        if content.startswith(b"\x89PNG") and _is_a_prediction(decoder.header(content)):
            raise UsageError(f"the mask {name} is a prediction of ours, and no label: leave such out with --exclude")
        if raw.mode == "P" and content.startswith(_PALETTED):
            image = decoder.header(content)
            indices = upright(np.asarray(image), orientation(image))
        elif raw.has_alpha and (alpha := raw.samples[..., -1:]).min() < alpha.max():  # painted on a clear layer
            samples = samples * (alpha > WHITE // 2) if samples[alpha[..., 0] > WHITE // 2].any() else alpha
        samples = samples.astype(np.int32)
        is_grey = (samples == samples[..., :1]).all(2)
        shown = np.where(is_grey, samples[..., 0], COLOUR + samples @ 256 ** np.arange(samples.shape[2])[::-1])
        return cls(name, shown.astype(np.int32), indices, content.startswith(b"\xff\xd8"), raw.bands == 1, nodata)

    def values(self, *, by_index: bool) -> NDArray[Any]:
        return self.indices if by_index and self.indices is not None else self.shown

    def look(self) -> Look:
        from scipy import ndimage

        present, firsts, places = np.unique(self.values(by_index=True), return_index=True, return_inverse=True)
        values = self.shown.ravel()[firsts]
        colours = np.array([as_colour(value) for value in values.tolist()])
        is_between = (colours.max(1) >= 32) & (colours.max(1) < 224)
        is_inside = ndimage.minimum_filter(places, 3) == ndimage.maximum_filter(places, 3)
        inside = np.bincount(places[is_inside], minlength=len(values))
        boxes = ndimage.find_objects(places + 1)
        regions = (
            ndimage.label(places[box] == place, np.ones((3, 3)))[1]
            for place, box in enumerate(boxes)
            if present[place] not in (0, WHITE)
        )
        return Look(
            name=self.name,
            values=values.tolist(),
            indices=[] if self.indices is None else present.tolist(),
            solid=set(values[inside > 0].tolist()),
            hues=set(((colours[(inside > 0) & (colours.max(1) >= 224)] > 127) @ [4, 2, 1]).tolist()),
            between=int(np.bincount(places.ravel())[is_between].sum()),
            filling=int(inside[is_between].sum()),
            are_single=all(count == 1 for count in regions),
            is_lossy=self.is_lossy,
            is_grey=self.is_grey,
            nodata=self.nodata,
        )


def save_prediction(mask: Image.Image, path: Path) -> None:
    """With its pixels' checksum, so that it is never taken for a label, unless someone has corrected it."""
    notes = PngImagePlugin.PngInfo()
    notes.add_text(_PREDICTED, str(zlib.crc32(mask.tobytes())))
    mask.save(path, "PNG", pnginfo=notes)


def _is_a_prediction(image: Image.Image) -> bool:
    return _PREDICTED in image.info and image.info[_PREDICTED] == str(zlib.crc32(image.tobytes()))


def as_colour(value: int) -> tuple[int, ...]:
    return tuple((value - COLOUR).to_bytes(3)) if value >= COLOUR else 3 * (value,)


def in_words(value: int) -> str:
    return f"#{value - COLOUR:06x}" if value >= COLOUR else str(value)
