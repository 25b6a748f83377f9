"""BatchNorm on consecutive groups of a batch, with the residual sum and the ReLU that follow it."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm


def grouped_norm(x: Tensor, layer: _BatchNorm, groups: int, skip: Tensor | None, relu: bool) -> Tensor:
    """relu(norm(x) + skip), each group with its own statistics. The layer's running statistics follow group 0."""
    first, *rest = x.chunk(groups)
    parts = [_BatchNorm.forward(layer, first)]
    parts += [F.batch_norm(part, None, None, layer.weight, layer.bias, True, 0.0, layer.eps) for part in rest]
    return add_and_activate(torch.cat(parts) if rest else parts[0], skip, relu)


def add_and_activate(y: Tensor, skip: Tensor | None, relu: bool) -> Tensor:
    if skip is not None:
        y += skip
    return y.relu_() if relu else y


def is_ordinary(x: Tensor, layer: _BatchNorm) -> bool:
    """Whether this is the case that the fused twins are written for."""
    stock_layer = layer.affine and layer.track_running_stats and layer.momentum is not None
    return stock_layer and x.ndim == 4 and layer.weight.dtype == torch.float32
