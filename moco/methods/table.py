"""The built-in methods, each with its own settings. Nothing here imports torch, so that --help answers at once."""

import operator
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

from common.errors import UsageError
from common.options import option, specs_of
from moco.config.pretrain import PretrainOptions

if TYPE_CHECKING:
    from moco.methods.method import Method


@dataclass(frozen=True)
class QueueOptions(PretrainOptions):
    """--method queue: MoCo v1 and v2; and sce"""

    moco_k: int = option(65536, "keys in the queue", low=1, high=2**22)
    mlp: bool = option(False, "give the head a hidden layer, as v2 does")
    aug_plus: bool = option(False, "v2's views: milder hue, jitter for 4 in 5, and blur")
    symmetric: bool = option(False, "let each view be the other's query too (v3 always does)")
    mask_own_keys: bool = option(
        False, "leave an image's earlier keys out of its negatives (default: if the queue is longer than the data)"
    )
    bn_groups: int | None = option(None, "BatchNorm groups in the global batch (default: about 32 images each)", low=1)
    soft_share: float = option(0.0, "share of the target that is the key's similarities; 0.5 for sce", low=0, high=1)
    key_t: float = option(0.07, "temperature of those similarities", low=1e-6)
    weak_keys: bool = option(False, "only crop and flip the keys")
    extra_crops: tuple[int, ...] = option((), "sizes of further queries, in pixels", low=4, high=4096)
    extra_areas: tuple[float, ...] = option(
        (), "for each, its least and most share of the image (default: in proportion to its size)", low=1e-6, high=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        lows = self.extra_areas[::2]
        highs = self.extra_areas[1::2]
        if self.extra_areas and (
            len(self.extra_areas) != 2 * len(self.extra_crops) or any(map(operator.gt, lows, highs))
        ):
            raise UsageError("--extra-areas takes a least and a most share for each of --extra-crops")

    def idle(self) -> dict[str, str]:
        return super().idle() | ({} if self.soft_share else {"key_t": "without --soft-share"})


@dataclass(frozen=True)
class V3Options(PretrainOptions):
    """--method v3: MoCo v3"""

    moco_mlp_dim: int = option(4096, "hidden width of v3's projector and predictor", low=1, high=2**15)
    predictor: bool = option(True, "v3's predictor (default: on); short runs learn faster without it")


@dataclass(frozen=True)
class SceOptions(QueueOptions, V3Options):
    """--method sce, which also takes those of queue and v3"""

    projector: tuple[int, ...] = option((2048, 2048), "hidden widths of the projector", low=1, high=2**15)


@dataclass(frozen=True)
class AdaptOptions(PretrainOptions):
    """--method adapt, which --teacher implies"""

    teacher_t: float = option(0.04, "temperature of the teacher's ranking", low=1e-6)
    teacher_bank: int = option(16_384, "images that are ranked, at most", low=1)
    contrast: float = option(1.0, "weight of the contrastive loss; 0 learns from the teacher alone", low=0)


@dataclass(frozen=True)
class RefineOptions(PretrainOptions):
    """--method refine, which --config adapt takes for a ViT"""

    blocks: int = option(4, "train this many of the last blocks", low=1)
    view_size: int = option(112, "side of the training views (default: half of --image-size)", low=4, high=4096)
    stored_views: int = option(
        0, "draw views from this many of each image, for which the frozen blocks run once", low=0
    )
    metric_images: int | None = option(None, "solve the metric on this many (default: 1,024; --time sets it)", low=0)
    train_anyway: bool = option(False, "train, and keep that, even where nothing seems to be gained")


class Entry(NamedTuple):
    class_path: str  # within this package
    options: type[PretrainOptions]
    implied_by: str = ""  # a shared flag that can't go without this method

    def load(self) -> "type[Method]":
        module, _, name = self.class_path.rpartition(".")
        method: type[Method] = getattr(import_module(f"{__package__}.{module}"), name)
        return method

    def own_settings(self) -> set[str]:
        return specs_of(self.options).keys() - specs_of(PretrainOptions).keys()


METHODS = {
    "queue": Entry("queue.MoCoQueue", QueueOptions),
    "v3": Entry("v3.MoCoV3", V3Options),
    "adapt": Entry("adapt.Adapt", AdaptOptions, implied_by="teacher"),
    "refine": Entry("refine.Refine", RefineOptions),
    "sce": Entry("sce.SCE", SceOptions),
}
METHOD_OPTIONS = tuple(entry.options for entry in METHODS.values())
