"""A probe's final predictions, image by image: its figures, its mistakes, and what a paired comparison needs."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from common.files import creating, write_atomically
from common.text import csv_rows
from moco.engine.run import Run
from moco.evaluate import scores
from moco.evaluate.pictures import captioned_sheet
from moco.evaluate.verdict import against_guessing
from moco.images.pixels import PixelStore
from moco.samples.table import Samples

MISTAKES, SCORED = "mistakes.csv", "scored.npz"
_PICTURES = {"confident error": "mistakes/confident", "doubtful label": "mistakes/labels"}
_LISTED, _SHOWN = 200, 18


@dataclass(frozen=True)
class Predictions:
    indices: NDArray[np.int64]
    logits: Tensor  # calibrated, and from a classifier that did not learn from these images
    labels: Tensor

    @property
    def has_tags(self) -> bool:
        return self.labels.ndim == 2

    def metrics(self, names: Sequence[str], sets: NDArray[np.int32]) -> dict[str, Any]:
        figures = scores.accuracies(self.logits, self.labels, len(names))
        figures |= scores.by_class(self.logits, self.labels, names, sets[self.indices])
        confidence = {} if self.has_tags else {"mean_confidence": float(self.logits.softmax(1).amax(1).mean())}
        return figures | confidence | {"val_images": len(self.indices)}


def with_copies(scored: Predictions, copies: Predictions | None) -> dict[str, Any]:
    """Published figures count every validation image."""
    if copies is None:
        return {"copies_left_out": 0}
    metrics = scores.accuracies(torch.cat([scored.logits, copies.logits]), torch.cat([scored.labels, copies.labels]), 0)
    return {"copies_left_out": len(copies.indices), "with_copies": metrics[scores.headline(metrics)]}


def write_outcome(
    run: Run, samples: Samples, store: PixelStore, sets: NDArray[np.int32], scored: Predictions, *others: Predictions
) -> None:
    """On rank 0. Wrong labels are looked for among the `others` too."""
    file, is_right = io.BytesIO(), None if scored.has_tags else scored.logits.argmax(1) == scored.labels
    kept = {"logits": scored.logits, "tags": scored.labels} if is_right is None else {"right": is_right}
    arrays: dict[str, Any] = {name: values.cpu().numpy() for name, values in kept.items()}
    np.savez(file, indices=scored.indices, sets=sets[scored.indices], **arrays)
    write_atomically(run.folder / SCORED, file.getvalue())
    lists = {
        "confident error": sorted(_mistakes(scored, samples), key=lambda row: -row["confidence"]),
        "doubtful label": sorted(
            (row for each in (scored, *others) for row in _mistakes(each, samples)), key=lambda row: row["chance"]
        ),
    }
    heads = ["kind", "path", "label", "prediction", "confidence", "chance_of_label"]
    with creating(run.folder / MISTAKES) as partial, csv_rows(partial, heads) as write_row:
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


def _mistakes(predictions: Predictions, samples: Samples) -> list[dict[str, Any]]:
    """With tags, an image's worst one counts."""
    chances, labels = scores.chances(predictions.logits, tags=predictions.has_tags).cpu(), predictions.labels.cpu()
    if predictions.has_tags:
        confidence, guess = (chances - labels.float()).abs().max(1)
        of_the_label, is_wrong = 1 - confidence, confidence > 0.5
    else:
        confidence, guess = chances.max(1)
        of_the_label, is_wrong = chances.gather(1, labels[:, None])[:, 0], guess != labels
    rows = []
    for row in is_wrong.nonzero()[:, 0].tolist():
        index, name = int(predictions.indices[row]), samples.outputs[int(guess[row])]
        prediction = f"not {name}" if predictions.has_tags and labels[row, guess[row]] else name
        numbers = {"confidence": float(confidence[row]), "chance": float(of_the_label[row])}
        rows.append({"index": index, "label": samples.label_name(index), "prediction": prediction, **numbers})
    return rows


def paired(ours: Path, theirs: Path) -> dict[str, Any]:
    """Our gain over another probe, on the images that both scored. Empty for probes that the first release finished."""
    if not (ours / SCORED).exists() or not (theirs / SCORED).exists():
        return {}
    with np.load(ours / SCORED) as first, np.load(theirs / SCORED) as second:
        _, mine, its = np.intersect1d(first["indices"], second["indices"], return_indices=True)
        if "right" in first:
            return (
                scores.paired_gain(first["right"][mine], second["right"][its], first["sets"][mine]) if len(mine) else {}
            )
        return scores.paired_ap_gain(first["logits"][mine], second["logits"][its], first["tags"][mine])


def describe(metrics: Mapping[str, Any]) -> str:
    names = {"top1": "top-1", "top5": "top-5", "knn_top1": "kNN", "mean_ap": "mean average precision", "auc": "AUC"}
    return "  ".join(f"{label} {metrics[name]:.2f}" for name, label in names.items() if metrics.get(name) is not None)


def describe_in_full(results: Mapping[str, Any]) -> str:
    where = f"on {results['val_images']:,} images" + (f", in {results['folds']} folds" if results.get("folds") else "")
    copies = f"; {results['with_copies']:.2f} if the copies counted" if "with_copies" in results else ""
    if "top1_interval" not in results:
        return f"{where}: {describe(results)}, over {len(results['per_tag']):,} tags{copies}"
    if curve := results.get("top1_by_labels_a_class"):
        few = f"; by labels a class, {', '.join(f'{count}: {top1:.1f}' for count, top1 in curve.items())}"
    else:
        shares = {} if "top1_by_labels_a_class" in results else results.get("few_label_top1", {})
        few = "".join(f"; {top1:.1f} with {share} of the labels" for share, top1 in shares.items())
    low, high = results["top1_interval"]
    return (
        f"{where}: top-1 {results['top1']:.2f} (95% interval {low:.1f} to {high:.1f}), "
        f"balanced {results['balanced_top1']:.2f}{copies}{few}"
    ) + (f"\n{doubt}" if (doubt := against_guessing(results)) else "")
