"""A command does what it was asked, or stops, and a default never ruins given weights."""

from pathlib import Path

import pytest
from helpers import TINY, load, refusal, succeed

SMALL = "--image-size 16 -b 8 --max-steps 0 --knn-freq 0 --output-dir run".split()


@pytest.mark.parametrize(
    ("flags", "optimizer", "keeps_statistics"),
    [
        ("", "adamw", True),
        ("--lr 0.01", "sgd", True),
        ("--no-auto", "sgd", False),
        ("--config mocov2", "sgd", False),
    ],
)
def test_weights_get_what_auto_derives_unless_told_otherwise(images, pretrained, flags, optimizer, keeps_statistics):
    succeed("pretrain", images, "--init-from", pretrained, *SMALL, *flags.split())
    settings = load(Path("run"))["settings"]
    assert (settings["optimizer"], settings["freeze_bn"]) == (optimizer, keeps_statistics)


def test_there_are_no_statistics_to_freeze_without_weights(images, capsys):
    assert "give --init-from" in refusal(capsys, "pretrain", images, *TINY, "--freeze-bn")


@pytest.mark.parametrize(
    ("flags", "unused"), [("--solver logistic --lr 1", "--lr"), ("--solver sgd --folds 3", "--folds")]
)
def test_a_flag_of_the_other_solver_is_refused(pretrained, capsys, flags, unused):
    assert f"{unused} has no effect" in refusal(capsys, "lincls", "--pretrained", pretrained, *flags.split())


@pytest.mark.parametrize("command", ["pretrain", "lincls --pretrained random", "knn random", "embed random"])
def test_a_filter_that_matches_nothing_is_refused(images, capsys, command):
    assert "matches nothing" in refusal(capsys, *command.split(), images, "-a", "convnet", "--exclude", "hats")


@pytest.mark.parametrize(
    "line",
    [
        "lincls {data} --pretrained random -a convnet --cache-features --crop-min 0.5",
        "lincls {data} --pretrained random -a convnet --cos --schedule 3",
        "lincls {data} --pretrained random -a convnet --weights-key student",
        "lincls {data} --pretrained random -a convnet -e --baselines random",
        "embed random {data} -a convnet --vit-patch 8",
        "knn random {data} -a resnet18 --stem-padding 2",
        "pretrain {data} -a convnet --key-t 0.1",
        "pretrain {data} -a convnet --weights-key student",
    ],
)
def test_a_flag_that_would_be_ignored_is_refused(images, capsys, line):
    words = line.format(data=images).split()
    assert f"{words[-2]} has no effect" in refusal(capsys, *words)


def test_a_probes_rate_does_not_ruin_a_backbone(pretrained, capsys):
    command = ["lincls", "--pretrained", pretrained, "--config", "lincls", "--finetune", "--dry-run"]
    assert "--lr 30 is for a frozen backbone" in refusal(capsys, *command)
    succeed(*command, "--lr", 0.01)


def test_such_a_flag_of_the_references_passes(images, capsys):
    succeed("pretrain", images, *TINY, "--cos", "--schedule", 3, "--dry-run")
    assert "--schedule has no effect with --cos" in capsys.readouterr().err
