"""Ridge regression from 10 labels a class, scored on the validation images: the mean of 10 draws, for each of WEIGHTS.

Every weights see whole images, at their own size.
"""

import argparse

import numpy as np
import torch
import torch.nn.functional as F

from common.options import Given
from moco.commands.encoder import Asked
from moco.commands.table import EncoderOptions
from moco.samples.split import own_split

_DRAWS, _LABELS = 10, 10


def score(weights: str, data: str) -> float:
    given = Given({"checkpoint": weights, "data": data, "fit": "squash", "resample": "bilinear"})
    with Asked.of(EncoderOptions, given).open() as (backbone, extractor, opened):
        samples, rng = opened.samples, np.random.default_rng(0)
        train, val = own_split(samples)
        classes = [train[samples.labels[train] == label] for label in range(len(samples.classes))]
        draws = [np.concatenate([rng.permutation(its)[:_LABELS] for its in classes]) for _ in range(_DRAWS)]
        known = extractor.extract(backbone, np.unique(draws), "labelled")
        asked = extractor.extract(backbone, val, "validation")
    centre = F.normalize(known.pooled).mean(0)
    hits = []
    for few in (known[np.isin(known.indices, draw)] for draw in draws):
        x, queries = (F.normalize(F.normalize(part.pooled) - centre) for part in (few, asked))
        solved = torch.linalg.solve(x @ x.T + torch.eye(len(x)).to(x), F.one_hot(few.labels(samples)).to(x))
        hits.append((queries @ x.T @ solved).argmax(1) == asked.labels(samples))
    return 100 * float(torch.cat(hits).float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="with labels, and a validation split")
    parser.add_argument("weights", nargs="+")
    args = parser.parse_args()
    scores = {weights: score(weights, args.data) for weights in args.weights}
    print(*(f"{value:5.1f}  {weights}" for weights, value in scores.items()), sep="\n")


if __name__ == "__main__":
    main()
