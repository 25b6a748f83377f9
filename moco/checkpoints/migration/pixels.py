"""The kinds of file that format 1's releases misread. What was fitted to their pixels does not fit today's."""

import io
from contextlib import suppress

import numpy as np
from tifffile import PHOTOMETRIC

from common.errors import UsageError
from common.extras import require
from common.seeded import sample
from moco.checkpoints.format import DataRecord
from moco.checkpoints.weights import Weights
from moco.config.spec import EncoderSpec
from moco.images import dicom, scientific, tiff
from moco.images.decode import WINDOWS, Decoder
from moco.images.source import Content, Source

_SAMPLE = 32


def check_probe(probe: Weights | None, source: Source) -> None:
    if probe and probe.trained_on and (name := misread_image(probe.trained_on, probe.spec, source)):
        raise UsageError(
            f"{probe.path} was fitted by a release that misread files such as {name}: fit it again with moco lincls "
            "and a new --output-dir"
        )


def misread_image(then: DataRecord, spec: EncoderSpec, source: Source) -> str | None:
    for index in sample(np.arange(len(source)), _SAMPLE, "misread").tolist() if then.clues else ():
        with suppress(Exception):  # decoding will say what is wrong
            if _was_misread(source.read(index), spec):
                return source.name(index)
    return None


def _was_misread(content: Content, spec: EncoderSpec) -> bool:
    if isinstance(content, dict):
        return any(_was_misread(file, spec) or not Decoder().open(file).is_grey for file in content.values())
    if not isinstance(content, bytes):
        return False
    if content.startswith(*dicom.SIGNATURE):
        return _dicom_was_misread(content, windowed=spec.value_range == WINDOWS)
    if content.startswith(tiff.SIGNATURES):
        return _tiff_was_misread(content)
    image = Decoder().header(content)
    if image.format == "PNG" or not scientific.is_deep_picture(image, content):
        return False
    return not np.array_equal(scientific.from_deep_picture(image, content), np.asarray(image))


def _dicom_was_misread(content: bytes, *, windowed: bool) -> bool:
    file = require("pydicom", "dicom").dcmread(io.BytesIO(content))
    if windowed and (file.get("VOILUTSequence") or file.get("VOILUTFunction") not in (None, "", "LINEAR")):
        return True
    padding = file.get("PixelPaddingValue")
    if padding is not None and (file.PhotometricInterpretation == "MONOCHROME1" or padding > file.pixel_array.min()):
        return bool((file.pixel_array == padding).any())  # and it was not black
    return any(element.keyword == "PixelValueTransformationSequence" for element in file.iterall())


def _tiff_was_misread(content: bytes) -> bool:
    series = tiff.series_in(io.BytesIO(content))[0]
    page = series.keyframe
    is_deep = series.dtype.itemsize > 1
    if page.photometric not in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB) and (is_deep or "GDAL_NODATA" in page.tags):
        return True
    if series.parent.byteorder == ">" and page.compression != 1 and page.samplesperpixel == 1:
        return series.dtype in (np.int16, np.int32, np.float32)
    return bool(series.is_truncated or page.imagedepth > 1 or (len(series) > 1 and tiff.axes_of(series)[0] == "YXC"))
