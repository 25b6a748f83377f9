"""The table that a run stores, and finding its images again: by name and stamp, and without any rule of layout."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from common.errors import UsageError
from common.text import opener
from moco.config.options import LayoutOptions
from moco.samples import listing
from moco.samples.cache import is_fresh
from moco.samples.files import MISSING, Files, FilesBuilder, Place, decoded, encoded, size_of
from moco.samples.ipc import DamagedTable, deserialise, serialise
from moco.samples.layouts import arrays, cifar, read_samples
from moco.samples.layouts.draft import NONE, label_table_names
from moco.samples.layouts.globs import Globs
from moco.samples.layouts.labelling import TABLE_SUFFIXES
from moco.samples.listing import Containers, Member, checksum, suffix_of
from moco.samples.table import Provenance, Samples, unpack_others

__all__ = ["ChangedData", "DamagedTable", "files_named", "rejoin", "serialise"]


class ChangedData(UsageError):
    """The message is a short phrase that says how."""


def rejoin(
    stored: bytes | pa.Buffer,
    data: str | Samples,
    options: LayoutOptions,
    *,
    may_have_mended: bool = False,
    minds_labels: bool = False,
) -> Samples:
    """The stored rows and columns, with the places and stamps that the images have in this data now.

    With `may_have_mended`, files may have other sizes than they had. If it `minds_labels`, a table that was added may
    give no other labels, splits or groups: only that is told by the rules.
    """
    then = deserialise(stored)
    if isinstance(data, Samples):
        return _in_samples(then, data, may_have_mended)
    if then.provenance.kind == "dataset":
        raise ChangedData("it was a PyTorch data set")
    listing.check_exists(data)
    path = listing.absolute(data)
    has_same_tables = label_table_names(options) in ([], list(then.provenance.label_tables))
    if str(path) == then.provenance.location and has_same_tables and is_fresh(then):
        return then
    with listing.readable(path):
        now = _at(then, path, options, may_have_mended, minds_labels)
    return now.with_provenance(location=str(path), watched=())


def files_named(samples: Samples, names: pa.Array) -> Files:
    """Other files of the same data, such as masks. Those that are not there are MISSING."""
    provenance = samples.provenance
    if not provenance.containers:
        return Files.loose(provenance.root, names)
    return _find(names, _list(Path(samples.origin or provenance.location), provenance.opened))


def _at(then: Samples, path: Path, options: LayoutOptions, may_have_mended: bool, minds_labels: bool) -> Samples:
    provenance = then.provenance
    is_listed = provenance.listed_in is not None
    if is_listed and not (path.is_file() and checksum(path.name, opener(path)) == provenance.listed_in):
        raise ChangedData(f"{path.name} is not the table that it was")
    home = path
    if then.origin:
        home = _moved(then.origin, provenance, path)
        then = replace(then, origin=str(home))
    if provenance.kind != "files":
        found = _check_arrays(provenance, home)
        if provenance.label_tables or options.labels not in ((), (NONE,)):
            nothing = Files.loose(home.parent, encoded([]))
            then = then.with_provenance(label_tables=_label_tables(then, nothing, path, options))
        if provenance.opened:
            return _in_arrays(then, found)
    if provenance.kind != "files" or (is_listed and not then.origin):
        return _in_files(then, Files.loose(_root_of_list(then, path), encoded([])), may_have_mended)

    present = _list(home, provenance.opened)
    now = _in_files(then, present, may_have_mended)
    others, checksums = unpack_others(provenance.others)
    _check_same(checksums, _checksums(present, checksums))
    if not is_listed:
        new = np.flatnonzero(pc.invert(pc.is_in(present.names, pa.concat_arrays([then.files.names, others]))))
        _check_none_added(then, present.take(new), others, Globs(options))
        tables = [name for name in map(present.name, new.tolist()) if suffix_of(name) in TABLE_SUFFIXES]
        if minds_labels and tables and not _is_labelled_alike(then, read_samples(path, options)):
            raise ChangedData(f"{tables[0]} is new, and the labels, splits or groups are no longer the same")
        now = now.with_provenance(label_tables=_label_tables(then, present, path, options))
    return now


def _moved(old: str, provenance: Provenance, path: Path) -> Path:
    """What lay beside the data has moved along with it, or else stayed."""
    along = listing.absolute(path / os.path.relpath(old, provenance.location))
    with suppress(UsageError):
        if along.exists() or (listing.is_range(along) and listing.shards(along)):
            return along
    return Path(old)


def _root_of_list(then: Samples, path: Path) -> Path:
    """The folder that a list's paths start in: the first that holds most of them."""
    some = list(decoded(then.files.take(np.arange(0, len(then.files), 1 + len(then.files) // 200)).names))
    roots = [_moved(then.provenance.root, then.provenance, path), Path(then.provenance.root), Path.cwd()]
    for root in roots:
        if 2 * sum(os.path.isfile(root / name) for name in some) >= len(some):
            return root
    return roots[0]


def _list(path: Path, opened: Mapping[str, str]) -> Files:
    """Every file of the data, with the members of the archives and the rows of the Parquet files that were opened."""
    files = FilesBuilder()
    containers = Containers()

    def add_members(members: Iterator[Member], prefix: str) -> None:
        for member in members:
            if prefix + member.name in opened:
                add_members(containers.members_of(member), opened[prefix + member.name])
            else:
                files.add(prefix + member.name, member.size, member.place)

    root = path if path.is_dir() else path.parent
    if path.is_dir():
        names: Iterable[str] = ("/".join((*folder, name)) for folder, names in listing.walk(path) for name in names)
    elif listing.is_range(path):
        names = listing.shards(path)
    elif suffix_of(path.name) == "parquet" or not listing.is_archive(path):
        names = [path.name]
    else:  # a lone archive's name is no part of its members'
        add_members(containers.members(path), "")
        names = []
    for name in names:
        if name not in opened:
            files.add(name, size_of(f"{root}/{name}", otherwise=0), Place())
        elif suffix_of(name) == "parquet":
            for row, (size, place) in enumerate(containers.rows(root / name, opened[name])):
                files.add(f"{name}[{row}]", size, place)
        else:
            add_members(containers.members(root / name), opened[name])
    return files.build(root, containers.paths)


def _find(names: pa.Array, present: Files, offsets: NDArray[np.int64] | None = None) -> Files:
    """The files of these names. Those that are not listed are looked for on disk, and may be MISSING."""
    unlisted = names.filter(pc.invert(pc.is_in(names, present.names)))
    present = present.followed_by(Files.loose(present.root, unlisted))
    if len(unlisted) == len(present) == len(names):
        return present
    rows = np.array(pc.index_in(names, present.names))
    if offsets is not None and present.containers:  # an archive can hold one name twice
        firsts = pc.index_in(present.names, present.names).to_numpy()
        repeats = np.flatnonzero(firsts != np.arange(len(present)))
        by_offset = {(firsts[row], present.table["offset"][row].as_py()): row for row in repeats}
        for number in np.flatnonzero(np.isin(rows, firsts[repeats])):
            rows[number] = by_offset.get((rows[number], offsets[number]), rows[number])
    return present.take(rows)


def _in_files(then: Samples, present: Files, may_have_mended: bool) -> Samples:
    before = then.files
    now = _find(before.names, present, before.table["offset"].to_numpy())
    changed = now.sizes != before.sizes
    _refuse(before.names.filter(changed & (now.sizes == MISSING)), "gone")
    if not may_have_mended:
        _refuse(before.names.filter(changed), "of another size")
    columns = now.as_columns(len(now) // len(then))
    return then.with_columns(**columns).with_provenance(root=now.root, containers=now.containers)


def _refuse(names: pa.Array, how: str) -> None:
    if len(names) == 1:
        raise ChangedData(f"{next(decoded(names))} is {how}")
    if len(names):
        raise ChangedData(f"{len(names):,} images are {how}, such as {next(decoded(names))}")


def _checksums(present: Files, names: Iterable[str]) -> dict[str, int]:
    """Of those that are there."""
    found = _find(encoded(names), present)
    rows = np.flatnonzero(found.sizes != MISSING).tolist()
    return {found.name(row): checksum(found.name(row), partial(found.open, row)) for row in rows}


def _check_same(then: Mapping[str, int], now: Mapping[str, int]) -> None:
    for name, value in then.items():
        if now.get(name) != value:
            raise ChangedData(f"{name}, which the labels were read from, {'has changed' if name in now else 'is gone'}")


def _label_tables(then: Samples, present: Files, path: Path, options: LayoutOptions) -> Mapping[str, int]:
    """--labels may name them in a new place, or be left out."""
    before = then.provenance.label_tables
    names = label_table_names(options)
    if not names:
        names = [str(_moved(name, then.provenance, path)) if os.path.isabs(name) else name for name in before]
    if len(names) != len(before) or (NONE in names) != (NONE in before):
        raise ChangedData(f"--labels was {', '.join(before) or 'not given'}")
    now = dict(zip(names, before.values(), strict=True))
    if NONE not in now:
        _check_same(now, _checksums(present, now))
    return now


def _is_labelled_alike(then: Samples, now: Samples) -> bool:
    columns = ["name", "label", "split", "group"]
    return then.table.select(columns).equals(now.table.select(columns)) and len(then.warnings) == len(now.warnings)


def _check_none_added(then: Samples, new: Files, others: pa.Array, globs: Globs) -> None:
    """A new image counts, unless a flag leaves it out or it lies where all images were left out, as masks are."""
    if not len(new):
        return
    folders = {os.path.dirname(name) for name in decoded(others) if suffix_of(name) in listing.IMAGE_SUFFIXES}
    folders -= set(map(os.path.dirname, decoded(then.files.names)))
    holders = set(map(suffix_of, then.provenance.opened))
    if suffix_of(then.files.name(0)) == listing.ARRAY:
        holders.add(listing.ARRAY)

    def counts(row: int) -> bool:
        name = new.name(row)
        if suffix_of(name) in holders or (name.endswith("]") and "parquet" in holders):
            return not globs.excludes(name)
        is_wanted = globs.wants(name) and os.path.dirname(name) not in folders
        return is_wanted and listing.is_image(name, partial(new.open, row))

    _refuse(encoded(map(new.name, filter(counts, range(len(new))))), "new")


def _check_arrays(provenance: Provenance, path: Path) -> arrays.Arrays:
    """Returns them all."""
    if provenance.kind == "cifar" and not cifar.is_cifar(path):
        raise ChangedData("it was a download of CIFAR")
    if provenance.kind == "arrays" and not path.is_dir() and suffix_of(path.name) not in ("npy", "npz"):
        raise ChangedData("it was NumPy's arrays")
    found = cifar.load(path) if provenance.kind == "cifar" else arrays.load(path)
    if suffix_of(path.name) == "npy" and len(provenance.opened) == 1:  # the file's name is the array's
        found = dict(zip(provenance.opened, found.values(), strict=False))
    others, checksums = unpack_others(provenance.others)
    known = {*decoded(others), *provenance.opened}
    for key in provenance.opened:
        if key not in found:
            raise ChangedData(f"the array {key} is gone")
    for key, values in found.items():
        if key not in known and values.ndim >= 3 and provenance.listed_in is None:
            raise ChangedData(f"the array {key} is new")
    _check_same(checksums, {key: arrays.checksum(found[key]) for key in checksums if key in found})
    return found


def _in_arrays(then: Samples, found: arrays.Arrays) -> Samples:
    opened = then.provenance.opened
    for key, description in opened.items():
        if not description.endswith(f" {found[key].shape}"):
            raise ChangedData(f"the array {key} is {found[key].shape}, and was {description.partition(' ')[2]}")
    source = arrays.ArraySource(found, opened)
    stamps = source.stamps()[then.table["place"].to_numpy()]
    _refuse(then.names().filter(stamps != then.table["stamp"].to_numpy()), "different")
    return replace(then, held=source)


def _in_samples(then: Samples, now: Samples, may_have_mended: bool) -> Samples:
    """Those that the caller has made already, as of a PyTorch data set."""
    if len(then) != len(now):
        raise ChangedData(f"{len(then):,} images then, {len(now):,} now")
    rows = pc.index_in(then.names(), now.names())
    _refuse(then.names().filter(rows.is_null()), "gone")
    _check_same(unpack_others(then.provenance.others)[1], unpack_others(now.provenance.others)[1])
    found = now.table if then.names() == now.names() else now.table.take(rows)
    if not may_have_mended or now.held is not None:
        _refuse(then.names().filter(found["stamp"].to_numpy() != then.table["stamp"].to_numpy()), "different")
    joined = then.with_columns(place=found["place"], stamp=found["stamp"])
    return replace(joined, provenance=now.provenance, held=now.held, origin=now.origin)
