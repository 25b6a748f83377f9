"""A backbone in other libraries' plain forms. Each writer returns its part of the notes that go beside the file."""

import logging
import pickle
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from common.errors import UsageError
from common.extras import require
from moco.checkpoints.format import Weights
from moco.config.options import VIT_WIDTHS, InputOptions
from moco.models.backbones import TIMM, Architecture, Headed
from moco.models.transformers import HUGGING_FACE

_RESNETS = ("resnet", "resnext", "wide_resnet")
_SMALL_STEM = {
    "resnet": "set conv1 = Conv2d(3, 64, 3, padding=1, bias=False) and maxpool = Identity()",
    "regnet": "set stem[0].stride = (1, 1)",
    "shufflenet": "set conv1[0].stride = (1, 1) and maxpool = Identity()",
}

Notes = dict[str, Any]


def describe(backbone: nn.Module, options: InputOptions) -> Notes:
    """What the notes say whatever the format."""
    with torch.no_grad():
        width = backbone(torch.zeros(1, len(options.mean), options.image_size, options.image_size)).shape[1]
    preprocessing = {
        "resize_shorter_side": round(options.image_size / options.centre_crop),
        "interpolation": "bilinear, antialiased",
        "centre_crop": options.image_size,
        "channels": f"{f'{options.channels} bands' if options.channels else 'RGB'}, scaled to 0..1",
        **{name: getattr(options, name) for name in ("mean", "std", "value_range", "bands")},
    }
    notes: Notes = {
        "arch": options.arch,
        "features": width,
        "preprocessing": preprocessing,
        "stem": options.stem,
    }
    family = "resnet" if options.arch.startswith(_RESNETS) else options.arch.partition("_")[0]
    if options.stem == "small" and family in _SMALL_STEM:
        notes["stem_change"] = _SMALL_STEM[family]
    if options.arch in VIT_WIDTHS:
        notes["vit_heads"] = Architecture.of(options).heads
    return notes


def _weights(backbone: nn.Module) -> Weights:
    module = backbone.body if isinstance(backbone, Headed) else backbone
    return {name: tensor.contiguous() for name, tensor in module.state_dict().items()}


def _torchvision(backbone: nn.Module, options: InputOptions, path: Path) -> Notes:
    if options.arch in VIT_WIDTHS or options.arch == "convnet" or options.arch.startswith((TIMM, HUGGING_FACE)):
        raise UsageError(f"torchvision has no {options.arch}: choose another --format, such as onnx")
    torch.save(_weights(backbone), path)
    return {
        "load": (
            f"model = torchvision.models.{options.arch}(); model.fc = Identity(); "
            "model.load_state_dict(torch.load(FILE))"
        )
    }


def _timm_model(options: InputOptions) -> Notes | None:
    """The name and arguments for timm.create_model. timm's RegNets have other keys, and it has no ShuffleNet."""
    if options.arch in VIT_WIDTHS:
        architecture = Architecture.of(options)
        arguments = {"num_heads": architecture.heads, "img_size": options.image_size, "patch_size": architecture.patch}
        return {"model_name": f"{options.arch}_patch16_224", "num_classes": 0, **arguments}
    if options.arch.startswith((*_RESNETS, TIMM)):
        return {"model_name": options.arch.removeprefix(TIMM), "num_classes": 0}
    return None


def _timm(backbone: nn.Module, options: InputOptions, path: Path) -> Notes:
    if (model := _timm_model(options)) is None:
        raise UsageError(f"timm has no model that takes {options.arch}'s weights: choose another --format")
    torch.save(_weights(backbone), path)
    return {
        "timm": model,
        "load": "model = timm.create_model(**notes['timm']); model.load_state_dict(torch.load(FILE))",
    }


def _safetensors(backbone: nn.Module, options: InputOptions, path: Path) -> Notes:
    path.write_bytes(require("safetensors.torch", "export").save(_weights(backbone), metadata={"format": "pt"}))
    return {"timm": _timm_model(options), "load": "model.load_state_dict(safetensors.torch.load_file(FILE))"}


def _onnx(backbone: nn.Module, options: InputOptions, path: Path) -> Notes:
    require("onnxscript", "export")
    example = torch.zeros(2, len(options.mean), options.image_size, options.image_size)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # the exporter's own deprecations
        program = torch.onnx.export(
            backbone,
            (example,),
            input_names=["images"],
            output_names=["features"],
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    path.write_bytes(program.model_proto.SerializeToString())
    return {"load": "onnxruntime.InferenceSession(FILE).run(None, {'images': preprocessed_batch})"}


def _detectron2(backbone: Any, options: InputOptions, path: Path) -> Notes:
    if not options.arch.startswith(_RESNETS) or options.stem != "standard":
        raise UsageError("Detectron2 takes a ResNet, ResNeXt or Wide ResNet with the standard stem")
    weights = {
        _detectron2_name(name): tensor.numpy()
        for name, tensor in _weights(backbone).items()
        if "num_batches" not in name
    }
    path.write_bytes(pickle.dumps({"model": weights, "__author__": "moco", "matching_heuristics": True}, protocol=4))
    depth = int(re.findall(r"\d+", options.arch)[0])
    resnets = {
        "DEPTH": depth,
        "NUM_GROUPS": backbone.groups,
        "WIDTH_PER_GROUP": backbone.base_width,
        "STRIDE_IN_1X1": False,
    }
    mean, std = ([round(255 * value, 4) for value in values] for values in (options.mean, options.std))
    model = {
        "PIXEL_MEAN": mean,
        "PIXEL_STD": std,
        "RESNETS": resnets | {"RES2_OUT_CHANNELS": 64 if depth < 50 else 256},
    }
    return {
        "detectron2": {"INPUT": {"FORMAT": "RGB"}, "MODEL": model},
        "load": "merge notes['detectron2'] into the config, and set MODEL.WEIGHTS",
    }


def _detectron2_name(name: str) -> str:
    """Detectron2 numbers stages from 2, and keeps each norm inside its convolution."""
    name = (
        re.sub(r"^layer(\d)", lambda stage: f"res{int(stage[1]) + 1}", name)
        if name.startswith("layer")
        else f"stem.{name}"
    )
    return (
        re.sub(r"\bbn(\d)", r"conv\1.norm", name)
        .replace("downsample.0", "shortcut")
        .replace("downsample.1", "shortcut.norm")
    )


WRITERS: dict[str, Callable[[nn.Module, InputOptions, Path], Notes]] = {
    "torchvision": _torchvision,
    "timm": _timm,
    "safetensors": _safetensors,
    "onnx": _onnx,
    "detectron2": _detectron2,
}
