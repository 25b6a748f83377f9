"""--solver logistic: choose what to learn from, and how, by cross-validation; calibrate on it; refit on all labels."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from common import console, seeded
from moco.evaluate import scores
from moco.evaluate.logistic import Heads, Problem
from moco.evaluate.spreading import spread
from moco.models.metric import Metric

_STRENGTHS = [10 ** (power / 2) for power in range(7, -5, -1)]  # for features of variance 1
_ENOUGH_HELD_OUT = 5000  # images; where other images give the score, more folds than hold this many are not needed
_FOR_SPREADING = 1.0  # it mostly gains, so it wins where it is behind by less than about one image's error
_LABELS_A_CLASS, _DRAWS, _MOST_CURVE_IMAGES = (1, 2, 5, 10, 20, 50, 100, 200, 500), 5, 10_000


class Setting(NamedTuple):
    metric: Metric | None  # before the classifier
    spreads: bool  # the labels, over the unlabelled images
    standardised: bool
    strength: float = 0.0

    def inputs(self, features: Tensor) -> Tensor:
        return features if self.metric is None else self.metric.exactly(features)

    def __str__(self) -> str:
        words = {"standardised": self.standardised, "metric": self.metric is not None, "spread": self.spreads}
        return ", ".join([f"{self.strength:.3g}", *filter(words.get, words)])


@dataclass(frozen=True)
class _Trial:
    setting: Setting
    heads: Heads  # one for each fold that is used, which it did not learn from; the last has all labels
    temperature: float
    errors: Tensor  # [folds]: the summed Brier score


@dataclass(frozen=True)
class Solution:
    heads: Heads  # calibrated, and for their settings' inputs: one without each fold that is used, then one of all rows
    setting: Setting
    without_spreading: Setting  # the best of those
    rows: NDArray[np.int64]  # those that have out-of-fold logits
    out_of_fold: Tensor
    errors: dict[str, float]  # of each setting that was tried

    @property
    def weight(self) -> Tensor:
        return self.heads.weight[-1]

    @property
    def bias(self) -> Tensor:
        return self.heads.bias[-1]


def solve(
    features: Tensor,
    labels: Tensor,
    outputs: int,
    folds: NDArray[np.int64],
    *,
    every_fold: bool,
    metric: Metric | None = None,
) -> Solution:
    """The first rows have the `labels`. `folds` has each row's, or -1 for a row that always teaches."""
    own_folds = folds[: len(labels)]
    sizes = np.bincount(own_folds[own_folds >= 0])
    count = len(sizes) if every_fold else min(len(sizes), int(sizes.cumsum().searchsorted(_ENOUGH_HELD_OUT)) + 1)
    rows = [np.flatnonzero(own_folds == fold) for fold in range(count)]
    members = torch.from_numpy(folds[:, None] != np.append(np.arange(count), -2)).to(features.device)
    metrics = [None] if metric is None else [None, metric]
    ways = [Setting(each, False, standardised) for each in metrics for standardised in (False, True)]
    if len(features) > len(labels) and labels.ndim == 1:
        ways += [Setting(each, True, False) for each in metrics]
    trials: list[_Trial] = []
    with console.Progress("solving", len(ways), unit="way", visible=True) as progress:
        for way in ways:
            trials += _trials(way, features, labels, outputs, members, rows)
            progress.advance()
    errors = torch.stack([trial.errors for trial in trials]).cpu()
    handicaps = torch.tensor([[0 if trial.setting.spreads else _FOR_SPREADING] for trial in trials])
    totals = errors.sum(1, keepdim=True) + handicaps
    best = trials[int(totals.argmin())]

    # Each fold has the setting that the other folds choose, so that its own labels have no say in its score.
    others = (totals - errors).argmin(0).tolist()
    chosen = [*([trials[number] for number in others] if every_fold and count > 1 else count * [best]), best]
    heads = Heads(
        torch.stack([trial.heads.weight[fit] / trial.temperature for fit, trial in enumerate(chosen)]),
        torch.stack([trial.heads.bias[fit] / trial.temperature for fit, trial in enumerate(chosen)]),
    )
    logits = [heads.logits(chosen[fold].setting.inputs(features[rows[fold]]), fold) for fold in range(count)]
    held_out, plain = sum(map(len, rows)), [trial for trial in trials if not trial.setting.spreads]
    return Solution(
        heads=heads,
        setting=best.setting,
        without_spreading=min(plain, key=lambda trial: float(trial.errors.sum())).setting,
        rows=np.concatenate(rows),
        out_of_fold=torch.cat(logits),
        errors={str(trial.setting): float(trial.errors.sum()) / held_out for trial in trials},
    )


def _trials(
    way: Setting, features: Tensor, labels: Tensor, outputs: int, members: Tensor, rows: list[NDArray[np.int64]]
) -> Iterator[_Trial]:
    """From strong to weak, for as long as that gains anything."""
    truth = labels[np.concatenate(rows)]
    features = way.inputs(features if way.spreads else features[: len(labels)])
    labels, members = spread(features, labels, members) if way.spreads else (labels, members[: len(labels)])
    problem, history = Problem(features, labels, outputs, standardise=way.standardised), list[float]()
    for strength, heads in zip(_STRENGTHS, problem.path(members, _STRENGTHS), strict=True):
        logits = torch.cat([heads.logits(features[mine], fold) for fold, mine in enumerate(rows)])
        temperature = scores.fit_temperature(logits, truth)
        errors = torch.stack(
            [part.sum() for part in scores.brier(logits / temperature, truth).split([*map(len, rows)])]
        )
        yield _Trial(way._replace(strength=strength), heads, temperature, errors)
        history.append(float(errors.sum()))
        if len(history) > 2 and min(history[-2:]) > min(history[:-2]) * 0.999 and strength < 100:
            break


def few_label_scores(
    solution: Solution,
    train: tuple[Tensor, Tensor],
    tests: list[tuple[NDArray[np.bool_], Tensor, Tensor]],
    counts: list[NDArray[np.int64]],
) -> list[float]:
    """Top-1 from so many labels of each class alone, in the setting that all chose, as the mean of several draws.

    Each test is the rows that may teach, and the features and labels to score on.
    """
    features, labels = train
    setting = solution.without_spreading
    tests = [(may, setting.inputs(x), y) for may, x, y in tests]
    classes, draws = labels.cpu().numpy(), [tests[number % len(tests)] for number in range(max(_DRAWS, len(tests)))]
    results = []
    for each_class in counts:
        members = np.stack([_draw(classes, may, each_class, number) for number, (may, _, _) in enumerate(draws)], 1)
        rows = np.flatnonzero(members.any(1))
        x = setting.inputs(features[rows])
        problem = Problem(x, labels[rows], len(solution.bias), standardise=setting.standardised)
        (heads,) = problem.path(torch.from_numpy(members[rows]).to(features.device), [setting.strength])
        hits = [heads.logits(x, number).argmax(1) == y for number, (_, x, y) in enumerate(draws)]
        results.append(100 * float(torch.cat(hits).float().mean()))
    return results


def curve_points(labels: NDArray[np.int64], share_that_teaches: float) -> list[int]:
    """Numbers of labels a class that three quarters of the classes have more than."""
    sizes = np.bincount(labels)
    typical, classes = share_that_teaches * np.quantile(sizes[sizes > 0], 0.25, method="lower"), (sizes > 0).sum()
    return [count for count in _LABELS_A_CLASS if count < typical and count * classes <= _MOST_CURVE_IMAGES]


def _draw(
    labels: NDArray[np.int64], may: NDArray[np.bool_], each_class: NDArray[np.int64], number: int
) -> NDArray[np.bool_]:
    shuffled = np.flatnonzero(may)[seeded.permutation(("few labels", number), int(may.sum()))]
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    place = np.arange(len(by_class)) - np.searchsorted(labels[by_class], labels[by_class])
    return np.isin(np.arange(len(labels)), by_class[place < each_class[labels[by_class]]])
