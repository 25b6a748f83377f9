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


def positive_top1(logits: Tensor) -> Tensor:
    """The percentage of rows in which column 0 leads."""
    logits = logits.detach()
    return 100 * (logits[:, 0] > logits[:, 1:].amax(1)).float().mean()
