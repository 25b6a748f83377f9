"""`norm.grouped_norm` in Triton: two passes over the activations forward, and two backward.

In memory, a channels-last batch is an array of [groups, rows, channels], where a row is one pixel of one image.
Grid axis 0 counts tiles, channels fastest, and axis 1 counts groups: CUDA allows only 65,535 on axis 1.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from moco.kernels import norm

ROWS = tl.constexpr(64)  # a tile's size
CHANNELS = tl.constexpr(64)
MAX_STRIPS = tl.constexpr(128)  # a sum over rows is split into strips, whose partial sums fit one tile
_PROGRAMS = 1056  # to fill an H100: 8 for each of its 132 multiprocessors


@triton.jit
def _position(channels: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's group, its number along the rows, and its columns."""
    across = tl.cdiv(channels, CHANNELS)
    columns = tl.program_id(0) % across * CHANNELS + tl.arange(0, CHANNELS)
    return tl.program_id(1), tl.program_id(0) // across, columns


@triton.jit
def _tile(
    group: tl.tensor, first_row: tl.tensor, columns: tl.tensor, rows: tl.tensor, channels: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's offsets, and which of them exist."""
    start = (group.to(tl.int64) * rows + first_row) * channels
    lines = tl.arange(0, ROWS)[:, None]
    inside = (first_row + lines < rows) & (columns[None, :] < channels)
    return start + (lines * channels + columns[None, :]), inside


@triton.jit
def _read(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(pointers, inside, 0.0).to(tl.float32)


@triton.jit
def _line(table: tl.tensor, line: tl.tensor, columns: tl.tensor, channels: tl.tensor) -> tl.tensor:
    """One line of a [lines, channels] table, shaped to broadcast over a tile."""
    return _read(table + line * channels + columns, columns < channels)[None, :]


@triton.jit
def _store_pair(
    table: tl.tensor, pair: tl.tensor, columns: tl.tensor, channels: tl.tensor, first: tl.tensor, second: tl.tensor
) -> None:
    tl.store(table + 2 * pair * channels + columns, first, columns < channels)
    tl.store(table + (2 * pair + 1) * channels + columns, second, columns < channels)


@triton.jit(do_not_specialize=["rows", "strips", "strip_rows"])
def _strip_moments(
    x: tl.tensor, partial: tl.tensor, rows: tl.tensor, channels: tl.tensor, strips: tl.tensor, strip_rows: tl.tensor
) -> None:
    group, strip, columns = _position(channels)
    # Distances from the group's first row: raw squares would cancel where the mean dwarfs the spread.
    origin = _line(x, group.to(tl.int64) * rows, columns, channels)
    total = tl.zeros((ROWS, CHANNELS), tl.float32)
    squares = tl.zeros((ROWS, CHANNELS), tl.float32)
    for offset in range(0, strip_rows, ROWS):
        at, inside = _tile(group, strip * strip_rows + offset, columns, rows, channels)
        distance = tl.where(inside, _read(x + at, inside) - origin, 0.0)
        total += distance
        squares += distance * distance
    _store_pair(partial, group * strips + strip, columns, channels, tl.sum(total, 0), tl.sum(squares, 0))


@triton.jit(do_not_specialize=["rows", "strips"])
def _statistics(
    x: tl.tensor,
    partial: tl.tensor,
    statistics: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    batches_seen: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    strips: tl.tensor,
    eps: tl.tensor,
    momentum: tl.tensor,
) -> None:
    group, _, columns = _position(channels)
    real = columns < channels
    strip = tl.arange(0, MAX_STRIPS)[:, None]
    at = partial + 2 * (group * strips + strip) * channels + columns[None, :]
    inside = (strip < strips) & real[None, :]
    drift = tl.sum(_read(at, inside), 0) / rows
    variance = tl.sum(_read(at + channels, inside), 0) / rows - drift * drift
    variance = tl.where(variance < 0, 0.0, variance)
    mean = drift + _read(x + group.to(tl.int64) * rows * channels + columns, real)
    _store_pair(statistics, group, columns, channels, mean, tl.rsqrt(variance + eps))
    if group == 0:
        old_mean, old_var = _read(running_mean + columns, real), _read(running_var + columns, real)
        tl.store(running_mean + columns, old_mean + momentum * (mean - old_mean), real)
        tl.store(running_var + columns, old_var + momentum * (variance * rows / (rows - 1) - old_var), real)
        if tl.program_id(0) == 0:
            tl.atomic_add(batches_seen, 1)


@triton.jit(do_not_specialize=["rows"])
def _normalise(
    x: tl.tensor,
    skip: tl.tensor,
    y: tl.tensor,
    statistics: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    SKIP: tl.constexpr,
    RELU: tl.constexpr,
) -> None:
    group, tile, columns = _position(channels)
    at, inside = _tile(group, tile * ROWS, columns, rows, channels)
    mean, scale = _line(statistics, 2 * group, columns, channels), _line(statistics, 2 * group + 1, columns, channels)
    unit = (_read(x + at, inside) - mean) * scale
    value = unit * _line(weight, 0, columns, channels) + _line(bias, 0, columns, channels)
    if SKIP:
        value += _read(skip + at, inside)
    if RELU:
        value = tl.where(value < 0, 0.0, value)  # tl.maximum would hide a NaN
    tl.store(y + at, value, inside)


@triton.jit(do_not_specialize=["rows", "strips", "strip_rows"])
def _strip_gradients(
    x: tl.tensor,
    y: tl.tensor,
    grad_y: tl.tensor,
    grad_skip: tl.tensor,
    partial: tl.tensor,
    statistics: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    strips: tl.tensor,
    strip_rows: tl.tensor,
    GATE_BY_Y: tl.constexpr,
    GATE_BY_X: tl.constexpr,
) -> None:
    group, strip, columns = _position(channels)
    mean, scale = _line(statistics, 2 * group, columns, channels), _line(statistics, 2 * group + 1, columns, channels)
    gain, shift = _line(weight, 0, columns, channels), _line(bias, 0, columns, channels)
    total = tl.zeros((ROWS, CHANNELS), tl.float32)
    weighted = tl.zeros((ROWS, CHANNELS), tl.float32)
    for offset in range(0, strip_rows, ROWS):
        at, inside = _tile(group, strip * strip_rows + offset, columns, rows, channels)
        unit = (_read(x + at, inside) - mean) * scale
        grad = _read(grad_y + at, inside)
        if GATE_BY_Y:
            grad = tl.where(_read(y + at, inside) > 0, grad, 0.0)
            tl.store(grad_skip + at, grad, inside)
        if GATE_BY_X:
            grad = tl.where(unit * gain + shift > 0, grad, 0.0)
        total += grad
        weighted += grad * unit
    _store_pair(partial, group * strips + strip, columns, channels, tl.sum(total, 0), tl.sum(weighted, 0))


@triton.jit(do_not_specialize=["rows"])
def _input_gradient(
    x: tl.tensor,
    grad_y: tl.tensor,
    grad_x: tl.tensor,
    sums: tl.tensor,
    statistics: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    GATE_BY_X: tl.constexpr,
) -> None:
    group, tile, columns = _position(channels)
    at, inside = _tile(group, tile * ROWS, columns, rows, channels)
    mean, scale = _line(statistics, 2 * group, columns, channels), _line(statistics, 2 * group + 1, columns, channels)
    gain = _line(weight, 0, columns, channels)
    unit = (_read(x + at, inside) - mean) * scale
    grad = _read(grad_y + at, inside)
    if GATE_BY_X:
        grad = tl.where(unit * gain + _line(bias, 0, columns, channels) > 0, grad, 0.0)
    mean_grad = _line(sums, 2 * group, columns, channels) / rows
    mean_weighted = _line(sums, 2 * group + 1, columns, channels) / rows
    tl.store(grad_x + at, (grad - mean_grad - unit * mean_weighted) * (gain * scale), inside)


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
        channels = x.shape[1]
        rows = x.numel() // (groups * channels)
        across, down = -(-channels // CHANNELS.value), -(-rows // ROWS.value)
        wanted = max(1, min(MAX_STRIPS.value, _PROGRAMS // (groups * across)))
        strip_tiles = -(-down // wanted)
        return cls(groups, rows, channels, across, down, -(-down // strip_tiles), strip_tiles * ROWS.value)


class _GroupedNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        skip: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        layer: _BatchNorm,
        groups: int,
        relu: bool,
    ) -> Tensor:
        x = _channels_last(x)
        skip = None if skip is None else _channels_last(skip.to(x.dtype))
        tiling = _Tiling.of(x, groups)
        _, rows, channels, across, down, strips, strip_rows = tiling
        partial = weight.new_empty(groups, strips, 2, channels)
        statistics = weight.new_empty(groups, 2, channels)  # mean, and 1 / standard deviation
        y = torch.empty_like(x)
        _strip_moments[strips * across, groups](x, partial, rows, channels, strips, strip_rows)
        running = (layer.running_mean, layer.running_var, layer.num_batches_tracked)
        _statistics[across, groups](x, partial, statistics, *running, rows, channels, strips, layer.eps, layer.momentum)
        _normalise[down * across, groups](x, skip, y, statistics, weight, bias, rows, channels, skip is not None, relu)
        # Without a residual, the ReLU's gate follows from x, which spares the backward pass a read of y.
        ctx.save_for_backward(x, y if relu and skip is not None else None, statistics, weight, bias)
        ctx.tiling, ctx.relu, ctx.has_skip = tiling, relu, skip is not None
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, y, statistics, weight, bias = ctx.saved_tensors
        groups, rows, channels, across, down, strips, strip_rows = ctx.tiling
        gate_by_y, gate_by_x = y is not None, ctx.relu and y is None
        grad_y = _channels_last(grad_y)
        gated, grad_x = torch.empty_like(x) if gate_by_y else grad_y, torch.empty_like(x)
        partial = weight.new_empty(groups, strips, 2, channels)
        shared = (statistics, weight, bias, rows, channels)
        _strip_gradients[strips * across, groups](
            x, y, grad_y, gated, partial, *shared, strips, strip_rows, gate_by_y, gate_by_x
        )
        sums = partial.sum(1)
        _input_gradient[down * across, groups](x, gated, grad_x, sums, *shared, gate_by_x)
        grad_bias, grad_weight = sums.sum(0)
        return grad_x, gated if ctx.has_skip else None, grad_weight, grad_bias, None, None, None


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def grouped_norm(x: Tensor, layer: _BatchNorm, groups: int, skip: Tensor | None, relu: bool) -> Tensor:
    if not norm.is_ordinary(x, layer):
        return norm.grouped_norm(x, layer, groups, skip, relu)
    y: Tensor = _GroupedNorm.apply(x, skip, layer.weight, layer.bias, layer, groups, relu)
    return y
