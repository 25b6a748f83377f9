"""What a method is: networks with a loss, their views, parameter groups and schedules. docs/examples/ has two.

A subclass must build its networks, name its encoder and define `loss`. The rest has MoCo v3's ways as its default.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from common import dist, torch_private
from common.errors import UsageError
from moco.config.pretrain import PretrainOptions
from moco.config.resolve import Derived, Facts
from moco.config.schedules import half_cosine, lr_factor
from moco.config.spec import EncoderSpec
from moco.images.views import Augmentation, ViewPlan
from moco.models import norm
from moco.models.backbones import encode
from moco.models.heads import without_head

Metrics = dict[str, Tensor]  # scalars for the log. "loss" is the one that is minimised

_RISING_STEPS = 10  # of the backbone's learning rate, after --head-warmup


class Progress(NamedTuple):
    """How much of the run lies before a step. Every schedule is a function of it."""

    step: int
    epochs: float  # of --epochs, which --steps and --time stretch or shrink to fit the run
    share: float  # from 0 to 1
    steps: int = sys.maxsize  # that the run has in all


Schedule = Callable[[Progress], float]


@dataclass(frozen=True)
class Group:
    """Parameters that the optimizer treats alike."""

    parameters: list[nn.Parameter]
    lr: Schedule
    weight_decay: float | Schedule  # a schedule rules out the CUDA graph
    frozen_epochs: float = 0  # for this long the optimizer passes over them, as if they had no gradient

    def weight_decay_at(self, progress: Progress) -> float:
        return self.weight_decay(progress) if callable(self.weight_decay) else self.weight_decay


class Inputs(NamedTuple):
    """One step's. Whatever changes from step to step must come as a tensor, or a CUDA graph would freeze it."""

    views: list[Tensor]  # one [N, 3, size, size] for each of `view_plans`: this rank's share of the batch
    schedules: Mapping[str, float | Tensor]  # the values of `Method.schedules`; on a GPU, as tensors
    shuffle: Tensor | None = None  # [global N]: the order of the views that are `shuffled`
    images: Tensor | None = None  # [N]: the images' numbers in the data set
    teacher: Tensor | None = None  # [N, width]: with --teacher, its features of the whole images, as unit vectors


class NewEncoder(Protocol):
    def __call__(self, *, num_classes: int) -> nn.Module:
        """The run's backbone, with one linear layer as its head."""


class Situation(NamedTuple):
    """What --config auto has settled before it asks the method."""

    facts: Facts
    batch_size: int
    steps: int
    small_views: bool
    is_short: bool  # few steps on small views, as on a CPU
    is_vit: bool
    pretrained: bool
    taught: bool


Choose = Callable[[str, Any, str], Any]  # proposes a setting's value with its reason, and returns the value that holds


class Method(nn.Module):
    """Its state dict is the checkpoint's. Parameters that no gradient should reach have `requires_grad` off."""

    Options: ClassVar[type[PretrainOptions]] = PretrainOptions  # its settings, and its defaults for the shared ones
    encoder_name: ClassVar[str]  # the attribute that holds the trained backbone with its head
    exported_name: ClassVar[str] = ""  # the one that is scored, probed and exported, if that is another
    scales_lr: ClassVar[bool] = True  # --lr is meant for a batch of 256
    has_stages: ClassVar[bool] = False  # those of `pretrain/refining/`; its `derive` then stands for --config auto
    zero_init_residual: ClassVar[bool] = True  # each block of a ResNet starts as the identity

    def __init__(self, options: Any, new_encoder: NewEncoder) -> None:
        super().__init__()
        self.options = options
        self.micro_batches = options.micro_batches
        self._anchored: list[Tensor] = []  # with --anchor, the backbone's weights
        self._anchors: list[Tensor] = []  # and what they began as

    def loss(self, inputs: Inputs) -> Metrics:
        """The mean over this rank's images. Random numbers are seeded by the run's seed, the step and the rank."""
        raise NotImplementedError

    @classmethod
    def view_plans(cls, options: Any) -> list[ViewPlan]:
        """Any number, of any sizes."""
        base = augmentation(options, saturation=0.2)
        first = replace(base, blur=2 * base.blur)
        second = replace(base, blur=0.2 * base.blur, solarise=0.2 if options.colour_strength else 0.0)
        return [ViewPlan(first, options.image_size), ViewPlan(second, options.image_size)]

    @classmethod
    def paired_plans(cls, options: Any) -> list[ViewPlan]:
        """For the health checks and the preview: the first two views, or two draws of the only one."""
        first, *rest = cls.view_plans(options)
        return [first, rest[0] if rest else first]

    def parameter_groups(self) -> list[Group]:
        """The log shows the first one's learning rate.

        A key encoder's parameters are listed too, though they get no gradient: that is the reference's layout.
        """
        options = self.options
        if not options.head_warmup and options.head_lr_scale == 1:
            return [Group(list(self.parameters()), self.lr, options.weight_decay)]
        backbone = set(without_head(self.encoder).parameters())
        return [
            Group([p for p in self.parameters() if p in backbone], self.backbone_lr, options.weight_decay),
            Group([p for p in self.parameters() if p not in backbone], self.head_lr, options.weight_decay),
        ]

    def lr(self, progress: Progress) -> float:
        options = self.options
        peak = options.lr * options.batch_size / 256 if self.scales_lr else options.lr
        return peak * lr_factor(
            progress.epochs, options.epochs, cos=options.cos, milestones=options.schedule, warmup=options.warmup_epochs
        )

    def backbone_lr(self, progress: Progress) -> float:
        """0 during --head-warmup, which takes at most a fifth of the steps, and then it rises to `lr`."""
        if not self.options.head_warmup:
            return self.lr(progress)
        steps_since = max(0, progress.step + 1 - min(self.options.head_warmup, progress.steps // 5))
        return self.lr(progress) * min(1, steps_since / _RISING_STEPS)

    def head_lr(self, progress: Progress) -> float:
        return self.lr(progress) * self.options.head_lr_scale

    def momentum(self, progress: Progress) -> float:
        """The key encoder's."""
        if not self.options.moco_m_cos:
            return self.options.moco_m
        return 1 - (1 - self.options.moco_m) * half_cosine(progress.share)

    def schedules(self, progress: Progress) -> dict[str, float]:
        """Whatever `loss` needs that changes as the run goes on. It arrives as `inputs.schedules`."""
        return {"momentum": self.momentum(progress)}

    def before_training(self) -> None:
        """Called once, on the device. A resume restores the state afterwards."""
        if self.options.anchor:
            self._anchored = list(without_head(self.encoder).parameters())
            self._anchors = [weight.detach().clone() for weight in self._anchored]

    def clip_gradients(self) -> None:
        """Between the backward pass and the optimizer, when they are averaged over the ranks and unscaled."""

    @torch.no_grad()
    def after_step(self, progress: Progress) -> None:
        """After the optimizer, and outside the CUDA graph. Change tensors in place."""
        if self._anchors:
            pull = min(1, self.options.anchor * self.backbone_lr(progress))
            torch_private.foreach_lerp_(self._anchored, self._anchors, pull)

    def group_norms(self) -> str:
        """Say over which images BatchNorm takes its statistics. Called once; returns words for the log."""
        words = norm.synchronise_batch_norms(self)
        if dist.world_size() > 1:
            self.check_norms()
        return words

    def check_norms(self) -> None:
        """For when BatchNorm's statistics are not simply those of this device's batch."""
        if not self.options.freeze_bn:
            norm.check_separable(without_head(self.encoder), EncoderSpec.of(vars(self.options)).image_shape)

    def take_teacher(self, draw_bank: Callable[[int], tuple[Tensor, Tensor]]) -> None:
        """With --teacher, before training. `draw_bank(n)` gives its features of up to n images, and their numbers."""
        raise UsageError(f"{type(self).__name__} can't learn from a --teacher")

    def describe(self) -> list[str]:
        return [type(self).__name__]

    def extra_state(self) -> dict[str, Tensor]:
        """What a resume needs besides the state dict. It is restored in place."""
        return {f"anchor.{number}": weight for number, weight in enumerate(self._anchors)}

    def anchor_names(self, order: Callable[[list[Tensor]], list[Tensor]]) -> dict[str, str]:
        """Those that they would have with the weights in this order."""
        places = {weight: number for number, weight in enumerate(order(self._anchored))}
        return {f"anchor.{number}": f"anchor.{places[weight]}" for number, weight in enumerate(self._anchored)}

    @classmethod
    def derive(cls, options: Any, fixed: Mapping[str, Any], facts: Facts) -> dict[str, Derived]:
        """Settings that a new run takes from its data and its devices, other than those that are `fixed`."""
        return {}

    @classmethod
    def auto(cls, choose: Choose, situation: Situation) -> float:
        """For --config auto: choose the optimizer and the method's own settings.

        Returns the --lr for a batch of 256 in case the optimizer ends up as SGD or LARS; auto knows the others'.
        """
        choose("optimizer", "adamw", "as in mocov3-vit-small")
        return 0.3

    @classmethod
    def check(cls, options: Any, images: int, devices: int) -> Iterator[str]:
        """Raises for settings that can't work, and yields warnings."""
        parts = devices * options.micro_batches
        if options.batch_size % parts or options.batch_size < 2 * parts:
            raise UsageError(
                f"--batch-size {options.batch_size} can't give {parts} devices or micro-batches 2 or more images "
                "each, equally"
            )
        yield from ()

    @classmethod
    def cost_of_an_image(cls, options: Any) -> tuple[float, int]:
        """For estimates of time and memory: how many full-size views get a gradient, and the logits of each."""
        return 2, options.batch_size

    @property
    def encoder(self) -> nn.Module:
        return self.get_submodule(self.encoder_name)

    @property
    def exported(self) -> nn.Module:
        return self.get_submodule(self.exported_name or self.encoder_name)

    def encode(self, network: nn.Module, view: Tensor) -> Tensor:
        """`network(view)`, in --micro-batches."""
        return encode(network, view, self.micro_batches)


def augmentation(options: PretrainOptions, *, saturation: float = 0.4, hue: float = 0.1) -> Augmentation:
    """MoCo v2's, as the view flags change it."""
    strength = options.colour_strength
    return Augmentation(
        crop_min=options.crop_min,
        flip_y=0.5 if options.vertical_flip else 0.0,
        quarter_turns=options.quarter_turns,
        jitter=0.8,
        strengths=(0.4 * strength, 0.4 * strength, saturation * strength, hue * strength),
        grey=0.2 if strength else 0.0,
        blur=0.5 if options.blur else 0.0,
    )


@torch.no_grad()
def momentum_update(key_encoder: nn.Module, encoder: nn.Module, momentum: float | Tensor) -> None:
    """Of parameters only: key_encoder = momentum * key_encoder + (1 - momentum) * encoder."""
    slow: list[Tensor] = list(key_encoder.parameters())
    fast: list[Tensor] = list(encoder.parameters())
    if isinstance(momentum, Tensor):
        gaps = torch_private.foreach_sub(fast, slow)
        torch_private.foreach_mul_(gaps, 1 - momentum)
        torch_private.foreach_add_(slow, gaps)
    else:
        torch_private.foreach_lerp_(slow, fast, 1 - momentum)
