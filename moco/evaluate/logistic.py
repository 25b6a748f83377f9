"""Regularised logistic regression, solved rather than trained: several fits at once, on the features' device.

Labels are class numbers, [n] or [n, fits], or boolean tags [n, tags]. Each fit learns from its own subset of the rows.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_AT_ONCE = 2**24  # numbers in a chunk of rows, and weights in a group of fits
_FULL_PRECISION = 2**28  # features up to this many numbers are kept in float32
_ITERATIONS, _HISTORY, _TOLERANCE = 150, 8, 2e-5


class Heads(NamedTuple):
    weight: Tensor  # [fits, outputs, width]
    bias: Tensor  # [fits, outputs]

    def logits(self, features: Tensor, fit: int = 0) -> Tensor:
        return F.linear(features.float(), self.weight[fit], self.bias[fit])


class Problem:
    """The features are centred and, with `standardise`, scaled one by one; else all by one factor."""

    def __init__(self, features: Tensor, labels: Tensor, outputs: int, *, standardise: bool) -> None:
        self.labels, self.outputs, self.device = labels, outputs, features.device
        self.has_tags = labels.dtype == torch.bool
        self._rows = max(1, _AT_ONCE // max(features.shape[1], 8 * outputs))
        chunks = features.split(self._rows)
        self._mean = torch.stack([chunk.float().sum(0) for chunk in chunks]).sum(0) / len(features)
        kept = torch.float32 if features.numel() <= _FULL_PRECISION else features.dtype
        self._chunks = [(chunk - self._mean).to(kept) for chunk in chunks]
        covariance = sum((x.float().T @ x.float()).cpu().double() for x in self._chunks) / len(features)
        assert isinstance(covariance, Tensor)
        typical = covariance.diagonal().mean() + 1e-30
        # A feature that is nearly constant must not be blown up.
        scales = ((covariance.diagonal() + 0.01 * typical) if standardise else typical.expand(len(covariance))).rsqrt()
        variances, axes = torch.linalg.eigh(covariance * scales * scales[:, None])
        used = slice(-min(len(features), len(variances)), None)  # the solution lies in the span of the rows
        self._variances = variances[used].clamp(min=0).float().to(self.device)
        self._axes = (scales[:, None] * axes[:, used]).float().to(self.device)  # [width, axes]

    def path(self, members: Tensor, strengths: list[float]) -> Iterator[Heads]:
        """For each strength, from the last one's solution: minimise the summed loss + strength / 2 * |weights|^2.

        `members` is [n, fits]: whether each row counts, or how much.
        """
        fits, size = members.shape[1], max(1, _AT_ONCE // (self._axes.numel() // len(self._variances) * self.outputs))
        weights = torch.zeros(len(self._variances), fits, self.outputs, device=self.device)
        biases = torch.zeros(fits, self.outputs, device=self.device)
        for strength in strengths:
            for group in (slice(start, start + size) for start in range(0, fits, size)):
                labels = self.labels if self.has_tags else self.labels.view(len(members), -1).expand(-1, fits)[:, group]
                weights[:, group], biases[group] = self._solve(
                    labels, members[:, group], strength, weights[:, group], biases[group]
                )
            weight = torch.einsum("wa,afo->fow", self._axes, weights)
            yield Heads(weight, biases - weight @ self._mean)

    @torch.no_grad()
    def _solve(
        self, labels: Tensor, members: Tensor, strength: float, weights: Tensor, biases: Tensor
    ) -> tuple[Tensor, Tensor]:
        counts = members.sum(0).clamp(min=1)
        shares, penalties = members / counts, (strength / counts)[:, None]
        # Along the covariance's axes, and in units of the likely curvature, L-BFGS needs few steps.
        curvature = 0.3 / (3 if self.has_tags else self.outputs)
        variances = torch.cat([self._variances, self._variances.new_ones(1)])[:, None, None]
        units = (curvature * variances + penalties).rsqrt()  # [axes + 1, fits, 1]
        unknowns = torch.cat([weights, biases[None]]) / units
        optimizer = torch.optim.LBFGS(
            [unknowns],
            max_iter=_ITERATIONS,
            history_size=_HISTORY,
            tolerance_change=_TOLERANCE * len(counts) / 10,
            line_search_fn="strong_wolfe",
        )

        def objective() -> Tensor:
            weights, biases = (unknowns * units).split([len(units) - 1, 1])
            weight, total = self._axes @ weights.flatten(1), (penalties * weights.square()).sum() / 2
            weight_gradient, bias_gradient = torch.zeros_like(weight), torch.zeros_like(biases)
            for x, y, share in zip(self._chunks, labels.split(self._rows), shares.split(self._rows), strict=True):
                losses, errors = _losses_and_errors((x.float() @ weight).unflatten(1, biases.shape[1:]) + biases, y)
                total += (losses * share).sum()
                errors *= share[:, :, None]
                weight_gradient.addmm_(x.float().T, errors.flatten(1))
                bias_gradient += errors.sum(0)
            along_axes = (self._axes.T @ weight_gradient).view_as(weights) + penalties * weights
            unknowns.grad = torch.cat([along_axes, bias_gradient]) * units
            return total

        optimizer.step(objective)  # type: ignore[arg-type]
        solution = unknowns * units
        return solution[:-1], solution[-1]


def _losses_and_errors(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """From [n, fits, outputs]: each fit's loss, and its gradient."""
    if labels.dtype == torch.bool:
        targets = labels[:, None].float()
        return (F.softplus(logits) - targets * logits).sum(2), logits.sigmoid() - targets
    logs, targets = logits.log_softmax(2), labels[..., None]
    losses = -logs.gather(2, targets)[..., 0]
    return losses, logs.exp_().scatter_add_(2, targets, -torch.ones_like(losses)[..., None])
