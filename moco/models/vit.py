"""The Vision Transformer as MoCo v3 trains it. Parameter names are timm's, so weights move between the two."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_EPS = 1e-6


class VisionTransformer(nn.Module):
    def __init__(
        self,
        width: int,
        heads: int,
        image_size: int,
        patch: int,
        num_classes: int,
        depth: int = 12,
        *,
        conv_stem: bool = False,
    ) -> None:
        super().__init__()
        self.cls_token = nn.Parameter(1e-6 * torch.randn(1, 1, width))
        self.pos_embed = nn.Parameter(sine_cosine_positions(image_size // patch, width), requires_grad=False)
        self.patch_embed = nn.ModuleDict(
            {"proj": _conv_stem(width) if conv_stem else nn.Conv2d(3, width, patch, patch)}
        )
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth - conv_stem)))
        self.norm = nn.LayerNorm(width, _EPS)
        self.head = nn.Linear(width, num_classes)
        for name, layer in self.named_modules():
            if isinstance(layer, nn.Linear) or (isinstance(layer, nn.Conv2d) and not conv_stem):
                # Xavier, with query, key and value as three layers
                outputs = len(layer.weight) // (3 if name.endswith("qkv") else 1)
                bound = math.sqrt(6 / (outputs + layer.weight[0].numel()))
                nn.init.uniform_(layer.weight, -bound, bound)
                nn.init.zeros_(layer.bias)  # type: ignore[arg-type]

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.norm(self.tokens(images)[0][:, 0]))

    def tokens(self, images: Tensor) -> tuple[Tensor, Sequence[int]]:
        """[N, 1 + h * w, width] before the last norm, and the patches' h and w."""
        patches = self.patch_embed["proj"](images)  # [N, width, h, w]
        tokens = torch.cat([self.cls_token.expand(images.shape[0], -1, -1), patches.flatten(2).mT], 1)
        return self.blocks(tokens + resized_positions(self.pos_embed, patches.shape[2:])), patches.shape[2:]


def _conv_stem(width: int) -> nn.Sequential:
    """In place of the patches and of one block (arXiv 2106.14881)."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise((3, width // 8, width // 4, width // 2, width)):
        layers += [nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.Conv2d(width, width, 1))


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1 = nn.LayerNorm(width, _EPS)
        self.attn = nn.ModuleDict({"qkv": nn.Linear(width, 3 * width), "proj": nn.Linear(width, width)})
        self.norm2 = nn.LayerNorm(width, _EPS)
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, 4 * width), "fc2": nn.Linear(4 * width, width)})

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.attn["qkv"](self.norm1(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.attn["proj"](F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp["fc2"](F.gelu(self.mlp["fc1"](self.norm2(x))))


def sine_cosine_positions(side: int, width: int) -> Tensor:
    """[1, 1 + side * side, width]: zeros for the class token; then sines and cosines of the row, and of the column."""
    frequencies = 10000.0 ** -(torch.arange(width // 4) / (width // 4))
    cells = torch.arange(side * side)
    rows, columns = (cells // side)[:, None] * frequencies, (cells % side)[:, None] * frequencies
    return F.pad(torch.cat([rows.sin(), rows.cos(), columns.sin(), columns.cos()], 1), (0, 0, 1, 0))[None]


def resized_positions(positions: Tensor, shape: Sequence[int], *, antialias: bool = False) -> Tensor:
    """The same positions for a grid with another number of patches."""
    old_side = math.isqrt(positions.shape[1] - 1)
    if tuple(shape) == (old_side, old_side):
        return positions
    grid = F.interpolate(
        positions[:, 1:].mT.unflatten(2, (old_side, old_side)), tuple(shape), mode="bicubic", antialias=antialias
    )
    return torch.cat([positions[:, :1], grid.flatten(2).mT], 1)
