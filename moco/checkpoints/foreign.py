"""Finding a backbone in another program's file by its tensors, under any prefix or nesting."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from common.errors import UsageError
from common.options import did_you_mean
from moco.checkpoints.format import Tensors
from moco.config.spec import VIT_HEADS, VIT_PATCHES, VIT_WIDTHS, EncoderSpec
from moco.models.backbones import NAMES, build
from moco.models.heads import without_head
from moco.models.vit import sine_cosine_positions

Shapes = Mapping[str, torch.Size]

_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_modules|_parameters|_buffers)\.")  # the last three: a whole module
_COPY_WORDS = frozenset("momentum ema target k key teacher averaged avg swa offline".split())
_NO_BACKBONE = re.compile(r"fc\b|.*(head|classif|linear|proj|predict|decoder|mask|neck|queue|prototype)")
_DEEPEST, _MOST_ITEMS = 32, 1_000_000
STEP_COUNTER = "num_batches_tracked"  # old files lack BatchNorm's counters, which nothing reads


class Found(NamedTuple):
    key: str  # the prefix, without its last dot
    tensors: Tensors
    settings: dict[str, Any]  # as far as the shapes show them


class Guess(NamedTuple):
    value: int
    reason: str = ""  # none if the file proves it


def flattened(content: Any) -> dict[str, Any]:
    """Every tensor and plain value by its dotted path."""
    values: dict[str, Any] = {}
    pending, visits = [("", content, 0)], 0
    while pending and (visits := visits + 1) < _MOST_ITEMS:  # a file may hold itself
        path, value, depth = pending.pop()
        if isinstance(value, Mapping) and depth < _DEEPEST and len(pending) < _MOST_ITEMS:
            items = [(key, item) for key, item in value.items() if isinstance(key, str)]
            pending += [(f"{path}{key}.", item, depth + 1) for key, item in reversed(items)]
        elif isinstance(value, Tensor | int | float | str) or _is_one_for_each_colour(value):
            values[_WRAPPERS.sub("", path).removesuffix(".")] = value
    return values


def _is_one_for_each_colour(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 3 and all(isinstance(item, float) for item in value)


def under(tensors: Mapping[str, Tensor], key: str) -> Tensors:
    prefix = f"{key}." if key else ""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def backbones(tensors: Mapping[str, Tensor]) -> list[Found]:
    """Each of our networks that the file holds whole. They all begin with a convolution of few channels."""
    found: dict[str, Found] = {}
    for name, tensor in tensors.items():
        if tensor.ndim != 4 or not (match := _FIRST_LAYER.fullmatch(name)):
            continue
        for key, first in _readings(match):
            if key in found:
                continue
            for arch, settings in _candidates(first, tensor, under(tensors, key)):
                weights = fitting(under(tensors, key), _shapes(arch, tuple(settings.items())))
                if weights is not None:
                    found[key] = Found(key, weights, {"arch": arch, **settings})
                    break
    return list(found.values())


_FIRST_LAYER = re.compile(r"(.*\.)?(conv1|0|proj)\.weight")
_FIRST_NAMES = {
    "conv1.weight": ("resnet", "resnext", "wide_resnet"),
    "0.weight": ("resnet", "resnext", "wide_resnet"),  # a Sequential of its layers
    "conv1.0.weight": ("shufflenet",),
    "stem.0.weight": ("regnet",),
    "features.0.weight": ("convnet",),
    "patch_embed.proj.weight": ("vit_small", "vit_base"),
    "patch_embed.proj.0.weight": ("vit_conv",),
}


def _readings(match: re.Match[str]) -> Iterator[tuple[str, str]]:
    for first in _FIRST_NAMES:
        if f".{match[0]}".endswith(f".{first}"):
            yield match[0].removesuffix(first).removesuffix("."), first


def _candidates(first: str, layer: Tensor, weights: Tensors) -> Iterator[tuple[str, dict[str, Any]]]:
    if len(weights) < 15:  # such as one block of a ResNet
        return
    channels, size, settings = layer.shape[1], layer.shape[-1], dict[str, Any]()
    if channels != 3:
        settings["channels"] = channels
    if first in ("conv1.weight", "0.weight"):
        settings["stem"] = "small" if size < 7 else "standard"
    if first.startswith("patch_embed"):
        patch = size if first == "patch_embed.proj.weight" else VIT_PATCHES["standard"]
        stem = next((stem for stem, its in VIT_PATCHES.items() if its == patch), None)
        cells = weights["pos_embed"].shape[1] - 1 if "pos_embed" in weights and weights["pos_embed"].ndim == 3 else 1
        settings |= {"stem": stem or "standard", "image_size": patch * math.isqrt(max(1, cells))}
        settings |= {} if stem else {"vit_patch": patch}
    if first in ("conv1.weight", "0.weight") and (len(layer) != 64 or len(weights) < 100):
        return
    yield from ((arch, settings) for arch in NAMES if arch.startswith(_FIRST_NAMES[first]))


class _WithoutMemory(TorchFunctionMode):
    """RegNet computes its widths in tensors, so only its weights can go to the meta device."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*args, **(kwargs or {}) | ({"device": "meta"} if function is torch.empty else {}))


@cache
def _shapes(arch: str, settings: tuple[tuple[str, Any], ...]) -> Shapes:
    with torch.random.fork_rng(devices=[]), _WithoutMemory():
        network = without_head(build(EncoderSpec(arch, **dict(settings)), 1))
    return {name: tensor.shape for name, tensor in network.state_dict().items()}


def fitting(given: Tensors, wanted: Shapes) -> Tensors | None:
    """The wanted tensors, if all are there, and whatever else there is can only be a head."""
    tops = list(dict.fromkeys(name.partition(".")[0] for name in wanted))
    numbers = sorted({top for name in given if (top := name.partition(".")[0]).isdecimal()}, key=int)
    renamed = dict(zip(numbers, tops, strict=False)) if not tops[0].isdecimal() else {}
    given = {re.sub(r"^\d+", lambda top: renamed.get(top[0], top[0]), name): value for name, value in given.items()}
    needed = [name for name in wanted if not name.endswith(STEP_COUNTER)]
    if any(name not in given or given[name].shape != wanted[name] for name in needed):
        return None
    last = max(place for place, name in enumerate(given) if name in wanted)
    for place, name in enumerate(given):
        top = name.partition(".")[0]
        is_part = top in tops or (not _NO_BACKBONE.match(top) and (place < last or "token" in top))
        if name not in wanted and is_part:
            return None
    return {name: given[name] for name in wanted if name in given}


def places_for(wanted: Shapes, tensors: Mapping[str, Tensor]) -> list[Found]:
    """Wherever the file holds a network of these shapes."""
    first, found = next(iter(wanted), ""), []
    for name in tensors:
        key = name.removesuffix(first).removesuffix(".")
        if f".{name}".endswith(f".{first}") and (its := fitting(under(tensors, key), wanted)) is not None:
            found.append(Found(key, its, {}))
    return found


def choose(found: Sequence[Found], asked: str, file: object) -> Found:
    """The one that its method publishes: a student's teacher, and else the network of which the others are copies."""
    keys = [each.key for each in found]
    if asked:
        matching = [each for each in found if f".{_WRAPPERS.sub('', asked.strip('.') + '.')}" in f".{each.key}."]
        if len(matching := _distinct(matching)) != 1:
            raise UsageError(
                f"--weights-key {asked}: the backbones in {file} are {', '.join(keys)}{did_you_mean(asked, keys)}"
            )
        return matching[0]
    words = [set(re.split(r"[._]", key.lower())) for key in keys]
    if any("student" in each for each in words):
        preferred = [each for each, its in zip(found, words, strict=True) if "teacher" in its]
    else:
        preferred = [each for each, its in zip(found, words, strict=True) if its.isdisjoint(_COPY_WORDS)]
    if len(distinct := _distinct(preferred or found)) > 1:
        raise UsageError(f"{file} holds several backbones: choose with --weights-key {' or '.join(keys)}")
    return distinct[0]


def _distinct(found: Sequence[Found]) -> list[Found]:
    def are_equal(first: Tensors, second: Tensors) -> bool:
        return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)

    return [one for n, one in enumerate(found) if not any(are_equal(one.tensors, other.tensors) for other in found[:n])]


def guesses(found: Found, values: Mapping[str, Any]) -> dict[str, Guess]:
    """What no shape shows: each setting's likeliest value."""
    arch = found.settings["arch"]
    if arch in VIT_WIDTHS:
        stated = {v for name, v in values.items() if re.search(r"(^|[._])(num|n)_heads$", name) and isinstance(v, int)}
        if len(stated) == 1:
            return {"vit_heads": Guess(stated.pop())}
        if VIT_WIDTHS[arch] == 64 * VIT_HEADS or _has_fixed_positions(found.tensors["pos_embed"]):
            return {}
        why = "its positions were learned, so it is not MoCo v3's ViT with 12 heads, and is taken to have the usual 6"
        return {"vit_heads": Guess(6, why)}
    if found.settings.get("stem") != "small":
        return {}
    # solo-learn, whose files have an online classifier beside the backbone, pads by 2.
    if "pytorch-lightning_version" in values and "state_dict.classifier.weight" in values:
        return {"stem_padding": Guess(2, "its 3x3 stem is taken to be solo-learn's, with a padding of 2")}
    return {"stem_padding": Guess(1, "its 3x3 stem is taken to have a padding of 1, and no pooling after it")}


def _has_fixed_positions(positions: Tensor) -> bool:
    """Also after fine-tuning, which moves them only a little."""
    fixed = sine_cosine_positions(math.isqrt(positions.shape[1] - 1), positions.shape[2])
    return bool((positions.float() - fixed).norm() < 0.5 * fixed.norm())
