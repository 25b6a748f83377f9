"""The frozen blocks run once for each key and, on a CPU, for a few views of each image. Steps draw on the result."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from common import dist, hardware, seeded
from moco.evaluate.features import Extractor
from moco.images.feed import Batch, FixedView
from moco.images.order import Order
from moco.images.views import ViewPlan
from moco.methods.refine import Refine
from moco.pretrain.refining.passes import run_on

STORED = torch.float16


class StoredTokens:
    """A feed for training. Every rank holds all tokens, on the host."""

    def __init__(self, method: Refine, extractor: Extractor, images: NDArray[np.int64]) -> None:
        options, self._feed = method.options, extractor.feed
        halves = method.halves(method.start, options.view_size)
        self.images: NDArray[np.int64] = images  # those that can be read
        query, key = method.view_plans(options)
        largest = torch.finfo(STORED).max

        def lower(views: Tensor) -> Tensor:
            return halves.lower(views).clamp(-largest, largest).to(STORED)

        def stored(plan: ViewPlan, number: int, label: str) -> Tensor:
            found = run_on(self.images, lower, extractor, label, FixedView(plan, (options.seed, "stored", number)))
            self.images = found.indices
            return found.pooled.cpu()

        self._keys = stored(key, 0, "keys")  # [n, tokens, width]
        self._views = [stored(query, 1 + number, f"views {1 + number}") for number in range(options.stored_views)]

    def training(self, order: Order, steps: range, plans: Sequence[ViewPlan]) -> Iterator[Batch]:
        """An image's stored views take turns, from epoch to epoch."""
        if not self._views:
            for batch in self._feed.training(order, steps, plans[:1]):
                yield replace(batch, views=[*batch.views, self._take(self._keys, batch.indices)])
            return
        for step in steps:
            images = order.batch(step)[dist.share(order.batch_size)]
            firsts = seeded.uniform((order.seed, "first view"), images, 1)[:, 0] * len(self._views)
            numbers = (firsts.astype(int) + step // order.steps_per_epoch) % len(self._views)
            rows = np.searchsorted(self.images, images)
            views = torch.stack([self._views[number][row] for number, row in zip(numbers, rows, strict=True)])
            yield Batch([hardware.to_device(views, dist.device()), self._take(self._keys, images)], images, {})

    def _take(self, tokens: Tensor, images: NDArray[np.int64]) -> Tensor:
        return hardware.to_device(tokens[np.searchsorted(self.images, images)], dist.device())
