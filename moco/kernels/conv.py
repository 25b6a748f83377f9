"""Convolutions that the libraries run slowly, rearranged into ones that they run fast. The sums stay the same."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_TILE = 4  # outputs along a side that Winograd's algorithm makes at a time, from 6 products instead of 12
_POINTS = (0, 1, -1, 2, -0.5)  # and infinity: where it evaluates its polynomials. These keep fp32 within 2e-6
# Outside these bounds, the transforms cost more than the products that they save.
_LARGEST_SIDE = 16
_FEWEST_CHANNELS = 64
_FEWEST_TILES = 32


def convolve(x: Tensor, layer: nn.Conv2d) -> Tensor:
    return nn.Conv2d.forward(layer, x)


def space_to_depth(x: Tensor, layer: nn.Conv2d) -> Tensor:
    """For a GPU: ResNet's 7x7 stem at stride 2, as a 4x4 convolution of 2x2 blocks of pixels.

    Tensor cores take channels in eights. They get 16 this way, where they would get 3.
    """
    if not _is_plain(layer, kernel=7) or layer.stride != (2, 2) or x.shape[2] % 2 or x.shape[3] % 2:
        return convolve(x, layer)
    weight = F.pad(layer.weight, (1, 0, 1, 0))  # 8x8, reaching 2 blocks back and 1 ahead
    return F.conv2d(_blocks(x, before=2, after=1), _blocks(weight, before=0, after=0), layer.bias)


def _blocks(x: Tensor, before: int, after: int) -> Tensor:
    """From [n, c, h, w] to [n, 4c, h / 2, w / 2] in one copy, with zeros around it and c made even."""
    blocks = x.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).permute(0, 2, 4, 3, 5, 1)
    padded = F.pad(blocks, (0, x.shape[1] % 2, 0, 0, 0, 0, before, after, before, after))
    return padded.flatten(3).permute(0, 3, 1, 2)


def small_maps(x: Tensor, layer: nn.Conv2d) -> Tensor:
    """For a CPU: 3x3 convolutions of small square maps, as matrix products."""
    count, channels, side, width = x.shape
    if _is_plain(layer, kernel=3) and layer.bias is None and side == width and channels >= _FEWEST_CHANNELS:
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
        if side <= 2 and layer.stride == (1, 1):
            return _dense(x.to(dtype), layer.weight.to(dtype))
        fits = side <= _LARGEST_SIDE and count * _tiles(side) ** 2 >= _FEWEST_TILES
        if fits and layer.stride == (1, 1) and dtype.itemsize >= 4:  # half precision is too coarse for the transforms
            return _winograd(x, layer.weight)
    return convolve(x, layer)


def _is_plain(layer: nn.Conv2d, kernel: int) -> bool:
    settings = (layer.kernel_size, layer.padding, layer.dilation, layer.groups, layer.padding_mode)
    return settings == ((kernel, kernel), (kernel // 2, kernel // 2), (1, 1), 1, "zeros")


def _dense(x: Tensor, weight: Tensor) -> Tensor:
    """Every output pixel sees every input pixel, so this is a linear layer, without the products by padding."""
    count, channels, side, _ = x.shape
    outputs = len(weight)
    tap = torch.arange(side) - torch.arange(side)[:, None] + 1  # [output pixel, input pixel], along one side
    taps = 3 * tap[:, None, :, None] + tap[None, :, None, :]
    matrix = weight.permute(0, 2, 3, 1).reshape(outputs, 9, channels).index_select(1, taps.flatten())
    y = F.linear(x.permute(0, 2, 3, 1).flatten(1), matrix.view(outputs * side * side, -1))
    return y.view(count, outputs, side, side).contiguous(memory_format=torch.channels_last)


def _winograd(x: Tensor, weight: Tensor) -> Tensor:
    """F(4x4, 3x3) of Lavin and Gray (arXiv 1509.09308): a quarter of the products, between linear transforms."""
    count, channels, side, _ = x.shape
    outputs = len(weight)
    tiles = _tiles(x.shape[2])
    points = len(_POINTS) + 1
    from_map, from_kernel, to_map = _transforms(side, x.dtype)
    maps = _along_both_sides(from_map, x.permute(2, 3, 0, 1))  # [points * tiles, points * tiles, N, C]
    kernels = (from_kernel @ weight.permute(2, 3, 0, 1).reshape(9, -1)).view(points, 1, points, outputs, channels)
    products = maps.view(points, tiles, points, tiles * count, channels) @ kernels.mT
    y = _along_both_sides(to_map, products.view(points * tiles, points * tiles, count, outputs))
    return y.permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)


def _along_both_sides(matrix: Tensor, x: Tensor) -> Tensor:
    """From [old, old, N, C] to [new, new, N, C], by a [new, old] matrix."""
    new, old = matrix.shape
    halfway = (matrix @ x.reshape(old, -1)).view(new, old, -1)
    return torch.bmm(matrix.expand(new, -1, -1), halfway).view(new, new, *x.shape[2:])


def _tiles(side: int) -> int:
    return -(-side // _TILE)


@cache
def _transforms(side: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """For one side of a whole map, with its tiling and its padding folded in; and for a whole 3x3 kernel."""

    def evaluate(coefficients: int) -> Tensor:
        powers = torch.tensor(_POINTS, dtype=torch.float64)[:, None] ** torch.arange(coefficients)
        return torch.cat([powers, torch.eye(coefficients)[-1:]])

    points = len(_POINTS) + 1
    tiles = _tiles(side)
    from_map = torch.zeros(points, tiles, _TILE * tiles + 2, dtype=torch.float64)
    to_map = torch.zeros(tiles, _TILE, points, tiles, dtype=torch.float64)
    for tile in range(tiles):
        from_map[:, tile, _TILE * tile : _TILE * tile + points] = evaluate(points).inverse().T
        to_map[tile, :, :, tile] = evaluate(_TILE).T
    return (
        from_map.flatten(0, 1)[:, 1 : side + 1].to(dtype).contiguous(),
        torch.kron(evaluate(3), evaluate(3)).to(dtype),
        to_map.view(_TILE * tiles, -1)[:side].to(dtype),
    )
