"""Networks that were made for RGB, on images with another number of bands."""

import torch
from torch import Tensor, nn

from moco.kernels.bands import to_colours


def widened(weight: Tensor, channels: int) -> Tensor:
    """A first convolution that responds to the bands as the RGB one does to their composite."""
    return torch.einsum("ocyx,cb->obyx", weight, to_colours(channels).to(weight.dtype))


def first_convolution(network: nn.Module) -> nn.Conv2d | None:
    return next((layer for layer in network.modules() if isinstance(layer, nn.Conv2d)), None)


def take_channels(network: nn.Module, channels: int) -> None:
    """Give the first convolution this many inputs, drawn anew with the same variance of its outputs."""
    first = first_convolution(network)
    if first is None or first.in_channels != 3 or channels == 3:
        return
    shape = (first.out_channels, channels, *first.kernel_size)
    spread = first.weight.detach().std() * (3 / channels) ** 0.5
    first.weight, first.in_channels = nn.Parameter(spread * torch.randn(shape, device=spread.device)), channels
    for module in network.modules():  # Hugging Face's models check their input against this
        if getattr(module, "num_channels", None) == 3:
            module.num_channels = channels  # type: ignore[assignment]
