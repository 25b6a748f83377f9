"""Every command, with its flags. Nothing here imports torch, so that --help and a mistyped flag answer at once.

The command NAME is the function `run` of the module NAME in this package.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from common.command_line import Command
from common.options import Options, option
from moco.config.lincls import LinclsOptions
from moco.config.options import RECIPES, RUN, InputOptions
from moco.methods.table import PretrainOptions

EXPORT_SUFFIXES = {
    "torchvision": ".pth",
    "timm": ".pth",
    "safetensors": ".safetensors",
    "onnx": ".onnx",
    "detectron2": ".pkl",
}


@dataclass(frozen=True)
class WritingOptions(Options):
    """writing"""

    overwrite: bool = option(False, "replace a file that this command did not write; never an input")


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
        return [name for name in (*super().inherited(given), "knn_k", "knn_t") if hasattr(cls, name)]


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
    knn_t: float = option(0.1, "a neighbour's vote weighs exp(similarity / this)", above=0)
    knn_images: int = option(50_000, "training images to look among, at most", low=1)


@dataclass(frozen=True)
class NeighboursOptions(WritingOptions, EncoderOptions):
    """the picture"""

    output: str = option("neighbours.png", "a PNG file", "-o")
    query: tuple[str, ...] = option((), "a photo of your own to find neighbours for; repeatable", repeated=True)
    queries: int = option(10, "rows, spread over the classes", low=1)
    neighbours: int = option(8, "images beside each query", "-k", low=1)
    knn_images: int = option(50_000, "images to look among, at most", low=2)


@dataclass(frozen=True)
class EmbedOptions(WritingOptions, EncoderOptions):
    """the output"""

    output: str = option("features.npz", "an .npz or .csv file", "-o")


@dataclass(frozen=True)
class PredictOptions(WritingOptions, EncoderOptions):
    """the predictions"""

    checkpoint: str = option("", "a trained probe, or its run folder", scope=RUN, positional="PROBE")
    data: str | None = option(None, "a folder, an image, or any other layout", scope=RUN, positional="DATA")
    files: tuple[str, ...] = option((), "more images, after a first one", positional="FILE...", repeated=True)
    output: str = option("predictions.csv", "a CSV file", "-o")
    least_sure: int | None = option(None, "write only this many: the unlabelled images to label next", low=1)
    batch_size: int = option(64, "images at a time", "-b", low=1, most=2**17)
    precision: str = option("fp32", "the others are quicker", scope=RUN, choices=("auto", "fp32", "bf16", "fp16"))

    def least_side(self) -> int:
        """Only huge photos are shrunk first, so that an exported classifier gives the same answers."""
        return max(1024, super().least_side())


@dataclass(frozen=True)
class ExportOptions(WritingOptions, EncoderOptions):
    """the output"""

    format: str | None = option(None, "(default: torchvision; for a classifier, onnx)", choices=tuple(EXPORT_SUFFIXES))
    classifier: bool = option(False, "keep a probe's head: probabilities come out, and the file names the classes")
    output: str | None = option(None, "the file to write (default: backbone, with the format's suffix)", "-o")


@dataclass(frozen=True)
class ReportOptions(WritingOptions):
    """the report"""

    runs: tuple[str, ...] = option((), "run folders, of pretraining or the probe", positional="RUN...")
    output: str = option("report.html", "the page to write", "-o")


_LAYOUT = "include exclude labels label_column split_column group_column group_pattern channel_files"
_READING = f"{_LAYOUT} bands value_range max_skipped"
_RUNNING = "batch_size precision device multiprocessing_distributed"
_ENCODING = f"arch weights_key vit_heads image_size {_READING} {_RUNNING}"

COMMANDS = {
    "demo": Command(
        "Pretrain and probe on bundled images, by configs/demo.yaml. Any flag of `moco pretrain` changes that.",
        PretrainOptions,
        common="seed max_steps output_dir",
        more="precision fast_path device",
        recipes=RECIPES,
    ),
    "check": Command(
        "Read every image once, and show the views that pretraining would train on.",
        CheckOptions,
        common="data output manifest duplicates crop_min colour_strength vertical_flip quarter_turns",
        more=f"method aug_plus blur image_size init_from seed dry_run {_READING}",
        recipes=RECIPES,
    ),
    "pack": Command(
        "Write resized tar shards, for huge photos or slow disks.",
        PackOptions,
        common="data out shorter_side",
        more=f"quality shard_images {_LAYOUT} bands",
    ),
    "pretrain": Command(
        "Pretrain an image encoder by momentum contrast (main_moco.py).",
        PretrainOptions,
        common="data time arch batch_size epochs lr method init_from teacher output_dir resume dry_run",
        recipes=RECIPES,
    ),
    "lincls": Command(
        "Evaluate a backbone with a linear classifier (main_lincls.py).",
        LinclsOptions,
        common="data pretrained cache_features baselines evaluate epochs lr batch_size output_dir",
        recipes=RECIPES,
    ),
    "knn": Command(
        "Evaluate a backbone with nearest neighbours.",
        KnnOptions,
        common="checkpoint data knn_k",
        more=f"knn_t knn_images {_ENCODING}",
    ),
    "neighbours": Command(
        "Draw images beside their nearest neighbours.",
        NeighboursOptions,
        common="checkpoint data output query queries neighbours",
        more=f"knn_images {_ENCODING}",
    ),
    "report": Command("Write one HTML page about one or more runs.", ReportOptions, common="runs output"),
    "embed": Command(
        "Write each image's features to .npz or .csv.", EmbedOptions, common="checkpoint data output", more=_ENCODING
    ),
    "predict": Command(
        "Classify images with a trained probe, into a CSV file.",
        PredictOptions,
        common="checkpoint data files output least_sure",
        more=f"overwrite include exclude channel_files {_RUNNING}",
    ),
    "export": Command(
        "Convert a backbone or a classifier for torchvision, timm, ONNX and others.",
        ExportOptions,
        common="checkpoint format output classifier",
        more="overwrite arch weights_key stem_padding vit_heads image_size centre_crop mean std",
    ),
}
