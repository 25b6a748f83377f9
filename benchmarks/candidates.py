"""Ideas for faster learning that did not earn a flag. Each patches pretraining for as long as it is entered."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import combinations, groupby
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from moco.builder import follow
from moco.data.feed import Batch, ViewPlan
from moco.methods.v3 import MoCoV3
from moco.models.backbones import without_head
from moco.pretrain import task
from moco.pretrain.task import Pretraining


@contextmanager
def growing_views() -> Iterator[None]:
    """16, 24 and 32 px, for a third of the steps each."""

    def batches(self: Pretraining, steps: range) -> Iterator[Batch]:
        total = self.options.epochs * self.order.steps_per_epoch
        for size, group in groupby(steps, lambda step: 16 + 8 * (3 * step // total)):
            stage, plans = list(group), [replace(plan, size=size) for plan in self.options.view_plans()]
            yield from self.feed.training(self.order, range(stage[0], stage[-1] + 1), plans, self.has_queue)

    with mock.patch.object(Pretraining, "batches", batches):
        yield


@contextmanager
def small_crops() -> Iterator[None]:
    """Four more queries of 16 px, against the keys of both large views."""

    def batches(self: Pretraining, steps: range) -> Iterator[Batch]:
        plans = self.options.view_plans()
        small = ViewPlan(replace(plans[0].augmentation, crop_min=0.1, crop_max=0.4), 16)
        return self.feed.training(self.order, steps, [*plans, *[small] * 4], False)

    with mock.patch.object(Pretraining, "batches", batches), mock.patch.object(task, "MoCoV3", _Open):
        yield


@contextmanager
def combined_patches() -> Iterator[None]:
    """Fast-MoCo's queries: a view's quarters pass the backbone apart, and each pair's mean is a query."""

    class Patches(_Open):
        def queries(self, view: Tensor) -> Tensor:
            quarters = torch.cat([quarter for half in view.chunk(2, 2) for quarter in half.chunk(2, 3)])
            features = without_head(self.base_encoder)(quarters).chunk(4)
            return self.predictor(self.base_encoder.fc(torch.cat([(a + b) / 2 for a, b in combinations(features, 2)])))

    with mock.patch.object(task, "MoCoV3", Patches):
        yield


@contextmanager
def nearest_neighbours() -> Iterator[None]:
    """Each key gives way to its nearest neighbour among the 4,096 keys before it."""

    class Neighbours(_Open):
        earlier: Tensor | None = None

        def targets(self, keys: Tensor) -> Tensor:
            keys = F.normalize(keys.float())
            earlier = keys if self.earlier is None else self.earlier
            self.earlier = torch.cat([keys, earlier])[:4096]
            return earlier[(keys @ earlier.T).argmax(1)]

    with mock.patch.object(task, "MoCoV3", Neighbours):
        yield


class _Open(MoCoV3):
    """v3 on one device, open to more views, to several queries from a view, and to other targets than the keys."""

    def loss(self, first: Tensor, second: Tensor, *rest: Any) -> Tensor:  # type: ignore[override]
        *small, momentum = rest
        follow(self.momentum_encoder, self.base_encoder, momentum)
        with torch.no_grad():
            keys = [self.targets(self.momentum_encoder(view)) for view in (second, first)]
        figures = self.score(self.queries(first), keys[0]) + self.score(self.queries(second), keys[1])
        if not small:
            return figures
        queries = self.queries(torch.cat(small))
        return (figures + (self.score(queries, keys[0]) + self.score(queries, keys[1]))) / 2

    def queries(self, view: Tensor) -> Tensor:
        return self.predictor(self.base_encoder(view))

    def targets(self, keys: Tensor) -> Tensor:
        return keys

    def score(self, queries: Tensor, keys: Tensor) -> Tensor:
        with torch.autocast(keys.device.type, enabled=False):
            logits = F.normalize(queries.float()) @ F.normalize(keys.float()).T / self.T
        labels = torch.arange(len(queries), device=keys.device) % len(keys)
        top1 = (logits.argmax(1) == labels).float().mean()
        return torch.stack([2 * self.T * F.cross_entropy(logits, labels), 50 * top1])
