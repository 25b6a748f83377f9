"""SCE (arXiv 2111.14585): MoCo with a soft target, as the queue's flags give it, and with heads that have BatchNorm."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from moco.config.resolve import Derived, Facts
from moco.images.views import ViewPlan
from moco.methods.method import Choose, Inputs, Method, Metrics, NewEncoder, Progress, Situation
from moco.methods.queue import MoCoQueue, masking, with_extra_crops
from moco.methods.table import QueueOptions, SceOptions
from moco.models.heads import mlp, set_head


class SCE(MoCoQueue):
    """BatchNorm is synchronised, unless --bn-groups asks for shuffled groups."""

    Options = SceOptions
    scales_lr = True
    zero_init_residual = True

    def __init__(self, options: SceOptions, new_encoder: NewEncoder) -> None:
        super().__init__(options, new_encoder)
        self.is_classic = False
        dim = options.moco_dim
        widths = (self.width, *options.projector, dim)
        projector = mlp(*widths, last_norm=options.predictor)
        if not options.predictor:
            projector[-1] = nn.Linear(widths[-2], dim)
        set_head(self.encoder_q, projector)
        self.encoder_k = copy.deepcopy(self.encoder_q).requires_grad_(False)
        self.predictor = mlp(dim, options.moco_mlp_dim, dim) if options.predictor else nn.Identity()

    def loss(self, inputs: Inputs) -> Metrics:
        return self.mean_over_pairs(inputs)

    def query(self, view: Tensor) -> Tensor:
        return self.predictor(self.encode(self.encoder_q, view)).to(self.queue.dtype)

    @classmethod
    def view_plans(cls, options: QueueOptions) -> list[ViewPlan]:
        """MoCo v3's two, or v2's with --aug-plus."""
        query, key = (super().view_plans(options) if options.aug_plus else Method.view_plans(options))[:2]
        is_shuffled = options.bn_groups is not None and not options.freeze_bn
        return with_extra_crops(options, query, replace(key, shuffled=is_shuffled))

    def lr(self, progress: Progress) -> float:
        return Method.lr(self, progress)

    def describe(self) -> list[str]:
        first, *rest = super().describe()
        return [f"SCE, with {first}", *rest]

    @classmethod
    def derive(cls, options: QueueOptions, fixed: Mapping[str, Any], facts: Facts) -> dict[str, Derived]:
        derived = masking(options, fixed, facts)
        if "soft_share" not in fixed:
            derived["soft_share"] = Derived(0.5, "as in SCE's paper")
        return derived

    @classmethod
    def auto(cls, choose: Choose, situation: Situation) -> float:
        for name, value in {"weak_keys": True, "predictor": False, "projector": (512,)}.items():
            choose(name, value, "as in cifar10-sce")
        return super().auto(choose, situation)
