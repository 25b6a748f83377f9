"""Every private part of torch that the project relies on. A new release may move them: look here first."""

import copy
from contextlib import suppress

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils import _pytree

BatchNorm = _BatchNorm  # the base of BatchNorm1d, 2d and 3d
tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only

# One launch for a whole list of tensors.
foreach_add = torch._foreach_add
foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_sub = torch._foreach_sub
foreach_sub_ = torch._foreach_sub_
foreach_norm = torch._foreach_norm
foreach_mul = torch._foreach_mul
foreach_mul_ = torch._foreach_mul_
foreach_lerp = torch._foreach_lerp
foreach_lerp_ = torch._foreach_lerp_


def with_child(module: nn.Module, name: str, child: nn.Module | None) -> nn.Module:
    """A module that shares everything with this one, except for one child."""
    twin = copy.copy(module)
    twin._modules = {**module._modules, name: child}
    return twin


def cpu_has_bf16() -> bool:
    return any(getattr(torch.cpu, check, bool)() for check in ("_is_avx512_bf16_supported", "_is_amx_tile_supported"))


def abort_process_group() -> None:
    torch.distributed.distributed_c10d._abort_process_group()


def release_abandoned_pool(device: int, pool: tuple[int, int]) -> None:
    """After a failed capture. From torch 2.14 on, the graph does this when it is freed; before, the memory is lost."""
    if torch.__version__ < "2.14":
        with suppress(RuntimeError):  # some releases have done this much
            torch._C._cuda_endAllocateToPool(device, pool)
        torch._C._cuda_releasePool(device, pool)


# What a pickle calls to put a tensor together from its storage. They build nothing else.
TENSOR_REBUILDERS = {
    f"torch._utils.{name}": getattr(torch._utils, name)
    for name in ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_parameter")
}
