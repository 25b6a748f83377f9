"""docs/examples/dino.py, run from outside the package."""

import copy
import math
import sys
from contextlib import chdir

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from dino import DINO, DinoOptions
from helpers import assert_same_run, load, losses, succeed
from outside import on_two_processes
from safetensors.torch import load_file

from common import dist
from moco import api
from moco.methods.table import AdaptOptions

# 48 images in 3 steps an epoch. Every schedule moves within the 9 steps, and some gradients are clipped.
SETTINGS = {
    "arch": "convnet",
    "image_size": 16,
    "batch_size": 16,
    "epochs": 3,
    "warmup_epochs": 1,
    "lr": 0.16,
    "final_lr": 0.001,
    "moco_m": 0.8,
    "teacher_t_epochs": 2,
    "moco_dim": 6,
    "hidden_dim": 12,
    "prototypes": 10,
    "local_crops": 3,
    "local_size": 8,
    "clip": 0.5,
    "print_freq": 1,
    "precision": "fp32",
    "device": "cpu",
}


class InFloat64(DINO):
    """Writes down where it began and the views that it saw, for the oracle."""

    def __init__(self, options, new_encoder):
        super().__init__(options, new_encoder)
        self.double()
        self.seen = {"start": copy.deepcopy(self.state_dict()), "views": []}

    def loss(self, inputs):
        views = [view.double() for view in inputs.views]
        self.seen["views"].append([dist.all_gather(view) for view in views])
        if dist.rank() == 0:
            torch.save(self.seen, "seen.pt")
        return super().loss(inputs._replace(views=views))


def network(weights, images):
    """The convnet and the head of the paper's appendix C."""
    x = images
    for layer, stride in ((0, 2), (3, 2), (6, 1)):
        x = F.conv2d(x, weights[f"features.{layer}.weight"], stride=stride, padding=1)
        gain, shift = weights[f"features.{layer + 1}.weight"], weights[f"features.{layer + 1}.bias"]
        x = F.batch_norm(x, None, None, gain, shift, training=True).relu()
    x = x.mean((2, 3))
    for layer in (0, 2, 4):
        x = x @ weights[f"fc.{layer}.weight"].T + weights[f"fc.{layer}.bias"]
        x = F.gelu(x) if layer < 4 else x
    return (x / x.norm(dim=1, keepdim=True)) @ (weights["last"] / weights["last"].norm(dim=1, keepdim=True)).T


def weights_of(state, role):
    found = {
        name.removeprefix(f"{role}."): value.clone()
        for name, value in state.items()
        if name.startswith(f"{role}.") and name.endswith(("weight", "bias"))
    }
    return found | {"last": state[f"{role}_last.weight"].clone()}


def cosine(first, last, share):
    return last + (first - last) * (1 + math.cos(math.pi * share)) / 2


def oracle(start_state, batches):
    """The paper's Algorithm 1, with the settings above and AdamW written out."""
    student, teacher = weights_of(start_state, "student"), weights_of(start_state, "student")
    means = {name: torch.zeros_like(value) for name, value in student.items()}
    squares = {name: torch.zeros_like(value) for name, value in student.items()}
    centre, history, clipped = 0, [], []
    for step, views in enumerate(batches):
        lr = 0.01 * step / 3 if step < 3 else cosine(0.01, 0.001, (step - 3) / 6)
        weight_decay, momentum = cosine(0.04, 0.4, step / 9), cosine(0.8, 1, step / 9)
        teacher_t = np.interp(step, [0, 6], [0.04, 0.07])

        leaves = {name: value.clone().requires_grad_() for name, value in student.items()}
        s = [*network(leaves, torch.cat(views[:2])).chunk(2), *network(leaves, torch.cat(views[2:])).chunk(3)]
        t = network(teacher, torch.cat(views[:2]))
        p = ((t - centre) / teacher_t).softmax(1).chunk(2)
        loss = sum(F.cross_entropy(s[j] / 0.1, p[i]) for i in range(2) for j in range(5) if i != j) / 8
        loss.backward()
        history.append(loss.item())

        for name, weight in student.items():
            count = step - 2 if name == "last" else step + 1
            if count < 1:
                continue
            gradient = leaves[name].grad
            clipped.append(gradient.norm() > 0.5)
            gradient = gradient * min(1, 0.5 / (gradient.norm() + 1e-6))
            means[name] = 0.9 * means[name] + 0.1 * gradient
            squares[name] = 0.999 * squares[name] + 0.001 * gradient**2
            update = means[name] / (1 - 0.9**count) / ((squares[name] / (1 - 0.999**count)).sqrt() + 1e-8)
            student[name] = weight - lr * (update + weight_decay * weight * (weight.ndim > 1))
        teacher = {name: momentum * teacher[name] + (1 - momentum) * student[name] for name in teacher}
        centre = 0.9 * centre + 0.1 * t.mean(0)
    assert any(clipped) and not all(clipped)
    return student, teacher, centre, history


def train(images):
    api.pretrain(images, method=InFloat64, output_dir="exact", knn_freq=0, **SETTINGS)
    api.pretrain(images, method=DINO, output_dir="whole", **SETTINGS)
    for steps in (2, 5, None):  # it stops before the last layer thaws, and after
        api.pretrain(images, method=DINO, output_dir="broken", max_steps=steps, **SETTINGS)


@pytest.fixture(scope="module", params=[1, 2], ids=["one process", "two processes"])
def runs(request, images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dino")
    if request.param == 1:
        with chdir(folder):
            train(images)
    else:
        on_two_processes(__file__, images, cwd=folder)
    return folder


def state_of(folder):
    return {name.removeprefix("module."): value for name, value in load(folder)["state_dict"].items()}


def test_nine_steps_match_the_oracle(runs):
    seen = torch.load(runs / "seen.pt")
    assert [[view.shape[-1] for view in views] for views in seen["views"]] == [[16, 16, 8, 8, 8]] * 9
    student, teacher, centre, history = oracle(seen["start"], seen["views"])
    state = state_of(runs / "exact")
    got = [weights_of(state, "student"), weights_of(state, "teacher"), state["centre"]]
    torch.testing.assert_close(got, [student, teacher, centre], rtol=0, atol=1e-9)
    assert losses(runs / "exact") == pytest.approx(history, rel=1e-6)  # the log rounds


def test_a_stopped_run_resumes_exactly(runs):
    assert load(runs / "broken")["restarts"] == 2
    assert_same_run(runs / "broken", runs / "whole")


def test_the_teacher_is_what_is_exported_and_scored(runs, images):
    state = state_of(runs / "whole")
    succeed("export", runs / "whole", "--format", "safetensors")
    exported = load_file("backbone.safetensors")
    torch.testing.assert_close(exported, {name: state[f"teacher.{name}"] for name in exported}, rtol=0, atol=0)
    assert not exported["features.0.weight"].equal(state["student.features.0.weight"])


def test_the_checks_score_the_teacher(images, pretrained):
    """A teacher that never moves scores as it began, however far the student goes."""
    still = SETTINGS | {"moco_m": 1, "init_from": pretrained, "auto": False, "freeze_bn": True, "lr": 5}
    result = api.pretrain(images, method=DINO, output_dir="run", **still)
    assert result["knn_top1"] == result["knn_top1_at_start"]


def test_its_settings_are_its_own(images):
    assert (DinoOptions().teacher_t, DinoOptions().epochs) == (0.07, 100)
    assert (AdaptOptions().teacher_t, AdaptOptions().epochs) == (0.04, 200)
    with pytest.raises(api.UsageError, match="unknown setting 'prototypes'"):
        api.pretrain(images, method="adapt", prototypes=10)
    with pytest.raises(api.UsageError, match="unknown setting 'moco_k'"):
        api.pretrain(images, method=DINO, moco_k=10)


def test_the_views_are_the_published_ones():
    plans = [(plan.size, plan.augmentation) for plan in DINO.view_plans(DinoOptions())]
    assert [(size, view.crop_min, view.crop_max, view.blur, view.solarise) for size, view in plans] == [
        (224, 0.4, 1, 1, 0),
        (224, 0.4, 1, 0.1, 0.2),
        *[(96, 0.05, 0.4, 0.5, 0)] * 8,
    ]
    assert {(view.jitter, view.strengths, view.grey) for _, view in plans} == {(0.8, (0.4, 0.4, 0.2, 0.1), 0.2)}


if __name__ == "__main__":
    train(sys.argv[1])
