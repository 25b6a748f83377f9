"""A table that names no images may say whose each slide, video or study is."""

from collections.abc import Container
from contextlib import suppress
from functools import partial
from itertools import accumulate

from common.errors import UsageError
from moco.config.options import LayoutOptions
from moco.samples.files import Files, decoded
from moco.samples.layouts import tables
from moco.samples.layouts.cells import value_of
from moco.samples.layouts.column import Column
from moco.samples.layouts.draft import Draft
from moco.samples.layouts.groups import wider
from moco.samples.layouts.heads import GROUP_HEADS, is_id_head, may_be_ids
from moco.samples.listing import checksum, suffix_of, without_suffix
from moco.samples.seen import GROUP_WORDS, plain_id

MOST_TABLES = 2000


def find_owners(draft: Draft, documents: Files, options: LayoutOptions) -> None:
    """Its key is a spare column of the same head, the groups that are known, or the ids that the names begin with."""
    if options.group_column or options.group_pattern:
        return
    texts = [number for number, name in enumerate(decoded(documents.names)) if suffix_of(name) in tables.TEXT_SUFFIXES]
    for number in texts[:MOST_TABLES]:
        name, open_ = documents.name(number), partial(documents.open, number)
        if not (draft.spare and suffix_of(name) in ("csv", "tsv")) and not may_have_groups(documents, number):
            continue
        with suppress(UsageError):
            before = set(draft.groups.values)
            if heads := _join(draft, tables.from_text(name, open_, _has_a_number)):
                draft.watch(documents, [number])
            if set(draft.groups.values) != before:
                draft.account.checksums.add(name, checksum(name, open_))
                draft.note(f"{name}: groups from {heads[0]}")


def may_have_groups(documents: Files, number: int) -> bool:
    with documents.open(number) as file:
        start = file.read(2**11).replace(b"\0", b"").lower()
    return suffix_of(documents.name(number)) == "parquet" or any(word.encode() in start for word in GROUP_WORDS)


def _has_a_number(cell: str) -> bool:
    """As the ids have, and their heads don't."""
    return any(map(str.isdigit, cell))


def _join(draft: Draft, table: tables.Table) -> list[str]:
    """A column that is headed like groups gives them, and others become spare. Returns their heads, its first."""
    if any(tables.has_image_suffix(cell) for cells in table.sample() for cell in cells):
        return []
    heads = list(map(tables.plain_head, table.heads))
    named = [heads.index(head) for head in GROUP_HEADS if head in heads]
    spare = {tables.plain_head(head): column for head, column in draft.spare.items()}
    keys = [n for n, head in enumerate(heads) if head and (head in spare or n in named or is_id_head(head))]
    for key in (key for key in keys if key not in named[:1] or heads[key] in spare):
        known = {plain_id(cells[key]) for _, cells in table.rows() if len(cells) > key}
        if (found := _keys_of_images(draft, known, spare.get(heads[key]))) is None:
            continue
        others = [number for number in dict.fromkeys([*named[:1], *range(len(heads))]) if number != key]
        for number in others:
            if (owners := _by_key(table, key, number)) is None:
                continue
            column = found.map(owners.get)
            if number in named[:1]:
                draft.groups = wider(column, draft.groups)
                draft.account.group_heads.append(table.heads[number])
            elif heads[number] and may_be_ids(table, number, column):
                draft.spare.setdefault(table.heads[number], column)
        return [table.heads[number] for number in others]
    return []


def _keys_of_images(draft: Draft, keys: Container[str], spare: Column[str] | None) -> Column[str] | None:
    """None unless most images have one."""
    for column in (draft.groups,) if spare is None else (spare, draft.groups):
        found = column.map(lambda value: plain_id(value) if plain_id(value) in keys else None)
        if 2 * found.filled.sum() > len(draft):
            return found
    found = Column.of(map(partial(_key_in_name, keys), draft))
    return found if 2 * found.filled.sum() > len(draft) else None


def _by_key(table: tables.Table, key: int, number: int) -> dict[str, str | None] | None:
    """None where a key has several values, as when each patient's slides are counted from 1."""
    rows = (cells for _, cells in table.rows() if len(cells) > max(key, number))
    pairs = {(plain_id(cells[key]), value_of(cells[number])) for cells in rows}
    return owners if len(owners := dict(pairs)) == len(pairs) else None


def _key_in_name(keys: Container[str], path: str) -> str | None:
    parts = plain_id(without_suffix(path.rpartition("/")[2])).split()
    beginnings = reversed(list(accumulate(parts, "{} {}".format)))
    return next(filter(keys.__contains__, beginnings), None)
