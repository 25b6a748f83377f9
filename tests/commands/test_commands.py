"""Checking data, and taking the encoder to work."""

import csv
import json
import os
import pickle
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from helpers import PROBE, TINY, load, refusal, succeed, summary
from PIL import Image

from moco import api

FP32 = ("--precision", "fp32", "--device", "cpu")


@pytest.fixture(scope="module")
def runs(images, tmp_path_factory):
    """A run of one step for each set of flags, made when first asked for."""
    root = tmp_path_factory.mktemp("runs")

    def run(flags):
        folder = root / flags.replace(" ", "")
        if not folder.exists():
            succeed(
                "pretrain",
                images,
                *TINY,
                "--image-size",
                32,
                *flags.split(),
                "--max-steps",
                1,
                "--knn-freq",
                0,
                "--output-dir",
                folder,
            )
        return folder

    return run


def test_the_detectron2_export_has_its_key_names_and_input_format(runs):
    succeed("export", runs("-a resnet18"), "--format", "detectron2")
    content, config = (
        pickle.loads(Path("backbone.pkl").read_bytes()),
        json.loads(Path("backbone.json").read_text())["detectron2"],
    )
    convolutions = [
        "stem.conv1",
        *(f"res{s}.{b}.conv{c}" for s in range(2, 6) for b in (0, 1) for c in (1, 2)),
        *(f"res{s}.0.shortcut" for s in (3, 4, 5)),
    ]
    parts = ("weight", "norm.weight", "norm.bias", "norm.running_mean", "norm.running_var")
    assert content["model"].keys() == {f"{convolution}.{part}" for convolution in convolutions for part in parts}
    assert np.array_equal(
        content["model"]["res3.0.shortcut.norm.bias"],
        load(runs("-a resnet18"))["state_dict"]["module.encoder_q.layer2.0.downsample.1.bias"],
    )
    assert content["matching_heuristics"]
    assert (config["INPUT"]["FORMAT"], config["MODEL"]["PIXEL_MEAN"], config["MODEL"]["RESNETS"]["STRIDE_IN_1X1"]) == (
        "RGB",
        [123.675, 116.28, 103.53],
        False,
    )


def test_an_export_that_cant_work_writes_nothing(pretrained, tmp_path, capsys):
    for kind in ("torchvision", "timm", "detectron2"):
        refusal(capsys, "export", pretrained, "--format", kind)
    assert "would overwrite" in refusal(
        capsys, "export", pretrained / "last.pth.tar", "--format", "onnx", "-o", pretrained / "last.pth.tar"
    )
    assert not any(tmp_path.iterdir())


def test_the_python_api_and_two_processes_give_embeds_features(pretrained, images):
    succeed("embed", pretrained, *FP32, "-b", 10, "--nprocs", 2)
    ours, (backbone, preprocess) = np.load("features.npz"), api.load(pretrained)
    assert sorted(ours["paths"]) == sorted(str(path.relative_to(images)) for path in images.rglob("*.png"))
    features = backbone(torch.stack([preprocess(images / path) for path in ours["paths"]]))
    np.testing.assert_allclose(features.detach(), ours["features"], atol=1e-5)
    assert [f"{split}/{name}" for split, name in zip(ours["splits"], ours["classes"][ours["labels"]], strict=True)] == [
        os.path.dirname(path) for path in ours["paths"]
    ]


def test_knn_and_neighbours(pretrained, capsys):
    succeed("knn", pretrained, *FP32)
    output = capsys.readouterr().out
    assert f"kNN top-1 {summary(pretrained)['knn_top1']:.2f} on 15 images" in output
    assert "not 200: at most a tenth" in output
    succeed("neighbours", pretrained, "--queries", 4, "-k", 3)
    pixels = np.asarray(Image.open("neighbours.png"))
    assert pixels.shape == (4 * 163 + 6, 4 * 118 + 6, 3)
    assert (pixels == (40, 170, 90)).all(2).sum() > (pixels == (220, 50, 50)).all(2).sum()


@pytest.mark.parametrize("source", ["ours", "published", "state dict", "safetensors", "torchvision"])
def test_init_from_loads_the_whole_backbone_into_both_encoders(runs, images, tmp_path, monkeypatch, capsys, source):
    state = load(runs("-a resnet18"))["state_dict"]
    query = {name: value for name, value in state.items() if ".encoder_q." in name}
    plain, name = {name.removeprefix("module.encoder_q."): value for name, value in query.items()}, "weights.bin"
    if source == "ours":
        name = runs("-a resnet18")
    elif source == "published":
        torch.save({"epoch": 200, "arch": "resnet18", "state_dict": query}, name, _use_new_zipfile_serialization=False)
    elif source == "safetensors":
        safetensors.torch.save_file(plain, name)
    elif source == "state dict":
        torch.save({name: value for name, value in plain.items() if "num_batches" not in name}, name)
    else:  # from torchvision's download cache
        monkeypatch.setenv("TORCH_HOME", str(tmp_path))
        os.makedirs("hub/checkpoints")
        torch.save(plain, f"hub/checkpoints/{os.path.basename(torchvision.models.ResNet18_Weights.DEFAULT.url)}")
        name = "torchvision/resnet18"
    succeed(
        "pretrain",
        images,
        *TINY[2:],
        "--init-from",
        name,
        "--seed",
        5,
        "--max-steps",
        0,
        "--knn-freq",
        0,
        "--output-dir",
        "run",
    )
    assert "tensors of the backbone from" in capsys.readouterr().out
    got = load(tmp_path / "run")["state_dict"]
    for encoder in ("encoder_q", "encoder_k"):
        assert all(
            torch.equal(got[f"module.{encoder}.{key}"], value)
            for key, value in plain.items()
            if "fc." not in key and "num_batches" not in key
        )
    assert "does not fit -a resnet34" in refusal(
        capsys, "pretrain", images, *TINY, "-a", "resnet34", "--init-from", name
    )


@pytest.mark.parametrize(
    ("name", "arch"),
    [("vit_small_patch16_224", "vit_small"), ("resnet18", "resnet18"), ("test_convnext", "timm/test_convnext")],
)
def test_timm_models_by_name_keep_their_features(monkeypatch, name, arch):
    """With random weights in place of the download, since tests use no network."""
    model, create = timm.create_model(name, num_classes=0).eval(), timm.create_model
    monkeypatch.setattr(
        timm, "create_model", lambda *args, pretrained=False, **kwargs: model if pretrained else create(*args, **kwargs)
    )
    backbone, preprocess = api.load(f"timm/{name}")
    batch = preprocess(np.random.default_rng(0).integers(0, 256, (50, 50, 3), np.uint8))[None]
    torch.testing.assert_close(backbone(batch), model(batch), atol=1e-4, rtol=0)
    assert type(backbone).__name__ == {"vit_small": "VisionTransformer", "resnet18": "ResNet"}.get(arch, "Headed")


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data + "\n"


def test_names_stay_text_in_the_report_and_the_csv(images, pretrained):
    Path("list.csv").write_text(
        "path,label\n=2+2.png,=1+1\n<i>.png,=1+1\n"
        + "".join(f"{p},{'<b>x</b>' if 'trouser' in str(p) else '=1+1'}\n" for p in sorted(images.rglob("*.png")))
    )
    shutil.copy(images / "val/trouser/000.png", "=2+2.png")
    succeed("pretrain", "list.csv", *TINY, "--output-dir", "<u>run")
    succeed("lincls", "--pretrained", "<u>run", *PROBE, "--baselines", "random", "--output-dir", "probe")
    succeed("report", "<u>run", pretrained)
    page = Page(Path("report.html").read_text())
    assert not page.tags & {"b", "i", "u", "script", "link"}
    assert len(page.sources) == 7
    assert all(source.startswith("data:image/png") for source in page.sources)
    for text in ("<b>x</b>", "=1+1", "<i>.png", "<u>run", "random", "Effective rank"):
        assert text in page.text
    assert page.text.index("kNN accuracy went from") < page.text.index("Curves")
    succeed("embed", "<u>run", "-o", "features.csv")
    with open("features.csv", encoding="utf-8-sig") as file:
        table = list(csv.DictReader(file))
    assert (table[0]["path"], {row["label"] for row in table}, len(table), len(table[0])) == (
        "'=2+2.png",
        {"'=1+1", "<b>x</b>"},
        64,
        3 + 128,
    )


def test_check_reports_what_training_would_meet(images, capsys):
    shutil.copytree(images, "data")
    Image.open("data/train/trouser/003.png").save("data/val/trouser/copy.bmp")
    Image.new("RGBA", (90, 40)).save("data/train/trouser/wide.png")
    Path("data/train/pullover/empty.jpg").touch()
    succeed("check", "data")
    log = capsys.readouterr().out
    facts = (
        "trouser: 17 train, 6 val",
        "28 x 28 to 90 x 40",
        "64 L, 1 RGBA",
        "train/pullover/empty.jpg: the file is empty",
        "train/trouser/003.png = val/trouser/copy.bmp",
    )
    assert [fact for fact in facts if fact not in log] == []
    assert Image.open("views.png").size == (3 * (3 * 132 + 20), 6 * 152)  # 16 images, each whole and in two views


def test_pack_shrinks_photos_and_never_writes_into_data(capsys):
    os.mkdir("photos")
    Image.radial_gradient("L").resize((2000, 1500)).save("photos/big.jpg")
    succeed("pack", "photos", "out", "--shorter-side", 300)
    assert "exists already" in refusal(capsys, "pack", "photos", "out")
    assert "inside the data" in refusal(capsys, "pack", "photos", "photos/out")
    assert "inside the data" in refusal(capsys, "check", ".")
    succeed("check", "out")
    assert "400 x 300" in capsys.readouterr().out
