"""Muon (Jordan et al., 2024): momentum whose step moves a weight matrix equally far in all its directions."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adamw import adamw

_QUINTIC, _ROUNDS = (3.4445, -4.7750, 2.0315), 5
_ADAMW_RMS = 0.2  # the size of a typical AdamW step, so that one rate serves both rules (arXiv 2502.16982)


class Muon(Optimizer):
    """Biases and gains get AdamW. torch.optim.Muon won't do: it refuses them, and convolutions too."""

    def __init__(self, params: Iterable[Any], momentum: float, weight_decay: float, *, bf16: bool) -> None:
        super().__init__(params, {"lr": 0.0, "momentum": momentum, "weight_decay": weight_decay})
        self.bf16 = bf16

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            trained = [p for p in group["params"] if p.grad is not None]
            for parameter in trained:
                if parameter.ndim > 1:
                    self._step_matrix(parameter, parameter.grad, group)
            self._step_vectors([p for p in trained if p.ndim <= 1], group)

    def _step_matrix(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        velocity = self.state[weight]["velocity"].lerp_(gradient, 1 - group["momentum"])
        ahead = gradient.lerp(velocity, group["momentum"])  # Nesterov's
        # A row for each output. The order of the columns makes no difference, and this one is channels-last memory's.
        rows, weight = ahead.movedim(1, -1).flatten(1), weight.movedim(1, -1)
        update = _orthogonalised(rows.bfloat16() if self.bf16 else rows).to(weight.dtype)
        update *= group["lr"] * _ADAMW_RMS * max(rows.shape) ** 0.5
        weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update.reshape(weight.shape))

    def _step_vectors(self, vectors: list[Any], group: dict[str, Any]) -> None:
        if not vectors:
            return
        means, squares, steps = ([self.state[p][key] for p in vectors] for key in ("exp_avg", "exp_avg_sq", "step"))
        adamw(
            vectors,
            [p.grad for p in vectors],
            means,
            squares,
            [],
            steps,
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            beta1=0.9,
            beta2=0.999,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
            fused=not vectors[0].is_mps,
            capturable=vectors[0].is_cuda,
        )


def _orthogonalised(matrix: Tensor) -> Tensor:
    """The same singular vectors, with singular values near 1: a Newton-Schulz iteration, of matrix products alone."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalised(matrix.T).T
    a, b, c = _QUINTIC
    x = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(_ROUNDS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
