"""How cifar10-fast was chosen: one change at a time, at equal cost, scored by kNN on held-out training images.

The last 5,000 training images are held out, and the 5,120 before them are trained on. No test image is used. A trial
costs a third of the cifar10 recipe, counted in pixels through the backbone, with a key a third as dear as a query.
"""

import argparse
import contextlib
import io
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from benchmarks import candidates
from moco import api

TRAINED_ON, HELD_OUT = 5120, 5000


@dataclass(frozen=True)
class Trial:
    base: str | None  # the trial that this one changes
    changes: dict[str, Any] = field(default_factory=dict)
    patch: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext

    def settings(self) -> dict[str, Any]:
        return (TRIALS[self.base].settings() if self.base else {}) | self.changes


V3 = {"method": "v3", "bn_groups": None, "moco_dim": 256, "moco_mlp_dim": 512, "moco_t": 0.2, "warmup_epochs": 2}
RESNET = {"stem": "standard"}  # the recipe's own network instead of the stand-in, with the cheaper stem
TRIALS = {
    "cifar10": Trial(None, {"config": "cifar10"}),  # the mark, at its full cost
    "queue": Trial("cifar10", {"epochs": 66}),
    "symmetric": Trial("queue", {"symmetric": True, "epochs": 33}),
    "queue-batch": Trial("queue", {"batch_size": 128, "bn_groups": 4}),
    "queue-crop": Trial("queue-batch", {"crop_min": 0.25}),
    "queue-mlp": Trial("queue-crop", {"mlp": True, "moco_t": 0.2}),
    "queue-growing": Trial("queue-crop", {"epochs": 109}, candidates.growing_views),
    "v3": Trial("queue", V3 | {"batch_size": 256, "lr": 0.3, "epochs": 33}),
    "adamw": Trial("v3", {"optimizer": "adamw", "lr": 0.004, "weight_decay": 0.05}),
    "momentum": Trial("adamw", {"moco_m": 0.9, "moco_m_cos": True}),
    "crop": Trial("momentum", {"crop_min": 0.25}),
    "growing": Trial("crop", {"epochs": 55}, candidates.growing_views),
    "small-crops": Trial("crop", {"epochs": 24}, candidates.small_crops),
    "patches": Trial("crop", patch=candidates.combined_patches),
    "neighbours": Trial("crop", patch=candidates.nearest_neighbours),
    "no-predictor": Trial("crop", {"predictor": False}),
    "growing-again": Trial("no-predictor", {"epochs": 55}, candidates.growing_views),
    "colour": Trial("no-predictor", {"colour_strength": 0.5}),
    "sgd": Trial("no-predictor", {"optimizer": "sgd", "lr": 0.3, "weight_decay": 5e-4}),
    "shorter": Trial("no-predictor", {"epochs": 30}),
    "batch": Trial("shorter", {"batch_size": 128, "lr": 0.008}),
    "adamw-rate": Trial("shorter", {"lr": 0.01}),
    "muon": Trial("shorter", {"optimizer": "muon"}),
    "muon-growing": Trial("muon", {"epochs": 50}, candidates.growing_views),
    "rate": Trial("muon", {"lr": 0.01}),
    "rate-again": Trial("rate", {"lr": 0.02}),
    "warmer": Trial("rate", {"moco_t": 0.35}),
    "decay": Trial("rate", {"weight_decay": 0.4}),
    "slow-keys": Trial("rate", {"moco_m": 0.99, "moco_m_cos": False}),
    "no-warm-up": Trial("rate", {"warmup_epochs": 0}),
    "predictor": Trial("rate", {"predictor": True}),
    "resnet-adamw": Trial("shorter", RESNET),
    "resnet-muon": Trial("muon", RESNET | {"epochs": 20}),
    "resnet-rate": Trial("resnet-muon", {"lr": 0.01}),
}


def six_convolutions() -> nn.Module:
    """Stands in for ResNet-18, so that a trial takes minutes on one core. Its last layer sees the whole image."""
    torch.manual_seed(0)
    layers: list[nn.Module] = []
    for inputs, outputs, stride in ((3, 32, 2), (32, 64, 2), (64, 64, 1), (64, 128, 2), (128, 128, 1), (128, 256, 1)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(True)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1))


def hold_out(data: Path, out: Path) -> None:
    with np.load(data) as file:
        x, y = (file[name][-TRAINED_ON - HELD_OUT :] for name in ("x_train", "y_train"))
    np.savez(out, x_train=x[:-HELD_OUT], y_train=y[:-HELD_OUT], x_val=x[-HELD_OUT:], y_val=y[-HELD_OUT:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="CIFAR-10 as an .npz file with x_train and y_train")
    parser.add_argument("--trials", nargs="+", choices=TRIALS, default=list(TRIALS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output-dir", type=Path, default=Path("runs/ablation"), help="finished trials are reused")
    args = parser.parse_args()
    args.output_dir.mkdir(parents=True, exist_ok=True)
    if not (data := args.output_dir / "held-out.npz").exists():
        hold_out(args.data, data)

    print(f"{'trial':<15}{'changes':<15}{'kNN':>6}")
    for name in args.trials:
        trial, folder = TRIALS[name], args.output_dir / f"{name}-{args.seed}"
        run = {"seed": args.seed, "knn_features": "backbone", "knn_freq": 1000, "save_freq": 10}
        backbone = None if "stem" in trial.settings() else six_convolutions()
        with trial.patch(), contextlib.redirect_stdout(io.StringIO()):
            summary = api.pretrain(data, backbone=backbone, output_dir=folder, **run, **trial.settings())
        print(f"{name:<15}{trial.base or '':<15}{summary['knn_top1']:>6.1f}", flush=True)


if __name__ == "__main__":
    main()
