"""No part of an image is lost, unless a published recipe or the user asks for a crop."""

import json

import numpy as np
import pytest
import torch
from helpers import load, refusal, succeed, summary
from PIL import Image, ImageOps

from moco import api
from moco.commands.table import COMMANDS
from moco.images.views import Augmentation

TINY = "-a convnet --image-size 32 --precision fp32 --device cpu".split()


def blotches(seed, size):
    coarse = np.random.default_rng(seed).integers(0, 160, (4, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BILINEAR)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Half of them have a mark at one end, which any central crop misses."""
    root = tmp_path_factory.mktemp("wide")
    for number in range(40):
        image, name = blotches(number, (120, 40)), ("clean", "marked")[number % 2]
        if name == "marked":
            image.paste("white", (100 * (number % 4 // 2), 5, 100 * (number % 4 // 2) + 20, 35))
        (root / name).mkdir(exist_ok=True)
        image.save(root / name / f"{number}.png")
    return root


def seen(image, **settings):
    plain = {"arch": "convnet", "image_size": 32, "mean": (0, 0, 0), "std": (1, 1, 1)}
    return 255 * api.load("random", **plain | settings)[1](image).permute(1, 2, 0).numpy()


@pytest.mark.parametrize("size", [(90, 40), (33, 100), (20, 20), (700, 30)])
def test_pad_and_squash_are_pillows(size):
    image = blotches(0, size)
    padded = ImageOps.pad(image, (32, 32), Image.Resampling.BILINEAR)
    np.testing.assert_allclose(seen(image, fit="pad"), padded, atol=1.01)
    np.testing.assert_allclose(seen(image, fit="squash"), image.resize((32, 32), Image.Resampling.BILINEAR), atol=1.01)


@pytest.mark.parametrize(("size", "fit"), [((160, 90), "crop"), ((90, 160), "crop"), ((170, 90), "squash")])
def test_random_weights_crop_up_to_16_to_9(size, fit):
    image = blotches(0, size)
    assert np.array_equal(seen(image), seen(image, fit=fit))
    assert np.array_equal(seen(image, centre_crop=0.875), seen(image, fit="crop"))


@pytest.mark.parametrize("fit", ["squash", "pad", "crop-photos"])
@pytest.mark.parametrize("height", [40, 200, 600])
def test_training_views_reach_both_ends(fit, height):
    sizes = np.tile([height, 1000], (500, 1))
    left, _, width, _ = Augmentation(crop_min=0.4).draw((0,), np.arange(500), sizes, 32, fit)["box"].T
    assert 0 <= left.min() < 10 and 990 < (left + width).max() <= 1000


@pytest.mark.slow
def test_auto_and_all_that_starts_from_it_see_the_marks(wide, tmp_path):
    succeed("pretrain", wide, "--config", "auto", *TINY, "--steps", 1, "--output-dir", "run")
    for name, flags in {"whole": [], "cropped": ["--centre-crop", 1]}.items():
        succeed("lincls", "--pretrained", "run", "--cache-features", *flags, "--output-dir", name)
    assert summary(tmp_path / "whole")["top1"] > 90 > 75 > summary(tmp_path / "cropped")["top1"]

    succeed("pretrain", wide, "--teacher", "run", *TINY, "-b", 8, "--max-steps", 0, "--output-dir", "student")
    assert load(tmp_path / "student")["spec"]["fit"] == "squash"

    succeed("export", "whole", "-o", "b.safetensors")
    assert json.loads((tmp_path / "b.json").read_text())["preprocessing"]["fit"] == "squash"
    image = blotches(0, (60, 40))
    assert torch.equal(api.load("b.safetensors")[1](image), api.load("run", fit="squash")[1](image))

    succeed(
        "pretrain", wide, "--config", "mocov2", "--init-from", "run", "-b", 8, "--max-steps", 0, "--output-dir", "v2"
    )
    assert load(tmp_path / "v2")["spec"]["fit"] == "crop"


def test_a_margin_contradicts_the_whole_image(wide, capsys):
    assert "whole image" in refusal(capsys, "embed", "random", wide, "--fit", "pad", "--centre-crop", 0.9)


def test_each_command_that_takes_a_crop_shows_it():
    for name, command in COMMANDS.items():
        takes_it = hasattr(command.options, "centre_crop") and "centre_crop" not in command.without.split()
        assert takes_it == ("centre_crop" in command.common.split()), name
