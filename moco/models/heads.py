"""A network's head: its last layer, or what a method puts in its place. All before it is the backbone."""

from itertools import pairwise
from typing import Any

from torch import nn

from common import torch_private
from moco.models.vit import VisionTransformer

HEAD_NAMES = ("fc", "head")


def head_name(network: nn.Module) -> str:
    return "head" if isinstance(network, VisionTransformer) else "fc"


def get_head(network: nn.Module) -> Any:
    return getattr(network, head_name(network))


def set_head(network: nn.Module, head: nn.Module) -> None:
    setattr(network, head_name(network), head)


def without_head(network: nn.Module) -> nn.Module:
    """The backbone alone. It shares the network's layers."""
    return torch_private.with_child(network, head_name(network), nn.Identity())


def mlp(*widths: int, last_norm: bool = False) -> nn.Sequential:
    """Linear layers without biases, with BatchNorm and ReLU between them. `last_norm` has no affine terms."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), nn.ReLU(inplace=True)]
    layers[-2:] = [nn.BatchNorm1d(widths[-1], affine=False)] if last_norm else []
    return nn.Sequential(*layers)
