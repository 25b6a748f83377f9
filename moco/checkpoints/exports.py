"""A network in other libraries' plain forms. Each file holds its own notes, which also go beside it as JSON."""

import json
import logging
import pickle
import re
import warnings
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from common.errors import UsageError
from common.extras import require
from moco.checkpoints import loaders, migration
from moco.checkpoints.format import Tensors
from moco.config.spec import CROP, CROP_PHOTOS, PAD, SQUASH, VIT_WIDTHS, EncoderSpec
from moco.images import levels
from moco.models.backbones import Headed
from moco.samples.seen import NOTHING, Seen

NOTES = "written by moco export"  # the notes' key inside each file

_STEPS = {
    CROP: "resize the shorter side to resize_shorter_side, and keep the central square of centre_crop",
    SQUASH: "resize both sides to centre_crop",
    PAD: "resize the longer side to centre_crop, and centre that on a black square",
    CROP_PHOTOS: "resize both sides to centre_crop if one is over 1.79 times the other; or else resize the shorter "
    "side to resize_shorter_side, and keep the central square of centre_crop",
}

Notes = dict[str, Any]


@dataclass(frozen=True)
class Export:
    network: nn.Module  # whose weights are written: a backbone, or a network with its head
    spec: EncoderSpec
    classifier: Any = None  # the same network with the step to probabilities
    seen: Seen = NOTHING

    @property
    def outputs(self) -> int:
        return len(self.classifier.names) if self.classifier else 0

    def example(self, count: int) -> torch.Tensor:
        return torch.zeros(count, *self.spec.image_shape)

    def weights(self) -> Tensors:
        module = self.network.body if isinstance(self.network, Headed) and not self.outputs else self.network
        return {name: tensor.contiguous() for name, tensor in module.state_dict().items()}

    def load_line(self, library: str, read: str) -> str:
        line = loaders.load_line(self.network, self.spec, library, read, self.outputs)
        if not self.classifier:
            return line
        step = "sigmoid()" if self.classifier.has_tags else "softmax(1)"
        return f"{line}; logits = model; model = lambda images: logits(images).{step}"

    def notes(self, kind: str) -> Notes:
        """What they say whatever the format."""
        spec = self.spec
        preprocessing = {
            "fit": spec.fit,
            "steps": _STEPS[spec.fit],
            "resize_shorter_side": round(spec.image_size / spec.centre_crop),
            "interpolation": "bilinear, antialiased",
            "centre_crop": spec.image_size,
            "channels": f"{f'{spec.channels} bands' if spec.channels else 'RGB'}, scaled to 0..1",
            **{name: getattr(spec, name) for name in ("mean", "std", "value_range", "bands")},
        }
        if spec.value_tails:
            preprocessing |= {"value_tails": spec.value_tails, "value_formula": levels.FORMULA}
        if spec.band_names:
            preprocessing["band_names"] = spec.band_names
        notes: Notes = {"format": kind, "arch": spec.arch, "preprocessing": preprocessing, "stem": spec.stem}
        if self.classifier:
            notes |= {"class_names": self.classifier.names, "multi_label": self.classifier.has_tags}
        else:
            with torch.no_grad():
                notes["features"] = self.network(self.example(1)).shape[1]
        if changes := loaders.stem_changes(self.network, spec):
            notes["stem_change"] = f"set {' and '.join(changes)}"
        if spec.arch in VIT_WIDTHS:
            notes["vit_heads"] = spec.heads
        if self.seen:
            notes |= {"fine_tuned": True, "seen": self.seen.as_notes()}
        return notes | {"settings": spec.stored()}


def as_notes(found: Any) -> Notes:
    """Empty for anything but an export's."""
    try:
        return migration.notes(found) if "preprocessing" in found else {}
    except (AttributeError, KeyError, TypeError, ZeroDivisionError):
        return {}


def _save_state_dict(export: Export, notes: Notes, path: Path) -> None:
    state: Any = OrderedDict(export.weights())
    state._metadata = {NOTES: json.dumps(notes)}  # where torch keeps a state dict's own notes; loaders ignore these
    torch.save(state, path)


def _torchvision(export: Export, notes: Notes, path: Path) -> None:
    if not loaders.is_torchvisions(export.spec.arch):
        raise UsageError(f"torchvision has no {export.spec.arch}: choose another --format, such as onnx")
    notes["load"] = export.load_line("torchvision", "torch.load(FILE)")
    _save_state_dict(export, notes, path)


def _timm(export: Export, notes: Notes, path: Path) -> None:
    if (model := loaders.timm_model(export.spec, export.outputs)) is None:
        raise UsageError(f"timm has no model that takes {export.spec.arch}'s weights: choose another --format")
    notes |= {"timm": model, "load": export.load_line("timm", "torch.load(FILE)")}
    _save_state_dict(export, notes, path)


def _as_metadata(notes: Notes) -> dict[str, str]:
    return {name: json.dumps(notes[name]) for name in ("preprocessing", "class_names") if name in notes} | {
        NOTES: json.dumps(notes)
    }


def _safetensors(export: Export, notes: Notes, path: Path) -> None:
    line = export.load_line("torchvision", "safetensors.torch.load_file(FILE)")
    notes |= {"timm": loaders.timm_model(export.spec, export.outputs), "load": f"import safetensors.torch; {line}"}
    path.write_bytes(
        require("safetensors.torch", "export").save(export.weights(), {"format": "pt"} | _as_metadata(notes))
    )


def _onnx(export: Export, notes: Notes, path: Path) -> None:
    require("onnxscript", "export")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # the exporter's own deprecations
        program = torch.onnx.export(
            export.classifier or export.network,
            (export.example(2),),
            input_names=["images"],
            output_names=["probabilities" if export.classifier else "features"],
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    notes["load"] = (
        "import numpy, onnxruntime; session = onnxruntime.InferenceSession(FILE); "
        "model = lambda images: session.run(None, {'images': numpy.asarray(images)})[0]"
    )
    model = program.model_proto
    for key, value in _as_metadata(notes).items():
        model.metadata_props.add(key=key, value=value)
    path.write_bytes(model.SerializeToString())


def _detectron2(export: Export, notes: Notes, path: Path) -> None:
    spec, backbone = export.spec, export.network
    if not spec.arch.startswith(loaders.RESNETS) or spec.stem != "standard" or export.classifier:
        raise UsageError("Detectron2 takes the backbone of a ResNet, ResNeXt or Wide ResNet with the standard stem")
    depth = int(re.findall(r"\d+", spec.arch)[0])
    resnets = {
        "DEPTH": depth,
        "NUM_GROUPS": backbone.groups,
        "WIDTH_PER_GROUP": backbone.base_width,
        "STRIDE_IN_1X1": False,
        "RES2_OUT_CHANNELS": 64 if depth < 50 else 256,
    }
    mean, std = ([round(255 * value, 4) for value in values] for values in (spec.mean, spec.std))
    notes["detectron2"] = {
        "INPUT": {"FORMAT": "RGB"},
        "MODEL": {"PIXEL_MEAN": mean, "PIXEL_STD": std, "RESNETS": resnets},
    }
    notes["load"] = "merge notes['detectron2'] into the config, and set MODEL.WEIGHTS"
    weights = {_detectron2_name(n): tensor.numpy() for n, tensor in export.weights().items() if "num_batches" not in n}
    content = {"model": weights, "__author__": "moco", "matching_heuristics": True, NOTES: json.dumps(notes)}
    path.write_bytes(pickle.dumps(content, protocol=4))


def _detectron2_name(name: str) -> str:
    """Detectron2 numbers stages from 2, and keeps each norm inside its convolution."""
    name = re.sub(r"^layer(\d)", lambda stage: f"res{int(stage[1]) + 1}", name) if "layer" in name else f"stem.{name}"
    name = re.sub(r"\bbn(\d)", r"conv\1.norm", name)
    return name.replace("downsample.0", "shortcut").replace("downsample.1", "shortcut.norm")


def torchvision_name(name: str) -> str:
    """Back from Detectron2's."""
    name = re.sub(r"^res(\d)", lambda stage: f"layer{int(stage[1]) - 1}", name).removeprefix("stem.")
    name = re.sub(r"conv(\d)\.norm", r"bn\1", name)
    return name.replace("shortcut.norm", "downsample.1").replace("shortcut", "downsample.0")


WRITERS: dict[str, Callable[[Export, Notes, Path], None]] = {  # each adds to the notes
    "torchvision": _torchvision,
    "timm": _timm,
    "safetensors": _safetensors,
    "onnx": _onnx,
    "detectron2": _detectron2,
}
