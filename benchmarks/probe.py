"""The swept probe against each single rate, and against scikit-learn's tuned logistic regression."""

import argparse
import contextlib
import io
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegressionCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from moco import api, cli
from moco.lincls.heads import SWEEP


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("data", help="with a validation split")
    parser.add_argument("--timed-epochs", type=int, default=3, help="of the probes that run the backbone each time")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:

        def probe(**settings: Any) -> tuple[dict[str, Any], float]:
            start = time.perf_counter()
            with contextlib.redirect_stdout(io.StringIO()):
                summary = api.lincls(args.checkpoint, args.data, output_dir=tempfile.mkdtemp(dir=scratch), **settings)
            return summary, time.perf_counter() - start

        cached = {"cache_features": True, "solver": "sgd", "save_freq": 100, "knn_images": 0}
        swept, seconds = probe(**cached)
        print(f"swept: {swept['top1']:.2f} at rate {swept['lr']:g}, in {seconds:.0f} s on cached features", flush=True)
        print(
            "single rates: "
            + ", ".join(
                f"{rate}: {probe(lr=rate.value, standardise=rate.standardised, **cached)[0]['top1']:.2f}"
                for rate in SWEEP
            )
        )

        with contextlib.redirect_stdout(io.StringIO()):
            cli.main(["embed", args.checkpoint, args.data, "-o", str(Path(scratch, "features.npz"))])
        with np.load(Path(scratch, "features.npz")) as file:
            features, labels, train = file["features"], file["labels"], file["splits"] == "train"
        tuned = LogisticRegressionCV(Cs=np.logspace(-3, 1, 5), cv=3, max_iter=2000)
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            model = make_pipeline(StandardScaler(), tuned).fit(features[train], labels[train])
        print(f"scikit-learn: {100 * model.score(features[~train], labels[~train]):.2f}", flush=True)

        one, sweep = (probe(epochs=args.timed_epochs, lr=rate)[1] for rate in (30, None))
        print(
            f"{args.timed_epochs} epochs with augmentation: one rate {one:.1f} s, swept {sweep:.1f} s "
            f"({sweep / one:.2f})"
        )


if __name__ == "__main__":
    main()
