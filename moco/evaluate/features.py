"""Running a network over images that are only fitted to its square."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from common import console, dist, hardware
from common.errors import RunError
from moco.evaluate.frozen import Frozen
from moco.images.feed import Feed, FixedView
from moco.images.order import PADDING
from moco.images.skipped import Skipped
from moco.models.patches import Encoded
from moco.samples.table import Samples

LOOKED_UP = 8192  # images at a time, in the cache
_PIXELS_A_THREAD, _MOST_A_THREAD = 4 * 224**2, 32


@dataclass(frozen=True)
class Features:
    pooled: Tensor  # [n, width]
    indices: NDArray[np.int64]  # of their images
    patches: Tensor | None = None  # [n, h, w, width], from a network `WithPatches`

    def labels(self, samples: Samples) -> Tensor:
        return torch.from_numpy(samples.targets(self.indices)).to(self.pooled.device)

    def float(self) -> "Features":
        return Features(self.pooled.float(), self.indices)

    @classmethod
    def joined(cls, parts: Sequence["Features"]) -> "Features":
        """In the order of their images."""
        both = cls(torch.cat([part.pooled for part in parts]), np.concatenate([part.indices for part in parts]))
        return both[both.indices.argsort()]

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
    batch_size: int  # at most
    view: FixedView | None = None  # in place of the whole image

    def stream(self, network: Any, indices: NDArray[np.int64], label: str) -> Iterator[Features]:
        """Part by part, for `indices` that ascend. Every rank gets all of each part, with each readable image once.

        The values have the number type that the network gave them.
        """
        with (
            evaluating(network),
            console.Progress(label, len(indices), unit="image", visible=bool(label) and dist.rank() == 0) as progress,
        ):
            is_kept = isinstance(network, Frozen) and network.is_kept
            has_metric = isinstance(network, Frozen) and network.metric is not None
            for part in self._through_the_cache(network, indices) if is_kept else self._computed(network, indices):
                yield replace(part, pooled=network.metric.exactly(part.pooled)) if has_metric else part
                progress.advance(len(part.indices))

    def piece(self, count: int) -> int:
        """How many of these images the network takes at a time, over all ranks.

        On a CPU they fit its cache, and are always equally many, so that not even rounding depends on the company.
        """
        if self.feed.canvas.device.type != "cpu":
            return min(self.batch_size, count)
        height, width = 2 * [self.view.plan.size] if self.view else self.feed.spec.image_shape[1:]
        each_thread = min(_MOST_A_THREAD, _PIXELS_A_THREAD / (height * width))
        each_rank = min(dist.all_gather_objects(max(1, int(each_thread * torch.get_num_threads()))))
        return min(self.batch_size, each_rank * dist.world_size())

    def _computed(self, network: nn.Module, indices: NDArray[np.int64]) -> Iterator[Features]:
        device = dist.device()
        for batch in self.feed.in_order(indices, self.piece(len(indices)), self.view):
            dist.check_for_stop()
            with torch.no_grad(), hardware.autocast(device, self.feed.precision):
                output = network(batch.views[0])
            parts = [dist.all_gather(part) for part in (output if isinstance(output, Encoded) else [output])]
            present = np.concatenate(dist.all_gather_objects(batch.indices))
            rows = np.flatnonzero(present != PADDING)
            if len(rows) < len(present):
                self.skipped.note(batch.unreadable)
                self.skipped.announce()
            pooled, *patches = (part[hardware.to_device(torch.from_numpy(rows), device)] for part in parts)
            if len(rows):
                yield Features(pooled, present[rows], *patches)

    def _through_the_cache(self, network: Any, indices: NDArray[np.int64]) -> Iterator[Features]:
        """Rank 0 alone uses it, so the nodes need no shared file system."""
        for start in range(0, len(indices), LOOKED_UP):
            dist.check_for_stop()
            wanted = indices[start : start + LOOKED_UP]
            values, found = network.look_up(wanted)
            kept = Features(values.to(dist.device()), found)
            try:
                for new in self._computed(network, np.setdiff1d(wanted, found)):
                    network.keep(new.pooled, new.indices)
                    is_before = kept.indices < new.indices[-1]
                    yield Features.joined([kept[is_before], new]) if is_before.any() else new
                    kept = kept[~is_before] if is_before.any() else kept
            finally:
                network.flush()
            if len(kept.indices):
                yield kept

    def extract(self, network: nn.Module, indices: NDArray[np.int64], label: str, *, compact: bool = False) -> Features:
        """In float32, unless `compact` keeps a half-precision network's outputs as they are, in half the memory."""
        values, found = torch.empty(0), np.empty_like(indices)
        count = 0
        for batch in self.stream(network, indices, label):
            if not len(values):  # filled in place, as joining the batches at the end would hold them all twice
                shape = (len(indices), *batch.pooled.shape[1:])
                values = batch.pooled.new_empty(shape, dtype=None if compact else torch.float32)
            rows = slice(count, count + len(batch.indices))
            values[rows], found[rows], count = batch.pooled, batch.indices, rows.stop
        if not count:
            raise RunError(f"none of the {len(indices):,} images for {label} can be read")
        return Features(values[:count], found[:count])
