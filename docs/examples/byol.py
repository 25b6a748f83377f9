"""BYOL (arXiv 2006.07733): no negatives; each view predicts what a momentum encoder makes of the other.

python byol.py photos/
"""

import copy
import sys
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from moco import api
from moco.config.pretrain import PretrainOptions, option
from moco.methods.method import Inputs, Method, Metrics, NewEncoder, momentum_update
from moco.models.heads import get_head, mlp, set_head


@dataclass(frozen=True)
class ByolOptions(PretrainOptions):
    moco_dim: int = 256  # another default for a setting that all methods share
    moco_m: float = 0.996
    moco_m_cos: bool = True
    hidden_dim: int = option(4096, "width of the projector and the predictor", low=1)  # a setting of its own


class Byol(Method):
    Options = ByolOptions
    encoder_name = "online"  # what the probe, embed and export take the backbone from

    def __init__(self, options: ByolOptions, new_encoder: NewEncoder) -> None:
        super().__init__(options, new_encoder)
        dim = options.moco_dim
        hidden = options.hidden_dim
        self.online = new_encoder(num_classes=dim)
        set_head(self.online, mlp(get_head(self.online).in_features, hidden, dim))  # the projector
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self.predictor = mlp(dim, hidden, dim)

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


if __name__ == "__main__":
    api.pretrain(sys.argv[1], method=Byol, config="auto")
