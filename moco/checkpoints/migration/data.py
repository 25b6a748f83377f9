"""Whether data is what a run saw, where that run has no table to say so. Format 1 never had one."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moco.checkpoints.format import DataRecord
from moco.samples.draws import hold_out
from moco.samples.layouts.arrays import ArraySource
from moco.samples.split import has_classes, own_split, roles, strata
from moco.samples.table import Samples

_HASHED_BYTES = 2**28  # of an array; beyond this, evenly spaced images stood for the rest


class Match(Enum):
    SAME = auto()
    RESIZED = auto()  # the same names and labels, but other sizes or pixels
    READ_DIFFERENTLY = auto()  # no file has changed, so our rules have
    UNSURE = auto()  # either


def compare(then: DataRecord, samples: Samples) -> Match:
    """`samples` are as today's rules read them."""
    if not then.clues:
        now = DataRecord.of(samples)
        return (
            Match.SAME if now.digest == then.digest else Match.RESIZED if now.reading == then.reading else Match.UNSURE
        )
    reading, _, sizes = then.clues["fingerprint"].partition("/")
    if len(samples) == then.images and any(map(reading.startswith, _fingerprints(samples))):
        return Match.SAME if sizes in ("", _hash(), _hash(samples.file_sizes())) else Match.RESIZED
    return Match.READ_DIFFERENTLY if _is_untouched(samples, then.clues) else Match.UNSURE


def with_its_split(then: DataRecord, samples: Samples) -> Samples:
    """For data that reads the same: as much of the run's split as it recorded, or as follows from its release."""
    if not then.clues or not (then.clues["is_probe"] or has_classes(samples)):
        return samples
    if split := {name: tensor.numpy() for name, tensor in then.clues["split"].items()}:
        scoring = np.union1d(split["val"], split["copies"]) if len(split["val"]) else split["val"]
        leaks = np.isin(np.arange(len(samples)), split["copies"])
        return samples.with_columns(role=roles(len(samples), split["train"], scoring), unit=split["sets"], leaks=leaks)
    teaching, scoring = own_split(samples)
    if not len(scoring):
        teaching, scoring = hold_out(teaching, strata(samples), samples.groups)
    samples = samples.with_columns(role=roles(len(samples), teaching, scoring))
    return samples.with_columns(unit=np.arange(len(samples), dtype=np.int32)) if then.clues["is_probe"] else samples


def _fingerprints(samples: Samples) -> Iterator[str]:
    """How format 1's began, for each kind of data."""
    tags = () if samples.tags is None else (samples.tags.sets, samples.tags.set_of)
    groups = () if samples.groups is None else (samples.groups,)
    names = np.frombuffer(b"".join(samples.names().to_pylist()), np.uint8)
    yield _hash(names, samples.splits, samples.labels, *tags, *groups)
    yield _hash(samples.splits, samples.labels, *groups)  # a user's Dataset, or data that a flag changed
    if isinstance(samples.held, ArraySource):
        pixels = [stack[:: max(1, stack.nbytes // _HASHED_BYTES)] for stack in samples.held.arrays]
        yield _hash(*pixels, samples.splits, samples.labels, *tags)
        yield _hash(samples.table["place"].to_numpy())  # some of their rows


def _hash(*arrays: NDArray[Any]) -> str:
    digest = hashlib.sha256()
    for values in arrays:
        digest.update(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:16]


def _is_untouched(samples: Samples, clues: Mapping[str, Any]) -> bool:
    """Since the run began. Moving other data into its place would change the status time of its top."""
    location = samples.provenance.location
    if location != clues["location"] or not os.path.exists(location):
        return False
    files = filter(None, map(samples.source.file, range(len(samples))))
    paths = (location, *(path for path, _, _ in samples.provenance.watched), *files)
    try:
        return bool(max(os.stat(location).st_ctime, *map(os.path.getmtime, paths)) < clues["began"])
    except OSError:
        return False
