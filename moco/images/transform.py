"""A user's own PyTorch Dataset, and their own per-image transform."""

import multiprocessing
import os
import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader

from common import dist, seeded
from common.errors import RunError, UsageError
from moco.images.decode import Decoder
from moco.images.feed import STAND_IN_TRIES, Batch, Feed
from moco.images.order import Order
from moco.images.raw import UnreadableImage
from moco.images.source import Source
from moco.images.views import ViewPlan

Transform = Callable[[Image.Image], Tensor]


def seed_all(seed: int) -> None:
    """The host's generators that a user's code may draw from."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


@dataclass
class _Views(torch.utils.data.Dataset[Any]):
    source: Source
    decoder: Decoder
    transform: Transform
    order: Order
    count: int

    def __getitem__(self, item: tuple[int, int, int]) -> tuple[int, list[Tensor], dict[int, str]]:
        (step, position, index), unreadable = item, {}
        for attempt in range(STAND_IN_TRIES):
            try:
                image = self.decoder.picture(self.decoder.load(self.source, index))
                break
            except UnreadableImage as error:
                unreadable[index], index = str(error), self.order.stand_in(step, position, attempt)
        else:
            raise RunError(f"hardly any image can be read, such as {self.source.name(index)}")
        # Whichever generator the transform draws from, its views depend on the seed, epoch and image alone.
        seed_all(seeded.integer((self.order.seed, step // self.order.steps_per_epoch, index, "transform")))
        views = [self.transform(image) for _ in range(self.count)]
        if not all(isinstance(view, Tensor) and view.ndim == 3 and view.is_floating_point() for view in views):
            raise UsageError("the transform must return one view, as a float tensor of [3, height, width]")
        return index, views, unreadable


def _collate(items: Sequence[tuple[int, list[Tensor], dict[int, str]]]) -> tuple[Any, ...]:
    """As arrays, which travel through a pipe. Tensors would go through /dev/shm, and hang where that is too small."""
    indices, views_by_image, unreadable = zip(*items, strict=True)
    views = [torch.stack(view).float().numpy() for view in zip(*views_by_image, strict=True)]
    return views, np.array(indices), {index: reason for found in unreadable for index, reason in found.items()}


def _leave_process_group(worker: int) -> None:
    """A signal to the rank's whole group would end its workers first, and the rank would crash before saving."""
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)


class TransformFeed:
    """Training views from a per-image transform. That is Python code, so it runs in worker processes."""

    def __init__(self, feed: Feed, transform: Transform, workers: int | None) -> None:
        self.feed, self.transform, self.workers = feed, transform, 0 if workers == 0 else feed.store.threads
        if feed.canvas.channels != 3:
            raise UsageError(
                f"a transform takes RGB pictures, and these have {feed.canvas.channels} bands: choose 3 with `bands`"
            )
        if self.workers:
            _check_picklable(transform, feed.store.source)

    def training(self, order: Order, steps: range, plans: Sequence[ViewPlan]) -> Iterator[Batch]:
        mine, canvas = dist.share(order.batch_size), self.feed.canvas
        items = (
            [(step, position, index) for position, index in enumerate(order.batch(step).tolist())][mine]
            for step in steps
        )
        images = _Views(self.feed.store.source, self.feed.store.decoder, self.transform, order, count=len(plans))
        loader = DataLoader(
            images,
            batch_sampler=items,
            num_workers=self.workers,
            collate_fn=_collate,
            worker_init_fn=_leave_process_group,
        )
        for step, (arrays, indices, unreadable) in zip(steps, loader, strict=True):
            views = [
                torch.from_numpy(array).to(canvas.device, canvas.dtype, memory_format=canvas.memory_format)
                for array in arrays
            ]
            shuffle = order.key_shuffle(step) if any(plan.shuffled for plan in plans) else None
            yield self.feed.exchange(Batch(views, indices, unreadable, shuffle), plans)


def _check_picklable(*objects: object) -> None:
    """Except where they are forked, as on Linux before Python 3.14, workers get their work by pickle."""
    if (multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]) != "fork":
        try:
            pickle.dumps(objects)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise UsageError(
                f"the transform or the data set can't be sent to worker processes ({error}): define it at the top "
                "level of a module, without lambdas, or pass workers=0"
            ) from None
