"""Which images make each step's batch: a function of the seed and the step alone."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from common import seeded

PADDING = -1  # fills a short last batch, so that all ranks and all steps have one shape


@dataclass
class Order:
    indices: NDArray[np.int64]
    batch_size: int
    seed: int
    drop_last: bool
    _epochs: dict[int, NDArray[np.int64]] = field(default_factory=dict, init=False)

    @property
    def steps_per_epoch(self) -> int:
        return len(self.indices) // self.batch_size if self.drop_last else -(-len(self.indices) // self.batch_size)

    def batch(self, step: int) -> NDArray[np.int64]:
        """The global batch."""
        epoch, number = divmod(step, self.steps_per_epoch)
        known = self._epochs  # replaced whole, never changed, so the feed's threads need no lock
        if (shuffled := known.get(epoch)) is None:
            shuffled = self.indices[seeded.permutation((self.seed, epoch, "order"), len(self.indices))]
            self._epochs = {other: known[other] for other in known if abs(other - epoch) == 1} | {epoch: shuffled}
        return padded(shuffled[number * self.batch_size : (number + 1) * self.batch_size], self.batch_size)

    def key_shuffle(self, step: int) -> NDArray[np.int64]:
        return seeded.permutation((self.seed, step, "key shuffle"), self.batch_size)

    def stand_in(self, step: int, position: int, attempt: int) -> int:
        """The image that takes the place of an unreadable one at this position of the global batch."""
        draw = seeded.uniform((self.seed, step, "stand-in", attempt), [position], 1).item()
        return int(self.indices[int(draw * len(self.indices))])


def padded(indices: NDArray[np.int64], length: int) -> NDArray[np.int64]:
    return np.pad(indices, (0, length - len(indices)), constant_values=PADDING)
