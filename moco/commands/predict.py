"""`moco predict`: a trained probe's answer for each image, written as they come."""

import heapq
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, compress
from typing import Any

import numpy as np
from torch import Tensor

from common import dist
from common.errors import RunError
from common.options import Given
from common.text import counted, csv_rows
from moco.checkpoints.migration.pixels import check_probe
from moco.commands import outputs
from moco.commands.encoder import Asked
from moco.commands.table import PredictOptions
from moco.evaluate.classifier import Classifier
from moco.evaluate.features import Extractor, Features
from moco.evaluate.frozen import Frozen
from moco.images.skipped import Skipped
from moco.models.heads import without_head
from moco.samples.data import Data, describe_data, list_asked
from moco.samples.layouts import of_files
from moco.samples.split import check_reading
from moco.samples.table import Samples

_RUNNERS_UP = ("second", "third")

Row = dict[str, Any]


def run(given: Given) -> None:
    asked = Asked.of(PredictOptions, given)
    options = asked.settings().options
    outputs.check(options, [options.output], asked.inputs(*options.files))
    outputs.check_suffix(options.output, ".csv", ".txt")
    rows, count, failed = predictions(asked), 0, 0
    if dist.rank() != 0:
        sum(1 for _ in rows)  # every rank does its share, and rank 0 writes
        return
    if (first := next(rows, None)) is None:
        raise RunError("none of the images can be read")
    with outputs.creating(options, options.output) as partial, csv_rows(partial, list(first)) as write:
        for row in chain([first], rows):
            write(round(cell, 6) if isinstance(cell, float) else cell for cell in row.values())
            count, failed = count + 1, failed + bool(row["error"])
    but = f", of which {failed:,} can't be read" if failed else ""
    dist.rank_zero_info(f"wrote {options.output}: {counted(count, 'image')}{but}")
    if failed == count:
        raise RunError(f"none of the images can be read: {first['path']}: {first['error']}")


def predictions(asked: Asked[PredictOptions], samples: Samples | None = None) -> Iterator[Row]:
    """In the data's order; or with --least-sure, only that many, least sure first."""
    if asked.weights and asked.weights.trained_with.get("precision") == "fp32":  # as the probe was fitted
        asked = replace(asked, given=asked.given.with_implied(precision="fp32"))
    options = asked.settings().options
    if options.files:
        samples = of_files([options.data or "", *options.files])
    samples = list_asked(asked.settings(), samples)
    check_reading(samples)
    check_probe(asked.weights, samples.source)
    data = Data.of(samples, asked.settings(), trains=False, may_be_unreadable=True)
    settings = asked.settings(data.facts_for_trained)
    classifier = Classifier(asked.weights, settings.spec, asked.custom)
    if asked.weights and asked.weights.head and asked.weights.head.is_deep_only:
        data.check_deep(settings)
    describe_data(data, settings)
    indices = np.arange(len(samples.source))
    if options.least_sure and not (is_labelled := samples.has_label).all():
        indices = indices[~is_labelled]
    with data.feed(settings) as feed:
        backbone = Frozen(without_head(classifier.network), feed, samples, settings.options)
        extractor = Extractor(feed, Skipped(samples.source, 1), options.batch_size)
        rows = _rows(classifier, extractor.stream(backbone, indices, "predicting"), extractor.skipped, samples, indices)
        if options.least_sure:
            readable = (row for row in rows if not row["error"])
            rows = iter(heapq.nsmallest(options.least_sure, readable, key=lambda row: row["confidence"]))
        yield from rows


def _rows(
    classifier: Classifier, batches: Iterator[Features], skipped: Skipped, samples: Samples, indices: np.ndarray
) -> Iterator[Row]:
    names, has_labels = classifier.names, bool(samples.has_label.any())
    if classifier.has_tags:
        columns = [f"chance of {name}" for name in names]
    else:
        columns = [name for rank in _RUNNERS_UP[: len(names) - 1] for name in (rank, f"{rank}_confidence")]
    blank = dict.fromkeys(["prediction", "confidence", *columns])

    def row(index: int, answer: list[Any] | None) -> Row:
        path, label = samples.source.name(index), {"label": samples.label_name(index)} if has_labels else {}
        if answer is not None:
            return {"path": path, **dict(zip(blank, answer, strict=True)), **label, "error": ""}
        return {"path": path, **blank, **label, "error": skipped.known[index].removeprefix(f"{path}: ")}

    waiting = iter(indices.tolist())
    for batch in batches:
        answers = _answers(classifier.of_features(batch.pooled), classifier)
        for index, answer in zip(batch.indices.tolist(), answers, strict=True):
            while (next_index := next(waiting)) != index:
                yield row(next_index, None)
            yield row(index, answer)
    yield from (row(index, None) for index in waiting)


def _answers(probabilities: Tensor, classifier: Classifier) -> Iterator[list[Any]]:
    """With tags, the confidence is that of the tag that is least clear."""
    if classifier.has_tags:
        for values in probabilities.tolist():
            tags = "|".join(compress(classifier.names, (value > 0.5 for value in values)))
            yield [tags, min(max(value, 1 - value) for value in values), *values]
        return
    best = probabilities.topk(min(1 + len(_RUNNERS_UP), len(classifier.names)))
    for outputs_, values in zip(best.indices.tolist(), best.values.tolist(), strict=True):
        yield [
            cell for output, value in zip(outputs_, values, strict=True) for cell in (classifier.names[output], value)
        ]
