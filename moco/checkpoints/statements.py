"""What another program's file says in words about its network, where shapes can't show it."""

import re
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from typing import Any

from common.extras import require
from common.options import flag
from moco.config.spec import VIT_WIDTHS, EncoderSpec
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


def contradictions(found: Mapping[str, Any], values: Mapping[str, Any], given: Mapping[str, Any]) -> Iterator[str]:
    """Between the settings that were `found` by the shapes, and the file's words."""
    is_vit = found["arch"] in VIT_WIDTHS
    if given.get("arch", found["arch"]) == found["arch"] and not is_vit and (named := arch(values)).startswith(TIMM):
        yield f"it is read as {found['arch']}, but names another network of the same shapes; -a {named} builds that"
    text = "\n".join(f"{key}={value}" for key, value in values.items() if isinstance(value, str | int))
    if variant := _VARIANT.search(text) or (is_vit and _OF_A_VIT.search(text)):
        yield (
            f"it says {' '.join(re.findall(r'[a-zA-Z0-9_]+', variant[0]))}, unlike the {found['arch']} that is built "
            "here, so its features will differ; from Python, pass the right network as `backbone`"
        )
    flags = [
        f"{flag(name)} {stated}"
        for name in ("image_size", "mean", "std")
        for stated in {_in_words(value) for value in _stated(values, name)} - {""}
        if name not in given and stated != _in_words(found.get(name, getattr(EncoderSpec, name)))
    ]
    if flags:
        yield f"it gets ImageNet's preprocessing, but seems to have been trained with {' '.join(flags)}"


def _stated(values: Mapping[str, Any], name: str) -> list[Any]:
    return [value for key, value in values.items() if re.fullmatch(_KEYS[name], key.rpartition(".")[2])]


def _in_words(value: Any) -> str:
    """A size, or a value for each colour on a scale of 0 to 1."""
    if isinstance(value, list | tuple):
        return " ".join(f"{item / 255 if max(value) > 2 else item:.3g}" for item in value)
    return str(value) if isinstance(value, int) else ""
