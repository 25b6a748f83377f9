"""Healthy runs and runs made to fail, on the demo's images: the figures behind the health warnings' thresholds."""

import argparse
import contextlib
import io
import tempfile
from pathlib import Path
from typing import Any

from common.metrics import read_rows
from moco import api
from moco.demo import DATA

_SMALL_BATCHES = {"arch": "resnet18", "lr": 0.01, "moco_m": 0.999, "symmetric": False, "epochs": 1, "knn_images": 1000}
FAULTS: dict[str, dict[str, Any]] = {
    "collapse": {"weight_decay": 0.2},
    "cheating": _SMALL_BATCHES | {"bn_groups": 1, "batch_size": 8},
    "no learning": {"lr": 1e-6},
}
RUNS = FAULTS | {f"healthy, seed {seed}": {"seed": seed} for seed in range(3)}
RUNS["two groups"] = _SMALL_BATCHES | {"bn_groups": 2, "batch_size": 16}
_FIGURES = ("effective_rank", "spread", "matching_top1", "batch_norm_gap", "knn_top1")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", default=list(RUNS), help=f"some of: {', '.join(RUNS)}")
    for name in parser.parse_args().runs:
        with tempfile.TemporaryDirectory() as folder:
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as warnings:
                settings = {"epochs": 6, "knn_freq": 3} | RUNS[name]
                summary = api.pretrain(DATA, config="demo", output_dir=folder, **settings)
            checks = [row for row in read_rows(Path(folder)) if "spread" in row]
        print(f"{name}: {warnings.getvalue().count('warning:')} warnings; at the end: {list(summary['warnings'])}")
        for figure in _FIGURES:
            print(f"  {figure:<16}" + "".join(f"{row[figure]:8.2f}" for row in checks), flush=True)


if __name__ == "__main__":
    main()
