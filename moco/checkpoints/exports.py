"""A network in other libraries' plain forms. Each file holds its notes, which also go beside it, with a script."""

import hashlib
import json
import logging
import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from common.errors import UsageError
from common.extras import require
from moco.checkpoints import dino, migration, scripts
from moco.checkpoints.format import Tensors
from moco.checkpoints.names_on_disk import as_on_disk
from moco.config.spec import CROP, CROP_PHOTOS, PAD, SQUASH, SQUASH_CROP, VIT_WIDTHS, EncoderSpec
from moco.images import levels
from moco.images.masks import in_words
from moco.models.backbones import TIMM, Headed
from moco.models.metric import Metric, with_metric
from moco.models.patches import WithPatches
from moco.models.transformers import HUGGING_FACE, ImageFeatures
from moco.samples.seen import NOTHING, Seen

NOTES = "written by moco export"  # the notes' key inside each file
NOTES_IN_A_FOLDER = "moco.json"

_STEPS = {
    CROP: "resize the shorter side to resize_shorter_side, and keep the central square of centre_crop",
    SQUASH: "resize both sides to centre_crop",
    PAD: "resize the longer side to centre_crop, and centre that on a black square",
    CROP_PHOTOS: "resize both sides to centre_crop if one is over 1.79 times the other; or else resize the shorter "
    "side to resize_shorter_side, and keep the central square of centre_crop",
    SQUASH_CROP: "resize both sides to centre_crop if one is over 1.79 times the other; or else resize both to "
    "resize_shorter_side, and keep the central square of centre_crop",
}
_SCALING = "resize each side by scale, rounded, and then up to a multiple of multiple"
_LARGEST_ONNX = 2**31 - 2**26  # bytes of weights that fit one protobuf

Notes = dict[str, Any]


@dataclass(frozen=True)
class Export:
    network: nn.Module  # whose weights are written: a backbone, or a network with its head
    spec: EncoderSpec
    classifier: Any = None  # the same network with the step to probabilities
    seen: Seen = NOTHING
    has_patches: bool = False
    metric: Metric | None = None  # after a backbone
    resizing: tuple[float, int] | None = None  # for a classifier of masks, in place of the spec's fit

    @property
    def outputs(self) -> int:
        return len(self.classifier.names) if self.classifier else 0

    def example(self, count: int) -> torch.Tensor:
        return torch.zeros(count, self.spec.image_shape[0], self.spec.image_size, self.spec.image_size)

    def weights(self) -> Tensors:
        module = self.network.body if isinstance(self.network, Headed) and not self.outputs else self.network
        return {name: tensor.contiguous() for name, tensor in as_on_disk(module).items()}

    def steps(self, kind: str) -> list[str]:
        """Of the script's `load`."""
        if kind == "onnx":
            return scripts.onnx_steps(has_patches=self.has_patches)
        last = "" if not self.classifier else ".sigmoid()" if self.classifier.has_tags else ".softmax(1)"
        steps = scripts.torch_steps(self.network, self.spec, kind, self.outputs, last)
        return scripts.then_the_metric(steps, is_folder=kind == "huggingface") if self.metric else steps

    def notes(self, kind: str) -> Notes:
        """What they say whatever the format."""
        spec = self.spec
        preprocessing = {
            "fit": spec.fit,
            "steps": _STEPS[spec.fit],
            "resize_shorter_side": round(spec.image_size / spec.centre_crop),
            "interpolation": f"{spec.resample}, antialiased",
            "resample": spec.resample,
            "crop_rounding": spec.crop_rounding,
            "bgr": spec.bgr,
            "centre_crop": spec.image_size,
            "channels": f"{f'{spec.channels} bands' if spec.channels else 'RGB'}, scaled to 0..1",
            **{name: getattr(spec, name) for name in ("mean", "std", "value_range", "bands")},
        }
        if self.resizing:
            preprocessing = {name: value for name, value in preprocessing.items() if not re.search("crop|_side", name)}
            preprocessing |= dict(zip(("scale", "multiple"), self.resizing, strict=True), fit="scale", steps=_SCALING)
            preprocessing |= {"resample": "bilinear", "interpolation": "bilinear, antialiased"}
        if spec.value_tails:
            preprocessing |= {"value_tails": spec.value_tails, "value_formula": levels.FORMULA}
        if spec.value_offsets:
            unit = spec.value_unit or "scale"
            preprocessing["value_offsets"] = f"first, where a GeoTIFF declares them: (value * scale + offset) / {unit}"
        if spec.band_names:
            preprocessing["band_names"] = spec.band_names
        notes: Notes = {"format": kind, "arch": spec.arch, "preprocessing": preprocessing, "stem": spec.stem}
        if self.classifier:
            notes |= {"class_names": self.classifier.names, "multi_label": self.classifier.has_tags}
            if self.resizing:
                notes["mask_values"] = [in_words(value) for value in self.classifier.legend.values]
        else:
            with torch.no_grad():
                notes["features"] = self.network(self.example(1)).shape[1]
        if changes := scripts.stem_changes(self.network, spec):
            notes["stem_change"] = f"set {' and '.join(changes)}"
        if spec.arch in VIT_WIDTHS:
            notes["vit_heads"] = spec.heads
        if self.seen:
            notes |= {"fine_tuned": True, "seen": self.seen.as_notes()}
        return notes | {"settings": replace(spec, image_width=None).stored()}


def as_notes(found: Any) -> Notes:
    """Empty for anything but an export's."""
    try:
        return migration.notes(found) if "preprocessing" in found else {}
    except (AttributeError, KeyError, TypeError, ZeroDivisionError):
        return {}


def notes_path(output: Path) -> Path:
    return output.with_suffix(".json")


def metric_of(path: Path, notes: Notes) -> Metric | None:
    """The one that lies beside an export, or in its folder."""
    if "metric" not in notes:
        return None
    with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(_metric_path(path)) as arrays:
        metric = Metric(torch.from_numpy(arrays["weight"]), torch.from_numpy(arrays["bias"]))
        if _checksum(metric) == notes["metric"]:
            return metric
    raise UsageError(f"{path} goes with the metric {_metric_path(path)}, which is missing or is another: put it back")


def _metric_path(path: Path) -> Path:
    return path / "metric.npz" if path.is_dir() else path.with_suffix(".metric.npz")


def _checksum(metric: Metric) -> str:
    return hashlib.sha256(metric.weight.numpy().tobytes() + metric.bias.numpy().tobytes()).hexdigest()[:16]


def write(export: Export, kind: str, path: Path) -> list[Path]:
    """Into an empty folder. Returns all of its files."""
    export = _standing_alone(export)
    if dino.is_dinov2(export.spec) and not export.classifier:
        convert = {("timm", HUGGING_FACE): dino.for_timm, ("huggingface", TIMM): dino.for_transformers}
        if function := convert.get((kind, export.spec.arch.partition("/")[0] + "/")):
            network, spec = function(export.network, export.spec)
            export = replace(export, network=network, spec=spec)
    notes = export.notes(kind)
    if export.metric and kind != "onnx":
        if kind == "huggingface":
            path.mkdir()
        arrays = {name: tensor.numpy() for name, tensor in export.metric.state_dict().items()}
        np.savez(_metric_path(path), **arrays)
        notes["metric"] = _checksum(export.metric)
    if kind != "detectron2":
        steps = export.steps(kind)
        notes["load"] = scripts.load_line(steps)
        outputs = "probabilities" if export.classifier else "features" + " and patches" * export.has_patches
        script = scripts.script(path.name, steps, export.spec, outputs, export.resizing, is_torch=kind != "onnx")
        path.with_name("load_{}.py".format(re.sub(r"\W", "_", path.stem))).write_text(script, "utf-8")
    WRITERS[kind](export, notes, path)
    notes_path(path).write_text(json.dumps(notes, indent=2) + "\n")
    return sorted(filter(Path.is_file, path.parent.rglob("*")))


def _standing_alone(export: Export) -> Export:
    """A Hugging Face model gets a config by which its library alone runs it as we do, and no folder's path."""
    spec, body = export.spec, getattr(export.network, "body", None)
    if not isinstance(body, ImageFeatures):
        return export
    config = json.loads(spec.arch_config or "{}")
    if "mask_ratio" in config:
        config["mask_ratio"] = 0.0
    for name, positions in body.positions_for(spec.image_size).items():
        body.model.get_parameter(name).data = positions.detach().contiguous()
        config.get("vision_config", config)["image_size"] = body.model.config.image_size = spec.image_size
    source = Path(spec.arch.removeprefix(HUGGING_FACE))
    arch = HUGGING_FACE + source.name if source.is_absolute() else spec.arch
    return replace(export, spec=replace(spec, arch=arch, arch_config=json.dumps(config, sort_keys=True)))


def _save_state_dict(export: Export, notes: Notes, path: Path) -> None:
    state: Any = OrderedDict(export.weights())
    state._metadata = {NOTES: json.dumps(notes)}  # where torch keeps a state dict's own notes; loaders ignore these
    torch.save(state, path)


def _torchvision(export: Export, notes: Notes, path: Path) -> None:
    if not scripts.is_torchvisions(export.spec.arch):
        raise UsageError(f"torchvision has no {export.spec.arch}: choose another --format, such as onnx")
    _save_state_dict(export, notes, path)


def _timm(export: Export, notes: Notes, path: Path) -> None:
    if (model := scripts.timm_model(export.network, export.spec, export.outputs)) is None:
        raise UsageError(f"timm has no model that takes {export.spec.arch}'s weights: choose another --format")
    notes["timm"] = model
    _save_state_dict(export, notes, path)


def _as_metadata(notes: Notes) -> dict[str, str]:
    return {
        name: json.dumps(notes[name]) for name in ("preprocessing", "class_names", "mask_values") if name in notes
    } | {NOTES: json.dumps(notes)}


def _safetensors(export: Export, notes: Notes, path: Path) -> None:
    notes["timm"] = scripts.timm_model(export.network, export.spec, export.outputs)
    path.write_bytes(
        require("safetensors.torch", "export").save(export.weights(), {"format": "pt"} | _as_metadata(notes))
    )


def _onnx(export: Export, notes: Notes, path: Path) -> None:
    require("onnxscript", "export")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    network, example = export.classifier or with_metric(export.network, export.metric).eval(), export.example(2)
    names, sizes = export.classifier.outputs if export.classifier else ["features"], {0: torch.export.Dim("batch")}
    step = export.resizing[1] if export.resizing else 0
    if export.has_patches:
        network, names = (patches := WithPatches(network, export.spec)), [*names, "patches"]
        step = patches.step
    if step:
        # Far from square and from its own size, so that the graph takes none of the shortcuts for those.
        step = max(32, step)
        example = torch.nn.functional.pad(example, (0, 3 * step, 0, 2 * step))
        sizes |= dict.fromkeys((2, 3), torch.export.Dim.AUTO)
    with warnings.catch_warnings(action="ignore"):  # the exporter's own deprecations
        program = torch.onnx.export(
            network,
            (example,),
            input_names=["images"],
            output_names=names,
            dynamic_shapes=(sizes,),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model = program.model
    for node in model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the user's paths
    model.metadata_props.update(_as_metadata(notes))
    size = sum(tensor.nbytes for tensor in export.network.state_dict().values())
    require("onnx_ir", "export").save(model, path, external_data=f"{path.name}.data" if size > _LARGEST_ONNX else None)


def _hugging_face(export: Export, notes: Notes, path: Path) -> None:
    spec, body = export.spec, getattr(export.network, "body", None)
    if export.classifier or not isinstance(body, ImageFeatures) or not hasattr(body.model, "save_pretrained"):
        raise UsageError("--format huggingface takes the backbone of a Hugging Face model, or a DINOv2")
    if spec.channels:
        body.model.config.num_channels = spec.channels
    body.model.save_pretrained(path)
    (path / NOTES_IN_A_FOLDER).write_text(json.dumps(notes, indent=2) + "\n")
    if spec.channels or spec.bgr or spec.fit == PAD:  # no processor of the library's does that
        return
    resized, is_cropped = round(spec.image_size / spec.centre_crop), spec.fit != SQUASH
    keeps_aspect = spec.fit in (CROP, CROP_PHOTOS)
    processor = {
        "image_processor_type": "BitImageProcessor",
        "size": {"shortest_edge": resized} if keeps_aspect else {"height": resized, "width": resized},
        "do_center_crop": is_cropped,
        "crop_size": {"height": spec.image_size, "width": spec.image_size},
        "resample": int(Image.Resampling[spec.resample.upper()]),
        "image_mean": spec.mean,
        "image_std": spec.std,
    }
    (path / "preprocessor_config.json").write_text(json.dumps(processor, indent=2) + "\n")


def _detectron2(export: Export, notes: Notes, path: Path) -> None:
    spec, backbone = export.spec, export.network
    if not spec.arch.startswith(scripts.RESNETS) or spec.stem != "standard" or export.classifier:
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
    "huggingface": _hugging_face,
    "detectron2": _detectron2,
}
