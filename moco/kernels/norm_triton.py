"""`norm.grouped_norm` in Triton: two passes over the activations forward (one if frozen), and two backward."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from common import dist
from common.torch_private import BatchNorm
from moco.kernels import norm
from moco.kernels import norm_triton_programs as programs
from moco.kernels.norm_triton_programs import CHANNELS, MOMENTS, ROWS

_MAX_STRIPS = 128  # a sum over rows is split into strips
_PROGRAMS = 1056  # to fill an H100: 8 for each of its 132 multiprocessors


def grouped_norm(
    x: Tensor, layer: BatchNorm, groups: int, skip: Tensor | None, relu: bool, pool: bool = False, fork: bool = False
) -> Tensor:
    if not norm.is_ordinary(x, layer) or (pool and (skip is not None or not relu)):
        return norm.grouped_norm(x, layer, groups, skip, relu, pool)
    y, second = _GroupedNorm.apply(x, skip, layer.weight, layer.bias, layer, groups, relu, pool)
    if fork and relu and (pool or skip is not None):  # where the backward pass writes the gated gradient anyway
        y.fork = second
    result: Tensor = y
    return result


class _Tiling(NamedTuple):
    groups: int
    rows: int
    channels: int
    across: int  # tiles along the channels
    down: int  # tiles along one group's rows
    strips: int
    strip_rows: int

    @classmethod
    def of(cls, x: Tensor, groups: int) -> "_Tiling":
        groups = 1 if groups in (norm.GLOBAL, norm.FROZEN) else groups
        channels = x.shape[1]
        rows = x.numel() // (groups * channels)
        across = -(-channels // CHANNELS.value)
        down = -(-rows // ROWS.value)
        wanted = max(1, min(_MAX_STRIPS, _PROGRAMS // (groups * across)))
        strip_tiles = -(-down // wanted)
        return cls(groups, rows, channels, across, down, -(-down // strip_tiles), strip_tiles * ROWS.value)

    @property
    def tile_grid(self) -> tuple[int, int]:
        return self.down * self.across, self.groups

    @property
    def strip_grid(self) -> tuple[int, int]:
        return self.strips * self.across, self.groups


class _GroupedNorm(torch.autograd.Function):
    """Returns its result twice, as two names for one tensor, so that each name's gradient arrives on its own."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        skip: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        layer: BatchNorm,
        groups: int,
        relu: bool,
        pool: bool,
    ) -> tuple[Tensor, Tensor]:
        x = _channels_last(x)
        skip = None if skip is None else _channels_last(skip.to(x.dtype))
        tiling = _Tiling.of(x, groups)
        moments = _moments(x, layer, groups)
        shared = (moments, weight, bias, tiling.rows, tiling.channels)
        peaks = x  # the inputs that reached y
        taps = None  # and where in their windows they lay
        if pool:
            count, channels, height, width = x.shape
            y = x.new_empty(count, (height + 1) // 2, (width + 1) // 2, channels).permute(0, 3, 1, 2)
            pooled = _Tiling.of(y, groups)
            if for_backward := any(ctx.needs_input_grad):
                peaks = torch.empty_like(y)
                taps = torch.empty_like(y, dtype=torch.int8)
            programs.norm_apply_and_pool[pooled.tile_grid](
                x, y, peaks, taps, *shared, pooled.rows, height, width, for_backward
            )
        else:
            y = torch.empty_like(x)
            programs.norm_apply[tiling.tile_grid](x, skip, y, *shared, skip is not None, relu)
        # Without a residual or a pool, the ReLU's gate follows from x, which spares the backward pass a read of y.
        gate = y if relu and (pool or skip is not None) else None
        ctx.save_for_backward(x, peaks, taps, gate, moments, weight, bias)
        ctx.groups = groups
        ctx.relu = relu
        ctx.has_skip = skip is not None
        ctx.set_materialize_grads(False)
        return y, y.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        x, peaks, taps, y, moments, weight, bias = ctx.saved_tensors
        inputs = _Tiling.of(x, ctx.groups)
        outputs = _Tiling.of(peaks, ctx.groups)
        gate_by_y = y is not None
        gate_by_x = ctx.relu and y is None
        grad_y, *others = (_channels_last(grad) for grad in grads if grad is not None)
        grad_fork = others[0] if others else None
        gated = torch.empty_like(peaks) if gate_by_y else grad_y
        grad_x = torch.empty_like(x)
        partial = weight.new_empty(outputs.groups, outputs.strips, 2, outputs.channels)
        programs.norm_strip_gradients[outputs.strip_grid](
            *(peaks, y, grad_y, grad_fork, gated, partial, moments, weight, bias),
            *(outputs.rows, outputs.channels, outputs.strips, outputs.strip_rows),
            *(grad_fork is not None, gate_by_y, gate_by_x),
        )
        sums = partial.sum(1)  # [groups, 2, channels]
        group_sums = dist.all_sum(sums[0]) if ctx.groups == norm.GLOBAL else sums
        programs.norm_input_gradient[inputs.tile_grid](
            *(x, gated, taps, grad_x, group_sums, moments, weight, bias),
            *(inputs.rows, inputs.channels, outputs.rows, *x.shape[2:]),
            *(taps is not None, gate_by_x),
        )
        grad_bias, grad_weight = sums.sum(0)
        return grad_x, gated if ctx.has_skip else None, grad_weight, grad_bias, None, None, None, None


def _moments(x: Tensor, layer: BatchNorm, groups: int) -> Tensor:
    """[groups, MOMENTS, channels]. Updates the layer's running statistics."""
    if groups == norm.FROZEN:
        mean = layer.running_mean
        variance = layer.running_var
        assert mean is not None and variance is not None
        # As if from endless rows: the terms of the gradient that pass through the statistics then vanish.
        return torch.stack([mean, variance, torch.full_like(mean, torch.inf), (variance + layer.eps).rsqrt()])[None]
    tiling = _Tiling.of(x, groups)

    def combine(parts: Tensor, track: bool) -> Tensor:
        moments = parts.new_empty(tiling.groups, MOMENTS.value, tiling.channels)
        running = (layer.running_mean, layer.running_var, layer.num_batches_tracked)
        programs.norm_statistics[tiling.across, tiling.groups](
            parts, moments, *running, tiling.channels, parts.shape[1], layer.eps, layer.momentum, int(track)
        )
        return moments

    strips = layer.weight.new_empty(tiling.groups, tiling.strips, MOMENTS.value, tiling.channels)
    programs.norm_strip_moments[tiling.strip_grid](
        x, strips, tiling.rows, tiling.channels, tiling.strips, tiling.strip_rows
    )
    if groups == norm.GLOBAL:
        return combine(dist.all_gather(combine(strips, track=False))[None], track=True)
    return combine(strips, track=True)


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)
