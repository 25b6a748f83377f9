"""Losses over unit vectors, in full precision."""

import torch
import torch.nn.functional as F
from torch import Tensor

from common import dist


def in_batch_contrast(q: Tensor, k: Tensor, T: float) -> tuple[Tensor, Tensor]:
    """InfoNCE against the keys of the global batch, and the percentage of queries whose own key is the nearest."""
    keys = F.normalize(dist.all_gather(k), dim=1)  # [global N, dim]
    with torch.autocast(q.device.type, enabled=False):
        logits = F.normalize(q, dim=1) @ keys.T / T  # [N, global N]
    labels = torch.arange(len(keys), device=q.device)[dist.share(len(keys))]
    return F.cross_entropy(logits, labels), 100 * (logits.argmax(1) == labels).float().mean()


def soft_contrast(q: Tensor, k: Tensor, bank: Tensor, *, T: float, key_T: float, left_out: Tensor) -> Tensor:
    """The query should rank its own key and the bank's as that key does: the cross-entropy of the two softmaxes.

    q and k are [N, dim], the bank is [K, dim], and `left_out` [N, K] marks a query's own entry in it.
    As key_T falls to 0, the target turns one-hot, and this becomes InfoNCE.
    """

    def similarities(x: Tensor) -> Tensor:  # [N, 1 + K]; -100 is far below any cosine, and keeps 0 * it finite
        return torch.cat([(x * k).sum(1, keepdim=True), (x @ bank.T).masked_fill(left_out, -100)], 1)

    with torch.autocast(q.device.type, enabled=False):
        return F.cross_entropy(similarities(F.normalize(q, dim=1)) / T, (similarities(k) / key_T).softmax(1))
