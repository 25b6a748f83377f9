"""Carries out training steps: as one CUDA graph where that is possible, and never too far ahead of the GPU."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from common import dist, hardware
from moco.engine.graph import GraphedStep
from moco.engine.step import EagerStep

_STEPS_AHEAD = 2  # of the GPU. Enough to keep it busy; any more only holds on to batches


def place(model: nn.Module, precision: str) -> None:
    device = dist.device()
    model.to(device=device, memory_format=hardware.memory_format(device, precision))  # type: ignore[call-overload]
    torch.backends.cudnn.benchmark = True
    if device.type == "cpu":
        hardware.keep_freed_memory()


class Executor:
    """`full_gradients` says that every gradient is taken in fp32, so that fp16 needs no loss scaling."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        precision: str,
        *,
        no_graph_because: str = "",
        full_gradients: bool = False,
    ) -> None:
        self.device = dist.device()
        self._eager = EagerStep(model, optimizer, precision, scale_loss=precision == "fp16" and not full_gradients)
        self.scaler = self._eager.scaler
        reason = no_graph_because or self._why_no_graph()
        self.description = (
            f"no CUDA graph ({reason})" if reason else "one CUDA graph, once it has matched plain launches"
        )
        self._graph = None if reason else GraphedStep(self._eager)
        self._in_flight: deque[torch.cuda.Event] = deque()

    def _why_no_graph(self) -> str:
        if self.device.type != "cuda":
            return "it needs a CUDA device"
        if dist.world_size() > 1:
            return "it serves one device only"
        return "fp16's loss scaling can't be captured" if self.scaler.is_enabled() else ""

    def step(self, inputs: Sequence[Any], lrs: Sequence[float]) -> Tensor:
        """Returns the metrics on the device, without waiting for them."""
        metrics = (self._graph or self._eager)(inputs, lrs)
        if self.device.type == "cuda":
            self._in_flight.append(torch.cuda.current_stream().record_event())
            if len(self._in_flight) > _STEPS_AHEAD:
                self._in_flight.popleft().synchronize()
        return metrics

    def make_room(self) -> None:
        """Before an evaluation, which can't use the graph's memory. It needs less than a step does."""
        if self._graph is not None and torch.cuda.mem_get_info()[0] < torch.cuda.memory_reserved():
            self._graph.release()
