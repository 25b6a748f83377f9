"""The settings that all methods of pretraining share. Each method's own extend them: see `methods/table.py`."""

import operator
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from common.errors import UsageError
from common.options import option
from moco.config.options import RUN, TrainingOptions
from moco.config.spec import ENCODER_SETTINGS, PIXEL_SETTINGS, VIT_WIDTHS

_DURATION = re.compile(r"\d{1,9}(\.\d+)?[smh]")


@dataclass(frozen=True)
class MonitorOptions(TrainingOptions):
    """checks and checkpoints"""

    knn_freq: int = option(10, "epochs between kNN and health checks; 0 turns them off", scope=RUN, low=0)
    knn_images: int = option(50_000, "training images that kNN looks among, at most", scope=RUN, low=1)
    knn_features: str = option("backbone", "the output that kNN uses", scope=RUN, choices=("backbone", "head"))
    keep_last: int = option(3, "keep this many of the newest epoch checkpoints; 0 keeps all", scope=RUN, low=0)
    keep_every: int = option(50, "and keep those at multiples of this many epochs", scope=RUN, low=1)


@dataclass(frozen=True)
class ViewOptions(MonitorOptions):
    """views"""

    crop_min: float = option(0.2, "least share of an image's area in a crop", high=1, low=1e-6)
    colour_strength: float = option(
        1.0, "scales the colour jitter; 0 also turns off grey and solarising", low=0, high=100
    )
    blur: bool = option(True, "blur views, where the recipe does (default: on)")
    vertical_flip: bool = option(False, "also flip upside down, for aerial and microscope images")
    quarter_turns: bool = option(False, "also turn by multiples of 90 degrees")


@dataclass(frozen=True)
class ContinuationOptions(ViewOptions):
    """starting from trained weights"""

    adapt: bool = option(False, "choose public weights to start from and, for a convnet, a --teacher")
    teacher: str = option("", "weights to learn from, of any kind that --init-from takes; or none", scope=RUN)
    teacher_size: int | None = option(
        None, "side of the square that the teacher sees (default: its own)", low=4, high=4096
    )
    freeze_bn: bool = option(False, "keep the backbone's BatchNorm statistics as they are; it needs no groups then")
    head_warmup: int = option(0, "train only the new heads for this many steps", low=0)
    head_lr_scale: float = option(
        1.0, "the heads' learning rate, as a multiple of the backbone's", low=1e-6, high=10**6
    )
    anchor: float = option(0.0, "weight decay towards the weights that the backbone began with", low=0)


@dataclass(frozen=True)
class PretrainOptions(ContinuationOptions):
    """every method"""

    weights_flag = "--init-from"

    method: str = option("queue", "queue (MoCo v1 and v2), v3, sce; adapt for teachers, or refine for a trained ViT")
    epochs: int = option(200, "passes over the training images", low=1)
    time: str = option("", "fit the whole run into this long, such as 90s, 10m or 1.5h, instead of --epochs")
    steps: int | None = option(None, "fit the schedule of --epochs into this many steps; --time sets it", low=0)
    earlier_steps: tuple[int, ...] = option(
        (), "pairs of a step and the --steps that held until then; --time adds one when it falls behind", low=1
    )
    train_images: int | None = option(None, "train on a fixed sample of this many images; --time may set it", low=1)
    lr: float = option(0.03, "the learning rate; v3 scales it by batch / 256", "--learning-rate", low=0)
    schedule: tuple[int, ...] = option((120, 160), "epochs at which the learning rate falls tenfold", low=0)
    weight_decay: float = option(1e-4, "on every parameter; LARS spares biases and gains", "--wd", low=0)
    optimizer: str = option("sgd", "the update rule", choices=("sgd", "lars", "adamw", "muon"))
    warmup_epochs: float = option(
        0.0, "raise the learning rate from 0 over this long; it then changes at every step", low=0
    )
    init_from: str = option(
        "", "start the backbone from a checkpoint, torchvision/NAME, timm/NAME or a Hugging Face model", scope=RUN
    )
    auto: bool = option(False, "derive the settings that are not given from the data and the device")
    moco_dim: int = option(128, "length of queries and keys", low=1, high=2**16)
    moco_m: float = option(0.999, "momentum of the key encoder", low=0, high=1)
    moco_m_cos: bool = option(False, "raise that momentum to 1 on a half cosine")
    moco_t: float = option(0.07, "temperature", low=1e-6)
    micro_batches: int = option(
        1, "pass a device's batch through the backbone in this many parts, to save memory", low=1
    )
    stop_grad_conv1: bool = option(False, "keep a ViT's patch projection as it was drawn")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.stop_grad_conv1 and self.arch not in VIT_WIDTHS:
            raise UsageError(f"--stop-grad-conv1 is for a ViT, not {self.arch}")
        if self.start_epoch >= self.epochs and not self.resume and not self.auto:
            raise UsageError(f"--start-epoch {self.start_epoch} leaves nothing of --epochs {self.epochs}")
        if self.time and not (_DURATION.fullmatch(self.time) and self.seconds):
            raise UsageError(f"--time takes a duration with its unit, such as 90s, 10m or 1.5h, not {self.time!r}")
        changes, totals = self.earlier_steps[::2], self.earlier_steps[1::2]
        if len(changes) != len(totals) or any(map(operator.ge, changes, totals)) or [*changes] != sorted({*changes}):
            raise UsageError("--earlier-steps takes pairs of a step and a higher number of steps, in order")
        if self.start_epoch and (self.time or self.steps):
            raise UsageError("--start-epoch can't go with --time or --steps")

    def idle(self) -> dict[str, str]:
        idle = super().idle()
        if self.optimizer == "adamw":
            idle["momentum"] = "with --optimizer adamw"
        if not self.init_from:
            idle["weights_key"] = "without --init-from"
        return idle

    @property
    def seconds(self) -> float | None:
        return float(self.time[:-1]) * {"s": 1, "m": 60, "h": 3600}[self.time[-1]] if self.time else None

    @classmethod
    def inherited(cls, given: Mapping[str, Any]) -> Collection[str]:
        """How values and bands are read belongs to the new data, and so does the size where auto may choose it."""
        if given.get("resume"):
            return ()
        names = set(ENCODER_SETTINGS) - set(PIXEL_SETTINGS)
        return names - {"image_size", "fit", "centre_crop", "resample"} if given.get("auto") else names
