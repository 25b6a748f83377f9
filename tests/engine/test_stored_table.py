"""A run stores what it saw, and is found by what it stores."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import PROBE, TINY, assert_same_run, refusal, succeed, summary
from pyarrow import feather

from moco.samples import data
from moco.samples.table import Split


@pytest.fixture
def change_the_rules(monkeypatch):
    """From then on, every layout is read in reverse, without its first image, and with no validation split."""
    read_samples = data.read_samples

    def by_other_rules(*args):
        samples = read_samples(*args)
        samples = samples.subset(np.arange(1, len(samples))[::-1])
        return samples.with_columns(split=np.full(len(samples), Split.TRAIN, np.int8))

    return lambda: monkeypatch.setattr(data, "read_samples", by_other_rules)


@pytest.mark.parametrize("kind", ["pretrain", "lincls"])
def test_a_run_ends_as_an_unbroken_one_though_the_rules_change_under_it(
    kind, images, pretrained, change_the_rules, capsys
):
    command = (kind, "data", *TINY) if kind == "pretrain" else (kind, "data", "--pretrained", pretrained, *PROBE)
    shutil.copytree(images, "data")
    succeed(*command, "--output-dir", "unbroken")
    succeed(*command, "--max-steps", 3)
    (folder,) = Path("runs").iterdir()
    change_the_rules()
    succeed(*command, "--max-steps", 7)
    Path("elsewhere").mkdir()
    succeed(kind, shutil.move("data", "elsewhere"), "--resume", folder, "--device", "cpu")
    assert_same_run(folder, Path("unbroken"))
    assert summary(folder)["restarts"] == 2

    capsys.readouterr()
    succeed(kind, "elsewhere/data", *command[2:], "--dry-run", "--output-dir", "new")
    assert "62 train;" in capsys.readouterr().out, "a new run should follow the new rules"


def test_the_table_opens_in_pyarrow_and_holds_the_split(pretrained):
    table = feather.read_table(pretrained / "samples.arrow").to_pydict()
    assert table["name"][0] == b"train/T-shirt/000.png"
    assert {(split, role) for split, role in zip(table["split"], table["role"], strict=True)} == {(0, 1), (1, 2)}


@pytest.mark.parametrize("fate", ["deleted", "damaged"])
def test_without_its_table_a_run_goes_on_only_where_that_is_safe(fate, images, pretrained, change_the_rules, capsys):
    def lose_the_table():
        table = Path("run/samples.arrow")
        content = table.read_bytes()
        table.unlink()
        if fate == "damaged":
            table.write_bytes(content.replace(b"000.png", b"999.png"))

    command = ("pretrain", images, *TINY, "--output-dir", "run")
    succeed(*command, "--max-steps", 3)
    lose_the_table()
    shutil.copytree("run", "copy")
    succeed(*command)
    assert_same_run(Path("run"), pretrained)

    change_the_rules()
    command = (*command[:-1], "copy")
    assert "--reread-data" in refusal(capsys, *command)
    succeed(*command, "--reread-data")
    assert "by today's reading" in capsys.readouterr().err
    assert (summary(Path("copy"))["images"], summary(Path("copy"))["finished"]) == (62, True)


def test_a_run_is_found_by_its_settings_whatever_its_folder_is_called(images, pretrained):
    succeed("pretrain", images, *TINY, "--max-steps", 3)
    (folder,) = Path("runs").iterdir()
    folder = folder.rename("runs/pretrain-clothes-00000000")
    succeed("pretrain", images, *TINY, "--lr", 0.1, "--max-steps", 0)
    succeed("pretrain", images, *TINY, "--lr", 0.03)  # which is the default
    assert_same_run(folder, pretrained)
    assert len(list(Path("runs").iterdir())) == 2


def test_a_flag_of_sgds_at_its_default_does_not_get_the_solved_probe(pretrained):
    command = ("lincls", "--pretrained", pretrained, "--cache-features")
    succeed(*command)
    succeed(*command, "--momentum", 0.9, "--max-steps", 1)
    assert sorted(summary(folder)["solver"] for folder in Path("runs").iterdir()) == ["logistic", "sgd"]
