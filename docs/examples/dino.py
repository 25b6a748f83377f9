"""DINO (arXiv 2104.14294): from any crop, a student predicts how its moving average classifies a large one.

    python dino.py photos/

The defaults are for ViT-S/16. The backbone is the project's own, so it has fixed positions and no stochastic depth.
"""

import copy
import sys
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import dist
from moco import api
from moco.config.pretrain import PretrainOptions, option
from moco.config.schedules import half_cosine
from moco.images.views import ViewPlan
from moco.methods.method import Group, Inputs, Method, Metrics, NewEncoder, Progress, augmentation, momentum_update
from moco.models.heads import get_head, set_head


@dataclass(frozen=True)
class DinoOptions(PretrainOptions):
    # Other defaults for the settings that all methods share.
    arch: str = "vit_small"
    epochs: int = 100
    batch_size: int = 1024
    optimizer: str = "adamw"
    lr: float = 0.0005  # for a batch of 256
    warmup_epochs: float = 10
    cos: bool = True
    weight_decay: float = 0.04
    moco_dim: int = 256  # the head's bottleneck
    moco_t: float = 0.1  # the student's temperature
    moco_m: float = 0.996
    moco_m_cos: bool = True
    crop_min: float = 0.4

    hidden_dim: int = option(2048, "width of the head", low=1)
    prototypes: int = option(65536, "outputs of the last layer", low=2)
    local_crops: int = option(8, "small views, besides the two large ones", low=0)
    local_size: int = option(96, "their side, in pixels", low=4)
    local_crop_min: float = option(0.05, "their least share of an image; the most is crop_min", low=1e-6, high=1)
    final_lr: float = option(1e-6, "where the learning rate's cosine ends", low=0)
    final_weight_decay: float = option(0.4, "where the weight decay's cosine ends", low=0)
    first_teacher_t: float = option(0.04, "the teacher's temperature at the start", low=1e-6)
    teacher_t: float = option(0.07, "and after its warm-up", low=1e-6)
    teacher_t_epochs: float = option(30.0, "the length of that warm-up", low=0)
    centre_m: float = option(0.9, "momentum of the centre", low=0, high=1)
    frozen_epochs: float = option(1.0, "keep the last layer fixed for this long", low=0)
    clip: float = option(3.0, "the largest norm of each parameter's gradient", low=1e-6)


class DINO(Method):
    Options = DinoOptions
    encoder_name = "student"
    exported_name = "teacher"
    zero_init_residual = False
    centre: Tensor  # [prototypes]: the running mean of the teacher's outputs

    def __init__(self, options: DinoOptions, new_encoder: NewEncoder) -> None:
        super().__init__(options, new_encoder)
        self.student = new_encoder(num_classes=options.moco_dim)
        set_head(self.student, projector(get_head(self.student).in_features, options.hidden_dim, options.moco_dim))
        self.student_last = nn.Linear(options.moco_dim, options.prototypes, bias=False)
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)
        self.teacher_last = copy.deepcopy(self.student_last).requires_grad_(False)
        self.register_buffer("centre", torch.zeros(options.prototypes))

    def loss(self, inputs: Inputs) -> Metrics:
        """Algorithm 1 of the paper, with its local crops."""
        large = inputs.views[:2]
        small = inputs.views[2:]
        with torch.no_grad():
            teacher = self.outputs(self.teacher, self.teacher_last, large)  # [2, N, prototypes]
            targets = ((teacher - self.centre) / inputs.schedules["teacher_t"]).softmax(-1)
            batch_mean = dist.all_sum(teacher.mean((0, 1))) / dist.world_size()
            self.centre.lerp_(batch_mean, 1 - self.options.centre_m)

        student = list(self.outputs(self.student, self.student_last, large))
        if small:
            student.extend(self.outputs(self.student, self.student_last, small))
        log_probabilities = [(outputs / self.options.moco_t).log_softmax(-1) for outputs in student]
        cross_entropies = [
            -(target * log_probability).sum(-1).mean()
            for teacher_view, target in enumerate(targets)
            for student_view, log_probability in enumerate(log_probabilities)
            if student_view != teacher_view
        ]
        # A collapse takes the entropy to 0, or to log(prototypes).
        return {"loss": torch.stack(cross_entropies).mean(), "entropy": torch.special.entr(targets).sum(-1).mean()}

    def outputs(self, network: nn.Module, last: nn.Linear, views: list[Tensor]) -> Tensor:
        """[views, N, prototypes]: cosines, since the last layer's weights are normalised. Views of one size."""
        bottleneck = self.encode(network, torch.cat(views)).to(last.weight.dtype)
        with torch.autocast(bottleneck.device.type, enabled=False):  # a low temperature would magnify its rounding
            cosines = F.linear(F.normalize(bottleneck, dim=1), F.normalize(last.weight, dim=1))
        return cosines.unflatten(0, (len(views), -1))

    def clip_gradients(self) -> None:
        for parameter in self.parameters():
            nn.utils.clip_grad_norm_(parameter, self.options.clip)

    def after_step(self, progress: Progress) -> None:
        super().after_step(progress)
        momentum_update(self.teacher, self.student, self.momentum(progress))
        momentum_update(self.teacher_last, self.student_last, self.momentum(progress))

    def parameter_groups(self) -> list[Group]:
        """The usual ones, split so that biases and gains don't decay; and the last layer, which starts late."""
        last = self.student_last.weight
        groups = []
        for group in super().parameter_groups():
            trained = [p for p in group.parameters if p.requires_grad and p is not last]
            groups.append(Group([p for p in trained if p.ndim > 1], group.lr, weight_decay=self.weight_decay))
            groups.append(Group([p for p in trained if p.ndim == 1], group.lr, weight_decay=0.0))
        groups.append(Group([last], self.head_lr, self.weight_decay, frozen_epochs=self.options.frozen_epochs))
        return groups

    def lr(self, progress: Progress) -> float:
        """The usual warm-up and cosine, but it ends at `final_lr`."""
        warmup = self.options.warmup_epochs
        if progress.epochs < warmup:
            return super().lr(progress)
        share = (progress.epochs - warmup) / (self.options.epochs - warmup)
        return super().lr(progress) + self.options.final_lr * (1 - half_cosine(share))

    def weight_decay(self, progress: Progress) -> float:
        final = self.options.final_weight_decay
        return final + (self.options.weight_decay - final) * half_cosine(progress.share)

    def schedules(self, progress: Progress) -> dict[str, float]:
        options = self.options
        warmed = min(1, progress.epochs / options.teacher_t_epochs) if options.teacher_t_epochs else 1
        return {"teacher_t": options.first_teacher_t + warmed * (options.teacher_t - options.first_teacher_t)}

    @classmethod
    def view_plans(cls, options: DinoOptions) -> list[ViewPlan]:
        """BYOL's two, which are the default, and the local crops."""
        colours = augmentation(options, saturation=0.2)
        local = replace(colours, crop_min=options.local_crop_min, crop_max=options.crop_min)
        return super().view_plans(options) + [ViewPlan(local, options.local_size)] * options.local_crops

    @classmethod
    def cost_of_an_image(cls, options: DinoOptions) -> tuple[float, int]:
        return 2 + options.local_crops * (options.local_size / options.image_size) ** 2, options.prototypes


def projector(width: int, hidden: int, bottleneck: int) -> nn.Sequential:
    layers = [nn.Linear(width, hidden), nn.Linear(hidden, hidden), nn.Linear(hidden, bottleneck)]
    for layer in layers:
        nn.init.trunc_normal_(layer.weight, std=0.02)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.GELU(), layers[1], nn.GELU(), layers[2])


if __name__ == "__main__":
    api.pretrain(sys.argv[1], method=DINO, vit_heads=6)
