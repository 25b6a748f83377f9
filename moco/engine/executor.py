"""Carries out training steps: as one CUDA graph where that is possible, and never too far ahead of the GPU."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from common import dist
from moco.config.options import InputOptions
from moco.engine.graph import GraphedStep
from moco.engine.optim.optimizers import set_weight_decays
from moco.engine.step import EagerStep
from moco.models.backbones import NAMES

_STEPS_AHEAD = 2  # of the GPU. Enough to keep it busy; any more only holds on to batches


def why_no_graph(options: InputOptions, micro_batches: int = 1) -> str:
    """Empty if the options allow one."""
    if not options.fast_path:
        return "--no-fast-path"
    if options.arch not in NAMES:  # it may wait for the device, or choose its layers on the host
        return "the backbone is not ours"
    return "--micro-batches" if micro_batches > 1 else ""


class Executor:
    """`full_gradients` says that every gradient is taken in fp32, so that fp16 needs no loss scaling.

    `clip_gradients` is called before the optimizer, when the gradients are averaged over the ranks and unscaled.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        precision: str,
        *,
        no_graph_because: str = "",
        full_gradients: bool = False,
        clip_gradients: Callable[[], None] | None = None,
    ) -> None:
        self.device = dist.device()
        scale_loss = precision == "fp16" and not full_gradients
        self._eager = EagerStep(model, optimizer, precision, scale_loss=scale_loss, clip_gradients=clip_gradients)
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

    @property
    def metric_names(self) -> list[str]:
        return self._eager.metric_names

    def step(
        self,
        inputs: Sequence[Any],
        lrs: Sequence[float],
        weight_decays: Sequence[float] | None = None,
        frozen_groups: Sequence[int] = (),
    ) -> Tensor:
        """Minimises `model.loss(*inputs)`. Returns its metrics as one vector on the device, without waiting for it.

        Each of the optimizer's groups has a learning rate and a weight decay. A graph follows the learning rates, and
        is captured anew when a weight decay or the frozen groups change.
        """
        if weight_decays is not None:
            set_weight_decays(self._eager.optimizer, weight_decays)
        self._eager.frozen_groups = frozen_groups
        metrics = (self._graph or self._eager)(inputs, lrs)
        if self.device.type == "cuda":
            self._in_flight.append(torch.cuda.current_stream().record_event())
            if len(self._in_flight) > _STEPS_AHEAD:
                self._in_flight.popleft().synchronize()
        return metrics

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Steps that are taken inside leave no trace."""
        state = [tensor for tensors in self._eager.state().values() for tensor in tensors]
        saved = [tensor.clone() for tensor in state]
        scaler = self.scaler.state_dict()
        try:
            yield
        finally:
            for tensor, before in zip(state, saved, strict=True):
                tensor.copy_(before)
            self.load_scaler(scaler)

    def load_scaler(self, saved: dict[str, Any] | None) -> None:
        if saved and self.scaler.is_enabled():
            self.scaler.load_state_dict(saved)

    def make_room(self) -> None:
        """Before an evaluation, which can't use the graph's memory. It needs less than a step does."""
        if self._graph is not None and torch.cuda.mem_get_info()[0] < torch.cuda.memory_reserved():
            self._graph.release()
