"""Which images teach a classifier and which score it, such that none that scores is a copy of one that taught."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from common import dist, seeded
from common.errors import UsageError
from common.log import log_row
from common.text import counted
from moco.checkpoints.format import NOTHING, Checkpoint, Taught
from moco.config.options import InputOptions
from moco.samples.copies import copy_sets, joined
from moco.samples.data import Data
from moco.samples.hashing import hash_images
from moco.samples.split import hold_out, units
from moco.samples.table import Samples, Split

Indices = NDArray[np.int64]
_STORED = ("train", "val", "copies", "sets")


@dataclass(frozen=True)
class Division:
    train: Indices
    val: Indices  # empty where cross-validation scores
    copies: Indices  # these would have scored, but taught already
    sets: NDArray[np.int32]  # for each image of the data, its copies and its group as one number; -1 without a label
    taught: Taught

    def stored(self) -> dict[str, torch.Tensor]:
        """So that a resume need not read every image again."""
        return {name: torch.from_numpy(getattr(self, name)) for name in _STORED}

    @classmethod
    def restored(cls, probe: Checkpoint) -> "Division":
        stored: dict[str, Any] = {name: probe.extra(name) for name in _STORED}
        return cls(**{name: tensor.numpy() for name, tensor in stored.items()}, taught=probe.taught or NOTHING)


def strata(samples: Samples) -> NDArray[np.int32]:
    """What every split should have its share of. Combinations of tags are too many for that."""
    return samples.labels if samples.tags is None else np.zeros_like(samples.labels)


def own_split(samples: Samples) -> tuple[Indices, Indices]:
    """The labelled training images, and the labelled images of the data's own validation split, if it has one."""
    train = samples.train[samples.has_label[samples.train]]
    for part in (Split.VAL, Split.TEST) if (samples.splits == Split.TRAIN).any() else ():
        val = np.flatnonzero((samples.splits == part) & samples.has_label)
        if np.isin(strata(samples)[val], strata(samples)[train]).any():
            return train, val
    return train, train[:0]


def check_labels(samples: Samples, options: InputOptions) -> None:
    train = own_split(samples)[0]
    if len(np.unique((samples.labels if samples.tags is None else samples.tags.set_of)[train])) < 2:
        raise UsageError(
            f"{options.data or 'the data'} has no labels to learn from: a classifier needs two or more classes, "
            "such as train/cat/ and train/dog/"
        )


def divide(
    data: Data, options: InputOptions, *, holds_out: bool, before: Taught = NOTHING, as_released: bool = False
) -> Division:
    """`before` has taught the backbone. A probe that the first release began keeps its training images."""
    samples, (train, val) = data.samples, own_split(data.samples)
    labelled = np.union1d(train, val)
    hashes = hash_images(samples.source, data.decoder(options), labelled)
    first_copy = copy_sets(np.concatenate([before.hashes, hashes]))[1][len(before.hashes) :]
    copy_of = np.full(len(samples.source), -1)
    copy_of[labelled] = first_copy
    sets = np.full(len(samples.source), -1, np.int32)
    if not as_released:
        sets[labelled] = _sets(samples, labelled, first_copy)
    if not len(val) and holds_out:
        train, val = hold_out(train, strata(samples), None if as_released else sets)
        if not len(val):
            raise UsageError(
                "no image can be held out to score on, as no class has two that are neither copies nor of one group"
            )
    scored = val if len(val) else train
    is_seen = (copy_of[scored] < len(before.hashes)) | (np.isin(copy_of[scored], copy_of[train]) & bool(len(val)))
    is_seen |= _is_of_a_group(samples, scored, set(before.groups))
    in_fine_tuning = ", here or in the backbone's fine-tuning" if len(before.hashes) else ""
    _check_some_unseen(is_seen, f"is a training image or a copy of one{in_fine_tuning}")
    taught = Taught(
        np.concatenate([before.hashes, hashes[np.isin(labelled, train)]]),
        [*before.groups, *_groups_of(samples, train)],
    )
    if together := len(labelled) - len(np.unique(first_copy)):
        log_row(
            "copies", f"{counted(together, 'repeat')} among the labelled images; moco check --duplicates names them"
        )
    return Division(train, val[~is_seen] if len(val) else val, scored[is_seen], sets, taught)


def taught_the_backbone(weights: Checkpoint | None) -> Taught:
    if weights is None or (taught := weights.backbone_taught) is None:
        return NOTHING
    if not len(taught.hashes):
        dist.rank_zero_warn(
            f"{weights.path} comes from a fine-tuning, and does not record which images taught it: the score holds if "
            "none of these did"
        )
    return taught


def taught_by_its_train_split(data: Data, options: InputOptions) -> Taught:
    return Taught(hash_images(data.samples.source, data.decoder(options), own_split(data.samples)[0]), [])


def unseen(data: Data, options: InputOptions, taught: Taught) -> Division:
    """To score a trained probe: the validation split, or else all labelled images, less those that taught it."""
    samples, (train, val) = data.samples, own_split(data.samples)
    scored = val if len(val) else train
    hashes = hash_images(samples.source, data.decoder(options), scored)
    first_copy = copy_sets(np.concatenate([taught.hashes, hashes]))[1][len(taught.hashes) :]
    # Groups that cross the data's own splits are the user's choice, and have a warning of their own.
    groups = set(taught.groups).difference(_groups_of(samples, train) if len(val) else ())
    is_seen = (first_copy < len(taught.hashes)) | _is_of_a_group(samples, scored, groups)
    _check_some_unseen(is_seen, "taught this probe, or is a copy of one that did, or of the same group")
    sets = np.full(len(samples.source), -1, np.int32)
    sets[scored] = _sets(samples, scored, first_copy)
    return Division(train if len(val) else val, scored[~is_seen], scored[is_seen], sets, taught)


def _check_some_unseen(is_seen: NDArray[np.bool_], why: str) -> None:
    if is_seen.all():
        raise UsageError(f"there is nothing to score on: each of the {len(is_seen):,} images {why}. Give other images")
    if is_seen.any():
        dist.rank_zero_warn(f"{is_seen.sum():,} of {len(is_seen):,} images are left out of the score: each {why}")


def _groups_of(samples: Samples, images: Indices) -> list[str]:
    groups = [] if samples.groups is None else np.unique(samples.groups[images]).tolist()
    return [samples.group_names[group] for group in groups if group >= 0]


def _is_of_a_group(samples: Samples, images: Indices, names: set[str]) -> NDArray[np.bool_]:
    if samples.groups is None:
        return np.zeros(len(images), bool)
    return np.array([*(name in names for name in samples.group_names), False])[samples.groups[images]]


def _sets(samples: Samples, images: Indices, first_copy: Indices) -> Indices:
    groups = [] if samples.groups is None else [_chains(samples.groups[images])]
    return joined(len(images), [_chains(first_copy), *groups])


def _chains(numbers: NDArray[np.integer]) -> NDArray[np.int64]:
    """Pairs that link the places with equal numbers, except -1."""
    order = np.argsort(numbers, kind="stable")
    pairs = np.column_stack([order[:-1], order[1:]])
    return pairs[(numbers[pairs[:, 0]] == numbers[pairs[:, 1]]) & (numbers[pairs[:, 0]] >= 0)]


def assign_folds(indices: Indices, samples: Samples, sets: NDArray[np.int32], count: int) -> Indices:
    """For each image, its fold. Whole sets are dealt out class by class, so that the folds are alike."""
    firsts, unit_of = units(indices, sets)
    if len(firsts) < 2:
        raise UsageError("cross-validation needs two images that are neither copies nor of one group")
    shuffled = seeded.permutation(("folds",), len(firsts))
    dealt = shuffled[np.argsort(strata(samples)[firsts][shuffled], kind="stable")]
    return (dealt.argsort() % min(count, len(firsts)))[unit_of]
