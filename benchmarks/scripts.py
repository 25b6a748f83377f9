"""Features of a folder of images, as a user would compute them: python -m benchmarks.scripts WAY MODEL FOLDER OUT.npy

It imports nothing of ours. The library ways follow their libraries' docs, with batches of 32. The engines run an ONNX
file that is there already, on 2 images at a time, behind Pillow.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

Encode = Callable[[list[Image.Image]], Any]


def with_transformers(name: str, precision: str) -> tuple[Encode, int]:
    import torch
    from transformers import AutoImageProcessor, AutoModel

    device = "cuda" if torch.cuda.is_available() else "cpu"
    processor, model = AutoImageProcessor.from_pretrained(name), AutoModel.from_pretrained(name).to(device)

    def encode(images: list[Image.Image]) -> Any:
        with torch.no_grad(), torch.autocast(device, torch.bfloat16, enabled=precision == "bf16"):
            return model(**processor(images, return_tensors="pt").to(device)).pooler_output.float().cpu()

    return encode, 32


def with_timm(name: str, precision: str) -> tuple[Encode, int]:
    import timm
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    name = f"local-dir:{name}" if Path(name).is_dir() else name.removeprefix("timm/")
    model = timm.create_model(name, pretrained=True, num_classes=0).eval().to(device)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

    def encode(images: list[Image.Image]) -> Any:
        with torch.no_grad(), torch.autocast(device, torch.bfloat16, enabled=precision == "bf16"):
            return model(torch.stack([transform(image) for image in images]).to(device)).float().cpu()

    return encode, 32


def with_onnxruntime(file: str, precision: str) -> tuple[Encode, int]:
    import onnxruntime

    session, prepare = onnxruntime.InferenceSession(file), _preparation(file)
    return lambda images: session.run(None, {"images": prepare(images)})[0], 2


def with_openvino(file: str, precision: str) -> tuple[Encode, int]:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # it would report its use to its makers
    import openvino

    hint = {"INFERENCE_PRECISION_HINT": precision.replace("fp", "f")}
    model, prepare = openvino.Core().compile_model(file, "CPU", hint), _preparation(file)
    return lambda images: model(prepare(images))[0].copy(), 2


def _preparation(file: str) -> Encode:
    steps = json.loads(Path(file).with_suffix(".json").read_bytes())["preprocessing"]
    size = steps["centre_crop"]

    def prepare(image: Image.Image) -> Any:
        width, height = (steps["resize_shorter_side"] * side // min(image.size) for side in image.size)
        left, top = (width - size) // 2, (height - size) // 2
        image = image.resize((width, height), Image.Resampling.BICUBIC).crop((left, top, left + size, top + size))
        return (np.asarray(image, np.float32) / 255 - np.float32(steps["mean"])) / np.float32(steps["std"])

    return lambda images: np.stack([prepare(image).transpose(2, 0, 1) for image in images])


def main(way: str, model: str, folder: str, output: str, precision: str = "fp32") -> None:
    encode, batch = globals()[f"with_{way}"](model, precision)
    files = sorted(Path(folder).glob("*/*.jpg"))
    batches = (files[start : start + batch] for start in range(0, len(files), batch))
    np.save(output, np.concatenate([encode([Image.open(file).convert("RGB") for file in some]) for some in batches]))


if __name__ == "__main__":
    main(*sys.argv[1:])
