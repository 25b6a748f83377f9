"""One training step, launched operation by operation. It owns precision and DDP; a model knows only its mathematics."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from common import dist, hardware, seeded
from moco.engine.optim.optimizers import set_lrs
from moco.models.backbones import Headed


def seed_step(seed: int, step: int) -> None:
    """Whichever generator a step draws from, its numbers depend on the run's seed, the step and the rank alone."""
    number = seeded.integer((seed, step, dist.rank()))
    random.seed(number)
    np.random.seed(number)
    # torch.manual_seed would format a traceback for each kind of device that is not in use.
    torch.default_generator.manual_seed(number)
    if dist.device().type == "cuda":
        torch.cuda.manual_seed(number)  # a graph reads the seed anew at each replay
    elif dist.device().type == "mps":
        torch.mps.manual_seed(number)


class _LossOf(nn.Module):
    """DDP wraps `forward`, and a model's `forward` is not its loss."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model: Any = model

    def forward(self, *inputs: Any) -> dict[str, Tensor]:
        return self.model.loss(*inputs)


class EagerStep:
    """`model.loss(*inputs)` returns scalars by name, the loss among them."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        precision: str,
        *,
        scale_loss: bool,
        clip_gradients: Callable[[], None] | None,
    ) -> None:
        self.model = model
        self.optimizer = optimizer
        self.precision = precision
        self.clip_gradients = clip_gradients
        self.device = dist.device()
        self.frozen_groups: Sequence[int] = ()
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=scale_loss)
        self.metric_names: list[str] = []
        self._loss: nn.Module = _LossOf(model)
        if dist.world_size() > 1:
            # Another library's backbone may hold weights that no image reaches, such as DINOv2's mask token.
            may_be_unused = any(isinstance(part, Headed) for part in model.modules())
            with dist.waiting("to share the model"):
                self._loss = DistributedDataParallel(
                    self._loss, gradient_as_bucket_view=True, find_unused_parameters=may_be_unused
                )
            self._loss.broadcast_buffers = False  # every rank keeps the same queue without its being sent

    def __call__(self, inputs: Sequence[Any], lrs: Sequence[float]) -> Tensor:
        self.set_lrs(lrs)
        return self.run(inputs)

    def set_lrs(self, lrs: Sequence[float]) -> None:
        set_lrs(self.optimizer, lrs)

    def run(self, inputs: Sequence[Any]) -> Tensor:
        self.optimizer.zero_grad()
        with dist.waiting("to start a step"), hardware.autocast(self.device, self.precision):
            metrics: dict[str, Tensor] = self._loss(*inputs)
        with dist.waiting("to share gradients"):  # DDP reduces each bucket while the backward pass goes on
            self.scaler.scale(metrics["loss"]).backward()
        for number in self.frozen_groups:
            for parameter in self.optimizer.param_groups[number]["params"]:
                parameter.grad = None  # so the optimizer neither decays it nor counts the step
        if self.clip_gradients is not None:
            self.scaler.unscale_(self.optimizer)
            self.clip_gradients()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.metric_names = ["loss", *(name for name in metrics if name != "loss")]
        return torch.stack([metrics[name].detach() for name in self.metric_names])

    def constants(self) -> list[Any]:
        """What a step reads on the host, so that a graph holds only as long as these stay the same."""
        return [tuple(self.frozen_groups), *(group["weight_decay"] for group in self.optimizer.param_groups)]

    def state(self) -> dict[str, list[Tensor]]:
        """Everything that a step changes, by kind."""
        kinds: dict[str, list[Tensor]] = {
            "trained weights": [weight for weight in self.model.parameters() if weight.requires_grad],
            "frozen weights": [weight for weight in self.model.parameters() if not weight.requires_grad],
            "buffers": [buffer for buffer in self.model.buffers() if buffer.is_floating_point()],
            "counters": [buffer for buffer in self.model.buffers() if not buffer.is_floating_point()],
            "optimizer's state": [tensor for slots in self.optimizer.state.values() for tensor in slots.values()],
        }
        return {kind: [tensor.detach() for tensor in tensors] for kind, tensors in kinds.items() if tensors}
