"""Put the probe together, and run it."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import nn

from common import dist, run_folder
from common.errors import UsageError
from common.log import log_row
from common.options import Given
from moco.checkpoints import files
from moco.checkpoints.format import LINCLS, Checkpoint
from moco.checkpoints.weights import load_weights
from moco.config.lincls import LinclsOptions
from moco.config.options import CUSTOM
from moco.data.account import describe_data, labelled_images, open_data
from moco.data.dataset import Dataset, sample
from moco.data.order import Order
from moco.data.routing import open_feed
from moco.data.skipped import Skipped
from moco.engine.loop import Loop
from moco.engine.resume import Request, load_resumed, start_run
from moco.engine.run import Run
from moco.evaluate import scores
from moco.evaluate.features import Extractor
from moco.evaluate.knn import knn_top1
from moco.lincls import baselines
from moco.lincls.task import REFERENCE_LR, Probing, describe, describe_in_full
from moco.models.backbones import Architecture, place
from moco.models.heads import get_head, without_head


def lincls(given: Given, dataset: Dataset | None = None, backbone: nn.Module | None = None) -> dict[str, Any]:
    summary, options = _probe(given, dataset, backbone)
    if options.baselines and summary.get("finished"):
        summary = baselines.compare(summary, options, lambda settings: _probe(Given(settings), dataset, backbone)[0])
    return summary


def _probe(given: Given, dataset: Dataset | None, backbone: nn.Module | None) -> tuple[dict[str, Any], LinclsOptions]:
    request = _request_for(given if backbone is None else given.with_typed(arch=CUSTOM))
    if given.settings.get("evaluate"):
        return _evaluate(request, dataset, backbone)
    asked = request.to_open(dataset)
    data = open_data(asked, dataset)
    labelled = labelled_images(data, asked)
    if asked.batch_size % dist.world_size():
        raise UsageError(f"--batch-size {asked.batch_size} can't be shared equally by {dist.world_size()} devices")

    with start_run(request, data.dataset, data.facts) as start:
        options, source = start.resolved.options, start.checkpoint or request.weights
        network = _network(options, source, data.dataset, backbone, with_head=start.checkpoint is not None)
        describe_data(data, options)
        log_row("weights", str(request.weights.path) if request.weights else options.pretrained or options.resume)
        order = _order(labelled.train, options)
        run = Run(start, data.dataset.source, order.steps_per_epoch)
        with open_feed(data, options, reused=not options.cache_features) as feed:
            extractor = Extractor(feed, run.skipped, options.batch_size)
            task = Probing(run, network, dataset=data.dataset, order=order, extractor=extractor)
            return Loop(task, run).train(), options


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
    weights = load_weights(settings["pretrained"]) if settings.get("pretrained") else None
    resumed = load_resumed(settings.get("resume"), LINCLS)
    built_in = settings.keys() & {"stem", "vit_heads"}
    if weights and weights.is_ours and any(settings[name] != weights.settings[name] for name in built_in):
        raise UsageError(f"{weights.path} has its own --stem and --vit-heads: leave those flags out")
    if weights and weights.path.exists():
        given = given.with_typed(pretrained=os.path.abspath(weights.path))
    if resumed and not resumed.is_ours and "lr" not in settings:
        given = given.with_typed(lr=REFERENCE_LR)  # its one head was trained by the reference, whose default this is
    return Request(LINCLS, LinclsOptions, given, weights, resumed)


def _only_to_score(request: Request[LinclsOptions]) -> Request[LinclsOptions]:
    """Nothing is trained, so no setting can be at odds with a resumed probe's: it counts as mere weights."""
    use_resumed = request.resumed and (request.resumed.is_ours or not request.weights)
    return replace(request, weights=request.resumed if use_resumed else request.weights, resumed=None)


def _network(
    options: LinclsOptions, source: Checkpoint | None, dataset: Dataset, custom: nn.Module | None, *, with_head: bool
) -> nn.Module:
    outputs = len(dataset.classes)
    if source is not None and with_head:  # the reference's head has 1000 outputs, whatever the data
        outputs = len(source.head[0])
        if outputs < len(dataset.classes) and not source.is_ours:
            raise UsageError(f"{source.path} tells {outputs} classes apart, but the data has {len(dataset.classes)}")
    torch.manual_seed(options.seed)
    network = Architecture.of(options, custom).build(outputs)
    if source is not None and with_head:
        source.load_model(network)
    elif source is not None:
        source.load_backbone(network, options.arch)
    torch.manual_seed(options.seed)  # the heads start alike, whatever the backbone drew
    return network


def _evaluate(
    request: Request[LinclsOptions], dataset: Dataset | None, custom: nn.Module | None
) -> tuple[dict[str, Any], LinclsOptions]:
    """-e: score the probe that --resume or --pretrained names, or the one that the same command trained."""
    options, weights = _only_to_score(request).resolve().options, request.weights
    data = open_data(options, dataset)
    dataset, labelled = data.dataset, labelled_images(data, options)
    trained = request.resumed or (weights if weights and weights.kind == LINCLS else None)
    if trained is None:
        folder = request.folder(dataset.name)
        if not dist.from_rank_zero(lambda: files.is_run_folder(folder), "to find the probe"):
            raise UsageError(
                f"-e needs a trained probe, and {options.pretrained} is only a backbone: train one first, or "
                "give --resume"
            )
        trained = load_resumed(str(folder), LINCLS)
        assert trained is not None
    options = replace(
        options, value_range=options.value_range or trained.settings.get("value_range") or data.survey.value_range
    )
    network = _network(options, trained, dataset, custom, with_head=True)
    known = trained.lineage.data.classes if trained.is_ours else list(dataset.classes)
    if unknown := [name for name in dataset.classes if name not in known]:
        raise UsageError(f"{trained.path} was not trained on the class {unknown[0]!r}")

    # Data without splits that the probe has never seen is all for scoring.
    is_new = not trained.is_ours or trained.lineage.data.fingerprint != dataset.fingerprint
    whole = is_new and labelled.val_name == "held out"
    scored = np.union1d(labelled.train, labelled.val) if whole else labelled.val
    log_row(
        "data", f"{options.data or dataset.name}: {len(scored):,} images to score, in {len(dataset.classes):,} classes"
    )
    log_row("probe", str(trained.path))
    if options.dry_run:
        return {}, options
    with open_feed(data, options, reused=False) as feed:
        place(network, feed.precision)
        extractor = Extractor(feed, Skipped(dataset.source, options.max_skipped), options.batch_size)
        backbone, head = without_head(network), get_head(network)
        val = extractor.extract(backbone, scored, "validation")
        extractor.skipped.check()
        # The data's classes are matched to the head's outputs by name.
        outputs = torch.tensor([known.index(name) for name in dataset.classes], device=dist.device())
        labels = outputs[val.labels(dataset)]
        logits = F.linear(val.values, head.weight.detach(), head.bias.detach())
        summary: dict[str, Any] = {
            "top5": None,
            "knn_top1": None,
            "classes": len(dataset.classes),
            "val_images": len(labels),
        }
        summary |= scores.accuracies(logits, labels, len(known)) | scores.by_class(logits, labels, known)
        if options.knn_images and not whole:
            bank = extractor.extract(backbone, sample(labelled.train, options.knn_images, "kNN"), "training images")
            summary["knn_top1"] = knn_top1(bank, val, dataset, options.knn_k, options.knn_t)
    dist.rank_zero_info(f"{describe(summary)}\n{describe_in_full(summary)}")
    if options.output_dir is not None and dist.rank() == 0 and not files.is_run_folder(Path(options.output_dir)):
        with run_folder.locked(Path(options.output_dir)):
            run_folder.write_summary(Path(options.output_dir), summary)
    return summary, options
