"""What Pillow would cut down or refuse: TIFFs of many bands or pages, arrays, DICOM, a file for each band."""

import io
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, TiffImagePlugin

from common.extras import require
from moco.images.raw import NeedsAdvice, Raw, UnreadableImage, check_size, upright

DESCRIPTION, NODATA = 270, 42113  # TIFF tags; the second is GDAL's
_MOST_BANDS = 1024


def tiff_tags(content: bytes) -> TiffImagePlugin.ImageFileDirectory_v2:
    """Of the first page, without opening the image: Pillow logs a line for each that has too many bands."""
    tags, file = TiffImagePlugin.ImageFileDirectory_v2(content[: 16 if 43 in content[2:4] else 8]), io.BytesIO(content)
    file.seek(tags.next)
    tags.load(file)
    return tags


def describes_a_stack(description: object) -> bool:
    """As ImageJ, OME and tifffile itself do."""
    return isinstance(description, str) and (description.startswith(("ImageJ=", '{"shape"')) or "<OME" in description)


def from_tiff(content: bytes, max_pixels: int) -> tuple[Raw, bool]:
    """And whether it calls its last band alpha. Of a stack: all channels, at the first time and the middle depth."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(content)) as file:
        page, frames, are_bands = file.pages.first, sum(not page.is_reduced for page in file.pages), False  # type: ignore[union-attr]
        check_size(page.imagewidth, page.imagelength, max_pixels)
        try:
            if frames > 1 and describes_a_stack(page.description):
                samples, frames, are_bands = _channels_of(file.series[0])
            else:  # [planes, depth, height, width, samples]
                samples = np.concatenate(list(page.asarray(squeeze=False)[:, 0]), axis=2)
        except (ValueError, ImportError) as error:
            if "imagecodecs" not in str(error):
                raise
            raise NeedsAdvice("a compressed TIFF needs imagecodecs: run pip install '.[tiff]'") from None
        samples, nodata = upright(samples, int(page.tags.valueof("Orientation", 1))), None
        with suppress(TypeError, ValueError):
            nodata = float(page.tags.valueof(NODATA))
        raw = Raw.of(samples, "TIFF", are_bands=are_bands, nodata=nodata, frames=frames)
        return raw, tuple(page.extrasamples) in ((1,), (2,)) and not are_bands


def _channels_of(series: Any) -> tuple[NDArray[Any], int, bool]:
    axes, shape = series.axes, series.shape
    outer = {axis: size for axis, size in zip(axes, shape, strict=True) if axis not in "YXS"}
    channels = "C" if "C" in axes else "Q" if axes == "QYX" and shape[0] <= min(*shape[1:], _MOST_BANDS) else ""
    pages = np.arange(np.prod([*outer.values()], dtype=int)).reshape([*outer.values()])
    wanted = pages[tuple(slice(None) if a == channels else size // 2 if a == "Z" else 0 for a, size in outer.items())]
    planes = [series[int(number)].asarray(squeeze=False)[:, 0] for number in np.ravel(wanted)]
    samples = np.concatenate([plane for page in planes for plane in page], axis=2)
    return samples, pages.size // np.size(wanted), np.size(wanted) > 1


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


def from_band_files(bands: Sequence[Raw]) -> Raw:
    """Coarser bands are enlarged to the finest."""
    size = max(band.samples.shape[1::-1] for band in bands)
    planes = []
    for band in bands:
        plane = band.samples[..., 0]
        if band.nodata is not None and band.is_deep:
            plane = np.where(plane == band.nodata, np.nan, plane).astype(np.float32)
        if plane.shape[::-1] != size:
            enlarged = Image.fromarray(plane.astype(np.float32)).resize(size, Image.Resampling.BILINEAR)
            plane = np.asarray(enlarged).astype(plane.dtype)
        planes.append(plane)
    return Raw.of(np.stack(planes, 2), "files", are_bands=True)


def from_dicom(content: bytes, max_pixels: int, *, windowed: bool) -> Raw:
    """In the modality's units, such as Hounsfield's, and with high values white; of several frames, the middle one."""
    pydicom = require("pydicom", "dicom")
    file = pydicom.dcmread(io.BytesIO(content))
    if "Rows" not in file:
        raise UnreadableImage("it is a DICOM file without an image")
    check_size(file.Columns, file.Rows, max_pixels)
    frames, colours = int(file.get("NumberOfFrames") or 1), file.PhotometricInterpretation
    try:
        stored = pydicom.pixels.pixel_array(file, index=frames // 2)
    except RuntimeError as error:
        if "plugins" not in str(error):
            raise
        raise NeedsAdvice(
            f"its compression ({file.file_meta.TransferSyntaxUID.name}) needs pip install pylibjpeg[all]"
        ) from None
    if not colours.startswith("MONOCHROME"):
        pixels = pydicom.pixels.apply_color_lut(stored, file) if colours == "PALETTE COLOR" else stored
        return Raw.of(pixels, "DICOM", frames=frames)

    values = pydicom.pixels.apply_modality_lut(stored, file).astype(np.float32)
    lowest = -(2 ** (file.BitsStored - 1)) if file.PixelRepresentation else 0
    ends = np.array([lowest, lowest + 2**file.BitsStored - 1])
    black, white = np.sort(ends * float(file.get("RescaleSlope") or 1) + float(file.get("RescaleIntercept") or 0))
    has_window = bool(windowed and file.get("WindowWidth") and file.get("WindowCenter") is not None)
    if has_window:
        centre, width = (float(np.ravel(file[name].value)[0]) for name in ("WindowCenter", "WindowWidth"))
        values, black, white = ((values - (centre - 0.5)) / max(width - 1, 1e-6) + 0.5).clip(0, 1), 0, 1
    if colours == "MONOCHROME1":
        values = np.float32(black + white) - values
    return Raw.of(values, "DICOM", is_windowed=has_window, frames=frames)


def patient_of(open_: Callable[[], IO[bytes]]) -> str | None:
    pydicom = require("pydicom", "dicom")
    with (
        suppress(Exception),
        open_() as file,
        warnings.catch_warnings(action="ignore"),
    ):  # decoding will say what is wrong
        return str(pydicom.dcmread(file, stop_before_pixels=True, specific_tags=["PatientID"]).PatientID) or None
    return None
