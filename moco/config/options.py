"""The settings that more than one command has. Each class is one group of --help, under its docstring's first line."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from common.errors import UsageError
from common.launch_options import LaunchOptions
from common.options import Scope, option

_PACKAGE = Path(__file__).parent.parent
RECIPES = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"  # wheel, checkout

RUN, LAUNCH = Scope.RUN, Scope.LAUNCH
VIT_WIDTHS = {"vit_small": 384, "vit_base": 768}
VIT_PATCHES = {"standard": 16, "small": 4}  # by stem
CUSTOM = "custom"  # the arch of a backbone that was passed from Python
# What a trained backbone brings along: how it is built, and how images must be prepared for it.
ENCODER_SETTINGS = ("arch", "stem", "vit_heads", "image_size", "centre_crop", "mean", "std", "value_range", "bands")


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


@dataclass(frozen=True)
class InputOptions(SpeedOptions):
    """data and backbone"""

    weights_flag: ClassVar[str] = "--pretrained"  # names the weights that a new run starts from

    data: str | None = option(None, "a folder, archive, array file or list of images", scope=RUN, positional="DIR")
    arch: str = option("resnet50", "a torchvision ResNet, RegNet or ShuffleNet, vit_small, vit_base, convnet", "-a")
    stem: str = option("standard", "small keeps full resolution, for tiny images", choices=("standard", "small"))
    vit_heads: int | None = option(None, "a ViT's attention heads (default: 12)", low=1)
    image_size: int = option(224, "side of the square that the network sees, in pixels", low=4)
    centre_crop: float = option(0.875, "share of the shorter side that evaluation sees", above=0, high=1)
    mean: tuple[float, ...] = option((0.485, 0.456, 0.406), "of red, green and blue, on a scale of 0 to 1", count=3)
    std: tuple[float, ...] = option((0.229, 0.224, 0.225), "of red, green and blue", count=3, above=0)
    value_range: tuple[float, ...] | None = option(
        None, "black and white in 16-bit and float images (default: from the data)", count=2
    )
    bands: tuple[int, ...] | None = option(None, "the bands to use as red, green and blue, or one as grey", low=1)
    max_pixels: int = option(150_000_000, "skip larger images without decoding them", scope=RUN, low=1)
    max_skipped: float = option(0.1, "stop once this share of the images is unreadable", scope=RUN, low=0, high=1)
    batch_size: int = option(256, "images in a step, over all devices of all nodes", "-b", low=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bands is not None and len(self.bands) not in (1, 3):
            raise UsageError(f"--bands takes 3 bands, or 1 for grey, not {len(self.bands)}")
        if self.value_range is not None and self.value_range[0] >= self.value_range[1]:
            raise UsageError("--value-range takes the value for black and then a higher one for white")

    def least_side(self) -> int:
        """A large image may be shrunk until its shorter side has this much, so that no crop is enlarged."""
        return math.ceil(self.image_size * max(2.0, getattr(self, "crop_min", 0.08) ** -0.5))

    @classmethod
    def inherited(cls, given: Mapping[str, Any]) -> Collection[str]:
        """The settings that come along with the weights, unless they are given."""
        return (*ENCODER_SETTINGS, "data")


@dataclass(frozen=True)
class TrainingOptions(InputOptions):
    """the run"""

    seed: int = option(0, "decides the initial weights, the order of images and every view", low=0)
    start_epoch: int = option(0, "begin at this epoch of the schedule; a checkpoint overrides it", low=0)
    momentum: float = option(0.9, "of SGD, LARS and Muon", low=0, high=1)
    cos: bool = option(False, "let the learning rate fall on a half cosine, instead of at --schedule")
    knn_k: int = option(200, "neighbours that vote in kNN; at most a tenth of the images", scope=RUN, low=1)
    knn_t: float = option(0.1, "a neighbour's vote weighs exp(similarity / this)", scope=RUN, above=0)
    print_freq: int = option(10, "steps between lines in the log", "-p", scope=RUN, low=1)
    save_minutes: float = option(10.0, "minutes between saves within an epoch", scope=RUN, low=0)
    save_freq: int = option(1, "epochs between saves", scope=RUN, low=1)
    output_dir: str | None = option(None, "the run folder (default: runs/COMMAND-DATA-HASH)", scope=LAUNCH)
    resume: str = option("", "continue from this checkpoint or run folder", scope=LAUNCH)
    max_steps: int | None = option(None, "stop at this step, resumably; schedules are unchanged", scope=LAUNCH, low=0)
    dry_run: bool = option(False, "check everything and print the plan, but train and write nothing", scope=LAUNCH)
    profile: bool = option(False, "trace a few steps, and say where their time goes", scope=LAUNCH)
