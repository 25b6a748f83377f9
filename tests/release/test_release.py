"""The two promises, against files that the first release wrote (see pin.py). Only public names are used here.

If one of these fails, users' runs or programs would break: mend the product, not the test.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from moco import api, cli

HERE = Path(__file__).parent
each_run = pytest.mark.parametrize("name", ["queue", "v3", "probe", "cached"])
TIMINGS = {"images_per_second", "data_wait_share"}
# Which of two nearly equal images is nearer can fall either way on another CPU.
COUNTED = {"knn_top1", "matching_top1", "batch_norm_gap"}


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(HERE / "format-1.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def runs(unpacked, tmp_path, monkeypatch):
    """The user's folder is the current one. For each run: its command, folder and data."""
    monkeypatch.chdir(shutil.copytree(unpacked, tmp_path / "user"))
    return json.loads(Path("expected/runs.json").read_text())


def moco(words):
    assert cli.main(words.split()) == 0


def rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def assert_ends_as_in_the_release(name, folder):
    got, want = rows(f"{folder}/metrics.jsonl"), rows(f"expected/{name}.metrics.jsonl")
    for ours, theirs in zip(got, want, strict=True):
        for key in theirs.keys() - TIMINGS:
            tolerance = {"abs": 7} if key in COUNTED else {"rel": 2e-3, "abs": 1e-4}
            assert ours[key] == pytest.approx(theirs[key], **tolerance), (theirs["step"], key)
    summary = json.loads(Path(folder, "summary.json").read_text())
    assert summary["finished"]
    assert stored_keys(json.loads(Path(f"expected/{name}.summary.json").read_text())) <= stored_keys(summary)


def stored_keys(value, path=()):
    """The path of every key at any depth, with the shape of each tensor."""
    if isinstance(value, torch.Tensor):
        return {(*path, tuple(value.shape))}
    if isinstance(value, dict):
        return {path}.union(*(stored_keys(item, (*path, key)) for key, item in value.items()))
    if isinstance(value, list) and value and isinstance(value[0], dict | torch.Tensor):
        return stored_keys(dict(enumerate(value)), path)
    return {path}


def contents(folder):
    checkpoint = torch.load(f"{folder}/last.pth.tar", weights_only=True)
    checkpoint["progress"]["log_lengths"] = None  # its keys are file names, which hold the time
    return {
        "files": dict.fromkeys(os.listdir(folder)),
        "checkpoint": checkpoint,
        "config": yaml.safe_load(Path(folder, "config.yaml").read_text()),
        "summary": json.loads(Path(folder, "summary.json").read_text()),
        "metrics": rows(f"{folder}/metrics.jsonl"),
    }


@each_run
def test_a_stopped_run_goes_on_by_the_same_command(runs, name, capsys):
    before = sorted(os.listdir("runs"))
    moco(runs[name]["command"])
    assert "at step 3 (restart 1)" in capsys.readouterr().out
    assert sorted(os.listdir("runs")) == before
    assert_ends_as_in_the_release(name, runs[name]["folder"])


@each_run
def test_a_stopped_run_goes_on_from_its_folder_alone(runs, name):
    run = runs[name]
    moco(f"{run['command'].split()[0]} {run['data']} --resume {run['folder']} --device cpu")
    assert_ends_as_in_the_release(name, run["folder"])


@pytest.mark.parametrize("name", ["queue", "v3"])
def test_a_stored_config_still_trains_its_run(runs, name):
    run = runs[name]
    moco(f"pretrain {run['data']} --config {run['folder']}/config.yaml --device cpu --output-dir {run['folder']}")
    assert_ends_as_in_the_release(name, run["folder"])


@each_run
def test_the_same_command_still_makes_the_same_folder_with_every_stored_key(runs, name):
    folder = runs[name]["folder"]
    released = contents(folder)
    shutil.rmtree(folder)
    moco(f"{runs[name]['command']} --max-steps 3")
    assert sorted(os.listdir("runs")) == sorted(Path(run["folder"]).name for run in runs.values())
    assert stored_keys(released) - stored_keys(contents(folder)) == set()


@each_run
def test_stored_runs_give_the_features_that_they_gave(runs, name):
    run = runs[name]
    moco(f"embed {run['folder']} {run['data']} -o features.npz --precision fp32 --device cpu")
    with np.load("features.npz") as got, np.load(f"expected/{name}.npz") as want:
        np.testing.assert_allclose(got["features"], want["features"], rtol=1e-3, atol=1e-5)
        for array in ("paths", "labels", "classes", "splits"):
            np.testing.assert_array_equal(got[array], want[array])
        image = np.load("bands.npz")["x_train"][0] if run["data"] == "bands.npz" else f"clothes/{want['paths'][0]}"
        backbone, preprocess = api.load(run["folder"])
        features = backbone(preprocess(image)[None])[0].detach()
        np.testing.assert_allclose(features, want["features"][0], rtol=1e-3, atol=1e-5)


def test_stored_runs_are_reported(runs):
    moco("report " + " ".join(run["folder"] for run in runs.values()))
    page = Path("report.html").read_text()
    for run in runs.values():
        assert run["folder"] in page
    for name in ("probe", "cached"):
        assert f"{json.loads(Path(runs[name]['folder'], 'summary.json').read_text())['top1']:.1f}%" in page
    assert "data:image/png;base64," in page


def test_every_released_flag_is_still_accepted(runs, capsys):
    """A command names the first flag that it does not know, so that must be the made-up one at the end."""
    for command, flags in json.loads(Path("expected/flags.json").read_text()).items():
        assert cli.main([command, *(word for flag in flags for word in flag), "--made-up-flag"]) == 2
        assert "unknown flag --made-up-flag" in capsys.readouterr().err, command


def test_a_program_written_against_the_release_runs(runs):
    env = os.environ | {"PYTHONPATH": str(HERE.parent.parent)}
    done = subprocess.run(
        [sys.executable, HERE / "public_names.py", "clothes"], env=env, capture_output=True, text=True
    )
    assert done.stdout.endswith("every name works\n"), done.stderr
