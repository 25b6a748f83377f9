"""What a classifier's predictions amount to, in percent. Labels are class numbers [n], or tags [n, tags]."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from common import seeded

_Z95 = 1.959964
_RESAMPLES, _MOST_RESAMPLED = 200, 200_000  # the second is of images times tags


def probabilities(logits: Tensor, *, tags: bool) -> Tensor:
    return logits.sigmoid() if tags else logits.softmax(-1)


def confidence(probabilities: Tensor, *, tags: bool) -> Tensor:
    """With tags, of the one that is least clear."""
    return torch.maximum(probabilities, 1 - probabilities).amin(1) if tags else probabilities.amax(1)


def headline(metrics: Mapping[str, Any]) -> str:
    """The key of the figure that counts."""
    return next((key for key in ("mean_iou", "mean_ap") if metrics.get(key) is not None), "top1")


def accuracies(logits: Tensor, labels: Tensor, classes: int) -> dict[str, float]:
    """Top-5 says nothing with five classes or fewer, so it is left out there."""
    if labels.ndim == 2:
        precisions, areas = by_tag(logits.cpu().numpy(), labels.cpu().numpy())
        loss = float(F.binary_cross_entropy_with_logits(logits, labels.float()))
        return {"mean_ap": _mean(precisions), "auc": _mean(areas), "val_loss": loss}
    hits = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
    top5 = {"top5": 100 * int(hits.sum()) / len(labels)} if classes > 5 else {}
    return {
        "top1": 100 * int(hits[:, 0].sum()) / len(labels),
        **top5,
        "val_loss": float(F.cross_entropy(logits, labels)),
    }


def by_tag(logits: NDArray[Any], tags: NDArray[Any]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Average precision and the area under the ROC curve; NaN for a tag that all images have, or none."""
    precisions, areas = np.full((2, tags.shape[1]), np.nan)
    for tag in np.flatnonzero(tags.any(0) & ~tags.all(0)):
        level = np.unique(-logits[:, tag], return_inverse=True)[1]  # equal scores share a threshold
        hits, misses = np.bincount(level, tags[:, tag]), np.bincount(level, ~tags[:, tag])
        precisions[tag] = 100 * (hits * hits.cumsum() / (hits + misses).cumsum()).sum() / hits.sum()
        areas[tag] = 100 * (misses * (hits.cumsum() - hits / 2)).sum() / (hits.sum() * misses.sum())
    return precisions, areas


def _mean(values: NDArray[np.float64]) -> float:
    return float(np.nanmean(values)) if not np.isnan(values).all() else 0.0


def repetition(values: NDArray[Any], sets: NDArray[np.integer] | None) -> float:
    """How many of these images tell as much as one independent image, since copies and groups fare alike.

    That is Kish's design effect. `sets` has a number for each image, or -1 for one that stands alone.
    """
    if sets is None:
        return 1.0
    set_of = np.unique(np.where(sets < 0, -1 - np.arange(len(sets)), sets), return_inverse=True)[1]
    if not (deviations := values - values.mean()).any():
        return float(len(sets) / (set_of.max() + 1))
    return max(1.0, float((np.bincount(set_of, deviations) ** 2).sum() / (deviations**2).sum()))


def wilson_interval(top1: float, count: float) -> list[float]:
    """Where the accuracy on more images like these lies, with 95% confidence."""
    share, z2 = top1 / 100, _Z95**2 / count
    half = math.sqrt(z2 * share * (1 - share) + z2**2 / 4)
    return [100 * (share + z2 / 2 + side * half) / (1 + z2) for side in (-1, 1)]


def paired_gain(
    ours: NDArray[np.bool_], theirs: NDArray[np.bool_], sets: NDArray[np.integer] | None = None
) -> dict[str, Any]:
    """In points, with the 95% interval of Agresti and Min (2005), which holds for few images too."""
    count, won, lost = len(ours) + 2, int((ours & ~theirs).sum()) + 0.5, int((theirs & ~ours).sum()) + 0.5
    centre, half = (won - lost) / count, 1.96 * math.sqrt(won + lost - (won - lost) ** 2 / count) / count
    half *= math.sqrt(repetition(ours.astype(int) - theirs, sets))
    return {"gain": 100 * (won - lost) / len(ours), "gain_interval": [100 * (centre - half), 100 * (centre + half)]}


def paired_ap_gain(ours: NDArray[Any], theirs: NDArray[Any], tags: NDArray[np.bool_]) -> dict[str, Any]:
    """The same for mean average precision, from two classifiers' logits, by resampling the images."""

    def gain(rows: NDArray[np.int64]) -> float:
        return _mean(by_tag(ours[rows], tags[rows])[0]) - _mean(by_tag(theirs[rows], tags[rows])[0])

    count, whole = min(len(tags), max(200, _MOST_RESAMPLED // tags.shape[1])), gain(np.arange(len(tags)))
    draws = (seeded.uniform(("resample",), np.arange(_RESAMPLES), count) * len(tags)).astype(np.int64)
    half = _Z95 * float(np.std([gain(rows) for rows in draws])) * math.sqrt(count / len(tags))
    return {"gain": whole, "gain_interval": [whole - half, whole + half]}


def by_class(
    logits: Tensor, labels: Tensor, classes: Sequence[str], sets: NDArray[np.integer] | None = None
) -> dict[str, Any]:
    """`confusion` lists [true class, predicted class, count] where the count is not 0."""
    if labels.ndim == 2:
        rows = zip(classes, *by_tag(logits.cpu().numpy(), labels.cpu().numpy()), strict=True)
        return {"per_tag": {name: {"ap": float(ap), "auc": float(auc)} for name, ap, auc in rows if not np.isnan(ap)}}
    predictions, labels = logits.argmax(1).cpu(), labels.cpu()
    counts, correct = (
        values.bincount(minlength=len(classes)).tolist() for values in (labels, labels[predictions == labels])
    )
    per_class = {
        name: 100 * right / count for name, right, count in zip(classes, correct, counts, strict=True) if count
    }
    pairs, times = torch.stack([labels, predictions], 1).unique(dim=0, return_counts=True)
    independent = len(labels) / repetition((predictions == labels).numpy(), sets)
    return {
        "balanced_top1": sum(per_class.values()) / len(per_class),
        "top1_interval": wilson_interval(100 * sum(correct) / len(labels), independent),
        "largest_class_share": 100 * max(counts) / len(labels),
        "per_class_top1": per_class,
        "confusion": torch.column_stack([pairs, times]).tolist(),
    }


def ious(pixels: NDArray[Any]) -> NDArray[np.float64]:
    """From [3, classes] counts: pixels that are right, true and predicted. NaN for a class that is neither."""
    right, true, predicted = pixels
    return np.asarray(100 * right / np.where(true + predicted > 0, true + predicted - right, np.nan))


def mean_iou(pixels: NDArray[Any]) -> float:
    return _mean(ious(pixels))


def of_masks(pixels: NDArray[np.int64], sets: NDArray[np.integer], names: Sequence[str]) -> dict[str, Any]:
    """From each image's counts."""
    total, draws = pixels.sum(0), np.array([ious(counts) for counts in _resampled(pixels, sets)])
    per_class = {
        name: {"iou": iou, "interval": _around(iou, its[~np.isnan(its)], sets), "share": 100 * true / total[1].sum()}
        for name, iou, its, true in zip(names, ious(total).tolist(), draws.T, total[1].tolist(), strict=True)
        if not math.isnan(iou)
    }
    return {
        "mean_iou": mean_iou(total),
        "mean_iou_interval": _around(mean_iou(total), list(map(_mean, draws)), sets),
        "pixel_accuracy": float(100 * total[0].sum() / total[1].sum()),
        "per_class_iou": per_class,
    }


def paired_iou_gain(ours: NDArray[np.int64], theirs: NDArray[np.int64], sets: NDArray[np.integer]) -> dict[str, Any]:
    gain = mean_iou(ours.sum(0)) - mean_iou(theirs.sum(0))
    draws = [mean_iou(mine) - mean_iou(its) for mine, its in _resampled(np.stack([ours, theirs], 1), sets)]
    return {"gain": gain, "gain_interval": _around(gain, draws, sets, least=-100)}


def _resampled(counts: NDArray[np.int64], sets: NDArray[np.integer]) -> Iterator[NDArray[np.int64]]:
    """Their sums, over draws of the images with their copies and groups."""
    units, unit_of = np.unique(sets, return_inverse=True)
    for number in range(_RESAMPLES):
        drawn = (len(units) * seeded.uniform(("resample", number), np.arange(len(units)), 1)[:, 0]).astype(int)
        yield np.tensordot(np.bincount(drawn, minlength=len(units))[unit_of], counts, 1)


def _around(value: float, draws: Any, sets: NDArray[np.integer], least: float = 0) -> list[float]:
    """A 95% interval by Student's t, so that a few images give a wide one."""
    from scipy.special import stdtrit

    if (count := len(np.unique(sets))) < 2:
        return [least, 100]
    half = float(stdtrit(count - 1, 0.975) * np.std(draws) * math.sqrt(count / (count - 1)))
    return [max(least, value - half), min(100, value + half)]


def brier(logits: Tensor, labels: Tensor) -> Tensor:
    """For each image, the squared distance of its probabilities from the truth."""
    if labels.ndim == 2:
        return (logits.sigmoid() - labels.float()).square().sum(1)
    predicted = logits.softmax(1)
    return predicted.square().sum(1) - 2 * predicted.gather(1, labels[:, None])[:, 0] + 1


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """The divisor that makes these logits, of images that did not teach them, the likeliest probabilities.

    As in Platt's method the labels count as slightly unsure, so that a few right answers don't mean certainty.
    """
    tags, unsure = labels.ndim == 2, 1 / (len(labels) + 2)
    of_the_truth = (logits * labels).sum() if tags else logits.gather(1, labels[:, None]).sum()
    wanted = (1 - unsure) * of_the_truth + unsure * (logits.sum() / 2 if tags else logits.mean(1).sum())
    spread = float((logits if tags else logits - logits.mean(1, keepdim=True)).square().mean().sqrt()) or 1.0
    low, high = math.log(1e-3 / spread), math.log(100 / spread)
    for _ in range(16):  # the likelihood's slope rises with the logits' scale
        middle = (low + high) / 2
        is_too_sharp = (probabilities(logits * math.exp(middle), tags=tags) * logits).sum() > wanted
        low, high = (low, middle) if is_too_sharp else (middle, high)
    return math.exp(-(low + high) / 2)
