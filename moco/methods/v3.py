"""MoCo v3 (arXiv 2104.02057): no queue; each query is told from the keys of the whole global batch."""

import copy

import torch
from torch import Tensor, nn

from moco.methods.losses import in_batch_contrast
from moco.methods.method import Choose, Inputs, Method, Metrics, NewEncoder, Situation, momentum_update
from moco.methods.table import V3Options
from moco.models.heads import get_head, mlp, set_head
from moco.models.vit import VisionTransformer


class MoCoV3(Method):
    """The attribute names are those of facebookresearch/moco-v3's checkpoints."""

    Options = V3Options
    encoder_name = "base_encoder"

    def __init__(self, options: V3Options, new_encoder: NewEncoder) -> None:
        super().__init__(options, new_encoder)
        self.T = options.moco_t
        dim = options.moco_dim
        hidden = options.moco_mlp_dim
        self.base_encoder = new_encoder(num_classes=dim)
        width = get_head(self.base_encoder).in_features
        is_vit = isinstance(self.base_encoder, VisionTransformer)
        projector = (width, hidden, hidden, dim) if is_vit else (width, hidden, dim)
        set_head(self.base_encoder, mlp(*projector, last_norm=True))
        self.momentum_encoder = copy.deepcopy(self.base_encoder).requires_grad_(False)
        self.predictor = mlp(dim, hidden, dim, last_norm=is_vit) if options.predictor else nn.Identity()

    def loss(self, inputs: Inputs) -> Metrics:
        x1, x2 = inputs.views
        momentum_update(self.momentum_encoder, self.base_encoder, inputs.schedules["momentum"])
        loss1, accuracy1 = self._contrast(x1, x2)
        loss2, accuracy2 = self._contrast(x2, x1)
        return {"loss": loss1 + loss2, "contrastive_top1": (accuracy1 + accuracy2) / 2}

    def _contrast(self, query_view: Tensor, key_view: Tensor) -> tuple[Tensor, Tensor]:
        """One direction's loss, and the percentage of queries whose own key is the nearest."""
        full = next(self.parameters()).dtype
        with torch.no_grad():
            k = self.encode(self.momentum_encoder, key_view).to(full)
        q = self.predictor(self.encode(self.base_encoder, query_view)).to(full)
        loss, top1 = in_batch_contrast(q, k, self.T)
        return 2 * self.T * loss, top1

    def describe(self) -> list[str]:
        return ["MoCo v3" if self.options.predictor else "MoCo v3 without its predictor"]

    @classmethod
    def auto(cls, choose: Choose, situation: Situation) -> float:
        if situation.is_short:
            settings = {"predictor": False, "moco_mlp_dim": 512, "moco_m": 0.9}
            reason = "as in cifar10-fast"
        else:
            settings = {"predictor": True, "moco_mlp_dim": 4096, "moco_m": 0.99}
            reason = "as in mocov3-vit-small"
        for name, value in (settings | {"moco_dim": 256, "moco_m_cos": True, "moco_t": 0.2}).items():
            choose(name, value, reason)
        if not situation.is_short or situation.is_vit or situation.pretrained:
            return super().auto(choose, situation)
        choose("optimizer", "muon", reason)
        return 0.3
