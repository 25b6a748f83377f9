"""Running a network over images that are only resized and centre-cropped."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from common import console, dist, hardware
from common.errors import RunError
from moco.data.dataset import Dataset
from moco.data.feed import Feed
from moco.data.order import PADDING
from moco.engine.executor import autocast
from moco.engine.loop import check_for_stop
from moco.engine.skipped import Skipped


@dataclass(frozen=True)
class Features:
    values: Tensor  # [n, width], float32
    indices: NDArray[np.int64]  # of their images

    def labels(self, dataset: Dataset) -> Tensor:
        return torch.from_numpy(dataset.labels[self.indices]).long().to(self.values.device)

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
    precision: str

    def stream(self, network: nn.Module, indices: NDArray[np.int64], label: str) -> Iterator[Features]:
        """Batch by batch, in order. Every rank gets all of each batch, with each readable image exactly once."""
        device = dist.device()
        with (
            evaluating(network),
            console.Progress(label, len(indices), unit="image", visible=dist.rank() == 0) as progress,
        ):
            for batch in self.feed.in_order(indices, self.batch_size):
                check_for_stop()
                self.skipped.note(batch.unreadable)
                with torch.no_grad(), autocast(device, self.precision):
                    values = dist.all_gather(network(batch.views[0]).float())
                present = np.concatenate(dist.all_gather_objects(batch.indices))
                rows = np.flatnonzero(present != PADDING)
                yield Features(values[hardware.to_device(torch.from_numpy(rows), device)], present[rows])
                progress.advance(len(rows))
        self.skipped.announce()

    def extract(self, network: nn.Module, indices: NDArray[np.int64], label: str) -> Features:
        parts = list(self.stream(network, indices, label))
        found = Features(torch.cat([part.values for part in parts]), np.concatenate([part.indices for part in parts]))
        if not len(found.indices):
            raise RunError(f"none of the {len(indices):,} images for {label} can be read")
        return found
