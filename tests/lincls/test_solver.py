"""The solved probe, and what comes of a probe: predictions, exports and mistakes."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import PROBE, ROOT, fashion, finish, load, refusal, start, succeed, summary, table, write_folder
from PIL import Image
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

from moco import api
from moco.engine.run import Run
from moco.evaluate import scores
from moco.evaluate.logistic import Problem
from moco.lincls import heads
from moco.lincls.task import Probing

RNG = np.random.default_rng(0)


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    """labeled/ beside unlabeled/, and one trouser among the T-shirts."""
    groups, root = fashion(3, 20, 6), tmp_path_factory.mktemp("few") / "data"
    write_folder(root, {("labeled", name): images for (split, name), images in groups.items() if split == "train"})
    write_folder(root, {("unlabeled", ""): np.concatenate([groups["val", name] for name in ("T-shirt", "trouser")])})
    (root / "labeled/trouser/003.png").rename(root / "labeled/T-shirt/wrong.png")
    return root


@pytest.fixture(scope="module")
def solved(few, pretrained):
    succeed(
        "lincls",
        few,
        "--pretrained",
        pretrained,
        "--cache-features",
        "--precision",
        "fp32",
        "--output-dir",
        few.parent / "probe",
    )
    return few.parent / "probe"


@pytest.mark.parametrize("tags", [False, True])
def test_each_fit_is_scikit_learns_on_its_own_rows(tags):
    x = RNG.normal(size=(120, 9)) * np.geomspace(0.1, 3, 9) + 5
    y = x[:, -3:] + RNG.normal(size=(120, 3)) * 2
    y, members = y > 5 if tags else y.argmax(1), RNG.random((120, 2)) < 0.7
    problem = Problem(torch.from_numpy(x).float(), torch.from_numpy(y), 3, standardise=False)
    *_, got = problem.path(torch.from_numpy(members), [30, 3])
    for fit, rows in enumerate(members.T):
        oracle = LogisticRegression(C=1 / (3 * x.var(0).mean()), tol=1e-9, max_iter=9999)
        if tags:
            want = np.stack([oracle.fit(x[rows], tag[rows]).predict_proba(x)[:, 1] for tag in y.T], 1)
        else:
            want = oracle.fit(x[rows], y[rows]).predict_proba(x)
        np.testing.assert_allclose(
            scores.probabilities(got.logits(torch.from_numpy(x), fit), tags=tags), want, atol=0.01
        )


def test_scores_of_tags_match_scikit_learn():
    tags = RNG.random((200, 4)) < 0.3
    logits = (tags + RNG.normal(size=tags.shape)).round(1)
    got = scores.accuracies(torch.from_numpy(logits), torch.from_numpy(tags), 4)
    assert got["mean_ap"] == pytest.approx(100 * metrics.average_precision_score(tags, logits))
    assert got["auc"] == pytest.approx(100 * metrics.roc_auc_score(tags, logits))


def test_calibration_finds_the_factor_that_drew_the_labels():
    logits = torch.from_numpy(RNG.normal(size=(4000, 5)))
    labels = torch.multinomial((2.5 * logits).softmax(1), 1, generator=torch.Generator().manual_seed(0))[:, 0]
    assert scores.fit_temperature(logits, labels) == pytest.approx(1 / 2.5, rel=0.07)


def test_a_small_set_is_scored_whole_and_leaves_one_checkpoint(solved, few, pretrained, capsys):
    result = summary(solved)
    assert (result["solver"], result["folds"], result["val_images"]) == ("logistic", 5, 60)
    assert list(result["top1_by_labels_a_class"]) == ["1", "2", "5", "10"]
    assert result["top1"] > max(70, result["top1_by_labels_a_class"]["1"])
    assert len({path.stat().st_ino for path in solved.glob("*.pth.tar")}) == 1
    doubtful = [row["path"] for row in table(solved / "mistakes.csv") if row["kind"] == "doubtful label"]
    assert "labeled/T-shirt/wrong.png" in doubtful[:2]
    succeed("report", solved)
    assert "The likeliest wrong labels" in Path("report.html").read_text()
    succeed("lincls", few, "--pretrained", pretrained, "--cache-features", "--output-dir", solved)
    assert "this run is finished" in capsys.readouterr().out


def test_two_ranks_solve_alike(solved, few, pretrained):
    flags = ("--cache-features", "--precision", "fp32", "--device", "cpu", "--nprocs", 2)
    succeed("lincls", few, "--pretrained", pretrained, *flags, "--output-dir", "two")
    assert summary(Path("two"))["top1"] == pytest.approx(summary(solved)["top1"], abs=4)


def test_predictions_have_a_row_for_every_file(solved, few, capsys):
    shutil.copytree(few / "unlabeled", "new")
    Path("new/004.png").write_text("<html>")
    succeed("predict", solved, "new", "-b", 5)
    rows = table("predictions.csv")
    assert [row["path"] for row in rows] == [f"{number:03d}.png" for number in range(12)]
    assert ("web page" in rows[4]["error"], rows[4]["prediction"]) == (True, "")
    del rows[4]
    assert sum(row["prediction"] == ("T-shirt" if row["path"] < "006" else "trouser") for row in rows) >= 9
    for row in rows:
        assert sum(float(row[name]) for name in row if name.endswith("confidence")) == pytest.approx(1, abs=1e-4)

    (one, other) = api.predict(solved, ["new/000.png", "new/011.png"])
    assert (one["confidence"], other["prediction"]) == (
        pytest.approx(float(rows[0]["confidence"]), abs=1e-4),
        rows[-1]["prediction"],
    )
    succeed("predict", solved, few, "--least-sure", 3)
    everything = sorted(api.predict(solved, few / "unlabeled"), key=lambda row: row["confidence"])
    assert [row["path"] for row in table("predictions.csv")] == [f"unlabeled/{row['path']}" for row in everything[:3]]
    assert "there is no classifier" in refusal(capsys, "predict", "random", "new")


@pytest.mark.slow
def test_the_documented_script_gives_predicts_answers(solved, few, capsys):
    succeed("export", solved, "--format", "safetensors")
    assert "the probe's head was left out" in capsys.readouterr().out
    succeed("export", solved, "--classifier")
    Image.open(few / "unlabeled/000.png").resize((90, 61)).save("wide.jpg")
    paths = ["wide.jpg", *map(str, sorted(few.glob("unlabeled/*")))]
    lines = finish(start(ROOT / "docs/examples/classify.py", "classifier.onnx", *paths)).splitlines()[-len(paths) :]
    for line, row in zip(lines, api.predict(solved, paths), strict=True):
        assert (line.split("\t")[1], float(line.split("\t")[2])) == (
            row["prediction"],
            pytest.approx(row["confidence"], abs=0.02),
        )


@pytest.mark.parametrize("flags", [["--cache-features"], ["--epochs", 8, "-b", 10]])
def test_tags_get_one_output_each(images, pretrained, flags):
    names = {"T-shirt": "top", "trouser": "long", "pullover": "long|top"}
    lines = [f"{path},{names[path.parent.name]},{path.parent.parent.name}\n" for path in sorted(images.rglob("*.png"))]
    Path("tags.csv").write_text("path,labels,split\n" + "".join(lines))
    succeed("lincls", "tags.csv", "--pretrained", pretrained, *flags, "--baselines", "random", "--output-dir", "probe")
    result = summary(Path("probe"))
    assert (list(result["per_tag"]), result["top1"], result["auc"] > 80) == (["long", "top"], None, True)
    assert result["baselines"]["random"]["gain"] == pytest.approx(
        result["mean_ap"] - result["baselines"]["random"]["mean_ap"]
    )
    assert {"chance of long", "chance of top"} <= api.predict("probe", images / "val")[0].keys()
    succeed("lincls", "--resume", "probe", "-e", "--output-dir", "again")
    assert summary(Path("again"))["mean_ap"] == pytest.approx(result["mean_ap"], abs=2)
    succeed("report", "probe")


def test_a_probe_with_baselines_is_extended_and_compared_in_pairs(pretrained):
    succeed("lincls", "--pretrained", pretrained, *PROBE, "--baselines", "random", "--output-dir", "run")
    succeed("lincls", "--resume", "run", "--epochs", 3, "--baselines", "random")
    ours, theirs = summary(Path("run")), summary(Path("run/baselines/random"))
    assert (ours["epoch"], theirs["epoch"]) == (3, 3)
    assert ours["baselines"]["random"]["gain"] == pytest.approx(ours["top1"] - theirs["top1"])


def test_epochs_that_are_shorter_than_a_save_are_not_all_saved(pretrained, monkeypatch):
    saves, save = [], Run.save
    monkeypatch.setattr(Run, "save", lambda run, *args: saves.append(run.state.step) or save(run, *args))
    monkeypatch.setattr("moco.engine.loop._SHARE_FOR_SAVING", 1e-9)
    succeed("lincls", "--pretrained", pretrained, "--cache-features", "--epochs", 30, "--output-dir", "run")
    assert set(saves) == {1, 30}
    best = load(Path("run/model_best.pth.tar"))
    assert (
        float(best["best_acc1"])
        == pytest.approx(summary(Path("run"))["best_top1"])
        == best["progress"]["results"]["top1"]
    )


def test_a_sweep_of_many_classes_is_bounded_says_so_and_resumes(pretrained, monkeypatch, capsys):
    assert len(heads.lrs_that_fit(torch.nn.Linear(512, 10_000), rows=2)) == 3
    command = ("lincls", "--pretrained", pretrained, *PROBE, "--output-dir", "run")
    with monkeypatch.context() as patch:
        patch.setattr(heads, "_MOST_WEIGHTS", 3 * 2 * 3 * 128)
        succeed(*command, "--max-steps", 2)
    succeed(*command)
    assert capsys.readouterr().out.count("the learning rates are only 0.003") == 2


def test_a_fine_tuning_that_still_rises_says_so(pretrained, monkeypatch, capsys):
    command, accuracies, evaluate = (
        ("lincls", "--pretrained", pretrained, *PROBE, "--finetune"),
        scores.accuracies,
        Probing.evaluate,
    )
    for slope in (0, 10):

        def with_known_scores(task, slope=slope, **settings):
            monkeypatch.setattr(
                scores, "accuracies", lambda *args: accuracies(*args) | {"top1": slope * task.run.epoch}
            )
            return evaluate(task, **settings)

        monkeypatch.setattr(Probing, "evaluate", with_known_scores)
        succeed(*command, "--seed", slope)
        assert ("still rising" in capsys.readouterr().err) == bool(slope)


def test_neighbours_of_ones_own_photo(pretrained, images):
    succeed("neighbours", pretrained, "--query", images / "train/trouser/002.png", "-k", 2)
    pixels = np.asarray(Image.open("neighbours.png"))
    assert np.array_equal(pixels[6:118, 6:118], pixels[6:118, 124:236])
