"""Many linear classifiers on one pass of the backbone: one for each rate and each subset of the labels."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from moco.data.dataset import hold_out, stratified

RATES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0)
FEW_LABELS = (0.01, 0.1)


@dataclass(frozen=True)
class Subsets:
    """The training images that each row of heads learns from.

    Row 0 has them all. In a sweep, row 1 lacks the held-out images, on which its heads are compared to choose the
    rate; so the choice never sees validation images, and costs the reported head none of its training images.
    """

    membership: NDArray[np.bool_]  # [image, row]; the extra last line serves the index of padding, -1
    held_out: NDArray[np.int64]
    few_labels: dict[float, int]  # share: row

    @classmethod
    def of(cls, train: NDArray[np.int64], labels: NDArray[np.int32], sweep: bool) -> "Subsets":
        kept, held_out = hold_out(train, labels) if sweep else (train, train[:0])
        few = [kept[stratified(kept, labels, share * len(train) / len(kept), "few labels")] for share in FEW_LABELS]
        rows = [train, kept, *few] if len(held_out) else [train]
        membership = np.zeros((len(labels) + 1, len(rows)), bool)
        for row, indices in enumerate(rows):
            membership[indices, row] = True
        return cls(membership, held_out, dict(zip(FEW_LABELS, range(2, len(rows)), strict=False)))


class Probe(nn.Module):
    """For each rate, one layer whose outputs are the heads of all rows. All heads start from the same weights."""

    def __init__(self, backbone: nn.Module, width: int, outputs: int, rates: int, rows: int, *, finetune: bool) -> None:
        super().__init__()
        self.backbone = backbone.requires_grad_(False).eval() if not finetune else backbone
        self.outputs, self.rows = outputs, rows
        self.skips_backbone = False  # its inputs are features already
        first = 0.01 * torch.randn(outputs, width)
        self.weights = nn.ParameterList(first.repeat(rows, 1) for _ in range(rates))
        self.biases = nn.ParameterList(torch.zeros(rows * outputs) for _ in range(rates))
        self.register_buffer("shown", torch.tensor([rates // 2]), persistent=False)  # the rate that the log follows

    def head(self, rate: int, row: int = 0) -> tuple[Tensor, Tensor]:
        mine = slice(row * self.outputs, (row + 1) * self.outputs)
        return self.weights[rate][mine].detach(), self.biases[rate][mine].detach()

    def loss(self, inputs: Tensor, labels: Tensor, shares: Tensor) -> Tensor:
        """The shown head's loss and accuracy, with the gradient of every head's loss.

        `shares` is [N, rows]: how much each image counts in each row's mean.
        """
        features = (inputs if self.skips_backbone else self.backbone(inputs)).float()
        with torch.autocast(features.device.type, enabled=False):  # high rates make logits too large for bf16
            logits = F.linear(features, torch.cat([*self.weights]), torch.cat([*self.biases]))
            logits = logits.view(len(features), len(self.weights), self.rows, self.outputs)
            targets = labels.view(-1, 1, 1, 1).expand(*logits.shape[:3], 1)
            losses = (-logits.log_softmax(3).gather(3, targets)[..., 0] * shares[:, None]).sum(0)  # [rates, rows]
        shown: Tensor = self.shown  # type: ignore[assignment]
        hits = logits[:, :, 0].index_select(1, shown)[:, 0].argmax(1) == labels
        total = losses.sum()
        loss = losses[:, 0].index_select(0, shown)[0].detach() + (total - total.detach()).nan_to_num()
        return torch.stack([loss, 100 * (hits * shares[:, 0]).sum()])
