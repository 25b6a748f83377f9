"""Put the probe together, and run it."""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from common import dist
from common.errors import UsageError
from common.log import log_row
from common.options import Given, flag, read_config
from moco.checkpoints.format import LINCLS, Checkpoint
from moco.checkpoints.weights import load_weights
from moco.config.lincls import LOGISTIC, SGD_FLAGS, LinclsOptions
from moco.config.options import CUSTOM, RECIPES
from moco.config.resolve import Derived, Facts, Resolved
from moco.config.schedules import half_cosine, lr_factor
from moco.engine.loop import Loop
from moco.engine.resume import Request, Start, load_resumed, start_run
from moco.engine.run import Run
from moco.evaluate.features import Extractor
from moco.images.order import Order
from moco.images.routing import open_feed
from moco.lincls import baselines
from moco.lincls.division import Division, check_labels, divide, own_split, taught_the_backbone
from moco.lincls.rescore import rescore
from moco.lincls.solved import solve_probe
from moco.lincls.task import REFERENCE_LR, Probing
from moco.models.backbones import Architecture
from moco.samples.data import Data, describe_data, open_data
from moco.samples.table import Samples


def lincls(given: Given, samples: Samples | None = None, backbone: nn.Module | None = None) -> dict[str, Any]:
    request = _request_for(given if backbone is None else given.with_typed(arch=CUSTOM))
    if given.settings.get("evaluate"):
        return rescore(request, samples, backbone)
    summary, options, division = _probe(request, samples, backbone, None)

    def probe_another(settings: dict[str, Any]) -> dict[str, Any]:
        return _probe(_request_for(Given(settings)), samples, backbone, division)[0]

    if options.baselines and summary.get("finished"):
        return baselines.compare(summary, options, probe_another)
    return summary


def _probe(
    request: Request[LinclsOptions], samples: Samples | None, backbone: nn.Module | None, division: Division | None
) -> tuple[dict[str, Any], LinclsOptions, Division]:
    """A baseline gets the `division` of the probe that it is compared with."""
    asked = request.to_open(samples)
    data = open_data(asked, samples)
    check_labels(data.samples, asked)
    if asked.batch_size % dist.world_size():
        raise UsageError(f"--batch-size {asked.batch_size} can't be shared equally by {dist.world_size()} devices")

    with start_run(request, data.samples, data.facts) as start:
        options, source = start.resolved.options, start.checkpoint or request.weights
        if start.checkpoint is None and options.start_epoch >= options.epochs:
            raise UsageError(f"--start-epoch {options.start_epoch} leaves nothing of --epochs {options.epochs}")
        network = _network(options, source, data.samples, backbone, with_head=start.checkpoint is not None)
        describe_data(data, options, with_knn=False)
        log_row("weights", str(request.weights.path) if request.weights else options.pretrained or options.resume)
        for warning in _doubts(start.resolved, request) if division is None else ():
            dist.rank_zero_warn(warning)
        division = _division(start, request.weights, data, division)
        order = _order(division.train, options)
        run = Run(start, data.samples.source, 1 if options.solver == LOGISTIC else order.steps_per_epoch)
        with open_feed(data, options, reused=not options.cache_features) as feed:
            extractor = Extractor(feed, run.skipped, options.batch_size)
            if options.solver == LOGISTIC:
                return solve_probe(run, network, data.samples, division, extractor), options, division
            task = Probing(run, network, samples=data.samples, division=division, order=order, extractor=extractor)
            start.forget_tensors(request)
            return Loop(task, run).train(), options, division


def _division(start: Start[LinclsOptions], weights: Checkpoint | None, data: Data, shared: Division | None) -> Division:
    options, resumed = start.resolved.options, start.checkpoint
    if resumed is not None and resumed.taught is not None:
        return Division.restored(resumed)
    before = taught_the_backbone(weights)
    if shared is not None and resumed is None and not len(before.hashes):
        return shared
    division = divide(
        data, options, holds_out=options.solver != LOGISTIC, before=before, as_released=resumed is not None
    )
    if len(division.val) and not len(own_split(data.samples)[1]):
        log_row("", f"no labelled validation split: {len(division.val):,} training images are held out to score on")
    return division


def _derive(options: LinclsOptions, fixed: Mapping[str, Any], facts: Facts) -> dict[str, Derived]:
    wants_features = options.cache_features or "folds" in fixed
    if fixed.get("solver", LOGISTIC if wants_features and fixed.keys().isdisjoint(SGD_FLAGS) else None) == LOGISTIC:
        return {"solver": Derived(LOGISTIC), "cache_features": Derived(True)}
    return {}


def _doubts(resolved: Resolved[LinclsOptions], request: Request[LinclsOptions]) -> Iterator[str]:
    options, typed = resolved.options, request.given.typed
    unused = {*SGD_FLAGS} - {"batch_size"} if options.solver == LOGISTIC else {"folds"}
    for name in sorted(unused.intersection(typed)):
        yield f"{flag(name)} has no effect with --solver {options.solver}"
    weights, is_plain = request.weights, not (request.given.recipe or options.cache_features or options.finetune)
    if weights and weights.has_v3_keys and is_plain and not request.resumed and ("lr" in typed or not weights.is_ours):
        yield "if this command is one of moco-v3's, add --config mocov3-defaults: there, --lr is scaled by batch / 256"


def _order(train: NDArray[np.int64], options: LinclsOptions) -> Order:
    """A short last batch is padded, except in fine-tuning, where the padding would enter BatchNorm's statistics."""
    devices = dist.world_size()
    each = len(train) // devices if options.finetune else -(-len(train) // devices)
    if options.finetune and min(each, options.batch_size // devices) < 2:
        raise UsageError("--finetune needs 2 or more images on each device: check --batch-size")
    return Order(train, min(options.batch_size, each * devices), options.seed, drop_last=options.finetune)


def _request_for(given: Given) -> Request[LinclsOptions]:
    settings = given.settings
    if not settings.get("pretrained") and not settings.get("resume"):
        raise UsageError("no backbone given: name a checkpoint or a run folder with --pretrained")
    weights = load_weights(settings["pretrained"], settings) if settings.get("pretrained") else None
    resumed = load_resumed(settings.get("resume"), LINCLS)
    if weights and weights.path.exists():
        given = given.with_typed(pretrained=os.path.abspath(weights.path))
    if resumed and not resumed.is_ours and "lr" not in settings and not settings.get("evaluate"):
        given = _with_its_schedule(given, resumed)
    return Request(LINCLS, LinclsOptions, given, weights, resumed, _derive)


def _with_its_schedule(given: Given, probe: Checkpoint) -> Given:
    """Another program's probe holds no settings, but its optimizer has the learning rate of its last epoch.

    The reference's steps leave a round number there, and moco-v3's cosine does not.
    """
    last_lr, epoch = probe.last_lr or REFERENCE_LR, max(0, probe.state(1)["step"] - 1)
    if math.isclose(last_lr, float(f"{last_lr:.4g}")):
        milestones = given.settings.get("schedule", LinclsOptions.schedule)
        lr = last_lr / lr_factor(epoch, LinclsOptions.epochs, cos=False, milestones=milestones)
    else:
        given = replace(
            given, recipe=read_config(LinclsOptions, RECIPES / "mocov3-defaults-lincls.yaml") | dict(given.recipe)
        )
        lr = last_lr / max(1e-9, half_cosine(epoch / given.settings["epochs"]))
    if (lr := float(f"{lr:.4g}")) != REFERENCE_LR:
        dist.rank_zero_warn(
            f"{probe.path} holds no settings, and its optimizer suggests --lr {lr:g}: to be sure, give the flags "
            "that it began with, and --config mocov3-defaults if it is moco-v3's"
        )
    return given.with_typed(lr=lr, scale_lr=False)


def _network(
    options: LinclsOptions, source: Checkpoint | None, samples: Samples, custom: nn.Module | None, *, with_head: bool
) -> nn.Module:
    outputs = len(samples.outputs)
    if source is not None and with_head:  # the reference's head has 1000 outputs, whatever the data
        outputs = len(source.head[0])
        if outputs < len(samples.classes) and not source.is_ours:
            raise UsageError(f"{source.path} tells {outputs} classes apart, but the data has {len(samples.classes)}")
    torch.manual_seed(options.seed)
    network = Architecture.of(options, custom).build(outputs)
    if source is not None and with_head:
        source.load_model(network, options)
    elif source is not None:
        source.load_backbone(network, options)
    torch.manual_seed(options.seed)  # the heads start alike, whatever the backbone drew
    return network
