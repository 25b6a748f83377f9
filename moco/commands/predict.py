"""`moco predict`: a trained probe's answer for each image, written as they come."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, compress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from common import dist
from common.errors import RunError, UsageError
from common.options import Given, flag
from common.text import counted, csv_rows
from moco.checkpoints.migration.pixels import check_probe
from moco.commands import outputs, segment
from moco.commands.encoder import Asked
from moco.commands.table import PredictOptions
from moco.config.lincls import IDLE_ON_MASKS
from moco.config.options import LAYOUT_SETTINGS, refuse_idle
from moco.config.resolve import Settings
from moco.evaluate.classifier import Classifier
from moco.evaluate.familiar import FAR, Unfamiliarity
from moco.evaluate.features import Extractor, Features
from moco.evaluate.frozen import Frozen
from moco.evaluate.scores import confidence
from moco.images.skipped import Skipped
from moco.samples.data import Data, describe_data, list_asked
from moco.samples.layouts import of_files
from moco.samples.split import check_reading
from moco.samples.table import Samples

_RUNNERS_UP = ("second", "third")

Row = dict[str, Any]


def run(given: Given) -> None:
    asked = Asked.of(PredictOptions, given)
    options = asked.settings().options
    if asked.weights and asked.weights.segments:
        data, settings = _opened(asked, None)
        segment.write_masks(segment.masks(asked.weights, data, settings, None), data, settings, asked.inputs())
        return
    outputs.check(options, [options.output], asked.inputs(*options.files))
    outputs.check_suffix(options.output, ".csv", ".txt")
    rows, count, failed, far = predictions(asked), 0, 0, 0
    if dist.rank() != 0:
        sum(1 for _ in rows)  # every rank does its share, and rank 0 writes
        return
    if (first := next(rows, None)) is None:
        raise RunError("none of the images can be read")
    with outputs.creating(options, options.output) as partial, csv_rows(partial, list(first)) as write:
        for row in chain([first], rows):
            write(round(cell, 6) if isinstance(cell, float) else cell for cell in row.values())
            count += 1
            failed += bool(row["error"])
            far += (row["unfamiliarity"] or 0) > FAR
    line = f"wrote {options.output}: {counted(count, 'image')}"
    line += f", of which {failed:,} can't be read" if failed else ""
    if asked.weights and asked.weights.head and (known := asked.weights.head.familiar) and count > failed:
        by_chance = Unfamiliarity(known).chance * (count - failed)
        line += f"; {far:,} unfamiliar (beyond {FAR}), where chance would put {by_chance:,.{int(by_chance < 10)}f}"
    dist.rank_zero_info(line)
    if failed == count:
        raise RunError(f"none of the images can be read: {first['path']}: {first['error']}")


def _opened(asked: Asked[Any], samples: Samples | None) -> tuple[Data, Settings[Any]]:
    """For a probe. Any number of the images may be unreadable."""
    if asked.weights and asked.weights.trained_with.get("precision") == "fp32":  # as the probe was fitted
        asked = replace(asked, given=asked.given.with_implied(precision="fp32"))
    if asked.weights and asked.weights.segments:
        refuse_idle({**asked.given.typed, "batch_size": None}, IDLE_ON_MASKS)
    if files := asked.given.settings.get("files"):
        for name in sorted(asked.given.typed.keys() & LAYOUT_SETTINGS):
            raise UsageError(f"{flag(name)} has no effect on single files: give their folder")
        samples = of_files([asked.settings().options.data or "", *files])
    samples = list_asked(asked.settings(), samples)
    check_reading(samples)
    check_probe(asked.weights, samples.source)
    data = Data.of(samples, asked.settings(), trains=False, may_be_unreadable=True)
    settings = asked.settings(data.facts_for_trained)
    if asked.weights and asked.weights.head and asked.weights.head.is_deep_only:
        data.check_deep(settings)
    describe_data(data, settings)
    return data, settings


@contextmanager
def classifying(asked: Asked[Any], own: Samples | None) -> Iterator[tuple[Classifier, Frozen, Extractor, Samples]]:
    data, settings = _opened(asked, own)
    classifier, samples = Classifier(asked.weights, settings.spec, asked.custom), data.samples
    with data.feed(settings) as feed:
        backbone = Frozen(classifier.backbone, feed, samples, settings.options)
        yield classifier, backbone, Extractor(feed, Skipped(samples.source, 1), settings.options.batch_size), samples


def least_sure(classifier: Classifier, batches: Iterable[Features], count: int) -> NDArray[np.int64]:
    """Their images, the least sure first."""
    images, confidences = [np.empty(0, np.int64)], [np.empty(0)]
    for batch in batches:
        images.append(batch.indices)
        confidences.append(confidence(classifier.of_features(batch.pooled)[0], tags=classifier.has_tags).numpy())
    return np.concatenate(images)[np.concatenate(confidences).argsort(kind="stable")[:count]]


def predictions(asked: Asked[PredictOptions], own: Samples | None = None) -> Iterator[Row]:
    """In the data's order; or with --least-sure, only that many, least sure first."""
    options = asked.settings().options
    if asked.weights and asked.weights.segments:
        yield from segment.masks(asked.weights, *_opened(asked, own), asked.custom)
        return
    with classifying(asked, own) as (classifier, backbone, extractor, samples):

        def rows(images: NDArray[np.int64]) -> Iterator[Row]:
            return _rows(
                classifier, extractor.stream(backbone, images, "predicting"), extractor.skipped, samples, images
            )

        if not options.least_sure:
            yield from rows(np.arange(len(samples)))
            return
        images = np.flatnonzero(~samples.has_label | samples.has_label.all())
        images = least_sure(classifier, extractor.stream(backbone, images, "choosing"), options.least_sure)
        yield from sorted(rows(np.sort(images)), key=lambda row: row["confidence"])


def _rows(
    classifier: Classifier, batches: Iterator[Features], skipped: Skipped, samples: Samples, indices: np.ndarray
) -> Iterator[Row]:
    names, has_labels = classifier.names, bool(samples.has_label.any())
    if classifier.has_tags:
        columns = [f"chance of {name}" for name in names]
    else:
        columns = [name for rank in _RUNNERS_UP[: len(names) - 1] for name in (rank, f"{rank}_confidence")]
    blank = dict.fromkeys(["prediction", "confidence", *columns, "unfamiliarity"])

    def row(index: int, answer: list[Any] | None) -> Row:
        path, label = samples.source.name(index), {"label": samples.label_name(index)} if has_labels else {}
        if answer is not None:
            return {"path": path, **dict(zip(blank, answer, strict=True)), **label, "error": ""}
        return {"path": path, **blank, **label, "error": skipped.known[index].removeprefix(f"{path}: ")}

    waiting = iter(indices.tolist())
    for batch in batches:
        probabilities, *rest = classifier.of_features(batch.pooled)
        shares = rest[0].tolist() if rest else [None] * len(probabilities)
        for index, answer, share in zip(
            batch.indices.tolist(), _answers(probabilities, classifier), shares, strict=True
        ):
            while (next_index := next(waiting)) != index:
                yield row(next_index, None)
            yield row(index, [*answer, share])
    yield from (row(index, None) for index in waiting)


def _answers(probabilities: Tensor, classifier: Classifier) -> Iterator[list[Any]]:
    if classifier.has_tags:
        for values, least in zip(probabilities.tolist(), confidence(probabilities, tags=True).tolist(), strict=True):
            yield ["|".join(compress(classifier.names, (value > 0.5 for value in values))), least, *values]
        return
    best = probabilities.topk(min(1 + len(_RUNNERS_UP), len(classifier.names)))
    for outputs_, values in zip(best.indices.tolist(), best.values.tolist(), strict=True):
        yield [
            cell for output, value in zip(outputs_, values, strict=True) for cell in (classifier.names[output], value)
        ]
