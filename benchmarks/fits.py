"""Squash or pad? The solved probe on strips that are cut from the middle of labelled images, by each fit.

python -m benchmarks.fits DATA WEIGHTS...
"""

import argparse
import contextlib
import io
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from moco import api
from moco.config.spec import CROP, PAD, SQUASH
from moco.images.decode import Decoder
from moco.samples.layouts import read_samples

SHAPES = {"3:1": (3.0,), "mixed": (1.0, 1.5, 2.0, 3.0, 1 / 1.5, 1 / 2, 1 / 3)}  # width over height


def write_strips(data: str, folder: Path, aspects: tuple[float, ...], count: int) -> None:
    samples, rng = read_samples(data), np.random.default_rng(0)
    for index in rng.permutation(samples.train)[:count].tolist():
        image, aspect = Image.fromarray(Decoder().load(samples.source, index)), rng.choice(aspects)
        side = min(image.size)
        width, height = round(side * min(1, aspect)), round(side * min(1, 1 / aspect))
        left, top = (image.width - width) // 2, (image.height - height) // 2
        path = folder / samples.label_name(index) / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        image.crop((left, top, left + width, top + height)).save(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("weights", nargs="+")
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--image-size", type=int, default=112)
    args = parser.parse_args()
    print("| weights | shapes | squash | pad | crop |\n| --- | --- | --- | --- | --- |")
    for name, aspects in SHAPES.items():
        with tempfile.TemporaryDirectory() as root:
            write_strips(args.data, Path(root, "data"), aspects, args.images)
            for number, weights in enumerate(args.weights):
                scores = []
                for fit in (SQUASH, PAD, CROP):
                    settings = {"fit": fit, "image_size": args.image_size, "output_dir": f"{root}/{number}-{fit}"}
                    with contextlib.redirect_stdout(io.StringIO()):
                        scores.append(api.lincls(weights, Path(root, "data"), cache_features=True, **settings)["top1"])
                print(f"| {weights} | {name} | {' | '.join(f'{score:.1f}' for score in scores)} |", flush=True)


if __name__ == "__main__":
    main()
