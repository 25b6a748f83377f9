"""The kernels of `norm_triton`.

In memory, a channels-last batch is an array of [groups, rows, channels], where a row is one pixel of one image.
Grid axis 0 counts tiles, channels fastest, and axis 1 counts groups: CUDA allows only 65,535 on axis 1.
"""

import triton
import triton.language as tl

ROWS = tl.constexpr(64)  # a tile's size
CHANNELS = tl.constexpr(64)
# The lines of a table of moments, which describes a strip of rows, a group, or a rank's batch.
MEAN, VARIANCE, COUNT, SCALE, MOMENTS = (tl.constexpr(line) for line in range(5))  # SCALE is 1 / standard deviation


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
def _store_line(table: tl.tensor, line: tl.tensor, columns: tl.tensor, channels: tl.tensor, values: tl.tensor) -> None:
    tl.store(table + line * channels + columns, values, columns < channels)


@triton.jit
def _mean_and_scale(
    moments: tl.tensor, group: tl.tensor, columns: tl.tensor, channels: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    mean = _line(moments, MOMENTS * group + MEAN, columns, channels)
    return mean, _line(moments, MOMENTS * group + SCALE, columns, channels)


@triton.jit
def _pixels(first_row: tl.tensor, height: tl.tensor, width: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For each row of a tile: its image within the group, and its y and x in that image."""
    row = first_row + tl.arange(0, ROWS)[:, None]
    return row // (height * width), row // width % height, row % width


@triton.jit(do_not_specialize=["rows", "strips", "strip_rows"])
def norm_strip_moments(
    x: tl.tensor, partial: tl.tensor, rows: tl.tensor, channels: tl.tensor, strips: tl.tensor, strip_rows: tl.tensor
) -> None:
    group, strip, columns = _position(channels)
    # Distances from the group's first row: raw squares would cancel where the mean dwarfs the spread.
    origin = _read(x + group.to(tl.int64) * rows * channels + columns, columns < channels)
    total = tl.zeros((ROWS, CHANNELS), tl.float32)
    squares = tl.zeros((ROWS, CHANNELS), tl.float32)
    for offset in range(0, strip_rows, ROWS):
        at, inside = _tile(group, strip * strip_rows + offset, columns, rows, channels)
        distance = tl.where(inside, _read(x + at, inside) - origin[None, :], 0.0)
        total += distance
        squares += distance * distance
    count = tl.zeros((CHANNELS,), tl.float32) + tl.minimum(strip_rows, rows - strip * strip_rows)
    drift, first_line = tl.sum(total, 0) / count, MOMENTS * (group * strips + strip)
    _store_line(partial, first_line + MEAN, columns, channels, origin + drift)
    _store_line(partial, first_line + VARIANCE, columns, channels, tl.sum(squares, 0) / count - drift * drift)
    _store_line(partial, first_line + COUNT, columns, channels, count)


@triton.jit(do_not_specialize=["parts", "track"])
def norm_statistics(
    partial: tl.tensor,
    moments: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    batches_seen: tl.tensor,
    channels: tl.tensor,
    parts: tl.tensor,
    eps: tl.tensor,
    momentum: tl.tensor,
    track: tl.tensor,
) -> None:
    """A group's moments from those of its parts: strips, or ranks. `track` updates the running statistics."""
    group, _, columns = _position(channels)
    real = columns < channels
    first = partial + MOMENTS * group * parts * channels + columns
    origin = _read(first + MEAN * channels, real)
    count = tl.zeros((CHANNELS,), tl.float32)
    total, squares = count, count
    for start in range(0, parts, ROWS):
        part = start + tl.arange(0, ROWS)[:, None]
        at, inside = first[None, :] + MOMENTS * part * channels, (part < parts) & real[None, :]
        size, distance = _read(at + COUNT * channels, inside), _read(at + MEAN * channels, inside) - origin[None, :]
        count += tl.sum(size, 0)
        total += tl.sum(size * distance, 0)
        squares += tl.sum(size * (_read(at + VARIANCE * channels, inside) + distance * distance), 0)
    count = tl.where(real, count, 2.0)
    drift = total / count
    mean, variance = origin + drift, squares / count - drift * drift
    variance = tl.where(variance < 0, 0.0, variance)
    _store_line(moments, MOMENTS * group + MEAN, columns, channels, mean)
    _store_line(moments, MOMENTS * group + VARIANCE, columns, channels, variance)
    _store_line(moments, MOMENTS * group + COUNT, columns, channels, count)
    _store_line(moments, MOMENTS * group + SCALE, columns, channels, tl.rsqrt(variance + eps))
    if (group == 0) & (track != 0):
        old_mean, old_var = _read(running_mean + columns, real), _read(running_var + columns, real)
        tl.store(running_mean + columns, old_mean + momentum * (mean - old_mean), real)
        tl.store(running_var + columns, old_var + momentum * (variance * count / (count - 1) - old_var), real)
        if tl.program_id(0) == 0:
            tl.atomic_add(batches_seen, 1)


@triton.jit(do_not_specialize=["rows"])
def norm_apply(
    x: tl.tensor,
    skip: tl.tensor,
    y: tl.tensor,
    moments: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    SKIP: tl.constexpr,
    RELU: tl.constexpr,
) -> None:
    group, tile, columns = _position(channels)
    at, inside = _tile(group, tile * ROWS, columns, rows, channels)
    mean, scale = _mean_and_scale(moments, group, columns, channels)
    unit = (_read(x + at, inside) - mean) * scale
    value = unit * _line(weight, 0, columns, channels) + _line(bias, 0, columns, channels)
    if SKIP:
        value += _read(skip + at, inside)
    if RELU:
        value = tl.where(value < 0, 0.0, value)  # tl.maximum would hide a NaN
    tl.store(y + at, value, inside)


@triton.jit(do_not_specialize=["rows", "pooled_rows", "height", "width"])
def norm_apply_and_pool(
    x: tl.tensor,
    y: tl.tensor,
    peaks: tl.tensor,
    taps: tl.tensor,
    moments: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    pooled_rows: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    FOR_BACKWARD: tl.constexpr,
) -> None:
    """Finds each 3x3 window's winner in x, and normalises only that. `peaks` gets its value and `taps` its place."""
    group, tile, columns = _position(channels)
    at, inside = _tile(group, tile * ROWS, columns, pooled_rows, channels)
    image, down, along = _pixels(tile * ROWS, (height + 1) // 2, (width + 1) // 2)
    gain = _line(weight, 0, columns, channels)
    peak = tl.zeros((ROWS, CHANNELS), tl.float32)
    winner = tl.full((ROWS, CHANNELS), -1, tl.int32)
    for tap in tl.static_range(9):
        i, j = 2 * down + tap // 3 - 1, 2 * along + tap % 3 - 1
        exists = inside & (i >= 0) & (i < height) & (j >= 0) & (j < width)
        row = group.to(tl.int64) * rows + (image * height + i) * width + j
        value = _read(x + row * channels + columns[None, :], exists)
        wins = exists & ((winner < 0) | ((value - peak) * gain > 0))  # a negative gain turns the order round
        peak, winner = tl.where(wins, value, peak), tl.where(wins, tap, winner)
    mean, scale = _mean_and_scale(moments, group, columns, channels)
    pooled = (peak - mean) * scale * gain + _line(bias, 0, columns, channels)
    tl.store(y + at, tl.where(pooled < 0, 0.0, pooled), inside)
    if FOR_BACKWARD:
        tl.store(peaks + at, peak, inside)
        tl.store(taps + at, winner.to(tl.int8), inside)


@triton.jit(do_not_specialize=["rows", "strips", "strip_rows"])
def norm_strip_gradients(
    x: tl.tensor,
    y: tl.tensor,
    grad_y: tl.tensor,
    grad_fork: tl.tensor,
    gated: tl.tensor,
    partial: tl.tensor,
    moments: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    strips: tl.tensor,
    strip_rows: tl.tensor,
    FORK: tl.constexpr,
    GATE_BY_Y: tl.constexpr,
    GATE_BY_X: tl.constexpr,
) -> None:
    group, strip, columns = _position(channels)
    mean, scale = _mean_and_scale(moments, group, columns, channels)
    gain, shift = _line(weight, 0, columns, channels), _line(bias, 0, columns, channels)
    total = tl.zeros((ROWS, CHANNELS), tl.float32)
    weighted = tl.zeros((ROWS, CHANNELS), tl.float32)
    for offset in range(0, strip_rows, ROWS):
        at, inside = _tile(group, strip * strip_rows + offset, columns, rows, channels)
        unit = (_read(x + at, inside) - mean) * scale
        grad = _read(grad_y + at, inside)
        if FORK:
            grad += _read(grad_fork + at, inside)
        if GATE_BY_Y:
            grad = tl.where(_read(y + at, inside) > 0, grad, 0.0)
            tl.store(gated + at, grad, inside)
        if GATE_BY_X:
            grad = tl.where(unit * gain + shift > 0, grad, 0.0)
        total += grad
        weighted += grad * unit
    _store_line(partial, 2 * (group * strips + strip), columns, channels, tl.sum(total, 0))
    _store_line(partial, 2 * (group * strips + strip) + 1, columns, channels, tl.sum(weighted, 0))


@triton.jit(do_not_specialize=["rows", "pooled_rows", "height", "width"])
def norm_input_gradient(
    x: tl.tensor,
    grad_y: tl.tensor,
    taps: tl.tensor,
    grad_x: tl.tensor,
    sums: tl.tensor,
    moments: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    pooled_rows: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    POOL: tl.constexpr,
    GATE_BY_X: tl.constexpr,
) -> None:
    group, tile, columns = _position(channels)
    at, inside = _tile(group, tile * ROWS, columns, rows, channels)
    mean, scale = _mean_and_scale(moments, group, columns, channels)
    gain = _line(weight, 0, columns, channels)
    unit = (_read(x + at, inside) - mean) * scale
    if POOL:  # a pixel lies in up to four windows, and gets the gradient of each that it won
        image, i, j = _pixels(tile * ROWS, height, width)
        pooled_height, pooled_width = (height + 1) // 2, (width + 1) // 2
        grad = tl.zeros((ROWS, CHANNELS), tl.float32)
        for window in tl.static_range(4):
            down, along = i // 2 + window // 2, j // 2 + window % 2
            tap_i, tap_j = i - 2 * down + 1, j - 2 * along + 1
            exists = inside & (tap_i >= 0) & (tap_j >= 0) & (down < pooled_height) & (along < pooled_width)
            row = group.to(tl.int64) * pooled_rows + (image * pooled_height + down) * pooled_width + along
            source = row * channels + columns[None, :]
            won = tl.load(taps + source, exists, 0).to(tl.int32) == 3 * tap_i + tap_j
            grad += tl.where(won, _read(grad_y + source, exists), 0.0)
    else:
        grad = _read(grad_y + at, inside)
    if GATE_BY_X:
        grad = tl.where(unit * gain + _line(bias, 0, columns, channels) > 0, grad, 0.0)
    per_row = 1 / tl.maximum(_line(moments, MOMENTS * group + COUNT, columns, channels), 1.0)
    mean_grad = _line(sums, 2 * group, columns, channels) * per_row
    mean_weighted = _line(sums, 2 * group + 1, columns, channels) * per_row
    tl.store(grad_x + at, (grad - mean_grad - unit * mean_weighted) * (gain * scale), inside)
