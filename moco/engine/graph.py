"""A whole training step as one CUDA graph, which spares the host a thousand launches."""

import gc
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from common import dist, torch_private
from common.torch_private import tree_leaves, tree_map_only
from moco.engine.step import EagerStep

_TOLERANCE = 0.1  # of the step's change to the state. cuDNN's atomic sums differ a little between two runs
# The check's own values. A run's first step would show nothing: its learning rate may be 0, and its encoders are equal.
_TRIAL_LR, _TRIAL_SCALAR, _TRIAL_LAG = 0.1, 0.5, 0.99

Replay = Callable[[], Tensor]


def capture(step: Replay) -> Replay:
    gc.collect()  # a graph that was collected during the capture would spoil it
    current, side = torch.cuda.current_stream(), torch.cuda.Stream()
    side.wait_stream(current)
    with torch.cuda.stream(side):  # libraries set themselves up for a stream on first use, which a capture forbids
        step()
    current.wait_stream(side)
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    try:
        with torch.cuda.graph(graph, pool, side, capture_error_mode="thread_local"):  # the feed's threads work on
            metrics = step()
    except RuntimeError:
        if torch.cuda.current_stream() != current:  # the capture could not even be ended
            torch.cuda.set_stream(current)
            torch_private.release_abandoned_pool(current.device_index, pool)
        raise

    def replay() -> Tensor:
        graph.replay()
        return metrics.clone()

    return replay


class GraphedStep:
    """Takes the step through a graph, if one can be captured and does what the step does."""

    def __init__(self, step: EagerStep) -> None:
        self._step = step
        self._inputs: Sequence[Any] = []
        self._replay: Replay | None = None
        self._given_up = False

    def __call__(self, inputs: Sequence[Any], lrs: Sequence[float]) -> Tensor:
        if not self._given_up and _signature(inputs) != _signature(self._inputs):
            self.release()
            try:
                self._replay = self._checked_capture(inputs)
            except RuntimeError as error:
                self._given_up = True
                self.release()
                dist.rank_zero_warn(f"no CUDA graph, so steps use plain launches: {str(error).splitlines()[0]}")
        if self._replay is None:
            return self._step(inputs, lrs)
        self._load(inputs, lrs)
        return self._replay()

    def release(self) -> None:
        """Free the graph's memory, which nothing else can use. The next step captures a new graph."""
        self._replay, self._inputs = None, []
        self._step.optimizer.zero_grad()  # the gradients lie in its pool

    def _load(self, inputs: Sequence[Any], lrs: Sequence[float]) -> None:
        self._step.set_lrs(lrs)
        for fixed, value in zip(tree_leaves(self._inputs), tree_leaves(inputs), strict=True):
            if isinstance(fixed, Tensor):
                fixed.copy_(value)

    def _checked_capture(self, inputs: Sequence[Any]) -> Replay:
        """Captured on zeros and tried on other values, so that any value which the graph has frozen shows."""
        state, groups = self._step.state(), len(self._step.optimizer.param_groups)
        saved = {kind: [tensor.clone() for tensor in tensors] for kind, tensors in state.items()}
        trial_inputs = tree_map_only(Tensor, _for_the_trial, inputs)
        self._inputs = tree_map_only(Tensor, torch.zeros_like, inputs)

        def restore() -> None:
            for kind, tensors in state.items():
                torch_private.foreach_copy_(tensors, saved[kind])

        def trial(step: Replay) -> dict[str, Tensor]:
            """The loss, and what one step does to each kind of state. A small change must not hide in a large one."""
            restore()
            if "frozen weights" in state:
                torch_private.foreach_mul_(state["frozen weights"], _TRIAL_LAG)
            before = {kind: _flat(tensors) for kind, tensors in state.items()}
            self._load(trial_inputs, [_TRIAL_LR] * groups)
            loss = step()[0].cpu()
            return {"loss": loss} | {kind: (_flat(state[kind]) - before[kind]).cpu() for kind in state}

        def step() -> Tensor:
            return self._step.run(self._inputs)

        try:
            expected = trial(step)
            self._load(tree_map_only(Tensor, torch.zeros_like, inputs), [0.0] * groups)
            replay = capture(step)
            for kind, got in trial(replay).items():
                if not (got - expected[kind]).norm() <= _TOLERANCE * expected[kind].norm():
                    raise RuntimeError(f"its result differs from theirs, in the {kind}")
        finally:
            restore()
        return replay


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten().float() for tensor in tensors])


def _for_the_trial(value: Tensor) -> Tensor:
    return torch.full_like(value, _TRIAL_SCALAR) if value.ndim == 0 and value.is_floating_point() else value


def _signature(inputs: Sequence[Any]) -> list[Any]:
    return [value.shape if isinstance(value, Tensor) else value for value in tree_leaves(inputs)]
