"""The one migration: what earlier releases stored becomes today's as it is read. Nothing else knows of them.

Format 1 was written by ed151e5 and, with more keys, by 1b3973b. This module imports no torch; `data.py` has what needs
the run's data.
"""

import hashlib
import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from common.errors import UsageError
from common.options import pick
from common.recipes import Recipes
from moco.config.groups import default_groups
from moco.config.options import RECIPE_FOLDER
from moco.config.spec import EncoderSpec

FORMAT_VERSION = 2
_UNRECORDED = "unrecorded"  # the origin of a setting that may have been given, or derived

_WITHDRAWN = ("layout_rules", "pixel_rules", "own_transform", "teacher_digest")
_QUEUE = "moco_k mlp aug_plus symmetric mask_own_keys bn_groups soft_share key_t weak_keys extra_crops extra_areas"
_V3 = "moco_mlp_dim predictor"
# Format 1 held every method's settings.
_OF_METHODS = {
    "queue": _QUEUE,
    "v3": _V3,
    "sce": f"{_QUEUE} {_V3} projector",
    "adapt": "teacher_t teacher_bank contrast",
}

# ed151e5 did not record where a setting came from, so it is told by that release's defaults.
# fmt: off
_SHARED_DEFAULTS = {
    "arch": "resnet50", "stem": "standard", "vit_heads": None, "image_size": 224, "centre_crop": 0.875,
    "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225], "value_range": None, "bands": None, "batch_size": 256,
    "seed": 0, "start_epoch": 0, "momentum": 0.9, "cos": False,
}
_FIRST_DEFAULTS = {
    "pretrain": _SHARED_DEFAULTS | {
        "method": "queue", "epochs": 200, "lr": 0.03, "schedule": [120, 160], "weight_decay": 1e-4, "optimizer": "sgd",
        "warmup_epochs": 0.0, "auto": False, "moco_dim": 128, "moco_k": 65536, "moco_m": 0.999, "moco_m_cos": False,
        "moco_t": 0.07, "mlp": False, "moco_mlp_dim": 4096, "predictor": True, "symmetric": False,
        "mask_own_keys": False, "bn_groups": None, "micro_batches": 1, "stop_grad_conv1": False, "aug_plus": False,
        "crop_min": 0.2, "colour_strength": 1.0, "blur": True, "vertical_flip": False, "quarter_turns": False,
    },
    "lincls": _SHARED_DEFAULTS | {
        "epochs": 100, "lr": None, "standardise": False, "schedule": [60, 80], "weight_decay": 0.0, "crop_min": 0.08,
        "cache_features": False, "finetune": False,
    },
}
# fmt: on
_FIRST_DERIVED = ("value_range", "bn_groups")
_FIRST_AUTO = (
    "arch stem image_size centre_crop mean std batch_size epochs warmup_epochs cos blur method optimizer lr "
    "weight_decay moco_m moco_t moco_k symmetric mlp aug_plus mask_own_keys predictor moco_dim moco_mlp_dim "
    "moco_m_cos".split()
)
_FIRST_METRICS = {"pretrain": ["loss", "contrastive_top1"], "lincls": ["loss", "train_top1"]}
_BASELINES = {
    "its start": "the starting weights",
    "its start at that one's own size": "the starting weights at their native size",
}
_SPLIT = ("train", "val", "copies", "sets")


def recipe(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Of a config.yaml."""
    return {name: value for name, value in settings.items() if name not in _WITHDRAWN}


RECIPES = Recipes(RECIPE_FOLDER, recipe)


def checkpoint(content: Mapping[str, Any], path: Path) -> dict[str, Any]:
    if (version := content["format_version"]) > FORMAT_VERSION:
        raise UsageError(f"{path} has checkpoint format {version}; this release reads up to {FORMAT_VERSION}: upgrade")
    return _from_format_1(content) if version == 1 else dict(content)


def notes(found: Mapping[str, Any]) -> dict[str, Any]:
    """Of an export. Raises KeyError for anything else."""
    if found.get("fine_tuned") and "seen" not in found:
        found = {**found, "seen": {"hashes": "", "groups": [], "is_complete": False}}
    if "settings" in found:
        return {**found, "settings": _spec(found["settings"])}
    steps = found["preprocessing"]
    settings = {name: steps[name] for name in ("mean", "std", "value_range", "bands")}
    settings |= {"image_size": steps["centre_crop"], "centre_crop": steps["centre_crop"] / steps["resize_shorter_side"]}
    settings |= {"arch": found["arch"], "stem": found["stem"], "vit_heads": found.get("vit_heads")}
    return {**found, "settings": _spec(settings)}


def summary(found: Mapping[str, Any]) -> dict[str, Any]:
    if not (comparison := found.get("comparison")):
        return dict(found)
    return {**found, "comparison": comparison | {"rivals": [_baseline(row) for row in comparison["rivals"]]}}


def may_have_given(
    stated: Collection[str], folder: Path, settings: Mapping[str, Any], origins: Mapping[str, str], *digests: str | None
) -> bool:
    """Whether a run began with just these settings stated. Where it did not record that, its folder's name tells."""
    if _UNRECORDED not in origins.values():
        return True
    named = {
        name: settings[name]
        for name, origin in origins.items()
        if origin == "typed" or (origin == _UNRECORDED and name in stated)
    }
    with suppress(UsageError):
        if named.get("bn_groups") == default_groups(settings["batch_size"]):
            del named["bn_groups"]
    choices = ([named | own, *digests] for own in ({}, {"own_transform": True}))
    hashes = [hashlib.sha256(json.dumps(choice, sort_keys=True).encode()).hexdigest()[:8] for choice in choices]
    return folder.name[-8:] in hashes


def distilled_by_default(settings: Mapping[str, Any], origins: Mapping[str, str]) -> bool:
    """--config adapt once meant a ResNet with a teacher. A run that is asked for one now states its method."""
    return bool(settings.get("adapt") and settings.get("teacher")) and origins.get("method") not in ("typed", "recipe")


def _baseline(row: Mapping[str, Any]) -> dict[str, Any]:
    return {**row, "name": _BASELINES.get(row["name"], row["name"])}


def _spec(settings: Mapping[str, Any]) -> dict[str, Any]:
    bits = 8 if settings.get("pixel_rules", 1) == 1 else 15
    names = " ".join(settings.get("channel_files") or ()).replace(",", " ").lower().split()
    names = [names[band - 1] for band in settings.get("bands") or range(1, len(names) + 1)] if len(names) > 1 else []
    return EncoderSpec.of({"bits": bits, "band_names": names or None, **pick(EncoderSpec, settings)}).stored()


def _from_format_1(old: Mapping[str, Any]) -> dict[str, Any]:
    kind, settings = old["kind"], old["settings"]
    origins = old.get("origins") or _first_origins(kind, settings)
    unused = {name for names in _OF_METHODS.values() for name in names.split()}
    unused -= set(_OF_METHODS.get(settings.get("method"), " ".join(unused)).split())
    names = [name for name in recipe(settings) if name not in unused]

    progress = {"metric_names": _FIRST_METRICS[kind], **old["progress"]}
    results = progress["results"] = dict(progress["results"])
    if "rivals" in results:
        results["baselines"] = [_baseline(row) for row in results.pop("rivals")]
    if results.get("comparison"):
        results["comparison"] = summary({"comparison": results["comparison"]})["comparison"]
    if "sharpness" in results:
        results["temperature"] = 1 / results.pop("sharpness")

    seen = _seen(old.get("taught"))
    backbone_seen = seen if settings.get("finetune") else _seen(old.get("fine_tuning"))
    if settings.get("finetune") and seen is None:
        backbone_seen = {"hashes": None, "groups": [], "is_complete": False}
    own_tensors = [name for name, value in old.items() if hasattr(value, "dtype")]
    return {
        **old,
        "format_version": FORMAT_VERSION,
        "state_dict": {name.replace(".pupil.", ".student_head."): value for name, value in old["state_dict"].items()},
        "encoder": old.get("encoder", ""),
        "spec": _spec(settings),
        "settings": {name: settings[name] for name in names},
        "origins": {name: origins.get(name, "default").replace("checkpoint", "recipe") for name in names},
        "progress": progress,
        "extra": {name: old[name] for name in own_tensors if name not in ("best_acc1", *_SPLIT)},
        "data": _data_record(old),
        "teacher": settings.get("teacher_digest") or None,
        "own_transform": settings.get("own_transform", False),
        "objects": None,
        "backbone_seen": backbone_seen,
        "seen": seen,
        "temperature": 1 / old["sharpness"] if old.get("sharpness") else None,
    }


def _first_origins(kind: str, settings: Mapping[str, Any]) -> dict[str, str]:
    derived = {*_FIRST_DERIVED, *(_FIRST_AUTO if settings.get("auto") else ())}
    return {
        name: _UNRECORDED if name in derived else "default" if settings[name] == default else "typed"
        for name, default in _FIRST_DEFAULTS[kind].items()
    }


def _seen(record: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """One without images stood for a fine-tuning whose images were not known."""
    if record is None:
        return None
    folders = [name.rpartition("/")[2] for name in record["groups"] if "/" in name]  # they were named by their paths
    return {**record, "groups": [*record["groups"], *folders], "is_complete": len(record["hashes"]) > 0}


def _data_record(old: Mapping[str, Any]) -> dict[str, Any]:
    """Format 1 stored no table. The names of a run's logs hold the times of its starts."""
    logs = [name.removesuffix(".run").partition("tfevents.")[2] for name in old["progress"]["log_lengths"]]
    clues = {
        "fingerprint": old["data"]["fingerprint"],
        "location": old["settings"].get("data"),
        "began": min(map(float, filter(None, logs)), default=0.0),
        "is_probe": old["kind"] == "lincls",
        "split": {name: old[name] for name in _SPLIT if name in old},
    }
    return {
        "reading": "",
        "digest": "",
        "images": old["data"]["images"],
        "classes": old["data"]["classes"],
        "clues": clues,
    }
