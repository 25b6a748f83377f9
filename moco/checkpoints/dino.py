"""DINOv2 and DINOv3 between their makers' files, timm and transformers."""

import json
import math
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import redirect_stdout
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from common.errors import UsageError
from common.extras import require
from moco.checkpoints.foreign import Found, fitting, under
from moco.checkpoints.format import Tensors
from moco.checkpoints.names_on_disk import as_in_memory, as_on_disk
from moco.config.spec import CROP_PHOTOS, EncoderSpec
from moco.models.backbones import TIMM, Headed, build
from moco.models.heads import without_head
from moco.models.transformers import HUGGING_FACE, ImageFeatures

# As DINOv2's own evaluation feeds it, and as timm feeds DINOv3.
_V2_INPUT = {"fit": CROP_PHOTOS, "resample": "bicubic", "image_size": 224, "centre_crop": 0.875}
_V3_INPUT = _V2_INPUT | {"image_size": 256, "centre_crop": 1.0}
_REGISTERS = ("register_tokens", "storage_tokens")
_PROJECTIONS = ("query", "key", "value")
_NAMES = {  # timm's, and those of transformers on disk
    "cls_token": "embeddings.cls_token",
    "reg_token": "embeddings.register_tokens",
    "pos_embed": "embeddings.position_embeddings",
    "patch_embed.proj": "embeddings.patch_embeddings.projection",
    "blocks": "encoder.layer",
    "attn.proj": "attention.output.dense",
    "attn.qkv": "attention.attention.{}",
    "ls1.gamma": "layer_scale1.lambda1",
    "ls2.gamma": "layer_scale2.lambda1",
    "norm": "layernorm",
}
_SWIGLU_NAMES = {"fc1": "weights_in", "fc2": "weights_out"}


def backbones(tensors: Mapping[str, Tensor]) -> list[Found]:
    """Each that a file of the makers' holds, as the timm network that it fills after timm's own renaming."""
    keys = [name.removesuffix("mask_token").rstrip(".") for name in tensors if f".{name}".endswith(".mask_token")]
    return [found for key in keys for found in _as_timms(key, under(tensors, key))]


def _as_timms(key: str, tensors: Tensors) -> Iterator[Found]:
    tensors = {re.sub(r"^blocks\.\d+\.(?=\d)", "blocks.", name): value for name, value in tensors.items()}  # in chunks
    if not {"patch_embed.proj.weight", "blocks.0.ls1.gamma"} <= tensors.keys():
        return
    timm = require("timm", "timm")
    width, channels, patch, _ = tensors["patch_embed.proj.weight"].shape
    arguments, is_v2 = {"patch_size": patch}, "pos_embed" in tensors
    if is_v2:
        arguments["img_size"] = patch * math.isqrt(tensors["pos_embed"].shape[1] - 1)
    for name in sorted(timm.list_models("vit_*dinov2" if is_v2 else "vit_*dinov3*"), reverse=True):  # biases first
        with torch.device("meta"):
            model = timm.create_model(name, num_classes=0, in_chans=channels, **arguments)
        if model.embed_dim != width or bool(model.reg_token is None) != tensors.keys().isdisjoint(_REGISTERS):
            continue
        with redirect_stdout(None):  # it prints what does not fit
            renamed = sys.modules[type(model).__module__].checkpoint_filter_fn(dict(tensors), model)
        if weights := fitting(renamed, {name: tensor.shape for name, tensor in model.state_dict().items()}):
            settings = {"arch": TIMM + name, "arch_config": json.dumps(arguments, sort_keys=True)}
            settings |= {"channels": channels} if channels != 3 else {}
            yield Found(key, weights, settings | (_V2_INPUT if is_v2 else _V3_INPUT))
            return


def is_dinov2(spec: EncoderSpec) -> bool:
    if spec.arch.startswith(HUGGING_FACE):
        return json.loads(spec.arch_config or "{}").get("model_type") in ("dinov2", "dinov2_with_registers")
    return spec.arch.startswith(TIMM) and spec.arch.endswith("dinov2")


@torch.no_grad()
def for_timm(backbone: Any, spec: EncoderSpec) -> tuple[nn.Module, EncoderSpec]:
    """From transformers. The two resize positions differently, so it gets those for the spec's size."""
    model, side = backbone.body.model, spec.image_size // backbone.body.patch
    config, registers = model.config, getattr(model.config, "num_register_tokens", 0)
    arguments = {"embed_dim": config.hidden_size, "depth": config.num_hidden_layers}
    arguments |= {"num_heads": config.num_attention_heads, "patch_size": config.patch_size, "img_size": spec.image_size}
    theirs = {name.removeprefix("model."): value for name, value in as_on_disk(backbone.body).items()}
    hidden = theirs[f"encoder.layer.0.mlp.{'weights_in' if config.use_swiglu_ffn else 'fc1'}.bias"]
    arguments |= {"mlp_ratio": (len(hidden) + 0.5) / config.hidden_size} | (
        {"reg_tokens": registers} if registers else {}
    )
    name = f"vit_{'giant' if config.use_swiglu_ffn else 'small'}_patch14{'_reg4' * bool(registers)}_dinov2"
    spec = replace(spec, arch=TIMM + name, arch_config=json.dumps(arguments, sort_keys=True))
    other: Any = without_head(build(spec, 1)).eval()

    tokens = torch.empty(1, 1 + side**2, config.hidden_size)
    positions = model.embeddings.interpolate_pos_encoding(tokens, spec.image_size, spec.image_size)
    if registers:  # timm then keeps no position for the class token
        theirs[_NAMES["cls_token"]] = theirs[_NAMES["cls_token"]] + positions[:, :1]
    theirs[_NAMES["pos_embed"]] = positions[:, bool(registers) :]
    names = _their_names(other.body, is_swiglu=config.use_swiglu_ffn)
    other.body.load_state_dict({name: torch.cat([theirs[part] for part in parts]) for name, parts in names.items()})
    return _same(other, backbone, spec), spec


@torch.no_grad()
def for_transformers(backbone: Any, spec: EncoderSpec) -> tuple[nn.Module, EncoderSpec]:
    """From timm, likewise."""
    model, ours = backbone.body, dict(backbone.body.state_dict())
    patch, is_swiglu = model.patch_embed.patch_size[0], "giant" in spec.arch
    config = {"model_type": "dinov2", "hidden_size": model.embed_dim, "num_hidden_layers": len(model.blocks)}
    config |= {"num_attention_heads": model.blocks[0].attn.num_heads, "use_swiglu_ffn": is_swiglu}
    config |= {"patch_size": patch, "image_size": spec.image_size}
    if model.num_reg_tokens:
        config |= {"model_type": "dinov2_with_registers", "num_register_tokens": model.num_reg_tokens}
        ours["pos_embed"] = torch.cat([torch.zeros_like(ours["cls_token"]), ours["pos_embed"]], 1)
    resample = require("timm.layers", "timm").resample_abs_pos_embed
    ours["pos_embed"] = resample(ours["pos_embed"], 2 * [spec.image_size // patch])
    spec = replace(
        spec, arch=HUGGING_FACE + spec.arch.removeprefix(TIMM), arch_config=json.dumps(config, sort_keys=True)
    )
    other: Any = without_head(build(spec, 1)).eval()

    theirs = {"model.embeddings.mask_token": torch.zeros(1, model.embed_dim)}
    for name, parts in _their_names(model, is_swiglu=is_swiglu).items():
        theirs |= {f"model.{part}": value for part, value in zip(parts, ours[name].chunk(len(parts)), strict=True)}
    other.body.load_state_dict(as_in_memory(other.body, theirs))
    return _same(other, backbone, spec), spec


def _their_names(timms: nn.Module, *, is_swiglu: bool) -> dict[str, list[str]]:
    """For each of timm's tensors, those of transformers that it joins."""
    table = _NAMES | (_SWIGLU_NAMES if is_swiglu else {})
    words = re.compile(rf"\b({'|'.join(map(re.escape, table))})\b")
    patterns = {name: words.sub(lambda word: table[word[0]], name) for name in timms.state_dict()}
    return {name: list(dict.fromkeys(map(pattern.format, _PROJECTIONS))) for name, pattern in patterns.items()}


def _same(other: Headed, backbone: nn.Module, spec: EncoderSpec) -> nn.Module:
    image = torch.randn(1, *spec.image_shape)
    if not torch.allclose(other(image), backbone(image), rtol=0, atol=1e-3):
        library = "transformers" if isinstance(other.body, ImageFeatures) else "timm"
        raise UsageError(f"{library} computes this variant of DINOv2 differently: choose another --format")
    return other
