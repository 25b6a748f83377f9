"""With meaningless labels, no way of repeating, grouping, deleting or packing images lifts a score over chance."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import load, refusal, succeed, summary
from PIL import Image
from pyarrow import feather

from moco import api
from moco.evaluate.scores import wilson_interval
from moco.samples.seen import NOTHING, Seen

pytestmark = pytest.mark.slow

NETWORK = {"arch": "convnet", "image_size": 16, "precision": "fp32", "device": "cpu"}
SOLVERS = {"logistic": {"cache_features": True}, "sgd": {"cache_features": True, "epochs": 60, "batch_size": 400}}
COUNT, CLASSES = 100, 10
NEAR_CHANCE = 45  # chance is 10, and 10 images get 5 right once in 600 draws; a leak gives over 80


def noise(rng, side=160):
    return Image.fromarray(rng.integers(0, 256, (6, 6, 3), np.uint8)).resize((side, side), Image.Resampling.BICUBIC)


def write(kind, seed):
    """Returns the data and its flags."""
    rng, rows = np.random.default_rng(seed), []
    for number in range(COUNT):
        image, folder = noise(rng), Path(f"data/class{number % CLASSES}")
        folder.mkdir(parents=True, exist_ok=True)
        image.save(folder / f"p{number}_0.png")
        rows += 3 * [(folder / f"p{number}_0.png", folder.name)]
        for copy in (1, 2):
            if kind == "copies":
                shutil.copy(folder / f"p{number}_0.png", folder / f"p{number}_{copy}.png")
            elif kind == "near copies":
                image.resize((160 - 30 * copy,) * 2).save(folder / f"p{number}_{copy}.jpg", quality=70)
            elif kind == "groups":  # too different to be copies
                Image.blend(image, noise(rng), 0.3).save(folder / f"p{number}_{copy}.png")
    with open("rows.csv", "w", newline="") as file:
        csv.writer(file).writerows([("path", "label"), *rows])
    return "rows.csv" if kind == "rows" else "data", {"group_pattern": r"p(\d+)_"} if kind == "groups" else {}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(("seed", "kind"), list(enumerate(["copies", "near copies", "rows", "groups"])))
def test_repeated_images_stay_on_one_side(solver, kind, seed):
    data, flags = write(kind, seed)
    result = api.lincls("random", data, **NETWORK, **SOLVERS[solver], **flags)
    assert result["solver"] == solver
    assert max(result["top1"], result["knn_top1"]) < NEAR_CHANCE
    if kind == "groups" and solver == "logistic":  # or this test could not fail
        assert api.lincls("random", data, **NETWORK, **SOLVERS[solver], group_column="none")["top1"] > NEAR_CHANCE


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("seed", "kind"), [(1, "near copies"), (2, "groups")])
def test_no_label_spreads_back_through_unlabelled_lookalikes(kind, seed, monkeypatch):
    monkeypatch.setattr("moco.evaluate.solver._FOR_SPREADING", 1e6)  # so that it is chosen
    data, flags = write(kind, seed)
    rng = np.random.default_rng(seed + 10)
    Path("data/no_label").mkdir()
    for path in sorted(Path("data").glob("class*/*_0.png")):
        for number in range(4):
            Image.blend(Image.open(path), noise(rng), 0.35).save(f"data/no_label/{path.stem}{number}.png")
    result = api.lincls("random", data, **NETWORK, cache_features=True, **flags)
    assert result["spread_over"] > COUNT
    assert result["top1"] < NEAR_CHANCE
    if kind == "groups":  # or this test could not fail
        assert api.lincls("random", data, **NETWORK, cache_features=True, group_column="none")["top1"] > NEAR_CHANCE


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("seed", "kind"), list(enumerate(["copies", "near copies", "rows", "groups"])))
def test_pretrainings_checks_and_its_verdict_use_the_probes_split(kind, seed, capsys):
    data, flags = write(kind, seed)
    settings = {**NETWORK, **flags, "batch_size": 50, "moco_k": 50, "epochs": 1, "lr": 0, "knn_k": 1}
    start = api.pretrain(data, **settings, max_steps=0)
    run = api.pretrain(data, **settings, init_from=start["folder"])
    (its_start,) = run["comparison"]["rivals"]
    assert max(start["knn_top1"], run["knn_top1"], its_start["top1"], its_start["our_top1"]) < NEAR_CHANCE
    probe = api.lincls(run["folder"], lr=1, epochs=1, cache_features=True)
    tables = [feather.read_table(f"{each['folder']}/samples.arrow", ["role", "leaks"]) for each in (run, probe)]
    assert tables[0].equals(tables[1])
    capsys.readouterr()
    succeed("knn", run["folder"], "--precision", "fp32")
    assert f"kNN top-1 {run['knn_top1']:.2f} on {probe['val_images']} images" in capsys.readouterr().out
    if kind == "groups":  # or this test could not fail
        assert (
            api.pretrain(data, **settings | {"group_pattern": None, "group_column": "none"}, max_steps=0)["knn_top1"]
            > NEAR_CHANCE
        )


@pytest.mark.parametrize("change", ["delete", "pack"])
def test_a_trained_probe_knows_its_images_by_content(change, capsys):
    write("plain", 5)
    trained = {name: api.lincls("random", "data", **NETWORK, **SOLVERS[name])["folder"] for name in SOLVERS}
    if change == "pack":
        succeed("pack", "data", "changed", "--shorter-side", 140)
    else:
        Path(shutil.copytree("data", "changed"), "class0/p0_0.png").unlink()
    succeed("lincls", "changed", "--resume", trained["sgd"], "-e", "--output-dir", "scores")
    assert "are left out of the score" in capsys.readouterr().err
    assert summary(Path("scores"))["val_images"] in (9, 10)
    assert summary(Path("scores"))["top1"] < NEAR_CHANCE
    assert "nothing to score on" in refusal(capsys, "lincls", "changed", "--resume", trained["logistic"], "-e")


def test_a_probe_without_a_record_is_scored_only_while_its_data_tells(capsys):
    write("plain", 6)
    folder = Path(api.lincls("random", "data", **NETWORK, lr=1, epochs=1)["folder"])
    torch.save({key: value for key, value in load(folder).items() if key != "seen"}, "unrecorded.pth")
    succeed("lincls", "--resume", "unrecorded.pth", "-e", "--output-dir", "scores")
    assert summary(Path("scores"))["val_images"] == 10
    Path("data/class0/p0_0.png").unlink()
    assert "--unseen" in refusal(capsys, "lincls", "--resume", "unrecorded.pth", "-e")
    succeed("lincls", "--resume", "unrecorded.pth", "-e", "--unseen")


def test_copies_in_the_users_own_split_are_left_out_and_named(images, pretrained, capsys):
    shutil.copytree(images, "data")
    shutil.copy("data/train/trouser/000.png", "data/val/trouser/again.png")
    succeed("lincls", "data", "--pretrained", pretrained, "--cache-features", "--output-dir", "probe")
    assert "1 of 16 images are left out" in capsys.readouterr().err
    assert (summary(Path("probe"))["val_images"], summary(Path("probe"))["copies_left_out"]) == (15, 1)
    succeed("check", "data", "--group-pattern", r"(\d+)\.png")
    assert "groups cross the data's own splits" in capsys.readouterr().err
    probe = ("lincls", "data", "--pretrained", pretrained, "--cache-features")
    assert "--group-column none" in refusal(capsys, *probe, "--group-pattern", r"(\d+)\.png|$")


def test_a_probe_is_not_scored_in_the_name_of_other_weights(images, pretrained, capsys):
    succeed("lincls", images, "--pretrained", pretrained, "--cache-features", "--output-dir", "probe")
    succeed("export", pretrained, "--format", "safetensors", "-o", "other.safetensors")
    scoring = ("lincls", images, "--resume", "probe", "-e", "--pretrained")
    succeed(*scoring, pretrained)
    assert "did not begin from other.safetensors" in refusal(capsys, *scoring, "other.safetensors")


def test_a_schedule_that_trains_nothing_is_refused(pretrained, capsys):
    assert "leaves nothing" in refusal(capsys, "lincls", "--pretrained", pretrained, "--start-epoch", 5, "--epochs", 2)


def test_check_names_near_copies_with_the_harmful_ones_first():
    rng = np.random.default_rng(0)
    for name in ("train/a", "train/b", "val/a"):
        Path("data", name).mkdir(parents=True)
        for number in range(20):
            noise(rng, 64).save(f"data/{name}/{number}.png")
    shutil.copy("data/train/a/1.png", "data/train/a/same.png")
    Image.open("data/train/b/2.png").resize((48, 48)).save("data/val/a/small.jpg")
    succeed("check", "data", "--duplicates", "copies.csv")
    with open("copies.csv", encoding="utf-8-sig") as file:
        assert [row[:4] for row in csv.reader(file)][1:] == [
            ["train/b/2.png", "val/a/small.jpg", "near", "crosses splits, two labels"],
            ["train/a/1.png", "train/a/same.png", "exact", ""],
        ]


def test_a_fine_tuned_backbone_is_never_scored_silently_on_what_taught_it(capsys):
    write("plain", 7)
    tuned = api.lincls("random", "data", **NETWORK, finetune=True, epochs=1, batch_size=30)["folder"]
    further = api.pretrain("data", init_from=tuned, **NETWORK, batch_size=50, moco_k=50, epochs=1)["folder"]
    student = api.pretrain("data", teacher=tuned, **NETWORK, batch_size=50, epochs=1)["folder"]
    frozen = api.lincls(tuned, "data", cache_features=True, baselines=[further])
    assert frozen["val_images"] == 10
    for weights in (further, student, frozen["folder"]):
        assert api.lincls(weights, "data", cache_features=True)["val_images"] == 10
    beside = Path(api.lincls("random", "data", **NETWORK, cache_features=True, baselines=[tuned])["folder"])
    assert [summary(folder)["val_images"] for folder in (beside, *beside.glob("baselines/*"))] == [100, 10]
    succeed("export", further, "--format", "safetensors", "-o", "tuned.safetensors")
    assert api.lincls("tuned.safetensors", "data", cache_features=True)["val_images"] == 10


def test_an_export_keeps_out_the_groups_that_taught_it_without_naming_them(capsys):
    data, flags = write("groups", 11)
    flags = {"group_pattern": r"(p\d+)_"}
    tuned = api.lincls("random", data, **NETWORK, **flags, finetune=True, epochs=1, batch_size=30)["folder"]
    succeed("export", tuned, "--format", "safetensors", "-o", "tuned.safetensors")
    assert '"p1"' not in Path("tuned.json").read_text()
    for path in Path(data).glob("*/*.png"):
        Image.open(path).rotate(90).save(path)
    assert api.lincls("tuned.safetensors", data, cache_features=True, **flags)["val_images"] == 30


def test_a_probe_keeps_its_groups_on_other_data(capsys):
    data, flags = write("groups", 8)
    probe = api.lincls("random", data, **NETWORK, cache_features=True, **flags)["folder"]
    for path in Path(data).glob("*/*_0.png"):
        Path("new", path.parent.name).mkdir(parents=True, exist_ok=True)
        Image.open(path).rotate(90).save(Path("new", path.parent.name, path.name))
    assert "nothing to score on" in refusal(capsys, "lincls", "new", "--resume", probe, "-e")
    for number, path in enumerate(list(Path("new").glob("*/*"))):
        path.rename(path.with_stem(str(number)))
    assert "was trained on groups" in refusal(capsys, "lincls", "new", "--resume", probe, "-e")
    succeed("lincls", "new", "--resume", probe, "-e", "--group-column", "none")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("seed", "kind"), list(enumerate(["copies", "near copies", "rows", "groups"])))
@pytest.mark.parametrize("form", ["pack", "manifest"])
def test_a_pack_or_a_manifest_scores_no_higher(form, kind, seed, capsys):
    data, flags = write(kind, seed)
    flags = [word for value in flags.values() for word in ("--group-pattern", value)]
    if form == "pack":
        succeed("pack", data, new := "packed", "--shorter-side", 140, *flags)
    else:
        succeed("check", data, "--manifest", new := "manifest.csv", *flags)
    result = api.lincls("random", new, **NETWORK, cache_features=True)
    assert max(result["top1"], result["knn_top1"]) < NEAR_CHANCE


@pytest.mark.parametrize("spoilt", [["a", "b"], ["b"]])
def test_a_split_or_a_class_that_is_mostly_unreadable_gives_no_score(spoilt, capsys):
    rng = np.random.default_rng(12)
    for folder, count in {"train/a": 60, "train/b": 60, "val/a": 40, "val/b": 4}.items():
        Path("data", folder).mkdir(parents=True)
        for number in range(count):
            noise(rng, 16).save(f"data/{folder}/{number}.png")
    for name in spoilt:
        for path in sorted(Path("data/val", name).iterdir())[: {"a": 8, "b": 3}[name]]:
            path.write_bytes(path.read_bytes()[:40])
    network = ["-a", "convnet", "--image-size", 16]
    probe = ["lincls", "data", "--pretrained", "random", *network]
    for command in (probe, [*probe, "--cache-features"], ["knn", "random", "data", *network]):
        assert f"val images of '{spoilt[0]}' can't be read" in refusal(capsys, *command, status=1)
    assert api.pretrain("data", **NETWORK, batch_size=40, moco_k=40, epochs=1)["knn_top1"] is None
    succeed(*probe, "--cache-features", "--max-skipped", 0.8)


@pytest.mark.filterwarnings("ignore")
def test_repeats_do_not_narrow_the_interval():
    data, _ = write("rows", 9)
    once, thrice = (api.lincls("random", each, **NETWORK, cache_features=True) for each in ("data", data))
    assert thrice["val_images"] == 3 * once["val_images"]
    assert thrice["top1_interval"] == pytest.approx(wilson_interval(thrice["top1"], once["val_images"]))


def test_a_score_that_the_largest_class_explains_says_so(capsys):
    rng = np.random.default_rng(10)
    for number in range(100):
        (folder := Path("data", "rare" if number < 10 else "usual")).mkdir(parents=True, exist_ok=True)
        noise(rng, 32).save(folder / f"{number}.png")
    succeed(
        "lincls",
        "data",
        "--pretrained",
        "random",
        "-a",
        "convnet",
        "--image-size",
        16,
        "--cache-features",
        "--output-dir",
        "probe",
    )
    assert "always answering the largest class, which scores 90.0%" in capsys.readouterr().out
    assert list(summary(Path("probe"))["top1_by_labels_a_class"]) == ["1", "2", "5"]


def test_a_copy_in_grey_does_not_score(capsys):
    rng = np.random.default_rng(0)
    for number in range(40):
        tinted = Image.fromarray((np.asarray(noise(rng).convert("L"))[..., None] * [1, 0.8, 0.5]).astype(np.uint8))
        for split, image in {"train": tinted, "val": tinted.convert("L")}.items():
            Path(f"data/{split}/{number % 2}").mkdir(parents=True, exist_ok=True)
            image.save(f"data/{split}/{number % 2}/{number}.jpg")
    assert "nothing to score on" in refusal(capsys, "knn", "random", "data", "-a", "convnet", "--image-size", 16)


def test_a_copy_that_has_lost_its_transparency_does_not_score(capsys):
    rng = np.random.default_rng(0)
    for number in range(20):
        image = noise(rng)
        image.putalpha(noise(rng).convert("L").point(lambda value: 255 * (value > 128)))
        for path, saved in {"train/{}/{}.png": image, "val/{}/{}.jpg": image.convert("RGB")}.items():
            (place := Path("data", path.format(number % 2, number))).parent.mkdir(parents=True, exist_ok=True)
            saved.save(place)
    assert "nothing to score on" in refusal(capsys, "knn", "random", "data", "-a", "convnet", "--image-size", 16)


@pytest.mark.parametrize("turn", [3, 6, 8])
def test_a_copy_that_has_lost_its_exif_does_not_score(capsys, turn):
    rng, exif = np.random.default_rng(0), Image.Exif()
    exif[0x0112] = turn
    for number in range(20):
        image = noise(rng).resize((160, 120))
        for split, settings in {"train": {"exif": exif}, "val": {}}.items():
            Path(f"data/{split}/{number % 2}").mkdir(parents=True, exist_ok=True)
            image.save(f"data/{split}/{number % 2}/{number}.jpg", **settings)
    assert "nothing to score on" in refusal(capsys, "knn", "random", "data", "-a", "convnet", "--image-size", 16)


def test_an_id_is_known_by_its_number_but_not_under_another_prefix():
    seen = Seen(NOTHING.hashes, ("NYU-1040", "2050", "A-7"))
    for record in (seen, Seen.of_notes(seen.as_notes())):
        names = {"patient_1040": True, "nyu 1040": True, "NYU-2050": True, "UCLA-1040": False, "7": False}
        assert record.has_groups(names) == list(names.values())
