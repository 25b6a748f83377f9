"""A table as the data: its rows are the samples."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from common.errors import UsageError
from common.text import opener
from moco.config.options import LAYOUT_SETTINGS, LayoutOptions
from moco.samples.cache import cached, stamp
from moco.samples.files import Files, decoded, encoded
from moco.samples.layouts.cells import as_path
from moco.samples.layouts.channels import join_channel_files
from moco.samples.layouts.column import Column
from moco.samples.layouts.draft import NONE, Draft, few
from moco.samples.layouts.globs import Globs
from moco.samples.layouts.groups import find_groups
from moco.samples.layouts.ids import weigh_ids
from moco.samples.layouts.image_columns import image_columns
from moco.samples.layouts.joined import Joined, apply_tables
from moco.samples.layouts.joins import Finder, Pairs
from moco.samples.layouts.labelling import (
    TABLE_SUFFIXES,
    groups_from_other_tables,
    join_table,
    read_table,
)
from moco.samples.layouts.manifest import INSIDE
from moco.samples.layouts.masks import is_mask_name
from moco.samples.layouts.owners import find_owners
from moco.samples.layouts.roles import check_columns, interpret
from moco.samples.layouts.tables import PATH_HEADS, Table, has_image_suffix, plain_head
from moco.samples.listing import checksum, suffix_of
from moco.samples.table import Samples, Split

ReadSamples = Callable[[Path, LayoutOptions], Samples]


def read(path: Path, options: LayoutOptions, read_samples: ReadSamples) -> Samples:
    """Paths that lead to files are followed. Other cells, such as ids, are looked for in the data around the table."""
    if options.labels not in ((), (NONE,)):
        raise UsageError(f"{path.name} is a table itself: --labels goes with a folder or an archive")
    table = read_table(str(path), opener(path), has_image_suffix)
    if not (sample := table.sample()) and suffix_of(path.name) != "json":  # whose keys may be ids
        raise UsageError(f"{path} lists no images")
    columns = image_columns(table, has_image_suffix)
    columns += [n for n, head in enumerate(table.heads) if plain_head(head) in PATH_HEADS or not (head or columns)]
    first = [as_path(cells[columns[0]]) for cells in sample] if columns else []
    if any(INSIDE in cell for cell in first):  # a manifest
        return _look_around(path, first, options, read_samples)
    for column in columns:
        if (root := root_of(path, [as_path(cells[column]) for cells in sample])) is not None:
            build = partial(_follow, path, table, column, root, options)
            return cached([str(path), str(root), *(getattr(options, name) for name in LAYOUT_SETTINGS)], build)
    return _look_around(path, first, options, read_samples)


def root_of(table: Path, paths: list[str]) -> Path | None:
    """The folder that the paths are relative to: near the table, or else the current one."""
    home = table.parent
    for root in (home, home / table.stem, home / "images", Path.cwd(), home.parent, home.parent / table.stem):
        if 2 * sum(os.path.isfile(os.path.join(root, path)) for path in paths) >= len(paths):
            return root
    return None


def _follow(path: Path, table: Table, column: int, root: Path, options: LayoutOptions) -> Samples:
    globs = Globs(options)
    skipped = []

    def keeps(line: int, cell: str) -> bool:
        if not has_image_suffix(cell) and not os.path.isfile(os.path.join(root, cell)):
            skipped.append(f"{line} ({cell or 'empty'})")
            return False
        return not globs or globs.wants(cell)

    meaning = interpret(table, column, options, keeps, is_vouched_for=True)
    if not len(meaning.images):
        raise UsageError(f"no images of {path} are left by --include and --exclude")
    draft = Draft(Files.loose(root, meaning.images))
    draft.masks = _masks(table, column, meaning.images)
    _fill(draft, Joined(replace(table, name=path.name), meaning, _first_mentions(meaning.images)), options)
    beside = [each.path for each in os.scandir(path.parent) if suffix_of(each.name) in TABLE_SUFFIXES]
    beside = sorted(os.path.relpath(each, root) for each in beside if each != str(path) and os.path.isfile(each))
    documents, others = Files.loose(root, encoded(beside)), []
    if meaning.groups is None:
        others = groups_from_other_tables(draft, documents, options)
        find_groups(draft, options)
    find_owners(draft, documents, options)
    check_columns([table], options, others)
    weigh_ids(draft, options)
    if skipped:
        draft.note(f"left out, as they name no image: the lines {few(skipped)}")
    if options.channel_files:
        join_channel_files(draft, options.channel_files)
    draft.account.unmatched_globs = globs.unmatched()
    draft.account.watched += [stamp(path), stamp(root)]
    return draft.finish().with_provenance(listed_in=checksum(path.name, opener(path)))


def _masks(table: Table, column: int, images: pa.Array) -> pa.Array | None:
    """From a column of files that is headed like masks."""
    for number, head in enumerate(table.heads):
        if number != column and is_mask_name(head) and any(has_image_suffix(row[number]) for row in table.sample()):
            rows = (cells for _, cells in table.rows() if len(cells) > max(column, number) and cells[number])
            masks = {as_path(cells[column]): os.fsencode(as_path(cells[number])) for cells in rows}
            return pa.array(map(masks.get, decoded(images)), pa.large_binary())
    return None


def _first_mentions(paths: pa.Array) -> Pairs:
    """Each row's sample is the first row with its path."""
    keys = np.fromiter(map(hash, decoded(paths)), np.int64, len(paths))
    order = keys.argsort(kind="stable")
    return Pairs(np.arange(len(paths)), order[keys.searchsorted(keys, sorter=order)])


def _look_around(path: Path, first: list[str], options: LayoutOptions, read_samples: ReadSamples) -> Samples:
    """Or in the data that they name, as a manifest's do."""
    origins = {cell.partition(INSIDE)[0] for cell in first if INSIDE in cell}
    around = path.parent / origins.pop() if origins else path.parent
    plain = replace(options, labels=(NONE,), label_column=(), split_column="", group_column="", group_pattern="")
    missing = f"most files listed in {path} don't exist{f', such as {first[0]!r}' if first else ''}"
    try:
        whole = read_samples(around, plain)
    except UsageError as error:
        raise UsageError(f"{missing} ({error})") from None
    draft = Draft.named(whole.names())
    draft.masks = whole.table["mask"].combine_chunks()
    draft.splits = np.where(whole.splits == Split.UNUSED, Split.TRAIN, whole.splits).astype(np.int8)
    finder = Finder(draft)
    table = replace(read_table(str(path), opener(path), finder.names_image), name=path.name)
    if (joined := join_table(table, finder, options, is_named=True)) is None or not len(joined.pairs.rows):
        raise UsageError(f"{missing}, and no images in {around} have their names")
    check_columns([table], options)
    if joined.meaning.groups is None and whole.groups is not None:
        draft.groups = Column(whole.groups, list(whole.group_names))
    rows = _fill(draft, joined, options)
    if joined.meaning.groups is None:
        find_groups(draft, options)
    weigh_ids(draft, options)
    found = draft.finish()
    kind = found.provenance.group_kind
    found = found.with_columns(**{name: whole.table[name].take(rows) for name in ("place", "stamp", "mask")})
    found = replace(
        found, provenance=whole.provenance, held=whole.held, packed_bands=whole.packed_bands, origin=str(around)
    )
    watched = [*whole.provenance.watched, stamp(path)] if whole.held is None else []
    listed_in, is_chosen = checksum(path.name, opener(path)), draft.account.has_chosen_labels
    return found.with_provenance(listed_in=listed_in, watched=watched, has_chosen_labels=is_chosen, group_kind=kind)


def _fill(draft: Draft, joined: Joined, options: LayoutOptions) -> NDArray[np.int64]:
    """Keep a sample for each row, or one for each image if its rows have different labels. Returns those kept."""
    meaning = joined.meaning
    apply_tables(draft, [replace(joined, listed_split=None)], options=options, gives_labels=True, gives_splits=True)
    if meaning.labels is None and len(joined.table.heads) > 1 + len(meaning.sources):
        draft.note("no column is read as labels; --label-column names one")
    kept = joined.pairs.samples[np.lexsort((joined.pairs.samples, joined.pairs.rows))]
    if meaning.labels and not set(draft.labels.values) <= set(meaning.labels.values):
        kept = kept[np.sort(np.unique(kept, return_index=True)[1])]
    if not np.array_equal(kept, np.arange(len(draft))):
        draft.keep(kept)
    draft.apply_levels(options)
    draft.join_spellings()
    return kept
