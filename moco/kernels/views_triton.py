"""`views.render` in Triton: two launches for a batch of images of any sizes, and two more if any is blurred.

A program makes BLOCK pixels of one view. Contrast needs the view's mean grey, so the colour operations are split there.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from common.hardware import to_device
from moco.kernels.views import COLOUR_SLOTS, LUMA, VIEW, Canvas, Colour, Images, Views


def _column(name: str) -> tl.constexpr:
    assert VIEW.fields is not None
    return tl.constexpr(VIEW.fields[name][1] // 4)


BLOCK = tl.constexpr(512)
SLOTS, COLUMNS = tl.constexpr(COLOUR_SLOTS), tl.constexpr(VIEW.itemsize // 4)
BOX, RESIZED, WINDOW, TRANSPOSE = _column("box"), _column("resized"), _column("window"), _column("transpose")
FLIP_X, FLIP_Y, BLUR, SOLARISE = _column("flip_x"), _column("flip_y"), _column("blur"), _column("solarise")
COLOUR, AMOUNT = _column("colour"), _column("amount")
NONE, BRIGHTNESS, CONTRAST, SATURATION, HUE = (tl.constexpr(int(colour)) for colour in Colour)
LUMA_R, LUMA_G, LUMA_B = (tl.constexpr(weight) for weight in LUMA)

Rgb = tuple[tl.tensor, tl.tensor, tl.tensor]  # quoted where it is used: Triton evaluates every name in a kernel


@triton.jit
def _position(SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's view, its pixels, and which of them exist."""
    blocks = (SIZE * SIZE + BLOCK - 1) // BLOCK
    pixel = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    return (tl.program_id(0) // blocks).to(tl.int64), pixel, pixel < SIZE * SIZE


@triton.jit
def _load_planes(at: tl.tensor, inside: tl.tensor, STRIDE: tl.constexpr) -> "Rgb":
    red = tl.load(at, inside, 0).to(tl.float32)
    return red, tl.load(at + STRIDE, inside, 0).to(tl.float32), tl.load(at + 2 * STRIDE, inside, 0).to(tl.float32)


@triton.jit
def _store(
    out: tl.tensor,
    row: tl.tensor,
    normal: tl.tensor,
    r: tl.tensor,
    g: tl.tensor,
    b: tl.tensor,
    SIZE: tl.constexpr,
    LAST: tl.constexpr,
) -> None:
    """Write planes for the next kernel or, as the LAST one, the finished view in channels-last order."""
    view, pixel, inside = _position(SIZE)
    if LAST:
        if tl.load(row + SOLARISE) > 0:
            r, g, b = tl.minimum(r, 1 - r), tl.minimum(g, 1 - g), tl.minimum(b, 1 - b)
        at = out + (view * SIZE * SIZE + pixel) * 3
        tl.store(at, (r - tl.load(normal)) / tl.load(normal + 3), inside)
        tl.store(at + 1, (g - tl.load(normal + 1)) / tl.load(normal + 4), inside)
        tl.store(at + 2, (b - tl.load(normal + 2)) / tl.load(normal + 5), inside)
    else:
        at = out + view * 3 * SIZE * SIZE + pixel
        tl.store(at, r, inside)
        tl.store(at + SIZE * SIZE, g, inside)
        tl.store(at + 2 * SIZE * SIZE, b, inside)


@triton.jit
def _clip(x: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, 0.0), 1.0)


@triton.jit
def _grey(r: tl.tensor, g: tl.tensor, b: tl.tensor) -> tl.tensor:
    return LUMA_R * r + LUMA_G * g + LUMA_B * b


@triton.jit
def _strength(away: tl.tensor) -> tl.tensor:
    """A channel's share of the chroma, this many sixths of a circle away from its own hue."""
    return _clip(2 - tl.abs(away - 6 * tl.floor(away / 6 + 0.5)))


@triton.jit
def _recolour(row: tl.tensor, slot: tl.tensor, mean_grey: tl.tensor, r: tl.tensor, g: tl.tensor, b: tl.tensor) -> "Rgb":
    operation, amount = tl.load(row + COLOUR + slot).to(tl.int32), tl.load(row + AMOUNT + slot)
    if operation == HUE:  # see views._hue; it is continuous, so rounding can't pick a wrong sector
        low = tl.minimum(tl.minimum(r, g), b)
        chroma = tl.maximum(tl.maximum(r, g), b) - low
        distance = 1 + (g + b - r - low) / tl.maximum(chroma, 1e-12)
        hue = tl.where(g >= b, distance, -distance) + 6 * amount
        r, g, b = low + chroma * _strength(hue), low + chroma * _strength(hue - 2), low + chroma * _strength(hue - 4)
    elif operation != NONE:
        towards = tl.where(operation == SATURATION, _grey(r, g, b), tl.where(operation == CONTRAST, mean_grey, 0.0))
        rest = (1 - amount) * towards
        r, g, b = _clip(amount * r + rest), _clip(amount * g + rest), _clip(amount * b + rest)
    return r, g, b


@triton.jit
def _contrast_slot(row: tl.tensor) -> tl.tensor:
    slots = tl.arange(0, 8)
    operations = tl.load(row + COLOUR + slots, slots < SLOTS, 0.0).to(tl.int32)
    return tl.min(tl.where(operations == CONTRAST, slots, SLOTS), 0)


@triton.jit
def _crop(
    pixels: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    planes: tl.tensor,
    grey_sums: tl.tensor,
    SIZE: tl.constexpr,
    WHITE: tl.constexpr,
) -> None:
    view, pixel, inside = _position(SIZE)
    row = rows + view * COLUMNS
    x = tl.where(tl.load(row + FLIP_X) > 0, SIZE - 1 - pixel % SIZE, pixel % SIZE)
    y = tl.where(tl.load(row + FLIP_Y) > 0, SIZE - 1 - pixel // SIZE, pixel // SIZE)
    transposed = tl.load(row + TRANSPOSE) > 0
    x, y = tl.where(transposed, y, x), tl.where(transposed, x, y)

    # Each pixel is a triangle-weighted mean around its centre in the box; the triangle widens when shrinking.
    width, height = tl.load(row + BOX + 2), tl.load(row + BOX + 3)
    step_x, step_y = width / tl.load(row + RESIZED), height / tl.load(row + RESIZED + 1)
    at_x = x + tl.load(row + WINDOW)
    at_y = y + tl.load(row + WINDOW + 1)
    shown = inside & (at_x >= 0) & (at_x < tl.load(row + RESIZED)) & (at_y >= 0) & (at_y < tl.load(row + RESIZED + 1))
    centre_x = (at_x + 0.5) * step_x - 0.5
    centre_y = (at_y + 0.5) * step_y - 0.5
    reach_x, reach_y = tl.maximum(step_x, 1.0), tl.maximum(step_y, 1.0)
    first_x, first_y = tl.floor(centre_x - reach_x).to(tl.int32) + 1, tl.floor(centre_y - reach_y).to(tl.int32) + 1
    stride = tl.load(table + 3 * view + 2).to(tl.int32)
    corner = tl.load(row + BOX + 1).to(tl.int32) * stride + tl.load(row + BOX).to(tl.int32)
    box = pixels + tl.load(table + 3 * view) + 3 * corner

    r = tl.zeros((BLOCK,), tl.float32)
    g, b, total = r, r, r
    for down in range(tl.ceil(2 * reach_y).to(tl.int32)):
        tap_y = first_y + down
        weight_y = tl.maximum(1 - tl.abs(tap_y - centre_y) / reach_y, 0.0)
        for along in range(tl.ceil(2 * reach_x).to(tl.int32)):
            tap_x = first_x + along
            exists = shown & (tap_x >= 0) & (tap_x < width) & (tap_y >= 0) & (tap_y < height)
            weight = tl.where(exists, weight_y * tl.maximum(1 - tl.abs(tap_x - centre_x) / reach_x, 0.0), 0.0)
            tap_r, tap_g, tap_b = _load_planes(box + 3 * (tap_y * stride + tap_x), exists, 1)
            r, g, b, total = r + weight * tap_r, g + weight * tap_g, b + weight * tap_b, total + weight
    total = WHITE * tl.maximum(total, 1e-12)
    r, g, b = r / total, g / total, b / total

    for slot in range(_contrast_slot(row)):
        r, g, b = _recolour(row, slot, 0.0, r, g, b)
    tl.store(grey_sums + tl.program_id(0), tl.sum(tl.where(inside, _grey(r, g, b), 0.0), 0))
    _store(planes, row, row, r, g, b, SIZE, False)


@triton.jit
def _finish_colour(
    planes: tl.tensor,
    rows: tl.tensor,
    grey_sums: tl.tensor,
    normal: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    LAST: tl.constexpr,
) -> None:
    view, pixel, inside = _position(SIZE)
    row = rows + view * COLUMNS
    r, g, b = _load_planes(planes + view * 3 * SIZE * SIZE + pixel, inside, SIZE * SIZE)
    mean_grey = tl.load(grey_sums + view) / (SIZE * SIZE)
    for slot in range(_contrast_slot(row), SLOTS):
        r, g, b = _recolour(row, slot, mean_grey, r, g, b)
    _store(out, row, normal, r, g, b, SIZE, LAST)


@triton.jit
def _blur(
    planes: tl.tensor, rows: tl.tensor, normal: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, LAST: tl.constexpr
) -> None:
    """Along the rows or, as the LAST kernel, along the columns."""
    view, pixel, inside = _position(SIZE)
    row = rows + view * COLUMNS
    sigma = tl.load(row + BLUR)
    radius = tl.ceil(3 * sigma).to(tl.int32)
    r = tl.zeros((BLOCK,), tl.float32)
    g, b, total = r, r, r
    for offset in range(-radius, radius + 1):
        weight = tl.exp(-0.5 * offset * offset / tl.maximum(sigma * sigma, 1e-12))
        if LAST:
            tap = tl.minimum(tl.maximum(pixel // SIZE + offset, 0), SIZE - 1) * SIZE + pixel % SIZE
        else:
            tap = pixel // SIZE * SIZE + tl.minimum(tl.maximum(pixel % SIZE + offset, 0), SIZE - 1)
        tap_r, tap_g, tap_b = _load_planes(planes + view * 3 * SIZE * SIZE + tap, inside, SIZE * SIZE)
        r, g, b, total = r + weight * tap_r, g + weight * tap_g, b + weight * tap_b, total + weight
    _store(out, row, normal, r / total, g / total, b / total, SIZE, LAST)


def render(images: Images, views: Views, canvas: Canvas) -> Tensor:
    """The pixels are on the canvas's device."""
    count, size, device = len(views), canvas.size, canvas.device
    blocks = -(-(size * size) // BLOCK.value)
    grid = (count * blocks,)
    table = to_device(torch.from_numpy(np.ascontiguousarray(images.table)), device)
    rows = to_device(torch.from_numpy(np.ascontiguousarray(views).view(np.float32)), device)
    normal = to_device(torch.tensor([*canvas.mean, *canvas.std]), device)
    scratch_type = torch.float32 if canvas.dtype == torch.float32 else torch.float16
    planes = torch.empty(count, 3, size, size, dtype=scratch_type, device=device)
    grey_sums = torch.empty(count, blocks, device=device)
    out = torch.empty(count, size, size, 3, dtype=canvas.dtype, device=device)

    blurred = bool(views["blur"].any())
    _crop[grid](images.pixels, table, rows, planes, grey_sums, size, images.white)
    _finish_colour[grid](planes, rows, grey_sums.sum(1), normal, planes if blurred else out, size, not blurred)
    if blurred:
        across = torch.empty_like(planes)
        _blur[grid](planes, rows, normal, across, size, False)
        _blur[grid](across, rows, normal, out, size, True)
    return out.permute(0, 3, 1, 2).contiguous(memory_format=canvas.memory_format)
