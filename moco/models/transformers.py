"""Hugging Face models as backbones, through their own library. A repository's code is never run."""

import inspect
import json
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from common.errors import UsageError
from common.extras import require
from moco.models.vit import resized_positions

HUGGING_FACE = "hf/"  # before a name or a folder, as an arch
POOLINGS = {  # as expressions of the model's output, which exported scripts show
    "pooler": "output.pooler_output.flatten(1)",
    "class token": "output.last_hidden_state[:, 0]",
    "class token apart": "output.cls_token_value[:, 0]",
    "mean token": "output.last_hidden_state.mean(1)",
    "mean of the map": "output.last_hidden_state.mean((2, 3))",
}
_NOT_OF_THE_BACKBONE = {"_name_or_path", "_commit_hash", "id2label", "label2id", "dtype", "torch_dtype"}
WITH_POOLER = "add_pooling_layer"
_POSITIONS = "embeddings.position_embeddings"


def library() -> Any:
    transformers = require("transformers", "adapt")
    transformers.logging.set_verbosity_error()  # it lists every classifier's weight that a backbone leaves unused
    transformers.logging.disable_progress_bar()
    return transformers


def config_of(source: str) -> str:
    """Its config.json, which every version of the library reads."""
    try:
        values = library().PretrainedConfig.get_config_dict(source)[0]
    except (OSError, ValueError):
        values = {}
    if "model_type" not in values:
        raise UsageError(
            f"the model {source} can't be found. If it has moved, give -a {HUGGING_FACE}FOLDER; to resume a run, put "
            "it back, or a link to it"
        )
    plain = json.loads(
        json.dumps(values), object_hook=lambda its: {k: its[k] for k in its.keys() - _NOT_OF_THE_BACKBONE}
    )
    return json.dumps(plain, sort_keys=True)


def configured(config: str) -> Any:
    """A masked autoencoder would hide most of each image."""
    values = json.loads(config)
    return library().AutoConfig.for_model(**values | ({"mask_ratio": 0.0} if "mask_ratio" in values else {}))


def arguments_of(config: str) -> dict[str, bool]:
    """Those of the model's class, which we keep in its config."""
    return {WITH_POOLER: True} if json.loads(config).get(WITH_POOLER) else {}


def build(source: str, config: str | None) -> "ImageFeatures":
    """With random weights."""
    config = config or config_of(source)
    model = library().AutoModel.from_config(configured(config), trust_remote_code=False, **arguments_of(config))
    return ImageFeatures(model.float())


class ImageFeatures(nn.Module):
    """From images to the model's pooled output, or else its class token, or else the mean over the image."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = getattr(model, "vision_model", model)  # of CLIP and its like
        self.is_tower = self.model is not model
        if hasattr(getattr(self.model, "pooler", None), "dense"):  # BERT's, which image models leave untrained
            self.model.pooler = None
        arguments = inspect.signature(self.model.forward).parameters
        self.settings = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in arguments else {}
        self.shuffles = "noise" in arguments and hasattr(self.model.config, "mask_ratio")  # its patches, by that noise
        patch = getattr(self.model.config, "patch_size", None)
        self.patch = patch if isinstance(patch, int) else 1
        self.has_kept_positions = False

    def forward(self, images: Tensor) -> Tensor:
        return self._pooled(self._run(images, max(images.shape[2:])), images)

    def with_maps(self, images: Tensor, size: int) -> tuple[Tensor, list[Tensor]]:
        """And each layer's [N, D, h, w]. The positions are those for images of this `size`."""
        output = self._run(images, size, output_hidden_states=True)
        layers = [*(output.hidden_states or ()), output.last_hidden_state]
        return self._pooled(output, images), [self._as_map(layer, images) for layer in layers]

    def check_maps(self, shape: tuple[int, int, int]) -> None:
        """That its tokens are what `with_maps` takes them for: the patches, in rows, after all others."""
        images = torch.stack([torch.zeros(shape), torch.randn(shape, generator=torch.Generator().manual_seed(0))])
        output = self._run(images, shape[1], output_hidden_states=True)
        first = (output.hidden_states or [output.last_hidden_state])[0]
        if first.ndim == 3 and torch.equal(first[0, -1], first[1, -1]):
            raise ValueError("other tokens follow the patches")
        maps = getattr(output, "reshaped_hidden_states", None) or ()
        for tokens, theirs in zip(output.hidden_states or (), maps, strict=False):
            ours = self._as_map(tokens, images)
            if not (torch.equal(ours, theirs) or torch.equal(ours, theirs.permute(0, 3, 1, 2))):
                raise ValueError("its tokens are not in rows")

    def pooling(self, images: Tensor) -> str:
        return self._pooling(self._run(images, max(images.shape[2:])), images)

    def positions_for(self, size: int) -> dict[str, Tensor]:
        """Far below its size, the library skips most of a ViT's positions. That costs DINOv2 9 points at 112 px."""
        positions = getattr(getattr(self.model, "embeddings", None), "position_embeddings", None)
        if not isinstance(positions, Tensor) or math.isqrt(cells := positions.shape[1] - 1) ** 2 != cells:
            return {}
        if 3 * (side := size // self.patch) >= math.isqrt(cells):
            return {}
        return {_POSITIONS: resized_positions(positions, (side, side), antialias=True)}

    def keep_positions(self, shape: tuple[int, ...]) -> bool:
        """From now on it takes only images of this shape, and need not resize its positions for each batch."""
        embeddings = getattr(self.model, "embeddings", None)
        if (resize := getattr(embeddings, "interpolate_pos_encoding", None)) is None or embeddings is None:
            return False
        kept: list[Tensor] = []

        def resized_once(*arguments: Any) -> Tensor:
            if not kept:
                kept.append(resize(*arguments))
            return kept[0]

        embeddings.interpolate_pos_encoding = resized_once
        self(next(self.parameters()).new_zeros(1, *shape))
        self.has_kept_positions = bool(kept)
        return self.has_kept_positions

    def _run(self, images: Tensor, size: int, **settings: Any) -> Any:
        if self.shuffles:
            count = (images.shape[2] // self.patch) * (images.shape[3] // self.patch)
            settings["noise"] = torch.arange(count, device=images.device).expand(images.shape[0], -1)
        inputs = {"pixel_values": images, **self.settings, **settings}
        return functional_call(self.model, {} if self.has_kept_positions else self.positions_for(size), kwargs=inputs)

    def _pooling(self, output: Any, images: Tensor) -> str:
        if getattr(output, "pooler_output", None) is not None:
            return "pooler"
        if getattr(output, "cls_token_value", None) is not None:
            return "class token apart"
        if (last := output.last_hidden_state).ndim == 4:
            return "mean of the map"
        return "class token" if last.shape[1] > math.prod(self._grid(last, images)) else "mean token"

    def _pooled(self, output: Any, images: Tensor) -> Tensor:
        pooling = self._pooling(output, images)
        if pooling == "pooler":
            return output.pooler_output.flatten(1)
        if pooling == "class token apart":
            return output.cls_token_value[:, 0]
        last: Tensor = output.last_hidden_state
        return last[:, 0] if pooling == "class token" else last.mean(1 if last.ndim == 3 else (2, 3))

    def _grid(self, tokens: Tensor, images: Tensor) -> tuple[int, int]:
        """The patches' grid, halved as often as the stages before these tokens have halved it."""
        height, width = images.shape[2] // self.patch, images.shape[3] // self.patch
        while height * width > tokens.shape[1]:
            height, width = (height + 1) // 2, (width + 1) // 2
        return height, width

    def _as_map(self, layer: Tensor, images: Tensor) -> Tensor:
        """Class and register tokens come first."""
        if layer.ndim == 4:
            return layer
        height, width = self._grid(layer, images)
        return layer[:, layer.shape[1] - height * width :].mT.unflatten(2, (height, width))
