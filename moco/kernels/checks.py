"""How far a fast kernel is from its plain twin on this device. Each returns the largest error that it finds."""

import copy
import os
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moco.kernels import conv, norm, orthogonal, views
from moco.kernels.contrast import Contrast, LeanContrast, Pair
from moco.kernels.views import COLOUR_SLOTS, VIEW, Canvas, Colour, Images

Kernel = Callable[..., Tensor]
_MOST_VIEWS = 256
_MOST_PIXELS = 2**24


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def norm_error(
    kernel: Kernel,
    device: torch.device,
    dtype: torch.dtype,
    shape: tuple[int, ...] = (4, 80, 7, 7),
    *,
    pool: bool = False,
    fork: bool = False,
    groups: int = 2,
) -> float:
    """Relative, over outputs, gradients and running statistics."""
    generator = torch.Generator().manual_seed(0)
    x, skip, *grads = (torch.randn(shape, generator=generator).to(device, dtype) for _ in range(4))
    original = nn.BatchNorm2d(shape[1])
    original.weight.data, original.bias.data = torch.randn(2, shape[1], generator=generator)
    if groups == norm.FROZEN:
        original.running_mean, original.running_var = 0.5 + torch.rand(2, shape[1], generator=generator)
        original.num_batches_tracked = torch.tensor(1)

    def results(function: Kernel, precision: torch.dtype, with_skip: bool, relu: bool) -> list[Tensor]:
        layer = copy.deepcopy(original).to(device)
        inputs = [tensor.to(precision, copy=True).requires_grad_() for tensor in ((x, skip) if with_skip else (x,))]
        with torch.enable_grad():
            y = function(inputs[0], layer, groups, inputs[1] if with_skip else None, relu, pool, fork)
            uses = [y, norm.forked(y)] if fork else [y]
            cut = [grad[:, :, : y.shape[2], : y.shape[3]].to(precision) for grad in grads[: len(uses)]]
            return [y, *torch.autograd.grad(uses, [*inputs, *layer.parameters()], cut), *layer.buffers()]

    cases = [(False, True)] if pool else [(True, True)]
    if not (pool or fork):
        cases += [(False, False), (False, True)]
    got = []
    want = []
    for with_skip, relu in cases:
        got += results(kernel, dtype, with_skip, relu)
        want += results(norm.grouped_norm, torch.float32, with_skip, relu)
    return _relative_error(got, want)


def conv_error(kernel: Kernel, device: torch.device, dtype: torch.dtype) -> float:
    """Relative, over outputs and gradients: for a ResNet's stem, and for maps of each size that is treated apart."""
    generator = torch.Generator().manual_seed(0)
    got = list[Tensor]()
    want = list[Tensor]()
    for channels, side, size, stride in ((3, 12, 7, 2), (64, 2, 3, 1), (64, 7, 3, 1)):
        layer = nn.Conv2d(channels, 8, size, stride, size // 2, bias=False, device="meta")
        layer.weight = nn.Parameter(torch.randn(layer.weight.shape, generator=generator).to(device))
        x = torch.randn(8, channels, side, side, generator=generator).to(device).requires_grad_()
        for function, results in ((kernel, got), (conv.convolve, want)):
            with torch.enable_grad():
                with torch.autocast(device.type, dtype, enabled=dtype != torch.float32 and function is kernel):
                    y = function(x, layer)
                results += [y, *torch.autograd.grad(y.float().square().mean(), [x, layer.weight])]
    return _relative_error(got, want)


def orthogonal_error(kernel: Callable[..., list[Tensor]], device: torch.device, dtype: torch.dtype) -> float:
    generator = torch.Generator().manual_seed(0)
    shapes = ((8, 24), (16, 40), (8, 24), (8, 24), (16, 40))
    matrices = [(1 + place) * torch.randn(shape, generator=generator).to(device) for place, shape in enumerate(shapes)]
    return _relative_error(kernel(matrices, dtype), orthogonal.one_by_one(matrices, torch.float32))


def contrast_error(lean: LeanContrast, plain: Contrast, dim: int) -> float:
    """Relative, over the loss, the accuracy and the gradient.

    The point is to notice an edit of the plain loss, however slight. So this is in float64, on the host, and the
    cosines to keys and to the queue range from -1 to 1.
    """
    generator = torch.Generator().manual_seed(0)

    def noise(rows: int) -> Tensor:
        return F.normalize(torch.randn(rows, dim, generator=generator, dtype=torch.float64), dim=1)

    def turned(vectors: Tensor) -> Tensor:
        angles = torch.linspace(0.05, torch.pi, len(vectors), dtype=torch.float64)[:, None]
        return angles.cos() * vectors + angles.sin() * noise(len(vectors))

    k = noise(16)
    q = (3 * turned(k)).requires_grad_()
    queue = F.normalize(turned(k.repeat(8, 1)), dim=1).T
    errors = []
    for masked in (None, torch.rand(len(k), queue.shape[1], generator=generator) < 0.1):
        pair = Pair(q, k, masked)
        with torch.enable_grad():
            got, want = (
                torch.cat([loss[None], top1[None] / 100, torch.autograd.grad(loss, q)[0].flatten()]).detach()
                for loss, top1 in (lean([pair], queue)[0], plain(pair, queue))
            )
        errors.append((got - want).norm() / want.norm())
    return float(torch.stack(errors).max())


def _relative_error(got: Sequence[Tensor], want: Sequence[Tensor]) -> float:
    pairs = [(ours.detach().float(), theirs.detach().float()) for ours, theirs in zip(got, want, strict=True)]
    return float(torch.stack([(ours - theirs).norm() / theirs.norm() for ours, theirs in pairs]).max())


def render_error(kernel: Kernel, canvas: Canvas, count: int = 0) -> float:
    """The worst pixel's, on a scale of 0 to 1. A fault on a GPU may show in a few pixels of a few hundred images.

    The kernels are compiled for one size and number type, so the canvas is the run's own.
    """
    size = canvas.size
    count = count or (4 if is_interpreted() else max(4, min(_MOST_VIEWS, _MOST_PIXELS // size**2)))
    rng = np.random.default_rng(0)
    sizes = rng.integers(8, max(96, 2 * size), (count, 2))
    lengths = 3 * sizes.prod(1)
    pixels = torch.from_numpy(rng.integers(0, 256, lengths.sum(), np.uint8))
    table = np.column_stack([lengths.cumsum() - lengths, sizes])

    rows = np.zeros(count, VIEW)
    corner = rng.integers(0, 4, (count, 2))
    rows["box"] = np.column_stack([corner, sizes[:, ::-1] - corner - rng.integers(0, 3, (count, 2))])
    rows["window"] = rng.integers(0, 3, (count, 2))
    rows["resized"] = size + 2 * rows["window"]
    for name in ("transpose", "flip_x", "flip_y", "solarise"):
        rows[name] = rng.random(count) < 0.5
    rows["blur"] = rng.uniform(0.1, 2, count) * (np.arange(count) % 4 == 1)
    rows["colour"] = rng.random((count, COLOUR_SLOTS)).argsort(1)
    amounts = rng.uniform(0, 1, (count, COLOUR_SLOTS))
    rows["amount"] = np.where(rows["colour"] == Colour.HUE, amounts - 0.5, amounts + 0.5)

    canvas = replace(canvas, mean=(0.5, 0.4, 0.3), std=(1.0, 1.1, 1.2))
    plain = replace(canvas, device=torch.device("cpu"), dtype=torch.float32)
    # From floats, the twin does not round its resized pixels to bytes.
    stored = (pixels * ((2**15 - 1) / 255)).round().short() if canvas.is_deep else pixels
    ours = Images(stored.to(canvas.device), table)
    theirs = Images(pixels.float(), table)
    errors = []
    for half in (np.arange(0, count, 2), np.arange(1, count, 2)):  # a batch without blur takes other kernels
        got = kernel(ours[half], rows[half], canvas).cpu()
        errors.append((got - views.render(theirs[half], rows[half], plain)).abs().max())
    return float(torch.stack(errors).max())
