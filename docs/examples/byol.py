"""BYOL (arXiv 2006.07733): no negatives; each view predicts what a momentum encoder makes of the other."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor

from moco.methods.method import Inputs, Method, Metrics, NewEncoder, momentum_update
from moco.methods.table import PretrainOptions
from moco.models.heads import get_head, mlp, set_head


class Byol(Method):
    encoder_name = "online"  # what the probe, embed and export take the backbone from

    def __init__(self, options: PretrainOptions, new_encoder: NewEncoder) -> None:
        super().__init__(options, new_encoder)
        dim, hidden = options.moco_dim, options.moco_mlp_dim
        self.online = new_encoder(num_classes=dim)
        set_head(self.online, mlp(get_head(self.online).in_features, hidden, dim))  # the projector
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self.predictor = mlp(dim, hidden, dim) if options.predictor else torch.nn.Identity()

    def loss(self, inputs: Inputs) -> Metrics:
        first, second = inputs.views
        momentum_update(self.target, self.online, inputs.schedules["momentum"])
        cosine = (self._cosine(first, second) + self._cosine(second, first)) / 2
        return {"loss": 2 * (2 - 2 * cosine), "cosine": cosine}  # equation 2, for both directions

    def _cosine(self, view: Tensor, other_view: Tensor) -> Tensor:
        prediction = self.predictor(self.encode(self.online, view))  # [N, dim]
        with torch.no_grad():
            target = self.encode(self.target, other_view)
        return F.cosine_similarity(prediction.float(), target.float()).mean()
