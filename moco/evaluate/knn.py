"""The weighted nearest-neighbour classifier of Wu et al. (arXiv 1805.01978)."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from common import dist
from moco.evaluate.features import Features
from moco.samples.table import Samples

_SIMILARITIES = 2**25  # held at a time
_SAME = 1 - 1e-6  # an image with the very features of a query is its copy, which must not tell it its label


def can_score(samples: Samples) -> bool:
    return samples.is_divided and bool((samples.units[samples.scoring] >= 0).any())


def directions(features: Tensor) -> Tensor:
    """Unit vectors about their mean, where cosines tell images apart best."""
    features = F.normalize(features, dim=1)
    return F.normalize(features - features.mean(0), dim=1)


def nearest(queries: Tensor, bank: Tensor, k: int, *, copies: bool = True) -> Iterator[tuple[Tensor, Tensor]]:
    """For the queries in chunks: the cosine similarities and the rows of their k nearest in the bank."""
    bank = F.normalize(bank, dim=1)
    for chunk in F.normalize(queries, dim=1).split(max(1, _SIMILARITIES // len(bank))):
        cosines = chunk @ bank.T
        similarities, rows = (cosines if copies else cosines.masked_fill_(cosines > _SAME, -1)).topk(k)
        yield similarities, rows


def knn_top1(bank: Features, queries: Features, samples: Samples, k: int, temperature: float) -> float:
    """In percent."""
    return 100 * int(knn_hits(bank, queries, samples, k, temperature).sum()) / len(queries.indices)


def knn_hits(bank: Features, queries: Features, samples: Samples, k: int, temperature: float) -> NDArray[np.bool_]:
    """One rank counts for all, since on GPUs a near tie could fall differently on each."""
    return dist.from_rank_zero(lambda: count_hits(bank, queries, samples, k, temperature), "to find neighbours")


def voters(bank: Features, k: int) -> int:
    """With more than a tenth of the bank, the largest class would always win."""
    return max(1, min(k, len(bank.indices) // 10))


def count_hits(bank: Features, queries: Features, samples: Samples, k: int, temperature: float) -> NDArray[np.bool_]:
    labels, predictions = bank.labels(samples), []
    for similarities, rows in nearest(queries.pooled, bank.pooled, voters(bank, k), copies=False):
        weights = ((similarities - similarities[:, :1]) / temperature).exp()
        predictions.append(
            weights.new_zeros(len(rows), len(samples.classes)).scatter_add_(1, labels[rows], weights).argmax(1)
        )
    return (torch.cat(predictions) == queries.labels(samples)).cpu().numpy()
