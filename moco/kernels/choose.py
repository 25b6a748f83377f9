"""Pick each operation's implementation for a device. A fast kernel is used once it has matched its twin there."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from moco.kernels import checks, conv, norm, orthogonal, views
from moco.kernels.contrast import Contrast, LeanContrast
from moco.kernels.views import Canvas, Images, Views

Render = Callable[[Images, Views, Canvas], Tensor]

WITHOUT = "MOCO_WITHOUT"  # for benchmarks: this variable lists the speed-ups to leave out, with commas between them
RESIDUAL_GRADIENT = "residual-gradient"
STEM_POOL = "stem-pool"
SPACE_TO_DEPTH = "space-to-depth"
BATCHED_MUON = "batched-muon"
SMALL_MAPS = "small-maps"
FROZEN_NORM = "frozen-norm"
LEAN_LOSS = "lean-loss"


@dataclass(frozen=True)
class Choice:
    function: Callable[..., Any]
    name: str  # of the fast kernel
    why_off: str = ""

    @property
    def is_fast(self) -> bool:
        return not self.why_off

    @property
    def description(self) -> str:
        """For the log: the path in use, and why when the fast one is off."""
        return self.name if self.is_fast else f"plain PyTorch ({self.why_off})"


@cache
def choose_render(canvas: Canvas, fast: bool) -> Choice:
    return _choose(
        "Triton",
        twin=views.render,
        load=lambda: import_module("moco.kernels.views_triton").render,
        error_of=partial(checks.render_error, canvas=canvas),
        tolerance=(0.5 if canvas.dtype == torch.float32 else 2.5) / 255,
        ruled_out=_why_no_triton(canvas.device, fast),
    )


@cache
def choose_norm(device: torch.device, dtype: torch.dtype, fast: bool, fusion: str = "") -> Choice:
    """With a `fusion`, whether the fast kernel may take that over too."""
    groups = norm.FROZEN if fusion == FROZEN_NORM else 2
    return _choose(
        fusion or "Triton",
        twin=norm.grouped_norm,
        load=lambda: import_module("moco.kernels.norm_triton").grouped_norm,
        error_of=lambda kernel: checks.norm_error(
            kernel, device, dtype, pool=fusion == STEM_POOL, fork=fusion == RESIDUAL_GRADIENT, groups=groups
        ),
        tolerance=1e-3 if dtype == torch.float32 else 3e-2,
        ruled_out=_why_no_triton(device, fast),
    )


@cache
def choose_conv(device: torch.device, dtype: torch.dtype, fast: bool) -> Choice:
    name, kernel = (SPACE_TO_DEPTH, conv.space_to_depth) if device.type == "cuda" else (SMALL_MAPS, conv.small_maps)
    return _choose(
        name,
        twin=conv.convolve,
        load=lambda: kernel,
        error_of=partial(checks.conv_error, device=device, dtype=dtype),
        tolerance=5e-3 if dtype == torch.float32 else 3e-2,  # a GPU convolves fp32 with 10 bits of mantissa
        ruled_out=_why_not(fast, device.type != "mps", "it was not made for MPS"),
    )


@cache
def choose_orthogonal(device: torch.device, dtype: torch.dtype, fast: bool) -> Choice:
    return _choose(
        BATCHED_MUON,
        twin=orthogonal.one_by_one,
        load=lambda: orthogonal.by_shape,
        error_of=partial(checks.orthogonal_error, device=device, dtype=dtype),
        tolerance=1e-3 if dtype == torch.float32 else 0.15,  # the iteration magnifies bf16's rounding
        ruled_out=_why_not(fast, device.type == "cuda", "it pays on a CUDA device only"),
    )


def choose_contrast(lean: LeanContrast, plain: Contrast, dim: int, *, fast: bool, overridden: bool) -> Choice:
    """An override may differ only later in the run, or on rare inputs, so no check could clear it."""
    return _choose(
        LEAN_LOSS,
        twin=plain,
        load=lambda: lean,
        error_of=partial(checks.contrast_error, plain=plain, dim=dim),
        tolerance=1e-9,
        ruled_out=_why_not(fast, not overridden, "the method has a loss of its own"),
    )


def _why_no_triton(device: torch.device, fast: bool) -> str:
    return _why_not(fast, device.type == "cuda" or checks.is_interpreted(), "Triton needs a CUDA device")


def _why_not(fast: bool, possible: bool, otherwise: str) -> str:
    if not fast:
        return "--no-fast-path"
    return "" if possible else otherwise


def _choose(
    name: str,
    *,
    twin: Callable[..., Any],
    load: Callable[[], Callable[..., Any]],
    error_of: Callable[[Any], float],
    tolerance: float,
    ruled_out: str,
) -> Choice:
    if ruled_out:
        return Choice(twin, name, ruled_out)
    if name in os.environ.get(WITHOUT, "").split(","):
        return Choice(twin, name, WITHOUT)
    try:
        kernel = load()
        error = error_of(kernel)
    except Exception as failure:  # no Triton, no C compiler, a GPU too old: each has its own type
        last_line = (str(failure).strip().splitlines() or [""])[-1]
        return Choice(twin, name, f"{name} failed: {type(failure).__name__}: {last_line}")
    return Choice(kernel, name) if error <= tolerance else Choice(twin, name, f"{name} is off by {error:.2g} here")
