"""BatchNorm over the global batch, for MoCo v3."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from common import dist
from moco import norm
from moco.kernels.norm import add_and_activate


def synchronise_batch_norms(model: nn.Module, device: torch.device) -> None:
    if dist.world_size() == 1:
        norm.group_batch_norms(model)  # one group is the global batch, and gets the fused kernels
    elif device.type == "cuda":
        nn.SyncBatchNorm.convert_sync_batchnorm(model)
    else:  # the stock layer refuses to run on a CPU
        norm.group_batch_norms(model)
        norm.set_kernel(model, _global_norm)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return dist.all_sum(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:  # type: ignore[override]
        return dist.all_sum(grad.contiguous())


def _global_norm(x: Tensor, layer: _BatchNorm, groups: int, skip: Tensor | None, relu: bool) -> Tensor:
    axes, count = [0, *range(2, x.ndim)], x.numel() // x.shape[1] * dist.world_size()
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    mean = _SumOverRanks.apply(wide.sum(axes, keepdim=True)) / count
    centred = wide - mean
    variance = _SumOverRanks.apply(centred.square().sum(axes, keepdim=True)) / count
    if layer.running_mean is not None and layer.running_var is not None and layer.num_batches_tracked is not None:
        layer.num_batches_tracked.add_(1)
        rate = 1 / float(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
        layer.running_mean.lerp_(mean.detach().flatten(), rate)
        layer.running_var.lerp_(variance.detach().flatten() * count / (count - 1), rate)
    y = centred * (variance + layer.eps).rsqrt()
    if layer.affine:
        y = y * layer.weight.view_as(mean) + layer.bias.view_as(mean)
    return add_and_activate(y.to(x.dtype), skip, relu)
