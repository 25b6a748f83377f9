"""MoCo v3, its optimizers and its ViT."""

import copy
import math
from dataclasses import replace
from functools import partial

import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import PROBE, TINY, assert_same_run, load, losses, rows, succeed, summary
from kills import kill_and_resume
from torch import nn

from common import dist
from moco.checkpoints import files
from moco.checkpoints.importers import weights_in
from moco.config.spec import EncoderSpec
from moco.engine.executor import Executor
from moco.engine.optim.optimizers import make_optimizer, set_lrs
from moco.methods.method import Inputs
from moco.methods.table import V3Options
from moco.methods.v3 import MoCoV3
from moco.models.backbones import ConvNet, build
from moco.models.heads import without_head
from moco.models.norm import synchronise_batch_norms
from moco.models.vit import VisionTransformer, sine_cosine_positions

V3 = (
    "--config mocov3 -a convnet --image-size 16 -b 8 --moco-mlp-dim 32 --epochs 3 --warmup-epochs 1 -p 1 "
    "--precision fp32 --device cpu"
).split()
OPTIONS = V3Options(method="v3", moco_dim=8, moco_mlp_dim=16, moco_t=0.2)
SMALL_VIT = partial(VisionTransformer, 16, 2, 16, 4, depth=2)


def compare_with_the_papers_pseudocode():
    for encoder, predictor in ((ConvNet, True), (SMALL_VIT, True), (ConvNet, False)):
        torch.manual_seed(0)
        model = MoCoV3(replace(OPTIONS, predictor=predictor), encoder).double()
        for parameter in model.momentum_encoder.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
        plain, (x1, x2) = copy.deepcopy(model), torch.randn(2, 8, 3, 16, 16, dtype=torch.float64)

        for slow, fast in zip(plain.momentum_encoder.parameters(), plain.base_encoder.parameters(), strict=True):
            slow.data = 0.9 * slow.data + 0.1 * fast.data
        query_encoder = nn.Sequential(plain.base_encoder, *[plain.predictor] * predictor)
        q1, q2 = (F.normalize(query_encoder(x)) for x in (x1, x2))
        k1, k2 = (F.normalize(plain.momentum_encoder(x)) for x in (x1, x2))
        want = sum(-2 * 0.2 * (q @ k.T / 0.2).log_softmax(1).diagonal().mean() for q, k in ((q1, k2), (q2, k1)))
        want.backward()

        synchronise_batch_norms(model)
        executor = Executor(model, make_optimizer("sgd", [{"params": list(model.parameters())}], 0, 0), "fp32")
        figures = executor.step(
            [Inputs([x1[dist.share(8)], x2[dist.share(8)]], {"momentum": torch.tensor(0.9, dtype=torch.float64)})],
            [0.0],
        )
        torch.testing.assert_close(dist.all_sum(figures)[0] / dist.world_size(), want, rtol=0, atol=1e-10)
        gradients = [{name: p.grad for name, p in m.named_parameters() if p.requires_grad} for m in (model, plain)]
        torch.testing.assert_close(*gradients, rtol=0, atol=1e-9)
        torch.testing.assert_close(model.base_encoder.state_dict(), plain.base_encoder.state_dict())


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_loss_and_gradients_match_an_oracle(processes):
    assert dist.launch(compare_with_the_papers_pseudocode, dist.LaunchOptions(device="cpu", nprocs=processes)) == 0


def test_micro_batches_keep_the_loss_over_the_whole_batch_and_hold_less():
    results, held = [], []
    for parts in (1, 4):
        torch.manual_seed(0)
        model = MoCoV3(OPTIONS, SMALL_VIT).double()
        model.micro_batches, sizes = parts, []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, sizes=sizes: sizes.append(t.numel()) or t, lambda t: t):
            loss = model.loss(Inputs(list(torch.randn(2, 32, 3, 16, 16, dtype=torch.float64)), {"momentum": 0.9}))[
                "loss"
            ]
        results.append((loss, torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])))
        held.append(sum(sizes))
    torch.testing.assert_close(*results)
    assert held[1] < held[0] / 4


def test_lars_follows_its_formula():
    torch.manual_seed(0)
    layer = nn.Linear(4, 3).double()
    optimizer = make_optimizer("lars", [{"params": list(layer.parameters())}], 0.9, 0.1)
    set_lrs(optimizer, [0.5])
    weight, bias, weight_speed, bias_speed = layer.weight.detach().clone(), layer.bias.detach().clone(), 0, 0
    for _ in range(3):
        layer.weight.grad, layer.bias.grad = torch.randn_like(weight), torch.randn_like(bias)
        update = layer.weight.grad + 0.1 * weight
        weight_speed = 0.9 * weight_speed + update * 0.001 * weight.norm() / update.norm()
        bias_speed = 0.9 * bias_speed + layer.bias.grad
        weight, bias = weight - 0.5 * weight_speed, bias - 0.5 * bias_speed
        optimizer.step()
    torch.testing.assert_close([layer.weight, layer.bias], [weight, bias])


@pytest.mark.parametrize("name", ["sgd", "lars", "adamw", "muon"])
def test_a_group_may_be_frozen_or_hold_one_kind_of_parameter(name):
    class Model(nn.Linear):
        def loss(self, x):
            return {"loss": self(x).square().mean()}

    model = Model(4, 3)
    optimizer = make_optimizer(name, [{"params": [model.weight]}, {"params": [model.bias]}], 0.9, 0.1)
    executor = Executor(model, optimizer, "fp32")
    for frozen in ([0], [1], []):
        before = copy.deepcopy([(p, optimizer.state[p]) for p in model.parameters()])
        executor.step([torch.ones(2, 4)], [0.1, 0.1], [0.1, 0.1], frozen)
        for number, (parameter, (old, old_state)) in enumerate(zip(model.parameters(), before, strict=True)):
            unchanged = [optimizer.state[parameter][key].equal(value) for key, value in old_state.items()]
            assert {parameter.equal(old), *unchanged} == {number in frozen}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-10), ("bf16", 0.01)])
def test_muon_flattens_the_singular_values_and_leaves_vectors_to_adamw(layout, precision, tolerance):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Linear(4, 9)).double().to(memory_format=layout)
    plain = copy.deepcopy(model)
    optimizer = make_optimizer("muon", [{"params": list(model.parameters())}], 0.8, 0.1, precision)
    set_lrs(optimizer, [0.1])
    adamw, speeds = torch.optim.AdamW([layer.bias for layer in plain], 0.1, weight_decay=0.1), [0, 0]
    for _ in range(3):
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            ours.grad = theirs.grad = torch.randn_like(ours)
        for number, layer in enumerate(plain):
            gradient = layer.weight.grad.flatten(1)
            speeds[number] = 0.8 * speeds[number] + gradient
            u, s, v = torch.linalg.svd(gradient + 0.8 * speeds[number], full_matrices=False)
            s /= s.norm()
            for _ in range(5):
                s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
            update = 0.2 * max(gradient.shape) ** 0.5 * (u * s) @ v
            layer.weight.data -= 0.1 * (update.view_as(layer.weight) + 0.1 * layer.weight.data)
        adamw.step()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=tolerance)


def test_the_vit_is_timms_given_the_head_count():
    ours, x = without_head(build(EncoderSpec("vit_small", image_size=32), 1)), torch.randn(2, 3, 32, 32)
    outputs = {}
    for heads in (6, 12):
        theirs = timm.create_model("vit_small_patch16_224", num_classes=0, img_size=32, num_heads=heads)
        theirs.load_state_dict(ours.state_dict())
        outputs[heads] = theirs(x)
    torch.testing.assert_close(ours(x), outputs[12], atol=1e-4, rtol=0)
    assert (ours(x) - outputs[6]).abs().max() > 0.01


def test_positions_are_sines_and_cosines_of_row_and_column():
    row, column = 2, 1
    waves = [f(place * frequency) for place in (row, column) for f in (math.sin, math.cos) for frequency in (1, 0.01)]
    positions = sine_cosine_positions(3, 8)[0]
    assert positions[1 + 3 * row + column].tolist() == pytest.approx(waves, abs=1e-6)
    assert not positions[0].any()


@pytest.mark.parametrize("optimizer", ["lars", "adamw", "muon"])
def test_a_run_follows_the_schedule_and_resumes_exactly(images, tmp_path, optimizer):
    command = ("pretrain", images, *V3, "--optimizer", optimizer, "--output-dir")
    succeed(*command, "whole")
    succeed(*command, "broken", "--max-steps", 8)
    succeed(*command, "broken")
    assert_same_run(tmp_path / "broken", tmp_path / "whole")
    peak = 0.6 * 8 / 256
    expected = [peak * step / 6 for step in range(6)] + [
        peak * (1 + math.cos(math.pi * step / 12)) / 2 for step in range(12)
    ]
    assert [row["lr"] for row in rows(tmp_path / "whole") if "lr" in row] == pytest.approx(expected)


@pytest.mark.parametrize(("processes", "optimizer"), [(1, "lars"), (2, "adamw")])
def test_a_killed_run_ends_as_an_unbroken_one(images, tmp_path, processes, optimizer):
    flags = f"--method v3 --moco-mlp-dim 32 --moco-m-cos --cos --warmup-epochs 1 --optimizer {optimizer}".split()
    kill_and_resume(images, tmp_path, processes, kills=3 if processes == 1 else 2, flags=flags)


def test_the_fast_recipe_has_no_predictor_and_its_checkpoint_serves_like_any_other(images, tmp_path):
    command = ("pretrain", images, "--config", "cifar10-fast", *TINY, "--epochs", 3, "--output-dir")
    succeed(*command, "whole")
    succeed(*command, "broken", "--max-steps", 8)
    succeed("pretrain", "--resume", "broken", "--max-steps", 18, "-p", 1)
    assert_same_run(tmp_path / "broken", tmp_path / "whole")
    parts = {name.split(".")[1] for name in load(tmp_path / "whole")["state_dict"]}
    assert parts == {"base_encoder", "momentum_encoder"}
    succeed("lincls", images, "--pretrained", "whole", *PROBE, "--cache-features", "--output-dir", "probe")
    assert summary(tmp_path / "probe")["top1"] > 50


@pytest.mark.parametrize("optimizer", ["lars", "muon"])
def test_two_processes_agree_with_one(images, tmp_path, optimizer):
    command = ("pretrain", images, *V3, "--optimizer", optimizer, "--max-steps", 6)
    for processes in (1, 2):
        succeed(*command, "--nprocs", processes, "--output-dir", processes)
    assert losses(tmp_path / "2") == pytest.approx(losses(tmp_path / "1"), rel=1e-4)


def test_a_vit_keeps_its_patch_projection_and_its_checkpoint_serves_the_probe(images, tmp_path):
    command = (
        "pretrain",
        images,
        *V3,
        "--config",
        "mocov3-vit-small",
        "-a",
        "vit_small",
        "--image-size",
        32,
        "--knn-freq",
        0,
    )
    states = []
    for steps in (0, 2):
        succeed(*command, "--output-dir", "run", "--max-steps", steps)
        states.append(load(tmp_path / "run")["state_dict"])
    same = {
        name: torch.equal(*(state[f"module.base_encoder.{name}.weight"] for state in states))
        for name in ("patch_embed.proj", "blocks.0.attn.qkv")
    }
    assert same == {"patch_embed.proj": True, "blocks.0.attn.qkv": False}
    # The keys of facebookresearch/moco-v3's ViT heads, and a file with only what that program writes.
    heads = {
        name.removeprefix("module.")
        for name in states[1]
        if name.endswith("weight") and ("r.head" in name or "predictor" in name)
    }
    assert heads == {f"{e}_encoder.head.{n}.weight" for e in ("base", "momentum") for n in (0, 1, 3, 4, 6)} | {
        f"predictor.{n}.weight" for n in (0, 1, 3)
    }
    torch.save({"epoch": 1, "arch": "vit_small", "state_dict": states[1]}, "theirs.pth.tar")
    assert weights_in(files.load("theirs.pth.tar"), {}).spec.image_size == 32
    succeed(
        "lincls",
        images,
        "--pretrained",
        "theirs.pth.tar",
        *PROBE,
        "--cache-features",
        "--lr",
        3,
        "--output-dir",
        "probe",
    )
    assert summary(tmp_path / "probe")["top1"] > 50
