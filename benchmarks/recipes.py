"""kNN accuracy against training time, for each recipe and seed: a plot, and a table of when each catches up.

The first recipe sets the mark. Any other flag, such as --arch, goes to every run. Finished runs are reused, and
stopped ones go on.
"""

import argparse
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from common.errors import UsageError
from common.metrics import read_rows
from common.options import pick
from common.run_folder import CONFIG
from moco.checkpoints.migration import RECIPES
from moco.config.pretrain import PretrainOptions
from moco.methods.table import METHOD_OPTIONS


@dataclass(frozen=True)
class Curve:
    """One run's kNN checks. The time counts steps and waiting for data, but not start-up, checks or saving."""

    seconds: list[float]
    knn: list[float]

    @classmethod
    def of(cls, folder: Path) -> "Curve":
        rows, batch = read_rows(folder), RECIPES.read(folder / CONFIG, METHOD_OPTIONS)["batch_size"]
        timed, checks = ([row for row in rows if name in row] for name in ("images_per_second", "knn_top1"))
        if not timed or not checks:
            sys.exit(f"{folder} has no kNN figures to plot: that takes labelled data, and a --knn-freq above 0")
        steps = [0, *(row["step"] for row in timed)]
        clock = np.cumsum([0, *np.diff(steps) * batch / [row["images_per_second"] for row in timed]])
        seconds = np.interp([row["step"] for row in checks], steps, clock)
        return cls(seconds.tolist(), [row["knn_top1"] for row in checks])

    def seconds_to_hold(self, mark: float) -> float | None:
        """The first check from which on the accuracy stays at the mark or above, so that no lucky check counts."""
        held = (seconds for number, seconds in enumerate(self.seconds) if min(self.knn[number:]) >= mark)
        return next(held, None)


Curves = dict[str, dict[int, Curve]]  # by recipe and seed


def shortened(recipe: Path, share: float) -> list[str]:
    """Flags that cut a recipe's epochs and warm-up to this share, and check kNN after about each third."""
    if share == 1:
        return []
    options = PretrainOptions(**pick(PretrainOptions, RECIPES.read(recipe, METHOD_OPTIONS)))
    epochs, warmup = max(1, int(share * options.epochs)), share * options.warmup_epochs
    return [f"--epochs={epochs}", f"--warmup-epochs={warmup:g}", f"--knn-freq={max(1, epochs // 3)}"]


def train(data: str, flags: list[str], seed: int, folder: Path) -> Curve:
    """In a fresh process, so that no run profits from another's warm caches."""
    settings = [*flags, "--seed", str(seed), "--output-dir", str(folder)]
    if status := subprocess.run([sys.executable, "-m", "moco", "pretrain", data, *settings]).returncode:
        sys.exit(status)
    return Curve.of(folder)


def table(curves: Curves) -> str:
    width, (leader, *_) = max(map(len, ["recipe", *curves])), curves
    lines = [f"{'recipe':<{width}}  seed  kNN before  kNN after  seconds  holds the final kNN of {leader} from"]
    for recipe, runs in curves.items():
        for seed, curve in runs.items():
            line = f"{recipe:<{width}}{seed:>6}{curve.knn[0]:>12.2f}{curve.knn[-1]:>11.2f}{curve.seconds[-1]:>9,.0f}"
            if recipe != leader:
                mark = curves[leader][seed]
                held = curve.seconds_to_hold(mark.knn[-1])
                line += "  never" if held is None else f"  {held:,.0f} s, {held / mark.seconds[-1]:.0%} of its time"
            lines.append(line)
    return "\n".join(lines)


def plot(curves: Curves, title: str, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for colour, (recipe, runs) in enumerate(curves.items()):
        for number, (seed, curve) in enumerate(runs.items()):
            style: dict[str, Any] = {
                "color": f"C{colour}",
                "linestyle": ("-", "--", ":", "-.")[number % 4],
                "marker": ".",
            }
            axes.plot(curve.seconds, curve.knn, label=f"{recipe}, seed {seed}", **style)
    axes.set(xlabel="training time (s)", ylabel="kNN top-1 (%)")
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", help="with labels")
    parser.add_argument("--recipes", nargs="+", default=["cifar10", "cifar10-fast"], help="names or YAML files")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--share", type=float, default=1.0, help="of each recipe's epochs, for a slow machine")
    parser.add_argument("--output-dir", type=Path, default=Path("runs/recipes"), help="for the runs and accuracy.png")
    args, flags = parser.parse_known_args()
    recipes = {Path(recipe).stem: recipe for recipe in args.recipes}
    if len(recipes) < len(args.recipes):
        parser.error("two recipes have the same name")
    try:  # before hours of training
        files = {name: RECIPES.find(recipe) for name, recipe in recipes.items()}
        settings = {name: ["--config", str(file), *shortened(file, args.share), *flags] for name, file in files.items()}
    except UsageError as error:
        parser.error(str(error))

    curves = {
        name: {seed: train(args.data, settings[name], seed, args.output_dir / f"{name}-{seed}") for seed in args.seeds}
        for name in recipes
    }
    path = args.output_dir / "accuracy.png"
    title = " ".join([Path(args.data).name, *flags]) + ("" if args.share == 1 else f", {args.share:.0%} of the epochs")
    plot(curves, title, path)
    print(f"\n{table(curves)}\nthe plot: {path}")


if __name__ == "__main__":
    main()
