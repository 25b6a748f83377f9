"""Put pretraining together, and run it."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import torch
from torch import nn
from torchvision.models.resnet import BasicBlock, Bottleneck

from common import dist
from common.errors import RunError, UsageError
from common.log import log_row
from common.options import Given
from common.seeded import sample
from moco.checkpoints.format import Checkpoint
from moco.config.options import CUSTOM
from moco.config.resolve import Facts
from moco.engine.loop import Loop
from moco.engine.resume import start_run
from moco.engine.run import Run
from moco.evaluate.encoder import Encoder
from moco.evaluate.features import Extractor
from moco.images.order import Order
from moco.images.routing import open_feed
from moco.images.transform import Transform, TransformFeed
from moco.methods.method import Method
from moco.methods.table import METHODS, PretrainOptions
from moco.models.backbones import Architecture
from moco.pretrain import budget
from moco.pretrain.memory import DeviceMemory
from moco.pretrain.rivals import score_rivals
from moco.pretrain.settings import facts_for, forgotten_defaults, request_for, unused_flags
from moco.pretrain.task import Pretraining
from moco.pretrain.teacher import TeacherFeatures, teacher_features
from moco.samples.data import describe_data, open_data
from moco.samples.table import Samples


def pretrain(
    given: Given, samples: Samples | None = None, backbone: nn.Module | None = None, transform: Transform | None = None
) -> dict[str, Any]:
    request, teacher_weights = request_for(given if backbone is None else given.with_typed(arch=CUSTOM))
    asked = request.to_open(samples)
    if not asked.auto:  # fails before the data is listed, which can take minutes
        Architecture.of(asked, backbone)
    if asked.own_transform and transform is None:
        raise UsageError("this run has a transform of your own: use it from Python, and pass that as `transform`")
    data, memory = open_data(asked, samples), DeviceMemory(backbone)
    facts = facts_for(request, teacher_weights, data, memory)

    with start_run(request, data.samples, facts) as start:
        start, options = start.with_teacher(teacher_weights), start.resolved.options
        warnings = [*unused_flags(start.resolved), *forgotten_defaults(start.resolved), *check_recipe(options, facts)]
        if start.lineage.fine_tuning is not None and data.samples.labelled:
            warnings.append("these weights come from a fine-tuning: if these images taught it, the kNN checks flatter")
        shortage = memory.advice(options)
        memory.check(options)
        describe_data(data, options)
        for warning in filter(None, [*warnings, shortage]):
            dist.rank_zero_warn(warning)
        whole = {"image_size": options.teacher_size, "centre_crop": 1.0}
        teacher = Encoder.beside(options, teacher_weights, **whole) if teacher_weights else None
        start = budget.fit_images(start, teacher, data)
        options = start.resolved.options
        images = sample(data.samples.train, options.train_images or facts.images, "train")
        targets = teacher_features(teacher, data, images, dry_run=options.dry_run) if teacher else None
        method = build_method(options, None if start.checkpoint else request.weights, backbone, targets)
        order = Order(images, options.batch_size, options.seed, drop_last=True)
        run = Run(start, data.samples.source, order.steps_per_epoch)
        sizes = [plan.size for plan in method.view_plans(options)]
        with _explaining(shortage), open_feed(data, options, parts=options.micro_batches, sizes=sizes) as feed:
            extractor = Extractor(feed, run.skipped, options.batch_size // options.micro_batches)
            views = feed if transform is None else TransformFeed(feed, transform, options.workers)
            task = Pretraining(
                run, method, samples=data.samples, order=order, feed=views, extractor=extractor, teacher=targets
            )
            if options.dry_run:
                budget.log_estimate(task, feed, memory, run.total_steps)
                return Loop(task, run).train()
            score_rivals(run, data, request.weights, teacher, backbone)
            start.forget_tensors(request)
            if teacher_weights is not None:
                teacher_weights.forget_tensors()
            with closing(run):
                if options.seconds and not options.steps:
                    run.open()
                    run.fix_steps(budget.fit_steps(task, options.seconds, request.given.at))
                return Loop(task, run).train()


def check_recipe(options: PretrainOptions, facts: Facts) -> Iterator[str]:
    """Raises for a recipe that can't run on these images and devices, and yields warnings."""
    or_auto = "" if options.auto else ", or try --config auto"
    if (images := min(facts.images, options.train_images or facts.images)) < options.batch_size:
        raise UsageError(
            f"{images:,} training images can't fill one batch of {options.batch_size}: lower --batch-size{or_auto}"
        )
    yield from METHODS[options.method].load().check(options, images, facts.devices)
    if options.freeze_bn and not (facts.weights_size or options.resume):
        yield "--freeze-bn keeps the statistics of trained weights, and there are none: give --init-from"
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
    options: PretrainOptions, weights: Checkpoint | None, custom: nn.Module | None, teacher: TeacherFeatures | None
) -> Method:
    method_class, architecture = METHODS[options.method].load(), Architecture.of(options, custom)

    def new_encoder(*, num_classes: int) -> nn.Module:
        network: Any = architecture.build(num_classes)
        if method_class.zero_init_residual and options.arch != CUSTOM:
            for block in network.modules():
                if isinstance(block, BasicBlock | Bottleneck):
                    nn.init.zeros_((block.bn3 if isinstance(block, Bottleneck) else block.bn2).weight)
        if options.stop_grad_conv1 and "_conv" not in options.arch:  # as in moco-v3, a stem of convolutions learns
            network.patch_embed.requires_grad_(False)
        if weights is not None:
            count = weights.load_backbone(network, options)
            log_row("weights", f"all {count} tensors of the backbone from {weights.path}; the head starts anew")
        return network

    torch.manual_seed(options.seed)
    method = method_class(options, new_encoder)
    if teacher is not None:
        images = teacher.readable(options.teacher_bank)
        method.take_teacher(teacher[images], torch.from_numpy(images))
    trained = sum(parameter.numel() for parameter in method.parameters() if parameter.requires_grad)
    name = f"{options.arch}, small stem" if options.stem == "small" else options.arch
    first, *notes = method.describe()
    log_row("model", f"{name}, {trained / 1e6:.1f} M parameters, {options.image_size} px; {first}")
    for note in notes:
        log_row("", note)
    return method


@contextmanager
def _explaining(shortage: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        if shortage:
            raise RunError(f"out of memory: {shortage}") from None
        raise
