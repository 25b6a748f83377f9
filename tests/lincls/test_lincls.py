"""The linear probe."""

import shutil

import numpy as np
import pytest
import torch
import torchvision
from helpers import (
    PROBE,
    SHARED,
    assert_same_run,
    fashion,
    load,
    losses,
    needs_shared,
    refusal,
    rows,
    succeed,
    summary,
    write_folder,
)
from sklearn import metrics
from sklearn.neighbors import KNeighborsClassifier
from torchvision import transforms

from moco.evaluate import scores
from moco.evaluate.features import Features
from moco.evaluate.knn import knn_top1
from moco.lincls import heads
from moco.lincls.task import Probing
from moco.models.backbones import ConvNet
from moco.samples.layouts import read_samples


@pytest.fixture(scope="module")
def seven(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("data") / "seven", fashion(7, 9, 7))


@pytest.fixture(scope="module")
def probed(pretrained, seven, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "probe"
    succeed("lincls", seven, "--pretrained", pretrained, *PROBE, "--output-dir", folder)
    return folder


def scored_with_torchvision(network, state, data, resize, size):
    network.load_state_dict({name.removeprefix("module."): value for name, value in state.items()})
    steps = [
        transforms.Resize(resize),
        transforms.CenterCrop(size),
        transforms.ToTensor(),
        transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
    images, labels = zip(*torchvision.datasets.ImageFolder(data / "val", transforms.Compose(steps)), strict=True)
    with torch.no_grad():
        return network.eval()(torch.stack(images)), torch.tensor(labels)


def test_scores_are_those_of_the_saved_network_on_a_frozen_backbone(probed, pretrained, seven):
    state, result = load(probed / "checkpoint.pth.tar")["state_dict"], summary(probed)
    logits, labels = scored_with_torchvision(ConvNet(7), state, seven, 18, 16)
    assert result["top1"] == pytest.approx(100 * metrics.accuracy_score(labels, logits.argmax(1)))
    assert result["top5"] == pytest.approx(100 * metrics.top_k_accuracy_score(labels, logits, k=5))
    assert (result["classes"], result["val_images"]) == (7, 49)
    encoder = load(pretrained)["state_dict"]
    assert all(
        torch.equal(value, encoder[name.replace("module.", "module.encoder_q.")])
        for name, value in state.items()
        if ".fc." not in name
    )
    best = max(row["top1"] for row in rows(probed) if "top1" in row)
    assert float(load(probed / "model_best.pth.tar")["best_acc1"]) == pytest.approx(best)


def test_the_data_comes_from_the_checkpoint_and_few_classes_get_no_top5(pretrained, tmp_path, capsys):
    succeed("lincls", "--pretrained", pretrained / "checkpoint_0001.pth.tar", *PROBE)
    (folder,) = (tmp_path / "runs").iterdir()
    assert (summary(folder)["classes"], summary(folder)["top5"]) == (3, None)
    assert "top-5" not in capsys.readouterr().out
    succeed("lincls", "--pretrained", pretrained / "checkpoint_0001.pth.tar", *PROBE, "-e")
    assert f"top-1 {summary(folder)['top1']:.2f}" in capsys.readouterr().out


def test_two_ranks_count_each_image_once_and_agree_with_one(probed, pretrained, seven, tmp_path):
    succeed("lincls", seven, "--pretrained", pretrained, *PROBE, "--nprocs", 2, "--output-dir", "two")
    assert losses(tmp_path / "two") == pytest.approx(losses(probed), rel=1e-3)
    for name in ("val_images", "top1", "top5", "knn_top1", "confusion", "lr"):
        assert summary(tmp_path / "two")[name] == summary(probed)[name]


@pytest.mark.parametrize("flags", ["", "--lr 1 --cache-features", "--lr 0.1 --standardise", "--finetune"])
def test_a_probe_resumes_exactly_at_any_step(pretrained, seven, tmp_path, flags):
    command = ("lincls", seven, "--pretrained", pretrained, *PROBE, *flags.split(), "--output-dir")
    succeed(*command, "whole")
    for steps in (3, 7, 9):
        succeed(*command, "broken", "--max-steps", steps)
    succeed("lincls", "--resume", "broken", "--device", "cpu")
    assert_same_run(tmp_path / "broken", tmp_path / "whole")
    before, after = (
        load(pretrained)["state_dict"]["module.encoder_q.features.0.weight"],
        load(tmp_path / "whole")["state_dict"]["module.features.0.weight"],
    )
    assert torch.equal(before, after) == (flags != "--finetune")


def test_fine_tuning_never_shows_batch_norm_any_padding(pretrained, seven, monkeypatch):
    seen, step = [], Probing.step
    monkeypatch.setattr(Probing, "step", lambda self, batch, n: seen.extend(batch.indices) or step(self, batch, n))
    succeed("lincls", seven, "--pretrained", pretrained, *PROBE, "--finetune")
    assert (len(seen), min(seen)) == (2 * 60, 0)


def test_the_swept_head_is_the_one_its_rate_alone_would_train(probed, pretrained, seven, tmp_path):
    rate = ["--lr", summary(probed)["lr"]] + ["--standardise"] * summary(probed)["standardised"]
    succeed("lincls", seven, "--pretrained", pretrained, *PROBE, *rate, "--output-dir", "one")
    torch.testing.assert_close(load(tmp_path / "one")["state_dict"], load(probed)["state_dict"], atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(
        load(tmp_path / "one")["optimizer"]["state"], load(probed)["optimizer"]["state"], atol=1e-3, rtol=1e-3
    )


def test_the_choice_of_rate_never_sees_validation_labels(probed, pretrained, seven, tmp_path):
    shutil.copytree(seven, "swapped")
    for old, new in (("coat", "x"), ("sandal", "coat"), ("x", "sandal")):
        (tmp_path / "swapped/val" / old).rename(tmp_path / "swapped/val" / new)
    succeed("lincls", "swapped", "--pretrained", pretrained, *PROBE, "--output-dir", "run")
    for name in ("lr", "held_out_error_by_rate"):
        assert summary(tmp_path / "run")[name] == summary(probed)[name]


def test_choosing_heads_never_train_on_held_out_images():
    labels = np.repeat(np.arange(4, dtype=np.int32), 500)
    subsets = heads.Subsets.of(np.arange(2000), labels, sweep=True)
    assert subsets.membership.sum(0).tolist() == [2000, 1800, 20, 200]
    assert subsets.membership[subsets.held_out].any(0).tolist() == [True, False, False, False]
    assert np.bincount(labels[subsets.held_out]).tolist() == [50] * 4


@pytest.mark.parametrize(
    ("width", "classes", "images", "rows"), [(512, 10, 50_000, 4), (2048, 1000, 1_281_167, 1), (2048, 1000, 20_000, 2)]
)
def test_a_large_sweep_drops_rows(width, classes, images, rows):
    assert heads.rows_that_fit(torch.nn.Linear(width, classes), images) == rows


@pytest.mark.parametrize("rows", [1, 2])
def test_a_sweep_with_fewer_rows_chooses_alike_says_so_and_keeps_them(
    probed, pretrained, seven, tmp_path, capsys, rows
):
    command = ("lincls", seven, "--pretrained", pretrained, *PROBE, "--output-dir", "run")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("moco.lincls.task.rows_that_fit", lambda head, images: rows)
        succeed(*command, "--max-steps", 3)
    succeed(*command)
    log, result = capsys.readouterr().out, summary(tmp_path / "run")
    assert log.count("no figures for 1% and 10% of the labels") == 2
    assert ("leaves out the held-out images" in log) == (rows == 1)
    assert len(load(tmp_path / "run")["sweep"]["heads"][0]) == 7 * rows
    assert result["few_label_top1"] == {}
    assert result["held_out_error_by_rate"] == pytest.approx(summary(probed)["held_out_error_by_rate"], abs=0.01)


def test_a_best_rate_at_the_edge_draws_a_warning(pretrained, monkeypatch, capsys):
    monkeypatch.setattr(Probing, "_held_out_errors", lambda self, row: list(range(14, 0, -1)))
    succeed("lincls", "--pretrained", pretrained, *PROBE)
    assert "the best learning rate, 1 with --standardise, is at the edge" in capsys.readouterr().err


def test_a_backbone_that_changed_fails_the_run(pretrained, monkeypatch, capsys):
    step = Probing.step
    monkeypatch.setattr(Probing, "step", lambda self, *args: step(self.probe.train() and self, *args))
    assert "the frozen backbone changed" in refusal(capsys, "lincls", "--pretrained", pretrained, *PROBE, status=1)


def test_evaluate_matches_classes_by_name(probed, seven, tmp_path):
    shutil.copytree(seven, "fewer", ignore=shutil.ignore_patterns("T-shirt", "coat"))
    succeed("lincls", "fewer", "--resume", probed, "-e", *PROBE, "--output-dir", "scores")
    kept = {name: top1 for name, top1 in summary(probed)["per_class_top1"].items() if name not in ("T-shirt", "coat")}
    assert summary(tmp_path / "scores")["per_class_top1"] == kept
    succeed("lincls", "fewer/val", "--resume", probed, "-e", *PROBE, "--output-dir", "no-splits")
    assert summary(tmp_path / "no-splits")["per_class_top1"] == kept


def test_baselines_stand_beside_ours(pretrained, tmp_path, capsys):
    succeed("lincls", "--pretrained", pretrained, *PROBE, "--baselines", "random", pretrained, "--output-dir", "run")
    result = summary(tmp_path / "run")
    assert result["baselines"][str(pretrained)]["top1"] == result["top1"]
    assert result["baselines"]["random"]["top1"] == summary(tmp_path / "run/baselines/random")["top1"]
    assert "95% interval    kNN" in capsys.readouterr().out
    succeed("lincls", "--pretrained", pretrained, *PROBE, "--output-dir", "run")
    assert summary(tmp_path / "run") == result


def test_what_the_probe_refuses(pretrained, images, tmp_path, capsys):
    assert "--pretrained" in refusal(capsys, "lincls", images)
    assert "no such checkpoint: nope.pth" in refusal(capsys, "lincls", images, "--pretrained", "nope.pth")
    assert "does not fit -a resnet18; it holds convnet" in refusal(
        capsys, "lincls", "--pretrained", pretrained, "-a", "resnet18"
    )
    assert "has no labels" in refusal(capsys, "lincls", images / "train/trouser", "--pretrained", pretrained)
    assert "-e needs a trained probe" in refusal(capsys, "lincls", "--pretrained", pretrained, "-e")
    assert "is a pretraining checkpoint; --pretrained" in refusal(capsys, "lincls", "--resume", pretrained)
    content = load(pretrained)
    del content["state_dict"]["module.encoder_q.features.4.running_var"]
    torch.save(content, "partial.pth")
    assert "1 missing, such as features.4.running_var" in refusal(capsys, "lincls", "--pretrained", "partial.pth")


@needs_shared
def test_the_references_files_probe_and_evaluate(images, tmp_path):
    reference = SHARED / "reference"
    succeed(
        "lincls",
        images,
        "--pretrained",
        reference / "moco_checkpoint.pth.tar",
        *PROBE,
        "--image-size",
        32,
        "--output-dir",
        "probe",
    )
    theirs = load(reference / "lincls_checkpoint.pth.tar")
    assert list(load(tmp_path / "probe")["state_dict"]) == list(theirs["state_dict"])
    succeed(
        "lincls",
        images,
        "--resume",
        reference / "lincls_checkpoint.pth.tar",
        "-e",
        "--precision",
        "fp32",
        "--output-dir",
        "scores",
    )
    logits, labels = scored_with_torchvision(
        torchvision.models.shufflenet_v2_x0_5(), theirs["state_dict"], images, 256, 224
    )
    assert summary(tmp_path / "scores")["top1"] == pytest.approx(100 * metrics.accuracy_score(labels, logits.argmax(1)))
    assert summary(tmp_path / "scores")["val_loss"] == pytest.approx(
        float(torch.nn.functional.cross_entropy(logits, labels)), rel=1e-3
    )
    succeed(
        "lincls",
        images,
        "--resume",
        reference / "lincls_checkpoint.pth.tar",
        *PROBE,
        "--image-size",
        32,
        "--output-dir",
        "more",
    )
    assert {row["epoch"] for row in rows(tmp_path / "more")} == {1, 2}


def test_knn_and_class_scores_match_scikit_learn(tmp_path):
    rng = np.random.default_rng(0)
    labels = rng.choice(4, 700, p=[0.5, 0.3, 0.15, 0.05])
    values = torch.from_numpy(rng.normal(size=(700, 4)) + np.eye(4)[labels]).float()
    np.savez("data.npz", x=np.zeros((700, 1, 1), np.uint8), y=labels)
    features = Features(values, np.arange(700))
    oracle = KNeighborsClassifier(20, metric="cosine", weights=lambda d: np.exp((1 - d) / 0.1)).fit(
        values[:500], labels[:500]
    )
    got = knn_top1(features[np.arange(500)], features[np.arange(500, 700)], read_samples("data.npz"), 20, 0.1)
    assert got == pytest.approx(100 * oracle.score(values[500:], labels[500:]))

    result, confusion = scores.by_class(values, torch.from_numpy(labels), "abcd"), np.zeros((4, 4), int)
    for true, predicted, count in result["confusion"]:
        confusion[true, predicted] = count
    assert confusion.tolist() == metrics.confusion_matrix(labels, values.argmax(1)).tolist()
    assert result["balanced_top1"] == pytest.approx(100 * metrics.balanced_accuracy_score(labels, values.argmax(1)))


def test_the_interval_is_wilsons():
    from scipy.stats import binomtest

    assert scores.wilson_interval(81, 100) == pytest.approx(
        [100 * end for end in binomtest(81, 100).proportion_ci(method="wilson")]
    )
