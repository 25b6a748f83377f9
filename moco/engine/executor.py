"""Carries out a training step. It owns precision, DDP and the CUDA graph; the model knows only its mathematics."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from common import dist, hardware
from moco.engine.graph import GraphedStep
from moco.engine.optimizers import set_rates

_STEPS_AHEAD = 2  # of the GPU. Enough to keep it busy; any more only holds on to batches


def autocast(device: torch.device, precision: str) -> torch.autocast:
    dtype = None if precision == "fp32" else hardware.DTYPES[precision]
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)  # graphs forbid the cache


def place(model: nn.Module, precision: str) -> None:
    device = dist.device()
    model.to(device=device, memory_format=hardware.memory_format(device, precision))  # type: ignore[call-overload]
    torch.backends.cudnn.benchmark = True
    if device.type == "cpu":
        hardware.keep_freed_memory()


class _LossOf(nn.Module):
    """DDP wraps `forward`, and a model's `forward` is not its loss."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model: Any = model

    def forward(self, *inputs: Any) -> Tensor:
        return self.model.loss(*inputs)


class Executor:
    """`model.loss(*inputs)` returns a vector: the loss to minimise, and then any other figures."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, precision: str, *, no_graph_because: str = "") -> None:
        self.model, self.optimizer, self.precision, self.device = model, optimizer, precision, dist.device()
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=precision == "fp16")
        self._loss: nn.Module = _LossOf(model)
        if dist.world_size() > 1:
            with dist.waiting("to share the model"):
                self._loss = DistributedDataParallel(self._loss, gradient_as_bucket_view=True)
            self._loss.broadcast_buffers = False  # every rank keeps the same queue without its being sent
        reasons = {
            "it needs a CUDA device": self.device.type != "cuda",
            "it serves one device only": dist.world_size() > 1,
            "fp16's loss scaling can't be captured": precision == "fp16",
        }
        reason = no_graph_because or next((text for text, holds in reasons.items() if holds), "")
        self.description = (
            f"no CUDA graph ({reason})" if reason else "one CUDA graph, once it has matched plain launches"
        )
        self._run = self._eager_step if reason else GraphedStep(self._eager_step, self._state)
        self._in_flight: deque[torch.cuda.Event] = deque()

    def step(self, inputs: Sequence[Any], rates: Sequence[float]) -> Tensor:
        """Returns the figures on the device, without waiting for them."""
        set_rates(self.optimizer, rates)
        figures = self._run(*inputs)
        if self.device.type == "cuda":
            self._in_flight.append(torch.cuda.current_stream().record_event())
            if len(self._in_flight) > _STEPS_AHEAD:
                self._in_flight.popleft().synchronize()
        return figures

    def _eager_step(self, *inputs: Any) -> Tensor:
        self.optimizer.zero_grad()
        with dist.waiting("to start a step"), autocast(self.device, self.precision):
            figures: Tensor = self._loss(*inputs)
        with dist.waiting("to share gradients"):  # DDP reduces each bucket while the backward pass goes on
            self.scaler.scale(figures[0]).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return figures.detach()

    def _state(self) -> list[Tensor]:
        """Everything that a step changes."""
        slots = [tensor for state in self.optimizer.state.values() for tensor in state.values()]
        return [tensor.detach() for tensor in (*self.model.parameters(), *self.model.buffers(), *slots)]
