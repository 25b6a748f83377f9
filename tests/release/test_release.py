"""What the releases promised, against files that they wrote (see pin.py). Only public names are used here.

If one of these fails, users' runs or programs would break: mend the product, not the test.
"""

import csv
import json
import os
import shutil
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from pin import CPU, STOPPED_AT, features_from_python, offline_hub, pretrain_from_python, save

from moco import api, cli

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.* is unfinished")]

HERE = Path(__file__).parent
# Each archive, with the folder that it was written in.
ARCHIVES = {"ed151e5": "/example", "ed151e5-more": "/tmp/user", "1b3973b": "/tmp/user"}


def cases(archive, names):
    return [(archive, name) for name in names.split()]


def each(*lists):
    return pytest.mark.parametrize(("archive", "name"), [case for one in lists for case in one])


PRETRAINING = cases("ed151e5", "queue v3") + cases("ed151e5-more", "deep") + cases("1b3973b", "sce adapt bands")
FIRST_PROBES = cases("ed151e5", "probe cached") + cases("ed151e5-more", "unsplit")
SWEEP = cases("1b3973b", "sweep")
FINISHED = cases("1b3973b", "groups tags hugging-face fine-tuned baselines")
STOPPED = PRETRAINING + FIRST_PROBES + SWEEP
MASKS = cases("ed151e5-more", "masks")  # that release trained on them as if they were photos
PYTHON = cases("1b3973b", "python")
PACKS = cases("ed151e5-more", "bands") + cases("1b3973b", "clothes bands tags")
EXPORTS = cases("ed151e5-more", "deep") + cases("1b3973b", "convnet bands torchvision timm")

TIMINGS = {"images_per_second", "data_wait_share", "ms_an_image"}
# Which of two nearly equal images is nearer can fall either way on another CPU.
COUNTED = {"knn_top1", "best_knn_top1", "matching_top1", "batch_norm_gap", "our_top1", "gain", "gain_interval"}
WORDING = {"name", "weights", "warnings"}
UNDOCUMENTED = {"best_knn_top1", "contrastive_top1", "data_wait_share", "skipped_files", "train_top1", "val_loss"}
UNDOCUMENTED |= {"sharpness"}
# These were a run's state, and no choice of its user's.
WITHDRAWN = {"--layout-rules", "--pixel-rules", "--own-transform", "--no-own-transform", "--teacher-digest"}


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("releases")
    for archive in ARCHIVES:
        with tarfile.open(HERE / f"{archive}.tar.xz") as tar:
            tar.extractall(folder / archive, filter="data")
    return folder


@pytest.fixture
def user(unpacked, archive, tmp_path, monkeypatch):
    """Makes a copy of the user's folder the current one. Files and folders keep their modification times."""
    monkeypatch.chdir(shutil.copytree(unpacked / archive, tmp_path / "user"))
    follow_model(f"{ARCHIVES[archive]}/dino", f"{Path.cwd()}/dino")
    with offline_hub():
        yield


@pytest.fixture
def run(user, name):
    """Its command, folder and data."""
    return expected("runs")[name]


def follow_model(old, new):
    """A run knows a Hugging Face folder by its absolute path, which for a user has not changed.

    Other files keep their bytes, since a checkpoint's digest names the runs that were made from it.
    """

    def moved(value):
        if isinstance(value, dict):
            return {key: moved(item) for key, item in value.items()}
        if isinstance(value, list):
            return [moved(item) for item in value]
        return value.replace(old, new) if isinstance(value, str) else value

    for path in [*Path("runs").glob("*/*.pth.tar"), *Path("runs").glob("*/config.yaml")]:
        if old.encode() not in path.read_bytes():
            continue
        status = path.stat()
        if path.suffix == ".yaml":
            path.write_text(moved(path.read_text()))
        else:
            torch.save(moved(torch.load(path, weights_only=True)), path)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def moco(words):
    assert cli.main(words.split()) == 0


def read_json(path):
    return json.loads(Path(path).read_text())


def expected(name):
    return read_json(f"expected/{name}.json")


def rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def table(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def run_folders():
    return set(Path("runs").iterdir())


def assert_agrees(got, want, where=()):
    """At any depth, `got` has each documented key of `want`, with its value."""
    if isinstance(want, dict):
        for key in want.keys() - (UNDOCUMENTED - got.keys()):
            assert key in got, (*where, key)
            if key not in TIMINGS | WORDING:
                assert_agrees(got[key], want[key], (*where, key))
    elif isinstance(want, list):
        assert len(got) == len(want), where
        for number, (ours, theirs) in enumerate(zip(got, want, strict=True)):
            assert_agrees(ours, theirs, (*where, number))
    else:
        tolerance = {"abs": 7} if COUNTED.intersection(where) else {"rel": 2e-3, "abs": 1e-4}
        assert got == (pytest.approx(want, **tolerance) if isinstance(want, float) else want), where


def assert_ends_as_in_the_release(name, folder):
    assert_agrees(rows(f"{folder}/metrics.jsonl"), rows(f"expected/{name}.metrics.jsonl"))
    assert_agrees(read_json(f"{folder}/summary.json"), expected(f"{name}.summary"))


def assert_close(got, want):
    np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-5)


def assert_embeds_as(name, weights, data):
    moco(f"embed {weights} {data} -o features.npz {CPU}")
    with np.load("features.npz") as got, np.load(f"expected/{name}.npz") as want:
        assert_close(got["features"], want["features"])
        for array in ("paths", "labels", "classes", "splits"):
            np.testing.assert_array_equal(got[array], want[array])


def first_image(name, data):
    """With the features that the release gave it."""
    with np.load(f"expected/{name}.npz") as want:
        image = np.load(data)["x_train"][0] if data.endswith(".npz") else f"{data}/{want['paths'][0]}"
        return image, want["features"][0]


def assert_predicts_as(name, predictions):
    want = table(f"expected/{name}.csv")
    for ours, theirs in zip(predictions, want, strict=True):
        for column, value in theirs.items():
            if column.endswith("confidence") or column.startswith("chance of "):
                assert float(ours[column]) == pytest.approx(float(value), abs=1e-3), (theirs["path"], column)
            else:
                assert (ours[column] or "") == value, (theirs["path"], column)


@each(STOPPED)
def test_a_stopped_run_goes_on_by_the_same_command(run, name, capsys):
    before = run_folders()
    moco(run["command"])
    assert f"at step {STOPPED_AT} (restart 1)" in capsys.readouterr().out
    assert run_folders() == before
    assert_ends_as_in_the_release(name, run["folder"])


@each(PYTHON)
def test_a_stopped_run_goes_on_by_the_same_program(run, name):
    before = run_folders()
    assert Path(pretrain_from_python()["folder"]).samefile(run["folder"])
    assert run_folders() == before
    assert_ends_as_in_the_release(name, run["folder"])


@each(STOPPED)
def test_a_stopped_run_goes_on_from_its_folder_alone(run, name):
    """The data is named since it has moved."""
    before = run_folders()
    moco(f"{run['command'].split()[0]} {run['data']} --resume {run['folder']} --device cpu")
    assert run_folders() == before
    assert_ends_as_in_the_release(name, run["folder"])


@each(STOPPED)
def test_a_stored_config_still_trains_its_run(run, archive, name):
    config = Path(run["folder"], "config.yaml").read_text()
    Path("config.yaml").write_text(config.replace(f" {ARCHIVES[archive]}/", f" {Path.cwd()}/"))
    moco(f"{run['command'].split()[0]} --config config.yaml --device cpu --output-dir {run['folder']}")
    assert_ends_as_in_the_release(name, run["folder"])


@each([case for case in STOPPED + MASKS if case not in cases("ed151e5", "queue probe")])  # those two read arrays
def test_changed_data_under_a_stopped_run_is_refused(run, capsys):
    image = min(path for path in Path(run["data"]).rglob("*") if path.is_file())
    size = image.stat().st_size
    save(str(image), np.zeros((9, 9, 5), np.uint16) if image.suffix == ".tif" else np.zeros((9, 9), np.uint8))
    assert image.stat().st_size != size
    last = Path(run["folder"], "last.pth.tar")
    folders, checkpoint = run_folders(), last.read_bytes()
    assert cli.main(run["command"].split()) == 2
    refusal = capsys.readouterr().err.splitlines()[-1]
    assert "--output-dir" in refusal or "--reread-data" in refusal
    assert (run_folders(), last.read_bytes()) == (folders, checkpoint)


def begin_here_and_now(run):
    """For a user, the data has lain in its place since before the run. The logs' names say when that began."""
    last = Path(run["folder"], "last.pth.tar")
    content = torch.load(last, weights_only=True)
    content["settings"]["data"] = os.path.abspath(run["data"])
    lengths = content["progress"]["log_lengths"]
    (old,) = (name for name in lengths if "tfevents" in name)
    new = f"tensorboard/events.out.tfevents.{time.time():.6f}.run"
    Path(run["folder"], old).rename(Path(run["folder"], new))
    lengths[new] = lengths.pop(old)
    torch.save(content, last)
    time.sleep(0.05)  # the file system's clock is coarse


def assert_went_on_without_the_masks(run, output):
    assert "(restart 1)" in output.out
    summary = read_json(f"{run['folder']}/summary.json")
    assert summary["finished"]
    assert summary["images"] == len(os.listdir("scenes/images"))


@each(MASKS)
def test_a_run_whose_data_is_read_differently_goes_on_by_todays_reading(run, capsys):
    begin_here_and_now(run)
    before = run_folders()
    moco(run["command"])
    output = capsys.readouterr()
    assert "by today's reading" in output.out + output.err
    assert run_folders() == before
    assert_went_on_without_the_masks(run, output)


@each(MASKS)
def test_if_that_data_was_touched_since_the_run_needs_reread_data(run, capsys):
    begin_here_and_now(run)
    before = run_folders()
    for path in Path("scenes").rglob("*.png"):
        path.touch()
    assert cli.main(run["command"].split()) == 2
    assert "--reread-data" in capsys.readouterr().err
    moco(f"{run['command']} --reread-data")
    assert run_folders() == before
    assert_went_on_without_the_masks(run, capsys.readouterr())


@each(FINISHED)
def test_a_finished_probe_says_that_it_is_finished(run, name, capsys):
    before = run_folders()
    moco(run["command"])
    assert "this run is finished" in capsys.readouterr().out
    assert run_folders() == before
    assert_ends_as_in_the_release(name, run["folder"])


@each(STOPPED + FINISHED)
def test_a_new_run_by_the_same_command_stores_every_documented_key(run):
    def keys(folder):
        checkpoint = torch.load(folder / "last.pth.tar", weights_only=True)
        found = {("file", file) for file in os.listdir(folder)}
        found |= {("checkpoint", key) for key in checkpoint.keys() & {"epoch", "arch", "optimizer", "best_acc1"}}
        # adapt's heads have no other program's names to keep.
        weights = {key: value for key, value in checkpoint["state_dict"].items() if ".pupil." not in key}
        # A Hugging Face model's tensors are named as in its library's files, which the changelog says.
        found |= {("state_dict", key.partition(".body.model.")[0], value.shape) for key, value in weights.items()}
        found |= {("summary", key) for key in read_json(folder / "summary.json").keys() - UNDOCUMENTED}
        return found | {("metrics", key) for row in rows(folder / "metrics.jsonl") for key in row.keys() - UNDOCUMENTED}

    released = keys(Path(run["folder"]))
    shutil.rmtree(run["folder"])
    before = run_folders()
    moco(f"{run['command']} --max-steps {STOPPED_AT}" if run.get("stopped", True) else run["command"])
    (folder,) = run_folders() - before
    assert released - keys(folder) == set()


@each(STOPPED + MASKS + FINISHED)
def test_stored_runs_give_the_features_that_they_gave(run, name):
    data = run.get("unseen", run["data"])
    assert_embeds_as(name, run["folder"], data)
    image, want = first_image(name, data)
    backbone, preprocess = api.load(run["folder"])
    assert_close(backbone(preprocess(image)[None])[0].detach(), want)


@each(PYTHON)
def test_a_stored_run_with_its_own_backbone_gives_the_features_that_it_gave(run, name):
    assert_close(features_from_python(run["folder"]), np.load(f"expected/{name}.npz")["features"])


@each(SWEEP + FINISHED)
def test_stored_probes_give_the_predictions_that_they_gave(run, name):
    data = run.get("unseen", run["data"])
    moco(f"predict {run['folder']} {data} -o predictions.csv {CPU}")
    assert_predicts_as(name, table("predictions.csv"))
    assert_predicts_as(name, api.predict(run["folder"], data, device="cpu"))


def answers_of_its_head(run, name):
    """The first release had no `predict`, but it gave the features, and its checkpoint holds the head."""
    weights = torch.load(f"{run['folder']}/last.pth.tar", weights_only=True)["state_dict"]
    stored = dict(np.load(f"expected/{name}.npz"))
    logits = stored["features"] @ weights["module.fc.weight"].numpy().T + weights["module.fc.bias"].numpy()
    return logits.argmax(1), stored


@each(FIRST_PROBES)
def test_the_first_releases_probes_predict_what_their_heads_make_of_their_features(run, name):
    answers, stored = answers_of_its_head(run, name)
    moco(f"predict {run['folder']} {run['data']} -o predictions.csv {CPU}")
    got = {row["path"]: row["prediction"] for row in table("predictions.csv")}
    assert got == dict(zip(stored["paths"], stored["classes"][answers], strict=True))


@each(FIRST_PROBES + SWEEP + FINISHED)
def test_stored_probes_give_the_scores_that_they_gave(run, archive, name):
    if archive == "ed151e5":  # it holds no scores of -e
        answers, stored = answers_of_its_head(run, name)
        want = {"top1": 100 * np.mean((answers == stored["labels"])[stored["splits"] == "val"])}
    else:
        want = expected(f"{name}.scores")
    if archive == "ed151e5-more":  # since 1b3973b, -e gives a kNN score only with a validation split
        del want["knn_top1"]
    moco(f"lincls {run.get('unseen', run['data'])} --resume {run['folder']} -e --output-dir scores {CPU}")
    assert_agrees(read_json("scores/summary.json"), want)


@each(PACKS)
def test_stored_packs_read_as_the_same_data(user, name):
    pack = expected("packs")[name]
    assert_embeds_as(f"pack-{name}", pack["weights"], pack["folder"])


@each(cases("1b3973b", "tags"))
def test_a_stored_pack_keeps_its_tags(run, name):
    moco(f"predict {run['folder']} {expected('packs')[name]['folder']} -o predictions.csv {CPU}")
    want = [set(row["tags"].split("|")) for row in table("tagged/labels.csv")]
    assert [set(row["label"].split("|")) for row in table("predictions.csv")] == want


@each(EXPORTS + cases("1b3973b", "classifier"))
def test_stored_exports_give_the_features_of_the_weights_that_they_were_made_from(user, name):
    export = expected("exports")[name]
    assert_embeds_as(f"export-{name}", export["file"], export["data"])
    image, want = first_image(f"export-{name}", export["data"])
    backbone, preprocess = api.load(export["file"])
    assert_close(backbone(preprocess(image)[None])[0].detach(), want)


@each(cases("1b3973b", "classifier"))
def test_a_stored_classifier_gives_its_probes_predictions(user, name):
    export = expected("exports")[name]
    notes, want = read_json(Path(export["file"]).with_suffix(".json")), table(f"expected/{export['probe']}.csv")
    scope, (_, preprocess) = {"FILE": export["file"]}, api.load(export["file"])
    exec(notes["load"], scope)
    chances = scope["model"](torch.stack([preprocess(f"{export['data']}/{row['path']}") for row in want])).detach()
    assert [notes["class_names"][best] for best in chances.argmax(1)] == [row["prediction"] for row in want]
    assert_close(chances.amax(1), [float(row["confidence"]) for row in want])


@pytest.mark.parametrize("archive", ARCHIVES)
def test_stored_runs_are_reported(user):
    folders = [run["folder"] for run in expected("runs").values()]
    moco(f"report {' '.join(folders)}")
    page = Path("report.html").read_text()
    for folder in folders:
        assert folder in page
        if top1 := read_json(f"{folder}/summary.json").get("top1"):
            assert f"{top1:.1f}%" in page
    assert "data:image/png;base64," in page


@pytest.mark.parametrize("archive", ["1b3973b"])
def test_every_flag_that_help_showed_is_still_accepted(user, capsys):
    """A command names the first flag that it does not know, so that must be the made-up one at the end."""
    refused = []
    for command, flags in expected("help").items():
        for words in map(str.split, flags):
            if words[0] not in WITHDRAWN:
                assert cli.main([command, *words, "--made-up-flag"]) == 2
                if "unknown flag --made-up-flag" not in capsys.readouterr().err:
                    refused.append(f"{command} {words[0]}")
    assert refused == []


@pytest.mark.parametrize("archive", ["1b3973b"])
def test_a_program_written_against_the_releases_runs(user):
    env = os.environ | {"PYTHONPATH": str(HERE.parent.parent)}
    done = subprocess.run(
        [sys.executable, HERE / "public_names.py", "clothes"], env=env, capture_output=True, text=True
    )
    assert done.stdout.endswith("every name works\n"), done.stderr
