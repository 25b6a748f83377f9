"""Tables beside the images give them labels, splits and groups. Where two sources disagree, the user must choose."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.errors import UsageError
from common.text import Open, opener
from moco.config.options import LayoutOptions
from moco.samples.cache import stamp
from moco.samples.files import Files, decoded
from moco.samples.layouts import parquet, tables
from moco.samples.layouts.column import Column, Label, side_by_side
from moco.samples.layouts.draft import NONE, Draft, few, words_of
from moco.samples.layouts.joins import Finder, IdFinder, Pairs, by_sample
from moco.samples.layouts.roles import LABEL_HEADS, Meaning, image_columns, interpret, missing_column
from moco.samples.layouts.splits import part_in_name
from moco.samples.layouts.tables import JSON_SUFFIXES, TEXT_SUFFIXES, NamesImage, Table
from moco.samples.listing import checksum, suffix_of, without_suffix
from moco.samples.table import Split

TABLE_SUFFIXES = TEXT_SUFFIXES | JSON_SUFFIXES | {"parquet"}
_UNREAD_SUFFIXES = frozenset("xlsx xls ods mat pkl pickle h5 hdf5 npy npz feather".split())
_OUTPUT_WORDS = frozenset("submission submissions prediction predictions preds features duplicates".split())
_TELLING_WORDS = frozenset("label labels split splits annotation annotations annos truth metadata setid".split())
_MOST_TABLES, _LARGEST_JSON = 2000, 2**26


@dataclass(frozen=True)
class Joined:
    table: Table
    meaning: Meaning
    pairs: Pairs
    warnings: Sequence[str] = ()

    @property
    def name(self) -> str:
        return self.table.name

    def labels(self, column: Column[Label] | None = None) -> tuple[NDArray[np.int64], Column[Label]]:
        """An image whose rows have different labels has them all, as tags."""
        column = column or self.meaning.labels
        assert column is not None
        samples, labels, several = by_sample(column, self.pairs)
        merged: Column[Label] = Column.of(
            tuple(sorted({tag for label in values for tag in (label if isinstance(label, tuple) else [label])}))
            for values in several.values()
        )
        return samples, labels.with_rows(np.array([*several], np.int64), merged)


def read_table(name: str, open_: Open, names_image: NamesImage) -> Table:
    if suffix_of(name) == "parquet":
        return parquet.table(name, open_)
    return (tables.from_json if suffix_of(name) in JSON_SUFFIXES else tables.from_text)(name, open_, names_image)


def join_table(table: Table, finder: Finder | IdFinder, options: LayoutOptions) -> Joined | None:
    """None if it names none of the images."""
    if not (columns := image_columns(table, finder.names_image)):
        return None

    def is_a_sample(line: int, cell: str) -> bool:
        """A row of totals is none, and has no say in what the columns mean. A missing image's row has."""
        return bool(re.search(r"[\d.]", cell)) or finder.names_image(cell)

    meaning = interpret(table, columns[0], options, is_a_sample)
    *beside, name = table.name.split("/")
    if (part := part_in_name(name)) is None and beside:
        part = part_in_name(beside[-1])
    pairs = finder.join(meaning.images, tuple(beside), part)
    if not len(pairs.rows) and not pairs.ambiguous:
        return None
    return _by_folder(table, meaning, pairs) if pairs.by_folder else Joined(table, meaning, pairs)


def _by_folder(table: Table, meaning: Meaning, pairs: Pairs) -> Joined:
    """Where several rows name one folder, only what they agree on holds for its images."""
    folders, dropped = Column.of(decoded(meaning.images)), []
    if len(folders.values) == len(folders.codes):
        return Joined(table, meaning, pairs)
    for role in ("labels", "parts", "groups"):
        column = getattr(meaning, role)
        if column is not None and len(side_by_side([folders, column]).values) > len(folders.values):
            setattr(meaning, role, None)
            dropped.append(role.replace("parts", "splits"))
    meaning.used = [words for words in meaning.used if words.partition(" ")[0] not in dropped]
    if meaning.open_labels and meaning.labels is None:
        dropped, meaning.open_labels = [*dropped, "labels"], {}
    doubt = (
        f"the {' and '.join(dropped)} of {table.name} are not used: its rows name only folders, such as "
        f"{folders.values[0]}, and differ within them. Add a column of paths, or give --labels none"
    )
    return Joined(table, meaning, pairs, [doubt] if dropped else [])


def label_from_tables(samples: Draft, documents: Files, options: LayoutOptions, columns_seen: Sequence[Table]) -> None:
    """`columns_seen` are tables that have been used already, and whose columns the flags may name too."""
    if options.labels == (NONE,):
        samples.account.label_tables[NONE] = 0
        return
    finder = Finder(samples)
    joined, unused = list[Joined](), list[str]()
    if options.labels:
        joined = [_named_table(name, samples, documents, finder, options) for name in options.labels]
    else:
        joined, unused = _found_tables(samples, documents, finder, options)
    if missing := missing_column([*columns_seen, *(each.table for each in joined)], options):
        raise UsageError(missing)
    is_asked = bool(options.labels or options.label_column)
    # A table of the class folders, such as one of their full names, labels nothing.
    by_class = not is_asked and samples.labels.values and not samples.groups.values
    used = _give_labels(samples, [j for j in joined if not (by_class and j.pairs.by_folder)], overrules=is_asked)
    used |= _give_splits(samples, joined, options)
    for each in joined:
        samples.account.warnings += each.warnings
        samples.account.notes += each.table.notes
        if each.meaning.groups is not None:
            rows, groups, _ = by_sample(each.meaning.groups, each.pairs)
            samples.groups, used = samples.groups.with_rows(rows, groups), used | {each.name}
        if each.pairs.ambiguous:
            samples.warn(
                f"{each.pairs.ambiguous:,} rows of {each.name} fit several images, and are not used: give them more "
                "of their paths, or leave out the other images with --exclude"
            )
    _account(
        samples,
        [each for each in joined if each.name in used],
        [*unused, *(j.name for j in joined if len(j.table.heads) > 1)],
        used,
    )


def _named_table(name: str, samples: Draft, documents: Files, finder: Finder, options: LayoutOptions) -> Joined:
    """A file, or else a path inside the data."""
    inside = next((number for number, other in enumerate(decoded(documents.names)) if other == name), None)
    if (path := Path(name).expanduser()).is_file():
        samples.account.watched.append(stamp(path.absolute()))
        samples.account.label_tables[os.path.abspath(path)] = checksum(name, opener(path))
        is_below = path.absolute().is_relative_to(documents.root)
        name = path.absolute().relative_to(documents.root).as_posix() if is_below else name
        table = read_table(name, opener(path), finder.names_image)
    elif inside is not None:
        _watch(samples, documents, inside)
        samples.account.label_tables[name] = checksum(name, partial(documents.open, inside))
        table = read_table(name, partial(documents.open, inside), finder.names_image)
    else:
        raise UsageError(f"--labels {name}: no such file, here or in the data")
    if (joined := join_table(table, finder, options)) is None:
        raise UsageError(f"--labels {name}: none of its columns names these images, such as {samples.name(0)}")
    return joined


def _found_tables(
    samples: Draft, documents: Files, finder: Finder, options: LayoutOptions
) -> tuple[list[Joined], list[str]]:
    """Those that name the images, and the names of the others. A file that is named for one image is no table."""
    candidates, sidecars, unmatched, unused, joined = [], list[int](), list[int](), [], list[Joined]()
    for number, name in enumerate(decoded(documents.names)):
        base, suffix = name.rpartition("/")[2], suffix_of(name)
        if suffix not in TABLE_SUFFIXES | _UNREAD_SUFFIXES or not _OUTPUT_WORDS.isdisjoint(words_of(base)):
            continue
        if len(documents) > 3 and _owner(name, finder) and part_in_name(base) is None:
            sidecars += [number] if suffix == "json" else []
        elif suffix in _UNREAD_SUFFIXES or (suffix == "json" and documents.sizes[number] > _LARGEST_JSON):
            unused.append(name)
        else:
            candidates.append(number)
    for number in sorted(candidates, key=lambda number: documents.name(number).count("/"))[:_MOST_TABLES]:
        name, found = documents.name(number), None
        _watch(samples, documents, number)
        try:
            found = join_table(read_table(name, partial(documents.open, number), finder.names_image), finder, options)
        except UsageError as error:
            if _mentions_images(documents, number, finder):
                raise UsageError(f"{error}. To go without it, give --exclude '{name}'") from None
        joined += [found] if found else []
        unmatched += [] if found else [number]
    by_id = next((IdFinder(j.meaning.ids, j.pairs) for j in joined if j.meaning.ids and not j.pairs.by_folder), None)
    for number in unmatched:
        name, found = documents.name(number), None
        with suppress(UsageError):
            if by_id is not None:
                found = join_table(read_table(name, partial(documents.open, number), by_id.names_image), by_id, options)
        joined += [found] if found else []
        unused += [] if found else [name]
    table = None if samples.labels.values else _sidecar_table(documents, sidecars, finder, options)
    if table and (found := join_table(table, finder, options)):
        joined.append(found)
        candidates += sidecars
    matter = {
        each.name
        for each in joined
        if each.meaning.used or each.meaning.open_labels or _part_of_list(each.name.rpartition("/")[2]) is not None
    }
    for number in candidates:
        name = documents.name(number)
        if name in matter or _owner(name, finder):
            samples.account.checksums.add(name, checksum(name, partial(documents.open, number)))
    return joined, unused


def _watch(samples: Draft, documents: Files, number: int) -> None:
    with suppress(OSError):
        path = os.path.join(documents.root, documents.name(number))
        if documents.is_loose[number]:
            samples.account.watched.append(stamp(path))


def _mentions_images(documents: Files, number: int, finder: Finder) -> bool:
    with documents.open(number) as file:
        words = file.read(2**14).decode(errors="ignore").replace("\0", "").translate(_TO_SPACES).split()
    return sum(finder.names_image(word) and not word.isdecimal() for word in words) > 1


_TO_SPACES = str.maketrans(dict.fromkeys(",;|\"'", " "))


def _owner(name: str, finder: Finder) -> str | None:
    """The image that a file is named for, as a.json is for a.jpg; or the folder, as a/a_labels.json is for a/."""
    folder, _, base = name.rpartition("/")
    stem, own = without_suffix(base.rpartition(".")[0]), folder.rpartition("/")[2]
    if finder.names_image(stem):
        return f"{folder}/{stem}".lstrip("/")
    return f"{folder}/{own}" if own and stem.startswith(own) and finder.names_image(own) else None


def _sidecar_table(documents: Files, numbers: Sequence[int], finder: Finder, options: LayoutOptions) -> Table | None:
    """JSON files beside the images, a row each, if they hold labels."""

    def records() -> Iterator[tuple[int, dict[str, Any]]]:
        for number in numbers:
            with suppress(ValueError, RecursionError):
                if isinstance(content := json.loads(documents.read(number)), dict):
                    fields = {key: value for key, value in content.items() if key in wanted or is_label(key)}
                    yield number, {"path": _owner(documents.name(number), finder), **fields}

    def is_label(key: str) -> bool:
        return tables.plain_head(key) in (*LABEL_HEADS, "split")

    wanted = {*options.label_column, options.split_column, options.group_column}
    if not any(len(record) > 1 for _, record in islice(records(), 20)):
        return None
    return tables.from_records("the JSON files beside the images", records)


def _give_labels(samples: Draft, joined: Sequence[Joined], *, overrules: bool) -> set[str]:
    """Returns the names of the tables that were used. One that only renames the folders' classes says how."""
    used, renamed, givers = set[str](), dict[Label, Label](), list[tuple[Joined, NDArray[np.int64], Column[Label]]]()
    if overrules and any(each.meaning.labels for each in joined):
        samples.class_folders = ()
        samples.labels = Column.empty(len(samples))
    known = samples.labels
    for each in joined:
        fitting = [column for column in each.meaning.open_labels.values() if _renaming(known, *each.labels(column))]
        fitting += [c for c in each.meaning.open_labels.values() if set(c.values) <= set(known.values)]
        if (column := each.meaning.labels or next(iter(fitting), None)) is None:
            is_needed = not any(other.meaning.labels for other in joined) and not known.filled[each.pairs.samples].all()
            if each.meaning.open_labels and is_needed:
                samples.warn(
                    f"{each.name} may have labels in {few(each.meaning.open_labels, 6)}: choose with --label-column"
                )
                used.add(each.name)
            continue
        rows, labels = each.labels(column)
        if (renaming := _renaming(known, rows, labels)) is None:
            samples.warn(
                f"{each.name} has other labels than the folders, which are used: for its, give --labels '{each.name}'; "
                "to say that this is right, --labels none"
            )
        else:
            renamed |= renaming
            givers.append((each, rows, labels))
        used.add(each.name)

    result, first_giver = known, np.full(len(samples), -1, np.int32)
    for number, (each, rows, labels) in enumerate(givers):
        labels = labels.map(lambda label: renamed.get(label, label))
        if known.values and labels.values and set(labels.values).isdisjoint(known.values):
            samples.warn(
                f"{each.name} is not used, as its labels ({few(map(str, labels.values))}) are not the folders' "
                f"({few(map(str, known.values))}): give tables for all splits with --labels"
            )
            continue
        before, result = result, result.with_rows(rows, labels)
        if len(clashes := rows[before.filled[rows] & (before.codes[rows] != result.codes[rows])]):
            other = givers[first_giver[clashes[0]]][0].name
            samples.warn(
                f"{other} and {each.name} give {samples.name(clashes[0])} different labels, so no table's are used: "
                "choose with --labels"
            )
            return used
        first_giver[rows] = number
        if not known.values:
            samples.class_order = samples.class_order or each.meaning.class_order
    samples.labels = result
    return used


def _renaming(known: Column[Label], rows: NDArray[np.int64], labels: Column[Label]) -> dict[Label, Label] | None:
    """From a table's labels to the known ones of the same images. None unless that is one to one."""
    both = known.filled[rows] & labels.filled
    pairs = np.divmod(
        np.unique(labels.codes[both] * np.int64(len(known.values)) + known.codes[rows[both]]), max(1, len(known.values))
    )
    if any(len(set(codes.tolist())) < len(codes) for codes in pairs):
        return None
    return {labels.values[theirs]: known.values[ours] for theirs, ours in zip(*pairs, strict=True)}


def _give_splits(samples: Draft, joined: Sequence[Joined], options: LayoutOptions) -> set[str]:
    """A column of splits, or else the table's name. Unless asked to, neither moves an image out of val/ or test/."""
    parts, first_giver, used = np.full(len(samples), -1, np.int8), np.zeros(len(samples), np.int32), set[str]()
    for number, each in enumerate(joined if options.split_column != NONE else ()):
        base = each.name.rpartition("/")[2]
        if each.meaning.parts is not None:
            rows, column, several = by_sample(each.meaning.parts, each.pairs)
            given = column.spread(column.values, Split.TRAIN)
            given[[*several]] = [max(values) for values in several.values()]  # what validates never trains
        elif (part := _part_of_list(base)) is not None and not options.split_column and not _repeats_folders(each):
            rows, given = each.pairs.samples, np.full(len(each.pairs.samples), part)
        else:
            continue
        if len(clashes := rows[(parts[rows] >= 0) & (parts[rows] != given)]):
            samples.warn(
                f"{joined[first_giver[clashes[0]]].name} and {each.name} put {samples.name(clashes[0])} in different "
                "splits, so no table's are used: choose with --labels, once for each table"
            )
            return {other.name for other in joined}
        parts[rows], first_giver[rows] = given, number
        used.add(each.name)
        if each.meaning.parts is None and (samples.splits[rows] != given).any():
            each.meaning.used.append(f"the {Split(given[0]).name.lower()} split")
    is_free = (samples.splits == Split.TRAIN) | (samples.splits == Split.UNUSED) | bool(options.split_column)
    samples.splits = np.where((parts >= 0) & is_free, parts, samples.splits).astype(np.int8)
    return used


def _repeats_folders(each: Joined) -> bool:
    """Then its rows are some of their images."""
    return each.pairs.by_folder and len(each.meaning.images.unique()) < len(each.meaning.images)


def _part_of_list(name: str) -> Split | None:
    """trainval.txt and train_test_split.txt list several splits."""
    parts = {part for word in words_of(name) if (part := part_in_name(word)) is not None}
    return parts.pop() if len(parts) == 1 and {"trainval", "partition"}.isdisjoint(words_of(name)) else None


def _account(samples: Draft, joined: Sequence[Joined], tables_seen: Sequence[str], used: set[str]) -> None:
    telling = [each for each in joined if each.meaning.used]
    for each in telling[:6]:
        rows = len(each.meaning.images)
        absent = rows - each.pairs.rows_found() - each.pairs.ambiguous
        note = (
            f"; {absent:,} of its {rows:,} rows name no image that is here"
            if absent and not _repeats_folders(each)
            else ""
        )
        samples.note(f"{each.name}: {', '.join(each.meaning.used)}{note}")
    if len(telling) > 6:
        samples.note(f"and {len(telling) - 6:,} more tables")
    unused = [name for name in tables_seen if name not in used]
    has_splits = (samples.splits != Split.TRAIN).any()

    def may_matter(name: str) -> bool:
        words = set(words_of(name.rpartition("/")[2]))
        is_about_splits = (
            bool(words & {"split", "splits", "setid"}) or part_in_name(name.rpartition("/")[2]) is not None
        )
        is_telling = suffix_of(name) not in ("txt", "json") or bool(words & _TELLING_WORDS) or is_about_splits
        return (is_telling and not samples.labels.values) or (is_about_splits and not has_splits)

    if doubtful := list(filter(may_matter, unused)):
        samples.warn(
            f"no labels or splits were read from {few(doubtful)}: if they hold any, name the table with --labels, and "
            "its --label-column or --split-column; to go without, give --labels none"
        )
    elif unused:
        samples.note(f"not used: {few(unused)}")
