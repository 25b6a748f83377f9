"""--config adapt on a ViT: its last blocks, the metric, and keeping the start. The ViT is tiny, with random weights."""

import runpy
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
import torch
from helpers import assert_same_run, finish, load, moco, refusal, save_tiny_vit, start, succeed, summary

from common.errors import Stopped
from moco import api
from moco.checkpoints import files
from moco.config.spec import EncoderSpec
from moco.demo import DATA
from moco.models.backbones import build
from moco.models.halves import Halves, is_vit
from moco.models.heads import without_head
from moco.models.metric import solve_metric
from moco.pretrain import public, settings
from moco.pretrain.refining import ending, plan, tokens

pytestmark = pytest.mark.slow

CPU = "--precision fp32 --device cpu".split()
SHORT = "--config adapt --blocks 2 -b 16 --lr 0.003 -p 1".split()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A model, and 400 images with and without labels."""
    root = tmp_path_factory.mktemp("refine")
    save_tiny_vit(root / "vit")
    with np.load(DATA) as data:
        np.savez(root / "bare.npz", x_train=data["x_train"][:400])
        np.savez(root / "labelled.npz", **{name: data[name][:400] for name in ("x_train", "y_train", "x_val", "y_val")})
    return root


def adapt(root, folder, *flags, data="bare.npz"):
    return "pretrain", root / data, *SHORT, *CPU, "--init-from", root / "vit", "--output-dir", folder, *flags


@pytest.fixture(scope="module")
def adapted(root, private_cache):
    succeed(*adapt(root, root / "run", "--steps", 30))
    return root / "run"


def embedded(weights, data, *flags):
    succeed("embed", weights, data, *CPU, "--overwrite", *flags)
    return np.load("features.npz")["features"]


def test_the_metric_is_the_float64_oracles():
    rng = np.random.default_rng(0)
    whole = rng.normal(size=(60, 12)) @ rng.normal(size=(12, 12)) + 5
    views = whole + rng.normal(size=(60, 12)) * np.linspace(0.1, 3, 12)
    noise = np.cov((views - whole).T)
    noise += 1.5 * 12 / 60 * np.trace(noise) / 12 * np.eye(12)
    signal, directions = scipy.linalg.eigh(np.cov(whole.T), noise)  # the generalised problem, in one go
    want = (whole - whole.mean(0)) @ directions * np.sqrt(signal / (signal + 4 * signal.mean()))
    got = solve_metric(torch.tensor(whole), torch.tensor(views))(torch.tensor(whole)).double().numpy()
    np.testing.assert_allclose(got @ got.T, want @ want.T, atol=1e-4)  # equal up to a rotation


@pytest.mark.parametrize(
    ("arch", "config", "size"),
    [
        ("vit_small", None, 32),
        ("timm/vit_small_patch16_dinov3", '{"depth": 3}', 32),
        ("timm/deit_tiny_distilled_patch16_224", '{"depth": 3}', 224),
        ("hf/x", '{"model_type": "clip_vision_model", "num_hidden_layers": 3, "hidden_size": 24}', 64),
        ("resnet18", None, None),
        ("timm/convnext_atto", None, None),
        ("timm/swin_tiny_patch4_window7_224", '{"embed_dim": 24}', None),
    ],
)
def test_any_vit_is_cut_in_halves_with_its_features_and_gradients_and_nothing_else_is(arch, config, size):
    spec = EncoderSpec(arch, config, image_size=size or 224)
    assert is_vit(spec) == bool(size)
    if size:
        backbone, images = without_head(build(spec, 1)).eval(), torch.randn(3, *spec.image_shape)
        halves, direction = Halves(backbone, 2, images), torch.randn(backbone(images).shape)
        ours, plain = halves.upper(halves.lower(images)), backbone(images)
        torch.testing.assert_close(ours, plain, atol=1e-4, rtol=1e-4)
        weight = [weight for weight in backbone.parameters() if weight.ndim == 2][-2]
        got, want = (torch.autograd.grad((each * direction).sum(), weight) for each in (ours, plain))
        torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-3)


def test_only_the_last_blocks_learn_and_the_metric_shrinks_what_views_change(root, adapted):
    state = load(adapted)["state_dict"]
    changed = {
        name.partition("layer.")[2][:1]
        for name, tensor in state.items()
        if name.startswith("module.student.body") and not torch.equal(tensor, state[name.replace("student", "start")])
    }
    assert changed == {"1", "2"}
    plain, metric = embedded(adapted, root / "bare.npz", "--no-metric"), embedded(adapted, root / "bare.npz")
    np.testing.assert_allclose(metric.mean(0), 0, atol=1e-3)
    cropped = [embedded(adapted, root / "bare.npz", "--centre-crop", 0.8, *flags) for flags in (["--no-metric"], [])]
    before, after = (
        (view - whole).var(0).sum() / whole.var(0).sum() for view, whole in zip(cropped, (plain, metric), strict=True)
    )
    assert after < before


def test_two_processes_give_the_same_metric_and_the_same_steps(root, adapted):
    finish(start("-m", "moco", *adapt(root, "two", "--steps", 30, "--nprocs", 2)))
    np.testing.assert_allclose(embedded("two", root / "bare.npz"), embedded(adapted, root / "bare.npz"), atol=0.02)
    succeed(*adapt(root, "alone", "--steps", 0))
    finish(start("-m", "moco", *adapt(root, "alone-two", "--steps", 0, "--nprocs", 2)))
    torch.testing.assert_close(*(load(Path(name))["metric"] for name in ("alone", "alone-two")), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("kind", ["onnx", "safetensors", "timm", "huggingface"])
@torch.no_grad()
def test_embed_the_api_and_each_export_give_the_same_features(root, adapted, kind, capsys):
    want = embedded(adapted, root / "bare.npz")[:5]
    backbone, preprocess = api.load(adapted)
    images = torch.stack([*map(preprocess, np.load(root / "bare.npz")["x_train"][:5])])
    np.testing.assert_allclose(backbone(images), want, atol=1e-3)
    np.testing.assert_allclose(api.load(adapted, patches=True)[0](images).pooled, want, atol=1e-3)
    succeed("export", adapted, "--format", kind)
    np.testing.assert_allclose(runpy.run_path("load_backbone.py")["load"]()(images), want, atol=1e-3)
    if kind != "onnx":
        file = {"safetensors": "backbone.safetensors", "timm": "backbone.pth"}.get(kind, "backbone")
        np.testing.assert_allclose(embedded(file, root / "bare.npz")[:5], want, atol=1e-3)
        next(Path().rglob("*metric.npz")).unlink()
        assert "is missing" in refusal(capsys, "embed", file, root / "bare.npz")


@pytest.mark.parametrize("flags", ["--cache-features", "--epochs 2", "--epochs 1 --finetune -b 64"])
def test_a_probe_uses_the_metric_and_predicts_as_it_scored_but_fine_tuning_has_none(root, adapted, flags):
    succeed("lincls", root / "labelled.npz", "--pretrained", adapted, *CPU, *flags.split(), "--output-dir", "probe")
    with np.load("probe/scored.npz") as scored:
        answers = api.predict("probe", root / "labelled.npz")
        assert [answers[n]["prediction"] == answers[n]["label"] for n in scored["indices"]] == scored["right"].tolist()
    again = api.lincls("probe", root / "labelled.npz", evaluate=True, precision="fp32")
    assert (again["top1"], again["knn_top1"]) == (summary(Path("probe"))["top1"], summary(Path("probe"))["knn_top1"])
    if "--finetune" in flags:
        assert load(Path("probe"))["metric"] is None
    else:
        chosen = [] if summary(Path("probe")).get("uses_metric", True) else ["--no-metric"]
        assert np.array_equal(embedded("probe", root / "bare.npz"), embedded(adapted, root / "bare.npz", *chosen))


def test_a_run_stopped_or_killed_in_any_stage_ends_as_an_unbroken_one(root, adapted, monkeypatch, capsys):
    command = adapt(root, "run", "--steps", 30, "--save-minutes", 0)

    def stop(*args):
        raise Stopped(signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(tokens, "run_on", stop)
        assert moco(*command) == 128 + signal.SIGTERM
    program = """
import os, sys
from moco import cli
from moco.pretrain.refining import ending, task

step = task.Refining.step
if sys.argv.pop(1) == "steps":
    task.Refining.step = lambda its, batch, n: os.kill(os.getpid(), 9) if n == 13 else step(its, batch, n)
ending.solve_metric = lambda *args: os.kill(os.getpid(), 9)
cli.main(sys.argv[1:])
"""
    for stage, step in (("steps", 13), ("metric", 30)):
        finish(start("-c", program, stage, *command), status=-signal.SIGKILL)
        assert load(Path("run"))["step"] == step
    embedded("run", root / "bare.npz")
    assert "is unfinished" in capsys.readouterr().err
    succeed("pretrain", "--resume", "run")
    assert_same_run(Path("run"), adapted)
    torch.testing.assert_close(load(Path("run"))["metric"], load(adapted)["metric"], rtol=0, atol=0)


def test_fresh_views_train_and_resume_exactly(root):
    succeed(*adapt(root, "whole", "--steps", 6, "--stored-views", 0, "--no-metric"))
    for limit in (["--max-steps", 3], []):
        succeed(*adapt(root, "broken", "--steps", 6, "--stored-views", 0, "--no-metric", *limit))
    assert_same_run(Path("broken"), Path("whole"))
    assert load(Path("whole"))["metric"] is None


@pytest.mark.parametrize(
    ("rows", "flags", "why"),
    [
        (range(30), [], "and 30 were found"),
        ([7] * 2000, [], "and 1 w"),
        (range(400), ["--crop-min", 0.99, "--colour-strength", 0], "they know such images well"),
    ],
)
def test_where_nothing_is_to_gain_it_keeps_the_start_and_says_why(root, rows, flags, why, capsys):
    images = np.load(root / "bare.npz")["x_train"][list(rows)]
    np.savez("d.npz", x_train=np.maximum(images, images[:, :, ::-1]))  # so that a flip changes nothing
    command = (*adapt(root, "run", *flags, data=Path("d.npz").absolute()), "--image-size", 28, "--view-size", 28)
    succeed(*command)
    last_line = capsys.readouterr().out.splitlines()[-1]
    assert "The backbone is as it was" in last_line and why in last_line
    assert np.array_equal(
        embedded("run", "d.npz"), embedded(root / "vit", "d.npz", "--fit", "squash", "--resample", "bilinear")
    )
    succeed(*command)
    succeed("report", "run")
    assert why in Path("report.html").read_text()
    succeed(*command, "--train-anyway", "--output-dir", "anyway", "--max-steps", 2)
    assert summary(Path("anyway"))["step"] == 2


def test_with_labels_it_keeps_the_best_and_never_asks_those_that_score(root, monkeypatch):
    with np.load(root / "labelled.npz") as data:
        np.savez("other.npz", **dict(data) | {"y_val": np.roll(data["y_val"], 1)})
    ruin = ("--steps", 20, "--lr", 3)
    succeed(*adapt(root, "run", *ruin, data="labelled.npz"))
    succeed(*adapt(root, "other", *ruin, data=Path("other.npz").absolute()))
    scores, kept = (summary(Path("run"))[name] for name in ("few_label_scores", "kept"))
    assert scores == summary(Path("other"))["few_label_scores"]
    assert kept != ending.THE_WHOLE and scores[kept] == max(scores.values()) > scores[ending.THE_WHOLE]
    start_features = embedded(root / "vit", root / "bare.npz", "--fit", "squash", "--resample", "bilinear")
    assert np.array_equal(embedded("run", root / "bare.npz", "--no-metric"), start_features)


@pytest.mark.parametrize(("seconds", "trains"), [(90, False), (400, True)])
def test_time_is_kept_and_the_recorded_plan_repeats_the_run(root, monkeypatch, capsys, seconds, trains):
    """By a clock that only the network advances, as on a slow CPU, and a third slower than it was measured."""
    clock, lower, upper = [time.time()], Halves.lower, Halves.upper

    def spending(function, share):
        def slow(halves, x):
            passes = 3 if torch.is_grad_enabled() else 1
            clock[0] += 0.08 * share * len(x) * passes * (halves.blank.shape[2] / 28) ** 2
            return function(halves, x)

        return slow

    monkeypatch.setattr(time, "time", lambda: clock[0])
    monkeypatch.setattr(Halves, "lower", spending(lower, 0.5))
    monkeypatch.setattr(Halves, "upper", spending(upper, 0.5))
    monkeypatch.setattr(plan, "seconds_an_image", lambda *args: 0.06)
    np.savez("d.npz", x_train=np.load(DATA)["x_train"][:3000])
    command = (*adapt(root, "run", "--train-anyway", data=Path("d.npz").absolute()), "--time")
    assert "give at least" in refusal(capsys, *command, "20s")
    began = clock[0] = time.time_ns() / 1e9  # a command begins by the real clock
    succeed(*command, f"{seconds}s")
    assert 0.9 * seconds <= clock[0] - began <= seconds
    assert (summary(Path("run"))["step"] >= 100) == trains
    assert ("no room for 100 steps" in capsys.readouterr().out) != trains
    succeed("pretrain", "--config", "run/config.yaml", "--output-dir", "again")
    for part in ("state_dict", "metric"):
        torch.testing.assert_close(load(Path("again"))[part], load(Path("run"))[part], rtol=0, atol=0)


def test_a_teacher_teaches_with_its_metric(root, adapted):
    command = ("pretrain", root / "bare.npz", "--config", "adapt", "-a", "convnet", "--teacher", adapted, "--steps", 1)
    for flags in (["--output-dir", "with"], ["--output-dir", "without", "--no-metric"]):
        succeed(*command, *CPU, "--knn-freq", 0, *flags)
    assert summary(Path("with"))["loss"] != summary(Path("without"))["loss"]
    assert load(Path("with"))["metric"] is None


def test_a_bare_adapt_starts_from_dinov2_but_goes_on_with_a_run_that_distils(root, images, pretrained, monkeypatch):
    load_weights, local = (
        settings.load_weights,
        {"timm/resnet18.a1_in1k": pretrained, "facebook/dinov2-small": root / "vit"},
    )
    monkeypatch.setattr(settings, "load_weights", lambda name, *rest: load_weights(str(local.get(name, name)), *rest))
    command = ("pretrain", images, "--config", "adapt", "--epochs", 2, *CPU)
    with monkeypatch.context() as patch:  # as 1b3973b chose
        patch.setattr(public, "adapting", lambda bare, loaded, **_: loaded(public._for_distilling(bare.given)))
        succeed(*command, "--max-steps", 1)
    succeed(*command)
    (folder,) = Path("runs").iterdir()
    assert (files.peek(folder).settings["method"], summary(folder)["restarts"]) == ("adapt", 1)
    shutil.rmtree(folder)
    succeed(*command, "--teacher", "facebook/dinov2-small", "--max-steps", 1)
    succeed(*command, "--max-steps", 1)
    assert sorted(files.peek(folder).settings["method"] for folder in Path("runs").iterdir()) == ["adapt", "refine"]
