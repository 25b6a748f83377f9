"""python classify.py classifier.onnx PHOTO... needs only onnxruntime, Pillow and NumPy."""

import json
import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

session = onnxruntime.InferenceSession(sys.argv[1])
metadata = session.get_modelmeta().custom_metadata_map
classes, steps = json.loads(metadata["class_names"]), json.loads(metadata["preprocessing"])


def fitted(image, size, fit):
    resample = Image.Resampling[steps.get("resample", "bilinear").upper()]
    if fit == "pad":
        return ImageOps.pad(image, (size, size), resample)
    if fit == "squash" or (fit != "crop" and max(image.size) > 1.79 * min(image.size)):
        return image.resize((size, size), resample)
    shape = (1, 1) if fit == "squash-crop" else image.size
    width, height = (steps["resize_shorter_side"] * side // min(shape) for side in shape)
    rounded = int if steps.get("crop_rounding") == "down" else round
    left, top = rounded((width - size) / 2), rounded((height - size) / 2)
    return image.resize((width, height), resample).crop((left, top, left + size, top + size))


for path in sys.argv[2:]:
    image = ImageOps.exif_transpose(Image.open(path)).convert("RGBA")
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    image = fitted(image, steps["centre_crop"], steps.get("fit", "crop"))
    pixels = (np.asarray(image) / 255 - steps["mean"]) / steps["std"]
    if steps.get("bgr"):
        pixels = pixels[..., ::-1]
    (chances,) = session.run(None, {"images": pixels.transpose(2, 0, 1)[None].astype(np.float32)})[0]
    print(path, classes[chances.argmax()], f"{chances.max():.3f}", sep="\t")
