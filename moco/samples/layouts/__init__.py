"""Recognise how a user's images are stored, and read that into a Samples. The data itself is never written to."""

import os
import re
import tarfile
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from common.errors import UsageError
from common.options import did_you_mean
from moco.config.options import LAYOUT_SETTINGS, LayoutOptions
from moco.samples.cache import cached
from moco.samples.files import decoded
from moco.samples.layouts import arrays, cifar, listed, parquet, rules
from moco.samples.layouts.column import Column
from moco.samples.layouts.draft import NONE, Draft
from moco.samples.layouts.files import Files, is_archive_name, is_image_name, suffix_of
from moco.samples.layouts.globs import Globs
from moco.samples.layouts.labelling import TABLE_SUFFIXES
from moco.samples.layouts.names import Names
from moco.samples.table import NO_LABEL, Samples, Split, coded

_RANGE = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")


def read_samples(location: str | os.PathLike[str], options: LayoutOptions | None = None) -> Samples:
    path, options = _absolute(location), options or LayoutOptions()
    try:
        dataset = _open(path, location, options)
    except OSError as error:
        raise UsageError(f"can't read {error.filename or path}: {error.strerror or error}") from None
    return with_flags(dataset, options)


def of_files(paths: Sequence[str]) -> Samples:
    """Single images, named as they were given."""
    for path in paths:
        if not os.path.isfile(path):
            raise UsageError(f"{path} is no file: give one folder, or any number of images")
    return Draft.named(Files.loose(Path.cwd(), Names.of(paths))).finish("files")


def data_name(location: str | os.PathLike[str]) -> str:
    """Part of the name of a run's folder, so it may never change."""
    path = _absolute(location)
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
    if options.group_pattern:
        pattern = re.compile(options.group_pattern)
        matches = map(pattern.search, decoded(samples.names()))
        groups = Column.of(match and match[min(1, pattern.groups)] for match in matches)
        if not groups.values:
            raise UsageError(f"--group-pattern {pattern.pattern} matches no path, such as {samples.source.name(0)}")
        note = f"groups: {len(groups.values):,} by --group-pattern, which {(~groups.filled).sum():,} paths don't match"
        samples = replace(samples.with_columns(group=coded(groups.codes, groups.values)), notes=[*samples.notes, note])
    return samples


def _absolute(location: str | os.PathLike[str]) -> Path:
    return Path(os.path.abspath(Path(location).expanduser()))


def _open(path: Path, location: object, options: LayoutOptions) -> Samples:
    name = data_name(path)
    if not path.exists() and _RANGE.search(path.name):
        return _indexed(path, path.parent, _shards(path), options)
    if not path.exists():
        beside = os.listdir(path.parent) if path.parent.is_dir() else []
        raise UsageError(f"no such folder or file: {location}{did_you_mean(path.name, beside)}")
    if cifar.is_cifar(path):
        return _chosen(cifar.read(path), options)
    if arrays.is_arrays(path):
        return _chosen(arrays.read(path), options)
    if path.is_dir():
        return _indexed(path, path, (), options)
    if is_image_name(path.name):
        return of_files([os.path.expanduser(str(location))])
    is_parquet = suffix_of(path.name) == "parquet" and bool(parquet.image_columns(path))
    if suffix_of(path.name) in TABLE_SUFFIXES and not is_parquet:
        return listed.read(path, name, options, read_samples)
    is_spreadsheet = suffix_of(path.name) in ("xlsx", "ods")  # which is a zip archive too
    if is_parquet or tarfile.is_tarfile(path) or (zipfile.is_zipfile(path) and not is_spreadsheet):
        return _indexed(path, path.parent, [path.name], options)
    if is_archive_name(path.name):
        raise UsageError(f"{path} is not a readable archive: was its download cut short?")
    raise UsageError(
        f"{path} is not a data set: give a folder of images, a zip or tar archive, .npz, .npy, or a table of paths "
        "as CSV, text, JSON or Parquet"
    )


def _shards(path: Path) -> list[str]:
    """shard-{000..003}.tar stands for four files."""
    match = _RANGE.search(path.name)
    assert match is not None
    names = []
    for number in range(int(match[1]), int(match[2]) + 1):
        names.append(f"{path.name[: match.start()]}{number:0{len(match[1])}d}{path.name[match.end() :]}")
        if not path.with_name(names[-1]).is_file():
            raise UsageError(f"no such file: {path.with_name(names[-1])}, which {path.name} takes in")
    if not names:
        raise UsageError(f"the range in {path.name} is empty")
    return names


def _chosen(dataset: Samples, options: LayoutOptions) -> Samples:
    """Arrays have no columns, but their images have names, such as x_train[7]."""
    columns = {*options.labels, *options.label_column, options.split_column, options.group_column} - {"", NONE}
    if columns:
        raise UsageError(f"arrays have no column or table {min(columns)}: write a table with moco check --manifest")
    if not (globs := Globs(options)):
        return dataset
    rows = np.flatnonzero(
        [globs.wants(dataset.source.name(row).partition("[")[0]) for row in range(len(dataset.source))]
    )
    if not len(rows):
        raise UsageError(
            f"no images are left by --include and --exclude; they have names such as {dataset.source.name(0)}"
        )
    return replace(dataset.subset(rows), warnings=globs.warnings())


def _indexed(path: Path, root: Path, packs: Sequence[str], options: LayoutOptions) -> Samples:
    settings = [getattr(options, name) for name in LAYOUT_SETTINGS]
    tables = [os.path.abspath(name) for name in options.labels if os.path.isfile(name)]
    samples = cached([str(path), settings, tables], partial(rules.index, root, packs, options))
    return replace(samples, name=data_name(path))
