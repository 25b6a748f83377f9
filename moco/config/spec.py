"""All that it takes to build a network and to feed it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from common.errors import UsageError
from common.options import pick, plain

CUSTOM = "custom"  # the arch of a backbone that was passed from Python
VIT_WIDTHS = {"vit_small": 384, "vit_base": 768, "vit_conv_small": 384, "vit_conv_base": 768}
VIT_PATCHES = {"standard": 16, "small": 4}  # by stem
VIT_HEADS = 12  # also in ViT-S, where timm has 6
# How an image of any shape becomes a square. The last two crop only photos, and squash all of a longer image.
FITS = CROP, PAD, SQUASH, CROP_PHOTOS, SQUASH_CROP = "crop", "pad", "squash", "crop-photos", "squash-crop"
LONGEST_PHOTO = 1.79  # 16:9, with room for a side that was rounded
RESAMPLINGS = ("bilinear", "bicubic", "nearest")
ROUNDINGS = ("even", "down")  # of half a crop's margin: torchvision's way, and that of transformers


@dataclass(frozen=True)
class EncoderSpec:
    """Weights bring one, and each field but the last three is also a flag, which `InputOptions` explains."""

    arch: str = ""  # empty where a file does not show it
    arch_config: str | None = None
    stem: str = "standard"
    vit_heads: int | None = None
    vit_patch: int | None = None
    stem_padding: int | None = None
    image_size: int = 224
    fit: str = CROP
    centre_crop: float = 0.875
    crop_rounding: str = "even"
    resample: str = "bilinear"
    bgr: bool = False
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    value_range: tuple[float, ...] | None = None
    value_tails: tuple[float, ...] | None = None
    value_offsets: bool = False
    value_unit: float | None = None
    bands: tuple[int, ...] | None = None
    bands_in_file: int | None = None  # among which `bands` chooses
    band_names: tuple[str, ...] | None = None
    channels: int | None = None  # None is RGB
    bits: int = 15  # that `value_range` is scaled to
    revision: str | None = None  # on the Hub, of the weights that the backbone came from
    image_width: int | None = None  # where a command asks for patches of images that are not square

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "EncoderSpec":
        known = {name: value for name, value in pick(cls, settings).items() if value is not None}
        known |= {name: tuple(value) for name, value in known.items() if isinstance(value, list)}
        count = known.get("channels", 3)
        known |= {name: known[name] * count for name in ("mean", "std") if len(known.get(name, ())) == 1}
        return cls(**known)

    def stored(self) -> dict[str, Any]:
        return plain(asdict(self))

    @property
    def patch(self) -> int:
        return self.vit_patch or VIT_PATCHES[self.stem]

    @property
    def heads(self) -> int:
        return self.vit_heads or VIT_HEADS

    @property
    def padding(self) -> int:
        """Of a ResNet's small stem."""
        return 1 if self.stem_padding is None else self.stem_padding

    @property
    def image_shape(self) -> tuple[int, int, int]:
        return self.channels or 3, self.image_size, self.image_width or self.image_size

    def check_channels(self) -> None:
        """Once it is complete: before the data has been seen, the number of channels may be open."""
        count = self.channels or 3
        for name, values in {"--mean": self.mean, "--std": self.std}.items():
            if len(values) != count:
                raise UsageError(f"{name} takes {count} values, not {len(values)}")
        if self.value_range and len(self.value_range) not in (2, 2 * count):
            raise UsageError(f"--value-range takes 2 values, or {2 * count}, not {len(self.value_range)}")
        for name, bands in {"--bands": self.bands, "--band-names": self.band_names}.items():
            if bands and not self.channels and len(bands) not in (1, 3):
                raise UsageError(f"these weights take RGB, so {name} takes 3 bands, or 1 for grey, not {len(bands)}")


ENCODER_SETTINGS = tuple(spec.name for spec in fields(EncoderSpec) if spec.name != "image_width")
# How a file's numbers become pixels.
PIXEL_SETTINGS = (
    "value_range",
    "value_tails",
    "value_offsets",
    "value_unit",
    "bands",
    "bands_in_file",
    "band_names",
    "channels",
    "bits",
)
