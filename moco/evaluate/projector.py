"""Files for TensorBoard's embedding projector."""

import io
import math
import re
from pathlib import Path

from PIL import Image
from torch import Tensor
from torchvision.utils import make_grid

from common.files import write_atomically
from moco.evaluate.features import Features
from moco.samples.table import NO_LABEL, Samples

_CONFIG = """embeddings {{
  tensor_name: "features"
  tensor_path: "features.tsv"
  metadata_path: "images.tsv"
  sprite {{ image_path: "thumbnails.png" single_image_dim: {side} single_image_dim: {side} }}
}}
"""


def write_projector(folder: Path, features: Features, samples: Samples, thumbnails: Tensor) -> None:
    """In place of the last set: a projector that kept every check's points would grow without bound."""
    values = io.StringIO()
    for row in features.pooled.tolist():
        values.write("\t".join(f"{value:.4g}" for value in row) + "\n")
    lines = ["label\tpath"]
    for index in features.indices.tolist():
        label = "none" if samples.labels[index] == NO_LABEL else samples.classes[samples.labels[index]]
        lines.append("\t".join(re.sub(r"[\t\r\n]", " ", text) for text in (label, samples.source.name(index))))
    side, columns = thumbnails.shape[-1], math.isqrt(len(thumbnails) - 1) + 1
    sprite, png = Image.new("RGB", (side * columns, side * columns)), io.BytesIO()  # it must be square
    sprite.paste(Image.fromarray(make_grid(thumbnails, columns, 0).permute(1, 2, 0).contiguous().numpy()))
    sprite.save(png, "PNG", compress_level=1)
    write_atomically(folder / "features.tsv", values.getvalue().encode())
    write_atomically(folder / "images.tsv", "\n".join(lines).encode(errors="backslashreplace") + b"\n")
    write_atomically(folder / "thumbnails.png", png.getvalue())
    write_atomically(folder / "projector_config.pbtxt", _CONFIG.format(side=side).encode())
