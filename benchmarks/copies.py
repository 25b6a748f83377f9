"""How many planted near copies `moco check --duplicates` finds among a data set's first images, and how fast."""

import argparse
import csv
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from moco.images.decode import Decoder
from moco.samples.layouts import read_samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--images", nargs="+", type=int, default=[5000, 50_000])
    parser.add_argument("--planted", type=int, default=10)
    args = parser.parse_args()
    source, decoder, rng = read_samples(args.data).source, Decoder(), np.random.default_rng(0)
    for count in args.images:
        with tempfile.TemporaryDirectory() as scratch:
            (root := Path(scratch, "images")).mkdir()
            planted = rng.choice(count, args.planted, replace=False).tolist()
            for number in range(count):
                image = Image.fromarray(decoder.pixels(decoder.load_raw(source, number)))
                image.save(root / f"{number}.png")
                if number in planted:
                    scale = rng.uniform(0.75, 2)
                    resized = image.resize((round(scale * image.width), round(scale * image.height)))
                    resized.save(root / f"{number}.copy.jpg", quality=int(rng.integers(70, 95)))
            began, command = time.perf_counter(), [sys.executable, "-m", "moco", "check", "images"]
            subprocess.run([*command, "--duplicates", "copies.csv"], cwd=scratch, check=True, capture_output=True)
            seconds = time.perf_counter() - began
            with open(Path(scratch, "copies.csv"), encoding="utf-8-sig") as file:
                found = [row["path"].split(".")[0] == row["copy"].split(".")[0] for row in csv.DictReader(file)]
        print(f"{count:,} images: {sum(found)} of {len(planted)} found, {found.count(False)} others, {seconds:.0f} s")


if __name__ == "__main__":
    main()
