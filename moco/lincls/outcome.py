"""A probe's final predictions, image by image: its figures, its mistakes, and what a paired comparison needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from common.files import creating, digest, writing
from common.log import log_row
from common.text import csv_rows
from moco.engine.run import Run
from moco.evaluate import scores
from moco.evaluate.pictures import captioned_sheet
from moco.evaluate.result import Outcomes
from moco.images.pixels import PixelStore
from moco.samples.cache import is_marked, mark
from moco.samples.split import scores_chosen_images
from moco.samples.table import Samples

MISTAKES = "mistakes.csv"
_PICTURES = {"confident error": "mistakes/confident", "doubtful label": "mistakes/labels"}
_LISTED, _SHOWN = 200, 18
_DOUBTFUL_ODDS = 40  # for the prediction, against the label


@dataclass(frozen=True)
class Predictions:
    indices: NDArray[np.int64]
    logits: Tensor  # calibrated, and from a classifier that did not learn from these images
    labels: Tensor

    @property
    def has_tags(self) -> bool:
        return self.labels.ndim == 2

    def metrics(self, names: Sequence[str], samples: Samples) -> dict[str, Any]:
        figures: dict[str, Any] = scores.accuracies(self.logits, self.labels, len(names))
        figures |= scores.by_class(self.logits, self.labels, names, samples.units[self.indices])
        if scores_chosen_images(samples):
            figures |= {"on_chosen_images": True, "top1_interval": None}
        confidence = {} if self.has_tags else {"mean_confidence": float(self.logits.softmax(1).amax(1).mean())}
        return figures | confidence | {"val_images": len(self.indices)}


def with_copies(scored: Predictions, copies: Predictions | None) -> dict[str, Any]:
    """Published figures count every validation image."""
    if copies is None:
        return {"copies_left_out": 0}
    metrics = scores.accuracies(torch.cat([scored.logits, copies.logits]), torch.cat([scored.labels, copies.labels]), 0)
    return {"copies_left_out": len(copies.indices), "with_copies": metrics[scores.headline(metrics)]}


def write_outcome(run: Run, store: PixelStore, scored: Predictions, *others: Predictions) -> None:
    """On rank 0. Wrong labels are looked for among the `others` too."""
    samples, logits, labels = run.samples, scored.logits.cpu().numpy(), scored.labels.cpu().numpy()
    kept = {"logits": logits, "tags": labels} if scored.has_tags else {"right": logits.argmax(1) == labels}
    Outcomes(scored.indices, samples.units[scored.indices], **kept).write(run.folder)
    everywhere = (row for each in (scored, *others) for row in _mistakes(each, samples))
    lists = {
        "confident error": sorted(_mistakes(scored, samples), key=lambda row: -row["confidence"]),
        "doubtful label": sorted(
            (row for row in everywhere if _DOUBTFUL_ODDS * row["chance"] < row["confidence"]),
            key=lambda row: row["chance"],
        ),
    }
    heads = ["kind", "path", "label", "prediction", "confidence", "chance_of_label"]
    path = run.folder / MISTAKES
    if path.exists() and not is_marked(path, MISTAKES):  # people review their labels in it
        with writing(path):
            old = path.replace(path.with_stem(f"{path.stem}-{digest(path)[:8]}"))
        log_row("mistakes", f"{MISTAKES} may have been edited, so the old one is now {old}")
    with creating(path) as partial, csv_rows(partial, heads) as write_row:
        for kind, rows in lists.items():
            for row in rows[:_LISTED]:
                numbers = round(row["confidence"], 4), round(row["chance"], 4)
                write_row([kind, samples.source.name(row["index"]), row["label"], row["prediction"], *numbers])
            if shown := rows[:_SHOWN]:
                captions = [
                    [
                        samples.source.name(row["index"]),
                        f"label: {row['label']}",
                        f"{row['confidence']:.2f}: {row['prediction']}",
                    ]
                    for row in shown
                ]
                run.log_picture(_PICTURES[kind], captioned_sheet(store, [row["index"] for row in shown], captions, 6))
    mark(path, MISTAKES)


def _mistakes(predictions: Predictions, samples: Samples) -> list[dict[str, Any]]:
    """With tags, an image's worst one counts."""
    probabilities = scores.probabilities(predictions.logits, tags=predictions.has_tags).cpu()
    labels = predictions.labels.cpu()
    if predictions.has_tags:
        confidence, guess = (probabilities - labels.float()).abs().max(1)
        of_the_label, is_wrong = 1 - confidence, confidence > 0.5
    else:
        confidence, guess = probabilities.max(1)
        of_the_label, is_wrong = probabilities.gather(1, labels[:, None])[:, 0], guess != labels
    rows = []
    for row in is_wrong.nonzero()[:, 0].tolist():
        index, name = int(predictions.indices[row]), samples.outputs[int(guess[row])]
        prediction = f"not {name}" if predictions.has_tags and labels[row, guess[row]] else name
        numbers = {"confidence": float(confidence[row]), "chance": float(of_the_label[row])}
        rows.append({"index": index, "label": samples.label_name(index), "prediction": prediction, **numbers})
    return rows
