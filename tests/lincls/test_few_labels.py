"""From a folder without labels to a classifier: choosing images, spreading labels, and unfamiliar images."""

import csv
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import PROBE, fashion, load, refusal, succeed, summary, table
from PIL import Image
from scipy.spatial.distance import cdist

from moco import api
from moco.config.options import LayoutOptions
from moco.evaluate import familiar, solver
from moco.evaluate.choosing import k_means, one_each
from moco.evaluate.frozen import Frozen
from moco.evaluate.knn import directions
from moco.evaluate.spreading import spread
from moco.models.metric import Metric
from moco.samples.layouts import read_samples
from moco.samples.split import scores_chosen_images

FITTING = ("--cache-features", "--precision", "fp32")


def clusters(sizes, noise=0.1, width=16, seed=0):
    labels, rng = np.repeat(np.arange(len(sizes)), sizes), np.random.default_rng(seed)
    order = rng.permutation(len(labels))
    x = np.eye(width)[labels] + rng.normal(0, noise, (len(labels), width))
    return torch.from_numpy(x[order]).float(), torch.from_numpy(labels[order])


@pytest.mark.parametrize("seed", range(3))
def test_each_cluster_without_a_label_gets_a_centre(seed):
    x, labels = clusters([200, 100, 50, 20, 10], noise=0.03)
    x = directions(x)
    centres = k_means(x, 4, x[labels == 1][:1], seed)
    assert labels[(centres @ x.T).argmax(1)].tolist() == [0, 2, 3, 4]


def test_places_are_shared_among_groups_and_filled_again_after_a_refusal():
    groups, preference = np.repeat([0, 1, 2, 3], [50, 50, 50, 1]), -torch.arange(151.0)
    rows = one_each(8, lambda _: preference, groups, lambda rows: rows % 2 == 0)
    assert (np.bincount(groups[rows]).tolist(), (rows % 2).any()) == ([4, 4], False)
    assert len(one_each(200, lambda _: preference, groups, lambda rows: rows < 7)) == 7


def test_a_held_out_label_reaches_no_other_row():
    x, labels = clusters([60, 60, 60], noise=0.3)
    members = torch.stack([torch.arange(180) >= 10, torch.ones(180, dtype=torch.bool)], 1)
    changed = torch.cat([(labels[:10] + 1) % 3, labels[10:30]])
    (classes, weights), (others, their_weights) = (spread(x, its, members) for its in (labels[:30], changed))
    assert (classes[30:, 1] == labels[30:]).float().mean() > 0.9
    assert torch.equal(classes[10:, 0], others[10:, 0]) and torch.equal(weights[:, 0], their_weights[:, 0])
    assert not weights[:10, 0].any() and not torch.equal(classes[30:, 1], others[30:, 1])


def test_unlabelled_rows_help_where_they_can_and_a_harmful_metric_is_left_out():
    x, labels = clusters([150] * 4, noise=0.22, width=96)
    folds, gains = np.append(np.arange(20) % 5, np.full(380, -1)), []
    noise = Metric(torch.diag(1.0 * (torch.arange(96) >= 4)), torch.zeros(96))
    for count in (20, 400):
        found = solver.solve(x[:count], labels[:20], 4, folds[:count], every_fold=False, metric=noise)
        gains.append(((x[400:] @ found.weight.T + found.bias).argmax(1) == labels[400:]).float().mean())
        assert (found.setting.metric, found.setting.spreads) == (None, count == 400)
    assert gains[1] > gains[0] + 0.02


def test_unfamiliarity_is_the_rank_of_scipys_mahalanobis_distance():
    rng = np.random.default_rng(0)
    x = 5 + rng.normal(size=(1400, 12)) * np.geomspace(0.1, 2, 12)
    known, new = np.split(x / np.linalg.norm(x, axis=1, keepdims=True), [400])
    ridge, folds = familiar.RIDGE * known.var(0).mean() * np.eye(12), np.arange(400) % 10

    def distances(some, others):
        inverse = np.linalg.inv(np.cov(others.T, bias=True) + ridge)
        return cdist(some, others.mean(0, keepdims=True), "mahalanobis", VI=inverse)

    held_out = np.concatenate([distances(known[folds == fold], known[folds != fold]) for fold in range(10)])
    measure = familiar.Unfamiliarity(familiar.fit(torch.from_numpy(x[:400]), folds))
    shares = measure(torch.from_numpy(x[400:])).numpy()
    np.testing.assert_allclose(shares, (distances(new, known) > held_out.T).mean(1), atol=0.003)
    assert (shares > familiar.FAR).mean() == pytest.approx(measure.chance, abs=0.025)


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """A flat folder of 150 images, whose names tell the test their classes."""
    root = tmp_path_factory.mktemp("pool") / "photos"
    root.mkdir()
    truth = {}
    for (_, name), images in fashion(3, 50, 0).items():
        for image in images:
            truth[file := f"{(37 * len(truth)) % 150:03d}.png"] = name
            Image.fromarray(image).save(root / file)
    return root, truth


def fill_in(path, label_of):
    rows = [row | {"label": label_of(row["path"])} for row in table(path)]
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return [row["path"] for row in rows]


@pytest.mark.slow
def test_two_rounds_lead_to_a_classifier_and_compute_nothing_twice(pool, pretrained, monkeypatch, capsys):
    photos, truth = pool
    succeed("select", pretrained, photos, "-n", 15, "-o", "first.csv", "--precision", "fp32")
    assert [(row["number"], row["label"]) for row in table("first.csv")] == [(str(n + 1), "") for n in range(15)]
    assert [row["path"] for row in api.select(pretrained, photos, 15, precision="fp32")] == fill_in(
        "first.csv", truth.get
    )
    assert Image.open("first.png").width > 10 * 112
    assert "give --overwrite" in refusal(capsys, "select", pretrained, photos, "-o", "first.csv")

    monkeypatch.setattr(Frozen, "forward", None)
    succeed("lincls", photos, "--pretrained", pretrained, "--labels", "first.csv", *FITTING, "--output-dir", "one")
    said = capsys.readouterr().out
    assert ("no estimate" in said, "95% interval" in said, "from 135 unlabelled images" in said) == (True, False, True)
    succeed("report", "one")
    assert "no estimate" in Path("report.html").read_text()
    succeed("knn", "one", "--precision", "fp32")
    assert "chosen images" in capsys.readouterr().out

    succeed("select", "one", "-n", 6, "-o", "second.csv")
    second, confidence = (
        fill_in("second.csv", truth.get),
        {row["path"]: row["confidence"] for row in api.predict("one")},
    )
    assert max(map(confidence.get, second)) < np.median(list(confidence.values()))
    tables = ("--labels", "first.csv", "--labels", "second.csv")
    succeed("select", "one", *tables, "--random", "-n", 40, "-o", "fair.csv")
    assert len({*fill_in("first.csv", truth.get), *second, *fill_in("fair.csv", truth.get)}) == 61
    succeed(
        "lincls", photos, "--pretrained", pretrained, *tables, "--labels", "fair.csv", *FITTING, "--output-dir", "two"
    )
    result = summary(Path("two"))
    assert (result["val_images"], result["folds"], result["top1_interval"][0] > 50) == (40, None, True)
    succeed("predict", "two", photos)
    assert "unfamiliar (beyond 0.95), where chance would put" in capsys.readouterr().out.splitlines()[-1]


@pytest.mark.slow
def test_no_two_copies_are_taken_and_a_set_to_score_on_has_groups_of_its_own(pool, pretrained):
    Path("photos").mkdir()
    for number, path in enumerate(sorted(pool[0].iterdir())[:40]):
        for copy in range(30 if number == 0 else 2):
            Image.open(path).resize((28 + 28 * (copy % 2),) * 2).save(f"photos/site{number % 10}_{number}_{copy}.png")
    for settings in ({}, {"random": True}):
        taken = [
            row["path"].split("_")[1] for row in api.select(pretrained, "photos", 60, group_column="none", **settings)
        ]
        assert len(taken) == len(set(taken)) >= 38
    grouped = ("photos", "--group-pattern", r"site\d")
    succeed("select", pretrained, *grouped, "--random", "-n", 6, "-o", "fair.csv")
    succeed("select", pretrained, *grouped, "--labels", "fair.csv", "-n", 8)
    scoring, teaching = ({row["path"][:5] for row in table(name)} for name in ("fair.csv", "to_label.csv"))
    assert (len(scoring), len(teaching) >= 4, scoring & teaching) == (2, True, set())


@pytest.mark.slow
def test_a_selection_adds_to_class_folders_and_labels_arrays(images, pool, pretrained, capsys):
    assert "--label-column none" in refusal(capsys, "select", pretrained, images)
    shutil.copytree(images / "val", "data/labeled")
    shutil.copytree(pool[0], "data/unlabeled")
    succeed("select", pretrained, "data", "-n", 5)
    fill_in("to_label.csv", lambda path: pool[1][Path(path).name])
    assert api.lincls(pretrained, "data", labels=["to_label.csv"], cache_features=True)["val_images"] == 20

    np.savez("data.npz", x_train=np.array([Image.open(pool[0] / name) for name in pool[1]]))
    succeed("select", pretrained, "data.npz", "-n", 12, "-o", "rows.csv")
    fill_in("rows.csv", lambda name: "abc"[int(name[8:-1]) // 50])
    command = (
        "lincls",
        "data.npz",
        "--pretrained",
        pretrained,
        "--labels",
        "rows.csv",
        *FITTING,
        "--output-dir",
        "probe",
    )
    succeed(*command)
    assert (summary(Path("probe"))["val_images"], summary(Path("probe"))["class_names"]) == (12, ["a", "b", "c"])
    fill_in("rows.csv", lambda name: "xyz"[int(name[8:-1]) // 50])
    assert "has changed" in refusal(capsys, *command)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [FITTING, PROBE])
def test_odd_images_are_unfamiliar_here_and_in_onnx(pool, pretrained, flags):
    import onnxruntime

    photos, truth = pool
    Path("labels.csv").write_text("path,label\n" + "".join(f"{name},{label}\n" for name, label in truth.items()))
    succeed("lincls", photos, "--pretrained", pretrained, "--labels", "labels.csv", *flags, "--output-dir", "probe")
    ordinary = np.concatenate([images for (split, _), images in fashion(3, 0, 40).items() if split == "val"])
    odd = np.random.default_rng(0).integers(0, 256, (6, 28, 28), np.uint8)
    np.save("new.npy", everything := np.concatenate([odd, ordinary]))
    shares = np.array([row["unfamiliarity"] for row in api.predict("probe", "new.npy")])
    assert (shares[:6] > 0.95).all() and (shares[6:] > 0.95).mean() < 0.15 and 0.35 < shares[6:].mean() < 0.65
    if flags is FITTING:
        succeed("export", "probe", "--classifier")
        batch = torch.stack(list(map(api.load("probe")[1], everything))).numpy()
        (theirs,) = onnxruntime.InferenceSession("classifier.onnx").run(["unfamiliarity"], {"images": batch})
        np.testing.assert_allclose(theirs, shares, atol=1.01 / 150)
    torch.save({key: value for key, value in load(Path("probe")).items() if key != "familiar"}, "older.pth")
    succeed("predict", "older.pth", "new.npy")
    assert {row["unfamiliarity"] for row in table("predictions.csv")} == {""}


@pytest.mark.parametrize("heads", ["Number,Path,Label,Split,Chosen", "number,path,species,split,chosen"])
def test_a_selection_is_known_with_its_heads_retyped(pool, heads):
    names = list(pool[1])[:6]
    rows = [f"{n},{name},{'ab'[n % 2]},train,{'typical' if n < 3 else 'unsure'}" for n, name in enumerate(names)]
    Path("chosen.csv").write_text("\n".join([heads, *rows]))
    samples = read_samples(pool[0], LayoutOptions(labels=("chosen.csv",)))
    assert (list(samples.classes), list(samples.warnings), scores_chosen_images(samples)) == (["a", "b"], [], True)


@pytest.mark.slow
def test_each_next_command_runs_as_printed_on_the_same_data_and_settings(pool, capsys):
    network = "-a convnet --image-size 16 --mean 0.1 0.2 0.3 --no-fast-path --device cpu".split()
    command = ["select", "random", pool[0], *network, "--random", "-n", 20, "-o", "my scores.csv"]
    for written in ("my scores.csv", "chosen.csv"):
        succeed(*command)
        fill_in(written, lambda name: pool[1][name])
        command = shlex.split(capsys.readouterr().out.splitlines()[-1].partition(": moco ")[2])
    succeed(*command, "--output-dir", "probe")
    spec = load(Path("probe"))["spec"]
    assert (summary(Path("probe"))["val_images"], spec["image_size"], list(spec["mean"])) == (20, 16, [0.1, 0.2, 0.3])
