"""Recognise how a user's images are stored, and read that into a Samples. The data itself is never written to."""

import difflib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from common.errors import UsageError
from common.text import counted, opener
from moco.config.options import LAYOUT_SETTINGS, LayoutOptions
from moco.samples import listing
from moco.samples.cache import cached
from moco.samples.files import Files, decoded, encoded
from moco.samples.layouts import arrays, cifar, listed, parquet, rules
from moco.samples.layouts.column import Column
from moco.samples.layouts.draft import NONE, Draft, few, label_table_names
from moco.samples.layouts.globs import Globs
from moco.samples.layouts.labelling import TABLE_SUFFIXES
from moco.samples.table import NO_LABEL, Samples, Split, coded

_MANY = 5  # images: a random split seldom puts so many of a class on one side, and none on the other
_ALIKE, _MOST_COMPARED = 0.88, 20  # difflib's ratio, by which hypoplasia is not like hyperplasia


def read_samples(location: str | os.PathLike[str], options: LayoutOptions | None = None) -> Samples:
    options = options or LayoutOptions()
    path = listing.absolute(location)
    with listing.readable(path):
        listing.check_exists(location)
        samples = _read(path, location, options)
        samples = replace(samples, name=samples.name or data_name(path))
    return with_flags(samples.with_provenance(location=str(path)), options)


def of_files(paths: Sequence[str]) -> Samples:
    """Single images, named as they were given."""
    for path in paths:
        if not os.path.isfile(path):
            raise UsageError(f"{path} is no file: give one folder, or any number of images")
    return replace(Draft(Files.loose(Path.cwd(), encoded(paths))).finish(), name="files")


def data_name(location: str | os.PathLike[str]) -> str:
    """Part of the name of a run's folder, so it may never change."""
    path = listing.absolute(location)
    is_whole = path.is_dir() and not (cifar.is_cifar(path) or arrays.is_arrays(path))
    return path.name if is_whole else path.name.partition(".")[0]


def with_flags(samples: Samples, options: LayoutOptions) -> Samples:
    """Those that mean the same for every layout."""
    nothing = partial(coded, np.full(len(samples), NO_LABEL), [])
    if options.label_column == (NONE,):
        samples = replace(samples.with_columns(label=nothing()), tag_names=None)
    if options.split_column == NONE:
        samples = samples.with_columns(split=np.full(len(samples), Split.TRAIN, np.int8))
    if options.group_column == NONE:
        samples = samples.with_columns(group=nothing())
    if not options.label_column and samples.tags is None:
        samples = replace(
            samples, warnings=[*samples.warnings, *_renamed_classes(samples), *_misspelt_classes(samples)]
        )
    return _grouped_by(re.compile(options.group_pattern), samples) if options.group_pattern else samples


def _renamed_classes(samples: Samples) -> Iterator[str]:
    """A doubt, where each of two splits has a class that the other lacks, and chance won't explain it."""

    def common(split: Split, least: int) -> set[str]:
        counts = np.bincount(samples.labels[(samples.splits == split) & samples.has_label])
        return {samples.classes[label] for label in np.flatnonzero(counts >= least).tolist()}

    split = Split.VAL if common(Split.VAL, 1) else Split.TEST
    only_trained = sorted(common(Split.TRAIN, _MANY) - common(split, 1))
    only_scored = sorted(common(split, _MANY) - common(Split.TRAIN, 1))
    if only_trained and only_scored and len(common(split, 1)) > 1:  # test/unknown/ is no class
        yield (
            f"only train has {few(only_trained)}, and only {split.name.lower()} has {few(only_scored)}: "
            "give a class one name or, if they are other classes, give --label-column or --split-column none"
        )


def _misspelt_classes(samples: Samples) -> Iterator[str]:
    """A doubt, where a class of one image is spelled almost like one of several."""
    counts = np.bincount(samples.labels[samples.has_label], minlength=len(samples.classes)).tolist()
    words = {name: count for name, count in zip(samples.classes, counts, strict=True) if not re.search(r"\d", name)}
    common = [name for name, count in words.items() if count > 2]
    for name in [name for name, count in words.items() if count == 1][:_MOST_COMPARED]:
        for other in difflib.get_close_matches(name, common, 1, _ALIKE):
            yield f"one image has the class {name!r}, beside {other!r}: mend it or, if it is meant, give --label-column"


def _grouped_by(pattern: re.Pattern[str], samples: Samples) -> Samples:
    """A path that the pattern misses may be of any group. One where it matches no text is of none."""
    matches = map(pattern.search, decoded(samples.names()))
    found = Column.of(match and (match[min(1, pattern.groups)] or "") for match in matches)
    groups = found.map(lambda name: name or None)
    if not groups.values:
        raise UsageError(f"--group-pattern {pattern.pattern} matches no path, such as {samples.source.name(0)}")
    doubts = []
    if len(missed := np.flatnonzero(~found.filled & samples.has_label)):
        doubts.append(
            f"--group-pattern misses {counted(len(missed), 'labelled image')}, such as "
            f"{samples.source.name(missed[0])}: widen it or, if those are of no group, end it with |$"
        )
    return replace(
        samples.with_columns(group=coded(groups.codes, groups.values)),
        notes=[*samples.notes, f"groups: {len(groups.values):,} by --group-pattern"],
        warnings=[*samples.warnings, *doubts],
    )


def _read(path: Path, location: object, options: LayoutOptions) -> Samples:
    if listing.is_range(path):
        return _indexed(path, path.parent, listing.shards(path), options)
    if cifar.is_cifar(path):
        return _chosen(arrays.from_arrays(path, cifar.load(path), options).with_provenance(kind="cifar"), options)
    if arrays.is_arrays(path):
        return _chosen(arrays.from_arrays(path, arrays.load(path), options), options)
    if path.is_dir():
        return _indexed(path, path, (), options)
    suffix = listing.suffix_of(path.name)
    if suffix in listing.IMAGE_SUFFIXES:  # a list of itself
        samples = of_files([os.path.expanduser(str(location))])
        return samples.with_provenance(listed_in=listing.checksum(path.name, opener(path)))
    is_parquet = suffix == "parquet" and bool(parquet.image_columns(path))
    if suffix in TABLE_SUFFIXES and not is_parquet:
        return listed.read(path, options, read_samples)
    if is_parquet or listing.is_archive(path):
        return _indexed(path, path.parent, [path.name], options)
    if listing.is_archive_name(path.name):
        raise UsageError(f"{path} is not a readable archive: was its download cut short?")
    raise UsageError(
        f"{path} is not a data set: give a folder of images, a zip or tar archive, .npz, .npy, or a table of paths "
        "as CSV, text, JSON or Parquet"
    )


def _chosen(samples: Samples, options: LayoutOptions) -> Samples:
    """Arrays have no columns, but their images have names, such as x_train[7]."""
    columns = {*options.label_column, options.split_column} - {"", NONE}
    if columns and options.labels in ((), (NONE,)):
        raise UsageError(f"arrays have no column {min(columns)}: write a table with moco check --manifest")
    if not (globs := Globs(options)):
        return samples
    rows = np.flatnonzero([globs.wants(name.partition("[")[0]) for name in decoded(samples.names())])
    if not len(rows):
        raise UsageError(
            f"no images are left by --include and --exclude; they have names such as {samples.source.name(0)}"
        )
    return samples.subset(rows).with_provenance(unmatched_globs=globs.unmatched())


def _indexed(path: Path, root: Path, packs: Sequence[str], options: LayoutOptions) -> Samples:
    settings = [getattr(options, name) for name in LAYOUT_SETTINGS]
    return cached([str(path), settings, label_table_names(options)], partial(rules.index, root, packs, options))
