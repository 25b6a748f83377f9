"""Muon's orthogonalisation: the same singular vectors with singular values near 1, by matrix products alone."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

_QUINTIC = (3.4445, -4.7750, 2.0315)
_ROUNDS = 5


def one_by_one(matrices: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Each matrix is at least as wide as it is tall. `dtype` is what the products are taken in."""
    return [_newton_schulz(matrix[None], dtype)[0] for matrix in matrices]


def by_shape(matrices: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """The same, with one launch for all the matrices of a shape."""
    places = defaultdict(list)
    for place, matrix in enumerate(matrices):
        places[matrix.shape].append(place)
    results: dict[int, Tensor] = {}
    for alike in places.values():
        results |= zip(alike, _newton_schulz(torch.stack([matrices[place] for place in alike]), dtype), strict=True)
    return [results[place] for place in range(len(matrices))]


def _newton_schulz(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    a, b, c = _QUINTIC
    x = matrices.to(dtype)
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-7)
    for _ in range(_ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.to(matrices.dtype)
