"""Every export loads as it says, and reads back whole."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TINY, finish, moco, refusal, start, succeed
from PIL import Image

from moco import api

pytestmark = pytest.mark.slow

FORMATS = ("torchvision", "timm", "safetensors", "onnx", "detectron2")
CASES = {  # with the formats that each can't have
    "-a resnet18": (),
    "-a resnet18 --stem small": ("detectron2",),
    "-a regnet_x_400mf": ("timm", "detectron2"),
    "-a regnet_x_400mf --stem small": ("timm", "detectron2"),
    "-a shufflenet_v2_x0_5": ("timm", "detectron2"),
    "-a shufflenet_v2_x0_5 --stem small": ("timm", "detectron2"),
    "-a vit_small --vit-heads 6": ("torchvision", "detectron2"),
    "-a vit_small --stem small": ("torchvision", "detectron2"),
    "-a vit_conv_small": ("torchvision", "detectron2"),
    "-a convnet": ("torchvision", "timm", "detectron2"),
    "-a timm/test_convnext": ("torchvision", "detectron2"),
}
# It has no access to our package, and prepares the images as the notes say.
_USER = """
import json, pathlib, sys
sys.modules["moco"] = None
import numpy, torch
from PIL import Image
from torchvision.transforms.v2 import functional as T
for notes_file in pathlib.Path().glob("*.json"):
    notes, FILE = json.loads(notes_file.read_text()), str(notes_file.with_suffix(".bin"))
    steps, batch = notes["preprocessing"], []
    for path in sys.argv[1:]:
        image = T.resize(T.pil_to_tensor(Image.open(path).convert("RGB")), steps["resize_shorter_side"], antialias=True)
        batch.append(T.normalize(T.center_crop(image, steps["centre_crop"]) / 255, steps["mean"], steps["std"]))
    if notes["format"] != "detectron2":
        exec(notes["load"], names := {"FILE": FILE})
        with torch.no_grad():
            numpy.save(notes_file.stem, names["model"](torch.stack(batch)))
"""


def embedded(weights, data):
    succeed("embed", weights, data, "--precision", "fp32", "--device", "cpu")
    return np.load("features.npz")["features"]


@pytest.mark.parametrize("flags", CASES)
def test_the_load_line_and_reading_back_give_embeds_features(images, flags):
    data, size = images / "val/trouser", ("--image-size", 32, "--mean", 0.2, 0.3, 0.4, "--centre-crop", 0.8)
    succeed("pretrain", images, *TINY, *size, *flags.split(), "--max-steps", 1, "--knn-freq", 0, "--output-dir", "run")
    want = embedded("run", data)
    for kind in FORMATS:
        assert moco("export", "run", "--format", kind, "-o", f"{kind}.bin") == (2 if kind in CASES[flags] else 0)
    finish(start("-c", _USER, *sorted(data.iterdir())))
    for kind in set(FORMATS) - set(CASES[flags]):
        Path(f"{kind}.json").unlink()
        if kind != "detectron2":
            np.testing.assert_allclose(np.load(f"{kind}.npy"), want, atol=2e-5 * abs(want).max(), err_msg=kind)
        if kind != "onnx":
            np.testing.assert_allclose(embedded(f"{kind}.bin", data), want, atol=1e-6, rtol=0, err_msg=kind)


@pytest.mark.parametrize("arch", ["convnet", "resnet18", "timm/test_convnext"])
def test_a_classifier_of_bands_loads_as_it_says(arch):
    pixels = np.random.default_rng(0).integers(0, 256, (12, 32, 32, 5), np.uint8)
    np.savez("data.npz", x=pixels, y=np.arange(12) % 3)
    probe = api.lincls("random", "data.npz", arch=arch, image_size=32, cache_features=True, precision="fp32")["folder"]
    succeed("export", probe, "--classifier", "-o", "out.safetensors")
    notes = json.loads(Path("out.json").read_text())
    exec(notes["load"], names := {"FILE": "out.safetensors"})
    chances = names["model"](torch.stack([*map(api.load(probe)[1], pixels)])).detach()
    assert notes["class_names"] == ["0", "1", "2"]
    np.testing.assert_allclose(chances.amax(1), [row["confidence"] for row in api.predict(probe)], atol=1e-4)


def test_an_export_of_the_first_release_reads_back_by_the_notes_beside_it(pretrained, images):
    succeed("export", pretrained, "--format", "safetensors", "--mean", 0.1, 0.1, 0.1)
    notes, (backbone, preprocess) = json.loads(Path("backbone.json").read_text()), api.load("backbone.safetensors")
    torch.save(dict(backbone.state_dict()), "released.pth")
    Path("released.json").write_text(json.dumps({name: value for name, value in notes.items() if name != "settings"}))
    photo = images / "val/trouser/000.png"
    assert torch.equal(api.load("released.pth")[1](photo), preprocess(photo))


def test_no_output_destroys_an_input_or_a_strangers_file(pretrained, images, capsys):
    shutil.copytree(pretrained, "run")
    shutil.copy("run/last.pth.tar", "weights.npz")
    Path("mine.json").write_text("{}")
    Path("list.csv").write_text("path,label,split,group\n" + "".join(f"{p},,train,\n" for p in images.glob("val/*/*")))
    Image.new("RGB", (9, 9)).save("photo.png")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    for command in (
        "export run --format safetensors -o run/last.pth.tar --overwrite",
        "export run --format safetensors -o run/summary.safetensors --overwrite",
        "export run --format safetensors -o mine.safetensors",
        "export run --format safetensors -o photo.png",
        "embed weights.npz -o weights.npz --overwrite",
        "embed run list.csv -o list.csv --overwrite",
        "embed run -o list.csv",
        "check list.csv --manifest list.csv",
        "check list.csv --duplicates mine.json",
        "check list.csv -o photo.png",
        "neighbours run --query photo.png -o photo.png --overwrite",
        "predict run -o list.csv",
        "report run -o run/config.yaml",
        "report run -o mine.json",
    ):
        assert "overwrite" in refusal(capsys, *command.split()), command
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before
    for command in (
        "export run --format safetensors",
        "embed run",
        "embed run -o f.csv",
        "neighbours run",
        "report run",
        "check list.csv --manifest m.csv --duplicates d.csv",
    ):
        succeed(*command.split())
        succeed(*command.split())
    succeed("export", "run", "--format", "safetensors", "-o", "mine.safetensors", "--overwrite")


def test_an_exports_script_shows_a_transparent_image_over_white_as_we_do():
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (16, 16, 4), np.uint8)).save("clear.png")
    succeed("export", "random", "-a", "convnet", "--image-size", 16, "--fit", "squash", "-o", "a.safetensors")
    theirs = runpy.run_path("load_a.py")["prepare"]("clear.png")
    np.testing.assert_allclose(theirs, api.load("a.safetensors")[1]("clear.png"), atol=1.01 / 255 / 0.224)


def test_an_export_leaves_its_notes_to_a_namesake_that_is_fed_otherwise(capsys):
    export = ["export", "random", "-a", "resnet18", "--image-size"]
    succeed(*export, 32, "-o", "model.pth")
    assert "describes model.pth" in refusal(capsys, *export, 64, "-o", "model.safetensors")
    succeed(*export, 32, "-o", "model.safetensors")
