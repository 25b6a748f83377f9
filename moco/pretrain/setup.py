"""`main_moco.py`: put pretraining together, and run it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from common import dist, hardware
from common.errors import RunError, UsageError
from common.options import flag
from moco.checkpoints.checkpoint import PRETRAIN
from moco.checkpoints.weights import encoder_settings, load_weights
from moco.commands.frame import run_command
from moco.config.pretrain import PretrainOptions
from moco.data.dataset import Dataset
from moco.data.feed import Feed, TrainingFeed
from moco.data.opening import Data, describe_data, open_data, open_feed, say
from moco.data.order import Order
from moco.data.skipped import Skipped
from moco.engine import resume
from moco.engine.loop import Loop
from moco.engine.run import Run
from moco.evaluate.features import Extractor
from moco.models import norm
from moco.models.backbones import CUSTOM
from moco.pretrain import auto
from moco.pretrain.memory import DeviceMemory
from moco.pretrain.task import Pretraining, build_model


def main(argv: Sequence[str] | None = None, prog: str | None = None) -> int:
    return run_command(
        _pretrain_and_advise, PretrainOptions, argv, prog, "Pretrain an image encoder by momentum contrast."
    )


def _pretrain_and_advise(given: Mapping[str, Any]) -> None:
    if summary := pretrain(given):
        folder, has_labels = summary["folder"], summary["knn_top1"] is not None
        use = f"moco lincls --pretrained {folder}" if has_labels else f"moco embed {folder} -o features.npz"
        dist.rank_zero_info(f"next: {use}   or: moco report {folder}")


def pretrain(
    given: Mapping[str, Any],
    dataset: Dataset | None = None,
    backbone: nn.Module | None = None,
    training_feed: Callable[[Feed], TrainingFeed] | None = None,
) -> dict[str, Any]:
    settings = {name: value for name, value in given.items() if value is not None}
    resumed = resume.load_resumed(given["resume"], PRETRAIN) if given.get("resume") else None
    if resumed is not None and "optimizer" not in resumed.content:
        raise UsageError(f"{resumed.path} holds no optimizer, so it can't be resumed: start from it with --init-from")
    weights = load_weights(given["init_from"]) if given.get("init_from") else None
    if resumed is None:
        # How values and bands are read belongs to the new data, and so does the size where auto may choose it.
        of_the_data = {"value_range", "bands"} | ({"image_size", "centre_crop"} if settings.get("auto") else set())
        inherited = {name: value for name, value in encoder_settings(weights).items() if name not in of_the_data}
        settings = inherited | settings | ({"arch": CUSTOM} if backbone is not None else {})
    settings = resume.settings_of(PretrainOptions, resumed, settings)
    asked = PretrainOptions(**settings)
    asked.architecture(backbone)  # fails before the data is listed, which can take minutes
    if asked.own_transform and training_feed is None:
        raise UsageError("this run has a transform of your own: use it from Python, and pass that as `transform`")
    data = open_data(asked, dataset)

    open_names = ({"bn_groups", "value_range"} | (auto.NAMES if asked.auto else set())) - settings.keys()
    memory = DeviceMemory(backbone)
    derive = partial(_derive, data=data, fixed=settings, memory=memory)
    folder = resume.choose_folder(PRETRAIN, asked, data.dataset, resumed, weights, _naming(asked, settings))
    with resume.start_run(PRETRAIN, folder, asked, data.dataset, resumed, weights, derive, open_names) as start:
        options = start.options
        _check_batch(options, len(data.dataset.train))
        describe_data(data, options)
        model = build_model(options, None if start.checkpoint else weights, backbone)
        _describe_model(options, model, data)
        if shortage := memory.advice(options):
            dist.rank_zero_warn(shortage)
        order = Order(data.dataset.train, options.batch_size, options.seed, drop_last=True)
        run = Run(start, order.steps_per_epoch)
        skipped = Skipped(data.dataset.source, options.max_skipped, run.state.skipped)
        with _explaining(shortage), open_feed(data, options, parts=options.micro_batches) as feed:
            precision = hardware.choose_precision(options.precision, dist.device())
            extractor = Extractor(feed, skipped, options.batch_size // options.micro_batches, precision)
            task = Pretraining(
                run, model, data.dataset, order, training_feed(feed) if training_feed else feed, extractor
            )
            return Loop(task, run, skipped).train()


@contextmanager
def _explaining(shortage: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        if shortage:
            raise RunError(f"out of memory: {shortage}") from None
        raise


def _derive(asked: PretrainOptions, data: Data, fixed: Mapping[str, Any], memory: DeviceMemory) -> PretrainOptions:
    """Fill in what a new run takes from its data and its devices."""
    images, devices = len(data.dataset.train), dist.world_size()
    options = replace(asked, value_range=data.survey.value_range)
    if options.auto:
        derived = auto.derive(images, data.survey, dist.device(), devices, fixed)
        while "batch_size" in derived and (batch := derived["batch_size"][0]) > auto.LEAST_BATCH * devices:
            if memory.fits(replace(options, **{name: value for name, (value, _) in derived.items()})):
                break
            derived = auto.derive(images, data.survey, dist.device(), devices, fixed, batch_that_fits=batch // 2)
        for name, (value, reason) in derived.items():
            shown = " ".join(map(str, value)) if isinstance(value, tuple) else value
            setting = flag(name if value else f"no_{name}") if isinstance(value, bool) else f"{flag(name)} {shown}"
            say("auto", f"{setting:<26} {reason}")
        options = replace(options, **{name: value for name, (value, _) in derived.items()})
    _check_images(options, images)
    if options.method == "queue" and options.bn_groups is None:
        usual, groups = (norm.default_groups(options.batch_size, n) for n in (1, devices * options.micro_batches))
        if groups != usual:
            dist.rank_zero_info(f"{usual} BatchNorm groups can't be shared out equally here, so this run has {groups}")
        if options.auto:
            say("auto", f"{f'--bn-groups {groups}':<26} about 32 images each, and at least 2 groups")
        options = replace(options, bn_groups=groups)
    return options


def _naming(asked: PretrainOptions, given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that name the run. With auto, even a default value says something, if it was given."""
    named = resume.beyond_defaults(asked) | {
        name: getattr(asked, name) for name in auto.NAMES & given.keys() if asked.auto
    }
    with suppress(UsageError):  # spelling out the default number of groups, as config.yaml does, names the same run
        if asked.bn_groups == norm.default_groups(asked.batch_size):
            del named["bn_groups"]
    return named


def _check_images(options: PretrainOptions, images: int) -> None:
    if images < options.batch_size:
        raise UsageError(
            f"{images:,} training images can't fill one batch of {options.batch_size}: lower --batch-size"
            + ", or try --config auto" * (not options.auto)
        )


def _check_batch(options: PretrainOptions, images: int) -> None:
    _check_images(options, images)
    devices, parts = dist.world_size(), dist.world_size() * options.micro_batches
    if options.bn_groups is not None:
        norm.check_groups(options.batch_size, options.bn_groups, devices)
        if options.bn_groups % parts:
            raise UsageError(
                f"--micro-batches {options.micro_batches} must divide a device's "
                f"{options.bn_groups // devices} BatchNorm groups"
            )
    elif options.batch_size % parts or options.batch_size < 2 * parts:
        raise UsageError(
            f"--batch-size {options.batch_size} can't give {parts} devices or micro-batches 2 or more images "
            "each, equally"
        )


def _describe_model(options: PretrainOptions, model: nn.Module, data: Data) -> None:
    images, side = len(data.dataset.train), data.survey.typical_side
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    if options.method == "v3":
        method = "MoCo v3" + " without its predictor" * (not options.predictor)
    else:
        method = f"a queue of {options.moco_k:,}" + ", symmetric" * options.symmetric
    say(
        "model",
        f"{options.arch}{', small stem' * (options.stem == 'small')}, {trained / 1e6:.1f} M parameters, "
        f"{options.image_size} px; {method}",
    )
    if options.method == "queue":
        filling = -(-options.moco_k // (options.batch_size * (1 + options.symmetric)))
        say("", f"the loss may rise up to step {filling + 1:,}, while real keys replace the queue's random ones")
        if options.moco_k > images:
            dist.rank_zero_warn(
                f"the queue ({options.moco_k:,}) is longer than the data ({images:,} images), so it holds each image "
                "several times over: lower --moco-k, or try --config auto"
            )
        if options.bn_groups == 1:
            dist.rank_zero_warn("with --bn-groups 1, the network can cheat through BatchNorm")
    if 2 * side < options.image_size:
        dist.rank_zero_warn(
            f"the images (about {side} px) are far smaller than the views ({options.image_size} px): "
            "lower --image-size, or try --config auto"
        )
