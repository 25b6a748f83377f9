"""Muon (Jordan et al., 2024): momentum whose step moves a weight matrix equally far in all its directions."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adamw import adamw

from common import torch_private
from moco.kernels import orthogonal

_ADAMW_RMS = 0.2  # the size of a typical AdamW step, so that one --lr serves both rules (arXiv 2502.16982)


class Muon(Optimizer):
    """Biases and gains get AdamW. torch.optim.Muon won't do: it refuses them, and convolutions too."""

    def __init__(self, params: Iterable[Any], momentum: float, weight_decay: float, *, bf16: bool) -> None:
        super().__init__(params, {"lr": 0.0, "momentum": momentum, "weight_decay": weight_decay})
        self.bf16 = bf16
        self.orthogonalise: Callable[..., list[Tensor]] = orthogonal.one_by_one

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            trained = [p for p in group["params"] if p.grad is not None]
            self._step_matrices([p for p in trained if p.ndim > 1], group)
            self._step_vectors([p for p in trained if p.ndim <= 1], group)

    def _step_matrices(self, weights: list[Any], group: dict[str, Any]) -> None:
        if not weights:
            return
        gradients = [p.grad for p in weights]
        velocities = [self.state[p]["velocity"] for p in weights]
        torch_private.foreach_lerp_(velocities, gradients, 1 - group["momentum"])
        ahead = torch_private.foreach_lerp(gradients, velocities, group["momentum"])  # Nesterov's
        # A row for each output. The order of the columns makes no difference, and this one is channels-last memory's.
        matrices = [_wide(tensor.movedim(1, -1).flatten(1)) for tensor in ahead]
        updates = self.orthogonalise(matrices, torch.bfloat16 if self.bf16 else weights[0].dtype)
        torch_private.foreach_mul_(updates, [_ADAMW_RMS * update.shape[1] ** 0.5 for update in updates])
        torch_private.foreach_mul_(updates, group["lr"])
        torch_private.foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        torch_private.foreach_sub_(weights, list(map(_shaped_like, weights, updates)))

    def _step_vectors(self, vectors: list[Any], group: dict[str, Any]) -> None:
        if not vectors:
            return
        adamw(
            params=vectors,
            grads=[p.grad for p in vectors],
            exp_avgs=[self.state[p]["exp_avg"] for p in vectors],
            exp_avg_sqs=[self.state[p]["exp_avg_sq"] for p in vectors],
            max_exp_avg_sqs=[],
            state_steps=[self.state[p]["step"] for p in vectors],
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


def _wide(matrix: Tensor) -> Tensor:
    return matrix.T if len(matrix) > matrix.shape[1] else matrix


def _shaped_like(weight: Tensor, update: Tensor) -> Tensor:
    """Undoes the flattening and `_wide`. One update laid out unlike its weight would cost every weight a launch."""
    rows = update if len(update) == len(weight) else update.T
    return rows.contiguous().view(weight.movedim(1, -1).shape).movedim(-1, 1)
