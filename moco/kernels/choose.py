"""Pick each operation's implementation for a device. A Triton kernel is used once it has matched its twin there."""

import copy
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from moco.kernels import norm, views
from moco.kernels.views import COLOUR_SLOTS, VIEW, Canvas, Colour, Images, Views

Norm = Callable[[Tensor, _BatchNorm, int, Tensor | None, bool], Tensor]
Render = Callable[[Images, Views, Canvas], Tensor]


@dataclass(frozen=True)
class Choice:
    function: Callable[..., Tensor]
    description: str  # for the log: the path in use, and why when the fast one is off
    is_triton: bool = False


@cache
def choose_norm(device: torch.device, dtype: torch.dtype, fast: bool) -> Choice:
    tolerance = 1e-3 if dtype == torch.float32 else 3e-2
    return _choose(norm, "grouped_norm", device, fast, lambda kernel: norm_error(kernel, device, dtype), tolerance)


@cache
def choose_render(device: torch.device, fast: bool) -> Choice:
    return _choose(views, "render", device, fast, lambda kernel: render_error(kernel, device), tolerance=0.5 / 255)


def _choose(
    twin: Any, name: str, device: torch.device, fast: bool, error_of: Callable[[Any], float], tolerance: float
) -> Choice:
    if not fast:
        reason = "--no-fast-path"
    elif device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        reason = "Triton needs a CUDA device"
    else:
        try:
            kernel = getattr(import_module(f"{twin.__name__}_triton"), name)
            error = error_of(kernel)
            if error <= tolerance:
                return Choice(kernel, "Triton", is_triton=True)
            reason = f"the Triton kernel is off by {error:.2g} here"
        except Exception as failure:  # no Triton, no C compiler, a GPU too old: each has its own type
            reason = f"Triton failed: {type(failure).__name__}: {(str(failure).strip().splitlines() or [''])[-1]}"
    return Choice(getattr(twin, name), f"plain PyTorch ({reason})")


def norm_error(kernel: Norm, device: torch.device, dtype: torch.dtype, shape: tuple[int, ...] = (4, 80, 7, 7)) -> float:
    """The largest relative error against the twin, over outputs, gradients and running statistics."""
    generator = torch.Generator().manual_seed(0)
    x, skip, grad = (torch.randn(shape, generator=generator).to(device, dtype) for _ in range(3))
    original = nn.BatchNorm2d(shape[1])
    original.weight.data, original.bias.data = torch.randn(2, shape[1], generator=generator)
    errors = []
    for with_skip, relu in ((False, False), (False, True), (True, True)):
        results = []
        for function, precision in ((kernel, dtype), (norm.grouped_norm, torch.float32)):
            layer = copy.deepcopy(original).to(device)
            inputs = [tensor.to(precision, copy=True).requires_grad_() for tensor in (x, skip)[: 1 + with_skip]]
            with torch.enable_grad():
                y = function(inputs[0], layer, 2, inputs[1] if with_skip else None, relu)
                gradients = torch.autograd.grad(y, [*inputs, *layer.parameters()], grad.to(precision))
            results.append([tensor.detach().float() for tensor in (y, *gradients, *layer.buffers())])
        errors += [(got - want).norm() / want.norm() for got, want in zip(*results, strict=True)]
    return float(torch.stack(errors).max())


def render_error(kernel: Render, device: torch.device, count: int = 0, size: int = 24) -> float:
    """The worst pixel's error against the twin. A fault on a GPU may show in a few pixels of a few hundred images."""
    count = count or (256 if device.type == "cuda" else 4)
    rng = np.random.default_rng(0)
    sizes = rng.integers(8, 4 * size, (count, 2))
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
    rows["blur"] = rng.uniform(0.1, 2, count) * (np.arange(count) % 2)
    rows["colour"] = rng.random((count, COLOUR_SLOTS)).argsort(1)
    amounts = rng.uniform(0, 1, (count, COLOUR_SLOTS))
    rows["amount"] = np.where(rows["colour"] == Colour.HUE, amounts - 0.5, amounts + 0.5)

    canvas = Canvas(size, (0.5, 0.4, 0.3), (1.0, 1.1, 1.2), torch.device("cpu"))
    got = kernel(Images(pixels.to(device), table), rows, replace(canvas, device=device))
    # From floats, the twin does not round its resized pixels to bytes.
    return float((got.cpu() - views.render(Images(pixels.float(), table), rows, canvas)).abs().max())
