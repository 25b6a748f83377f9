"""For improving weights that are good already: a frozen teacher in the key encoder's place, contrast, or both.

With the teacher, a view must rank other images as the teacher ranks them for the whole image (as in arXiv 2010.14713).
The contrast is MoCo v3's in one direction, without the predictor, and with keys that are hardly augmented.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from common.errors import UsageError
from common.log import log_row
from moco.images.views import ViewPlan
from moco.kernels.choose import choose_contrast
from moco.kernels.contrast import LeanContrast, Pair
from moco.methods.losses import in_batch_contrast, positive_top1
from moco.methods.method import Choose, Inputs, Method, Metrics, NewEncoder, Situation, augmentation, momentum_update
from moco.methods.table import AdaptOptions
from moco.models.heads import get_head, mlp, set_head, without_head

_HIDDEN = 1024
_STUDENT_T = 0.07
_KEY_CROP_MIN = 0.8


class Adapt(Method):
    Options = AdaptOptions
    encoder_name = "student"
    scales_lr = False
    zero_init_residual = False
    bank: Tensor  # [K, width]: the teacher's features of the images to rank
    bank_images: Tensor

    def __init__(self, options: AdaptOptions, new_encoder: NewEncoder) -> None:
        super().__init__(options, new_encoder)
        self.student_t = max(_STUDENT_T, options.teacher_t)
        self.is_lean = False  # whether the fast twin stands in for `distil`
        self.student = new_encoder(num_classes=options.moco_dim)
        self.width = get_head(self.student).in_features
        if options.contrast:
            set_head(self.student, mlp(self.width, _HIDDEN, options.moco_dim))
            self.key_encoder = copy.deepcopy(self.student).requires_grad_(False)

    def take_teacher(self, draw_bank: Callable[[int], tuple[Tensor, Tensor]]) -> None:
        bank, images = draw_bank(self.options.teacher_bank)
        self.register_buffer("bank", bank, persistent=False)
        self.register_buffer("bank_images", images, persistent=False)
        head = mlp(self.width, _HIDDEN, bank.shape[1])
        if self.options.contrast:  # which has taken the student's own head
            self.student_head = head
        else:
            set_head(self.student, head)

    def loss(self, inputs: Inputs) -> Metrics:
        options = self.options
        full = next(self.parameters()).dtype
        features = self.encode(without_head(self.student), inputs.views[0])  # [N, width]
        metrics = {"loss": features.new_zeros((), dtype=full)}
        if options.contrast:
            momentum_update(self.key_encoder, self.student, inputs.schedules["momentum"])
            with torch.no_grad():
                k = self.encode(self.key_encoder, inputs.views[1]).to(full)
            loss, top1 = in_batch_contrast(get_head(self.student)(features).to(full), k, options.moco_t)
            metrics = {"loss": options.contrast * loss, "contrastive_top1": top1}
        if inputs.teacher is not None and inputs.images is not None:
            head = self.student_head if options.contrast else get_head(self.student)
            pair = Pair(q=head(features).to(full), k=inputs.teacher, masked=inputs.images[:, None] == self.bank_images)
            with torch.autocast(features.device.type, enabled=False):
                loss, _ = self._lean_twin()([pair], self.bank.T)[0] if self.is_lean else self.distil(pair, self.bank.T)
            metrics["loss"] += loss
        return metrics

    def distil(self, pair: Pair, bank: Tensor) -> tuple[Tensor, Tensor]:
        """The student's softmax over the image itself and a bank of [width, K], against the teacher's."""

        def products(x: Tensor) -> Tensor:
            return torch.cat([(x * pair.k).sum(1, keepdim=True), pair.negatives(x, bank)], 1)

        logits = products(F.normalize(pair.q, dim=1) / self.student_t)
        target = products(pair.k / self.options.teacher_t).softmax(1)
        return F.cross_entropy(logits, target), positive_top1(logits)

    def before_training(self) -> None:
        super().before_training()
        if not self.options.teacher:
            return
        overridden = type(self).distil is not Adapt.distil
        choice = choose_contrast(
            self._lean_twin(), self.distil, self.bank.shape[1], fast=self.options.fast_path, overridden=overridden
        )
        log_row("loss", choice.description)
        self.is_lean = choice.is_fast

    def _lean_twin(self) -> LeanContrast:
        return LeanContrast(self.student_t, soft_share=1, key_temperature=self.options.teacher_t, own_similarity=1)

    @classmethod
    def view_plans(cls, options: AdaptOptions) -> list[ViewPlan]:
        query = replace(augmentation(options, hue=0.0), jitter=1.0, grey=0.0)
        key = replace(query, crop_min=max(options.crop_min, _KEY_CROP_MIN), jitter=0.0, blur=0.0)
        return [ViewPlan(view, options.image_size) for view in ((query, key) if options.contrast else (query,))]

    def describe(self) -> list[str]:
        sources = []
        if self.options.teacher:
            sources.append(f"the teacher {self.options.teacher}")
        if self.options.contrast:
            sources.append("its own views")
        return [f"it learns from {' and from '.join(sources)}"]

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
    def check(cls, options: AdaptOptions, images: int, devices: int) -> Iterator[str]:
        if not options.contrast and not options.teacher:
            raise UsageError("--contrast 0 leaves nothing to learn from: give a --teacher")
        return super().check(options, images, devices)

    @classmethod
    def cost_of_an_image(cls, options: AdaptOptions) -> tuple[float, int]:
        return 1, options.teacher_bank if options.teacher else options.batch_size
