"""Batches of rendered views on the device, for training, evaluation and embedding alike."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from common import dist, hardware
from common.errors import RunError
from moco.config.spec import EncoderSpec
from moco.images.order import PADDING, Order, padded
from moco.images.pixels import Loaded, PixelStore
from moco.images.views import ViewPlan, fitted
from moco.kernels.bands import render_any
from moco.kernels.choose import Render
from moco.kernels.views import Canvas, Images, Views, render

_AHEAD = 3  # batches in the making: one decoding, one on its way to the device, one rendering
STAND_IN_TRIES = 20


@dataclass(frozen=True)
class Batch:
    """This rank's share of a global batch."""

    views: list[Tensor]
    indices: NDArray[np.int64]  # into the source; PADDING where a row holds no image
    unreadable: dict[int, str]
    shuffle: NDArray[np.int64] | None = None  # a view whose plan is `shuffled` is a share of the batch in this order


class FixedView(NamedTuple):
    """One of each image, which depends on the key and that image's number alone."""

    plan: ViewPlan
    key: tuple[int | str, ...]


class TrainingFeed(Protocol):
    def training(self, order: Order, steps: range, plans: Sequence[ViewPlan]) -> Iterator[Batch]: ...


def plainly_fitted(images: Images, spec: EncoderSpec, canvas: Canvas) -> Tensor:
    """By the plain twin, which has every way of resampling and any shape."""
    canvas = replace(canvas, resample=spec.resample, width=spec.image_width)
    return render_any(render, images, fitted(images.sizes, spec), canvas)


class Feed:
    def __init__(self, store: PixelStore, kernel: Render, canvas: Canvas, spec: EncoderSpec, parts: int = 1) -> None:
        """With several `parts`, memory is short: only one part's pixels are held at a time, and one batch ahead."""
        self.store = store
        self.canvas = canvas
        self.spec = spec
        self.parts = parts
        self.precision = next(name for name, dtype in hardware.DTYPES.items() if dtype == canvas.dtype)
        self._kernel = kernel
        # MPS can't be driven from two threads, so its views are made on the host.
        self._workbench = replace(canvas, device=torch.device("cpu")) if canvas.device.type == "mps" else canvas
        self._render_lock = threading.Lock()  # Triton compiles on first use, which is not thread-safe
        self._local = threading.local()
        # On a CPU, decoding ahead would only take cores from the step, whose threads wait for their slowest.
        self._pool = None if canvas.device.type == "cpu" else ThreadPoolExecutor(_AHEAD, "feed")

    def training(self, order: Order, steps: range, plans: Sequence[ViewPlan]) -> Iterator[Batch]:
        mine, alone = dist.share(order.batch_size), dist.world_size() == 1

        def make_part(step: int, positions: slice, key_order: NDArray[np.int64] | None = None) -> Batch:
            indices, loaded = self._load_with_stand_ins(order, step, positions)
            views = []
            for number, plan in enumerate(plans):
                rows = key_order if key_order is not None and plan.shuffled else np.arange(len(indices))
                view = FixedView(plan, (order.seed, step // order.steps_per_epoch, number))
                views.append(self._augmented(loaded.images[rows], indices[rows], view))
            return Batch(views, indices, loaded.unreadable)

        def make(step: int) -> Batch:
            shuffle = order.key_shuffle(step) if any(plan.shuffled for plan in plans) else None
            # On one device the shuffle costs nothing: the keys are simply rendered in its order.
            key_order = shuffle if alone else None
            if self.parts == 1:
                return replace(make_part(step, mine, key_order), shuffle=shuffle)
            size = (mine.stop - mine.start) // self.parts
            parts = (make_part(step, slice(start, start + size)) for start in range(mine.start, mine.stop, size))
            return replace(self._assemble(parts, plans, size * self.parts, key_order), shuffle=shuffle)

        for batch in self._ahead(make, steps, _AHEAD if self.parts == 1 else 1):
            yield batch if alone else self.exchange(batch, plans)

    def exchange(self, batch: Batch, plans: Sequence[ViewPlan]) -> Batch:
        """Put the views that are planned so into shuffled order, over all ranks."""
        for number, plan in enumerate(plans):
            if plan.shuffled:
                moved = dist.permute(batch.views[number], torch.from_numpy(batch.shuffle))
                batch.views[number] = moved.contiguous(memory_format=self.canvas.memory_format)
        return batch

    def in_order(self, indices: NDArray[np.int64], batch_size: int, drawn: FixedView | None = None) -> Iterator[Batch]:
        """These images as they fit the square or as `drawn`, each on one rank. All ranks get equally many batches."""
        batch_size = max(1, -(-batch_size // dist.world_size())) * dist.world_size()
        mine = dist.share(batch_size)

        def make(start: int) -> Batch:
            wanted = padded(indices[start : start + batch_size], batch_size)[mine]
            loaded = self.store.load(wanted)
            if drawn is not None:
                view = self._augmented(loaded.images, wanted.clip(min=0), drawn)
            elif self.spec.resample == "bilinear" and not self.spec.image_width:
                view = self._render(loaded.images, fitted(loaded.images.sizes, self.spec), self.canvas.size)
            else:
                view = plainly_fitted(loaded.images, self.spec, self._workbench)
            return Batch([view], np.where(np.isin(wanted, list(loaded.unreadable)), PADDING, wanted), loaded.unreadable)

        return self._ahead(make, range(0, len(indices), batch_size), _AHEAD)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(wait=False, cancel_futures=True)
        self.store.close()

    def _assemble(
        self, parts: Iterable[Batch], plans: Sequence[ViewPlan], count: int, key_order: NDArray[np.int64] | None
    ) -> Batch:
        views = [replace(self._workbench, size=plan.size).empty(count) for plan in plans]
        indices, unreadable = np.empty(0, np.int64), dict[int, str]()
        for part in parts:
            rows = len(indices) + np.arange(len(part.indices))
            for plan, view, rendered in zip(plans, views, part.views, strict=True):
                places = key_order.argsort()[rows] if key_order is not None and plan.shuffled else rows
                view[hardware.to_device(torch.from_numpy(places), view.device)] = rendered
            indices, unreadable = np.append(indices, part.indices), unreadable | part.unreadable
        return Batch(views, indices, unreadable)

    def _load_with_stand_ins(self, order: Order, step: int, mine: slice) -> tuple[NDArray[np.int64], Loaded]:
        indices = order.batch(step)[mine].copy()
        loaded = self.store.load(indices)
        images, unreadable = loaded.images, dict(loaded.unreadable)
        for attempt in range(STAND_IN_TRIES):
            rows = np.flatnonzero(np.isin(indices, list(loaded.unreadable))) if loaded.unreadable else ()
            if not len(rows):
                return indices, Loaded(images, unreadable)
            indices[rows] = [order.stand_in(step, mine.start + row, attempt) for row in rows]
            loaded = self.store.load(indices[rows])
            unreadable |= loaded.unreadable
            images = images.with_rows(np.asarray(rows), loaded.images)
        index, reason = next(iter(unreadable.items()))
        raise RunError(f"hardly any image can be read, such as {self.store.source.name(index)}: {reason}")

    def _augmented(self, images: Images, indices: NDArray[np.int64], view: FixedView) -> Tensor:
        augmentation, size, gains = view.plan.augmentation, view.plan.size, None
        if self.canvas.has_bands:
            gains = augmentation.gains(view.key, indices, self.canvas.channels)
            augmentation = augmentation.for_bands()
        return self._render(
            images, augmentation.draw(view.key, indices, images.sizes, size, self.spec.fit), size, gains
        )

    def _render(self, images: Images, views: Views, size: int, gains: NDArray[np.float32] | None = None) -> Tensor:
        canvas = replace(self._workbench, size=size)
        if not images.pixels.is_cuda:
            return render_any(self._kernel, images, views, canvas, gains)
        with self._render_lock:
            return render_any(self._kernel, images, views, canvas, gains)

    def _ahead(self, make: Callable[[int], Batch], items: Iterable[int], depth: int) -> Iterator[Batch]:
        if self._pool is None:
            yield from map(make, items)
            return
        pending: deque[Future[Batch]] = deque()
        try:
            for item in items:
                ready = pending.popleft().result() if len(pending) == depth else None
                pending.append(self._pool.submit(self._make_aside, make, item))
                if ready is not None:
                    yield self._hand_over(ready)
            while pending:
                yield self._hand_over(pending.popleft().result())
        finally:
            for future in pending:
                future.cancel()

    def _make_aside(self, make: Callable[[int], Batch], item: int) -> Batch:
        device = self.canvas.device
        if device.type != "cuda":
            return make(item)
        if not hasattr(self._local, "stream"):
            torch.cuda.set_device(device)
            self._local.stream = torch.cuda.Stream(device)
        with torch.cuda.stream(self._local.stream):
            batch = make(item)
        self._local.stream.synchronize()  # this thread waits, so that the training thread never has to
        return batch

    def _hand_over(self, batch: Batch) -> Batch:
        for view in batch.views:
            if view.is_cuda:  # made on another stream, which must not reuse the memory before the step has read it
                view.record_stream(torch.cuda.current_stream())
        return replace(batch, views=[view.to(self.canvas.device) for view in batch.views])
