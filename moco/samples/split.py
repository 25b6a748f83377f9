"""The one split: which images teach a classifier and which score it, for the kNN checks, `knn` and every probe.

An image counts in a score only if it owes nothing to what taught: it is no copy of such an image, nor of its group.
"""

import sys
from dataclasses import replace
from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

from common import dist
from common.errors import RunError, UsageError
from common.log import log_row
from common.seeded import sample
from common.text import counted
from moco.images.decode import Decoder
from moco.samples.copies import Hashes, chains, copy_sets, is_known, joined
from moco.samples.draws import Indices, hold_out
from moco.samples.hashing import hash_each_way
from moco.samples.seen import NOTHING, Seen
from moco.samples.table import Role, Samples, Split

# Among more images, the hold-out does not wait for all to be hashed. Copies that it parts are left out of the score.
_MOST_HASHED_FIRST = 50_000


class WithoutValidation(Enum):
    """What scores where the data has no validation split."""

    HOLD_OUT = auto()
    FOLDS = auto()  # all images teach, and cross-validation scores
    ALL = auto()  # the classifier is trained already


def strata(samples: Samples) -> NDArray[np.int32]:
    """What every split should have its share of. Combinations of tags are too many for that."""
    return samples.labels if samples.tags is None else np.zeros_like(samples.labels)


def own_split(samples: Samples) -> tuple[Indices, Indices]:
    """The labelled training images, and the labelled images of the data's own validation split, if it has one."""
    train = samples.train[samples.has_label[samples.train]]
    if (samples.splits == Split.TRAIN).any():
        for split in (Split.VAL, Split.TEST):
            val = np.flatnonzero((samples.splits == split) & samples.has_label)
            if np.isin(strata(samples)[val], strata(samples)[train]).any():
                return train, val
    return train, train[:0]


def has_classes(samples: Samples) -> bool:
    """Two or more, among the training images."""
    return len(np.unique(samples.labels[own_split(samples)[0]])) > 1


def scores_chosen_images(samples: Samples) -> bool:
    """Their score is no estimate of accuracy: typical images are easier than others, and unsure ones harder."""
    return samples.provenance.has_chosen_labels and not len(own_split(samples)[1])


def check_reading(samples: Samples) -> None:
    """Where the labels are in doubt, nothing is scored or predicted."""
    if samples.warnings:
        raise UsageError(f"the data may be misread: {samples.warnings[0]}")


def check_labels(samples: Samples, location: str | None) -> None:
    check_reading(samples)
    labels = samples.labels if samples.tags is None else samples.tags.set_of
    if len(np.unique(labels[own_split(samples)[0]])) < 2:
        raise UsageError(
            f"{location or 'the data'} has no labels to learn from: a classifier needs two or more classes, "
            "such as train/cat/ and train/dog/, or those that --labels and --label-column name"
        )


def divide(
    samples: Samples,
    decoder: Decoder,
    seen: Seen = NOTHING,
    otherwise: WithoutValidation = WithoutValidation.HOLD_OUT,
    *,
    most_teaching: int = sys.maxsize,
    most_scoring: int = sys.maxsize,
    max_skipped: float = 1.0,
) -> tuple[Samples, Seen]:
    """Adds the columns `role`, `unit` and `leaks`, where they are not there yet. Also gives all that will have taught.

    `seen` has taught the backbone. Only the images that `draw` gives within the two limits are read.
    """
    teaching, scoring = own_split(samples)
    holds_out = False
    if samples.column("role") is not None:
        teaching, scoring = samples.in_role(Role.TEACHES), samples.in_role(Role.SCORES)
    elif not len(scoring) and otherwise == WithoutValidation.ALL:
        teaching, scoring = teaching[:0], teaching
    elif not len(scoring) and otherwise == WithoutValidation.HOLD_OUT:
        holds_out = len(teaching) <= min(_MOST_HASHED_FIRST, most_teaching)
        if not holds_out:
            teaching, scoring = hold_out(teaching, strata(samples), samples.groups)

    images = np.union1d(sample(teaching, most_teaching, "kNN"), sample(scoring, most_scoring, "kNN"))
    ways = hash_each_way(samples.source, decoder, images)
    _check_readable(samples, images, ~is_known(ways[0]), scoring if len(scoring) else teaching, max_skipped)
    first_copy = _first_copies(seen, ways)
    if repeats := len(images) - len(np.unique(first_copy)):
        log_row("copies", f"{counted(repeats, 'repeat')} among the labelled images; moco check --duplicates names them")
    units = np.full(len(samples), -1, np.int32)
    units[images] = _units(samples, images, first_copy)
    if holds_out:
        teaching, scoring = hold_out(teaching, strata(samples), units)

    leaks = np.zeros(len(samples), bool)
    leaks[images] = (first_copy < len(seen.hashes)) | _is_of_a_group(samples, images, seen)
    leaks[scoring] |= np.isin(units[scoring], units[teaching]) & (units[scoring] >= 0)
    columns = {"role": roles(len(samples), teaching, scoring), "unit": units, "leaks": leaks}
    samples = samples.with_columns(**{name: new for name, new in columns.items() if samples.column(name) is None})
    teaches = np.isin(images, teaching)
    taught = np.concatenate([ways[0][teaches], *(hashes[teaches & (hashes != ways[0])] for hashes in ways[1:])])
    groups = _group_names(samples, teaching)
    kinds = (samples.provenance.group_kind,) if groups and samples.provenance.group_kind else ()
    return samples, seen | Seen(taught, groups, kinds=kinds)


def undivided(samples: Samples) -> Samples:
    return replace(samples, table=samples.table.drop_columns(["role", "unit", "leaks"]))


def roles(count: int, teaching: Indices, scoring: Indices) -> NDArray[np.int8]:
    column = np.full(count, Role.NONE, np.int8)
    column[teaching] = Role.TEACHES
    column[scoring] = Role.SCORES
    return column


def draw(samples: Samples, role: Role, most: int) -> Indices:
    """A fixed sample of those that teach or that score, which holds every smaller one. For kNN."""
    images = sample(samples.in_role(role), most, "kNN")
    images = images[samples.units[images] >= 0]  # the others may be copies, for all we know
    return images[~samples.leaks[images]] if role == Role.SCORES else images


def check_score(samples: Samples, otherwise: WithoutValidation = WithoutValidation.HOLD_OUT) -> None:
    """Refuses a split that leaves nothing to score on, and says what is left out."""
    scored = samples.in_role(Role.SCORES)
    if not len(scored) and otherwise == WithoutValidation.FOLDS:
        scored = samples.teaching
    no_groups = ""
    if samples.groups is not None:
        no_groups = "; if the groups don't matter, give --group-column none in place of any other flag for them"
    if not len(scored):
        raise UsageError(
            "no image can be held out to score on, as no class has two that are neither copies nor of one group"
            + no_groups
        )
    if samples.groups is not None and len(samples.scoring):
        sides = {"score": samples.groups[scored], "teach": samples.groups[samples.teaching]}
        for role, groups in sides.items():
            if len(groups) and (groups < 0).all() and len(own_split(samples)[1]):
                raise UsageError(f"the data has groups, but none of the images that {role} has one{no_groups}")
    why = "has taught the classifier or its backbone, or is a copy of one that has, or of the same group"
    leaking = int(samples.leaks[scored].sum())
    if leaking == len(scored):
        raise UsageError(
            f"there is nothing to score on: each of the {len(scored):,} images {why}. Give other images{no_groups}"
        )
    classes = strata(samples)[scored]
    if len(np.unique(classes[~samples.leaks[scored]])) == 1 < len(np.unique(classes)):
        raise UsageError(
            f"only one class is left to score on: each of {leaking:,} of the {len(scored):,} images {why}. "
            f"Give other images{no_groups}"
        )
    if scores_chosen_images(samples):
        log_row("score", "on images that moco select chose, which are no random sample; --random draws one")
    if leaking:
        dist.rank_zero_warn(f"{leaking:,} of {len(scored):,} images are left out of the score: each {why}")


def check_recorded(seen: Seen, *, is_assumed: bool) -> None:
    if not (seen.is_complete or is_assumed):
        raise UsageError(
            "these weights don't record which images' labels taught them, so a score may flatter: if none of those "
            "that score did, give --unseen"
        )


def _check_readable(
    samples: Samples, images: Indices, is_unreadable: NDArray[np.bool_], scoring: Indices, most: float
) -> None:
    """A score on the few that can be read would stand for them all."""
    for split in np.unique(samples.splits[scoring]):
        in_split = samples.splits[images] == split
        classes = strata(samples)[images]
        for label in np.unique(classes[in_split & is_unreadable]):
            of_class = is_unreadable[in_split & (classes == label)]
            if of_class.mean() > most:
                what = f" of {samples.classes[label]!r}" if samples.tags is None else ""
                raise RunError(
                    f"{of_class.sum():,} of {len(of_class):,} {Split(split).name.lower()} images{what} can't be read, "
                    f"which is more than --max-skipped {most:g}: mend them (moco check lists them), or raise the limit"
                )


def _first_copies(seen: Seen, ways: list[Hashes]) -> Indices:
    """For each image, the place of its first copy among those that were seen and then these."""
    places = np.arange(len(seen.hashes) + len(ways[0]))
    links = [np.column_stack([places, copy_sets(np.concatenate([seen.hashes, hashes]))[1]]) for hashes in ways]
    return joined(len(places), links)[len(seen.hashes) :]


def _group_names(samples: Samples, images: Indices) -> tuple[str, ...]:
    if samples.groups is None:
        return ()
    return tuple(samples.group_names[group] for group in np.unique(samples.groups[images]).tolist() if group >= 0)


def _is_of_a_group(samples: Samples, images: Indices, seen: Seen) -> NDArray[np.bool_]:
    if samples.groups is None:
        return np.zeros(len(images), bool)
    if (kind := samples.provenance.group_kind) and seen.kinds and kind not in seen.kinds:
        raise UsageError(
            f"the images that taught these weights are known by their {seen.kinds[0]}, and these by their {kind}: "
            "group both alike with --group-column or, if these are all of other groups, give --group-column none"
        )
    is_named = np.array([*seen.has_groups(samples.group_names), False])  # the last entry serves the group -1
    return is_named[samples.groups[images]]


def _units(samples: Samples, images: Indices, first_copy: Indices) -> Indices:
    links = [chains(first_copy)]
    if samples.groups is not None:
        links.append(chains(samples.groups[images]))
    return joined(len(images), links)
