"""The cross-entropy of queries against their keys and a queue, without an [N, K] matrix kept for the backward pass.

Its plain twins are the methods' own: `MoCoQueue.contrast` and `Adapt.distil`. Change a loss there.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_MASKED = -1e30  # as a logit. With -inf, a soft target's 0 would make the cross-entropy NaN


class Pair(NamedTuple):
    """Queries, and the key that each must find."""

    q: Tensor  # [N, dim]
    k: Tensor  # [N, dim], unit rows
    masked: Tensor | None  # [N, K]: each image's own entries in the queue, which are no negatives

    def negatives(self, x: Tensor, queue: Tensor) -> Tensor:
        """[N, K]: x @ queue, where an image's own entries get no share of a softmax."""
        products = x @ queue
        return products if self.masked is None else products.masked_fill_(self.masked, _MASKED)


# From a pair and a queue of [dim, K]: the loss, and the percentage of queries whose own key is the nearest.
Contrast = Callable[[Pair, Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class LeanContrast:
    """The target is one-hot on the key, but for `soft_share` of it, which is the softmax of the key's similarities.

    The gradient by a query is (the mean vector under its softmax - the mean vector under the target) / temperature.
    That is at hand after the forward pass, so the queue may change before the backward pass.
    """

    temperature: float
    soft_share: float
    key_temperature: float
    own_similarity: float  # of a key to itself, in the target

    def __call__(self, pairs: Sequence[Pair], queue: Tensor) -> list[tuple[Tensor, Tensor]]:
        """A `Contrast` of each pair. Pairs with the same tensor of keys share the work on their target."""
        with torch.autocast(queue.device.type, enabled=False):
            by_keys = {id(pair.k): pair for pair in pairs}
            target_means = {keys: self._target_mean(pair, queue) for keys, pair in by_keys.items()}
            return [self._cross_entropy(pair, queue, target_means[id(pair.k)]) for pair in pairs]

    @torch.no_grad()
    def _target_mean(self, pair: Pair, queue: Tensor) -> Tensor:
        if not self.soft_share:
            return pair.k
        own = torch.full_like(pair.k[:, :1], self.own_similarity / self.key_temperature)
        neighbours = _softmax(pair.k / self.key_temperature, own, pair, queue).mean
        return torch.lerp(pair.k, neighbours, self.soft_share)

    def _cross_entropy(self, pair: Pair, queue: Tensor, target_mean: Tensor) -> tuple[Tensor, Tensor]:
        q = F.normalize(pair.q, dim=1) / self.temperature
        with torch.no_grad():
            softmax = _softmax(q, (q * pair.k).sum(1, keepdim=True), pair, queue)
        log_sum = softmax.log_sum + ((q - q.detach()) * softmax.mean).sum(1)  # adds 0, and the log-sum-exp's gradient
        losses = log_sum - (q * target_mean).sum(1)
        return losses.mean(), 100 * softmax.own_leads.float().mean()


class _Softmax(NamedTuple):
    log_sum: Tensor  # [N]: the logits' log-sum-exp
    mean: Tensor  # [N, dim]: of the key and the queue, weighted by the softmax
    own_leads: Tensor  # [N]


def _softmax(x: Tensor, own: Tensor, pair: Pair, queue: Tensor) -> _Softmax:
    """Of the logits [own, x @ queue]."""
    logits = pair.negatives(x, queue)  # the one [N, K] matrix, which is changed in place
    hardest = logits.amax(1, keepdim=True)
    top = torch.maximum(own, hardest)
    weights = logits.sub_(top).exp_()
    own_weight = (own - top).exp()
    total = own_weight + weights.sum(1, keepdim=True)
    return _Softmax(
        log_sum=(top + total.log())[:, 0],
        mean=(own_weight * pair.k + weights @ queue.T) / total,
        own_leads=(own > hardest)[:, 0],
    )
