"""Put the probe together, and run it."""

import math
import os
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from common import dist
from common.errors import UsageError
from common.log import log_row
from common.options import Given
from moco.checkpoints.format import LINCLS, Checkpoint
from moco.checkpoints.importers import head_in
from moco.checkpoints.migration import RECIPES
from moco.checkpoints.named import load_weights
from moco.checkpoints.weights import Weights, load_exactly
from moco.config.lincls import LOGISTIC, SGD_FLAGS, LinclsOptions
from moco.config.options import refuse_idle
from moco.config.resolve import resolve
from moco.config.schedules import half_cosine, lr_factor
from moco.config.spec import CROP, CROP_PHOTOS, CUSTOM, PAD, SQUASH
from moco.engine.loop import Loop
from moco.engine.objects import digest_of
from moco.engine.request import Request, load_resumed
from moco.engine.resume import open_run
from moco.engine.run import Run
from moco.evaluate.features import Extractor
from moco.images.order import Order
from moco.lincls import baselines
from moco.lincls.rescore import rescore
from moco.lincls.segmenting import probe_masks, wants_masks
from moco.lincls.solved import solve_probe
from moco.lincls.task import REFERENCE_LR, Probing
from moco.models.backbones import build
from moco.samples.data import describe_data
from moco.samples.seen import Seen
from moco.samples.split import (
    WithoutValidation,
    check_labels,
    check_recorded,
    check_score,
    divide,
    own_split,
    undivided,
)
from moco.samples.table import Samples


def lincls(given: Given, samples: Samples | None = None, backbone: nn.Module | None = None) -> dict[str, Any]:
    request = _request_for(given if backbone is None else given.with_typed(arch=CUSTOM), samples)
    request = replace(request, objects=digest_of(backbone, None))
    if given.settings.get("evaluate"):
        refuse_idle(given.typed, {"baselines": "with -e: score each baseline's own folder"})
        return rescore(request, backbone)
    summary, run = _probe(request, backbone)
    if not (run.options.baselines and summary.get("finished")):
        return summary

    def probe_another(settings: dict[str, Any]) -> dict[str, Any]:
        return _probe(_request_for(Given(settings), undivided(run.samples)), backbone, is_baseline=True)[0]

    return baselines.compare(summary, run.options, probe_another)


def _probe(request: Request, backbone: nn.Module | None, *, is_baseline: bool = False) -> tuple[dict[str, Any], Run]:
    with open_run(request, lambda data: resolve(LinclsOptions, request.given, request.weights, data.facts)) as run:
        options: LinclsOptions = run.options
        if wants_masks(run.samples, options):
            return probe_masks(run, request, backbone, is_baseline=is_baseline), run
        if run.resumed is None:
            if not is_baseline:
                _check_flags(options, request)
            check_labels(run.samples, options.data)
        if options.batch_size % dist.world_size():
            raise UsageError(
                f"--batch-size {options.batch_size} can't be shared equally by {dist.world_size()} devices"
            )
        if run.resumed is None and options.start_epoch >= options.epochs:
            raise UsageError(f"--start-epoch {options.start_epoch} leaves nothing of --epochs {options.epochs}")
        network = _network(run, request.weights, backbone)
        source = run.resumed.trained if run.resumed else request.weights
        metric = source.metric if source and not options.finetune else None
        describe_data(run.data, run.settings)
        log_row("weights", str(request.weights.path) if request.weights else options.pretrained or options.resume)
        if request.weights and request.weights.spec.fit in (PAD, SQUASH) and options.fit == CROP:
            log_row("", f"images are cropped, where these weights saw all of them: --fit {request.weights.spec.fit}")

        seen = _divide(run)
        if options.finetune:
            run.lineage = run.lineage._replace(backbone_seen=seen)
        with run.data.feed(run.settings, reused=not options.cache_features) as feed:
            extractor = Extractor(feed, run.skipped, options.batch_size)
            if options.solver == LOGISTIC:
                run.schedule(steps_per_epoch=1)
                return solve_probe(run, network, metric, seen, extractor), run
            order = _order(run.samples.teaching, options)
            run.schedule(order.steps_per_epoch)
            task = Probing(run, network, metric, seen=seen, order=order, extractor=extractor)
            run.release(request)
            return Loop(task, run).train(), run


def _divide(run: Run) -> Seen:
    """Returns all that will have taught the probe. One that goes on under a new split has been taught already."""
    recorded = run.resumed.trained.seen if run.resumed else None
    if run.samples.is_divided and recorded:
        return recorded
    otherwise = WithoutValidation.FOLDS if run.options.solver == LOGISTIC else WithoutValidation.HOLD_OUT
    before = recorded or run.lineage.backbone_seen
    check_recorded(before, is_assumed=run.options.unseen or run.resumed is not None)
    decoder = run.data.decoder(run.settings)
    run.samples, seen = divide(run.samples, decoder, before, otherwise, max_skipped=run.options.max_skipped)
    check_score(run.samples, otherwise)
    if len(run.samples.scoring) and not len(own_split(run.samples)[1]):
        log_row(
            "", f"no labelled validation split: {len(run.samples.scoring):,} training images are held out to score on"
        )
    return seen


def _check_flags(options: LinclsOptions, request: Request) -> None:
    typed, weights = request.given.typed, request.weights
    refuse_idle(typed, options.idle())
    recipe = request.given.recipe
    if typed.get("finetune") and "lr" in recipe.keys() - typed.keys() and not recipe.get("finetune"):
        raise UsageError(f"the recipe's --lr {options.lr:g} is for a frozen backbone: give another, such as --lr 0.01")
    may_be_theirs = weights and weights.has_v3_keys and (options.multiprocessing_distributed or not weights.trained_on)
    is_settled = request.given.recipe or options.cache_features or options.finetune or "scale_lr" in typed
    if may_be_theirs and "lr" in typed and typed.get("batch_size") != 256 and not is_settled:
        raise UsageError(
            "moco-v3 scales --lr by batch / 256: if this is a command of theirs, add --config mocov3-defaults, "
            "and otherwise --no-scale-lr"
        )


def _order(train: NDArray[np.int64], options: LinclsOptions) -> Order:
    """A short last batch is padded, except in fine-tuning, where the padding would enter BatchNorm's statistics."""
    devices = dist.world_size()
    each = len(train) // devices if options.finetune else -(-len(train) // devices)
    if options.finetune and min(each, options.batch_size // devices) < 2:
        raise UsageError("--finetune needs 2 or more images on each device: check --batch-size")
    return Order(train, min(options.batch_size, each * devices), options.seed, drop_last=options.finetune)


def _request_for(given: Given, samples: Samples | None) -> Request:
    settings = given.settings
    if not settings.get("pretrained") and not settings.get("resume"):
        raise UsageError("no backbone given: name a checkpoint or a run folder with --pretrained")
    weights = load_weights(settings["pretrained"], settings) if settings.get("pretrained") else None
    resumed = load_resumed(settings.get("resume"), LINCLS)
    if weights and weights.path.exists():
        given = given.with_typed(pretrained=os.path.abspath(weights.path))
    if weights is None and resumed is None:
        given = given.with_implied(fit=CROP_PHOTOS)
    if resumed and resumed.lineage is None and not settings.get("evaluate"):
        given = given if "lr" in settings else _with_its_schedule(given, resumed)
        given = given.with_recipe(resumed.settings)
    given = _with_its_solver(given)
    return Request(LINCLS, given, lambda _: LinclsOptions, weights, resumed=resumed, own_samples=samples)


def _with_its_solver(given: Given) -> Given:
    settings = given.settings
    wants_features = settings.get("cache_features") or not settings.keys().isdisjoint(("folds", "unlabelled_images"))
    solver = settings.get("solver", LOGISTIC if wants_features and settings.keys().isdisjoint(SGD_FLAGS) else "sgd")
    given = given.with_implied(solver=solver)
    return given.with_implied(cache_features=True) if solver == LOGISTIC else given


def _with_its_schedule(given: Given, probe: Checkpoint) -> Given:
    """Another program's probe holds no settings, but its optimizer has the learning rate of its last epoch.

    The reference's steps leave a round number there, and moco-v3's cosine does not.
    """
    optimizer, epoch = probe.trained.optimizer, max(0, probe.epoch - 1)
    last_lr = float(optimizer["param_groups"][0]["lr"] if optimizer else 0) or REFERENCE_LR
    if math.isclose(last_lr, float(f"{last_lr:.4g}")):
        milestones = given.settings.get("schedule", LinclsOptions.schedule)
        lr = last_lr / lr_factor(epoch, LinclsOptions.epochs, cos=False, milestones=milestones)
    else:
        given = given.with_recipe(RECIPES.read(RECIPES.folder / "mocov3-defaults-lincls.yaml", [LinclsOptions]))
        lr = last_lr / max(1e-9, half_cosine(epoch / given.settings["epochs"]))
    if (lr := float(f"{lr:.4g}")) != REFERENCE_LR:
        dist.rank_zero_warn(
            f"{probe.path} holds no settings, and its optimizer suggests --lr {lr:g}: to be sure, give the flags "
            "that it began with, and --config mocov3-defaults if it is moco-v3's"
        )
    return given.with_typed(lr=lr, scale_lr=False)


def _network(run: Run, weights: Weights | None, custom: nn.Module | None) -> nn.Module:
    spec, resumed, outputs = run.settings.spec, run.resumed, len(run.samples.outputs)
    if resumed is not None:  # the reference's head has 1000 outputs, whatever the data
        outputs = len(head_in(resumed.trained.model)[1])
        if outputs < (classes := len(run.samples.classes)):
            raise UsageError(f"{resumed.path} tells {outputs} classes apart, but the data has {classes}")
    torch.manual_seed(run.options.seed)
    network = build(spec, outputs, custom, is_drawn=not (resumed or weights))
    if resumed is not None:
        load_exactly(network, resumed.trained.model, resumed.path, "these settings", holds=resumed.spec.arch)
    elif weights is not None:
        weights.load_into(network, spec)
    torch.manual_seed(run.options.seed)  # the heads start alike, whatever the backbone drew
    return network
