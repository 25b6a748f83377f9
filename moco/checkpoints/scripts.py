"""For each export, a short script that gives our features without this package."""

import json
import textwrap
from typing import Any

import torch
from torch import nn

from moco.config.spec import CROP, CUSTOM, LONGEST_PHOTO, PAD, SQUASH, SQUASH_CROP, VIT_WIDTHS, EncoderSpec
from moco.models.backbones import TIMM, Headed
from moco.models.transformers import POOLINGS, ImageFeatures, arguments_of

RESNETS = ("resnet", "resnext", "wide_resnet")

_YOURS = "# `body` is your own backbone."
_SCRIPT = '''"""`load()` gives a function from a batch of images to their {outputs}.{usage}"""

from pathlib import Path


{load}
{photos}'''
_PHOTOS = '''

def prepare(path):
    """From a photo to [3, {height}, {width}]."""
    import numpy as np
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(Image.open(path))
    if image.mode.startswith(("I", "F")):
        raise ValueError(f"{{path}} has more than 8 bits, and these weights know no range for its values")
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    resample = Image.Resampling.{resample}
{fit}
    pixels = (np.asarray(image) / 255 - {mean}) / {std}
    return pixels.transpose(2, 0, 1){order}.astype(np.float32)


if __name__ == "__main__":
    import sys

    {framework}

    model = load()
    for path in sys.argv[1:]:
        print(path, {call})
'''


def script(
    file: str, steps: list[str], spec: EncoderSpec, outputs: str, resizing: tuple[float, int] | None, *, is_torch: bool
) -> str:
    """`steps` are the body of `load`. Bands and deep images have no `prepare`: the notes say how they are read."""
    load = _function(steps, f"=Path(__file__).with_name({file!r})")
    if spec.channels or spec.value_range or spec.bands:
        return _SCRIPT.format(outputs=outputs, usage="", load=load, photos="")
    _, height, width = spec.image_shape
    photos = _PHOTOS.format(
        height="height" if resizing else height,
        width="width" if resizing else width,
        resample="BILINEAR" if resizing else spec.resample.upper(),
        fit=textwrap.indent("\n".join(_scaling(*resizing) if resizing else _fit(spec)), "    "),
        mean=list(spec.mean),
        std=list(spec.std),
        order="[::-1]" * spec.bgr,
        framework="import torch" if is_torch else "import numpy as np",
        call="model(torch.from_numpy(prepare(path))[None]).tolist()"
        if is_torch
        else "model(np.stack([prepare(path)]))",
    )
    return _SCRIPT.format(outputs=outputs, usage=" Run it with photos to print those.", load=load, photos=photos)


def load_line(steps: list[str]) -> str:
    """The same as one line, which sets `model` from `FILE`."""
    own = ", YOUR_BACKBONE" * (_YOURS in steps)
    return f"scope = {{}}; exec({_function(steps)!r}, scope); model = scope['load'](FILE{own})"


def _function(steps: list[str], default: str = "") -> str:
    own = ", body=None" * (_YOURS in steps)
    return f"def load(file{default}{own}):\n" + textwrap.indent("\n".join(steps), "    ")


def _scaling(scale: float, step: int) -> list[str]:
    return [
        f"image = image.resize([-(-max(1, round(side * {scale})) // {step}) * {step} for side in image.size], resample)"
    ]


def _fit(spec: EncoderSpec) -> list[str]:
    _, size, width = spec.image_shape
    whole = f"image = image.resize(({width}, {size}), resample)"
    if spec.fit in (SQUASH, PAD):
        return [whole if spec.fit == SQUASH else f"image = ImageOps.pad(image, ({size}, {size}), resample)"]
    resized, rounded = round(size / spec.centre_crop), "int" if spec.crop_rounding == "down" else "round"
    sides = (
        f"{resized}, {resized}"
        if spec.fit == SQUASH_CROP
        else f"({resized} * side // min(image.size) for side in image.size)"
    )
    crop = [
        f"width, height = {sides}",
        f"left, top = {rounded}((width - {size}) / 2), {rounded}((height - {size}) / 2)",
        f"image = image.resize((width, height), resample).crop((left, top, left + {size}, top + {size}))",
    ]
    if spec.fit == CROP:
        return crop
    return [
        f"if max(image.size) > {LONGEST_PHOTO} * min(image.size):",
        f"    {whole}",
        "else:",
        *(f"    {s}" for s in crop),
    ]


def onnx_steps(*, has_patches: bool) -> list[str]:
    return [
        "import numpy as np",
        "import onnxruntime",
        "",
        "session = onnxruntime.InferenceSession(file)",
        f'return lambda images: session.run(None, {{"images": np.asarray(images)}}){"" if has_patches else "[0]"}',
    ]


def torch_steps(network: Any, spec: EncoderSpec, kind: str, outputs: int, last: str) -> list[str]:
    """For a file of this format. With `outputs`, it holds a head of so many, whose logits get the step `last`."""
    imports, read = ["import torch"], "torch.load(file)"
    if kind == "safetensors":
        imports, read = ["import safetensors.torch", *imports], "safetensors.torch.load_file(file)"
    if not isinstance(network, Headed):
        library, steps = _built_in(network, spec, outputs, is_timms=kind == "timm")
        result = f"lambda images: model(images){last}" if last else "model"
        return [*imports, *library, "", *steps, f"model.load_state_dict({read})", "model.eval()", f"return {result}"]

    steps = [f"state = {read}"] * (kind != "huggingface")
    if outputs:
        steps += ['weight, bias = state.pop("fc.weight"), state.pop("fc.bias")']
        steps += ['state = {name.removeprefix("body."): tensor for name, tensor in state.items()}']
    library, running = [], ["features = body(images).flatten(1)"]
    if isinstance(network.body, ImageFeatures):
        library = ["import transformers"]
        steps += (
            [f"body = transformers.AutoModel.from_pretrained(file{_arguments(spec)})"]
            if kind == "huggingface"
            else _built(network.body, spec)
        )
        running = _running(network.body, spec)
    elif spec.arch == CUSTOM:
        steps += [_YOURS, "body.load_state_dict(state)"]
    else:
        library = ["import timm"]
        steps += [f"body = {_create_model(network, spec, 0)}", "body.load_state_dict(state)"]
    running.append(f"return (features @ weight.T + bias){last}" if outputs else "return features")
    model = ["def model(images):", *(f"    {line}" for line in running)]
    return [*imports, *library, "", *steps, "body.eval()", "", *model, "", "return model"]


def then_the_metric(steps: list[str], *, is_folder: bool) -> list[str]:
    place = 'Path(file, "metric.npz")' if is_folder else 'Path(file).with_suffix(".metric.npz")'
    return [
        "from pathlib import Path",
        "",
        "import numpy as np",
        *steps[:-1],
        f"metric = {{name: torch.from_numpy(values) for name, values in np.load({place}).items()}}",
        'return lambda images: model(images) @ metric["weight"].T + metric["bias"]',
    ]


def _built(body: ImageFeatures, spec: EncoderSpec) -> list[str]:
    """`from_pretrained` knows what its own version calls each tensor."""
    values = json.loads(spec.arch_config or "{}") | ({"num_channels": spec.channels} if spec.channels else {})
    steps = [
        "config = {",
        *(f"    {name!r}: {value!r}," for name, value in values.items()),
        "}",
        f"body = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**config){_arguments(spec)})",
        'state = {name.removeprefix("model."): tensor for name, tensor in state.items()}',
    ]
    if body.is_tower:
        return [*steps, "body = body.vision_model", "body.load_state_dict(state)"]
    return [*steps, f"body = type(body).from_pretrained(None, config=body.config, state_dict=state{_arguments(spec)})"]


def _arguments(spec: EncoderSpec) -> str:
    return "".join(f", {name}={value}" for name, value in arguments_of(spec.arch_config or "{}").items())


def _running(body: ImageFeatures, spec: EncoderSpec) -> list[str]:
    settings = "".join(f", {name}={value}" for name, value in body.settings.items())
    with torch.no_grad():
        pooling = POOLINGS[body.pooling(torch.zeros(1, *spec.image_shape))]
    return [f"output = body(pixel_values=images{settings})", f"features = {pooling}"]


def _built_in(network: Any, spec: EncoderSpec, outputs: int, *, is_timms: bool) -> tuple[list[str], list[str]]:
    """The imports, and the steps that set `model`."""
    head = _code(getattr(network, "fc", nn.Identity()))
    if spec.arch == "convnet":
        layers = {
            "features": _code(network.features),
            "pool": "nn.AdaptiveAvgPool2d(1)",
            "flat": "nn.Flatten()",
            "fc": head,
        }
        steps = ["model = nn.Sequential()", *(f'model.add_module("{name}", {code})' for name, code in layers.items())]
        library = []
    elif is_timms or spec.arch in VIT_WIDTHS:
        library, steps = ["import timm"], [f"model = {_create_model(network, spec, outputs)}"]
    else:
        library, steps = ["import torchvision"], [f"model = torchvision.models.{spec.arch}()", f"model.fc = {head}"]
    return [*library, "from torch import nn"], steps + [f"model.{change}" for change in stem_changes(network, spec)]


def _create_model(network: nn.Module, spec: EncoderSpec, outputs: int) -> str:
    arguments = timm_model(network, spec, outputs) or {}
    return f"timm.create_model({', '.join(f'{name}={value!r}' for name, value in arguments.items())})"


def timm_model(network: nn.Module, spec: EncoderSpec, outputs: int = 0) -> dict[str, Any] | None:
    """The arguments of timm.create_model. timm's RegNets have other keys, and it has no ShuffleNet."""
    arguments: dict[str, Any] = {"num_classes": outputs} | ({"in_chans": spec.channels} if spec.channels else {})
    if spec.arch in VIT_WIDTHS:
        name = f"{spec.arch.replace('_conv', '')}_patch16_224"
        arguments |= {"num_heads": spec.heads, "img_size": spec.image_size, "patch_size": spec.patch}
        return {"model_name": name, **arguments} | ({"depth": 11} if "_conv" in spec.arch else {})
    if not spec.arch.startswith((*RESNETS, TIMM)):
        return None
    if getattr(getattr(network, "body", None), "dynamic_img_size", False):
        arguments["dynamic_img_size"] = True
    return {"model_name": spec.arch.removeprefix(TIMM), **json.loads(spec.arch_config or "{}"), **arguments}


def is_torchvisions(arch: str) -> bool:
    return arch.startswith((*RESNETS, "regnet", "shufflenet"))


def stem_changes(network: Any, spec: EncoderSpec) -> list[str]:
    """Assignments that make the library's network ours, without the `model.` before each."""
    if "_conv" in spec.arch and spec.arch in VIT_WIDTHS:
        return [f"patch_embed.proj = {_code(network.patch_embed['proj'])}"]
    if not is_torchvisions(spec.arch) or (spec.stem != "small" and (spec.channels or 3) == 3):
        return []
    first = "conv1" if spec.arch.startswith(RESNETS) else "stem.0" if spec.arch.startswith("regnet") else "conv1.0"
    changes = [f"{first.replace('.0', '[0]')} = {_code(network.get_submodule(first))}"]
    return changes + (["maxpool = nn.Identity()"] if spec.stem == "small" and hasattr(network, "maxpool") else [])


def _code(layer: nn.Module) -> str:
    if isinstance(layer, nn.Sequential):
        return "nn.Sequential(\n" + "".join(f"    {_code(part)},\n" for part in layer) + ")"
    return f"nn.BatchNorm2d({layer.num_features})" if isinstance(layer, nn.BatchNorm2d) else f"nn.{layer!r}"
