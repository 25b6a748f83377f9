"""Labels spread over a graph of nearest neighbours (Zhou et al., 2004; Iscen et al., arXiv 1904.04717)."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moco.evaluate.knn import directions, nearest

_NEIGHBOURS, _REACH, _ROUNDS = 10, 0.9, 30
_SHARPNESS = 3  # the power of a cosine, and of a class's share, that makes a weight
_WHITENING = 0.15  # 0.5 would make the strong directions all alike


def spread(features: Tensor, labels: Tensor, members: Tensor) -> tuple[Tensor, Tensor]:
    """For each row and fit, a class and its weight. The first rows have the `labels`, and keep them.

    `members` is [n, fits]. A row that is no member of a fit neither lends its label nor passes one on.
    """
    graph = _graph(directions(features.float()))
    known, seeds = len(labels), np.zeros((len(features), int(labels.max()) + 1), np.float32)
    seeds[np.arange(known), labels.cpu().numpy()] = 1
    classes, weights = np.zeros(members.shape, np.int64), np.zeros(members.shape, np.float32)
    for fit, is_member in enumerate(members.cpu().numpy().T):
        shares = _diffused(graph, seeds * is_member[:, None], is_member)
        shares[:known] = seeds[:known]
        classes[:, fit], weights[:, fit] = shares.argmax(1), shares.max(1) ** _SHARPNESS * is_member
    return torch.from_numpy(classes).to(labels.device), torch.from_numpy(weights).to(labels.device)


def _graph(x: Tensor) -> Any:
    from scipy import sparse

    variances, axes = (part.to(x) for part in torch.linalg.eigh((x.T @ x).cpu().double()))
    x = x @ (axes * (variances + variances.mean() + 1e-12) ** -_WHITENING)
    k = min(_NEIGHBOURS + 1, len(x))  # with itself
    cosines, others = (torch.cat(parts).cpu().numpy().ravel() for parts in zip(*nearest(x, x, k), strict=True))
    rows = np.arange(len(x)).repeat(k)
    graph = sparse.csr_array(
        (cosines.clip(min=0) ** _SHARPNESS * (rows != others), (rows, others)), shape=(len(x), len(x))
    )
    return graph + graph.T


def _diffused(graph: Any, seeds: NDArray[np.float32], is_member: NDArray[np.bool_]) -> NDArray[np.float32]:
    """Each row's shares of the classes; all are 0 where no label reaches it."""
    scales = (is_member / np.sqrt((graph @ is_member.astype(np.float32)).clip(min=1e-9)))[:, None]
    mass = seeds
    for _ in range(_ROUNDS):
        mass = _REACH * scales * (graph @ (scales * mass)) + seeds
    mass *= seeds.sum(0) / mass.sum(0).clip(min=1e-30)  # a class in a dense region must not swamp the others
    return np.asarray(mass / mass.sum(1, keepdims=True).clip(min=1e-30))
