"""Healthy runs and runs made to fail, on the demo's images: the figures behind the health warnings' thresholds."""

import argparse
import contextlib
import io
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import nn

from common.metrics import read_rows
from moco import api
from moco.demo import DATA


def deeper_backbone() -> nn.Module:
    """The demo's three layers are too few to learn to cheat."""
    torch.manual_seed(0)
    widths, strides = (3, 16, 32, 32, 64, 64, 128), (2, 2, 1, 2, 1, 1)
    layers = [
        nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())
        for (inputs, outputs), stride in zip(pairwise(widths), strides, strict=True)
    ]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1))


_TEMPTED: dict[str, Any] = {"backbone": deeper_backbone(), "symmetric": False, "moco_k": 256, "knn_freq": 1}
_TEMPTED |= {"optimizer": "adamw", "lr": 0.001, "weight_decay": 0}
RUNS: dict[str, dict[str, Any]] = {
    "collapse": {"weight_decay": 0.2},
    "one group": _TEMPTED | {"bn_groups": 1, "batch_size": 4},
    "four groups": _TEMPTED | {"bn_groups": 4, "batch_size": 16},
    "no learning": {"lr": 1e-6},
    **{f"seed {seed}": {"seed": seed} for seed in range(3)},
}
_METRICS = ("effective_rank", "spread", "matching_top1", "batch_norm_gap", "knn_top1")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", default=list(RUNS), help=f"some of: {', '.join(RUNS)}")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for name in args.runs:
        with tempfile.TemporaryDirectory() as folder:
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as warnings:
                settings: dict[str, Any] = {"epochs": 6, "knn_freq": 3, "seed": args.seed} | RUNS[name]
                summary = api.pretrain(DATA, config="demo", output_dir=folder, **settings)
            checks = [row for row in read_rows(Path(folder)) if "spread" in row]
        print(f"{name}: {warnings.getvalue().count('warning:')} warnings; at the end: {list(summary['warnings'])}")
        for metric in _METRICS:
            print(f"  {metric:<16}" + "".join(f"{row[metric]:8.2f}" for row in checks), flush=True)


if __name__ == "__main__":
    main()
