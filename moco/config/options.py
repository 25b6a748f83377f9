"""The settings that more than one command has. Each class is one group of --help, under its docstring's first line."""

import json
import math
import operator
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from common.errors import UsageError
from common.launch_options import LaunchOptions
from common.options import Scope, flag, option
from moco.config.spec import ENCODER_SETTINGS, FITS, PAD, RESAMPLINGS, ROUNDINGS, SQUASH, VIT_WIDTHS, EncoderSpec

_PACKAGE = Path(__file__).parent.parent  # a wheel has the recipes inside it, and a checkout beside it
RECIPE_FOLDER = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"

INSTANCES = "instances"
RUN, LAUNCH = Scope.RUN, Scope.LAUNCH
# Which files are samples, and where their splits, labels and groups come from. They go with the data's path.
LAYOUT_SETTINGS = tuple(
    "include exclude labels label_column split_column group_column group_pattern channel_files".split()
)


@dataclass(frozen=True)
class SpeedOptions(LaunchOptions):
    """speed and memory"""

    workers: int | None = option(None, "decoding threads on a node (default: one a core)", "-j", scope=RUN, low=0)
    precision: str = option(
        "auto",
        "auto is bf16 where the hardware has it, and fp16 on older GPUs",
        scope=RUN,
        choices=("auto", "fp32", "bf16", "fp16"),
    )
    fast_path: bool = option(True, "fused kernels and CUDA graphs, where they work (default: on)", scope=RUN)
    decode: str = option("auto", "where JPEGs are decoded", scope=RUN, choices=("auto", "cpu", "gpu"))
    keep_decoded: int = option(512, "MiB; a data set that fits is decoded once and kept", scope=RUN, low=0)
    keep_features: int = option(
        8192, "MiB on disk for features of frozen weights, the oldest going first; 0 turns it off", scope=LAUNCH, low=0
    )


@dataclass(frozen=True)
class LayoutOptions(SpeedOptions):
    """what is read as what (folder1 names the top level of folders as a column, folder2 the next)"""

    include: tuple[str, ...] = option((), "read only the paths that match this glob; repeatable", repeated=True)
    exclude: tuple[str, ...] = option((), "leave out the paths that match this glob; repeatable", repeated=True)
    labels: tuple[str, ...] = option((), "a table of labels or splits, or none; repeatable", scope=RUN, repeated=True)
    label_column: tuple[str, ...] = option((), "the column of labels, or none; repeat it for several", repeated=True)
    split_column: str = option("", "the column of splits, or none", once=True)
    group_column: str = option(
        "", "the column of patients, sites or videos, which no split of ours divides; or none", once=True
    )
    group_pattern: str = option(
        "", "the same from each path: what this regular expression, or its group, matches", once=True
    )
    channel_files: tuple[str, ...] = option(
        (), "the words that tell apart the files of one image, such as dapi,gfp; or none", repeated=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            re.compile(self.group_pattern)
        except re.error as error:
            raise UsageError(f"--group-pattern is no regular expression: {error}") from None
        if self.group_pattern and self.group_column:
            raise UsageError("give --group-column or --group-pattern, not both")


@dataclass(frozen=True)
class InputOptions(LayoutOptions):
    """data and backbone"""

    weights_flag: ClassVar[str] = "--pretrained"  # names the weights that a new run starts from
    judges_each_file: ClassVar[bool] = False  # for whether the weights fit it, and not only the data as a whole

    data: str | None = option(None, "a folder, archive, array file or table of images", scope=RUN, positional="DIR")
    arch: str = option("resnet50", "a torchvision ResNet, RegNet or ShuffleNet, vit_[conv_]small|base, convnet", "-a")
    arch_config: str | None = option(None, "as JSON: the config of an -a hf/NAME, or the arguments of an -a timm/NAME")
    stem: str = option("standard", "small keeps full resolution, for tiny images", choices=("standard", "small"))
    vit_heads: int | None = option(None, "a ViT's attention heads (default: 12)", low=1)
    vit_patch: int | None = option(
        None, "side of a ViT's patches (default: 16; 4 with the small stem)", low=1, high=256
    )
    stem_padding: int | None = option(None, "of a ResNet's small stem (default: 1; solo-learn has 2)", low=0, high=8)
    weights_key: str = option("", "where the weights' file holds several backbones, the one to take, such as student")
    metric: bool = option(True, "the linear layer that adapt puts after the pooled features (default: on)")
    image_size: int = option(
        EncoderSpec.image_size, "side of the square that the network sees, in pixels", low=4, high=4096
    )
    fit: str = option(
        EncoderSpec.fit,
        "how an image becomes a square; the last two crop one of up to 16:9, and squash a longer one",
        choices=FITS,
    )
    centre_crop: float = option(
        EncoderSpec.centre_crop, "crop, to this share of the shorter side, for evaluation", high=1, low=0.1
    )
    crop_rounding: str = option(EncoderSpec.crop_rounding, "of that crop's place, in pixels", choices=ROUNDINGS)
    resample: str = option(EncoderSpec.resample, "for evaluation; training views are bilinear", choices=RESAMPLINGS)
    bgr: bool = option(False, "feed blue first; --mean and --std still begin with red")
    mean: tuple[float, ...] = option(EncoderSpec.mean, "of each channel, on a scale of 0 to 1", count=3, low=-1, high=1)
    std: tuple[float, ...] = option(EncoderSpec.std, "of each channel", count=3, low=1e-6, high=2)
    value_range: tuple[float, ...] | None = option(
        None, "black and white in deep images, for all bands or for each (default: training measures it)", count=2
    )
    value_tails: tuple[float, ...] | None = option(
        None, "room below black and above white; without any, a range clips", count=2, low=0
    )
    value_offsets: bool = option(
        False, "add the offset that a GeoTIFF declares to its values (default: where the range is measured)"
    )
    value_unit: float | None = option(
        None, "with those: the scale to which a GeoTIFF's declared one is brought (default: seen)", low=1e-30
    )
    bands: tuple[int, ...] | None = option(None, "the bands to use, from 1; three are RGB (default: all)", low=1)
    bands_in_file: int | None = option(None, "that --bands chooses among (default: seen)", low=2, high=1024)
    band_names: tuple[str, ...] | None = option(None, "the same by name, where band files or a stack name them")
    channels: int | None = option(
        None, "images have this many bands, which are no colours (default: seen)", low=1, high=4096
    )
    max_pixels: int = option(150_000_000, "skip larger images without decoding them", scope=RUN, low=1, high=10**12)
    max_skipped: float = option(0.1, "stop once this share of the images is unreadable", scope=RUN, low=0, high=1)
    batch_size: int = option(256, "images in a step, over all devices of all nodes", "-b", low=1, high=2**17)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fit in (PAD, SQUASH) and self.centre_crop < 1:
            raise UsageError(f"--fit {self.fit} sees the whole image, so it can't go with --centre-crop")
        is_object = False
        with suppress(ValueError, RecursionError):
            is_object = isinstance(json.loads(self.arch_config or "{}"), dict)
        if not is_object:
            raise UsageError("""--arch-config takes a JSON object, such as '{"depth": 6}'""")
        for name, bands in {"--bands": self.bands, "--band-names": self.band_names}.items():
            if bands is not None and (not bands or self.channels not in (None, len(bands))):
                raise UsageError(
                    f"{name} names {len(bands)} bands, but the network takes {self.channels or '1 or more'}"
                )
        lows, highs = (self.value_range or ())[::2], (self.value_range or ())[1::2]
        if self.value_range == () or len(lows) != len(highs) or any(map(operator.ge, lows, highs)):
            raise UsageError("--value-range takes the value for black and then a higher one for white")
        if self.value_tails is not None and not (
            self.value_range and len(self.value_tails) == 2 and all(self.value_tails)
        ):
            raise UsageError("--value-tails takes two numbers above 0, and goes with --value-range")

    def idle(self) -> dict[str, str]:
        """The settings that have no effect beside the others, each with the end of that sentence."""
        idle: dict[str, str] = {}
        if self.arch not in VIT_WIDTHS:
            idle |= dict.fromkeys(("vit_heads", "vit_patch"), f"with -a {self.arch}")
        if self.stem != "small":
            idle["stem_padding"] = "without --stem small"
        return idle

    def least_side(self, image_size: int) -> int:
        """A large image may be shrunk until its shorter side has this much, so that no crop is enlarged."""
        return math.ceil(image_size * max(2.0, getattr(self, "crop_min", 0.08) ** -0.5))

    @classmethod
    def inherited(cls, given: Mapping[str, Any]) -> Collection[str]:
        """The settings that come along with the weights, unless they are given."""
        return (*ENCODER_SETTINGS, "data")


@dataclass(frozen=True)
class TrainingOptions(InputOptions):
    """the run"""

    seed: int = option(0, "decides the initial weights, the order of images and every view", low=0, high=2**64 - 1)
    start_epoch: int = option(0, "begin at this epoch of the schedule; a checkpoint overrides it", low=0)
    momentum: float = option(0.9, "of SGD, LARS and Muon", low=0, high=1)
    cos: bool = option(False, "let the learning rate fall on a half cosine, instead of at --schedule")
    knn_k: int = option(200, "neighbours that vote in kNN; at most a tenth of the images", scope=RUN, low=1)
    knn_t: float = option(0.1, "a neighbour's vote weighs exp(similarity / this)", scope=RUN, low=1e-6)
    unseen: bool = option(False, "for weights without a record: no image that scores has taught them", scope=RUN)
    ignore_value: tuple[str, ...] = option(
        (), "a value or R,G,B in masks that is not scored, or none (default: one named void); repeatable", repeated=True
    )
    mask_values: str | None = option(None, "what the numbers in masks stand for", choices=("classes", INSTANCES))
    print_freq: int = option(10, "steps between lines in the log", "-p", scope=RUN, low=1)
    save_minutes: float = option(10.0, "minutes between saves within an epoch", scope=RUN, low=0)
    save_freq: int = option(1, "epochs between saves", scope=RUN, low=1)
    output_dir: str | None = option(None, "the run folder (default: runs/COMMAND-DATA-HASH)", scope=LAUNCH)
    resume: str = option("", "continue from this checkpoint or run folder", scope=LAUNCH)
    reread_data: bool = option(
        False, "go on with the data as it reads today, where the run has no table of what it saw", scope=LAUNCH
    )
    max_steps: int | None = option(None, "stop at this step, resumably; schedules are unchanged", scope=LAUNCH, low=0)
    dry_run: bool = option(False, "check everything and print the plan, but train and write nothing", scope=LAUNCH)
    profile: bool = option(False, "trace a few steps, and say where their time goes", scope=LAUNCH)

    def __post_init__(self) -> None:
        super().__post_init__()
        for word in self.ignore_value:
            if not re.fullmatch(r"none|#[0-9a-fA-F]{6}|[0-9]{1,8}|[0-9]{1,3},[0-9]{1,3},[0-9]{1,3}", word):
                raise UsageError(f"--ignore-value takes a number, R,G,B, #rrggbb or none, not {word}")

    def idle(self) -> dict[str, str]:
        return super().idle() | ({"schedule": "with --cos"} if self.cos else {})


def refuse_idle(typed: Mapping[str, Any], idle: Mapping[str, str]) -> None:
    """A command does what it was asked, or stops."""
    for name in sorted(name for name in idle if typed.get(name) not in (None, "", ())):
        raise UsageError(f"{flag(name)} has no effect {idle[name]}")
