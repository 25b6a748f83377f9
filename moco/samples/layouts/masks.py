"""Masks are no pictures. They are told by their flat patches, with a telling name or a twin that is a picture."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from moco.images.decode import Decoder
from moco.images.raw import UnreadableImage
from moco.samples.files import decoded
from moco.samples.layouts.column import Column, ColumnBuilder
from moco.samples.layouts.draft import Draft, words_of
from moco.samples.layouts.globs import Globs
from moco.samples.listing import Folder, suffix_of, without_suffix

_MASK_WORDS = frozenset(
    "mask masks seg segs segmentation segmentations segmented label labels annotation annotations annot ann gt truth "
    "groundtruth trimap trimaps matte mattes semantic instance instances panoptic manual".split()
)
_MAP_WORDS = frozenset("depth depths disparity normals".split())  # smooth, so only their twins show what they are
_LOSSY = frozenset("jpg jpeg jpe jfif heic heif avif dcm".split())
_ENDING = re.compile(r"[_. -]([^\W\d_]+)\d*$")
_PIECES = re.compile(r"\d+|[^\W\d_]+")
_LOOKED_AT = 6
_MOST_KINDS = 2000

Kind = tuple[str, str, str]  # the folders without their numbers, the name's telling word, and the extension
Parts = Callable[[str], list[str]]
Key = tuple[str, ...]


def is_mask_name(name: str) -> bool:
    return not _MASK_WORDS.isdisjoint(words_of(name))


def leave_out_masks(draft: Draft, globs: Globs) -> None:
    """Files of one kind stand or fall together, and only a few of each are opened."""
    kinds = _kinds(draft)
    if len(kinds.values) < 2:
        return
    order = np.argsort(kinds.codes, kind="stable")
    members = np.split(order, np.bincount(kinds.codes).cumsum()[:-1])
    chosen = [rows[np.linspace(0, len(rows) - 1, min(len(rows), _LOOKED_AT)).astype(int)] for rows in members]
    largest = sorted(range(len(members)), key=lambda kind: -len(members[kind]))[:_MOST_KINDS]

    @cache
    def is_flat(kind: int, may_be_soft: bool = False) -> bool:
        return 2 * sum(_is_flat(draft, row, may_be_soft) for row in chosen[kind].tolist()) > len(chosen[kind])

    @cache
    def keys() -> NDArray[np.int64]:
        return np.fromiter((hash(_twin_key(name)) for name in draft), np.int64, len(draft))

    def has_twins(kind: int) -> bool:
        twins = np.isin(keys(), keys()[chosen[kind]]) & (kinds.codes != kind)
        twins &= ~kinds.where(lambda other: _is_named(other, _MAP_WORDS))
        others = np.unique(kinds.codes[twins])[:_LOOKED_AT].tolist()
        is_paired = 2 * np.isin(keys()[chosen[kind]], keys()[twins]).sum() > len(chosen[kind])
        return bool(is_paired) and not all(map(is_flat, others))

    def are_masks(kind: int) -> bool:
        _, word, suffix = kinds.values[kind]
        *folder, name = draft.name(members[kind][0]).split("/")
        if globs.spells(word, name) if word else (folder and globs.asks_for(folder[-1])):
            return False
        if _is_named(kinds.values[kind], _MASK_WORDS):
            return is_flat(kind, may_be_soft=True) and not all(map(is_flat, largest[:50]))
        if _is_named(kinds.values[kind], _MAP_WORDS):
            return has_twins(kind)
        return suffix not in _LOSSY and len(members[kind]) > 1 and is_flat(kind, may_be_soft=True) and has_twins(kind)

    if not (found := list(filter(are_masks, largest))):
        return
    # What holds for most files of a pattern holds for all.
    in_folder = Counter(shape for shape, _, _ in kinds.values)
    own_folders = {shape: shape.rpartition("/")[2] for shape, count in in_folder.items() if count == 1}
    patterns = [(own_folders.get(shape), word, suffix) for shape, word, suffix in kinds.values]
    votes = Counter[object]()
    for kind in largest:
        votes[patterns[kind]] += len(members[kind]) * (1 if kind in found else -1)
    found += [kind for kind in largest if kind not in found and votes[patterns[kind]] > 0 and has_twins(kind)]

    is_left_out = np.isin(kinds.codes, found)
    masks = draft.names.filter(is_left_out & ~kinds.where(lambda kind: _is_named(kind, _MAP_WORDS)))
    images, names = list(decoded(draft.names.filter(~is_left_out))), list(decoded(masks))
    firsts, rivals = _pair(images, names, _parts)
    if None in firsts and (finer := _pair(images, names, _finer_parts))[0].count(None) < firsts.count(None):
        firsts, rivals = finer
    is_paired = firsts.count(None) < len(firsts)
    if not (is_paired or any(is_mask_name(kinds.values[kind][0]) or has_twins(kind) for kind in found)):
        return  # a word in a file's name is not enough: label_1.png may show a label

    draft.note(f"read as masks, such as {draft.name(members[found[0]][0])}: {draft.places(is_left_out)}")
    for kind in found:
        folder = draft.name(members[kind][0]).rpartition("/")[0]
        if patterns[kind][0] and not _is_named(kinds.values[kind], _MASK_WORDS | _MAP_WORDS):
            draft.folder_warnings.append(
                f"the files in {folder}/ are read as masks, but may be a class: if they are, give --include '*' "
                f"--include '{folder}'; if not, --exclude '{folder}'"
            )
            break
    draft.leave_out(is_left_out)
    draft.account.rival_masks = rivals
    draft.masks = masks.take(pa.array(firsts, pa.int64())) if is_paired else None


def _pair(images: Sequence[str], masks: Sequence[str], parts: Parts) -> tuple[list[int | None], list[str]]:
    """Each image's first mask: the one with its path, but for what only the images or only the masks have in theirs.

    With the masks of an image that has several, if there is one.
    """
    in_images, in_masks = (Counter(part for path in paths for part in set(parts(path))) for paths in (images, masks))
    image_keys = list(map(hash, _pairing_keys(images, parts, in_images, in_masks)))
    mask_keys = [(hash(key), hash(key[:-1])) for key in _pairing_keys(masks, parts, in_masks, in_images)]
    claims, firsts = Counter(image_keys), dict[int, int]()
    for number, (key, _) in enumerate(mask_keys):
        if claims[key] == 1:
            firsts.setdefault(key, number)
    paired = list(map(firsts.get, image_keys))
    for number, (key, shorter) in enumerate(mask_keys):  # a_mask_2.png is a.png's, if there is no a_2.png
        if (first := firsts.get(key if claims[key] else shorter, number)) != number:
            return paired, [masks[first], masks[number]]
    return paired, []


def _parts(path: str) -> list[str]:
    """Its folders, each with its slash, and the words and numbers of its stem."""
    *folders, name = path.split("/")
    return [*(f"{folder}/" for folder in folders), *_PIECES.findall(without_suffix(name))]


def _finer_parts(path: str) -> list[str]:
    """With the folders in pieces too, for train_images/ beside train_masks/."""
    folders, _, name = path.rpartition("/")
    return [*(f"{piece}/" for piece in _PIECES.findall(folders)), *_parts(name)]


def _pairing_keys(paths: Sequence[str], parts: Parts, own: Counter[str], others: Counter[str]) -> Iterator[Key]:
    def identifies(part: str) -> bool:
        """A rare word or number is the id of a file that has no partner."""
        is_rare = not part.endswith("/") and part.lower() not in _MASK_WORDS and own[part] <= max(1, len(paths) / 3)
        return part in others or is_rare

    return (tuple(filter(identifies, parts(path))) for path in paths)


def _is_named(kind: Kind, words: frozenset[str]) -> bool:
    return not words.isdisjoint([*words_of(kind[0]), *kind[1].split()])


def _kinds(draft: Draft) -> Column[Kind]:
    shapes = [_shape(folder) for folder in draft.folders.values]
    telling = cache(lambda letters: " ".join(w for w in words_of(letters) if w in _MASK_WORDS or w in _MAP_WORDS))
    without_digits = str.maketrans("0123456789", " " * 10)
    kinds = ColumnBuilder[Kind]()
    for name, folder in zip(draft, draft.folders.codes, strict=True):
        base = name.rpartition("/")[2]
        stem = without_suffix(base)
        ending = _ENDING.search(stem)
        word = telling(stem.translate(without_digits)) or (ending[1] if ending else "")
        kinds.append((shapes[folder], word, suffix_of(base) if stem != base else ""))
    return kinds.build()


def _shape(folder: Folder) -> str:
    """A folder whose name has a digit is likely one of many, such as a patient's."""
    return "/".join(name if not re.search(r"\d", name) else " ".join(_telling(name)) for name in folder)


def _telling(name: str) -> Sequence[str]:
    return [word for word in words_of(name) if len(word) > 4 or word in _MASK_WORDS]


def _twin_key(name: str) -> str:
    stem = without_suffix(name.rpartition("/")[2])
    return " ".join(re.findall(r"\d+", stem)) or re.split(r"[_.]", stem)[0]


def _is_flat(draft: Draft, row: int, may_be_soft: bool) -> bool:
    """Of few colours; or, away from its background, of patches that have one colour each."""
    decoder = Decoder(least_side=256 if suffix_of(draft.name(row)) in _LOSSY else None)
    try:
        raw = decoder.load_raw(draft.files, row).samples
    except UnreadableImage:
        return False
    raw = raw[:: max(1, len(raw) // 128)].astype(np.float64)
    is_black_or_white = bool((np.abs(raw - 127.5) > 110).mean() > 0.9 and np.ptp(raw, axis=2).mean() < 2)
    if suffix_of(draft.name(row)) in _LOSSY:  # compression blurs the edges of a mask
        return is_black_or_white
    if may_be_soft and is_black_or_white and np.isin(raw, (0, 255)).mean() > 0.9:  # and so does resizing
        return True
    values = np.nan_to_num(raw) @ 257.0 ** (np.arange(raw.shape[2]) % 4)  # one number for each colour
    colours, counts = np.unique(values, return_counts=True)
    inside = values[:, 1:] != colours[counts.argmax()]
    return len(colours) <= 8 or bool((values[:, 1:] == values[:, :-1])[inside].mean() > 0.7)
