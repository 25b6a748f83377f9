"""From a file's bytes, whatever its name, to the upright 8-bit RGB picture that a viewer would show."""

import io
import sys
import warnings
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, TiffImagePlugin

from common.errors import CommandError
from moco.config.options import InputOptions
from moco.data.dataset import Content, Source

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
    for name in ("JPEG", "PNG", "TIFF", "WEBP", "GIF", "BMP", "PPM", "JPEG2000", "AVIF", "HEIF", "TGA")
    if name in Image.OPEN
]
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

Pixels = NDArray[np.uint8]  # [height, width, 3]


def hide_pillow_warnings() -> None:
    """They are about what is handled here: damaged EXIF, and very large images. Call it within `catch_warnings`."""
    warnings.filterwarnings("ignore", module=r"PIL\.")


class UnreadableImage(Exception):
    """This one image is skipped. The message says why."""


class NeedsAdvice(UnreadableImage):
    """The user could make this image readable. Found before a run, that stops it; found later, it is skipped."""


@dataclass(frozen=True)
class Raw:
    """An image's samples as stored, upright: [height, width, bands] of any number type."""

    samples: NDArray[Any]
    mode: str
    size: tuple[int, int]  # width and height before any shrinking
    has_alpha: bool = False

    @property
    def is_deep(self) -> bool:
        return bool(self.samples.dtype != np.uint8)


@dataclass(frozen=True)
class Decoder:
    least_side: int | None = None  # halve an image for as long as its shorter side keeps this many pixels
    max_pixels: int = 150_000_000
    value_range: tuple[float, ...] | None = None  # black and white, for images deeper than 8 bits
    bands: tuple[int, ...] | None = None  # from 1

    @classmethod
    def of(cls, options: InputOptions) -> "Decoder":
        return cls(options.least_side(), options.max_pixels, options.value_range, options.bands)

    def load(self, source: Source, index: int) -> Pixels:
        return self.to_rgb(self.load_raw(source, index))

    def load_raw(self, source: Source, index: int) -> Raw:
        try:
            raw = self.open(source.read(index))
        except (UnreadableImage, CommandError, MemoryError):
            raise
        except Exception as error:  # decoders raise nearly every type there is
            raise UnreadableImage(getattr(error, "strerror", None) or str(error) or type(error).__name__) from error
        count = raw.samples.shape[2] - raw.has_alpha
        if (count not in (1, 3)) if self.bands is None else (1 < count < max(self.bands)):
            raise NeedsAdvice(
                f"it has {count} bands: choose red, green and blue among them, or one as grey, "
                f"such as --bands {'3 2 1' if count > 2 else '1'}"
            )
        return raw

    def open(self, content: Content) -> Raw:
        if isinstance(content, np.ndarray):
            samples = content.reshape(*content.shape[:2], -1)
            has_alpha = samples.shape[2] == 4 and self._is_alpha(samples)
            return Raw(samples, f"{content.dtype} array", (content.shape[1], content.shape[0]), has_alpha)
        if isinstance(content, Image.Image):
            return self._from_pillow(content, b"")
        if content.startswith(_TIFF_SIGNATURES) and (raw := self._from_scientific_tiff(content)) is not None:
            return raw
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
        self._check_size(*image.size)
        return image

    def shrink_factor(self, width: int, height: int) -> int:
        return 1 << max(0, (min(width, height) // self.least_side).bit_length() - 1) if self.least_side else 1

    def to_rgb(self, raw: Raw) -> Pixels:
        samples = raw.samples
        colour = samples[..., :-1] if raw.has_alpha else samples
        if self.bands is not None and colour.shape[2] > 1:
            colour = colour[..., [band - 1 for band in self.bands]]
        if raw.is_deep:
            low, high = self.value_range or (0, _opaque(samples.dtype))
            scaled = (np.nan_to_num(colour.astype(np.float32), nan=low) - low).clip(0, high - low) * (
                255 / (high - low)
            )
            colour = scaled.round().astype(np.uint8)
        if raw.has_alpha:  # over white: what lies under a transparent pixel is often garbage
            alpha = (samples[..., -1:] / np.float32(_opaque(samples.dtype))).clip(0, 1)
            colour = (255 + alpha * (colour - np.float32(255))).round().astype(np.uint8)
        if colour.shape[2] == 1:
            colour = colour.repeat(3, axis=2)
        factor = self.shrink_factor(*colour.shape[:2])
        return np.asarray(Image.fromarray(np.ascontiguousarray(colour)).reduce(factor)) if factor > 1 else colour

    def _is_alpha(self, samples: NDArray[Any]) -> bool:
        """Programs tag any fourth band as alpha, near-infrared too. Real alpha is mostly clear or opaque."""
        last = samples[..., -1]
        return self.bands is None and bool(((last == 0) | (last == _opaque(samples.dtype))).mean() >= 0.5)

    def _check_size(self, width: int, height: int) -> None:
        if width * height > self.max_pixels:
            raise UnreadableImage(f"{width} x {height} is more than --max-pixels {self.max_pixels:,}")

    def _from_pillow(self, image: Image.Image, content: bytes) -> Raw:
        (width, height), mode, is_tiff = image.size, image.mode, image.format == "TIFF"
        samples: NDArray[Any] | None = (
            self._from_jpeg(image, content) if content and image.format in ("JPEG", "MPO") else None
        )
        if samples is None and content and _is_deep_colour_png(image):
            samples = _from_deep_colour_png(image, content)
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
        has_alpha = samples.shape[2] in (2, 4) and (not is_tiff or self._is_alpha(samples))
        return Raw(_upright(samples, turn), mode, size, has_alpha)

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

    def _from_scientific_tiff(self, content: bytes) -> Raw | None:
        """None for a TIFF that Pillow reads faithfully. It would cut others to 8 bits or 3 bands, or refuse them."""
        with suppress(UnreadableImage):
            image = self.header(content)
            assert isinstance(image, TiffImagePlugin.TiffImageFile)
            bits, extras = image.tag_v2.get(258, (1,)), image.tag_v2.get(338, ())
            bands = image.tag_v2.get(277, 1)
            signed_bytes = 2 in image.tag_v2.get(339, ()) and max(bits) == 8
            if (
                (bands == 1 or max(bits) <= 8)
                and 0 not in extras
                and not signed_bytes
                and not (self.bands and bands > 3)
            ):
                return None
        import tifffile

        with tifffile.TiffFile(io.BytesIO(content)) as file:
            page = file.pages.first
            self._check_size(page.imagewidth, page.imagelength)
            try:
                samples = page.asarray(squeeze=False)  # [planes, depth, height, width, samples]
            except (ValueError, ImportError) as error:
                if "imagecodecs" not in str(error):
                    raise
                raise NeedsAdvice("a compressed TIFF needs imagecodecs: run pip install '.[tiff]'") from None
            samples = np.concatenate(list(samples[:, 0]), axis=2)
            has_alpha = tuple(page.extrasamples) in ((1,), (2,)) and self._is_alpha(samples)
            samples = _upright(samples, int(page.tags.valueof("Orientation", 1)))
        return Raw(samples, f"{samples.shape[2]} x {samples.dtype}", (samples.shape[1], samples.shape[0]), has_alpha)


def orientation(image: Image.Image) -> int:
    """EXIF's code, from 1 for upright to 8."""
    try:
        code = image.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception:  # damaged metadata says nothing about the pixels
        return 1
    return code if isinstance(code, int) and 1 <= code <= 8 else 1


def _upright(samples: NDArray[Any], code: int) -> NDArray[Any]:
    if code > 4:
        samples = samples.swapaxes(0, 1)
    return samples[:: -1 if code in (3, 4, 7, 8) else 1, :: -1 if code in (2, 3, 6, 7) else 1]


def _opaque(dtype: np.dtype[Any]) -> float:
    """The top of a number type's usual range."""
    return 1.0 if dtype.kind in "fb" else min(65535, np.iinfo(dtype).max)


def _is_deep_colour_png(image: Any) -> bool:
    return image.format == "PNG" and image.tile[0].args in ("RGB;16B", "RGBA;16B")


def _from_deep_colour_png(image: Any, content: bytes) -> NDArray[np.uint16]:
    """Pillow keeps only each sample's high byte. Told that the bytes are swapped, it keeps the low one."""
    swapped: Any = Image.open(io.BytesIO(content))
    swapped.tile = [tile._replace(args=tile.args.replace("16B", "16L")) for tile in swapped.tile]
    return np.asarray(image).astype(np.uint16) << 8 | np.asarray(swapped)


def _why_unknown(content: bytes) -> str:
    if not content:
        return "the file is empty"
    if content.lstrip()[:1] == b"<":
        return "it is a web page or other markup, not an image"
    if content[8:12] in (b"heic", b"heix", b"mif1") and "pillow_heif" not in sys.modules:
        raise NeedsAdvice("HEIC photos need pillow-heif: in the checkout, run pip install '.[heic]'")
    return "not an image format that is known"
