"""Whatever is given ends in a result, or in a refusal of one line."""

import gc
import os
import re
import shutil
import weakref
from pathlib import Path
from types import SimpleNamespace

import fuzz
import pytest
from helpers import PROBE, TINY, moco, refusal, succeed

from common.options import flag, shape_of
from common.ranks import find_placement
from moco.checkpoints import files
from moco.commands.table import COMMANDS
from moco.pretrain.task import Pretraining
from moco.samples import cache

pytestmark = pytest.mark.slow

EXTREMES = ("-1e40", "1e40", "9" * 400, "nan")
FOUND_BY_FUZZING = ()


def numeric_flags(command):
    return [flag(spec.name) for spec in COMMANDS[command].specs.values() if shape_of(spec)[0] in (int, float)]


@pytest.mark.parametrize(
    "command", ["pretrain", "lincls", "check", "pack", "embed", "knn", "neighbours", "export", "predict"]
)
def test_every_numeric_flag_refuses_the_absurd(command, images, capsys):
    words = {
        "pretrain": [images],
        "check": [images],
        "pack": [images, "out"],
        "export": ["random"],
        "lincls": [images, "--pretrained", "random"],
    }
    for name in numeric_flags(command):
        for value in EXTREMES:
            assert name in refusal(capsys, command, *words.get(command, ["random", images]), f"{name}={value}")


@pytest.mark.parametrize("command", ["pretrain", "lincls"])
@pytest.mark.parametrize("value", ["0", "1e-20", "1000000000"])
def test_values_at_the_limits_end_in_a_result_or_one_line(command, value, images, pretrained, capsys):
    words = [images, *TINY, "--knn-freq", 0] if command == "pretrain" else ["--pretrained", pretrained, *PROBE]
    for name in set(numeric_flags(command)) - {"--max-steps"}:
        status = moco(command, *words, f"{name}={value}", "--max-steps", 1, "--output-dir", "run")
        errors = [line for line in capsys.readouterr().err.splitlines() if not line.startswith("warning: ")]
        assert len(errors) == (status != 0), (name, errors)
        shutil.rmtree("run", ignore_errors=True)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (f"--seed {2**64}", "--seed must be at most"),
        ("--moco-k 1e19", "--moco-k must be at most"),
        ("--image-size 1e12", "at most 4,096"),
        ("-b 1000000000", "at most 131,072"),
        ("--centre-crop 1e-9", "at least 0.1"),
        ("--mean 124 116 104", "--mean must be at most 1"),
        ("--image-size 4096 -a resnet18 -b 48", "GiB"),
    ],
)
def test_limits(images, capsys, flags, cause):
    assert cause in refusal(capsys, "pretrain", images, *TINY, *flags.split())


def test_a_recipe_that_the_host_would_kill_is_refused(images, capsys, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=4 * 2**30))
    monkeypatch.setattr("psutil.swap_memory", lambda: SimpleNamespace(total=2**30))
    line = refusal(capsys, "pretrain", images, *TINY, "-a", "resnet18", "--image-size", 512, "-b", 32, "--max-steps", 1)
    assert re.search(r"needs about \d+ GiB, and the machine has 5: give --micro-batches", line)


def test_a_sheet_has_a_limit(pretrained, capsys):
    assert "at most 5,000" in refusal(capsys, "neighbours", pretrained, "--queries", 100000, "-k", 100000)


def test_a_run_beyond_a_newer_limit_goes_on(images, monkeypatch):
    command = ("pretrain", images, *TINY, "--mean", 124, 116, 104)
    with monkeypatch.context() as patch:
        patch.setattr("moco.config.resolve.check_limits", lambda *args, **kwargs: None)
        succeed(*command, "--max-steps", 1)
    succeed(*command)
    succeed("embed", *Path("runs").iterdir())


BOMB = "schedule: [&a0 [1, 1]" + "".join(f", &a{n + 1} [{f'*a{n}, ' * 9}]" for n in range(12)) + "]"


@pytest.mark.parametrize("text", [BOMB, "lr: " + "[" * 600, "lr: !!set abc", "epochs: " + "9" * 5000], ids=range(4))
def test_absurd_recipes(images, capsys, text):
    Path("r.yaml").write_text(text)
    assert len(refusal(capsys, "pretrain", images, "--config", "r.yaml")) < 200


def test_a_label_of_5000_digits_is_a_name(images):
    Path("t.csv").write_text(
        "".join(f"{path},{'9' * 5000 if n % 2 else 1}\n" for n, path in enumerate(images.glob("*/*/*")))
    )
    succeed("check", "t.csv", "--dry-run")


def test_generated_recipes_tables_archives_and_indexes(tmp_path, monkeypatch):
    monkeypatch.setenv("MOCO_CACHE", str(tmp_path / "cache"))
    for seed in (*range(600), *FOUND_BY_FUZZING):
        monkeypatch.setattr(cache, "SMALL", 20_000 if seed % 5 else 0)
        fuzz.try_one(seed, tmp_path)


def test_a_name_cannot_forge_a_line_or_clear_the_screen(images, capsys):
    shutil.copytree(images, "data")
    Path("data/train/trouser/\x1b[2J\nerror: forged.png").write_text("broken")
    Path("data/train/pullover").rename("data/train/\x1b[2J\nerror: forged")
    succeed("check", "data")
    succeed("pretrain", "data", *TINY)
    text = "".join(capsys.readouterr())
    assert "\\x1b[2J\\nerror: forged.png" in text
    assert "\x1b" not in text
    assert "\nerror" not in text


@pytest.mark.parametrize("escaped", [True, False])
def test_a_config_whose_data_has_a_no_break_space_reads_back(images, escaped):
    shutil.copytree(images, "my\xa0photos")
    succeed("pretrain", "my\xa0photos", *TINY, "--max-steps", 1, "--output-dir", "run")
    if not escaped:  # as the first release wrote it
        unfolded = re.sub(r"\\\n *(\\(?= ))?", "", Path("run/config.yaml").read_text())
        Path("run/config.yaml").write_text(unfolded.replace("\\_", "\xa0").replace('"', ""))
    succeed("pretrain", "--config", "run/config.yaml", "--output-dir", "run")


def test_a_command_typed_inside_srun_pty_runs_alone():
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0", "SLURM_PTY_PORT": "4"}
    assert find_placement(step).world_size == 1
    assert find_placement(step | {"SLURM_TASK_PID": str(os.getpid())}).world_size == 2  # an srun that is typed there
    assert find_placement(step | {"SLURM_PROCID": "1"}).world_size == 2


def test_a_resumed_run_lets_go_of_its_checkpoint(images, monkeypatch):
    succeed("pretrain", images, *TINY, "--max-steps", 1, "--output-dir", "run")
    tensors, alive, of, step = [], [], files.deserialise, Pretraining.step

    def watched(content, *args):
        tensors.extend(map(weakref.ref, [*content["state_dict"].values(), *content["optimizer"]["state"][0].values()]))
        return of(content, *args)

    def counting(*args):
        gc.collect()
        alive.append(sum(tensor() is not None for tensor in tensors))
        return step(*args)

    monkeypatch.setattr(files, "deserialise", watched)
    monkeypatch.setattr(Pretraining, "step", counting)
    succeed("pretrain", "--resume", "run", "--max-steps", 2)
    assert (len(tensors) > 50, alive) == (True, [0])
