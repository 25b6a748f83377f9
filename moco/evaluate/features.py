"""Running a network over images that are only fitted to its square."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from common import console, dist, hardware
from common.errors import RunError
from moco.images.feed import Feed
from moco.images.order import PADDING
from moco.images.skipped import Skipped
from moco.samples.table import Samples


@dataclass(frozen=True)
class Features:
    values: Tensor  # [n, width]
    indices: NDArray[np.int64]  # of their images

    def labels(self, samples: Samples) -> Tensor:
        return torch.from_numpy(samples.targets(self.indices)).to(self.values.device)

    def float(self) -> "Features":
        return Features(self.values.float(), self.indices)

    def __getitem__(self, rows: NDArray[np.bool_] | NDArray[np.int64]) -> "Features":
        return Features(self.values[torch.from_numpy(rows).to(self.values.device)], self.indices[rows])


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in network.modules()}
    network.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@dataclass(frozen=True)
class Extractor:
    feed: Feed
    skipped: Skipped
    batch_size: int

    def stream(self, network: nn.Module, indices: NDArray[np.int64], label: str) -> Iterator[Features]:
        """Batch by batch, in order. Every rank gets all of each batch, with each readable image exactly once.

        The values have the number type that the network gave them.
        """
        device = dist.device()
        with (
            evaluating(network),
            console.Progress(label, len(indices), unit="image", visible=dist.rank() == 0) as progress,
        ):
            for batch in self.feed.in_order(indices, self.batch_size):
                dist.check_for_stop()
                self.skipped.note(batch.unreadable)
                with torch.no_grad(), hardware.autocast(device, self.feed.precision):
                    values = dist.all_gather(network(batch.views[0]))
                present = np.concatenate(dist.all_gather_objects(batch.indices))
                rows = np.flatnonzero(present != PADDING)
                yield Features(values[hardware.to_device(torch.from_numpy(rows), device)], present[rows])
                progress.advance(len(rows))
        self.skipped.announce()

    def extract(self, network: nn.Module, indices: NDArray[np.int64], label: str, *, compact: bool = False) -> Features:
        """In float32, unless `compact` keeps a half-precision network's outputs as they are, in half the memory."""
        values, found = torch.empty(0), np.empty_like(indices)
        count = 0
        for batch in self.stream(network, indices, label):
            if not len(values):  # filled in place, as joining the batches at the end would hold them all twice
                shape = (len(indices), batch.values.shape[1])
                values = batch.values.new_empty(shape, dtype=None if compact else torch.float32)
            rows = slice(count, count + len(batch.indices))
            values[rows], found[rows], count = batch.values, batch.indices, rows.stop
        if not count:
            raise RunError(f"none of the {len(indices):,} images for {label} can be read")
        return Features(values[:count], found[:count])
