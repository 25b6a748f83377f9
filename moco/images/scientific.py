"""Samples that Pillow would cut down or refuse: arrays, a file for each band, and pictures of more than 8 bits."""

import io
import re
from collections.abc import Sequence
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from moco.images.raw import Raw, UnreadableImage

_CODESTREAM = b"\xff\x4f\xff\x51"  # of JPEG 2000. Its first component's depth, less one, lies 42 bytes on


def has_channels_first(shape: Sequence[int]) -> bool:
    """Of one image. Its two sides are the two lengths that are alike, or else the two larger ones."""
    first, middle, last = shape
    if last <= 4 or first == middle != last:
        return False
    return middle == last != first or first < last


def from_npy(content: bytes) -> NDArray[Any]:
    values = np.load(io.BytesIO(content))
    values = values.reshape(values.shape[-3:]) if values.ndim == 4 and len(values) == 1 else values
    if values.ndim not in (2, 3) or values.dtype.kind not in "buif":
        raise UnreadableImage(f"it is {values.dtype} {values.shape}, not an image")
    return values.transpose(1, 2, 0) if values.ndim == 3 and has_channels_first(values.shape) else values


def from_band_files(bands: Sequence[Raw], names: Sequence[str]) -> Raw:
    """Coarser bands are enlarged to the finest."""
    size = max(band.samples.shape[1::-1] for band in bands)
    planes = []
    for band in bands:
        plane = band.samples[..., : band.bands].max(2)  # a stain may have been saved in its colour
        if plane.shape[::-1] != size:
            enlarged = Image.fromarray(plane.astype(np.float32)).resize(size, Image.Resampling.BILINEAR)
            plane = np.asarray(enlarged).astype(plane.dtype)
        planes.append(plane)
    return Raw.of(np.stack(planes, 2), "files", are_bands=True, names=tuple(name.lower() for name in names))


def is_deep_picture(image: Any, content: bytes) -> bool:
    """Whether Pillow, which has opened it, would cut its values to 8 bits or stretch them to 16."""
    if image.format == "PNG":
        return image.tile[0].args in ("RGB;16B", "RGBA;16B")
    if image.format == "JPEG2000":
        return content[content.index(_CODESTREAM) + 42] & 0x7F > 7
    return image.format == "PPM" and image.mode in ("I", "RGB") and image.tile[0].args[-1] in range(256, 2**16)


def from_deep_picture(image: Any, content: bytes) -> NDArray[Any]:
    """The file's own values."""
    if image.format != "PPM":
        return np.asarray((imagecodecs.png_decode if image.format == "PNG" else imagecodecs.jpeg2k_decode)(content))
    shape, body = (image.height, image.width, len(image.getbands())), content[image.tile[0].offset :]
    if image.tile[0].codec_name == "ppm_plain":
        values = np.array(re.sub(rb"#.*", b"", body).split()[: np.prod(shape)], np.uint16)
    else:
        values = np.frombuffer(body, ">u2", np.prod(shape)).astype(np.uint16)
    return values.reshape(shape)
