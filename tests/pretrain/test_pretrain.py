"""A pretraining run: what it prints and writes, and how it gets on with the reference's files."""

import math
import os
import pty
import subprocess
import sys
import termios
from contextlib import suppress

import pytest
import torch
import torchvision
from helpers import ROOT, SHARED, TINY, assert_same_run, load, losses, needs_shared, rows, succeed, summary
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from moco.config.spec import EncoderSpec
from moco.methods.queue import MoCoQueue
from moco.pretrain import memory


def test_the_run_folder(pretrained):
    names = {
        "config.yaml",
        "last.pth.tar",
        "checkpoint_0000.pth.tar",
        "checkpoint_0001.pth.tar",
        "model_best.pth.tar",
        "metrics.jsonl",
        "samples.arrow",
        "tensorboard",
    }
    assert names <= set(os.listdir(pretrained))
    result = summary(pretrained)
    assert (result["step"], result["images"], result["skipped"], result["loss"]) == (12, 48, 0, losses(pretrained)[-1])
    assert result["images_per_second"] > 0
    knn = {row["step"]: row["knn_top1"] for row in rows(pretrained) if "knn_top1" in row}
    assert list(knn) == [0, 6, 12]
    assert (result["knn_top1_at_start"], result["knn_top1"]) == (knn[0], knn[12])
    assert load(pretrained / "model_best.pth.tar")["step"] == max((6, 12), key=knn.get)


def test_tensorboard_gets_scalars_and_pictures(pretrained):
    events = EventAccumulator(str(pretrained / "tensorboard")).Reload()
    wanted = {f"pretrain/{name}" for name in ("loss", "contrastive_top1", "lr", "images_per_second", "data_wait_share")}
    assert wanted | {"monitor/knn_top1", "monitor/effective_rank"} <= set(events.Tags()["scalars"])
    assert [event.value for event in events.Scalars("pretrain/loss")] == pytest.approx(losses(pretrained))
    assert set(events.Tags()["images"]) == {"views/pairs", "features/neighbours"}
    assert len((pretrained / "tensorboard/features.tsv").read_text().splitlines()) == 48


def test_the_log_opens_with_the_plan_and_a_dry_run_writes_nothing(images, tmp_path, capsys):
    succeed("pretrain", images, *TINY, "--dry-run", "--image-size", 64, "--moco-k", 100)
    log = capsys.readouterr()
    for fact in (
        "48 train, 15 val; 3 classes",
        "2 epochs of 6 steps, 12 in total",
        "1 x cpu",
        "2 groups of 4",
        "runs/pretrain-clothes-",
    ):
        assert fact in log.out
    assert "--mask-own-keys" in log.out
    assert "lower --image-size" in log.err
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "factors"),
    [
        ("--schedule 1 3", [1, 0.1, 0.1, 0.01]),
        ("--cos", [(1 + math.cos(math.pi * epoch / 4)) / 2 for epoch in range(4)]),
        ("--schedule 3 --start-epoch 2", [1, 0.1]),
    ],
)
def test_the_rate_is_set_once_an_epoch(images, tmp_path, flags, factors):
    succeed("pretrain", images, *TINY, "-b", 24, "--epochs", 4, "--knn-freq", 0, *flags.split(), "--output-dir", "run")
    assert [row["lr"] for row in rows(tmp_path / "run")] == pytest.approx([0.03 * f for f in factors for _ in range(2)])


def test_the_same_command_resumes_and_config_yaml_is_that_command(images, pretrained, tmp_path, capsys):
    succeed("pretrain", images, *TINY, "--max-steps", 4)
    (folder,) = (tmp_path / "runs").iterdir()
    succeed("pretrain", images, *TINY, "--max-steps", 6, "-j", 0, "--keep-decoded", 0)
    succeed("pretrain", "--config", folder / "config.yaml", "--device", "cpu")
    assert_same_run(folder, pretrained)
    assert load(folder)["restarts"] == 2
    before = (folder / "last.pth.tar").read_bytes()
    succeed("pretrain", images, *TINY)
    assert "this run is finished" in capsys.readouterr().out
    assert (folder / "last.pth.tar").read_bytes() == before
    succeed("pretrain", images, *TINY, "--seed", 1)
    (other,) = set((tmp_path / "runs").iterdir()) - {folder}
    assert losses(other) != losses(folder)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_stays_near_full(images, pretrained, tmp_path, precision):
    succeed(
        "pretrain", images, *TINY, "--precision", precision, "--max-steps", 2, "--knn-freq", 0, "--output-dir", "run"
    )
    assert losses(tmp_path / "run")[0] == pytest.approx(losses(pretrained)[0], abs=0.1)
    # The first loss is so near 0 that it has few digits, which may agree by chance. The second has them all.
    assert losses(tmp_path / "run")[1] == pytest.approx(losses(pretrained)[1], abs=0.1)
    assert losses(tmp_path / "run")[1] != losses(pretrained)[1]


def test_a_terminal_gets_a_bar_instead_of_lines(images):
    controller, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    process = subprocess.Popen([sys.executable, ROOT / "main_moco.py", images, *TINY], stdout=terminal)
    os.close(terminal)
    shown = b""
    with suppress(OSError):  # how Linux reports the end of a terminal's output
        while chunk := os.read(controller, 4096):
            shown += chunk
    assert process.wait() == 0
    assert b"/12 ETA" in shown
    assert b"%|" in shown
    assert b"step 5/12" not in shown


def test_profile_writes_a_trace_and_says_where_time_goes(images, pretrained, tmp_path, capsys):
    succeed("pretrain", images, *TINY, "--profile", "--output-dir", "run")
    assert "convolutions and matrix products" in capsys.readouterr().out
    assert "aten::convolution" in (tmp_path / "run/trace.json").read_text()
    assert_same_run(tmp_path / "run", pretrained)


def test_stock_modules_laid_out_as_the_references_resume_our_checkpoint(images, tmp_path):
    succeed("pretrain", images, *TINY, "-a", "resnet18", "--mlp", "--epochs", 1, "--knn-freq", 0, "--output-dir", "run")
    saved, model = load(tmp_path / "run/checkpoint_0000.pth.tar"), nn.Module()
    for name in ("encoder_q", "encoder_k"):
        encoder = torchvision.models.resnet18(num_classes=128)
        encoder.fc = nn.Sequential(nn.Linear(512, 512), nn.ReLU(), encoder.fc)
        model.add_module(name, encoder)
    model.register_buffer("queue", torch.zeros(128, 20))
    model.register_buffer("queue_ptr", torch.zeros(1, dtype=torch.long))
    nn.ModuleDict({"module": model}).load_state_dict(saved["state_dict"])
    optimizer = torch.optim.SGD(model.parameters(), 1)
    optimizer.load_state_dict(saved["optimizer"])
    speed = optimizer.state[model.encoder_q.conv1.weight]["momentum_buffer"].clone()
    before = model.encoder_q.conv1.weight.detach().clone()
    model.encoder_q.conv1.weight.grad = torch.zeros_like(before)
    optimizer.step()
    torch.testing.assert_close(model.encoder_q.conv1.weight, before - 0.03 * (0.9 * speed + 1e-4 * before))
    assert (saved["epoch"], saved["arch"], speed.any()) == (1, "resnet18", True)


@needs_shared
def test_the_references_checkpoint_resumes_and_ours_has_its_layout(images, tmp_path):
    path = SHARED / "reference/moco_checkpoint.pth.tar"
    command = ("pretrain", images, "--resume", path, *"-b 16 --epochs 2 --image-size 32 --knn-freq 0 -p 1".split())
    succeed(*command, "--max-steps", 3)
    (folder,) = (tmp_path / "runs").iterdir()
    theirs, ours = load(path), load(folder)
    assert list(ours["state_dict"]) == list(theirs["state_dict"])
    torch.testing.assert_close(ours["state_dict"], dict(theirs["state_dict"]), rtol=0, atol=0)
    torch.testing.assert_close(ours["optimizer"]["state"], theirs["optimizer"]["state"], rtol=0, atol=0)
    succeed(*command)
    assert [row["step"] for row in rows(folder)] == [4, 5, 6]
    assert load(folder / "checkpoint_0001.pth.tar")["optimizer"]["param_groups"] == theirs["optimizer"]["param_groups"]


@pytest.mark.parametrize(("precision", "measured"), [("fp32", 23.5), ("bf16", 12.2)])
def test_the_estimate_of_gpu_memory_lies_a_little_above_what_stock_layers_took_on_an_h100(precision, measured):
    network = memory.footprint(EncoderSpec("resnet50"))
    estimate = memory.needed_bytes(MoCoQueue, MoCoQueue.Options(mlp=True), network, precision, devices=1) / 2**30
    assert measured < estimate < 1.2 * measured


def test_micro_batches_train_as_one_pass_does(images, tmp_path):
    for parts in (1, 2):
        succeed("pretrain", images, *TINY, "--bn-groups", 2, "--micro-batches", parts, "--output-dir", parts)
    assert losses(tmp_path / "2") == pytest.approx(losses(tmp_path / "1"), rel=1e-3)
