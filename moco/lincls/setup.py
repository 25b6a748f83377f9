"""`main_lincls.py`: put the probe together, and run it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import nn

from common import dist, hardware, run_folder
from common.errors import UsageError
from moco.checkpoints import checkpoint
from moco.checkpoints.checkpoint import LINCLS, Checkpoint
from moco.checkpoints.weights import encoder_settings, load_weights
from moco.commands.frame import run_command
from moco.config.lincls import LinclsOptions
from moco.config.options import ENCODER_SETTINGS
from moco.data.dataset import Dataset, sample
from moco.data.opening import Data, describe_data, labelled_images, open_data, open_feed, say
from moco.data.order import Order
from moco.data.skipped import Skipped
from moco.engine import resume
from moco.engine.executor import place
from moco.engine.loop import Loop
from moco.engine.run import Run
from moco.evaluate import scores
from moco.evaluate.features import Extractor
from moco.evaluate.knn import knn_top1
from moco.lincls import baselines
from moco.lincls.task import REFERENCE_RATE, Probing, describe, describe_in_full
from moco.models.backbones import CUSTOM, HEAD_NAMES, head_name, without_head


def main(argv: Sequence[str] | None = None, prog: str | None = None) -> int:
    about = "Evaluate a pretrained backbone with a linear classifier."
    return run_command(lincls, LinclsOptions, argv, prog, about)


def lincls(
    given: Mapping[str, Any], dataset: Dataset | None = None, backbone: nn.Module | None = None
) -> dict[str, Any]:
    summary, options = _probe(given, dataset, backbone)
    if options.baselines and summary.get("finished"):
        summary = baselines.compare(summary, options, lambda settings: _probe(settings, dataset, backbone)[0])
    return summary


def _probe(
    given: Mapping[str, Any], dataset: Dataset | None, backbone: nn.Module | None
) -> tuple[dict[str, Any], LinclsOptions]:
    options, weights, resumed = _resolve(given, backbone)
    data = open_data(options, dataset)
    labelled = labelled_images(data, options)
    if options.evaluate:
        return _evaluate(options, data, weights, resumed, backbone), options
    if options.batch_size % dist.world_size():
        raise UsageError(f"--batch-size {options.batch_size} can't be shared equally by {dist.world_size()} devices")

    def derive(asked: LinclsOptions) -> LinclsOptions:
        return replace(asked, value_range=data.survey.value_range)

    open_names = ["value_range"] * (options.value_range is None)
    folder = resume.choose_folder(LINCLS, options, data.dataset, resumed, weights, resume.beyond_defaults(options))
    with resume.start_run(LINCLS, folder, options, data.dataset, resumed, weights, derive, open_names) as start:
        options, source = start.options, start.checkpoint or weights
        network = _network(options, source, data.dataset, backbone, with_head=start.checkpoint is not None)
        describe_data(data, options)
        say("weights", str(weights.path) if weights else options.pretrained or options.resume)
        order = _order(labelled.train, options)
        run = Run(start, order.steps_per_epoch)
        skipped = Skipped(data.dataset.source, options.max_skipped, run.state.skipped)
        with open_feed(data, options, reused=not options.cache_features) as feed:
            extractor = Extractor(
                feed, skipped, options.batch_size, hardware.choose_precision(options.precision, dist.device())
            )
            return Loop(Probing(run, network, data.dataset, order, extractor), run, skipped).train(), options


def _order(train: NDArray[np.int64], options: LinclsOptions) -> Order:
    """A short last batch is padded, except in fine-tuning, where the padding would enter BatchNorm's statistics."""
    devices = dist.world_size()
    each = len(train) // devices if options.finetune else -(-len(train) // devices)
    if options.finetune and min(each, options.batch_size // devices) < 2:
        raise UsageError("--finetune needs 2 or more images on each device: check --batch-size")
    return Order(train, min(options.batch_size, each * devices), options.seed, drop_last=options.finetune)


def _resolve(
    given: Mapping[str, Any], backbone: nn.Module | None
) -> tuple[LinclsOptions, Checkpoint | None, Checkpoint | None]:
    """The options, the pretrained weights, and the probe to resume."""
    if not given.get("pretrained") and not given.get("resume"):
        raise UsageError("no backbone given: name a checkpoint or a run folder with --pretrained")
    weights = load_weights(given["pretrained"]) if given.get("pretrained") else None
    resumed = resume.load_resumed(given["resume"], LINCLS) if given.get("resume") else None
    settings = {name: value for name, value in given.items() if value is not None}
    if weights is not None:
        inherited = encoder_settings(weights) | {"data": weights.settings.get("data")}
        if weights.is_ours and any(
            settings.get(name, inherited.get(name)) != inherited.get(name) for name in ("stem", "vit_heads")
        ):
            raise UsageError(f"{weights.path} has its own --stem and --vit-heads: leave those flags out")
        settings = inherited | settings if resumed is None or not resumed.is_ours else settings
        settings["pretrained"] = os.path.abspath(weights.path) if weights.path.exists() else given["pretrained"]
    if backbone is not None:
        settings["arch"] = CUSTOM
    if given.get("evaluate"):  # nothing is trained, so no setting can be at odds with the checkpoint's
        stored = resumed.settings if resumed else {}
        settings = {name: stored[name] for name in (*ENCODER_SETTINGS, "data") if name in stored} | settings
    else:
        settings = resume.settings_of(LinclsOptions, resumed, settings)
    if resumed is not None and not resumed.is_ours and settings.get("lr") is None:
        settings["lr"] = REFERENCE_RATE  # its one head was trained by the reference, whose default this is
    return LinclsOptions(**settings), weights, resumed


def _network(
    options: LinclsOptions, source: Checkpoint | None, dataset: Dataset, custom: nn.Module | None, *, with_head: bool
) -> nn.Module:
    outputs = len(dataset.classes)
    if source is not None and with_head:  # the reference's head has 1000 outputs, whatever the data
        outputs = next(len(source.weights[f"{name}.bias"]) for name in HEAD_NAMES if f"{name}.bias" in source.weights)
        if outputs < len(dataset.classes) and not source.is_ours:
            raise UsageError(f"{source.path} tells {outputs} classes apart, but the data has {len(dataset.classes)}")
    torch.manual_seed(options.seed)
    network = options.architecture(custom).build(outputs)
    if source is not None and with_head:
        source.load_model(network)
    elif source is not None:
        source.load_backbone(network, options.arch)
    torch.manual_seed(options.seed)  # the heads start alike, whatever the backbone drew
    return network


def _evaluate(
    options: LinclsOptions, data: Data, weights: Checkpoint | None, resumed: Checkpoint | None, custom: nn.Module | None
) -> dict[str, Any]:
    """-e: score the probe that --resume or --pretrained names, or the one that the same command trained."""
    dataset, labelled = data.dataset, labelled_images(data, options)
    trained = resumed or (weights if weights and weights.kind == LINCLS else None)
    if trained is None:
        folder = resume.choose_folder(LINCLS, options, dataset, None, weights, resume.beyond_defaults(options))
        if not dist.from_rank_zero(lambda: checkpoint.is_run_folder(folder), "to find the probe"):
            raise UsageError(
                f"-e needs a trained probe, and {options.pretrained} is only a backbone: train one first, or "
                "give --resume"
            )
        trained = resume.load_resumed(str(folder), LINCLS)
    options = replace(
        options, value_range=options.value_range or trained.settings.get("value_range") or data.survey.value_range
    )
    network = _network(options, trained, dataset, custom, with_head=True)
    known = trained.content["data"]["classes"] if trained.is_ours else list(dataset.classes)
    if unknown := [name for name in dataset.classes if name not in known]:
        raise UsageError(f"{trained.path} was not trained on the class {unknown[0]!r}")

    # Data without splits that the probe has never seen is all for scoring.
    is_new = not trained.is_ours or trained.content["data"]["fingerprint"] != dataset.fingerprint
    whole = is_new and labelled.val_name == "held out"
    scored = np.union1d(labelled.train, labelled.val) if whole else labelled.val
    say("data", f"{options.data or dataset.name}: {len(scored):,} images to score, in {len(dataset.classes):,} classes")
    say("probe", str(trained.path))
    if options.dry_run:
        return {}
    precision = hardware.choose_precision(options.precision, dist.device())
    place(network, precision)
    with open_feed(data, options, reused=False) as feed:
        extractor = Extractor(feed, Skipped(dataset.source, options.max_skipped), options.batch_size, precision)
        backbone, head = without_head(network), getattr(network, head_name(network))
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
    if options.output_dir is not None and dist.rank() == 0 and not checkpoint.is_run_folder(Path(options.output_dir)):
        with run_folder.locked(Path(options.output_dir)):
            run_folder.write_summary(Path(options.output_dir), summary)
    return summary
