"""What few labels give, through the commands: chosen images, unlabelled ones, wrong labels and unfamiliar images.

Each figure is a mean over the draws. The other data sets' validation images stand for foreign ones.
"""

import argparse
import contextlib
import csv
import io
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.solver import embed
from moco import api
from moco.evaluate.familiar import FAR

_BUDGET, _A_CLASS, _REVIEWED, _PLANTED, _ODD = 50, 10, 500, 25, 40


class Trial:
    def __init__(self, data: str, weights: str, size: int, scratch: Path) -> None:
        self.data, self.weights, self.size, self.scratch = data, weights, size, scratch
        found = embed(weights, data, ["--image-size", str(size)])
        self.paths, self.labels, self.splits = found["paths"], found["labels"], found["splits"]
        self.train, self.val = (np.flatnonzero(self.splits == split) for split in ("train", "val"))

    def probe(self, rows: Any, labels: Any = None, *, with_val: bool = True, **settings: Any) -> dict[str, Any]:
        folder, rows = Path(tempfile.mkdtemp(dir=self.scratch)), np.append(rows, self.val[: with_val * len(self.val)])
        labels = self.labels if labels is None else labels
        lines = [f"{self.paths[row]},class {labels[row]}\n" for row in rows]
        (folder / "labels.csv").write_text("path,label\n" + "".join(lines))
        settings |= {"labels": [str(folder / "labels.csv")], "output_dir": folder / "probe", "image_size": self.size}
        return api.lincls(self.weights, self.data, cache_features=True, **settings)

    def select(self, weights: str, count: int, **settings: Any) -> Any:
        rows = api.select(weights, self.data, count, image_size=self.size, **settings)
        return np.flatnonzero(np.isin(self.paths, [row["path"] for row in rows]))

    def listed(self, rows: Any, labels: Any) -> Any:
        folder = Path(self.probe(rows, labels, with_val=False, unlabelled_images=0)["folder"])
        with open(folder / "mistakes.csv", encoding="utf-8-sig") as file:
            doubted = [row["path"] for row in csv.DictReader(file) if row["kind"] == "doubtful label"]
        return 100 * np.isin(self.paths[rows], doubted)

    def flagged(self, probe: str) -> float:
        shares = np.array([row["unfamiliarity"] for row in api.predict(probe, self.data)])
        return 100 * float((shares[self.val] > FAR).mean())

    def draw(self, seed: int, others: list["Trial"]) -> dict[str, float]:
        rng, classes = np.random.default_rng(seed), self.labels.max() + 1
        order = rng.permutation(self.train)
        few = np.concatenate([order[self.labels[order] == label][:_A_CLASS] for label in range(classes)])
        chosen = self.select(self.weights, _BUDGET, label_column=["none"], seed=seed)
        first, spread = self.probe(chosen), self.probe(few)
        unsure = self.select(first["folder"], _BUDGET, seed=seed)
        wrong, planted = self.labels.copy(), order[:_PLANTED]
        wrong[planted] = (wrong[planted] + rng.integers(1, classes, _PLANTED)) % classes
        odd = {"blank frames": rng.integers(0, 256, (_ODD, 1, 1, 3)), "noise": rng.integers(0, 256, (_ODD, 64, 64, 3))}
        figures = {
            f"{_BUDGET} random labels": self.probe(order[:_BUDGET])["top1"],
            f"{_BUDGET} chosen labels": first["top1"],
            f"and {_BUDGET} random ones": self.probe(np.append(chosen, order[~np.isin(order, chosen)][:_BUDGET]))[
                "top1"
            ],
            f"or {_BUDGET} unsure ones": self.probe(np.append(chosen, unsure))["top1"],
            f"{_A_CLASS} labels a class alone": self.probe(few, unlabelled_images=0)["top1"],
            "with the unlabelled images": spread["top1"],
            "mean confidence then": 100 * spread["mean_confidence"],
            "% of planted labels listed": self.listed(order[:_REVIEWED], wrong)[:_PLANTED].mean(),
            "% listed with none planted": self.listed(order[:_REVIEWED], self.labels).mean(),
            "% unfamiliar: its own": self.flagged(spread["folder"]),
        }
        for name, images in odd.items():
            np.save(self.scratch / "odd.npy", np.broadcast_to(images, (_ODD, 64, 64, 3)).astype(np.uint8))
            rows = api.predict(spread["folder"], self.scratch / "odd.npy")
            figures[f"% unfamiliar: {name}"] = 100 * np.mean([row["unfamiliarity"] > FAR for row in rows])
        return figures | {f"% unfamiliar: {Path(it.data).name}": it.flagged(spread["folder"]) for it in others}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", help="with labels, and a validation split")
    parser.add_argument("--weights", default="facebook/dinov2-small")
    parser.add_argument("--image-size", type=int, default=112)
    parser.add_argument("--draws", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        trials = [Trial(data, args.weights, args.image_size, Path(scratch)) for data in args.data]
        for trial in trials:
            figures = defaultdict(list)
            with contextlib.redirect_stdout(io.StringIO()):
                for seed in range(args.draws):
                    for name, value in trial.draw(seed, [other for other in trials if other is not trial]).items():
                        figures[name].append(value)
            print(trial.data, *(f"{np.mean(its):7.1f}  {name}" for name, its in figures.items()), sep="\n", flush=True)


if __name__ == "__main__":
    main()
