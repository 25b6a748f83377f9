"""Schedules, as functions of how many epochs are done."""

import math
from collections.abc import Sequence


def half_cosine(share_done: float) -> float:
    """From 1 down to 0."""
    return 0.5 * (1 + math.cos(math.pi * share_done))


def lr_factor(epoch: float, epochs: int, *, cos: bool, milestones: Sequence[int], warmup: float = 0) -> float:
    if epoch < warmup:
        return epoch / warmup
    if cos:
        return half_cosine((epoch - warmup) / (epochs - warmup))
    return 0.1 ** sum(epoch >= milestone for milestone in milestones)
