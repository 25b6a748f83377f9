"""Every command, with its flags. Nothing here imports torch, so that --help and a mistyped flag answer at once.

The command NAME is the function `run` of the module NAME in this package.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from common.command_line import Command
from common.errors import UsageError
from common.options import Options, option
from moco.checkpoints.migration import RECIPES
from moco.config.lincls import LinclsOptions
from moco.config.options import LAYOUT_SETTINGS, RUN, InputOptions
from moco.config.pretrain import PretrainOptions
from moco.config.spec import SQUASH
from moco.methods.table import METHOD_OPTIONS

EXPORT_SUFFIXES = {
    "torchvision": ".pth",
    "timm": ".pth",
    "safetensors": ".safetensors",
    "onnx": ".onnx",
    "huggingface": "",
    "detectron2": ".pkl",
}


@dataclass(frozen=True)
class WritingOptions(Options):
    """writing"""

    overwrite: bool = option(
        False, "replace a file that this command did not write, or that was edited; never an input"
    )


@dataclass(frozen=True)
class EncoderOptions(InputOptions):
    """the encoder"""

    checkpoint: str = option(
        "",
        "a checkpoint or run folder; or random, torchvision/NAME, timm/NAME, a Hugging Face model",
        scope=RUN,
        positional="CKPT",
    )

    @classmethod
    def inherited(cls, given: Mapping[str, Any]) -> Collection[str]:
        return (*super().inherited(given), "knn_k", "knn_t")


@dataclass(frozen=True)
class PatchOptions(EncoderOptions):
    """patches"""

    patches: bool = option(False, "also give features for each place in the image, which is then seen whole")
    image_width: int | None = option(
        None, "with --patches: the width, and --image-size is the height", low=4, high=4096
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.image_width and not (self.patches and self.fit == SQUASH):
            raise UsageError("--image-width goes with --patches, and with no other --fit than squash")


@dataclass(frozen=True)
class CheckOptions(WritingOptions, PretrainOptions):
    """the check (pretraining's flags shape the views)"""

    output: str = option("views.png", "the contact sheet of view pairs", "-o")
    manifest: str = option("", "write the table of images, labels, splits and groups to this CSV file")
    duplicates: str = option("", "write the exact and near copies to this CSV file")


@dataclass(frozen=True)
class PackOptions(InputOptions):
    """the shards"""

    data: str | None = option(None, "the images, in any layout", positional="DATA")
    out: str | None = option(None, "a new folder for the shards", positional="OUT")
    shorter_side: int = option(512, "shrink images until their shorter side has this many pixels", low=1)
    quality: int = option(92, "of the JPEGs, from 1 to 100; small images are kept as PNG", low=1, high=100)
    shard_images: int = option(5000, "images in a shard", low=1)


@dataclass(frozen=True)
class KnnOptions(EncoderOptions):
    """the classifier"""

    knn_k: int = option(200, "neighbours that vote; at most a tenth of the images", low=1)
    knn_t: float = option(0.1, "a neighbour's vote weighs exp(similarity / this)", low=1e-6)
    knn_images: int = option(50_000, "training images to look among, at most", low=1)
    unseen: bool = option(False, "for weights without a record: no image that scores has taught them", scope=RUN)


@dataclass(frozen=True)
class NeighboursOptions(WritingOptions, EncoderOptions):
    """the picture"""

    output: str = option("neighbours.png", "a PNG file", "-o")
    query: tuple[str, ...] = option((), "a photo of your own to find neighbours for; repeatable", repeated=True)
    queries: int = option(10, "rows, spread over the classes", low=1)
    neighbours: int = option(8, "images beside each query", "-k", low=1)
    knn_images: int = option(50_000, "images to look among, at most", low=2)


@dataclass(frozen=True)
class EmbedOptions(WritingOptions, PatchOptions):
    """the output"""

    output: str = option("features.npz", "an .npz or .csv file", "-o")


@dataclass(frozen=True)
class PredictOptions(WritingOptions, EncoderOptions):
    """the predictions"""

    judges_each_file = True

    checkpoint: str = option("", "a trained probe, or its run folder", scope=RUN, positional="PROBE")
    data: str | None = option(None, "a folder, an image, or any other layout", scope=RUN, positional="DATA")
    files: tuple[str, ...] = option((), "more images, after a first one", positional="FILE...", repeated=True)
    output: str = option("predictions.csv", "a CSV file; for masks, a folder (default then: predicted)", "-o")
    least_sure: int | None = option(None, "write only this many: the unlabelled images of the lowest confidence", low=1)
    batch_size: int = option(64, "images at a time", "-b", low=1, high=2**17)


@dataclass(frozen=True)
class SelectOptions(WritingOptions, EncoderOptions):
    """the choice"""

    count: int = option(40, "images to choose", "-n", low=1, high=2000)
    random: bool = option(False, "draw a set to score on, and not one to learn from")
    seed: int = option(0, "another one chooses other images", low=0, high=2**64 - 1)
    output: str = option("to_label.csv", "a CSV file; the pictures go beside it, as PNG", "-o")


@dataclass(frozen=True)
class ExportOptions(WritingOptions, PatchOptions):
    """the output"""

    format: str | None = option(
        None,
        "(default: by the name's suffix; or torchvision, and onnx for a classifier)",
        choices=tuple(EXPORT_SUFFIXES),
    )
    classifier: bool = option(False, "keep a probe's head: probabilities come out, and the file names the classes")
    output: str | None = option(None, "the file to write (default: backbone, with the format's suffix)", "-o")


@dataclass(frozen=True)
class ReportOptions(WritingOptions):
    """the report"""

    runs: tuple[str, ...] = option((), "run folders, of pretraining or the probe", positional="RUN...")
    output: str = option("report.html", "the page to write", "-o")


_LAYOUT = " ".join(LAYOUT_SETTINGS)
_NETWORK = "arch stem vit_heads vit_patch stem_padding weights_key image_size fit centre_crop mean std"
_NETWORK += " arch_config crop_rounding resample bgr metric"
_PROCESSES = "multiprocessing_distributed nprocs world_size rank dist_url dist_backend dist_timeout"
_FEEDING = "workers precision fast_path decode keep_decoded keep_features batch_size max_skipped"
_LOGGING = "knn_freq knn_images knn_features knn_k knn_t unseen ignore_value mask_values print_freq profile"
_SAVING = "output_dir save_minutes save_freq keep_last keep_every max_steps reread_data"
_VIEWS = "crop_min colour_strength vertical_flip quarter_turns"
_ENCODING = "image_size fit centre_crop batch_size precision device"

COMMANDS = {
    "demo": Command(
        "Pretrain and probe on bundled images, by configs/demo.yaml. Any flag of `moco pretrain` changes that.",
        PretrainOptions,
        common="seed centre_crop max_steps output_dir precision device",
        variants=METHOD_OPTIONS,
        recipes=RECIPES,
    ),
    "check": Command(
        "Read every image once, and show the views that pretraining would train on.",
        CheckOptions,
        common=f"data output manifest duplicates {_VIEWS} image_size fit centre_crop {_LAYOUT} bands value_range",
        without=f"{_PROCESSES} {_LOGGING} {_SAVING} keep_decoded keep_features",
        variants=METHOD_OPTIONS,
        recipes=RECIPES,
    ),
    "pack": Command(
        "Write resized tar shards, for huge photos or slow disks.",
        PackOptions,
        common="data out shorter_side quality shard_images bands",
        without=f"{_NETWORK} {_PROCESSES} {_FEEDING}",
    ),
    "pretrain": Command(
        "Pretrain an image encoder by momentum contrast (main_moco.py).",
        PretrainOptions,
        common=f"data time epochs arch image_size centre_crop batch_size lr method init_from teacher {_VIEWS} exclude "
        "output_dir resume dry_run max_steps seed multiprocessing_distributed device micro_batches workers",
        variants=METHOD_OPTIONS,
        recipes=RECIPES,
    ),
    "select": Command(
        "Choose the images to label: typical ones or, given a probe, those that it is unsure of.",
        SelectOptions,
        common=f"checkpoint data count output random labels group_column group_pattern seed overwrite {_ENCODING}",
        without="keep_decoded",
    ),
    "lincls": Command(
        "Evaluate a backbone with a linear classifier (main_lincls.py).",
        LinclsOptions,
        common="data pretrained cache_features baselines evaluate epochs lr batch_size finetune labels label_column "
        "group_column group_pattern target ignore_value image_size fit centre_crop output_dir resume max_steps "
        "multiprocessing_distributed",
        recipes=RECIPES,
    ),
    "knn": Command(
        "Evaluate a backbone with nearest neighbours.",
        KnnOptions,
        common=f"checkpoint data knn_k labels group_column {_ENCODING}",
        without="keep_decoded",
    ),
    "neighbours": Command(
        "Draw images beside their nearest neighbours.",
        NeighboursOptions,
        common=f"checkpoint data output query queries neighbours {_ENCODING}",
        without="keep_decoded",
    ),
    "report": Command("Write one HTML page about one or more runs.", ReportOptions, common="runs output overwrite"),
    "embed": Command(
        "Write each image's features to .npz or .csv.",
        EmbedOptions,
        common=f"checkpoint data output patches image_width include exclude {_ENCODING}",
        without="keep_decoded",
    ),
    "predict": Command(
        "Classify images with a trained probe, into a CSV file or a folder of masks.",
        PredictOptions,
        common=f"checkpoint data files output least_sure overwrite include exclude {_ENCODING}",
        without="keep_decoded max_skipped metric",
    ),
    "export": Command(
        "Convert a backbone or a classifier for torchvision, timm, ONNX and others.",
        ExportOptions,
        common="checkpoint format output classifier patches overwrite image_size fit centre_crop",
        without=f"data {_LAYOUT} {_PROCESSES} {_FEEDING} max_pixels",
    ),
}
