"""What the first release's settings were. Its runs are found and resumed by these, so no entry may ever change.

A new setting needs no entry. Only if its default is changed later must its first one be added here.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from typing import Any

from common.errors import UsageError
from common.options import Options, Scope
from moco.config.groups import default_groups

RULES = {"layout_rules": 1, "pixel_rules": 1}  # by which it read data. It had no such settings
# fmt: off
_BOTH = {
    "arch": "resnet50", "stem": "standard", "vit_heads": None, "image_size": 224, "centre_crop": 0.875,
    "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225], "value_range": None, "bands": None, "batch_size": 256,
    "seed": 0, "start_epoch": 0, "momentum": 0.9, "cos": False, **RULES,
}
_PRETRAIN = _BOTH | {
    "method": "queue", "epochs": 200, "lr": 0.03, "schedule": [120, 160], "weight_decay": 1e-4, "optimizer": "sgd",
    "warmup_epochs": 0.0, "auto": False, "moco_dim": 128, "moco_k": 65536, "moco_m": 0.999, "moco_m_cos": False,
    "moco_t": 0.07, "mlp": False, "moco_mlp_dim": 4096, "predictor": True, "symmetric": False, "mask_own_keys": False,
    "bn_groups": None, "micro_batches": 1, "stop_grad_conv1": False, "aug_plus": False, "crop_min": 0.2,
    "colour_strength": 1.0, "blur": True, "vertical_flip": False, "quarter_turns": False, "own_transform": False,
}
_LINCLS = _BOTH | {
    "epochs": 100, "lr": None, "standardise": False, "schedule": [60, 80], "weight_decay": 0.0, "crop_min": 0.08,
    "cache_features": False, "finetune": False,
}
# fmt: on
AUTO = frozenset(  # what its --config auto could derive
    "arch stem image_size centre_crop mean std batch_size epochs warmup_epochs cos blur method optimizer lr "
    "weight_decay moco_m moco_t moco_k symmetric mlp aug_plus mask_own_keys predictor moco_dim moco_mlp_dim "
    "moco_m_cos".split()
)


def defaults(cls: type[Options]) -> dict[str, Any]:
    """Each recipe setting's first default, as a checkpoint would hold it."""
    now = {spec.name: spec.default for spec in fields(cls) if spec.metadata["scope"] == Scope.RECIPE}
    first = _PRETRAIN if "method" in now else _LINCLS
    return {name: first.get(name, list(value) if isinstance(value, tuple) else value) for name, value in now.items()}


def naming(cls: type[Options], given: Mapping[str, Any]) -> dict[str, Any]:
    """Spelling out a default, as config.yaml does, names the same run; unless auto might have chosen otherwise."""
    first = defaults(cls)
    named = {n: value for n, value in given.items() if value != first[n] or (given.get("auto") and n in AUTO)}
    named = {name: value for name, value in named.items() if name not in RULES}
    with suppress(UsageError):
        if "bn_groups" in named and named["bn_groups"] == default_groups(given.get("batch_size", first["batch_size"])):
            del named["bn_groups"]
    return named
