"""A run's score, as verdicts and reports read it. Only `Result.of` knows how summary.json spells it."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.files import write_atomically
from moco.evaluate import scores

TOP1, MEAN_AP, MEAN_IOU, KNN = "top1", "mean_ap", "mean_iou", "knn_top1"
_OUTCOMES = "scored.npz"


@dataclass(frozen=True)
class Outcomes:
    """Each scored image's, for paired comparisons: whether it was right, its logits and tags, or its pixels' counts."""

    indices: NDArray[np.int64]
    sets: NDArray[np.int32]  # their units
    right: NDArray[np.bool_] | None = None
    logits: NDArray[np.float32] | None = None
    tags: NDArray[np.bool_] | None = None
    pixels: NDArray[np.int64] | None = None  # [n, 3, classes]: see `scores.ious`

    @classmethod
    def read(cls, folder: Path) -> "Outcomes | None":
        if not (folder / _OUTCOMES).exists():
            return None
        with np.load(folder / _OUTCOMES) as arrays:
            return cls(**arrays)

    def write(self, folder: Path) -> None:
        file = io.BytesIO()
        np.savez(file, **{name: values for name, values in vars(self).items() if values is not None})
        write_atomically(folder / _OUTCOMES, file.getvalue())

    @property
    def mean_iou(self) -> float:
        assert self.pixels is not None
        return scores.mean_iou(self.pixels.sum(0))

    def gain_over(self, other: "Outcomes") -> dict[str, Any]:
        """On the images that both scored."""
        _, mine, its = np.intersect1d(self.indices, other.indices, return_indices=True)
        if len(mine) and self.right is not None and other.right is not None:
            return scores.paired_gain(self.right[mine], other.right[its], self.sets[mine])
        if len(mine) and self.logits is not None and other.logits is not None and self.tags is not None:
            return scores.paired_ap_gain(self.logits[mine], other.logits[its], self.tags[mine])
        if len(mine) and self.pixels is not None and other.pixels is not None:
            return scores.paired_iou_gain(self.pixels[mine], other.pixels[its], self.sets[mine])
        return {}


@dataclass(frozen=True)
class Baseline:
    name: str
    value: float
    gain: float  # ours over it
    gain_interval: Sequence[float] | None
    figures: Mapping[str, Any]  # all of its own


@dataclass(frozen=True)
class Result:
    metric: str
    value: float | None  # in percent; None without labels
    interval: Sequence[float] | None = None  # 95%
    images: int | None = None  # that scored
    left_out: int = 0  # since they owe something to what taught
    is_on_chosen_images: bool = False  # and so no estimate of anything
    value_with_left_out: float | None = None
    guessing: float | None = None  # what always answering the largest class scores
    baselines: Sequence[Baseline] | None = None  # None if there was nothing to compare with
    figures: Mapping[str, Any] = field(default_factory=dict)  # all others, by their names in summary.json

    @classmethod
    def of(cls, summary: Mapping[str, Any]) -> "Result":
        if summary.keys().isdisjoint(("top1_interval", "per_tag", MEAN_IOU)):
            return cls._of_pretraining(summary)
        metric = scores.headline(summary)
        baselines = None
        if "baselines" in summary:
            baselines = [
                Baseline(
                    name, its[metric], its.get("gain", summary[metric] - its[metric]), its.get("gain_interval"), its
                )
                for name, its in summary["baselines"].items()
            ]
        return cls(
            metric=metric,
            value=summary[metric],
            interval=summary.get(f"{metric}_interval"),
            images=summary.get("val_images"),
            left_out=summary.get("copies_left_out", 0),
            is_on_chosen_images=summary.get("on_chosen_images", False),
            value_with_left_out=summary.get("with_copies"),
            guessing=summary.get("largest_class_share"),
            baselines=baselines,
            figures=summary,
        )

    @classmethod
    def _of_pretraining(cls, summary: Mapping[str, Any]) -> "Result":
        if (comparison := summary.get("comparison")) is None:
            return cls(KNN, summary.get(KNN), figures=summary)
        rows = comparison.get("rivals", [])
        baselines = [Baseline(its["name"], its["top1"], its["gain"], its["gain_interval"], its) for its in rows]
        return cls(KNN, summary.get(KNN), baselines=baselines, figures={**summary, **comparison})
