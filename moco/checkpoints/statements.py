"""What another program's file says in words about its network, where shapes can't show it."""

import re
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from common.extras import require
from common.options import flag
from moco.config.spec import VIT_WIDTHS
from moco.models.backbones import NAMES, TIMM

_KEYS = {
    "arch": "arch|architecture|model|model_name",
    "image_size": "img_size|image_size|input_size",
    "mean": "mean",
    "std": "std",
}
# In timm's and OpenMMLab's words. Each changes what a network computes, and none of its shapes.
_VARIANT = re.compile(
    r"\b(style\W+caffe|(act|aa)_layer\W+(?!(?i:relu|none)\b)\w+|output_stride\W+(8|16)|(gp|global_pool)\W+\w*max)\b"
)
_OF_A_VIT = re.compile(r"\b(gp|global_pool)\W+avg\b")


def arch(values: Mapping[str, Any]) -> str:
    """The network that it names, if that is one of ours or of timm's."""
    for name in (value.partition(".")[0] for value in _stated(values, "arch") if isinstance(value, str)):
        if name in NAMES:
            return name
        if find_spec("timm") and require("timm", "timm").is_model(name):
            return TIMM + name
    return ""


def read(found: Mapping[str, Any], values: Mapping[str, Any], given: Mapping[str, Any]) -> tuple[dict[str, Any], str]:
    """The settings that the file's words add to those `found` by its shapes; and why it is refused, if it is."""
    settings: dict[str, Any] = {}
    is_vit = found.get("arch") in VIT_WIDTHS
    if found.get("arch") in NAMES and not is_vit and (named := arch(values)).startswith(TIMM):
        settings["arch"] = named  # another network of the same shapes
    refusal = ""
    for name in ("image_size", "mean", "std"):
        stated = {_as_setting(name, value) for value in _stated(values, name)} - {None}
        if len(stated) == 1 and not (is_vit and name in found):  # its positions show a ViT's size
            settings[name] = stated.pop()
        elif len(stated) > 1 and name not in given and name not in found:
            refusal = f"states several values for {flag(name)}: give the one that its backbone was trained with"
    text = "\n".join(f"{key}={value}" for key, value in values.items() if isinstance(value, str | int))
    if variant := _VARIANT.search(text) or (is_vit and _OF_A_VIT.search(text)):
        refusal = (
            f"says {' '.join(re.findall(r'[a-zA-Z0-9_]+', variant[0]))}, unlike the network that is built here, so its "
            "features would differ: name the right one with -a timm/NAME and --arch-config, or pass it from Python"
        )
    return settings, "" if "arch_config" in given else refusal


def _stated(values: Mapping[str, Any], name: str) -> list[Any]:
    return [value for key, value in values.items() if re.fullmatch(_KEYS[name], key.rpartition(".")[2])]


def _as_setting(name: str, value: Any) -> int | tuple[float, ...] | None:
    """A size, or a value for each colour on a scale of 0 to 1."""
    if name == "image_size":
        return value if isinstance(value, int) and 16 <= value <= 4096 else None
    if not isinstance(value, list | tuple) or (name == "std" and min(value) <= 0):
        return None
    return tuple(round(item / 255 if max(value) > 2 else item, 6) for item in value)
