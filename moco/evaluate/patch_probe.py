"""The solved probe on other rows: a sample of the patches, each labelled with the commonest class of its pixels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from common import dist, seeded
from common.errors import UsageError
from moco.evaluate import scores, solver
from moco.evaluate.logistic import Heads
from moco.evaluate.result import Outcomes
from moco.evaluate.tiles import Tile, Tiler
from moco.images.skipped import Skipped
from moco.samples.draws import Indices, assign_folds
from moco.samples.legend import IGNORED, Legend
from moco.samples.masks import Masks

MOST_PATCHES, _MOST_NUMBERS = 60_000, 2**25
_FAVOURS = np.linspace(0, 1, 5)  # 0 keeps the classes' true shares, and 1 takes all as equally common
_NEVER = -1e4  # the bias of a class that no patch has taught


@dataclass(frozen=True)
class PatchProbe:
    tiler: Tiler
    masks: Masks
    legend: Legend
    skipped: Skipped

    def fit(self, images: Indices, folds: int, *, every_fold: bool, most: int = MOST_PATCHES) -> tuple[Heads, Indices]:
        """A head without each fold that was used, and last the one of all images. With each image's fold."""
        samples, count = self.masks.samples, len(self.legend.values)
        fold_of = np.full(len(samples), -1)
        fold_of[images] = assign_folds(images, np.zeros(len(samples), np.int32), samples.units, folds)
        rows, totals = self._sample(images, most)
        taught = np.unique(fold_of[rows["image"]])  # a fold without a patch is scored by the head of all images
        fold_of = np.where(np.isin(fold_of, taught), taught.searchsorted(fold_of), -1)

        def solve() -> Heads:
            # In the order of their first patches: the solver's rounding must not depend on how masks number them.
            learned = np.array(list(dict.fromkeys(rows["label"].tolist())), int)
            labels = (rows["label"][:, None] == learned).nonzero()[1]
            if len(learned) < 2 or len(taught) < 2:
                raise UsageError(
                    "a classifier needs two images, and two classes that each fill most of some patch: if things are "
                    "too small for that, raise --mask-scale"
                )
            x, y = (torch.from_numpy(values.copy()).to(dist.device()) for values in (rows["features"], labels))
            found = solver.solve(x, y, len(learned), fold_of[rows["image"]], every_fold=every_fold)
            shifts = _shifts(found, labels, totals[learned], fold_of[rows["image"]])
            weight, bias = torch.zeros(len(shifts), count, x.shape[1]), torch.full((len(shifts), count), _NEVER)
            weight[:, learned], bias[:, learned] = found.heads.weight.cpu(), found.heads.bias.cpu() + shifts
            return Heads(weight, bias)

        return dist.from_rank_zero(solve, "to solve the probe"), fold_of

    def score(self, images: Indices, heads: Heads, head_of: Callable[[int], int] = lambda image: -1) -> Outcomes:
        mine, count = {}, len(self.legend.values)
        for found in self.tiler.pixels(self.skipped, images, "scoring"):
            for image, pixels in found:
                truth = self.legend.classes(self.masks[image])
                guess = self.tiler.classify(pixels, heads.weight[head_of(image)], heads.bias[head_of(image)])
                guess, truth = guess[truth != IGNORED], truth[truth != IGNORED]
                mine[image] = [np.bincount(its, minlength=count) for its in (truth[guess == truth], truth, guess)]
        counts = dict(sorted(item for part in dist.all_gather_objects(mine) for item in part.items()))
        if not np.sum(list(counts.values())):
            raise UsageError("there is nothing to score on: the masks of the images that score have no scored pixel")
        scored = np.array(list(counts))
        return Outcomes(scored, self.masks.samples.units[scored], pixels=np.array(list(counts.values())))

    def _sample(self, images: Indices, most: int) -> tuple[NDArray[np.void], NDArray[np.int64]]:
        """Of each class, the patches that draw the lowest numbers, whichever rank sees them. With the totals."""
        count = len(self.legend.values)
        parts, totals = list[NDArray[np.void]](), np.zeros(count, np.int64)
        for found in self.tiler.pixels(self.skipped, images, "patches"):
            for image, pixels in found:
                truth = self.legend.classes(self.masks[image])
                for number, tile in enumerate(self.tiler.tiles(pixels)):
                    parts.append(_rows(tile, truth, count, image, number))
                    totals += np.bincount(parts[-1]["label"], minlength=count)
                    most = min(most, _MOST_NUMBERS // tile.patches.shape[2])
                    if sum(map(len, parts)) > 1.5 * most:
                        parts = [_lowest(np.concatenate(parts), most // count)]
        shares = dist.all_gather_objects((parts, totals, most))
        rows = np.concatenate([part for its, _, _ in shares for part in its])
        return _lowest(rows, min(its for _, _, its in shares) // count), np.sum([its for _, its, _ in shares], 0)


def _shifts(found: solver.Solution, labels: Indices, totals: NDArray[np.int64], folds: Indices) -> Tensor:
    """[heads, classes], to add to the logits. The sample favours rare classes, and so does mean IoU.

    So a logit gets back only a power of its class's true share (Menon et al., arXiv 2007.07314): the one under which
    held-out patches have the best mean IoU. A fold's own patches have no say in its head's.
    """
    weights, heads = totals / np.bincount(labels), len(found.heads.bias)
    shifts = np.log(weights) - _FAVOURS[:, None] * np.log(totals / totals.max())
    logits, truth, folds = found.out_of_fold.cpu().numpy(), labels[found.rows], folds[found.rows]
    ious = np.empty((len(shifts), heads))
    for number, shift in enumerate(shifts):
        guess = (logits + shift).argmax(1)
        for head in range(heads):
            says = weights[truth] * (folds != head)
            parts = (truth, says * (guess == truth)), (truth, says), (guess, says)
            counts = [np.bincount(classes, its_weights, len(totals)) for classes, its_weights in parts]
            ious[number, head] = scores.mean_iou(np.array(counts))
    return torch.from_numpy(shifts[np.nan_to_num(ious).argmax(0)]).float()


def _rows(tile: Tile, truth: NDArray[np.int16], count: int, image: int, number: int) -> NDArray[np.void]:
    """A patch teaches if its middle lies in the tile's core, and one class has more of its pixels than any other."""
    (height, width, features), truth = tile.patches.shape, truth[tile.box]
    cells, middles = [], []
    for length, patches, core in zip(truth.shape, (height, width), tile.core, strict=True):
        cells.append((2 * np.arange(length) + 1) * patches // (2 * length))
        middle = (np.arange(patches) + 0.5) * length / patches
        middles.append((middle >= core.start) & (middle < core.stop))
    places = (cells[0][:, None] * width + cells[1]) * (count + 1) + truth + 1
    votes = np.bincount(places.ravel(), minlength=height * width * (count + 1)).reshape(-1, count + 1)
    labels, is_clear = votes.argmax(1) - 1, (votes == votes.max(1, keepdims=True)).sum(1) == 1
    kept = np.flatnonzero(is_clear & (labels != IGNORED) & np.outer(*middles).ravel())
    fields: Any = [("draw", float), ("image", int), ("label", int), ("features", np.float32, features)]
    rows = np.empty(len(kept), fields)
    rows["draw"], rows["image"] = seeded.uniform(("patches", image, number), kept, 1)[:, 0], image
    rows["label"], rows["features"] = labels[kept], tile.patches.flatten(0, 1).cpu().numpy()[kept]
    return rows


def _lowest(rows: NDArray[np.void], each: int) -> NDArray[np.void]:
    """At most so many of each class, in the order of their draws."""
    order = np.lexsort((rows["draw"], rows["label"]))
    labels = rows["label"][order]
    kept = order[np.arange(len(rows)) - labels.searchsorted(labels) < each]
    return rows[kept[rows["draw"][kept].argsort()]]
