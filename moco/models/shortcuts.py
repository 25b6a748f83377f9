"""Cheaper ways to a frozen backbone's pooled features. The backbone itself is their plain twin.

Each is found by watching one pass, so no family of networks needs a rule of its own. Each is kept only if the features
stay the same.
"""

import copy
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval
from torch.overrides import TorchFunctionMode

from moco.models.transformers import ImageFeatures

_TOLERANCE = 1e-4  # of the features' length
_GPU_TOLERANCE = 3e-3  # a GPU convolves fp32 with 10 bits of mantissa


@dataclass
class _Pass(TorchFunctionMode):
    """What a backbone did with a batch. Layers go by their names, which hold in its copies too."""

    image_shape: tuple[int, ...]
    normalised: dict[str, str] = field(default_factory=dict)  # each BatchNorm that follows a convolution, and that one
    after_attention: list[str] = field(default_factory=list)  # the linear layers of tokens after the last attention
    has_attention: bool = False

    def watch(self, backbone: nn.Module, images: Tensor) -> Tensor:
        convolved: list[Any] = ["", None]  # the newest convolution, and its output

        def note(name: str, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            x = inputs[0] if inputs else output
            if type(layer) is nn.Conv2d:
                convolved[:] = name, output
            elif isinstance(layer, nn.BatchNorm2d) and layer.track_running_stats and x is convolved[1]:
                self.normalised[name] = convolved[0]
            elif isinstance(layer, nn.Linear) and x.ndim == 3 and self.has_attention:
                self.after_attention.append(name)

        with ExitStack() as hooks, self:
            for name, layer in backbone.named_modules():
                if isinstance(layer, nn.Conv2d | nn.BatchNorm2d | nn.Linear):
                    hooks.enter_context(layer.register_forward_hook(partial(note, name)))
            return backbone(images)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention:
            self.has_attention = True
            self.after_attention.clear()
        return func(*args, **kwargs or {})


def _fold_norms(backbone: nn.Module, seen: _Pass) -> bool:
    """BatchNorm becomes part of the convolution before it. timm's also activates, which it goes on doing."""
    for name, convolution in seen.normalised.items():
        norm: Any = backbone.get_submodule(name)
        backbone.set_submodule(convolution, fuse_conv_bn_eval(backbone.get_submodule(convolution), norm))  # type: ignore[type-var]
        backbone.set_submodule(name, getattr(norm, "act", nn.Identity()))
    return bool(seen.normalised)


def _resize_positions_once(backbone: nn.Module, seen: _Pass) -> bool:
    body = getattr(backbone, "body", None)
    return isinstance(body, ImageFeatures) and body.keep_positions(seen.image_shape)


def _keep_class_token(backbone: nn.Module, seen: _Pass) -> bool:
    """After the last attention, no token reads another. The residual sums broadcast the one that is computed."""
    for name in seen.after_attention:
        backbone.get_submodule(name).register_forward_pre_hook(lambda _, inputs: inputs[0][:, :1])
    return bool(seen.after_attention)


_SHORTCUTS: dict[str, Callable[[nn.Module, _Pass], bool]] = {
    "folded BatchNorm": _fold_norms,
    "positions resized once": _resize_positions_once,
    "the last block on the class token": _keep_class_token,
}


@torch.no_grad()
def with_shortcuts(backbone: nn.Module, like: Tensor) -> tuple[nn.Module, list[str]]:
    """A twin for images `like` these, in eval mode, and the names of its shortcuts. The backbone stays as it is."""
    noise = torch.randn(2, *like.shape[1:], generator=torch.Generator().manual_seed(0))
    images = noise.to(like.device, next(backbone.parameters(), noise).dtype)
    seen = _Pass(tuple(like.shape[1:]))
    backbone = sharing_tensors(backbone).eval()
    taken: list[str] = []
    with torch.autocast(like.device.type, enabled=False):
        plain = seen.watch(backbone, images)
        for name, take in _SHORTCUTS.items():
            with suppress(Exception):  # a network that a shortcut does not fit may raise anything
                if take(twin := sharing_tensors(backbone), seen) and agree(twin(images), plain):
                    backbone, taken = twin, [*taken, name]
    return backbone, taken


def agree(features: Tensor, plain: Tensor) -> bool:
    errors = (features - plain).norm(dim=1) / plain.norm(dim=1)
    return features.shape == plain.shape and bool(errors.max() <= (_GPU_TOLERANCE if plain.is_cuda else _TOLERANCE))


def sharing_tensors(module: nn.Module, but: Collection[Tensor] = frozenset()) -> nn.Module:
    """A copy of its layers, which holds the very same weights and buffers."""
    tensors = chain(module.parameters(), module.buffers())
    return copy.deepcopy(module, {id(tensor): tensor for tensor in tensors if tensor not in but})
