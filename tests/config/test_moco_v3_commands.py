"""The commands that facebookresearch/moco-v3 publishes."""

import math
from pathlib import Path

import pytest
import torch
from helpers import PROBE, TINY, load, refusal, rows, succeed

from common.errors import UsageError
from moco.commands.table import COMMANDS
from moco.config.lincls import LinclsOptions
from moco.config.resolve import Facts, resolve
from moco.config.spec import EncoderSpec
from moco.models.backbones import build
from moco.pretrain.settings import decide

LAUNCH = "--dist-url tcp://localhost:10001 --multiprocessing-distributed --world-size 1 --rank 0 DIR"
VIT = (
    "--optimizer=adamw --lr=1.5e-4 --weight-decay=.1 --epochs=300 --warmup-epochs=40 --stop-grad-conv1 --moco-m-cos "
    "--moco-t=.2"
)
DEFAULTS = {"method": "v3", "arch": "resnet50", "epochs": 100, "batch_size": 4096, "lr": 0.6, "weight_decay": 1e-6, "optimizer": "lars", "warmup_epochs": 10, "cos": True, "moco_dim": 256, "moco_mlp_dim": 4096, "moco_m": 0.99, "moco_m_cos": False, "moco_t": 1, "crop_min": 0.08, "stop_grad_conv1": False}  # fmt: skip # noqa: E501
RESNET = {"moco_m_cos": True, "crop_min": 0.2}
OF_VIT = {
    "optimizer": "adamw",
    "lr": 1.5e-4,
    "weight_decay": 0.1,
    "epochs": 300,
    "warmup_epochs": 40,
    "stop_grad_conv1": True,
    "moco_m_cos": True,
    "moco_t": 0.2,
}
PRETRAINING = {
    "--moco-m-cos --crop-min=.2": RESNET,
    "--lr=.3 --epochs=300 --moco-m-cos --crop-min=.2": RESNET | {"lr": 0.3, "epochs": 300},
    "--lr=.3 --wd=1.5e-6 --epochs=1000 --moco-m=0.996 --moco-m-cos --crop-min=.2": RESNET
    | {"lr": 0.3, "weight_decay": 1.5e-6, "epochs": 1000, "moco_m": 0.996},
    f"-a vit_small -b 1024 {VIT}": OF_VIT | {"arch": "vit_small", "batch_size": 1024},
    **{
        f"-a {arch} {VIT}": OF_VIT | {"arch": arch}
        for arch in ("vit_small", "vit_base", "vit_conv_small", "vit_conv_base")
    },
}


def resolved(line):
    return decide(
        COMMANDS["pretrain"].parse(f"{line} {LAUNCH}".split()), None, Facts(1_281_167, 375, (0.5,), (0.2,))
    ).options


@pytest.mark.parametrize("line", PRETRAINING)
def test_pretraining_means_what_it_means_there_or_is_refused(line):
    meant = resolved(f"--config mocov3-defaults {line}")
    want = DEFAULTS | PRETRAINING[line]
    assert {name: getattr(meant, name) for name in want} == want
    with pytest.raises(UsageError, match="--config mocov3-defaults"):
        resolved(line)


@pytest.mark.parametrize(
    "line", ["--lr 0.03 --batch-size 256", "--mlp --moco-t 0.2 --aug-plus --cos", "--method queue --crop-min .3"]
)
def test_the_references_own_commands_pass(line):
    assert resolved(line).method == "queue"


@pytest.mark.parametrize(("line", "lr"), [("", 0.1), ("-a vit_small --lr=3", 3), ("-a vit_base --lr=3", 3)])
def test_the_probes_settings(line, lr):
    given = COMMANDS["lincls"].parse(f"--config mocov3-defaults {line} --pretrained x {LAUNCH}".split())
    options = resolve(LinclsOptions, given).options
    assert (options.epochs, options.batch_size, options.lr, options.scale_lr, options.cos, options.weight_decay) == (
        90,
        1024,
        lr,
        True,
        True,
        0,
    )


def as_moco_v3_saves(folder, *keys):
    torch.save(
        {key: load(folder)[key] for key in ("epoch", "arch", "state_dict", "optimizer", *keys)}, "theirs.pth.tar"
    )


def test_their_checkpoints_go_on_with_their_settings(images, capsys):
    small = (*TINY[:6], "--moco-dim", 8, "--moco-mlp-dim", 16, "--epochs", 20, "-p", 1, "--knn-freq", 0)
    succeed("pretrain", images, "--config", "mocov3-defaults", *small, "--max-steps", 6, "--output-dir", "a")
    torch.amp.GradScaler("cpu").load_state_dict(load(Path("a"))["scaler"])
    as_moco_v3_saves(Path("a"), "scaler")
    succeed("pretrain", images, *small, "--resume", "theirs.pth.tar", "--max-steps", 7, "--output-dir", "b")
    assert [load(Path("b"))["settings"][name] for name in ("optimizer", "moco_t", "crop_min")] == ["lars", 1, 0.08]
    assert rows(Path("b"))[-1]["lr"] == pytest.approx(0.6 * 8 / 256 / 10)

    with_a_rate = ("lincls", images, "--pretrained", "theirs.pth.tar", *PROBE, "--image-size", 16, "--lr", 3)
    assert "add --config mocov3-defaults" in refusal(capsys, *with_a_rate)
    succeed(*with_a_rate, "--no-scale-lr")
    probe = (images, "-b", 48, "-p", 1, "--image-size", 16)
    succeed("lincls", *probe, "--pretrained", "a", "--config", "mocov3-defaults", "--max-steps", 5, "--output-dir", "c")
    as_moco_v3_saves(Path("c"), "best_acc1")
    succeed("lincls", *probe, "--resume", "theirs.pth.tar", "--max-steps", 6, "--output-dir", "d")
    (lr,) = [row["lr"] for row in rows(Path("d")) if "lr" in row]
    assert lr == pytest.approx(0.1 * 48 / 256 * (1 + math.cos(math.pi * 5 / 90)) / 2, rel=1e-3)


def test_the_vit_with_a_stem_of_convolutions():
    shapes = {
        name: tuple(tensor.shape) for name, tensor in build(EncoderSpec("vit_conv_small"), 1).state_dict().items()
    }
    stem = [shape for name, shape in shapes.items() if name.startswith("patch_embed") and len(shape) == 4]
    assert stem == [(48, 3, 3, 3), (96, 48, 3, 3), (192, 96, 3, 3), (384, 192, 3, 3), (384, 384, 1, 1)]
    assert ("blocks.10.norm1.weight" in shapes, "blocks.11.norm1.weight" in shapes) == (True, False)
    assert {"patch_embed.proj.10.running_mean", "patch_embed.proj.12.bias"} <= shapes.keys()
