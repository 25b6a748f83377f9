"""--config adapt, Hugging Face models, --time, and whether a run was worth it. Nothing is downloaded."""

import copy
import json
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from helpers import PROBE, TINY, assert_same_run, finish, load, refusal, rows, start, succeed, summary
from scipy.stats import binom
from timm.layers import resample_abs_pos_embed

from moco.demo import DATA
from moco.evaluate.comparison import paired_gain
from moco.evaluate.result import Result
from moco.evaluate.verdict import START, TEACHER, against_start
from moco.models.transformers import ImageFeatures
from moco.pretrain import budget, public, settings

_SMALL = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8, "image_size": 28}


def save_model(folder):
    torch.manual_seed(0)
    model = transformers.Dinov2Model(transformers.Dinov2Config(**_SMALL, patch_size=14)).eval()
    model.save_pretrained(folder)
    sizes = {"size": {"shortest_edge": 32}, "crop_size": {"height": 28, "width": 28}, "do_center_crop": True}
    values = {"image_processor_type": "BitImageProcessor", "image_mean": [0.1, 0.2, 0.3], "image_std": [0.5] * 3}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(sizes | values | {"resample": 2}))
    return model


def test_far_below_its_size_a_vit_has_timms_smoothed_positions():
    model = transformers.Dinov2Model(transformers.Dinov2Config(**_SMALL | {"image_size": 98}, patch_size=7)).eval()
    small, images = copy.deepcopy(model), torch.randn(2, 3, 21, 21)
    small.embeddings.position_embeddings.data = resample_abs_pos_embed(model.embeddings.position_embeddings, [3, 3])
    torch.testing.assert_close(ImageFeatures(model)(images), small(images).pooler_output)
    assert not torch.allclose(ImageFeatures(model)(images), model(images).pooler_output, atol=1e-3)


def test_it_serves_wherever_weights_are_asked_for(images, pretrained, tmp_path):
    save_model("model")
    succeed("knn", "model", images)
    succeed("lincls", "--pretrained", pretrained, *PROBE, "--baselines", "model", "--output-dir", "probe")
    assert "model" in summary(tmp_path / "probe")["baselines"]
    succeed("pretrain", images, "--config", "auto", "--init-from", "model", "--max-steps", 1, "--output-dir", "run")
    succeed("embed", "run", "-o", "features.npz")
    assert np.load("features.npz")["features"].shape == (63, 24)


def test_a_repositorys_code_never_runs(images, tmp_path, capsys):
    save_model("model")
    Path("model/code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"model_type": "unheard-of", "auto_map": {"AutoConfig": "code.Config", "AutoModel": "code.Model"}}
    Path("model/config.json").write_text(json.dumps(own))
    assert "can't get model" in refusal(capsys, "knn", "model", images)
    assert not (tmp_path / "ran").exists()


def test_adapt_says_what_it_downloads_and_derives_a_safe_recipe(images, pretrained, tmp_path, monkeypatch, capsys):
    save_model("model")
    load_weights, local = settings.load_weights, {"timm/resnet18.a1_in1k": pretrained, "facebook/dinov2-small": "model"}
    monkeypatch.setitem(public._STUDENTS, "convnet", "timm/resnet18.a1_in1k")
    monkeypatch.setattr(settings, "load_weights", lambda name, *rest: load_weights(str(local.get(name, name)), *rest))
    command = ("pretrain", images, "--config", "adapt", "-a", "convnet", "--epochs", 2, "--device", "cpu")
    succeed(*command, "--max-steps", 1)
    log = capsys.readouterr()
    assert [name for name in local if f"{name}: " not in log.out] == []
    assert log.out.count("downloaded on first use") == 2
    assert not log.err
    succeed(*command)
    (folder,) = (tmp_path / "runs").iterdir()
    stored = load(folder)["settings"]
    assert (stored["freeze_bn"], stored["optimizer"], stored["image_size"]) == (True, "adamw", 16)
    assert "the teacher (28 px)" in "".join(capsys.readouterr().out.splitlines()[-4:])
    succeed("pretrain", "--config", folder / "config.yaml", "--output-dir", folder, "--device", "cpu")
    succeed(*command, "--teacher", "none", "--max-steps", 0, "--output-dir", "alone")
    assert (load(tmp_path / "alone")["settings"]["teacher"], load(tmp_path / "alone")["settings"]["contrast"]) == (
        "",
        1,
    )


def test_offline_adapt_names_the_ways_on(images, tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    last_line = finish(start("-m", "moco", "pretrain", images, "--config", "adapt", env=offline), 2).splitlines()[-1]
    assert "--config auto" in last_line and "local folder" in last_line


def a_clock_that_steps_advance(monkeypatch, seconds_of):
    clock, step = [time.time()], budget.Pretraining.step

    def slow_step(task, batch, number):
        clock[0] += seconds_of(number)
        return step(task, batch, number)

    monkeypatch.setattr(time, "time", lambda: clock[0])
    monkeypatch.setattr(budget.Pretraining, "step", slow_step)
    return clock


def test_a_run_that_falls_behind_ends_in_time_and_its_recorded_plan_repeats_it(images, pretrained, monkeypatch, capsys):
    clock = a_clock_that_steps_advance(monkeypatch, lambda step: 3 if 15 <= step < 30 else 1)
    command, began = ("pretrain", images, *TINY[:8], "--init-from", pretrained, "--time", "100s"), clock[0]
    succeed(*command, "--precision", "fp32", "--output-dir", "timed")
    assert 85 <= clock[0] - began <= 100
    assert "--epochs" not in capsys.readouterr().out
    assert load(Path("timed"))["settings"]["earlier_steps"]
    lrs = [row["lr"] for row in rows(Path("timed")) if "lr" in row]
    assert lrs[-1] < 0.01 * max(lrs), "the cosine still runs to its end"
    for limit in (["--max-steps", 22], []):
        succeed("pretrain", "--config", "timed/config.yaml", "--output-dir", "again", *limit)
    assert_same_run(Path("again"), Path("timed"))


def test_too_short_a_time_is_refused_with_one_that_does(images, pretrained, monkeypatch, capsys):
    clock = a_clock_that_steps_advance(monkeypatch, lambda step: 10)
    command = ("pretrain", images, *TINY, "--init-from", pretrained, "--output-dir", "run", "--time")
    least = refusal(capsys, *command, "50s").rpartition("give at least ")[2]
    clock[0] = time.time_ns() / 1e9  # a command begins by the real clock
    succeed(*command, least)


def test_the_heads_warm_up_takes_at_most_a_fifth_and_a_pause_in_it_says_so(images, pretrained, capsys):
    command = ("pretrain", images, *TINY, "--init-from", pretrained, "--steps", 10, "--output-dir", "run")
    succeed(*command, "--head-warmup", 20, "--max-steps", 2)
    assert "as they were, since it paused in the heads' warm-up" in capsys.readouterr().out
    succeed(*command, "--head-warmup", 20)
    assert "as they were" not in capsys.readouterr().out
    assert [row["lr"] > 0 for row in rows(Path("run")) if "lr" in row] == [False] * 2 + [True] * 8


def test_time_fixes_a_step_count_which_an_unbroken_run_repeats(images, pretrained, tmp_path, monkeypatch):
    clock = a_clock_that_steps_advance(monkeypatch, lambda step: 1)
    command, began = ("pretrain", images, *TINY, "--cos", "--init-from", pretrained, "--output-dir"), clock[0]
    succeed(*command, "timed", "--time", "0.5m", "--max-steps", 7)
    succeed(*command, "timed", "--time", "0.5m")
    steps = load(tmp_path / "timed")["settings"]["steps"]
    assert 25 <= clock[0] - began <= 30
    assert (summary(tmp_path / "timed")["finished"], summary(tmp_path / "timed")["step"]) == (True, steps)
    assert steps % 6, "it should end within an epoch"
    succeed(*command, "counted", "--steps", steps)
    torch.testing.assert_close(*(load(tmp_path / run)["state_dict"] for run in ("timed", "counted")), rtol=0, atol=0)
    succeed(*command, "broken", "--steps", steps, "--max-steps", 8)
    succeed(*command, "broken", "--steps", steps)
    assert_same_run(tmp_path / "broken", tmp_path / "counted")


def test_a_teacher_that_is_too_slow_for_the_time_sees_a_sample(images, pretrained, tmp_path, monkeypatch, capsys):
    a_clock_that_steps_advance(monkeypatch, lambda step: 1)
    monkeypatch.setenv("MOCO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("moco.pretrain.teacher.seconds_an_image", lambda *args: 1.2)
    command = ("pretrain", images, *TINY, "--teacher", pretrained, "--time", "60s", "--output-dir", "run")
    succeed(*command, "--max-steps", 1)
    assert "time for 20 of the 48 images" in capsys.readouterr().out
    monkeypatch.setattr("moco.pretrain.teacher.seconds_an_image", None)
    succeed(*command)
    assert (summary(tmp_path / "run")["images"], summary(tmp_path / "run")["finished"]) == (20, True)


def test_time_needs_a_unit_and_a_dry_run_estimates(images, capsys):
    assert "such as 90s" in refusal(capsys, "pretrain", images, *TINY, "--time", 10)
    succeed("pretrain", images, *TINY, "--dry-run")
    assert "estimate   roughly 00:0" in capsys.readouterr().out


@pytest.mark.slow
def test_a_run_that_lost_is_called_worse_however_short_and_one_that_gained_is_not(tmp_path, capsys):
    command = ("pretrain", DATA, "--config", "demo", "--knn-freq", 0, "--output-dir")
    succeed(*command, "start", "--max-steps", 0)
    succeed(*command, "gained", "--init-from", "start", "--epochs", 8)
    assert "Better than the starting weights (28 px)" in capsys.readouterr().out
    succeed(*command, "lost", "--init-from", "gained", "--lr", 300, "--max-steps", 3)
    worse, advice = capsys.readouterr().out.splitlines()[-2:]
    assert worse.startswith("Worse than the starting weights (28 px): -")
    assert advice == "Use the starting weights instead: moco embed gained/last.pth.tar DATA --image-size 28"
    succeed("report", "lost")
    page = Path("report.html").read_text()
    assert page.index('class="verdict bad"') < page.index(worse) < page.index("Was it worth it?") < page.index("Curves")


def test_the_report_opens_with_the_curves_and_folds_health_away(pretrained):
    succeed("report", pretrained)
    page = Path("report.html").read_text()
    assert page.index("<details open><summary><h2>Curves") < page.index("<details><summary><h2>Health")


def test_without_labels_it_says_what_it_cant_know(images, pretrained, capsys):
    succeed("pretrain", images / "train/trouser", *TINY, "--init-from", pretrained, "--max-steps", 1)
    assert capsys.readouterr().out.splitlines()[-1].startswith("Without labels, there is no telling")


def test_a_better_teacher_is_named_with_its_cost():
    def rival(name, gain, ms):
        return {
            "name": name,
            "weights": "a b",
            "size": 9,
            "top1": 50,
            "ms_an_image": ms,
            "gain": gain,
            "gain_interval": [gain - 1, gain + 1],
        }

    verdict = against_start(
        Result.of({"comparison": {"ms_an_image": 1, "rivals": [rival(START, 5, 1), rival(TEACHER, -9, 20)]}}), "run"
    )
    assert verdict.mood == ""
    assert verdict.lines[1].endswith("An image takes 20 ms with that, and 1 with this run.")
    assert verdict.lines[2] == "Unless speed matters, use the teacher instead: moco embed 'a b' DATA --image-size 9"


@pytest.mark.parametrize("count", [30, 1000])
def test_the_paired_interval_covers_the_true_gain_95_times_in_100(count):
    rng = np.random.default_rng(0)
    outcomes = rng.choice(4, (2000, count), p=[0.6, 0.15, 0.05, 0.2])  # both right, only ours, only theirs, neither
    intervals = np.array([paired_gain(row < 2, row % 2 == 0)["gain_interval"] for row in outcomes])
    covered = ((intervals[:, 0] <= 10) & (intervals[:, 1] >= 10)).sum()
    assert binom.ppf(0.001, 2000, 0.95) <= covered <= 0.98 * 2000


def test_a_probe_or_an_export_of_an_unfinished_run_says_so(pretrained, capsys):
    for weights, is_unfinished in ((pretrained / "checkpoint_0000.pth.tar", True), (pretrained, False)):
        succeed("export", weights, "--format", "safetensors")
        succeed("lincls", "--pretrained", weights, *PROBE, "--dry-run")
        assert capsys.readouterr().err.count("is unfinished: it was saved after 1 of 2 epochs") == 2 * is_unfinished
