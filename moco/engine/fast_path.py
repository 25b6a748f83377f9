"""Give a model that is about to be trained the fastest kernels that have passed their checks on its device."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.optim import Optimizer
from torchvision.models.resnet import ResNet

from common import dist, hardware
from common.log import log_row
from moco.engine.optim.muon import Muon
from moco.kernels import choose
from moco.kernels.choose import Choice
from moco.kernels.norm import FROZEN
from moco.models import norm


class _Conv2d(nn.Conv2d):
    kernel: Callable[[Tensor, nn.Conv2d], Tensor]

    def forward(self, input: Tensor) -> Tensor:
        return self.kernel(input, self)


def use_fast_kernels(model: nn.Module, optimizer: Optimizer, precision: str, *, fast: bool, groups: str) -> None:
    """The state dict stays as it is. `groups` describes the BatchNorm groups, for the log."""
    device, dtype = dist.device(), hardware.DTYPES[precision]
    has_resnet = any(isinstance(module, ResNet) for module in model.modules())
    considered: list[Choice] = []

    def allows(choice: Choice) -> bool:
        considered.append(choice)
        return choice.is_fast

    norm_kernel = choose.choose_norm(device, dtype, fast)
    log_row("BatchNorm", f"{groups}; {norm_kernel.description}")
    may_fuse = norm_kernel.is_fast and has_resnet
    fork = may_fuse and allows(choose.choose_norm(device, dtype, fast, choose.RESIDUAL_GRADIENT))
    frozen_kernel = norm_kernel
    if norm_kernel.is_fast and any(layer.groups == FROZEN for layer in norm.grouped_layers(model)):
        allows(frozen_kernel := choose.choose_norm(device, dtype, fast, choose.FROZEN_NORM))
    for layer in norm.grouped_layers(model):
        layer.kernel, layer.fork = (frozen_kernel if layer.groups == FROZEN else norm_kernel).function, fork
    if not norm_kernel.is_fast or (may_fuse and allows(choose.choose_norm(device, dtype, fast, choose.STEM_POOL))):
        norm.fuse_stem_pools(model)

    if (has_resnet or device.type == "cpu") and allows(conv_kernel := choose.choose_conv(device, dtype, fast)):
        for module in model.modules():
            if type(module) is nn.Conv2d:
                module.__class__, module.kernel = _Conv2d, conv_kernel.function  # type: ignore[assignment]

    if isinstance(optimizer, Muon) and device.type == "cuda":
        products = hardware.DTYPES["bf16" if optimizer.bf16 else "fp32"]
        considered.append(choose.choose_orthogonal(device, products, fast))
        optimizer.orthogonalise = considered[-1].function

    if fast and considered:
        log_row("speed-ups", ", ".join(c.name if c.is_fast else f"no {c.name} ({c.why_off})" for c in considered))
