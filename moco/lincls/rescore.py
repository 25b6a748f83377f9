"""-e: score a trained probe, on images that did not teach it."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from common import dist, run_folder
from common.errors import UsageError
from common.log import log_row
from common.options import Given
from moco.checkpoints import files
from moco.checkpoints.migration.data import Match, compare, with_its_split
from moco.checkpoints.migration.pixels import check_probe
from moco.checkpoints.named import load_weights
from moco.checkpoints.weights import Head, Weights
from moco.config.lincls import LinclsOptions
from moco.config.resolve import Settings, resolve
from moco.engine.request import Request
from moco.evaluate.classifier import trained_network
from moco.evaluate.features import Extractor, Features
from moco.evaluate.frozen import Frozen
from moco.evaluate.knn import knn_top1
from moco.evaluate.result import Result
from moco.evaluate.verdict import describe, describe_in_full
from moco.images.skipped import Skipped
from moco.lincls.outcome import Predictions, with_copies
from moco.lincls.segmenting import rescore_masks
from moco.models.backbones import place
from moco.models.heads import get_head, without_head
from moco.models.metric import Metric
from moco.samples.data import Data, describe_data, list_asked, list_samples
from moco.samples.seen import UNRECORDED, Seen
from moco.samples.split import WithoutValidation, check_reading, check_recorded, check_score, divide, draw, own_split
from moco.samples.table import Role, Samples


def rescore(request: Request, custom: nn.Module | None) -> dict[str, Any]:
    probe, head = _trained_probe(request)
    # Nothing is trained, so no setting can be at odds with the probe's. Another program's may not say how it is fed.
    fed_as = probe if probe.trained_on or not request.weights else request.weights
    asked = resolve(LinclsOptions, request.given, fed_as)
    samples = _with_its_groups(list_asked(asked, request.own_samples), probe, asked.options)
    check_probe(probe, samples.source)
    data = Data.of(samples, asked, trains=False)
    settings = resolve(LinclsOptions, request.given, fed_as, data.facts_for_trained)
    options = settings.options
    check_reading(data.samples)
    if head.is_deep_only:
        data.check_deep(settings)
    if head.legend is not None:
        return _reported(rescore_masks(probe, head, data, settings, custom), options)
    if not data.samples.has_label.any():
        raise UsageError(f"{options.data or 'the data'} has no labels to score on; moco predict needs none")
    network = trained_network(probe, head, settings.spec, custom)
    names = _class_names(probe, head, data.samples)
    describe_data(data, settings)
    log_row("probe", str(probe.path))
    if options.dry_run:
        return {}

    seen = head.seen or _likely_seen(probe, data, settings)
    check_recorded(seen, is_assumed=options.unseen)
    decoder, most = data.decoder(settings), options.knn_images
    samples = divide(
        data.samples, decoder, seen, WithoutValidation.ALL, most_teaching=most, max_skipped=options.max_skipped
    )[0]
    check_score(samples)
    with data.feed(settings) as feed:
        extractor = Extractor(feed, Skipped(samples.source, options.max_skipped), options.batch_size)
        summary = _score(network, probe.metric, names, samples, extractor, options)
    dist.rank_zero_info(describe(summary))
    return _reported(summary, options)


def _reported(summary: dict[str, Any], options: LinclsOptions) -> dict[str, Any]:
    if not summary:  # a dry run
        return summary
    dist.rank_zero_info(describe_in_full(Result.of(summary)))
    if options.output_dir is not None and dist.rank() == 0 and not files.is_run_folder(Path(options.output_dir)):
        with run_folder.locked(Path(options.output_dir)):
            run_folder.write_summary(Path(options.output_dir), summary)
    return summary


@torch.no_grad()
def _score(
    network: nn.Module,
    metric: Metric | None,
    names: list[str],
    samples: Samples,
    extractor: Extractor,
    options: LinclsOptions,
) -> dict[str, Any]:
    """The data's classes are matched to the head's outputs by their `names`."""
    backbone = Frozen(without_head(network), extractor.feed, samples, options)
    place(network, extractor.feed.precision)
    outputs = torch.tensor([names.index(name) for name in samples.outputs], device=dist.device())

    def extract(images: NDArray[np.int64], label: str) -> Features:
        return extractor.extract(backbone, images, label)

    def predict(features: Features) -> Predictions:
        logits, labels = get_head(network)(features.pooled), features.labels(samples)
        if samples.tags is not None:
            return Predictions(features.indices, logits[:, outputs], labels)
        return Predictions(features.indices, logits, outputs[labels])

    val = extract(samples.scoring, "validation")
    extractor.skipped.check()
    summary: dict[str, Any] = {"top1": None, "top5": None, "knn_top1": None, "classes": len(samples.outputs)}
    summary |= predict(val).metrics(samples.outputs if samples.tags else names, samples)
    if len(samples.teaching) and len(samples.left_out):  # of a validation split
        summary |= with_copies(predict(val), predict(extract(samples.left_out, "left out")))
    summary["copies_left_out"] = len(samples.left_out)
    if options.knn_images and len(samples.teaching) and samples.tags is None:
        bank = extract(draw(samples, Role.TEACHES, options.knn_images), "training images")
        if metric is not None:
            bank, val = (replace(part, pooled=metric.to(dist.device()).exactly(part.pooled)) for part in (bank, val))
        summary["knn_top1"] = knn_top1(bank, val, samples, options.knn_k, options.knn_t)
    return summary


def _trained_probe(request: Request) -> tuple[Weights, Head]:
    """The one that --resume or --pretrained names, or the one that the same command trained."""
    probe, given = request.weights, request.given.settings
    if request.resumed is not None:
        if probe and request.resumed.lineage and not probe.are(request.resumed.lineage.weights):
            raise UsageError(
                f"-e would score {request.resumed.path}, which did not begin from {probe.path} as it is now: leave "
                "out --pretrained, or fit a probe on it"
            )
        probe = load_weights(str(request.resumed.path), given)
    elif probe is None or probe.head is None:
        folder = request.folder()
        if dist.from_rank_zero(lambda: files.is_run_folder(folder), "to find the probe"):
            probe = load_weights(str(folder))
    if probe is None or probe.head is None:
        raise UsageError(
            f"-e needs a trained probe, and {given['pretrained']} is only a backbone: train one first, or give --resume"
        )
    return probe, probe.head


def _class_names(probe: Weights, head: Head, samples: Samples) -> list[str]:
    """Another program does not store them."""
    names = head.classes or list(samples.outputs)
    if len(names) > len(head.bias):
        raise UsageError(f"{probe.path} tells {len(head.bias)} classes apart, but the data has {len(names)}")
    if unknown := [name for name in samples.outputs if name not in names]:
        raise UsageError(f"{probe.path} was not trained on the class {unknown[0]!r}")
    if head.has_tags != (samples.tags is not None):
        raise UsageError(f"{probe.path} was trained on {'tags' if head.has_tags else 'classes'}, unlike this data's")
    return names


def _with_its_groups(samples: Samples, probe: Weights, options: LinclsOptions) -> Samples:
    """Other data is read without the probe's flags, but may well hold the same patients."""
    if (
        samples.groups is not None
        or options.group_column
        or not (probe.head and probe.head.seen and probe.head.seen.groups)
    ):
        return samples
    its = {name: probe.trained_with[name] for name in ("group_column", "group_pattern")}
    with suppress(UsageError):
        if (grouped := list_samples(replace(options, **its))).groups is not None:
            return grouped
    raise UsageError(
        f"{probe.path} was trained on groups, and these images have none: name theirs with --group-column or "
        "--group-pattern or, if they are all of other groups, give --group-column none"
    )


def _likely_seen(probe: Weights, data: Data, settings: Settings[LinclsOptions]) -> Seen:
    """For a probe without a record. Its own data tells, if that is still as it was; or else this data's train split."""
    if (record := probe.trained_on) is not None:
        candidates = [data.samples]
        with suppress(UsageError):
            candidates.append(list_samples(resolve(LinclsOptions, Given({}), probe).options))
        for samples in candidates:
            if compare(record, samples) == Match.SAME:
                return divide(with_its_split(record, samples), data.decoder(settings))[1]
    if len(own_split(data.samples)[1]):
        return divide(data.samples, data.decoder(settings), most_scoring=0)[1]
    return UNRECORDED
