"""Losses over unit vectors, in full precision."""

from typing import NamedTuple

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


class Target(NamedTuple):
    """Over a key and a bank. A cross-entropy needs no more of it than the mean of their vectors under it."""

    k: Tensor  # [N, dim]
    bank: Tensor  # [K, dim]
    left_out: Tensor | None  # [N, K]: an image's own entries in the bank
    mean: Tensor  # [N, dim]


@torch.no_grad()
def soft_target(k: Tensor, bank: Tensor, *, share: float, key_T: float, own: float, left_out: Tensor | None) -> Target:
    """Split one-hot on the key, and by `share` the softmax of the key's similarities, with `own` as that to itself.

    MoCo has a share of 0. SCE has 0.5, with an `own` of 0; distillation has 1, with an `own` of 1.
    """
    if not share:
        return Target(k, bank, left_out, k)
    with torch.autocast(k.device.type, enabled=False):
        _, neighbours, _ = _softmax_mean(k / key_T, torch.full_like(k[:, :1], own / key_T), k, bank, left_out)
    return Target(k, bank, left_out, torch.lerp(k, neighbours, share))


def soft_contrast(q: Tensor, target: Target, T: float) -> tuple[Tensor, Tensor]:
    """The cross-entropy of softmax([q.k, q.bank] / T) against the target, and the percentage whose key is the nearest.

    Its gradient by q is (the mean vector under that softmax - the target's) / T. That is at hand after the forward
    pass, so no [N, K] matrix waits for the backward pass, and the bank may change meanwhile.
    """
    with torch.autocast(q.device.type, enabled=False):
        q = F.normalize(q, dim=1) / T
        with torch.no_grad():
            own = (q * target.k).sum(1, keepdim=True)
            log_sum, mean, is_nearest = _softmax_mean(q, own, target.k, target.bank, target.left_out)
        losses = log_sum + ((q - q.detach()) * mean).sum(1) - (q * target.mean).sum(1)
    return losses.mean(), 100 * is_nearest.float().mean()


def _softmax_mean(
    x: Tensor, own: Tensor, k: Tensor, bank: Tensor, left_out: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Of the logits [own, x.bank]: their log-sum-exp, the mean of [k, bank] under their softmax, and if `own` leads."""
    logits = x @ bank.T  # the one [N, K] matrix, which is changed in place
    if left_out is not None:
        logits.masked_fill_(left_out, -torch.inf)
    rival = logits.amax(1, keepdim=True)
    top = torch.maximum(own, rival)
    weights, own_weight = logits.sub_(top).exp_(), (own - top).exp()
    total = own_weight + weights.sum(1, keepdim=True)
    return (top + total.log())[:, 0], (own_weight * k + weights @ bank) / total, (own > rival)[:, 0]
