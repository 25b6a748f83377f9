"""A file for each band: grey files whose paths differ only in a band's name are one image."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from common.errors import UsageError
from common.seeded import sample
from moco.images.decode import Decoder
from moco.images.raw import UnreadableImage
from moco.samples.files import encoded
from moco.samples.layouts.column import Column
from moco.samples.layouts.draft import NONE, Draft, few

_NAMED = (
    "red green blue yellow cyan magenta nir swir1 swir2 vv vh hh hv dapi hoechst gfp rfp yfp cfp fitc tritc cy3 cy5 "
    "mcherry brightfield dna rna er mito agp actin tubulin"
).split()
# Ways to name bands, from the surest. Those after the first two are not looked for in folders' names.
_FAMILIES = ("|".join(_NAMED), r"b\d\d|b8a|band_?\d+", r"w\d", r"ch(?:annel)?_?\d+", r"b\d\d?", r"c\d\d?", "[rgb]")
_SAMPLE = 2000


def join_channel_files(draft: Draft, asked: Sequence[str]) -> None:
    words = [word for item in asked for word in item.replace(",", " ").split()]
    if words == [NONE] or not len(draft):
        return
    if words:
        if len(words) < 2 or not _join(draft, _pattern("|".join(map(re.escape, words))), words):
            raise UsageError(f"--channel-files: no files differ only in {', '.join(words)}; one is {draft.name(0)}")
        return
    tried = [draft.name(row) for row in sample(np.arange(len(draft)), _SAMPLE, "channels")]
    for number, family in enumerate(_FAMILIES):
        pattern = _pattern(family, in_folders=number < 2)
        if 2 * sum(bool(pattern.search(name)) for name in tried) > len(tried) and _join(draft, pattern, None):
            return
    _warn_of_other_words(draft)


def _pattern(words: str, *, in_folders: bool = True) -> re.Pattern[str]:
    """A whole word, or one that a number ends, as in ch1sk1."""
    in_the_name = "" if in_folders else "(?=[^/]*$)"
    return re.compile(rf"(?<![a-z\d])(?:{words})(?:(?<=\d)(?!\d)|(?![a-z\d])){in_the_name}", re.IGNORECASE)


def _band(pattern: re.Pattern[str], name: str) -> str | None:
    found = pattern.findall(name)
    return found[-1].lower() if found else None


def _without_band(pattern: re.Pattern[str], name: str) -> str | None:
    """\\0 marks its places."""
    band = _band(pattern, name)
    return band and pattern.sub(lambda match: "\0" if match[0].lower() == band else match[0], name)


def _join(draft: Draft, pattern: re.Pattern[str], asked: list[str] | None) -> bool:
    band_of = Column.of(_band(pattern, name) for name in draft)
    image_of = Column.of(_without_band(pattern, name) for name in draft)
    counts = np.bincount(band_of.codes[band_of.filled], minlength=len(band_of.values))
    usual = [band for band, count in zip(band_of.values, counts, strict=True) if 2 * count > len(image_of.values)]
    order = [word.lower() for word in asked] if asked else sorted(usual, key=_rank)
    if len(order) < 2 or not set(order) <= set(band_of.values):
        return False
    places = band_of.spread([order.index(band) if band in order else -1 for band in band_of.values], -1)
    rows = np.flatnonzero(places >= 0)
    table = np.full((len(image_of.values), len(order)), -1)  # [image, band]: a file
    table[image_of.codes[rows], places[rows]] = rows
    whole = np.flatnonzero((table >= 0).all(1))
    if not len(whole) or not (asked or (2 * table[whole].size > len(draft) and _are_grey(draft, table[whole[0]]))):
        return False

    if len(left := np.setdiff1d(np.arange(len(draft)), table[whole])):
        draft.account.others.append(draft.names.take(left))
        draft.note(
            f"left out, as they make no image with all of {', '.join(order)}: files such as {draft.name(left[0])} "
            f"in {draft.places(left)}; --channel-files names the bands"
        )
    files = draft.files.take(table[whole].flatten())
    braces = f"{{{','.join(order)}}}"
    draft.keep(table[whole, 0])
    draft.files = files
    draft.names = encoded(image_of.values[row].replace("\0", braces) for row in whole)
    draft.folders = draft.folders.map(lambda folder: tuple(n for n in folder if n.lower() != order[0]))
    draft.note(f"{len(order)} files make one image, as in {draft.name(0)}; --channel-files none parts them")
    return True


def _rank(band: str) -> tuple[int, int, str]:
    known = [*_NAMED, "r", "g", "b"]
    return known.index(band) if band in known else len(known), int(re.sub(r"\D", "", band) or 0), band


def _are_grey(draft: Draft, rows: Sequence[int] | np.ndarray) -> bool:
    try:
        return all(Decoder(least_side=64).load_raw(draft.files, int(row)).is_grey for row in rows)
    except UnreadableImage:
        return False


def _warn_of_other_words(draft: Draft) -> None:
    """Grey files that come in sets, told apart by a last word that is not known as a band's."""
    first = range(min(len(draft), _SAMPLE))
    matches = [re.fullmatch(r"(.+)[_. -]([A-Za-z][A-Za-z\d]*)\.\w+", draft.name(row)) for row in first]
    sets: Column[str] = Column.of(match and match[1] for match in matches)
    words = Counter(match[2] for match in matches if match)
    usual = [word for word, count in words.items() if count >= 0.9 * len(sets.values)]
    are_sets = 2 <= len(usual) <= 20 and len(sets.values) > 1 and sum(words[word] for word in usual) >= 0.9 * len(first)
    if are_sets and _are_grey(draft, np.flatnonzero(sets.codes == 0)):
        draft.warn(
            f"grey files come in sets that differ in {few(usual, 6)}, and each is read as an image: if a set is one "
            f"image, give --channel-files {','.join(usual)}; if not, --channel-files none"
        )
