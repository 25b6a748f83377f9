"""MoCo v3 (arXiv 2104.02057): no queue; each query is told from the keys of the whole global batch."""

import copy
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import dist
from moco.builder import follow
from moco.models.backbones import encode, head_name
from moco.models.vit import VisionTransformer


class MoCoV3(nn.Module):
    """The attribute names are those of facebookresearch/moco-v3's checkpoints."""

    def __init__(
        self, base_encoder: Callable[..., nn.Module], dim: int, mlp_dim: int, T: float, *, predictor: bool = True
    ) -> None:
        super().__init__()
        self.T = T
        self.micro_batches = 1
        self.base_encoder: Any = base_encoder(num_classes=dim)
        name, is_vit = head_name(self.base_encoder), isinstance(self.base_encoder, VisionTransformer)
        width = getattr(self.base_encoder, name).in_features
        setattr(self.base_encoder, name, _mlp(width, *[mlp_dim] * (1 + is_vit), dim, last_norm=True))  # the projector
        self.momentum_encoder: Any = copy.deepcopy(self.base_encoder).requires_grad_(False)
        self.predictor = _mlp(dim, mlp_dim, dim, last_norm=is_vit) if predictor else nn.Identity()

    def loss(self, first: Tensor, second: Tensor, momentum: float | Tensor) -> Tensor:
        """The loss summed over both directions, and the percentage of queries whose own key is the nearest."""
        follow(self.momentum_encoder, self.base_encoder, momentum)
        return self._contrast(first, second) + self._contrast(second, first)

    def _contrast(self, query_view: Tensor, key_view: Tensor) -> Tensor:
        full = next(self.base_encoder.parameters()).dtype
        with torch.no_grad():
            keys = dist.all_gather(encode(self.momentum_encoder, key_view, self.micro_batches).to(full))
        q = self.predictor(encode(self.base_encoder, query_view, self.micro_batches)).to(full)
        with torch.autocast(q.device.type, enabled=False):
            logits = F.normalize(q, dim=1) @ F.normalize(keys, dim=1).T / self.T  # [N, global N]
        labels = torch.arange(len(keys), device=q.device)[dist.share(len(keys))]
        loss = 2 * self.T * F.cross_entropy(logits, labels)
        return torch.stack([loss, 50 * (logits.argmax(1) == labels).to(full).mean()])


def _mlp(*widths: int, last_norm: bool) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers[:-2], *[nn.BatchNorm1d(widths[-1], affine=False)] * last_norm)
