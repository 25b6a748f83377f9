"""DICOM, by pydicom's own steps: stored values, the modality's units, and the window that the file asks for."""

import io
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from common.extras import require
from moco.images.raw import NeedsAdvice, Raw, UnreadableImage, check_size

SIGNATURE = (b"DICM", 128)  # and its place


def read(content: bytes, max_pixels: int, *, windowed: bool) -> Raw:
    """With high values white; of several frames, the middle one.

    From 0 to 1 if it is `windowed` and has a window, and otherwise in the modality's units, such as Hounsfield's.
    """
    pydicom = require("pydicom", "dicom")
    file = pydicom.dcmread(io.BytesIO(content))
    if "Rows" not in file:
        raise UnreadableImage("it is a DICOM file without an image")
    check_size(file.Columns, file.Rows, max_pixels)
    syntax = file.file_meta.TransferSyntaxUID
    if not pydicom.pixels.get_decoder(syntax).is_available:
        raise NeedsAdvice(f"its compression ({syntax.name}) needs pip install pylibjpeg[all]")
    frames, colours = int(file.get("NumberOfFrames") or 1), file.PhotometricInterpretation
    stored = pydicom.pixels.pixel_array(file, index=frames // 2)
    if not colours.startswith("MONOCHROME"):
        pixels = pydicom.pixels.apply_color_lut(stored, file) if colours == "PALETTE COLOR" else stored
        if colours == "PALETTE COLOR" and pixels.dtype == np.uint16:  # its colours fill their 16 bits
            pixels = (pixels >> 8).astype(np.uint8)
        return Raw.of(pixels, "DICOM", frames=frames)

    _take_steps_of_frame(file, frames // 2)
    values = pydicom.pixels.apply_modality_lut(stored, file)
    shown = _shown(values, file) if windowed else None
    values = (values if shown is None else shown).astype(np.float32)
    if colours == "MONOCHROME1":
        values = np.float32(_sum_of_ends(file) if shown is None else 1) - values
    if ends := [element.value for element in file if "PixelPadding" in element.keyword and not element.is_empty]:
        typed = np.array(ends).astype(stored.dtype)  # a signed value is often written as an unsigned one
        values[(stored >= typed.min()) & (stored <= typed.max())] = np.nan
    return Raw.of(values, "DICOM", is_windowed=shown is not None, ct_window=_ct_window(file), frames=frames)


def _take_steps_of_frame(file: Any, frame: int) -> None:
    """An enhanced file keeps them in functional groups, and pydicom looks only at the top level."""
    shared = file.get("SharedFunctionalGroupsSequence") or []
    own = file.get("PerFrameFunctionalGroupsSequence") or []
    for group in [*shared[:1], *own[frame : frame + 1]]:
        for step in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
            if group.get(step):
                file.update(group.get(step)[0])


def _shown(values: NDArray[Any], file: Any) -> NDArray[Any] | None:
    """From 0 to 1, by its first VOI LUT, or else its first window."""
    pydicom = require("pydicom", "dicom")
    if file.get("VOILUTSequence") and "LUTData" in (table := file.VOILUTSequence[0]):
        entries, first, bits = table.LUTDescriptor
        table.LUTDescriptor = [entries, first, 16]  # pydicom finds an entry by an index of the entries' own type
        whole = values.astype(np.float64).round().clip(first, first + (entries or 2**16) - 1).astype(np.int32)
        return np.clip(pydicom.pixels.apply_voi(whole, file) / (2**bits - 1), 0, 1)
    if width := _width(file):
        window = pydicom.Dataset()
        window.update({name: file.get(name) for name in ("WindowCenter", "WindowWidth", "PhotometricInterpretation")})
        window.VOILUTFunction = file.get("VOILUTFunction") or ("LINEAR" if width >= 1 else "LINEAR_EXACT")
        window.update({"BitsStored": 1, "PixelRepresentation": 0})  # pydicom's result spans what these can hold
        with np.errstate(over="ignore"):
            return np.asarray(pydicom.pixels.apply_windowing(values, window))
    return None


def _width(file: Any) -> float:
    """Of its first window, or 0."""
    return max(0, float(np.ravel(file.get("WindowWidth") or 0)[0])) if file.get("WindowCenter") is not None else 0


def _ct_window(file: Any) -> tuple[float, float] | None:
    """The values that a plain linear window shows as black and as white (DICOM PS3.3, C.11.2.1.2.1)."""
    is_plain = not file.get("VOILUTSequence") and (file.get("VOILUTFunction") or "LINEAR") == "LINEAR"
    if (file.get("Modality"), file.PhotometricInterpretation) != ("CT", "MONOCHROME2") or not is_plain:
        return None
    if (width := _width(file)) <= 1:
        return None
    black = float(np.ravel(file.WindowCenter)[0]) - width / 2
    return black, black + width - 1


def _sum_of_ends(file: Any) -> float:
    """Of the values that it could hold, so that mirrored values stay among them."""
    if "PixelData" not in file:
        return 1
    stored = -1 if file.PixelRepresentation else 2**file.BitsStored - 1
    return float(stored * (file.get("RescaleSlope") or 1) + 2 * (file.get("RescaleIntercept") or 0))


def patient_and_study(open_: Callable[[], IO[bytes]]) -> tuple[str, str] | None:
    pydicom = require("pydicom", "dicom")
    with suppress(Exception), open_() as file, warnings.catch_warnings(action="ignore"):  # decoding will say why
        header = pydicom.dcmread(file, stop_before_pixels=True, specific_tags=["PatientID", "StudyInstanceUID"])
        return str(header.get("PatientID") or ""), str(header.get("StudyInstanceUID") or "")
    return None
