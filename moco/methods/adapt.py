"""For improving weights that are good already: a frozen teacher in the key encoder's place, contrast, or both.

With the teacher, a view must rank other images as the teacher ranks them for the whole image (as in arXiv 2010.14713).
The contrast is MoCo v3's in one direction, without the predictor, and with keys that are hardly augmented.
"""

import copy
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from common.errors import UsageError
from moco.images.views import ViewPlan
from moco.methods.losses import in_batch_contrast, soft_contrast, soft_target
from moco.methods.method import Choose, Inputs, Method, Metrics, NewEncoder, Situation, augmentation, momentum_update
from moco.methods.table import PretrainOptions
from moco.models.heads import get_head, mlp, set_head, without_head

_HIDDEN, _STUDENT_T = 1024, 0.07
_KEY_CROP_MIN = 0.8


class Adapt(Method):
    encoder_name, scales_lr, zero_init_residual = "student", False, False
    bank: Tensor  # [K, width]: the teacher's features of the images to rank
    bank_images: Tensor

    def __init__(self, options: PretrainOptions, new_encoder: NewEncoder) -> None:
        super().__init__(options, new_encoder)
        self.student = new_encoder(num_classes=options.moco_dim)
        self.width = get_head(self.student).in_features
        if options.contrast:
            set_head(self.student, mlp(self.width, _HIDDEN, options.moco_dim))
            self.key_encoder = copy.deepcopy(self.student).requires_grad_(False)

    def take_teacher(self, bank: Tensor, images: Tensor) -> None:
        self.register_buffer("bank", bank, persistent=False)
        self.register_buffer("bank_images", images, persistent=False)
        pupil = mlp(self.width, _HIDDEN, bank.shape[1])
        if self.options.contrast:
            self.pupil = pupil
        else:
            set_head(self.student, pupil)

    def loss(self, inputs: Inputs) -> Metrics:
        options, full = self.options, next(self.parameters()).dtype
        features = self.encode(without_head(self.student), inputs.views[0])  # [N, width]
        metrics = {"loss": features.new_zeros((), dtype=full)}
        if options.contrast:
            momentum_update(self.key_encoder, self.student, inputs.momentum)
            with torch.no_grad():
                k = self.encode(self.key_encoder, inputs.views[1]).to(full)
            loss, top1 = in_batch_contrast(get_head(self.student)(features).to(full), k, options.moco_t)
            metrics = {"loss": options.contrast * loss, "contrastive_top1": top1}
        if inputs.teacher is not None and inputs.images is not None:
            q = (self.pupil if options.contrast else get_head(self.student))(features).to(full)
            is_own = inputs.images[:, None] == self.bank_images
            target = soft_target(inputs.teacher, self.bank, share=1, key_T=options.teacher_t, own=1, left_out=is_own)
            metrics["loss"] += soft_contrast(q, target, max(_STUDENT_T, options.teacher_t))[0]
        return metrics

    @classmethod
    def view_plans(cls, options: PretrainOptions) -> list[ViewPlan]:
        query = replace(augmentation(options, hue=0.0), jitter=1.0, grey=0.0)
        key = replace(query, crop_min=max(options.crop_min, _KEY_CROP_MIN), jitter=0.0, blur=0.0)
        return [ViewPlan(view, options.image_size) for view in ((query, key) if options.contrast else (query,))]

    def describe(self) -> list[str]:
        sources = {f"the teacher {self.options.teacher}": self.options.teacher, "its own views": self.options.contrast}
        return [f"it learns from {' and from '.join(words for words, is_used in sources.items() if is_used)}"]

    @classmethod
    def auto(cls, choose: Choose, situation: Situation) -> float:
        choose("optimizer", "adamw", "its steps are even in size, which is gentle on trained weights")
        if situation.taught and situation.pretrained:
            choose("contrast", 0.5, "the images' own views add most where the teacher knows them least")
        elif situation.taught:
            choose("contrast", 0.0, "from scratch, keys are not worth their time beside a teacher")
        for name, value in {"crop_min": 0.4, "colour_strength": 0.5}.items():
            choose(name, value, "mild views keep what the weights know of shape and colour")
        for name, value in {"moco_dim": 256, "moco_t": 0.2, "moco_m": 0.9}.items():
            choose(name, value, "as in cifar10-fast")
        return 0.03

    @classmethod
    def check(cls, options: PretrainOptions, images: int, devices: int) -> Iterator[str]:
        if not options.contrast and not options.teacher:
            raise UsageError("--contrast 0 leaves nothing to learn from: give a --teacher")
        return super().check(options, images, devices)

    @classmethod
    def cost_of_an_image(cls, options: PretrainOptions) -> tuple[float, int]:
        return 1, options.teacher_bank if options.teacher else options.batch_size
