"""What a classifier's predictions on the validation images amount to. Accuracies are in percent."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_Z95 = 1.959964


def accuracies(logits: Tensor, labels: Tensor, classes: int) -> dict[str, float]:
    """Top-5 says nothing with five classes or fewer, so it is left out there."""
    hits = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
    top5 = {"top5": 100 * int(hits.sum()) / len(labels)} if classes > 5 else {}
    return {
        "top1": 100 * int(hits[:, 0].sum()) / len(labels),
        **top5,
        "val_loss": float(F.cross_entropy(logits, labels)),
    }


def wilson_interval(top1: float, count: int) -> list[float]:
    """Where the accuracy on more images like these lies, with 95% confidence."""
    share, z2 = top1 / 100, _Z95**2 / count
    half = math.sqrt(z2 * share * (1 - share) + z2**2 / 4)
    return [100 * (share + z2 / 2 + side * half) / (1 + z2) for side in (-1, 1)]


def by_class(logits: Tensor, labels: Tensor, classes: Sequence[str]) -> dict[str, Any]:
    """`confusion` lists [true class, predicted class, count] where the count is not 0."""
    predictions, labels = logits.argmax(1).cpu(), labels.cpu()
    counts, correct = (
        values.bincount(minlength=len(classes)).tolist() for values in (labels, labels[predictions == labels])
    )
    per_class = {
        name: 100 * right / count for name, right, count in zip(classes, correct, counts, strict=True) if count
    }
    pairs, times = torch.stack([labels, predictions], 1).unique(dim=0, return_counts=True)
    return {
        "balanced_top1": sum(per_class.values()) / len(per_class),
        "top1_interval": wilson_interval(100 * sum(correct) / len(labels), len(labels)),
        "per_class_top1": per_class,
        "confusion": torch.column_stack([pairs, times]).tolist(),
    }
