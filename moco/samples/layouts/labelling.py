"""Finding the tables beside the images, reading them, and joining them to the images."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from common.errors import UsageError
from common.text import Open, opener
from moco.config.options import LayoutOptions
from moco.samples.cache import stamp
from moco.samples.files import Files, decoded
from moco.samples.layouts import parquet, tables
from moco.samples.layouts.column import Column, side_by_side
from moco.samples.layouts.draft import NONE, Draft, few, is_of_the_path, split_named, words_of
from moco.samples.layouts.heads import has_predictions
from moco.samples.layouts.image_columns import image_columns, rival_ids
from moco.samples.layouts.joined import Joined, apply_tables, is_a_selection
from moco.samples.layouts.joins import Finder
from moco.samples.layouts.owners import MOST_TABLES, may_have_groups
from moco.samples.layouts.roles import Meaning, check_columns, has_columns, interpret
from moco.samples.layouts.sidecars import Sidecars
from moco.samples.layouts.splits import split_in_name
from moco.samples.layouts.tables import JSON_SUFFIXES, TEXT_SUFFIXES, NamesImage, Table
from moco.samples.listing import absolute, checksum, suffix_of

TABLE_SUFFIXES = TEXT_SUFFIXES | JSON_SUFFIXES | {"parquet"}
_UNREAD_SUFFIXES = frozenset("xlsx xls ods mat pkl pickle h5 hdf5 npy npz feather".split())
_OUTPUT_WORDS = frozenset("submission submissions prediction predictions preds features duplicates".split())
_LABEL_WORDS = frozenset("label labels annotation annotations truth classes".split())
_EXPORT = "export them as CSV with the heads path and label"
_LARGEST_JSON = 2**26


def read_table(name: str, open_: Open, names_image: NamesImage) -> Table:
    if suffix_of(name) == "parquet":
        return parquet.table(name, open_)
    return (tables.from_json if suffix_of(name) in JSON_SUFFIXES else tables.from_text)(name, open_, names_image)


def join_table(table: Table, finder: Finder, options: LayoutOptions, *, is_named: bool = False) -> Joined | None:
    """None if it names none of the images."""
    if not (columns := image_columns(table, finder.names_image)):
        return None

    def is_a_sample(line: int, cell: str) -> bool:
        """A row of totals is none, and has no say in what the columns mean. A missing image's row has."""
        return bool(re.search(r"[\d.]", cell)) or finder.names_image(cell)

    if is_a_selection(table) and NONE not in options.label_column and not has_columns(table, options.label_column):
        options = replace(options, label_column=())  # the flag is for the tables that it adds to
    *beside, name = table.name.split("/")
    split = split_in_name(name)
    is_titled = not _LABEL_WORDS.isdisjoint(words_of(name)) or split_named(name.partition(".")[0]) is not None
    is_a_list = not any(map(tables.plain_head, table.heads[1:])) and (split is not None or not finder.has_classes)
    meaning = interpret(table, columns[0], options, is_a_sample, is_vouched_for=is_named or is_titled or is_a_list)
    meaning.warnings += rival_ids(table, finder.names_image) if meaning.sources else ()
    if split is None and beside:
        split = split_in_name(beside[-1])
    pairs = finder.join_each_split(meaning.images, tuple(beside), split, meaning.splits)
    if not len(pairs.rows) and not pairs.ambiguous:
        return None
    if pairs.by_folder and len(meaning.images.unique()) < len(meaning.images):
        _drop_what_differs_within_folders(table, meaning)
        return Joined(table, meaning, pairs)
    splits = set(map(split_in_name, words_of(name))) - {None}  # trainval.txt and train_test_split.txt list several
    lists_one = len(splits) == 1 and "trainval" not in words_of(name) and not meaning.warnings
    is_wanted = meaning.splits is None and not options.split_column and not has_predictions(table)
    return Joined(table, meaning, pairs, listed_split=splits.pop() if lists_one and is_wanted else None)


def _drop_what_differs_within_folders(table: Table, meaning: Meaning) -> None:
    folders = Column.of(decoded(meaning.images))
    for role in list(meaning.sources):
        if len(side_by_side([folders, getattr(meaning, role)]).values) > len(folders.values):
            meaning.drop(role)
            meaning.warnings.append(
                f"the {role} of {table.name} are not used: its rows name only folders, such as {folders.values[0]}, "
                "and differ within them. Add a column of paths, or give --labels none"
            )


def label_from_tables(draft: Draft, documents: Files, options: LayoutOptions, columns_seen: Sequence[Table]) -> None:
    """`columns_seen` are tables that have been used already, and whose columns the flags may name too."""
    if options.labels == (NONE,):
        draft.account.label_tables[NONE] = 0
        others = groups_from_other_tables(draft, documents, options)
        check_columns([*columns_seen, *others], LayoutOptions(group_column=options.group_column))
        return
    finder = Finder(draft)
    unread: dict[str, bool] = {}
    if options.labels:
        joined = [_named_table(name, draft, documents, finder, options) for name in options.labels]
        if all(each.is_a_selection for each in joined):
            joined = [*_tables_that_they_add_to(joined, draft, documents, finder, options), *joined]
    else:
        joined, unread = _found_tables(draft, documents, finder, options)
    is_asked = bool(options.labels or options.label_column)
    apply_tables(draft, joined, options=options, gives_labels=is_asked, gives_splits=bool(options.split_column))
    for each in joined:
        for number in each.documents if each.account() else ():
            name = documents.name(number)
            draft.account.checksums.add(name, checksum(name, partial(documents.open, number)))
    others = groups_from_other_tables(draft, documents, options, [it.name for it in joined]) if options.labels else []
    check_columns([*columns_seen, *(each.table for each in joined)], options, others)
    unused = unread | {each.name: False for each in joined if each.is_unused and not has_predictions(each.table)}
    _account_for_unused(draft, unused, options)


def _tables_that_they_add_to(
    selections: Sequence[Joined], draft: Draft, documents: Files, finder: Finder, options: LayoutOptions
) -> list[Joined]:
    """The data's own, unless the images were chosen as if those gave no labels."""
    chosen = np.concatenate([each.pairs.samples for each in selections])
    found = [each for each in _found_tables(draft, documents, finder, options)[0] if not each.is_a_selection]
    labelled = (each.labels()[0] for each in found if each.meaning.labels)
    return [] if any(np.isin(chosen, samples).any() for samples in labelled) else found


def groups_from_other_tables(
    draft: Draft, documents: Files, options: LayoutOptions, used: Collection[str] = ()
) -> list[Table]:
    """Choosing the table of labels does not switch off the groups that another one gives. Returns those tables."""
    if options.group_column == NONE or is_of_the_path(options.group_column) or options.group_pattern:
        return []
    for_groups = LayoutOptions(label_column=(NONE,), group_column=options.group_column)
    names = enumerate(decoded(documents.names))
    candidates = [(number, name) for number, name in names if suffix_of(name) in TABLE_SUFFIXES and name not in used]
    finder, others = Finder(draft), []
    for number, name in candidates[:MOST_TABLES]:
        found = None
        if may_have_groups(documents, number):
            found = _try_table(documents, number, finder, for_groups)
        elif suffix_of(name) in ("csv", "tsv"):  # the other kinds often come one for each image
            with suppress(UsageError):
                found = _try_table(documents, number, finder, for_groups)
        if found is None:
            continue
        others.append(found.table)
        draft.watch(documents, [number])
        _take_groups(draft, found, partial(documents.open, number))
    return others


def _take_groups(draft: Draft, found: Joined, open_: Open) -> None:
    found.give_groups(draft)
    if found.meaning.groups is not None:
        draft.account.checksums.add(found.name, checksum(found.name, open_))
        draft.note(f"{found.name}: groups from {found.meaning.sources['groups']}")


def _account_for_unused(draft: Draft, unused: Mapping[str, bool], options: LayoutOptions) -> None:
    """By name, with whether each may hold labels."""

    def may_hold_out(name: str) -> bool:
        base = name.rpartition("/")[2]
        return bool(split_in_name(base)) or not {"split", "splits"}.isdisjoint(words_of(base))

    if unused:
        draft.note(f"not used for labels or splits: {few(unused)}")
    labels = [name for name, may_label in unused.items() if may_label]
    if labels and not draft.labels.values and not options.label_column:
        draft.warn(f"no labels can be read from {few(labels)}: {_EXPORT}, or go without by --labels none")
    splits = list(filter(may_hold_out, unused))
    if splits and draft.labels.values and not draft.splits.any() and not options.split_column:
        draft.warn(
            f"no splits can be read from {few(splits)}, so the images that are to be held out would train: give "
            "--labels a table with the heads path and split, or go without by --split-column none"
        )


def _named_table(name: str, draft: Draft, documents: Files, finder: Finder, options: LayoutOptions) -> Joined:
    """A file, or else a path inside the data."""
    path = absolute(name)
    if path.is_file():
        open_ = opener(path)
        draft.account.watched.append(stamp(path))
        draft.account.label_tables[str(path)] = checksum(name, open_)
        if path.is_relative_to(documents.root):
            name = path.relative_to(documents.root).as_posix()
    elif (inside := documents.names.index(os.fsencode(name)).as_py()) >= 0:
        open_ = partial(documents.open, inside)
        draft.watch(documents, [inside])
        draft.account.label_tables[name] = checksum(name, open_)
    else:
        raise UsageError(f"--labels {name}: no such file, here or in the data")
    if (joined := join_table(read_table(name, open_, finder.names_image), finder, options, is_named=True)) is None:
        raise UsageError(f"--labels {name}: no column of it names these images, such as {draft.name(0)}: {_EXPORT}")
    return joined


def _found_tables(
    draft: Draft, documents: Files, finder: Finder, options: LayoutOptions
) -> tuple[list[Joined], dict[str, bool]]:
    """Those that name the images; and the others, with whether they may hold labels all the same."""
    sidecars = Sidecars(draft, documents, finder)
    candidates = []
    unread = {}
    for number, name in enumerate(decoded(documents.names)):
        suffix = suffix_of(name)
        words = words_of(name.rpartition("/")[2])
        if suffix not in TABLE_SUFFIXES | _UNREAD_SUFFIXES or not _OUTPUT_WORDS.isdisjoint(words):
            continue
        if len(documents) > 3 and sidecars.add(number):
            continue
        if suffix in _UNREAD_SUFFIXES or (suffix == "json" and documents.sizes[number] > _LARGEST_JSON):
            unread[name] = not _LABEL_WORDS.isdisjoint(words_of(name))
        else:
            candidates.append(number)
    candidates = sorted(candidates, key=lambda number: documents.name(number).count("/"))[:MOST_TABLES]
    draft.watch(documents, candidates)
    joined = []
    for number in candidates:
        if found := _try_table(documents, number, finder, options):
            joined.append(replace(found, documents=[number]))
        else:
            name = documents.name(number)
            unread[name] = suffix_of(name) in JSON_SUFFIXES and _mentions_images(documents, number, finder)
            if suffix_of(name) == "json":
                _groups_from_json(draft, documents, number, finder, options)
    if draft.labels.values and not options.label_column:  # which no other key of theirs may replace
        options = replace(options, label_column=(NONE,))
    if (table := sidecars.table(options)) and (found := join_table(table, finder, options)):
        draft.watch(documents, sidecars.numbers)
        joined.append(replace(found, documents=sidecars.numbers))
    return joined, unread


def _groups_from_json(draft: Draft, documents: Files, number: int, finder: Finder, options: LayoutOptions) -> None:
    """Its labels can't be read, but it may say of each image which video it is of."""
    name, open_ = documents.name(number), partial(documents.open, number)
    if options.group_column or options.group_pattern:
        return
    with suppress(UsageError, ValueError, RecursionError):
        if found := join_table(tables.images_in_json(name, open_), finder, LayoutOptions(label_column=(NONE,))):
            _take_groups(draft, found, open_)


def _try_table(documents: Files, number: int, finder: Finder, options: LayoutOptions) -> Joined | None:
    """A file that can't be read as a table is refused only if it mentions the images."""
    name = documents.name(number)
    try:
        return join_table(read_table(name, partial(documents.open, number), finder.names_image), finder, options)
    except UsageError as error:
        if _mentions_images(documents, number, finder):
            raise UsageError(f"{error}. To go without it, give --exclude '{name}'") from None
    return None


def _mentions_images(documents: Files, number: int, finder: Finder) -> bool:
    with documents.open(number) as file:
        words = re.findall(r"[^\s,;|\"']+", file.read(2**14).decode(errors="ignore").replace("\0", ""))
    return sum(finder.names_image(word) and not word.isdecimal() for word in words) > 1
