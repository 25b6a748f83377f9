"""MoCo v1 and v2 (arXiv 1911.05722, 2003.04297): a query is told from a queue of keys that a momentum encoder made."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import dist
from moco.methods.queue import enqueue, next_slots
from moco.models import norm
from moco.models.backbones import encode, head_name


class MoCo(nn.Module):
    """`base_encoder(num_classes=dim)` builds a network that ends in a linear layer, as torchvision's do.

    K is the queue's length, m the key encoder's momentum and T the temperature. `bn_groups` splits the global batch
    for BatchNorm; by default a group has about 32 images.
    """

    queue: Tensor  # [dim, K], unit columns
    queue_ptr: Tensor
    queue_images: Tensor  # [K]: the image that each key came from

    def __init__(
        self,
        base_encoder: Callable[..., nn.Module],
        dim: int = 128,
        K: int = 65536,
        m: float = 0.999,
        T: float = 0.07,
        mlp: bool = False,
        *,
        bn_groups: int | None = None,
        symmetric: bool = False,
    ) -> None:
        super().__init__()
        self.K, self.m, self.T, self.bn_groups, self.symmetric = K, m, T, bn_groups, symmetric
        self.micro_batches = 1
        self._grouped_for = 0  # the local batch size that the BatchNorm layers are set up for

        self.encoder_q: Any = base_encoder(num_classes=dim)
        if mlp:
            name = head_name(self.encoder_q)
            last = getattr(self.encoder_q, name)
            setattr(self.encoder_q, name, nn.Sequential(nn.Linear(last.in_features, last.in_features), nn.ReLU(), last))
        norm.group_batch_norms(self.encoder_q)
        self.encoder_k: Any = copy.deepcopy(self.encoder_q).requires_grad_(False)

        self.register_buffer("queue", F.normalize(torch.randn(dim, K), dim=0))
        self.register_buffer("queue_ptr", torch.zeros(1, dtype=torch.long))
        self.register_buffer("queue_images", torch.full((K,), -1), persistent=False)

    def forward(self, im_q: Tensor, im_k: Tensor) -> tuple[Tensor, Tensor]:
        """Logits [N, 1 + K] and their labels, all 0, for two views of this rank's N images. Advances the queue."""
        shuffle = torch.randperm(len(im_q) * dist.world_size()).to(im_q.device)
        dist.broadcast([shuffle])
        logits = self.contrast(im_q, dist.permute(im_k, shuffle.cpu()), shuffle, self.m)
        return logits, logits.new_zeros(len(logits), dtype=torch.long)

    def loss(
        self, im_q: Tensor, im_k: Tensor, shuffle: Tensor, momentum: float | Tensor, images: Tensor | None = None
    ) -> Tensor:
        """The InfoNCE loss, and the percentage of queries whose own key is the nearest. Arguments as in `contrast`."""
        logits = self.contrast(im_q, im_k, shuffle, momentum, images)
        loss = F.cross_entropy(logits, logits.new_zeros(len(logits), dtype=torch.long)) * (1 + self.symmetric)
        return torch.stack([loss, 100 * (logits[:, 0] > logits.detach()[:, 1:].amax(1)).to(loss.dtype).mean()])

    def contrast(
        self, im_q: Tensor, im_k: Tensor, shuffle: Tensor, momentum: float | Tensor, images: Tensor | None = None
    ) -> Tensor:
        """One step's logits; with the symmetric loss, the second direction's follow the first's.

        `im_k` is this rank's share of the global batch in `shuffle` order, so that a key and its query fall in
        different BatchNorm groups. If `images` numbers the global batch, no query meets its own image's old keys.
        """
        self.prepare_groups(len(im_q))
        follow(self.encoder_k, self.encoder_q, momentum)
        mine, natural = dist.share(len(shuffle)), torch.arange(len(shuffle), device=shuffle.device)
        # (query view, its order, key view, the rows that put those keys in the queries' order)
        directions = [(im_q, natural, im_k, shuffle.argsort()), (im_k, shuffle, im_q, shuffle)][: 1 + self.symmetric]

        logits, new_keys = [], []
        for query_view, order, key_view, rows in directions:
            with torch.no_grad():
                keys = dist.all_gather(self._embed(self.encoder_k, key_view))[rows]  # [global N, dim]
            q = self._embed(self.encoder_q, query_view) / self.T  # [N, dim]; cheaper than dividing the logits
            with torch.autocast(q.device.type, enabled=False):  # 1 / T would magnify half precision's rounding
                positive = (q * keys[mine]).sum(1, keepdim=True)  # [N, 1]
                negative = q @ self.queue.clone()  # [N, K]; the backward pass needs the queue as it is now
            if images is not None:
                negative = negative.masked_fill(images[order[mine], None] == self.queue_images, -torch.inf)
            logits.append(torch.cat([positive, negative], 1))
            new_keys.append((keys, order))

        for keys, order in new_keys:
            slots = next_slots(self.queue_ptr, len(keys), self.K)
            enqueue(self.queue, slots, keys)
            if images is not None:
                enqueue(self.queue_images, slots, images[order])
        return torch.cat(logits) if self.symmetric else logits[0]

    def _embed(self, encoder: nn.Module, view: Tensor) -> Tensor:
        return F.normalize(encode(encoder, view, self.micro_batches).to(self.queue.dtype), dim=1)

    def prepare_groups(self, local_batch: int) -> None:
        """Tell the BatchNorm layers how many groups each of their inputs holds."""
        if self.training and local_batch != self._grouped_for:
            devices = dist.world_size()
            groups = self.bn_groups or norm.default_groups(local_batch * devices, devices)
            norm.check_groups(local_batch * devices, groups, devices)
            norm.set_groups(self, groups // (devices * self.micro_batches))
            self._grouped_for = local_batch


@torch.no_grad()
def follow(follower: nn.Module, leader: nn.Module, momentum: float | Tensor) -> None:
    """The momentum update, of parameters only: follower = momentum * follower + (1 - momentum) * leader."""
    slow: list[Tensor] = list(follower.parameters())
    fast: list[Tensor] = list(leader.parameters())
    if isinstance(momentum, Tensor):  # on a schedule, where a CUDA graph would freeze a plain number
        gaps = torch._foreach_sub(fast, slow)
        torch._foreach_mul_(gaps, 1 - momentum)
        torch._foreach_add_(slow, gaps)
    else:
        torch._foreach_lerp_(slow, fast, 1 - momentum)


@torch.no_grad()
def concat_all_gather(tensor: Tensor) -> Tensor:
    """Every rank's tensor, joined along dimension 0, under the name that facebookresearch/moco gives it."""
    return dist.all_gather(tensor)
