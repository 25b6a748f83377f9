"""Hugging Face models as backbones, through their own library. A repository's code is never run."""

import inspect
import math
from typing import Any

from torch import Tensor, nn
from torch.func import functional_call

from common.extras import require
from moco.models.vit import resized_positions

HUGGING_FACE = "hf/"  # before a name or a folder, as an arch


def library() -> Any:
    transformers = require("transformers", "adapt")
    transformers.logging.set_verbosity_error()  # it lists every classifier's weight that a backbone leaves unused
    transformers.logging.disable_progress_bar()
    return transformers


def build(source: str) -> nn.Module:
    """With random weights."""
    config = library().AutoConfig.from_pretrained(source, trust_remote_code=False)
    return ImageFeatures(library().AutoModel.from_config(config, trust_remote_code=False).float())


class ImageFeatures(nn.Module):
    """From images to the model's pooled output, or else its class token."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = getattr(model, "vision_model", model)  # of CLIP and its like
        if hasattr(getattr(self.model, "pooler", None), "dense"):  # BERT's, which image models leave untrained
            self.model.pooler = None
        can_resize = "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters
        self.settings = {"interpolate_pos_encoding": True} if can_resize else {}

    def forward(self, images: Tensor) -> Tensor:
        output = functional_call(self.model, self._smoothed(images), kwargs={"pixel_values": images, **self.settings})
        pooled: Tensor | None = getattr(output, "pooler_output", None)
        return output.last_hidden_state[:, 0] if pooled is None else pooled

    def _smoothed(self, images: Tensor) -> dict[str, Tensor]:
        """Far below its size, the library skips most of a ViT's positions. That costs DINOv2 9 points at 112 px."""
        positions = getattr(getattr(self.model, "embeddings", None), "position_embeddings", None)
        if not isinstance(positions, Tensor) or math.isqrt(cells := positions.shape[1] - 1) ** 2 != cells:
            return {}
        side = images.shape[-1] // self.model.config.patch_size
        if 3 * side >= math.isqrt(cells):
            return {}
        return {"embeddings.position_embeddings": resized_positions(positions, side, antialias=True)}
