"""Which column of a table names the images."""

import re
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

from moco.samples.layouts.heads import (
    LABEL_HEADS,
    title_of,
)
from moco.samples.layouts.masks import is_mask_name
from moco.samples.layouts.tables import PATH_HEADS, Table, has_image_suffix, plain_head

_SAYS_IMAGE = re.compile("image|img|photo|picture|frame|file|path", re.IGNORECASE)


def image_columns(table: Table, names_image: Callable[[str], bool]) -> list[int]:
    """Those that name images in most rows, the likeliest first. Masks come last, and labels are none."""
    return list(_ranks(table, names_image))


def rival_ids(table: Table, names_image: Callable[[str], bool]) -> Iterator[str]:
    """A doubt, where two columns name the images equally well. A count of the rows fits numbered files too."""
    for (best, rank), (other, its) in pairwise(list(_ranks(table, names_image).items())[:2]):
        if rank == its and rank.lacks_suffix and any(cells[other] != cells[best] for cells in table.sample()):
            yield (
                f"in {table.name}, both {title_of(table, best)} and {title_of(table, other)} may name the images: give "
                "the right one the head image"
            )


class _Rank(NamedTuple):
    is_mask: bool
    lacks_suffix: bool
    fewer_names: int
    says_nothing: bool


def _ranks(table: Table, names_image: Callable[[str], bool]) -> dict[int, _Rank]:
    sample = table.sample()
    ranks = {}
    for number, head in enumerate(table.heads):
        named = [cells[number] for cells in sample if cells[number] and names_image(cells[number])]
        is_path = any(map(has_image_suffix, named))
        if named and 2 * len(named) >= len(sample) and (is_path or plain_head(head) not in LABEL_HEADS):
            is_mask = is_mask_name(head) or is_mask_name(named[0])
            ranks[number] = _Rank(is_mask, not is_path, -len(set(named)), not _SAYS_IMAGE.search(head))
    order = sorted(ranks, key=lambda number: (ranks[number], plain_head(table.heads[number]) not in PATH_HEADS))
    return {number: ranks[number] for number in order}
