"""Weights by name: a checkpoint of any kind, a run folder, public weights, or none at all."""

import hashlib
import os
import re
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torchvision

from common import dist
from common.errors import UsageError
from common.extras import require
from common.options import did_you_mean
from moco.checkpoints import files
from moco.checkpoints.format import PRETRAIN, Checkpoint, Tensors
from moco.checkpoints.importers import weights_in
from moco.checkpoints.weights import Weights
from moco.config.spec import CROP_PHOTOS, VIT_WIDTHS, EncoderSpec
from moco.models import transformers
from moco.models.backbones import NAMES, TIMM
from moco.models.transformers import HUGGING_FACE

RANDOM, TORCHVISION = "random", "torchvision/"
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(?<!\.tar)(?<!\.pth)(?<!\.pt)(?<!\.safetensors)")  # OWNER/MODEL


class DownloadError(UsageError):
    """Public weights that can't be had."""


def load_weights(location: str, given: Mapping[str, Any] | None = None) -> Weights | None:
    """None for a random backbone. Only rank 0 reads or downloads, so the nodes need no shared file system.

    `given` are the settings that the user gave for these weights.
    """
    return dist.from_rank_zero(lambda: _load(location, given or {}), "to read the weights")


def _load(location: str, given: Mapping[str, Any]) -> Weights | None:
    path = Path(location).expanduser()
    if location == RANDOM and not path.exists():
        return None
    try:
        if not path.exists() and location.startswith(TORCHVISION):
            return _from_torchvision(location)
        if not path.exists() and location.startswith(TIMM):
            return _from_timm(location)
        if (path / "config.json").is_file() and not files.is_run_folder(path):
            return _from_hugging_face(os.path.abspath(path))
        if _HUB_NAME.fullmatch(location) and not path.parent.exists():
            if find_spec("transformers") is None:  # it may as well be a mistyped path
                raise UsageError(f"no such checkpoint: {location}; a Hugging Face model needs pip install '.[adapt]'")
            return _from_hugging_face(location)
    except (OSError, RuntimeError, ValueError) as error:
        raise DownloadError(f"can't get {location}: {str(error).strip().splitlines()[0]}") from None
    file = files.load(location)
    if isinstance(file.content, Checkpoint) and file.content.kind == PRETRAIN:
        _warn_if_unfinished(file.content)
    return weights_in(file, given)


def _warn_if_unfinished(run: Checkpoint) -> None:
    steps, epochs = run.settings.get("steps"), run.settings["epochs"]
    if steps and run.step < steps:
        dist.rank_zero_warn(f"{run.path} is unfinished: it was saved at step {run.step:,} of {steps:,}")
    elif not steps and run.epoch < epochs:
        dist.rank_zero_warn(f"{run.path} is unfinished: it was saved after {run.epoch} of {epochs} epochs")


def _from_hugging_face(source: str) -> Weights:
    library = transformers.library()
    model, report = library.AutoModel.from_pretrained(source, trust_remote_code=False, output_loading_info=True)
    if missing := [name for name in report["missing_keys"] if "pooler" not in name and "num_batches" not in name]:
        raise UsageError(f"{source} lacks {len(missing)} of its model's weights, such as {missing[0]}")
    processor = library.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)

    def side(size: Any) -> int:
        return int(size.get("shortest_edge") or size.get("height"))

    resized = side(processor.size)
    size = side(processor.crop_size) if getattr(processor, "do_center_crop", False) else resized
    settings = {"image_size": size, "centre_crop": getattr(processor, "crop_pct", None) or min(1.0, size / resized)}
    if getattr(processor, "do_normalize", True):
        settings |= {"mean": list(processor.image_mean), "std": list(processor.image_std)}
    else:
        settings |= {"mean": [0.0] * 3, "std": [1.0] * 3}
    return _public(
        source, transformers.ImageFeatures(model.float()).state_dict(), arch=HUGGING_FACE + source, **settings
    )


def _from_torchvision(location: str) -> Weights:
    arch, _, version = location.removeprefix(TORCHVISION).partition(".")
    if arch not in set(NAMES) & set(torchvision.models.list_models()):
        raise UsageError(f"{location}: {arch} is not one of the torchvision networks here{did_you_mean(arch, NAMES)}")
    versions = torchvision.models.get_model_weights(arch).__members__
    if (version or "DEFAULT").upper() not in versions:
        raise UsageError(f"{location}: {arch} has the weights {', '.join(versions)}")
    chosen = versions[(version or "DEFAULT").upper()]
    preset = chosen.transforms()
    return _public(location, dict(chosen.get_state_dict(check_hash=True)), arch=arch, mean=preset.mean, std=preset.std)


def _from_timm(location: str) -> Weights:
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


def _public(location: str, tensors: Tensors, **spec: Any) -> Weights:
    digest = hashlib.sha256()
    for tensor in tensors.values():
        digest.update(tensor.numpy().tobytes())
    return Weights(Path(location), EncoderSpec.of(spec | {"fit": CROP_PHOTOS}), dict(tensors), digest.hexdigest()[:16])
