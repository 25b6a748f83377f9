"""Optimizers, and their state as checkpoints hold it."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, AdamW, Optimizer

from common import torch_private
from common.errors import UsageError
from moco.engine.optim.muon import Muon

_TRUST = 0.001
_VELOCITY = {"sgd": "momentum_buffer", "lars": "mu", "muon": "velocity"}  # what each calls it in its state
_HOW_IT_RAN = {"fused": None, "foreach": None, "capturable": False}


class LARS(Optimizer):
    """SGD whose step on each weight matrix is in proportion to its norm (arXiv 1708.03888).

    As in MoCo v3, biases and normalisation gains get neither that scaling nor weight decay.
    """

    def __init__(self, params: Iterable[Any], lr: float | Tensor, momentum: float, weight_decay: float) -> None:
        super().__init__(
            params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "trust_coefficient": _TRUST}
        )

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            matrices = [p for p in group["params"] if p.grad is not None and p.ndim > 1]
            vectors = [p for p in group["params"] if p.grad is not None and p.ndim <= 1]
            if not matrices and not vectors:
                continue
            updates = [*self._scaled_updates(matrices, group), *(p.grad for p in vectors)]
            velocities = [self.state[p]["mu"] for p in matrices + vectors]
            torch_private.foreach_mul_(velocities, group["momentum"])
            torch_private.foreach_add_(velocities, updates)
            torch_private.foreach_sub_(matrices + vectors, torch_private.foreach_mul(velocities, group["lr"]))

    def _scaled_updates(self, matrices: list[Any], group: dict[str, Any]) -> Sequence[Tensor]:
        if not matrices:
            return []
        updates = torch_private.foreach_add([p.grad for p in matrices], matrices, alpha=group["weight_decay"])
        weight_norms = torch.stack(torch_private.foreach_norm(matrices))
        update_norms = torch.stack(torch_private.foreach_norm(updates))
        ratios = group["trust_coefficient"] * weight_norms / update_norms
        ratios = torch.where((weight_norms > 0) & (update_norms > 0), ratios, 1.0)
        torch_private.foreach_mul_(updates, ratios.unbind())
        return updates


def make_optimizer(
    name: str, groups: list[dict[str, Any]], momentum: float, weight_decay: float, precision: str = "fp32"
) -> Optimizer:
    """With its state made in advance, so that the first step is like any other and can be captured."""
    device = groups[0]["params"][0].device
    on_gpu = device.type == "cuda"
    for group in groups:
        group["lr"] = torch.zeros((), device=device) if on_gpu else 0.0  # a CUDA graph would freeze a plain number
    optimizer: Optimizer
    if name == "sgd":
        optimizer = SGD(groups, momentum=momentum, weight_decay=weight_decay, fused=device.type != "mps")
    elif name == "lars":
        optimizer = LARS(groups, 0.0, momentum, weight_decay)
    elif name == "muon":
        optimizer = Muon(groups, momentum, weight_decay, bf16=precision == "bf16")
    else:
        optimizer = AdamW(groups, weight_decay=weight_decay, fused=device.type != "mps", capturable=on_gpu)
        # The graph's trial step runs uncaptured, on purpose.
        warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
    for parameter in _parameters(optimizer):
        if parameter.requires_grad:
            optimizer.state[parameter] = _blank_state(name, parameter, momentum)
    return optimizer


def _blank_state(name: str, parameter: Tensor, momentum: float) -> dict[str, Tensor]:
    if name == "adamw" or (name == "muon" and parameter.ndim <= 1):
        step = torch.zeros((), device=parameter.device if parameter.is_cuda else "cpu")
        return {"exp_avg": torch.zeros_like(parameter), "exp_avg_sq": torch.zeros_like(parameter), "step": step}
    if name == "sgd" and momentum == 0:
        return {}
    return {_VELOCITY[name]: torch.zeros_like(parameter)}


def set_lrs(optimizer: Optimizer, lrs: Iterable[float]) -> None:
    for group, lr in zip(optimizer.param_groups, lrs, strict=True):
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(lr)
        else:
            group["lr"] = lr


def set_weight_decays(optimizer: Optimizer, weight_decays: Iterable[float]) -> None:
    """These stay plain numbers: the fused optimizers take no tensor for them."""
    for group, weight_decay in zip(optimizer.param_groups, weight_decays, strict=True):
        group["weight_decay"] = weight_decay


def portable_state(optimizer: Optimizer) -> dict[str, Any]:
    """As a stock optimizer would save it, so that one can load it on any device."""
    state = optimizer.state_dict()
    groups = [
        {key: _HOW_IT_RAN.get(key, value) for key, value in group.items()} | {"lr": float(group["lr"])}
        for group in state["param_groups"]
    ]
    return {"state": state["state"], "param_groups": groups}


def one_group(state: dict[str, Any], number: int, rows: int) -> dict[str, Any]:
    """The portable state of an optimizer that had only this group, and only the first rows of its parameters."""
    group = state["param_groups"][number]
    slots = [state["state"].get(parameter, {}) for parameter in group["params"]]
    return {
        "state": {n: {key: value[:rows].clone() for key, value in slot.items()} for n, slot in enumerate(slots)},
        "param_groups": [group | {"params": list(range(len(slots)))}],
    }


def load_state(
    optimizer: Optimizer,
    saved: dict[str, Any] | None,
    origin: object,
    order: Callable[[list[Tensor]], list[Tensor]] = list,
) -> None:
    """Copy the values in. Our tensors keep their parameters' memory order, which the fused kernels rely on."""
    if saved is None:
        return
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    parameters = [parameter for group in optimizer.param_groups for parameter in order(group["params"])]
    if len(numbers) != len(parameters):
        raise UsageError(f"{origin}: its optimizer has {len(numbers)} parameters, and this model {len(parameters)}")
    for number, parameter in zip(numbers, parameters, strict=True):
        theirs = saved["state"].get(number, {})
        ours = optimizer.state.get(parameter, {})
        if theirs and ours and theirs.keys() != ours.keys():
            raise UsageError(f"{origin} was trained with another --optimizer")
        for key in ours.keys() & theirs.keys():
            if theirs[key] is not None:
                ours[key].copy_(torch.as_tensor(theirs[key]))


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
