"""Running the product as users do, and reading what it wrote."""

import csv
import io
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from moco import cli
from moco.demo import DATA

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the reference files and real data are not at ../shared")

# 48 images in 6 steps an epoch, in fp32 so that "to rounding" is a tight bound.
TINY = "-a convnet --image-size 16 -b 8 --moco-k 20 --moco-m 0.9 --epochs 2 -p 1 --precision fp32 --device cpu".split()
PROBE = "-b 10 --epochs 2 -p 1 --precision fp32 --device cpu".split()


def fashion(classes=3, train=16, val=5):
    """{(split, class name): images} of real pictures."""
    with np.load(DATA) as data:
        return {
            (split, str(data["classes"][label])): data[f"x_{split}"][data[f"y_{split}"] == label][:count]
            for split, count in (("train", train), ("val", val))
            for label in range(classes)
        }


def write_folder(root, groups):
    for (split, name), images in groups.items():
        (root / split / name).mkdir(parents=True, exist_ok=True)
        for number, image in enumerate(images):
            Image.fromarray(image).save(root / split / name / f"{number:03d}.png")
    return root


def dicom_file(stored, tagged=(), **elements):
    """Of 12 bits."""
    import pydicom

    image = pydicom.Dataset()
    image.set_pixel_data(stored.astype(np.uint16), "MONOCHROME2", 12)
    image.SOPClassUID = pydicom.uid.CTImageStorage
    image.update(dict(tagged) | elements)
    image.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file.getvalue()


def moco(*args):
    """In this process, which spares importing PyTorch again."""
    return cli.main([str(arg) for arg in args])


def succeed(*args):
    assert moco(*args) == 0


def refusal(capsys, *args, status=2):
    """The one line that the command fails with."""
    capsys.readouterr()
    assert moco(*args) == status
    (line,) = [line for line in capsys.readouterr().err.splitlines() if not line.startswith("warning: ")]
    assert line.startswith("error: ")
    return line


def start(*args, env=None, **options):
    """A real process in its own group."""
    return subprocess.Popen(
        [sys.executable, *map(str, args)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])} | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        **options,
    )


def finish(process, status=0, seconds=300):
    """Its output, once it and every process that shares its output have ended."""
    try:
        output, _ = process.communicate(timeout=seconds)
    finally:
        process.kill()
    assert status is None or process.returncode == status, output
    return output


def torchrun(port, *args, processes=2):
    return ("-m", "torch.distributed.run", "--nproc-per-node", processes, "--master-port", port, *args)


def wait_until(condition, process=None):
    deadline = time.monotonic() + 200
    while not condition():
        assert process is None or process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.005)


def rows(folder):
    path = folder / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def losses(folder):
    return [row["loss"] for row in rows(folder) if "loss" in row]


def table(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def load(path):
    return torch.load(path / "last.pth.tar" if path.is_dir() else path, weights_only=True)


def assert_same_run(folder, expected):
    """Bit for bit: weights, optimizer, and every logged figure but the timings."""
    got, want = load(folder), load(expected)
    torch.testing.assert_close(got["state_dict"], want["state_dict"], rtol=0, atol=0)
    torch.testing.assert_close(got["optimizer"]["state"], want["optimizer"]["state"], rtol=0, atol=0)
    untimed = [
        [
            {name: value for name, value in row.items() if name not in ("images_per_second", "data_wait_share")}
            for row in rows(run)
        ]
        for run in (folder, expected)
    ]
    assert untimed[0] == untimed[1]


def save_tiny_vit(folder):
    """A DINOv2 of three blocks with random weights, for 28 px."""
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 28, "patch_size": 7}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes, initializer_range=0.1)).save_pretrained(folder)
    processor = transformers.BitImageProcessor(size={"shortest_edge": 28}, crop_size={"height": 28, "width": 28})
    processor.save_pretrained(folder)
    return folder
