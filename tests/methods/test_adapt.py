"""Learning from a teacher, and frozen BatchNorm."""

import copy
import os
import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import TINY, assert_same_run, load, losses, moco, refusal, rows, succeed, summary

from common import dist
from common.errors import Stopped
from moco.engine.executor import Executor
from moco.engine.optim.optimizers import make_optimizer
from moco.evaluate.frozen import Frozen
from moco.methods.adapt import Adapt
from moco.methods.method import Inputs
from moco.methods.table import AdaptOptions
from moco.models.backbones import ConvNet
from moco.pretrain.teacher import TeacherFeatures

RUN = (
    "-a convnet --image-size 16 -b 8 --epochs 2 -p 1 --precision fp32 --device cpu --optimizer adamw --lr 0.003".split()
)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MOCO_CACHE", str(tmp_path / "cache"))


def compare_with_an_oracle():
    """Each image's softmax over all 12 images, by the teacher and by the student. The bank holds them all, or 5."""
    for (contrast, banked), fast in product(((0.0, 12), (0.5, 12), (0.0, 5)), (False, True)):
        torch.manual_seed(0)
        targets, batch = F.normalize(torch.randn(12, 6, dtype=torch.float64)), torch.tensor([3, 11, 0, 7, 5, 1, 9, 4])
        settings = {"teacher": "some weights", "teacher_t": 0.05, "contrast": contrast, "fast_path": fast}
        model = Adapt(AdaptOptions(moco_dim=8, moco_t=0.2, **settings), ConvNet)
        model.take_teacher(lambda most, bank=targets[:banked]: (bank, torch.arange(len(bank))))
        plain, (x1, x2) = copy.deepcopy(model.double()), torch.randn(2, 8, 3, 16, 16, dtype=torch.float64)

        features, want = plain.student.features(x1).mean((2, 3)), 0
        student = F.normalize((plain.student_head if contrast else plain.student.fc)(features))
        for q, image in zip(student, batch.tolist(), strict=True):
            ranked = targets[sorted({image, *range(banked)})]
            want -= ((ranked @ targets[image] / 0.05).softmax(0) * (ranked @ q / 0.07).log_softmax(0)).sum() / 8
        if contrast:
            q, k = F.normalize(plain.student.fc(features)), F.normalize(plain.key_encoder(x2))
            want -= 0.5 * (q @ k.T / 0.2).log_softmax(1).diagonal().mean()
        want.backward()

        model.group_norms()
        model.before_training()
        assert model.is_lean == fast
        mine, optimizer = dist.share(8), make_optimizer("sgd", [{"params": list(model.parameters())}], 0, 0)
        inputs = Inputs([x1[mine], x2[mine]], {"momentum": 0.9}, images=batch[mine], teacher=targets[batch[mine]])
        metrics = Executor(model, optimizer, "fp32").step([inputs], [0.0])
        torch.testing.assert_close(dist.all_sum(metrics)[0] / dist.world_size(), want, rtol=0, atol=1e-10)
        gradients = [{name: p.grad for name, p in m.named_parameters() if p.requires_grad} for m in (model, plain)]
        torch.testing.assert_close(*gradients, rtol=0, atol=1e-9)


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_loss_and_gradients_match_an_oracle(processes):
    assert dist.launch(compare_with_an_oracle, dist.LaunchOptions(device="cpu", nprocs=processes)) == 0


@pytest.mark.parametrize("contrast", [0, 0.5])
def test_a_taught_run_learns_resumes_exactly_and_stores_the_student_alone(
    images, pretrained, tmp_path, monkeypatch, contrast
):
    command = ("pretrain", images, *RUN, "--teacher", pretrained, "--contrast", contrast, "--epochs", 8, "--output-dir")
    succeed(*command, "whole")
    monkeypatch.setattr(Frozen, "keep", None)  # the teacher's features are all in the cache now
    succeed(*command, "broken", "--max-steps", 5)
    succeed("pretrain", "--resume", "broken", "--device", "cpu")
    assert_same_run(tmp_path / "broken", tmp_path / "whole")
    assert np.mean(losses(tmp_path / "whole")[-12:]) < 0.95 * np.mean(losses(tmp_path / "whole")[:12])
    parts = {name.split(".")[1] for name in load(tmp_path / "whole")["state_dict"]}
    assert parts == ({"student", "key_encoder", "student_head"} if contrast else {"student"})
    assert [rival["name"] for rival in summary(tmp_path / "whole")["comparison"]["rivals"]] == ["the teacher"]


def test_two_processes_agree_with_one(images, pretrained, tmp_path):
    command = ("pretrain", images, *RUN, "--init-from", pretrained, "--teacher", pretrained, "--freeze-bn")
    for processes in (2, 1):
        succeed(*command, "--head-warmup", 2, "--max-steps", 4, "--nprocs", processes, "--output-dir", processes)
        shutil.rmtree("cache")
    assert losses(tmp_path / "2") == pytest.approx(losses(tmp_path / "1"), rel=2e-3)


def test_the_teacher_sees_whole_images_at_its_own_size_and_a_stopped_pass_goes_on(images, pretrained, monkeypatch):
    shutil.copytree(images, "data")
    for number in range(100):
        shutil.copy("data/val/trouser/000.png", f"data/train/pullover/copy{number}.png")
    for name in ("pullover/005.png", "trouser/015.png"):
        Path("data/train", name).write_bytes(b"")
    command = ("pretrain", "data", *RUN, "--image-size", 8, "--teacher", pretrained, "--max-steps", 1)
    keep, init, kept, targets = Frozen.keep, TeacherFeatures.__init__, [], []

    def stopping(frozen, values, indices):
        keep(frozen, values, indices)
        kept.extend(indices)
        if len(kept) == len(indices):
            raise Stopped(15)

    with monkeypatch.context() as patch:
        patch.setattr(Frozen, "keep", stopping)
        patch.setattr(
            TeacherFeatures, "__init__", lambda its, rows, images: targets.append(rows) or init(its, rows, images)
        )
        assert moco(*command) == 128 + 15
        assert 0 < len(kept) < 146
        succeed(*command)
    assert len(set(kept[:146])) == 146
    succeed("embed", pretrained, "data/train", "--centre-crop", 1, "--precision", "fp32", "--keep-features", 0)
    (stored,), want = targets, np.load("features.npz")["features"]
    np.testing.assert_allclose(stored[stored.any(1)], want / np.linalg.norm(want, axis=1, keepdims=True), atol=1e-3)


def test_what_a_teacher_cant_go_with(images, pretrained, capsys):
    command = ("pretrain", images, *RUN)
    assert "needs --method adapt" in refusal(capsys, *command, "--teacher", pretrained, "--method", "v3")
    assert "needs trained weights" in refusal(capsys, *command, "--teacher", "random")
    assert "nothing to learn from" in refusal(capsys, *command, "--method", "adapt", "--contrast", 0)
    shutil.copy(pretrained / "last.pth.tar", "teacher.pth")
    succeed(*command, "--teacher", "teacher.pth", "--max-steps", 1, "--output-dir", "run")
    os.replace(shutil.copy(pretrained / "checkpoint_0000.pth.tar", "other.pth"), "teacher.pth")
    assert "trained with another --teacher" in refusal(capsys, "pretrain", "--resume", "run")


@pytest.mark.parametrize("method", ["queue", "v3", "adapt"])
def test_frozen_batch_norm_keeps_its_statistics_and_the_warm_up_spares_the_backbone(
    images, pretrained, tmp_path, capsys, method
):
    command = ("pretrain", images, *TINY, "-b", 7, "--method", method, "--init-from", pretrained, "--output-dir", "run")
    command += ("--freeze-bn", "--head-warmup", 2, "--knn-freq", 0, *(("--moco-mlp-dim", 16) if method == "v3" else ()))

    def changed(steps):
        succeed(*command, "--max-steps", steps)
        saved, start = load(tmp_path / "run"), load(pretrained)["state_dict"]
        prefix = f"module.{saved['encoder']}.features"
        ours = {name.removeprefix(prefix): value for name, value in saved["state_dict"].items() if prefix in name}
        return {name[3:] for name, value in ours.items() if not value.equal(start[f"module.encoder_q.features{name}"])}

    assert changed(2) == set()
    assert changed(3) == {"weight", "bias"}
    assert "BatchNorm  frozen in the backbone" in capsys.readouterr().out
    assert [row["lr"] > 0 for row in rows(tmp_path / "run")] == [False, False, True]


def test_an_anchor_holds_the_backbone_near_its_start_and_resumes_exactly(images, pretrained, tmp_path):
    flags = ("--method", "adapt", "--init-from", pretrained, "--no-auto", "--knn-freq", 0)
    command = ("pretrain", images, *RUN, *flags, "--output-dir")
    succeed(*command, "free")
    succeed(*command, "whole", "--anchor", 150)
    succeed(*command, "broken", "--anchor", 150, "--max-steps", 5)
    succeed(*command, "broken", "--anchor", 150)
    assert_same_run(tmp_path / "broken", tmp_path / "whole")
    start = load(pretrained)["state_dict"]["module.encoder_q.features.0.weight"]
    free, held = (load(tmp_path / run)["state_dict"]["module.student.features.0.weight"] for run in ("free", "whole"))
    assert 0 < (held - start).norm() < 0.5 * (free - start).norm()
