"""Methods from outside the package, as docs/extending.md describes them."""

import copy
import random
import sys
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from byol import Byol
from helpers import PROBE, assert_same_run, load, losses, refusal, rows, succeed, summary
from outside import on_two_processes

from common import dist
from moco import api
from moco.methods.method import Method, momentum_update
from moco.models.backbones import ConvNet

pytestmark = pytest.mark.slow

TINY = {"arch": "convnet", "image_size": 16, "batch_size": 8, "moco_dim": 128, "moco_m": 0.9, "epochs": 2}
TINY |= {"print_freq": 1, "precision": "fp32", "device": "cpu"}
BYOL = TINY | {"hidden_dim": 32, "lr": 3}


class ThreeViews(Method):
    """Views of two sizes, of which a small one is shuffled, and a key encoder that is no momentum copy."""

    encoder_name = "student"

    def __init__(self, options, new_encoder):
        super().__init__(options, new_encoder)
        self.student = new_encoder(num_classes=options.moco_dim)
        self.teacher = ConvNet(options.moco_dim).requires_grad_(False)

    @classmethod
    def view_plans(cls, options):
        large, _ = super().view_plans(options)
        return [large, replace(large, size=8), replace(large, size=8, shuffled=True)]

    def loss(self, inputs):
        large, small, shuffled = inputs.views
        assert [view.shape[-1] for view in inputs.views] == [16, 8, 8]
        targets = dist.all_gather(self.teacher(large))
        mine = dist.share(len(targets))
        pairs = ((small, targets[mine]), (shuffled, targets[inputs.shuffle][mine]))
        return {"loss": sum(F.mse_loss(self.encode(self.student, view), target) for view, target in pairs)}


class Masked(Method):
    """It draws from every global generator in its step."""

    encoder_name = "student"

    def __init__(self, options, new_encoder):
        super().__init__(options, new_encoder)
        self.student = new_encoder(num_classes=options.moco_dim)
        self.average = copy.deepcopy(self.student).requires_grad_(False)

    def loss(self, inputs):
        first, second = inputs.views
        momentum_update(self.average, self.student, inputs.schedules["momentum"])
        mask = torch.rand_like(first) < (random.random() + np.random.rand()) / 2
        loss = F.mse_loss(F.dropout(self.student(first * mask)), self.average(second))
        kept = mask.float().mean()
        return {"loss": loss, "kept": kept, "between_ranks": dist.all_gather(kept[None]).var(correction=0).sqrt()}


def train(images):
    api.pretrain(images, method=ThreeViews, output_dir="three", **TINY)
    api.pretrain(images, method=Byol, output_dir="byol", **BYOL)
    api.pretrain(images, method=Masked, output_dir="masked", **TINY)
    for steps in (5, None):
        api.pretrain(images, method=Byol, output_dir="byol-broken", max_steps=steps, **BYOL)
        api.pretrain(images, method=Masked, output_dir="masked-broken", max_steps=steps, **TINY)


@pytest.fixture(scope="module")
def one(images, tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("one")):
        train(images)
    return folder


@pytest.fixture(scope="module")
def two(images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    on_two_processes(__file__, images, cwd=folder)
    return folder


@pytest.mark.parametrize("method", ["byol", "masked"])
def test_a_stopped_run_resumes_exactly(one, two, method):
    for runs in (one, two):
        assert load(runs / f"{method}-broken")["restarts"] == 1
        assert_same_run(runs / f"{method}-broken", runs / method)


def test_each_step_and_each_rank_draws_other_numbers(one, two):
    assert len({row["kept"] for row in rows(one / "masked") if "kept" in row}) == 12
    assert min(row["between_ranks"] for row in rows(two / "masked") if "kept" in row) > 0


def test_two_processes_agree_with_one(one, two):
    assert losses(two / "byol")[:3] == pytest.approx(losses(one / "byol")[:3], rel=1e-4)
    assert losses(two / "three") == pytest.approx(losses(one / "three"), rel=1e-3)


def test_a_frozen_key_encoder_stays_as_it_was(one, images, tmp_path):
    api.pretrain(images, method=ThreeViews, output_dir="start", max_steps=0, **TINY)
    before, after = (load(run)["state_dict"] for run in (tmp_path / "start", one / "three"))
    assert before["module.teacher.fc.weight"].equal(after["module.teacher.fc.weight"])
    assert not before["module.student.fc.weight"].equal(after["module.student.fc.weight"])


def test_byol_learns_and_the_commands_take_its_run_without_its_class(one, images, tmp_path, capsys):
    run = one / "byol"
    assert losses(run)[-1] < 0.8 * losses(run)[0]
    assert sum("cosine" in row for row in rows(run)) == 12
    succeed("lincls", "--pretrained", run, *PROBE, "--output-dir", "probe")
    succeed("export", run, "--format", "safetensors")
    succeed("embed", run, "-o", "ours.npz", "--precision", "fp32")
    succeed("embed", "backbone.safetensors", images, "--image-size", 16, "-o", "exported.npz", "--precision", "fp32")
    succeed("report", run)
    assert summary(tmp_path / "probe")["top1"] > 50
    np.testing.assert_array_equal(np.load("ours.npz")["features"], np.load("exported.npz")["features"])
    probed = load(tmp_path / "probe")["state_dict"]
    assert probed["module.features.0.weight"].equal(load(run)["state_dict"]["module.online.features.0.weight"])
    assert "pass a method of your own as `method`" in refusal(capsys, "pretrain", "--resume", run)


def test_auto_chooses_the_shared_settings_for_it(images):
    result = api.pretrain(images, method=Byol, config="auto", epochs=1, hidden_dim=32, device="cpu", output_dir="run")
    assert result["finished"]
    assert load(Path("run"))["settings"]["optimizer"] == "adamw"


if __name__ == "__main__":
    train(sys.argv[1])
