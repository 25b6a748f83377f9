"""The linear probe's settings."""

from dataclasses import dataclass

from common.errors import UsageError
from common.options import option
from moco.config.options import LAUNCH, RUN, TrainingOptions

LOGISTIC, MASKS = "logistic", "masks"
MASK_FLAGS = ("mask_scale", "ignore_value", "mask_values")
SGD_FLAGS = (
    "lr",
    "epochs",
    "schedule",
    "cos",
    "momentum",
    "weight_decay",
    "batch_size",
    "standardise",
    "start_epoch",
    "finetune",
)
IDLE_ON_MASKS = {
    **dict.fromkeys(("fit", "centre_crop", "crop_rounding"), "on masks, whose images are seen whole"),
    **dict.fromkeys(
        ("crop_min", "knn_k", "knn_t", "unlabelled_images", *SGD_FLAGS), "on masks, whose classifier is solved"
    ),
}


@dataclass(frozen=True)
class LinclsOptions(TrainingOptions):
    """the probe (data and backbone default to the checkpoint's)"""

    recipe_suffix = "-lincls"

    pretrained: str = option(
        "",
        "the checkpoint or run folder to probe; or random, torchvision/NAME, timm/NAME, a Hugging Face model",
        scope=RUN,
    )
    evaluate: bool = option(False, "only score a trained probe on the validation images", "-e", scope=LAUNCH)
    epochs: int = option(100, "passes over the training images", low=1)
    lr: float | None = option(None, "the learning rate (default: try 14 at once, and choose)", "--learning-rate", low=0)
    scale_lr: bool = option(False, "multiply --lr by batch / 256, as moco-v3 does")
    standardise: bool = option(False, "with --lr: scale each feature to mean 0 and variance 1 first")
    schedule: tuple[int, ...] = option((60, 80), "epochs at which the learning rate falls tenfold", low=0)
    weight_decay: float = option(0.0, "on every trained parameter", "--wd", low=0)
    crop_min: float = option(0.08, "least share of an image's area in a training crop", high=1, low=1e-6)
    cache_features: bool = option(False, "run the backbone once, without augmentation, and train on its features")
    solver: str = option(
        "sgd",
        "logistic solves on cached features, and is what --cache-features means without SGD's flags",
        choices=("sgd", LOGISTIC),
    )
    folds: int = option(5, "of the cross-validation, which also scores data without a validation split", low=2, high=20)
    unlabelled_images: int = option(
        5000, "that the solved probe also learns from, at most, if it has fewer labels; 0 turns it off", low=0
    )
    target: str | None = option(None, "what to learn (default: classes, if there are any)", choices=("classes", MASKS))
    mask_scale: float | None = option(
        None,
        "with masks: resize every image by this factor (default: 1, unless they are tiny or huge)",
        low=0.01,
        high=64,
    )
    finetune: bool = option(False, "train the backbone too (default --lr: 0.01)")
    knn_images: int = option(50_000, "training images that kNN looks among, at most; 0 turns it off", scope=RUN, low=0)
    baselines: tuple[str, ...] = option(
        (), "probe these too, and compare: random, or anything --pretrained takes", scope=LAUNCH
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.finetune and (self.cache_features or self.standardise):
            raise UsageError("--finetune changes the features, so it can't go with --cache-features or --standardise")
        if self.finetune and self.solver == LOGISTIC:
            raise UsageError("--finetune needs --solver sgd")

    def idle(self) -> dict[str, str]:
        """Where it learns classes or tags."""
        of_the_other = {*SGD_FLAGS} - {"batch_size"} if self.solver == LOGISTIC else {"folds", "unlabelled_images"}
        idle = super().idle() | dict.fromkeys(of_the_other, f"with --solver {self.solver}")
        if self.cache_features:
            idle["crop_min"] = "with --cache-features"
        return idle | dict.fromkeys(MASK_FLAGS, "on classes: to learn the masks, give --target masks")
