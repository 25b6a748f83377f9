"""A whole training step as one CUDA graph, which spares the host a thousand launches."""

import gc
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common import dist, torch_private
from common.torch_private import tree_leaves, tree_map_only
from moco.engine.step import EagerStep

_TOLERANCE = 0.1  # of the step's change to the state. cuDNN's atomic sums differ a little between two runs
# The check's own values. A run's first step would show nothing: its learning rate may be 0, and its encoders are equal.
_TRIAL_LR = 0.1
_TRIAL_SCALAR = 0.5
_TRIAL_LAG = 0.99

Replay = Callable[[], Tensor]


def capture(step: Replay) -> Replay:
    gc.collect()  # a graph that was collected during the capture would spoil it
    current = torch.cuda.current_stream()
    side = torch.cuda.Stream()
    side.wait_stream(current)
    with torch.cuda.stream(side):  # libraries set themselves up for a stream on first use, which a capture forbids
        step()
    current.wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    pool = torch.cuda.graph_pool_handle()
    try:
        with torch.cuda.graph(graph, pool, side, capture_error_mode="thread_local"):  # the feed's threads work on
            metrics = step()
    except RuntimeError:
        if torch.cuda.current_stream() != current:  # the capture could not even be ended
            torch.cuda.set_stream(current)
            torch_private.release_abandoned_pool(current.device_index, pool)
            # Older releases leave the generator's state marked as capturing, and it refuses to draw. A copy is not.
            generator = torch.cuda.default_generators[current.device_index]
            generator.graphsafe_set_state(generator.clone_state())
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
        self._signature: list[Any] | None = None  # of the step that was captured
        self._replay: Replay | None = None
        self._given_up = False

    def __call__(self, inputs: Sequence[Any], lrs: Sequence[float]) -> Tensor:
        signature = _signature(inputs) + self._step.constants()
        if not self._given_up and signature != self._signature:
            self.release()
            try:
                self._replay = self._checked_capture(inputs)
                self._signature = signature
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
        if self._replay is not None:
            torch.cuda.synchronize()  # the last replay may still be at work in that memory
        self._replay = None
        self._signature = None
        self._inputs = []
        self._step.optimizer.zero_grad()  # the gradients lie in its pool

    def _load(self, inputs: Sequence[Any], lrs: Sequence[float]) -> None:
        self._step.set_lrs(lrs)
        for fixed, value in zip(tree_leaves(self._inputs), tree_leaves(inputs), strict=True):
            if isinstance(fixed, Tensor):
                fixed.copy_(value)

    def _checked_capture(self, inputs: Sequence[Any]) -> Replay:
        """Captured on zeros and tried on other values, so that any value which the graph has frozen shows."""
        state = self._step.state()
        groups = len(self._step.optimizer.param_groups)
        generators = _Generators()
        saved = {kind: [tensor.clone() for tensor in tensors] for kind, tensors in state.items()}
        trial_inputs = tree_map_only(Tensor, _for_the_trial, inputs)
        self._inputs = tree_map_only(Tensor, torch.zeros_like, inputs)

        def restore() -> None:
            generators.restore()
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
            before_capture = _Generators()
            replay = capture(step)
            if before_capture.host_has_drawn():
                raise RuntimeError("the step draws random numbers on the host, which a graph would repeat")
            for kind, got in trial(replay).items():
                if not (got - expected[kind]).norm() <= _TOLERANCE * expected[kind].norm():
                    raise RuntimeError(f"its result differs from theirs, in the {kind}")
        finally:
            restore()
        return replay


class _Generators:
    """The state of every generator that a step is seeded for, as it is now."""

    def __init__(self) -> None:
        self._python = random.getstate()
        self._numpy = np.random.get_state()
        self._torch = torch.get_rng_state()
        self._cuda = torch.cuda.get_rng_state()

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch)
        torch.cuda.set_rng_state(self._cuda)

    def host_has_drawn(self) -> bool:
        return (
            random.getstate() != self._python
            or not all(map(np.array_equal, np.random.get_state(), self._numpy))
            or not torch.get_rng_state().equal(self._torch)
        )


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten().float() for tensor in tensors])


def _for_the_trial(value: Tensor) -> Tensor:
    return torch.full_like(value, _TRIAL_SCALAR) if value.ndim == 0 and value.is_floating_point() else value


def _signature(inputs: Sequence[Any]) -> list[Any]:
    return [value.shape if isinstance(value, Tensor) else value for value in tree_leaves(inputs)]
