"""BatchNorm on consecutive groups of a batch, with the residual sum, the ReLU and the max-pool that follow it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from common import dist
from common.torch_private import BatchNorm

GLOBAL = 0  # as a number of groups: one group that spans the batches of all ranks
FROZEN = -1  # and none: the running statistics normalise, and stay as they are


def grouped_norm(
    x: Tensor, layer: BatchNorm, groups: int, skip: Tensor | None, relu: bool, pool: bool = False, fork: bool = False
) -> Tensor:
    """relu(norm(x) + skip), each group with its own statistics. The layer's running statistics follow group 0.

    `pool` adds a ResNet stem's max-pool. `fork` says that the result will be used twice, once through `forked`.
    """
    if groups == GLOBAL:
        return finish(_GlobalNorm.apply(x, layer.weight, layer.bias, layer), skip, relu, pool)
    if groups == FROZEN:
        y = F.batch_norm(x, layer.running_mean, layer.running_var, layer.weight, layer.bias, False, 0.0, layer.eps)
        return finish(y, skip, relu, pool)
    if groups == 1:
        return finish(BatchNorm.forward(layer, x), skip, relu, pool)
    first, *rest = x.chunk(groups)
    parts = [BatchNorm.forward(layer, first)]
    parts += [F.batch_norm(part, None, None, layer.weight, layer.bias, True, 0.0, layer.eps) for part in rest]
    return finish(torch.cat(parts), skip, relu, pool)


def finish(y: Tensor, skip: Tensor | None, relu: bool, pool: bool) -> Tensor:
    """What follows the normalisation. It may overwrite y."""
    if skip is not None:
        y += skip
    if pool:  # before the ReLU, which gives the same result and leaves it a quarter of the work
        y = F.max_pool2d(y, 3, stride=2, padding=1)
    return y.relu_() if relu else y


def forked(y: Tensor) -> Tensor:
    """y, for its second use. A fused norm gets this use's gradient apart, and adds the two as it reads them."""
    return getattr(y, "fork", y)


def is_ordinary(x: Tensor, layer: BatchNorm) -> bool:
    """Whether this is the case that the fused twins are written for."""
    stock_layer = layer.affine and layer.track_running_stats and layer.momentum is not None
    return stock_layer and x.ndim == 4 and layer.weight.dtype == torch.float32


class _GlobalNorm(torch.autograd.Function):
    """nn.SyncBatchNorm won't do: it refuses a CPU, and on a GPU it makes the host wait in every layer.

    The ranks exchange what the Triton twin exchanges, so one that has fallen back to this stays in step with the rest.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, layer: BatchNorm) -> Tensor:
        count = x.numel() // x.shape[1]
        variance, mean = torch.var_mean(_widened(x), _other_axes(x), correction=0)
        mine = torch.stack([mean, variance, torch.full_like(mean, count), (variance + layer.eps).rsqrt()])
        means, variances, *_ = dist.all_gather(mine[None]).unbind(1)  # each [ranks, channels]
        between_ranks, mean = torch.var_mean(means, 0, correction=0)
        variance = variances.mean(0) + between_ranks
        count = count * dist.world_size()
        if layer.running_mean is not None and layer.running_var is not None and layer.num_batches_tracked is not None:
            layer.num_batches_tracked.add_(1)
            share = layer.momentum if layer.momentum is not None else 1 / layer.num_batches_tracked.to(mean.dtype)
            layer.running_mean.lerp_(mean, share)
            layer.running_var.lerp_(variance * (count / (count - 1)), share)
        ctx.save_for_backward(x, weight, mean, (variance + layer.eps).rsqrt())
        ctx.count = count
        return F.batch_norm(x, mean, variance, weight, bias, training=False, eps=layer.eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight, mean, scale = ctx.saved_tensors
        by_channel = (-1, *[1] * (x.ndim - 2))
        grad = _widened(grad)
        unit = (x - mean.view(by_channel)) * scale.view(by_channel)
        sums = torch.stack([grad.sum(_other_axes(x)), (grad * unit).sum(_other_axes(x))])
        mean_grad, mean_weighted = (dist.all_sum(sums) / ctx.count).view(2, *by_channel)
        gain = scale if weight is None else scale * weight
        grad_x = ((grad - mean_grad - unit * mean_weighted) * gain.view(by_channel)).to(x.dtype)
        # The parameters get this rank's sums alone, since DDP averages their gradients over the ranks.
        return (grad_x, None, None, None) if weight is None else (grad_x, sums[1], sums[0], None)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _other_axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]
