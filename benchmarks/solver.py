"""The solved probe against scikit-learn's cross-validated logistic regression, on the same features and few labels."""

import argparse
import contextlib
import io
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegressionCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from moco import cli
from moco.evaluate import solver

FOLDS = 5


def embed(weights: str, data: str, flags: list[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        if status := cli.main(["embed", weights, data, *flags, "-o", str(path := Path(scratch, "features.npz"))]):
            raise SystemExit(status)
        with np.load(path) as file:
            return dict(file)


def ours(x: Any, y: Any, test_x: Any, test_y: Any) -> tuple[float, float, float]:
    """Top-1, mean confidence, and seconds. The rows come class by class, so dealing them out makes even folds."""
    began, folds = time.perf_counter(), np.arange(len(y)) % FOLDS
    solution = solver.solve(torch.from_numpy(x), torch.from_numpy(y).long(), int(y.max()) + 1, folds, every_fold=False)
    seconds = time.perf_counter() - began
    confidence, guess = (torch.from_numpy(test_x) @ solution.weight.T + solution.bias).softmax(1).max(1)
    return 100 * float((guess.numpy() == test_y).mean()), 100 * float(confidence.mean()), seconds


def theirs(x: Any, y: Any, test_x: Any, test_y: Any, *, standardise: bool) -> float:
    model = make_pipeline(StandardScaler(with_std=standardise), LogisticRegressionCV(cv=FOLDS, max_iter=300))
    with warnings.catch_warnings(action="ignore"):
        return 100 * float(model.fit(x, y).score(test_x, test_y))


def main() -> None:
    parser = argparse.ArgumentParser(description=f"{__doc__} Other flags go to moco embed.", allow_abbrev=False)
    parser.add_argument("data", help="with a validation split")
    parser.add_argument("weights", nargs="+")
    parser.add_argument("--labels-a-class", nargs="+", type=int, default=[5, 10, 100], help="0 is all, for ours alone")
    parser.add_argument("--draws", type=int, default=2)
    args, flags = parser.parse_known_args()
    print("labels a class, draw: our top-1, confidence, seconds; scikit-learn's top-1, and with standardised features")
    for weights in args.weights:
        print(weights)
        found = embed(weights, args.data, flags)
        x, y, is_train = found["features"], found["labels"], found["splits"] == "train"
        for count, draw in ((count, draw) for count in args.labels_a_class for draw in range(args.draws)):
            classes = [np.flatnonzero(is_train & (y == label)) for label in np.unique(y[is_train])]
            rows = np.concatenate([np.random.default_rng(draw).permutation(each)[: count or None] for each in classes])
            case = x[rows], y[rows], x[~is_train], y[~is_train]
            rivals = [theirs(*case, standardise=each) for each in (False, True)] if count else []
            print(f"{count:5} {draw}", *(f"{value:6.1f}" for value in (*ours(*case), *rivals)), flush=True)


if __name__ == "__main__":
    main()
