"""Pretraining's settings, and the views that they describe."""

from dataclasses import dataclass, replace

from common.errors import UsageError
from common.options import option
from moco.config.options import RUN, TrainingOptions
from moco.data.feed import ViewPlan
from moco.data.views import Augmentation
from moco.models.backbones import VIT_WIDTHS


@dataclass(frozen=True)
class PretrainOptions(TrainingOptions):
    """pretraining"""

    method: str = option("queue", "queue is MoCo v1 and v2", choices=("queue", "v3"))
    epochs: int = option(200, "passes over the training images", low=1)
    lr: float = option(
        0.03, "the rate; in v3, for a batch of 256, and scaled to the real one", "--learning-rate", low=0
    )
    schedule: tuple[int, ...] = option((120, 160), "epochs at which the rate falls tenfold", low=0)
    weight_decay: float = option(1e-4, "on every parameter; LARS spares biases and gains", "--wd", low=0)
    optimizer: str = option("sgd", "the update rule", choices=("sgd", "lars", "adamw", "muon"))
    warmup_epochs: float = option(0.0, "raise the rate from 0 over this long; it then changes at every step", low=0)
    init_from: str = option("", "start the backbone from a checkpoint, torchvision/NAME or timm/NAME", scope=RUN)
    auto: bool = option(False, "derive the settings that are not given from the data and the device")

    moco_dim: int = option(128, "length of queries and keys", low=1)
    moco_k: int = option(65536, "keys in the queue", low=1)
    moco_m: float = option(0.999, "momentum of the key encoder", low=0, high=1)
    moco_m_cos: bool = option(False, "raise that momentum to 1 on a half cosine")
    moco_t: float = option(0.07, "temperature", above=0)
    mlp: bool = option(False, "give the head a hidden layer, as v2 does")
    moco_mlp_dim: int = option(4096, "hidden width of v3's projector and predictor", low=1)
    predictor: bool = option(True, "v3's predictor (default: on); short runs learn faster without it")
    symmetric: bool = option(False, "let each view be the other's query too (v3 always does)")
    mask_own_keys: bool = option(False, "leave an image's own earlier keys out of its negatives")
    bn_groups: int | None = option(None, "BatchNorm groups in the global batch (default: about 32 images each)", low=1)
    micro_batches: int = option(
        1, "pass a device's batch through the backbone in this many parts, to save memory", low=1
    )
    stop_grad_conv1: bool = option(False, "keep a ViT's patch projection as it was drawn")

    aug_plus: bool = option(False, "v2's views: milder hue, jitter for 4 in 5, and blur")
    crop_min: float = option(0.2, "least share of an image's area in a crop", above=0, high=1)
    colour_strength: float = option(1.0, "scales the colour jitter; 0 also turns off grey and solarising", low=0)
    blur: bool = option(True, "blur views, where the recipe does (default: on)")
    vertical_flip: bool = option(False, "also flip upside down, for aerial and microscope images")
    quarter_turns: bool = option(False, "also turn by multiples of 90 degrees")
    own_transform: bool = option(False, "set by moco.api.pretrain when a transform of yours makes the views")

    knn_freq: int = option(10, "epochs between kNN and health checks; 0 turns them off", scope=RUN, low=0)
    knn_images: int = option(50_000, "training images that kNN looks among, at most", scope=RUN, low=1)
    knn_features: str = option("backbone", "the output that kNN uses", scope=RUN, choices=("backbone", "head"))
    keep_last: int = option(3, "keep this many of the newest epoch checkpoints; 0 keeps all", scope=RUN, low=0)
    keep_every: int = option(50, "and keep those at multiples of this many epochs", scope=RUN, low=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.stop_grad_conv1 and self.arch not in VIT_WIDTHS:
            raise UsageError(f"--stop-grad-conv1 is for {' and '.join(VIT_WIDTHS)}, not {self.arch}")
        if self.start_epoch >= self.epochs and not self.resume and not self.auto:
            raise UsageError(f"--start-epoch {self.start_epoch} leaves nothing of --epochs {self.epochs}")
        if self.method == "v3" and (self.bn_groups or self.mask_own_keys):
            raise UsageError(
                "v3 has no queue and normalises over the whole batch: leave out --bn-groups and --mask-own-keys"
            )

    def view_plans(self) -> list[ViewPlan]:
        return [ViewPlan(augmentation, self.image_size) for augmentation in self.augmentations()]

    def augmentations(self) -> tuple[Augmentation, Augmentation]:
        """For the first view and the second."""
        strength = self.colour_strength
        saturation, hue = (0.2, 0.1) if self.method == "v3" else (0.4, 0.1) if self.aug_plus else (0.4, 0.4)
        v2 = Augmentation(
            crop_min=self.crop_min,
            flip_y=0.5 * self.vertical_flip,
            quarter_turns=self.quarter_turns,
            jitter=0.8,
            strengths=(0.4 * strength, 0.4 * strength, saturation * strength, hue * strength),
            grey=0.2 * (strength > 0),
            blur=0.5 * self.blur,
        )
        if self.method == "v3":
            return replace(v2, blur=1.0 * self.blur), replace(v2, blur=0.1 * self.blur, solarise=0.2 * (strength > 0))
        both = v2 if self.aug_plus else replace(v2, jitter=1.0, grey_first=True, blur=0.0)
        return both, both
