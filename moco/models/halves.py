"""Any library's ViT in two halves: up to its last blocks, and from there to the pooled features."""

from typing import Any

import torch
from torch import Tensor, nn

from common.errors import UsageError
from moco.config.spec import VIT_WIDTHS, EncoderSpec
from moco.models.backbones import Undrawn, build, patch_side
from moco.models.heads import without_head
from moco.models.shortcuts import agree, sharing_tensors, with_shortcuts


class _Reached(Exception):
    """It carries the tokens out of a forward pass."""


def last_blocks(network: nn.Module, count: int) -> Any:
    """All of them for a count of 0."""
    blocks: Any = network.get_submodule(_blocks_name(network))
    return blocks[-count:]


def _blocks_name(network: nn.Module) -> str:
    """That of the list of layers which holds the most weights."""
    lists = {name: part for name, part in network.named_modules() if isinstance(part, nn.ModuleList | nn.Sequential)}
    return max(lists, key=lambda name: sum(weight.numel() for weight in lists[name].parameters()))


class Halves:
    """For images `like` these, in eval mode. Both halves share the backbone's weights, so gradients reach those."""

    def __init__(self, backbone: nn.Module, blocks: int, like: Tensor, *, fast: bool = True) -> None:
        self.blank = torch.zeros_like(like[:1], dtype=next(backbone.parameters()).dtype)
        self._lower = with_shortcuts(backbone, self.blank)[0] if fast else sharing_tensors(backbone).eval()
        self._upper = sharing_tensors(self._lower)
        self._upper.set_submodule(_blocks_name(backbone), last_blocks(self._upper, blocks))
        self._tokens: Tensor | None = None
        last_blocks(self._lower, blocks)[0].register_forward_pre_hook(self._stop)
        last_blocks(self._upper, blocks)[0].register_forward_pre_hook(lambda _, inputs: (self._tokens, *inputs[1:]))

    @torch.no_grad()
    def lower(self, images: Tensor) -> Tensor:
        """[N, tokens, width]"""
        try:
            self._lower(images)
        except _Reached as reached:
            tokens: Tensor = reached.args[0]
        return tokens

    def upper(self, tokens: Tensor) -> Tensor:
        """[N, width]. One blank image goes in, for what the blocks take from its shape, such as rotary positions."""
        self._tokens = tokens.to(self.blank.dtype)
        try:
            return self._upper(self.blank)
        finally:
            self._tokens = None

    @staticmethod
    def _stop(block: nn.Module, inputs: tuple[Any, ...]) -> None:
        raise _Reached(inputs[0])


@torch.no_grad()
def check_halves(backbone: nn.Module, blocks: int, spec: EncoderSpec, *, compares: bool = True) -> None:
    """Refuses all but a ViT: its blocks see every patch, and its halves give its features."""
    images = torch.randn(2 if compares else 1, *spec.image_shape, generator=torch.Generator().manual_seed(0))
    images, patch = (
        images.to(next(backbone.parameters())),
        spec.patch if spec.arch in VIT_WIDTHS else patch_side(backbone),
    )
    try:
        halves = Halves(backbone, blocks, images, fast=False)
        tokens = halves.lower(images)
        is_vit = patch > 1 and tokens.ndim == 3 and tokens.shape[1] >= (spec.image_size // patch) ** 2
        if is_vit and (not compares or agree(halves.upper(tokens), backbone(images))):
            return
    except Exception:  # another kind of network may raise anything
        pass
    raise UsageError(f"--method refine takes a ViT, and -a {spec.arch} is none: distil into it with --teacher")


def is_vit(spec: EncoderSpec) -> bool:
    try:
        with torch.random.fork_rng(devices=[]), Undrawn():
            backbone = without_head(build(spec, 1)).eval()
        check_halves(backbone, 1, spec, compares=False)
    except UsageError:
        return False
    return True
