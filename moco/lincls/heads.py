"""Many linear classifiers on one pass of the backbone: one for each learning rate and each subset of the labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from moco.evaluate.scores import brier
from moco.samples.draws import HELD_OUT_MOST, hold_out, stratified


class LearningRate(NamedTuple):
    value: float
    standardised: bool = False  # whether its heads see features scaled to mean 0 and variance 1

    def __str__(self) -> str:
        return f"{self.value:g} with --standardise" if self.standardised else f"{self.value:g}"


# Only standardising mends features whose scales differ widely, as a random or briefly trained backbone's do.
_LADDER = 7
SWEEP = (
    *(LearningRate(value) for value in (0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0)),
    *(LearningRate(value, standardised=True) for value in (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0)),
)
# Where all of those would take too much memory, by their number.
SWEEPS = {len(lrs): lrs for lrs in (SWEEP, SWEEP[_LADDER:], SWEEP[_LADDER + 1 :: 2], SWEEP[_LADDER + 3 : _LADDER + 4])}
FEW_LABELS = (0.01, 0.1)
ALL_ROWS = 2 + len(FEW_LABELS)
_MOST_WEIGHTS = 2**25  # in a sweep's heads: about as many as ResNet-50 has
_SCALES = [2 ** (step / 2) for step in range(-1, 9)]


def calibrated_error(logits: Tensor, labels: Tensor) -> Tensor:
    """The Brier score at the best temperature: like the error rate it ignores the logits' scale, but is less noisy."""
    unit = logits / logits.std(1).mean().clamp(min=1e-30)
    errors = torch.stack([brier(unit * scale, labels).mean() for scale in _SCALES])
    return errors.min().nan_to_num(2.0 * logits.shape[1] if labels.ndim == 2 else 2.0)


def better_side(errors: Sequence[float], best: int) -> str | None:
    """'lower' or 'higher', if the best one is at that end of its ladder and the error still falls towards it."""
    if len(errors) < _LADDER:
        return None
    side, inwards = {0: ("lower", 1), _LADDER - 1: ("higher", -1)}.get(best % _LADDER, (None, 0))
    return side if errors[best] < errors[best + inwards] - 0.001 else None


@dataclass(frozen=True)
class Subsets:
    """The training images that each row of heads learns from.

    Row 0 has them all. In a sweep, row 1 lacks the held-out images, on which its heads are compared to choose the
    learning rate; so the choice never sees validation images, and costs the reported head none of its training images.
    Rows 2 and 3 have few labels. A sweep of one row does without the held-out images, and chooses by that row.
    """

    membership: NDArray[np.bool_]  # [image, row]; the extra last line serves the index of padding, -1
    held_out: NDArray[np.int64]
    few_labels: dict[float, int]  # share: row

    @classmethod
    def of(
        cls,
        train: NDArray[np.int64],
        labels: NDArray[np.int32],
        sweep: bool,
        most_rows: int = ALL_ROWS,
        units: NDArray[np.int32] | None = None,
    ) -> "Subsets":
        kept, held_out = hold_out(train, labels, units) if sweep else (train, train[:0])
        few = [kept[stratified(kept, labels, share * len(train) / len(kept), "few labels")] for share in FEW_LABELS]
        rows = [train, kept, *few][:most_rows] if len(held_out) and most_rows > 1 else [kept]
        membership = np.zeros((len(labels) + 1, len(rows)), bool)
        for row, indices in enumerate(rows):
            membership[indices, row] = True
        return cls(membership, held_out, dict(zip(FEW_LABELS, range(2, len(rows)), strict=False)))

    @property
    def choosing_row(self) -> int:
        return min(1, self.membership.shape[1] - 1)


def rows_that_fit(head: nn.Linear, images: int) -> int:
    """Of a sweep. The heads with few labels go first; then the twins, if the held-out images will not be missed."""
    rows = _MOST_WEIGHTS // (len(SWEEP) * head.weight.numel())
    if rows >= ALL_ROWS:
        return ALL_ROWS
    return 1 if rows < 2 and max(HELD_OUT_MOST, head.out_features) <= 0.01 * images else 2


def lrs_that_fit(head: nn.Linear, rows: int) -> Sequence[LearningRate]:
    fitting = (lrs for count, lrs in SWEEPS.items() if count * rows * head.weight.numel() <= _MOST_WEIGHTS)
    return next(fitting, SWEEPS[1])


class Probe(nn.Module):
    """For each learning rate, one layer whose outputs are the heads of all rows. All heads start alike."""

    shown: Tensor  # the learning rate that the log follows
    standard: Tensor  # [2, width]: the features' mean, and the factor that gives them a variance of 1

    def __init__(
        self, backbone: nn.Module, head: nn.Linear, lrs: Sequence[LearningRate], rows: int, *, finetune: bool
    ) -> None:
        super().__init__()
        self.backbone = backbone if finetune else backbone.requires_grad_(False).eval()
        self.lrs, self.rows, self.outputs = lrs, rows, head.out_features
        self.skips_backbone = False  # its inputs are features already
        first = 0.01 * torch.randn(head.weight.shape)
        self.weights = nn.ParameterList(first.repeat(rows, 1) for _ in lrs)
        self.biases = nn.ParameterList(torch.zeros(rows * self.outputs) for _ in lrs)
        self.register_buffer("shown", torch.zeros(1, dtype=torch.long))
        self.register_buffer("standard", torch.zeros(2, head.in_features))

    def measure_scales(self, features: Tensor) -> None:
        variance, mean = torch.var_mean(features, 0, correction=0)
        floor = 0.01 * variance.mean() + 1e-20  # so that a feature which is nearly constant is not blown up
        self.standard.copy_(torch.stack([mean, (variance + floor).rsqrt()]))

    @torch.no_grad()
    def head(self, lr: int, row: int = 0) -> tuple[Tensor, Tensor]:
        """Weight and bias for the backbone's own features: any standardising is folded in."""
        mine = slice(row * self.outputs, (row + 1) * self.outputs)
        weight, bias = self.weights[lr][mine].clone(), self.biases[lr][mine].clone()
        if self.lrs[lr].standardised:
            weight *= self.standard[1]
            bias -= weight @ self.standard[0]
        return weight, bias

    def loss(self, inputs: Tensor, labels: Tensor, shares: Tensor) -> dict[str, Tensor]:
        """The shown head's loss and accuracy, with the gradient of every head's loss.

        `shares` is [N, rows]: how much each image counts in each row's mean.
        """
        features = (inputs if self.skips_backbone else self.backbone(inputs)).float()
        with torch.autocast(features.device.type, enabled=False):  # high learning rates make logits too large for bf16
            scaled = (features - self.standard[0]) * self.standard[1]
            layers = zip(self.lrs, self.weights, self.biases, strict=True)
            logits = torch.stack(
                [F.linear(scaled if lr.standardised else features, *layer) for lr, *layer in layers], 1
            )
            logits = logits.unflatten(2, (self.rows, self.outputs))  # [N, lrs, rows, outputs]
            if labels.ndim == 2:  # tags
                each = (F.softplus(logits) - labels[:, None, None] * logits).sum(3)
            else:
                each = -logits.log_softmax(3).gather(3, labels.view(-1, 1, 1, 1).expand(*logits.shape[:3], 1))[..., 0]
            losses = (each * shares[:, None]).sum(0)  # [lrs, rows]
        shown = logits[:, :, 0].index_select(1, self.shown)[:, 0]
        hits = ((shown > 0) == labels).all(1) if labels.ndim == 2 else shown.argmax(1) == labels
        total = losses.sum()
        loss = losses[:, 0].index_select(0, self.shown)[0].detach() + (total - total.detach()).nan_to_num()
        return {"loss": loss, "train_top1": 100 * (hits * shares[:, 0]).sum()}
