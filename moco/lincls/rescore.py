"""-e: score a trained probe, on images that did not teach it."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from common import dist, run_folder
from common.errors import UsageError
from common.log import log_row
from common.options import Given
from common.seeded import sample
from moco.checkpoints import files
from moco.checkpoints.format import LINCLS, Checkpoint, Taught
from moco.config.lincls import LinclsOptions
from moco.config.resolve import resolve
from moco.engine.resume import Request, load_resumed
from moco.evaluate.classifier import trained_network
from moco.evaluate.features import Extractor
from moco.evaluate.knn import knn_top1
from moco.images.routing import open_feed
from moco.images.skipped import Skipped
from moco.lincls import division
from moco.lincls.outcome import Predictions, describe, describe_in_full, with_copies
from moco.models.backbones import place
from moco.models.heads import get_head, without_head
from moco.samples.data import Data, describe_data, open_data
from moco.samples.layouts import data_name
from moco.samples.table import Samples


def rescore(request: Request[LinclsOptions], samples: Samples | None, custom: nn.Module | None) -> dict[str, Any]:
    trained = _trained_probe(request, samples)
    # Nothing is trained, so no setting can be at odds with the probe's: it counts as mere weights.
    weights = trained if trained.is_ours or not request.weights else request.weights
    request = replace(request, weights=weights, resumed=None)
    data = open_data(request.resolve().options, samples)
    data = _with_its_groups(data, trained, request.resolve().options)
    options, samples = request.resolve(data.facts_for_trained).options, data.samples
    if not samples.has_label.any():
        raise UsageError(f"{options.data or 'the data'} has no labels to score on; moco predict needs none")
    network, known = trained_network(trained, options, custom), trained.class_names(samples.outputs)
    if len(known) > len(trained.head[1]):
        raise UsageError(f"{trained.path} tells {len(trained.head[1])} classes apart, but the data has {len(known)}")
    if unknown := [name for name in samples.outputs if name not in known]:
        raise UsageError(f"{trained.path} was not trained on the class {unknown[0]!r}")
    if trained.has_tags != (samples.tags is not None):
        raise UsageError(
            f"{trained.path} was trained on {'tags' if trained.has_tags else 'classes'}, unlike this data's"
        )
    describe_data(data, options, with_knn=False)
    log_row("probe", str(trained.path))
    if options.dry_run:
        return {}

    parts = division.unseen(data, options, _what_taught(trained, data, options))
    with open_feed(data, options, reused=False) as feed:
        place(network, feed.precision)
        extractor = Extractor(feed, Skipped(samples.source, options.max_skipped), options.batch_size)
        backbone, head = without_head(network), get_head(network)
        outputs = torch.tensor([known.index(name) for name in samples.outputs], device=dist.device())

        def predict(features: Any) -> Predictions:
            """The data's classes are matched to the head's outputs by name."""
            logits = F.linear(features.values, head.weight.detach(), head.bias.detach())
            labels = features.labels(samples)
            logits = logits * (trained.sharpness or 1)
            if samples.tags is not None:
                return Predictions(features.indices, logits[:, outputs], labels)
            return Predictions(features.indices, logits, outputs[labels])

        val = extractor.extract(backbone, parts.val, "validation")
        extractor.skipped.check()
        summary: dict[str, Any] = {"top1": None, "top5": None, "knn_top1": None, "classes": len(samples.outputs)}
        summary |= predict(val).metrics(samples.outputs if samples.tags else known, parts.sets)
        if len(parts.train) and len(parts.copies):  # of a validation split
            summary |= with_copies(predict(val), predict(extractor.extract(backbone, parts.copies, "copies")))
        summary["copies_left_out"] = len(parts.copies)
        if options.knn_images and len(parts.train) and samples.tags is None:
            bank = extractor.extract(backbone, sample(parts.train, options.knn_images, "kNN"), "training images")
            summary["knn_top1"] = knn_top1(bank, val, samples, options.knn_k, options.knn_t)
    dist.rank_zero_info(f"{describe(summary)}\n{describe_in_full(summary)}")
    if options.output_dir is not None and dist.rank() == 0 and not files.is_run_folder(Path(options.output_dir)):
        with run_folder.locked(Path(options.output_dir)):
            run_folder.write_summary(Path(options.output_dir), summary)
    return summary


def _trained_probe(request: Request[LinclsOptions], samples: Samples | None) -> Checkpoint:
    """The one that --resume or --pretrained names, or the one that the same command trained."""
    if trained := request.resumed or (request.weights if request.weights and request.weights.kind == LINCLS else None):
        return trained
    options = request.resolve().options
    folder = request.folder(samples.name if samples else data_name(options.data or ""))
    if not dist.from_rank_zero(lambda: files.is_run_folder(folder), "to find the probe"):
        raise UsageError(
            f"-e needs a trained probe, and {options.pretrained} is only a backbone: train one first, or give --resume"
        )
    trained = load_resumed(str(folder), LINCLS)
    assert trained is not None
    return trained


def _with_its_groups(data: Data, trained: Checkpoint, options: LinclsOptions) -> Data:
    """Other data is read without the probe's flags, but may well hold the same patients."""
    if data.samples.groups is not None or options.group_column or not (trained.taught and trained.taught.groups):
        return data
    its = {name: trained.settings[name] for name in ("group_column", "group_pattern")}
    with suppress(UsageError):
        if options.data and (grouped := open_data(replace(options, **its))).samples.groups is not None:
            return grouped
    dist.rank_zero_warn(
        f"{trained.path} was trained on groups, and these images have none: the score holds if they are of other "
        "groups. --group-column or --group-pattern names them"
    )
    return data


def _what_taught(trained: Checkpoint, data: Data, options: LinclsOptions) -> Taught:
    """The first release did not record it, but its data tells, if that is still as it was."""
    if trained.taught is not None:
        return trained.taught
    candidates = [data]
    with suppress(UsageError):
        if trained.is_ours:
            then = resolve(LinclsOptions, Given({"layout_rules": 1}), weights=trained.stored).options
            candidates.append(open_data(then))
    for its in candidates:
        if trained.is_ours and its.samples.fingerprint == trained.lineage.data.fingerprint:
            return division.divide(its, options, holds_out=True, as_released=True).taught
    if len(division.own_split(data.samples)[1]):
        return division.taught_by_its_train_split(data, options)
    if trained.is_ours:
        raise UsageError(
            f"{trained.path} does not record which images taught it, and its data has changed or moved, so any of "
            "these may have: put unseen images in val/ beside a train/, or train the probe again"
        )
    dist.rank_zero_warn(f"{trained.path} does not record which images taught it: the score holds if none of these did")
    return division.NOTHING
