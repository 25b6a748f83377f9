"""Weights of the releases keep their features, but for the kinds of file that those releases misread."""

import io
import json
import tarfile
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from helpers import ROOT, dicom_file, refusal, succeed

from moco import api
from moco.checkpoints.migration.pixels import misread_image
from moco.checkpoints.named import load_weights
from moco.config.spec import EncoderSpec
from moco.samples.layouts import read_samples

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.* is unfinished")]

STACK = np.random.default_rng(0).integers(1, 4096, (5, 12, 16), np.uint16)
GREY = STACK[0]
WINDOW = {"WindowCenter": 2000, "WindowWidth": 3000}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The folder of each run, by its name."""
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(ROOT / "tests/release/1b3973b.tar.xz") as tar:
        tar.extractall(folder, filter="data")
    return {
        name: folder / run["folder"] for name, run in json.loads((folder / "expected/runs.json").read_text()).items()
    }


def tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


MISREAD = {
    "12 bits.jp2": imagecodecs.jpeg2k_encode(GREY, bitspersample=12),
    "12 bits.pgm": b"P5 16 12 4095\n" + GREY.astype(">u2").tobytes(),
    "big-endian.tif": tiff(GREY.astype(np.int16), byteorder=">", compression="zlib"),
    "bands last.tif": tiff(STACK.transpose(1, 2, 0)),
    "one page.tif": tiff(STACK, imagej=True, truncate=True),
    "negative.tif": tiff(GREY, photometric="miniswhite"),
    "sigmoid.dcm": dicom_file(GREY, VOILUTFunction="SIGMOID", **WINDOW),
}
READ_RIGHTLY = {
    "16 bits.jp2": imagecodecs.jpeg2k_encode(GREY),
    "16 bits.png": imagecodecs.png_encode(np.dstack(STACK[:3])),
    "big-endian.tif": tiff(GREY, byteorder=">", compression="zlib"),
    "stack.tif": tiff(STACK, imagej=True),
    "linear.dcm": dicom_file(GREY, **WINDOW),
}


@pytest.mark.parametrize(
    ("name", "is_misread"), [*((name, True) for name in MISREAD), *((name, False) for name in READ_RIGHTLY)]
)
def test_misread_files_are_told_from_the_others(released, name, is_misread):
    Path("data").mkdir()
    Path("data", name).write_bytes((MISREAD if is_misread else READ_RIGHTLY)[name])
    then = load_weights(str(released["groups"])).trained_on
    found = misread_image(then, EncoderSpec(value_range=(0, 1)), read_samples("data").source)
    assert found == (name if is_misread else None)


def test_a_released_probe_opens_but_asks_to_be_fitted_again_before_it_predicts_them(released, capsys):
    for number, image in enumerate(np.random.default_rng(0).integers(0, 4096, (20, 16, 16), np.uint16)):
        Path("data", "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Path("data", "ab"[number % 2], f"{number}.jp2").write_bytes(imagecodecs.jpeg2k_encode(image, bitspersample=12))
    old = released["groups"]
    assert "fit it again" in refusal(capsys, "predict", old, "data", "--value-range", 0, 4095)
    assert "fit it again" in refusal(capsys, "lincls", "data", "--resume", old, "-e", "--group-column", "none")
    succeed("lincls", "data", "--pretrained", old, "--cache-features", "--output-dir", "new")
    succeed("predict", "new", "data")


def test_released_weights_know_their_bands_by_the_flag_that_joined_them(released):
    content = torch.load(released["bands"] / "last.pth.tar", weights_only=True)
    content["settings"]["channel_files"] = ["E,d,c,b,a"]
    torch.save(content, "joined.pth.tar")
    _, preprocess = api.load("joined.pth.tar")
    assert preprocess(dict(zip("abcde", STACK, strict=True))).equal(preprocess(list(STACK[::-1])))
