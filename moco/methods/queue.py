"""The queue of negatives: a ring of columns, of any length whatever the batch."""

import torch
from torch import Tensor


def next_slots(pointer: Tensor, count: int, length: int) -> Tensor:
    """Where the last `min(count, length)` of `count` new entries go. Advances the pointer, without a host sync."""
    slots = (pointer + torch.arange(max(0, count - length), count, device=pointer.device)) % length
    pointer.add_(count).remainder_(length)
    return slots


def enqueue(queue: Tensor, slots: Tensor, entries: Tensor) -> None:
    """Write [n, ...] entries into a [..., length] queue."""
    queue.index_copy_(-1, slots, entries[-len(slots) :].movedim(0, -1))
