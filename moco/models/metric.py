"""The metric: one linear layer after the pooled features, solved in closed form."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import torch_private
from moco.models.heads import head_name

# As multiples of the mean variance. The ridge grows with the features for each image: few images leave more to chance.
_RIDGE, _LEAST_RIDGE, _SOFTNESS = 1.5, 0.1, 4.0


class Metric(nn.Module):
    """It takes the head's place. Half precision would lose the small differences that it magnifies."""

    weight: Tensor  # [width, width]
    bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.register_buffer("weight", weight.float())
        self.register_buffer("bias", bias.float())

    def forward(self, pooled: Tensor) -> Tensor:
        with torch.autocast(pooled.device.type, enabled=False):
            return F.linear(pooled.float(), self.weight, self.bias)

    def exactly(self, pooled: Tensor) -> Tensor:
        """In float64 on a CPU, so that no digit depends on how many rows there are."""
        if pooled.device.type != "cpu":
            return self(pooled)
        return F.linear(pooled.double(), self.weight.double(), self.bias.double()).float()

    def followed_by(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """The one linear layer that does both."""
        weight = weight.double()
        return (weight @ self.weight.double()).float(), (weight @ self.bias.double() + bias).float()


def with_metric(network: nn.Module, metric: Metric | None) -> nn.Module:
    """The backbone, followed by the metric if there is one. It shares the network's layers."""
    layer = nn.Identity() if metric is None else Metric(metric.weight, metric.bias)
    return torch_private.with_child(network, head_name(network), layer)


def solve_metric(whole: Tensor, views: Tensor) -> Metric:
    """From [n, width] features of images and of a view of each: a discriminant analysis with each image as a class.

    Directions in which a view differs from its image shrink. Then those in which images hardly differ fade.
    """
    whole, views = whole.cpu().double(), views.cpu().double()
    ridge = max(_LEAST_RIDGE, _RIDGE * whole.shape[1] / len(whole))
    matrix = _of_spectrum((views - whole).T.cov(), lambda noise: (noise + ridge * noise.mean()).rsqrt())

    def fade(signal: Tensor) -> Tensor:
        signal = signal.clamp(min=1e-4 * signal.mean())
        return (signal / (signal + _SOFTNESS * signal.mean())).sqrt()

    matrix = matrix @ _of_spectrum((whole @ matrix).T.cov(), fade)
    return Metric(matrix.T, -whole.mean(0) @ matrix)


def movement(whole: Tensor, views: Tensor) -> float:
    """How far views move the features, against how far images differ: a ratio of variances."""
    return float((views - whole).var(0).sum() / whole.var(0).sum())


def _of_spectrum(covariance: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """The function of a symmetric matrix. Unlike its eigenvectors, that has no arbitrary signs."""
    values, directions = torch.linalg.eigh(covariance)
    return directions * function(values) @ directions.T
