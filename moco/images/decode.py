"""From a file's bytes, whatever its name, to the upright picture that a viewer would show, or to its bands."""

import io
import math
import sys
import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from common.errors import CommandError, UsageError
from moco.config.options import InputOptions
from moco.config.resolve import Origin, Settings
from moco.config.spec import CROP_PHOTOS, EncoderSpec
from moco.images import dicom, levels, scientific, tiff
from moco.images.raw import NeedsAdvice, Raw, UnreadableImage, check_size, is_present, top_of, upright
from moco.images.source import Content, Source

try:
    import simplejpeg  # Pillow's pixels, but without holding the GIL to copy them
except ImportError:
    simplejpeg = None
with suppress(ImportError):
    import pillow_heif

    pillow_heif.register_heif_opener()

Image.init()
# Pillow's other formats are rare, and one of them runs Ghostscript.
_FORMATS: list[str] = [
    name
    for name in ("JPEG", "PNG", "WEBP", "GIF", "BMP", "PPM", "JPEG2000", "AVIF", "HEIF", "TGA")
    if name in Image.OPEN
]

_HUGE = 1024  # images far beyond this side are shrunk at any price
DEEP_TOP = 2**15 - 1  # white in pixels of int16, which PyTorch supports better than uint16
WINDOWS = (0.0, 1.0)  # as the value range of DICOM files: each one's own window

Pixels = NDArray[Any]  # [height, width, channels] of uint8 or int16


def hide_pillow_warnings() -> None:
    """They are about what is handled here: damaged EXIF, and very large images. Call it within `catch_warnings`."""
    warnings.filterwarnings("ignore", module=r"PIL\.|pydicom")


@dataclass(frozen=True)
class Decoder:
    least_side: int | None = None  # halve an image for as long as its shorter side keeps this many pixels
    max_pixels: int = 150_000_000
    value_range: tuple[float, ...] | None = None  # black and white of all bands or of each, in deep images
    value_tails: tuple[float, ...] | None = None  # see `levels`
    value_offsets: bool = False  # whether those that a GeoTIFF declares are added
    value_unit: float | None = None  # and the scale that its values are then brought to
    bands: tuple[int, ...] | None = None  # from 1
    band_names: tuple[str, ...] | None = None  # these choose in place of `bands`, where a file names its own
    bands_in_file: int | None = None
    channels: int | None = None  # None makes RGB
    bits: int = EncoderSpec.bits
    keeps_aspect: bool = False  # exactly, as the place of a crop depends on it
    checks_units: bool = False  # whether a file that is plainly in other units than the range is refused
    checks_alpha: bool = False  # whether a picture's alpha, if it is opaque all over, can't stand in for a band

    @classmethod
    def of(cls, settings: Settings[InputOptions], packed_bands: tuple[int, ...] | None = None) -> "Decoder":
        """A packed copy holds only the `packed_bands` of the original's; if those are unknown, the chosen ones."""
        spec, bands = settings.spec, settings.spec.bands
        if packed_bands is not None and bands is not None:
            if packed_bands and not set(bands) <= set(packed_bands):
                raise UsageError(f"--bands: this packed copy holds only the bands {' '.join(map(str, packed_bands))}")
            bands = tuple(packed_bands.index(band) + 1 for band in bands) if packed_bands else None
        least_side = settings.options.least_side(max(spec.image_shape[1:]))
        return cls(
            least_side=max(least_side, _HUGE) if spec.resample == "nearest" else least_side,
            keeps_aspect=spec.fit == CROP_PHOTOS,
            max_pixels=settings.options.max_pixels,
            value_range=spec.value_range,
            value_tails=spec.value_tails,
            value_offsets=spec.value_offsets,
            value_unit=spec.value_unit,
            bands=bands,
            bands_in_file=spec.bands_in_file if packed_bands is None else None,
            band_names=spec.band_names,
            channels=spec.channels,
            bits=spec.bits,
            checks_units=settings.origins.get("value_range") == Origin.WEIGHTS,
            checks_alpha=settings.options.judges_each_file and bands is None and spec.channels in (2, 4),
        )

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.int16 if self.value_tails or (self.value_range and self.bits > 8) else np.uint8)

    @property
    def black_and_span(self) -> tuple[float, float]:
        """Where the range lies among the pixels' levels, as fractions. Its tails take the rest."""
        below, above = self.value_tails or (0, 0)
        return below / (below + 1 + above), 1 / (below + 1 + above)

    def load(self, source: Source, index: int) -> Pixels:
        return self.pixels(self.load_raw(source, index))

    def load_raw(self, source: Source, index: int) -> Raw:
        try:
            return self.open(source.read(index))
        except (UnreadableImage, CommandError, MemoryError):
            raise
        except Exception as error:  # decoders raise nearly every type there is
            reason = getattr(error, "strerror", None) or " ".join(str(error).split())
            raise UnreadableImage(reason or type(error).__name__) from error

    def open(self, content: Content) -> Raw:
        if isinstance(content, list | dict):
            names, files = (list(content), content.values()) if isinstance(content, dict) else ([], content)
            return scientific.from_band_files([replace(self, least_side=None).open(file) for file in files], names)
        if isinstance(content, np.ndarray):
            raw = Raw.of(content, "array")
            return replace(raw, has_alpha=raw.bands == 4 and self._is_alpha(raw.samples))
        if isinstance(content, Image.Image):
            return self._from_pillow(content, b"")
        if content.startswith(b"\x93NUMPY"):
            return self.open(scientific.from_npy(content))
        if content.startswith(*dicom.SIGNATURE):
            return dicom.read(content, self.max_pixels, windowed=self.value_range in (None, WINDOWS))
        if content.startswith(tiff.SIGNATURES):
            return tiff.read(content, self.max_pixels, self._is_alpha, offsets=self.value_offsets, unit=self.value_unit)
        return self._from_pillow(self.header(content), content)

    def header(self, content: bytes) -> Image.Image:
        """The image opened, and its size checked, with no pixel decoded yet."""
        if Image.MAX_IMAGE_PIXELS is not None and self.max_pixels > 2 * Image.MAX_IMAGE_PIXELS:
            Image.MAX_IMAGE_PIXELS = self.max_pixels
        try:
            image = Image.open(io.BytesIO(content), formats=_FORMATS)
        except Image.DecompressionBombError:
            raise UnreadableImage(f"it has more than --max-pixels {self.max_pixels:,}") from None
        except Image.UnidentifiedImageError:
            raise UnreadableImage(_why_unknown(content)) from None
        check_size(*image.size, self.max_pixels)
        return image

    def shrink_factor(self, width: int, height: int) -> int:
        def down_to(side: int) -> int:
            return 1 << max(0, (min(width, height) // side).bit_length() - 1)

        factor = down_to(self.least_side) if self.least_side else 1
        return max(math.gcd(factor, width, height), min(factor, down_to(_HUGE))) if self.keeps_aspect else factor

    def chosen(self, raw: Raw) -> NDArray[Any]:
        """The samples of the bands that are used."""
        count, wanted = raw.bands, (self.channels,) if self.channels else (1, 3)
        if self.band_names and raw.names:
            if any(name.lower() not in raw.names for name in self.band_names):
                raise NeedsAdvice(
                    f"it has the bands {', '.join(raw.names)}, where the network takes {', '.join(self.band_names)}: "
                    "choose with --band-names, or by their places with --bands"
                )
            return raw.samples[..., [raw.names.index(name.lower()) for name in self.band_names]]
        if self.band_names and count == 1 < len(self.band_names):
            raise NeedsAdvice(
                f"it has 1 band: if each band has a file of its own, give --channel-files {','.join(self.band_names)}"
            )
        if self.bands is not None and count > 1:
            if count < max(self.bands):
                raise NeedsAdvice(f"it has {count} bands, and --bands asks for band {max(self.bands)}")
            if self.bands_in_file not in (None, count):
                raise NeedsAdvice(
                    f"it has {count} bands, where these weights chose theirs among {self.bands_in_file}: give their "
                    f"places here with --bands or, if those are the same, give --bands-in-file {count}"
                )
            return raw.samples[..., [band - 1 for band in self.bands]]
        if count not in wanted and self.channels:
            raise NeedsAdvice(f"it has {count} bands, where the network takes {self.channels}: choose with --bands")
        if count not in wanted:
            raise NeedsAdvice(
                f"it has {count} bands, where the network takes RGB: choose red, green and blue among them, or one as "
                f"grey, such as --bands {'3 2 1' if count > 2 else '1'}"
            )
        return raw.samples[..., :count]

    def pixels(self, raw: Raw) -> Pixels:
        values, top = self.chosen(raw), 255 if self.dtype == np.uint8 else DEEP_TOP
        if raw.is_deep or top != 255:
            ends = self._range(raw, values) if raw.is_deep else (0, 255)
            if raw.is_deep and self.checks_units and not is_present(values).any():
                raise UnreadableImage("all of its values are missing")
            if raw.is_deep and self.checks_units and levels.is_off_scale(values.reshape(-1, values.shape[2]), ends):
                raise NeedsAdvice(
                    "it would be nearly blank or clipped in these weights' range: say which values are black and "
                    "white with --value-range (moco check suggests one)"
                )
            values = levels.scaled(values, ends, self.value_tails, top).round().astype(self.dtype)
        if raw.has_alpha:  # over white: what lies under a transparent pixel is often garbage
            alpha = (raw.samples[..., -1:] / np.float32(top_of(raw.samples.dtype))).clip(0, 1)
            white = np.float32(top * sum(self.black_and_span))
            values = (white + alpha * (values - white)).round().astype(self.dtype)
        if values.shape[2] == 1 and not self.channels:
            values = values.repeat(3, axis=2)
        return _reduced(values, self.shrink_factor(*values.shape[:2]))

    def fractions(self, pixels: Pixels) -> NDArray[Any]:
        """As a network sees them: 0 is black and 1 white."""
        black, span = self.black_and_span
        return (pixels / np.float32(top_of(pixels.dtype)) - black) / span

    def picture(self, pixels: Pixels) -> Image.Image:
        """Of three channels."""
        if pixels.dtype != np.uint8:
            pixels = (255 * self.fractions(pixels)).round().clip(0, 255).astype(np.uint8)
        return Image.fromarray(np.ascontiguousarray(pixels))

    def _range(self, raw: Raw, values: NDArray[Any]) -> tuple[float, ...]:
        """Fractions run from black to white. Whole numbers don't say how many of their bits the camera filled."""
        lacks_window = raw.mode.endswith("DICOM") and not raw.is_windowed
        is_unscaled = lacks_window or values.dtype.kind in "iu"
        if self.value_range and not (self.value_range == WINDOWS and is_unscaled):
            return self.value_range
        if is_present(values[(values < 0) | (values > 1)]).any():
            raise NeedsAdvice(
                f"it is {raw.mode}{' without a window' * lacks_window}, and these weights know no range for its "
                "values: say which are black and white with --value-range (moco check suggests one)"
            )
        return 0, 1

    def _is_alpha(self, samples: NDArray[Any]) -> bool:
        """Programs tag any fourth band as alpha, near-infrared too. Real alpha is mostly clear or opaque."""
        is_clear, is_opaque = samples[..., -1] == 0, samples[..., -1] == top_of(samples.dtype)
        is_band = self.bands is not None or self.channels == samples.shape[2]
        return not is_band and bool((is_clear | is_opaque).mean() >= 0.5 and is_opaque.any())

    def _from_pillow(self, image: Image.Image, content: bytes) -> Raw:
        (width, height), mode, is_tiff = image.size, image.mode, image.format == "TIFF"
        samples: NDArray[Any] | None = (
            self._from_jpeg(image, content) if content and image.format in ("JPEG", "MPO") else None
        )
        if samples is None and content and scientific.is_deep_picture(image, content):
            samples = scientific.from_deep_picture(image, content)
        if samples is None:
            image.load()  # Pillow turns a TIFF upright here, and drops its tag
            if image.has_transparency_data and not mode.startswith(("I", "F")):
                image = image.convert("RGBA")
            elif mode == "1":
                image = image.convert("L")
            elif mode not in ("L", "RGB", "F") and not mode.startswith("I"):
                image = image.convert("RGB")
            samples = np.asarray(image)
        samples = samples.reshape(*samples.shape[:2], -1)
        turn = orientation(image)
        size = (height, width) if turn > 4 else (width, height)
        is_band = self.channels in (2, 4) and not (
            self.checks_alpha and samples[..., -1].min() == top_of(samples.dtype)
        )
        has_alpha = samples.shape[2] in (2, 4) and (self._is_alpha(samples) if is_tiff else not is_band)
        return Raw(upright(samples, turn), mode, size, has_alpha, turn=turn)

    def _from_jpeg(self, image: Image.Image, content: bytes) -> Pixels | None:
        """None leaves the file to Pillow. Both shrink by skipping fine frequencies, which saves decoding them."""
        width, height = image.size
        factor = min(8, self.shrink_factor(width, height))
        if simplejpeg is not None and image.mode in ("RGB", "L"):
            with suppress(ValueError):  # it is strict: Pillow decides whether a flawed file is still whole
                least = {"min_height": -(-height // factor), "min_width": -(-width // factor)} if factor > 1 else {}
                pixels: Pixels = simplejpeg.decode_jpeg(content, **least)
                return pixels
        if factor > 1:
            image.draft(None, (width // factor, height // factor))
        return None


def orientation(image: Image.Image) -> int:
    """EXIF's code, from 1 for upright to 8."""
    try:
        code = image.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception:  # damaged metadata says nothing about the pixels
        return 1
    return code if isinstance(code, int) and 1 <= code <= 8 else 1


def _reduced(pixels: Pixels, factor: int) -> Pixels:
    if factor == 1:
        return pixels
    if pixels.dtype == np.uint8 and pixels.shape[2] == 3:
        return np.asarray(Image.fromarray(np.ascontiguousarray(pixels)).reduce(factor))
    planes = [Image.fromarray(plane.astype(np.int32)).reduce(factor) for plane in pixels.transpose(2, 0, 1)]
    return np.stack([np.asarray(plane) for plane in planes], 2).astype(pixels.dtype)


def _why_unknown(content: bytes) -> str:
    if not content:
        return "the file is empty"
    if content.lstrip()[:1] == b"<":
        return "it is a web page or other markup, not an image"
    if content[8:12] in (b"heic", b"heix", b"mif1") and "pillow_heif" not in sys.modules:
        raise NeedsAdvice("HEIC photos need pillow-heif: in the checkout, run pip install '.[heic]'")
    return "not an image format that is known"
