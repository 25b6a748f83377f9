"""Which images to label next."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from common import seeded
from moco.evaluate.knn import nearest

_ITERATIONS, _TRIES = 20, 8  # of k-means, and candidates for each of its first centres

Rows = NDArray[np.int64]


def k_means(pool: Tensor, count: int, fixed: Tensor, seed: int) -> Tensor:
    """`count` centres of unit vectors, the most populous first. Rows that are nearer to a `fixed` one pull on none."""

    def closest(centres: Tensor) -> tuple[Tensor, Tensor]:
        cosines, rows = (torch.cat(parts)[:, 0] for parts in zip(*nearest(pool, centres, 1), strict=True))
        return (1 - cosines).clamp(min=1e-9), rows

    # Greedy k-means++ (Arthur and Vassilvitskii, 2007): of a few far rows, the one that brings the others nearest.
    distances, starts = closest(fixed)[0] if len(fixed) else torch.full((len(pool),), 2.0), []
    for draws in torch.from_numpy(seeded.uniform(("k-means", seed), np.arange(count), _TRIES)):
        sums = distances.double().cumsum(0)
        tried = torch.searchsorted(sums, draws * sums[-1])
        outcomes = torch.minimum(distances, (1 - pool[tried] @ pool.T).clamp(min=1e-9))
        best = outcomes.sum(1).argmin()
        distances = outcomes[best]
        starts.append(int(tried[best]))

    centres = pool[starts]
    for _ in range(_ITERATIONS):
        owners = closest(torch.cat([centres, fixed]))[1].clamp(max=count)
        sums = pool.new_zeros(count + 1, pool.shape[1]).index_add_(0, owners, pool)[:count]
        centres = F.normalize(sums + 1e-6 * centres)  # one without rows stays where it is
    return centres[owners.bincount(minlength=count + 1)[:count].argsort(descending=True, stable=True)]


def one_each(
    count: int,
    preference: Callable[[int], Tensor],
    groups: NDArray[np.integer],
    keep: Callable[[Rows], NDArray[np.bool_]],
) -> Rows:
    """A row for each of `count` places, by that place's preference, or fewer if the rows run out.

    No group gets more than twice its even share while another has rows left. A row of the group -1 stands alone.
    `keep` is shown each round's rows, and tells those that stay.
    """
    groups = np.unique(np.where(groups < 0, -1 - np.arange(len(groups)), groups), return_inverse=True)[1]
    chosen, is_free = np.full(count, -1), np.ones(len(groups), bool)
    share = max(1, 2 * count // (groups.max() + 1))
    while is_free.any() and len(places := np.flatnonzero(chosen < 0)[: is_free.sum()]):
        for place in places.tolist():
            taken = np.bincount(groups[chosen[chosen >= 0]], minlength=groups.max() + 1)[groups]
            is_allowed = is_free & (taken < max(share, taken[is_free].min() + 1))
            chosen[place] = np.where(is_allowed, preference(place).numpy(), -np.inf).argmax()
            is_free[chosen[place]] = False
        chosen[places[~keep(chosen[places])]] = -1
    return chosen[chosen >= 0]
