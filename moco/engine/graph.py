"""A whole training step as one CUDA graph, which spares the host a thousand launches."""

import gc
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from common import dist

_TOLERANCE = 0.1  # of the step's change to the state. cuDNN's atomic sums differ a little between two runs

Replay = Callable[[], Tensor]


def capture(step: Replay) -> Replay:
    gc.collect()  # an earlier run's graph that was collected during the capture would spoil it
    current, side = torch.cuda.current_stream(), torch.cuda.Stream()
    side.wait_stream(current)
    with torch.cuda.stream(side):  # libraries set themselves up for a stream on first use, which a capture forbids
        step()
    current.wait_stream(side)
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    try:
        with torch.cuda.graph(graph, pool, side, capture_error_mode="thread_local"):  # the feed's threads work on
            figures = step()
    except RuntimeError:
        # A failed capture can leave its stream current and, in torch 2.11, the allocator unable to reuse memory.
        torch.cuda.set_stream(current)
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(current.device_index, pool)
        raise

    def replay() -> Tensor:
        graph.replay()
        return figures.clone()

    return replay


class GraphedStep:
    """Calls `step`, through a graph if one can be captured and does what `step` does."""

    def __init__(self, step: Callable[..., Tensor], state: Callable[[], list[Tensor]]) -> None:
        self._step, self._state = step, state
        self._inputs: list[Any] = []
        self._replay: Replay | None = None
        self._given_up = False

    def __call__(self, *inputs: Any) -> Tensor:
        if not self._given_up and _signature(inputs) != _signature(self._inputs):
            self._replay = None  # frees the last graph's memory first
            self._inputs = [value.clone() if isinstance(value, Tensor) else value for value in inputs]
            try:
                self._replay = self._checked_capture()
            except RuntimeError as error:
                self._given_up, self._inputs = True, []
                dist.rank_zero_warn(f"no CUDA graph, so steps use plain launches: {str(error).splitlines()[0]}")
        if self._replay is None:
            return self._step(*inputs)
        for fixed, value in zip(self._inputs, inputs, strict=True):
            if isinstance(fixed, Tensor):
                fixed.copy_(value)
        return self._replay()

    def _checked_capture(self) -> Replay:
        state = self._state()
        before = [tensor.clone() for tensor in state]

        def trial(step: Replay) -> tuple[Tensor, Tensor]:
            """The loss and the change that one step makes to the state as it was."""
            torch._foreach_copy_(state, before)
            loss = step()[0]
            changes = [(new - old).flatten() for new, old in zip(state, before, strict=True) if new.is_floating_point()]
            return loss.cpu(), torch.cat(changes).cpu()

        try:
            expected = trial(lambda: self._step(*self._inputs))
            replay = capture(lambda: self._step(*self._inputs))
            for want, got in zip(expected, trial(replay), strict=True):
                if not (got - want).norm() <= _TOLERANCE * want.norm():
                    raise RuntimeError("its result differs from theirs")
        finally:
            torch._foreach_copy_(state, before)
        return replay


def _signature(inputs: Any) -> list[Any]:
    return [value.shape if isinstance(value, Tensor) else value for value in inputs]
