"""Health figures and warnings. `python -m benchmarks.health` has the longer runs that set the thresholds."""

import pytest
import torch
from helpers import succeed, summary

from moco.demo import DATA
from moco.evaluate.health import diagnose, effective_rank

START = {"effective_rank": 40.0, "spread": 0.1, "matching_top1": 10.0, "batch_norm_gap": 0.0, "knn_top1": 81.0}
HEALTHY = START | {"spread": 0.9, "matching_top1": 40.0, "batch_norm_gap": -5.0}


@pytest.mark.parametrize("rank", [1, 5, 16])
def test_effective_rank_counts_equally_used_directions(rank):
    directions = torch.linalg.qr(torch.randn(32, 32, generator=torch.Generator().manual_seed(0))).Q[:rank]
    assert effective_rank(7 + torch.cat([directions, -directions])) == pytest.approx(rank, rel=1e-3)


@pytest.mark.parametrize(
    ("change", "images", "found"),
    [
        ({}, 256, []),
        ({"batch_norm_gap": 9.0}, 256, ["cheating"]),
        ({"batch_norm_gap": 9.0}, 50, []),
        ({"knn_top1": 73.0}, 256, ["worse than the start"]),
    ],
)
def test_what_the_figures_mean(change, images, found):
    assert list(diagnose(START, HEALTHY | change, 500, 0.5, images=images, shuffles=True)) == found
    assert not diagnose(START, HEALTHY | change, 10, 0.5, images=images, shuffles=True)


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "warning"), [("", None), ("--wd 0.5", "collapse"), ("--lr 1e-6", "no learning")])
def test_real_runs_draw_their_warning_and_a_healthy_one_learns(tmp_path, capsys, flags, warning):
    succeed("pretrain", DATA, "--config", "demo", "--epochs", 4, *flags.split(), "--output-dir", "run")
    result, said = summary(tmp_path / "run"), capsys.readouterr().err
    if warning:
        assert result["warnings"][warning] in said
    else:
        assert (result["warnings"], said) == ({}, "")
        assert result["knn_top1"] > result["knn_top1_at_start"] + 1
