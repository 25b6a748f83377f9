"""A table that names no images may say whose each slide or video is."""

from collections.abc import Mapping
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
from moco.samples.layouts.roles import GROUP_HEADS, is_id_head
from moco.samples.listing import checksum, suffix_of, without_suffix
from moco.samples.seen import GROUP_WORDS, plain_id

MOST_TABLES = 2000


def find_owners(draft: Draft, documents: Files, options: LayoutOptions) -> None:
    """Of the groups that are known, or of the ids that the files' names begin with."""
    if options.group_column or options.group_pattern:
        return
    texts = [number for number, name in enumerate(decoded(documents.names)) if suffix_of(name) in tables.TEXT_SUFFIXES]
    for number in filter(partial(may_have_groups, documents), texts[:MOST_TABLES]):
        name, open_ = documents.name(number), partial(documents.open, number)
        with suppress(UsageError):
            if head := _widen(draft, tables.from_text(name, open_, _has_a_number)):
                draft.watch(documents, [number])
                draft.account.checksums.add(name, checksum(name, open_))
                draft.note(f"{name}: groups from {head}")


def may_have_groups(documents: Files, number: int) -> bool:
    with documents.open(number) as file:
        start = file.read(2**11).replace(b"\0", b"").lower()
    return suffix_of(documents.name(number)) == "parquet" or any(word.encode() in start for word in GROUP_WORDS)


def _has_a_number(cell: str) -> bool:
    """As the ids have, and their heads don't."""
    return any(map(str.isdigit, cell))


def _widen(draft: Draft, table: tables.Table) -> str:
    """Returns the owners' head, if they have changed the groups."""
    heads = list(map(tables.plain_head, table.heads))
    named = [heads.index(head) for head in GROUP_HEADS if head in heads]
    if not named or any(tables.has_image_suffix(cell) for cells in table.sample() for cell in cells):
        return ""
    outer = named[0]
    for inner in [n for n, head in enumerate(table.heads) if n != outer and (n in named or is_id_head(head))]:
        rows = (cells for _, cells in table.rows() if len(cells) > max(inner, outer))
        pairs = {(plain_id(cells[inner]), value_of(cells[outer])) for cells in rows}
        if len(owners := dict(pairs)) < len(pairs):  # each patient's are counted from 1
            continue
        found = draft.groups.map(plain_id).map(owners.get)
        if 2 * found.filled.sum() <= len(draft):
            found = Column.of(map(partial(_owner_by_name, owners), draft))
        if 2 * found.filled.sum() > len(draft):
            before, draft.groups = draft.groups, wider(found, draft.groups)
            return table.heads[outer] if set(draft.groups.values) != set(before.values) else ""
    return ""


def _owner_by_name(owners: Mapping[str, str | None], path: str) -> str | None:
    parts = plain_id(without_suffix(path.rpartition("/")[2])).split()
    beginnings = reversed(list(accumulate(parts, "{} {}".format)))
    return next(filter(None, map(owners.get, beginnings)), None)
