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
from moco.models.patches import Encoded
from moco.samples.table import Samples


@dataclass(frozen=True)
class Features:
    pooled: Tensor  # [n, width]
    indices: NDArray[np.int64]  # of their images
    patches: Tensor | None = None  # [n, h, w, width], from a network `WithPatches`

    def labels(self, samples: Samples) -> Tensor:
        return torch.from_numpy(samples.targets(self.indices)).to(self.pooled.device)

    def float(self) -> "Features":
        return Features(self.pooled.float(), self.indices)

    def __getitem__(self, rows: NDArray[np.bool_] | NDArray[np.int64]) -> "Features":
        return Features(self.pooled[torch.from_numpy(rows).to(self.pooled.device)], self.indices[rows])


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
                    output = network(batch.views[0])
                parts = [dist.all_gather(part) for part in (output if isinstance(output, Encoded) else [output])]
                present = np.concatenate(dist.all_gather_objects(batch.indices))
                rows = np.flatnonzero(present != PADDING)
                pooled, *patches = (part[hardware.to_device(torch.from_numpy(rows), device)] for part in parts)
                yield Features(pooled, present[rows], *patches)
                progress.advance(len(rows))
        self.skipped.announce()

    def extract(self, network: nn.Module, indices: NDArray[np.int64], label: str, *, compact: bool = False) -> Features:
        """In float32, unless `compact` keeps a half-precision network's outputs as they are, in half the memory."""
        values, found = torch.empty(0), np.empty_like(indices)
        count = 0
        for batch in self.stream(network, indices, label):
            if not len(values):  # filled in place, as joining the batches at the end would hold them all twice
                shape = (len(indices), batch.pooled.shape[1])
                values = batch.pooled.new_empty(shape, dtype=None if compact else torch.float32)
            rows = slice(count, count + len(batch.indices))
            values[rows], found[rows], count = batch.pooled, batch.indices, rows.stop
        if not count:
            raise RunError(f"none of the {len(indices):,} images for {label} can be read")
        return Features(values[:count], found[:count])
