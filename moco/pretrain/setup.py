"""Put pretraining together, and run it."""

import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torchvision.models.resnet import BasicBlock, Bottleneck

from common import dist
from common.errors import RunError, UsageError
from common.log import log_row
from common.options import Given
from moco.checkpoints.libraries import from_module
from moco.checkpoints.weights import Weights
from moco.config.pretrain import PretrainOptions
from moco.config.resolve import Facts, Settings
from moco.config.spec import CUSTOM
from moco.engine.loop import Loop
from moco.engine.objects import digest_of
from moco.engine.resume import log_derived, open_run
from moco.engine.run import Run
from moco.evaluate.encoder import Encoder
from moco.evaluate.features import Extractor
from moco.images.order import Order
from moco.images.transform import Transform, TransformFeed
from moco.methods.method import Method
from moco.models.backbones import build
from moco.pretrain import budget
from moco.pretrain.baselines import score_baselines
from moco.pretrain.memory import DeviceMemory
from moco.pretrain.monitor import KNN_QUERIES
from moco.pretrain.patches import look_at_patches
from moco.pretrain.refining.task import refine
from moco.pretrain.settings import decide, facts_for, method_class, request_for, warnings_about
from moco.pretrain.task import Pretraining
from moco.pretrain.teacher import TeacherFeatures, teacher_features, training_images
from moco.samples.data import Data, describe_data
from moco.samples.split import check_recorded, check_score, divide, has_classes, own_split
from moco.samples.table import Samples

_HASHED_A_SECOND = 20  # images for each second of --time


def pretrain(
    given: Given,
    samples: Samples | None = None,
    *,
    backbone: nn.Module | None = None,
    transform: Transform | None = None,
    own_method: type[Method] | None = None,
    teacher_module: nn.Module | None = None,
) -> dict[str, Any]:
    own_teacher = None if teacher_module is None else from_module(teacher_module)
    request = request_for(
        given if backbone is None else given.with_typed(arch=CUSTOM),
        own_method,
        own_teacher,
        own_samples=samples,
        own_transform=transform is not None,
        objects=digest_of(backbone, transform),
    )
    memory = DeviceMemory(backbone, partial(method_class, own=own_method))

    def new_settings(data: Data) -> Settings[Any]:
        return decide(request.given, request.weights, facts_for(request, data, memory), own_method)

    with open_run(request, new_settings) as run, closing(run):
        method_type = method_class(vars(run.options), own_method)
        shortage = memory.advice(run.options)
        warnings = [*check_recipe(method_type, run.options, facts_for(request, run.data, memory)), shortage]
        memory.check(run.options)
        describe_data(run.data, run.settings)
        log_derived(run.settings)
        for warning in filter(None, [*warnings_about(request.given, run.settings), *warnings]):
            dist.rank_zero_warn(warning)

        if method_type.has_stages:
            _divide(run)
            method = build_method(method_type, run.settings, None if run.resumed else request.weights)
            return look_at_patches(run, refine(run, request, method), backbone)

        teacher = None
        if request.teacher is not None:
            seeing = {"image_size": run.options.teacher_size, "fit": run.options.fit, "centre_crop": 1.0}
            like_the_run = {"resample": run.options.resample, "crop_rounding": run.options.crop_rounding}
            teacher = Encoder.beside(run.settings, request.teacher, **seeing, **like_the_run)
        budget.fit_images(run, teacher)
        images = training_images(run.data, run.options.train_images)
        targets = teacher_features(teacher, run.data, images, dry_run=run.options.dry_run) if teacher else None

        options = run.options
        method = build_method(method_type, run.settings, None if run.resumed else request.weights, backbone, targets)
        order = Order(images, options.batch_size, options.seed, drop_last=True)
        run.schedule(order.steps_per_epoch)
        if not options.dry_run and (options.knn_freq or request.weights or teacher):
            _divide(run)

        sizes = [plan.size for plan in method.view_plans(options)]
        opened_feed = run.data.feed(run.settings, reused=True, parts=options.micro_batches, sizes=sizes)
        with _explaining(shortage), opened_feed as feed:
            extractor = Extractor(feed, run.skipped, options.batch_size // options.micro_batches)
            views = feed if transform is None else TransformFeed(feed, transform, options.workers)
            task = Pretraining(run, method, order=order, feed=views, extractor=extractor, teacher=targets)
            if options.dry_run:
                budget.log_estimate(task, feed, memory, run.total_steps)
                return Loop(task, run).train()
            score_baselines(run, request.weights, teacher, backbone)
            run.release(request)
            if options.seconds and options.steps is None:
                run.open()
                run.record(steps=budget.fit_steps(task, options.seconds, request.given.at))
            return look_at_patches(run, Loop(task, run).train(), backbone)


def check_recipe(method: type[Method], options: PretrainOptions, facts: Facts) -> Iterator[str]:
    """Raises for a recipe that can't run on these images and devices, and yields warnings."""
    or_auto = "" if options.auto else ", or try --config auto"
    if (images := min(facts.images, options.train_images or facts.images)) < options.batch_size:
        raise UsageError(
            f"{images:,} training images can't fill one batch of {options.batch_size}: lower --batch-size{or_auto}"
        )
    yield from method.check(options, images, facts.devices)
    if facts.weights_size and 2 * options.image_size <= min(facts.weights_size, facts.side):
        yield (
            f"the views ({options.image_size} px) are far smaller than the images and than what the weights were "
            f"trained on ({facts.weights_size} px), which costs accuracy: prefer fewer steps to a low --image-size"
        )
    if 2 * facts.side < options.image_size and not facts.weights_size:
        yield (
            f"the images (about {facts.side} px) are far smaller than the views ({options.image_size} px): "
            f"lower --image-size{or_auto}"
        )


def build_method(
    method_type: type[Method],
    settings: Settings[PretrainOptions],
    weights: Weights | None = None,
    custom: nn.Module | None = None,
    teacher: TeacherFeatures | None = None,
) -> Method:
    options, spec = settings.options, settings.spec

    def new_encoder(*, num_classes: int) -> nn.Module:
        network: Any = build(spec, num_classes, custom)
        if method_type.zero_init_residual and spec.arch != CUSTOM:
            for block in network.modules():
                if isinstance(block, BasicBlock | Bottleneck):
                    nn.init.zeros_((block.bn3 if isinstance(block, Bottleneck) else block.bn2).weight)
        if options.stop_grad_conv1 and "_conv" not in spec.arch:  # as in moco-v3, a stem of convolutions learns
            network.patch_embed.requires_grad_(False)
        if weights is not None:
            count = weights.load_into(network, spec)
            log_row("weights", f"all {count} tensors of the backbone from {weights.path}; the head starts anew")
        return network

    torch.manual_seed(options.seed)
    method = method_type(options, new_encoder)
    if teacher is not None:
        method.take_teacher(teacher.bank)
    trained = sum(parameter.numel() for parameter in method.parameters() if parameter.requires_grad)
    name = f"{spec.arch}, small stem" if spec.stem == "small" else spec.arch
    first, *notes = method.describe()
    log_row("model", f"{name}, {trained / 1e6:.1f} M parameters, {spec.image_size} px; {first}")
    for note in notes:
        log_row("", note)
    return method


def _divide(run: Run) -> None:
    """For the kNN checks and the verdict, of which only the images are read. Pretraining never stops for its split."""
    if run.samples.is_divided or not has_classes(run.samples):
        return
    if run.samples.warnings:
        log_row("kNN", "nothing is scored, as the labels are in doubt")
        return
    affordable = int(_HASHED_A_SECOND * run.options.seconds) if run.options.seconds else sys.maxsize
    try:
        check_recorded(run.lineage.backbone_seen, is_assumed=run.options.unseen)
        samples, _ = divide(
            run.samples,
            run.data.decoder(run.settings),
            run.lineage.backbone_seen,
            most_teaching=min(run.options.knn_images, affordable),
            most_scoring=min(KNN_QUERIES, affordable),
            max_skipped=run.options.max_skipped,
        )
        check_score(samples)
    except (RunError, UsageError) as why:
        log_row("kNN", f"no checks, as {why}")
        return
    run.samples = samples
    if not len(own_split(run.samples)[1]):
        log_row("kNN", f"no labelled validation split: {len(run.samples.scoring):,} training images are held out")


@contextmanager
def _explaining(shortage: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        if shortage:
            raise RunError(f"out of memory: {shortage}") from None
        raise
