"""How unlike the known images one is: its Mahalanobis distance, as a rank among theirs."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from common.seeded import sample
from moco.checkpoints.format import Tensors
from moco.evaluate.features import Features
from moco.samples.draws import assign_folds
from moco.samples.table import Samples

FAR = 0.95
MOST_KNOWN, FOLDS = 10_000, 10
RIDGE = 0.3  # of the mean variance


class Unfamiliarity(nn.Module):
    """From pooled features without a metric: the share of known images that are more ordinary."""

    mean: Tensor
    whitening: Tensor  # [width, width]
    distances: Tensor  # each known image's, squared, from a fit that left it out

    def __init__(self, tensors: Tensors) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def forward(self, pooled: Tensor) -> Tensor:
        mean, whitening = self.mean.to(pooled), self.whitening.to(pooled)
        distances = F.linear(F.normalize(pooled) - mean, whitening).square().sum(1, keepdim=True)
        return (self.distances < distances).to(pooled).mean(1)

    @property
    def chance(self) -> float:
        """That an image like the known ones is beyond FAR: it is as likely to take any rank among them."""
        return float((np.arange(len(self.distances) + 1) > FAR * len(self.distances)).mean())


def fit_to(known: Features, samples: Samples) -> Tensors | None:
    """Copies and groups are left out together, as new images will be of new groups. None if all are one."""
    known = known[np.isin(known.indices, sample(known.indices, MOST_KNOWN, "familiar"))]
    units = samples.units
    if samples.groups is not None and len(np.unique(samples.groups[known.indices])) >= FOLDS:
        units = np.where(samples.groups < 0, units, len(samples) + samples.groups)
    if len(known.indices) < 2 or (units[known.indices[0]] >= 0 and len(np.unique(units[known.indices])) < 2):
        return None
    return fit(known.pooled, assign_folds(known.indices, np.zeros(len(samples), np.int32), units, FOLDS))


def fit(pooled: Tensor, folds: NDArray[np.int64]) -> Tensors:
    x = F.normalize(pooled.cpu().double())
    x -= (centre := x.mean(0))
    scatter = x.T @ x

    def without(left_out: Tensor) -> tuple[Tensor, Tensor]:
        """The others' mean, and the Cholesky factor of their covariance."""
        count = len(x) - len(left_out)
        mean = -left_out.sum(0) / count
        covariance = (scatter - left_out.T @ left_out) / count - mean.outer(mean)
        ridge = RIDGE * scatter.trace() / x.numel() + 1e-12
        return mean, torch.linalg.cholesky(covariance + ridge * torch.eye(len(mean)))

    distances = []
    for fold in np.unique(folds):
        mean, factor = without(rows := x[folds == fold])
        distances.append(torch.linalg.solve_triangular(factor, (rows - mean).T, upper=False).square().sum(0))
    whitening = torch.linalg.inv(without(x[:0])[1])
    return {"mean": centre.float(), "whitening": whitening.float(), "distances": torch.cat(distances).sort()[0].float()}
