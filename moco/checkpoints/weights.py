"""Weights by name: a checkpoint of any kind, a run folder, public weights, or none at all."""

import hashlib
import os
from typing import Any

import torchvision

from common import dist
from common.errors import UsageError
from common.extras import require
from common.options import did_you_mean
from moco.checkpoints import files
from moco.checkpoints.format import Checkpoint, Weights
from moco.config.options import VIT_WIDTHS
from moco.models.backbones import NAMES, TIMM

RANDOM, TORCHVISION = "random", "torchvision/"


def load_weights(location: str) -> Checkpoint | None:
    """None for a random backbone. Only rank 0 reads or downloads, so the nodes need no shared file system."""
    return dist.from_rank_zero(lambda: _load(location), "to read the weights")


def _load(location: str) -> Checkpoint | None:
    if not os.path.exists(location):
        if location == RANDOM:
            return None
        try:
            if location.startswith(TORCHVISION):
                return _from_torchvision(location)
            if location.startswith(TIMM):
                return _from_timm(location)
        except (OSError, RuntimeError) as error:
            raise UsageError(f"can't get {location}: {str(error).strip().splitlines()[0]}") from None
    return files.load(location)


def _from_torchvision(location: str) -> Checkpoint:
    arch, _, version = location.removeprefix(TORCHVISION).partition(".")
    if arch not in set(NAMES) & set(torchvision.models.list_models()):
        raise UsageError(f"{location}: {arch} is not one of the torchvision networks here{did_you_mean(arch, NAMES)}")
    versions = torchvision.models.get_model_weights(arch).__members__
    if (version or "DEFAULT").upper() not in versions:
        raise UsageError(f"{location}: {arch} has the weights {', '.join(versions)}")
    chosen = versions[(version or "DEFAULT").upper()]
    preset = chosen.transforms()
    return _public(location, dict(chosen.get_state_dict(check_hash=True)), arch=arch, mean=preset.mean, std=preset.std)


def _from_timm(location: str) -> Checkpoint:
    """As one of our networks where that is the same network, and else through timm's own class."""
    name = location.removeprefix(TIMM)
    model = require("timm", "timm").create_model(name, pretrained=True, num_classes=0)
    family, config = name.partition(".")[0], model.pretrained_cfg
    settings = {
        "arch": TIMM + family,
        "mean": config["mean"],
        "std": config["std"],
        "image_size": config["input_size"][-1],
    }
    if family in NAMES and family.startswith(("resnet", "resnext", "wide_resnet")):
        settings["arch"] = family
    elif family.removesuffix("_patch16_224") in VIT_WIDTHS and "clip" not in name:
        settings |= {"arch": family.removesuffix("_patch16_224"), "vit_heads": model.blocks[0].attn.num_heads}
    return _public(location, model.state_dict(), **settings)


def _public(location: str, weights: Weights, **settings: Any) -> Checkpoint:
    digest = hashlib.sha256()
    for tensor in weights.values():
        digest.update(tensor.numpy().tobytes())
    return Checkpoint.of_public(location, dict(weights), digest.hexdigest()[:16], settings | {"stem": "standard"})
