"""For code written against facebookresearch/moco. The method itself is in `methods/queue.py`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from common import dist
from moco.config.groups import check_groups, default_groups
from moco.kernels.contrast import Pair
from moco.methods.method import Inputs, Metrics, momentum_update
from moco.methods.queue import Keys, MoCoQueue
from moco.methods.table import QueueOptions
from moco.models import norm
from moco.models.heads import without_head


class MoCo(MoCoQueue):
    """`base_encoder(num_classes=dim)` builds a network that ends in a linear layer, as torchvision's do.

    K is the queue's length, m the key encoder's momentum and T the temperature. `bn_groups` splits the global batch
    for BatchNorm; by default a group has about 32 images.
    """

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
        super().__init__(QueueOptions(moco_dim=dim, moco_k=K, mlp=bool(mlp), symmetric=bool(symmetric)), base_encoder)
        self.m = m
        self.T = T
        self.bn_groups = bn_groups
        self._norms_are_checked = False
        norm.group_batch_norms(self)

    def forward(self, im_q: Tensor, im_k: Tensor) -> tuple[Tensor, Tensor]:
        """Logits [N, 1 + K] and their labels, all 0, for two views of this rank's N images. Advances the queue."""
        shuffle = torch.randperm(len(im_q) * dist.world_size()).to(im_q.device)
        dist.broadcast([shuffle])
        momentum_update(self.encoder_k, self.encoder_q, self.m)
        pairs, new_keys = self.encode_views(Inputs([im_q, dist.permute(im_k, shuffle.cpu())], {}, shuffle))
        queue = self.queue.clone()  # the backward pass needs it as it is now
        with torch.autocast(queue.device.type, enabled=False):
            logits = torch.cat([self.logits(pair, queue) for pair in pairs])
        for keys in new_keys:
            self.enqueue(keys)
        return logits, logits.new_zeros(len(logits), dtype=torch.long)

    def loss(self, im_q: Tensor, im_k: Tensor, shuffle: Tensor, momentum: Any) -> Metrics:  # type: ignore[override]
        """For a loop that draws the shuffle itself: `im_k` is this rank's share of the batch in that order."""
        return super().loss(Inputs([im_q, im_k], {"momentum": momentum}, shuffle))

    def encode_views(self, inputs: Inputs) -> tuple[list[Pair], list[Keys]]:
        if self.training:  # only now is the batch's size known
            devices = dist.world_size()
            batch_size = len(inputs.views[0]) * devices
            groups = self.bn_groups or default_groups(batch_size, devices)
            check_groups(batch_size, groups, devices)
            at_once = groups // (devices * self.micro_batches)
            norm.set_groups(self, at_once)
            if at_once > 1 and not self._norms_are_checked:
                norm.check_separable(without_head(self.encoder_q), inputs.views[0].shape[1:])
                self._norms_are_checked = True
        return super().encode_views(inputs)


@torch.no_grad()
def concat_all_gather(tensor: Tensor) -> Tensor:
    """Every rank's tensor, joined along dimension 0, under the name that facebookresearch/moco gives it."""
    return dist.all_gather(tensor)
