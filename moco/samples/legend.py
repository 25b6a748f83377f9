"""What the values in masks mean: which are classes, what those are called, and which are not scored."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from common.errors import UsageError
from moco.config.options import INSTANCES
from moco.images.masks import COLOUR, WHITE, Look, Mask, as_colour, in_words

IGNORED = -1
_UNSCORED_NAMES = ("void", "ignore")
_MOST_CLASSES = 1000


@dataclass(frozen=True)
class Legend:
    values: Sequence[int]  # of the classes
    names: Sequence[str]
    ignored: Sequence[int] = ()
    palette: Sequence[int] = ()  # as Pillow's. With one, the values are its indices
    threshold: int | None = None  # with one, there are two classes, and the second has the values from here on
    lines: Sequence[str] = ()  # of the classes.txt that it was made with

    def classes(self, mask: Mask) -> NDArray[np.int16]:
        """[height, width], with IGNORED."""
        present, places = np.unique(mask.values(by_index=bool(self.palette)), return_inverse=True)
        numbers = dict.fromkeys(self.ignored, IGNORED)
        for value in set(present.tolist()) - numbers.keys():
            if self.threshold is not None:
                numbers[value] = int(max(as_colour(value)) >= self.threshold)
            elif value in self.values:
                numbers[value] = self.values.index(value)
            else:
                raise UsageError(f"{mask.name} has the value {in_words(value)}, which is no class of this probe's")
        return np.array([numbers[value] for value in present.tolist()], np.int16)[places]

    def picture(self, classes: NDArray[np.int16]) -> Image.Image:
        """A mask like those that were read."""
        if max(self.values) >= COLOUR:
            return Image.fromarray(np.array([as_colour(value) for value in self.values], np.uint8)[classes])
        image = Image.fromarray(np.array(self.values, np.uint8 if max(self.values) <= WHITE else np.uint16)[classes])
        if self.palette:
            image.putpalette(list(self.palette))
        return image


def legend_of(looks: Sequence[Look], lines: Sequence[str], ignore: Sequence[str], reading: str | None) -> Legend:
    """`lines` are those of classes.txt, and the last two are the flags."""
    palette = _shared_palette(looks)
    each = [set(look.indices if palette and look.indices else look.values) for look in looks]
    present = set[int]().union(*each)
    asked = {_parse(word) for word in ignore if word != "none"}
    if _has_soft_edges(looks, present):
        brightest = max(present, key=lambda value: max(as_colour(value)))
        inside = WHITE if np.ptp(as_colour(brightest)) < 32 else brightest
        both = _names({0, inside}, lines, has_asked=True)
        return Legend([0, inside], [both[0], both[inside]], sorted(asked), threshold=max(as_colour(inside)) // 2 + 1)
    _check_alike(looks, each, present)

    others = present - {WHITE}
    is_a_border = len(others) > 1 and max(others) < min(WHITE - 1, 2 * len(others) + 32)
    missing = {look.nodata for look in looks if look.nodata is not None}
    missing = missing if len(present - missing) > 1 else set()  # rasterisers call the background of one class that too
    ignored = asked if ignore else missing | ({WHITE} if is_a_border else set())
    if reading == INSTANCES:
        inside = 1 if max(present) < COLOUR else WHITE
        return Legend([0, inside], ["background", "object"], sorted(ignored), palette, threshold=1)
    if not lines and not reading and _look_like_instances(looks, [values - ignored - {0} for values in each]):
        raise UsageError(
            f"masks such as {looks[0].name} seem to number each image's objects from 1: give --mask-values instances "
            "to tell all objects from the background, or --mask-values classes if a value is the same class everywhere"
        )
    names = _names(present - ignored, lines, has_asked=bool(ignore))
    if not ignore:
        ignored |= {value for value, name in names.items() if name.casefold() in _UNSCORED_NAMES}
    values = sorted(present - ignored)
    if not 2 <= len(values) <= _MOST_CLASSES:
        raise UsageError(f"a classifier takes 2 to {_MOST_CLASSES:,} classes, and the masks have {len(values):,}")
    times = Counter(names[value] for value in values)
    unique = [names[value] + f" ({in_words(value)})" * (times[names[value]] > 1) for value in values]
    return Legend(values, unique, sorted(ignored), palette)


def _shared_palette(looks: Sequence[Look]) -> list[int]:
    """Empty where indices mean nothing: an optimiser numbers each file's colours anew, and greys are values."""
    entries = {entry for look in looks for entry in zip(look.indices, look.values, strict=False)}
    colours = dict(entries)
    are_greys = max(colours.values(), default=0) <= WHITE and len(set(colours.values())) == len(colours)
    if are_greys or len(colours) < len(entries) or any(max(it.values) >= COLOUR for it in looks if not it.indices):
        return []
    return [part for index in range(WHITE + 1) for part in as_colour(colours.get(index, index))]


def _has_soft_edges(looks: Sequence[Look], present: set[int]) -> bool:
    """Between black and white: the values in between lie along edges, and fill no area."""
    between, filling = (sum(counts) for counts in zip(*((it.between, it.filling) for it in looks), strict=True))
    lossy = next((look.name for look in looks if look.is_lossy), None)
    is_soft = filling <= between / 5 and max(max(as_colour(value)) for value in present) in range(224, WHITE + 1)
    is_soft &= len(set().union(*(look.hues for look in looks))) <= 1
    if lossy and not is_soft:
        raise UsageError(f"{lossy} is a JPEG, which keeps only black and white apart: save these masks as PNG")
    return bool(lossy) or (is_soft and between > 0 and len(present) > 4)


def _check_alike(looks: Sequence[Look], each: Sequence[set[int]], present: set[int]) -> None:
    """Values that only edges have, or only grey files among coloured ones, would pass for classes."""
    solid = set[int]().union(*(look.solid for look in looks))
    if len(shown := set[int]().union(*(look.values for look in looks))) > 2 * len(solid) + 2:
        raise UsageError(
            f"the masks have {len(shown):,} values, of which {len(solid):,} fill any area, as if their edges were "
            "blurred: save them as PNG, and resize them only by nearest neighbours"
        )
    coloured = set[int]().union(*(values for values in each if max(values) >= COLOUR))
    for look, values in zip(looks, each, strict=True):
        if coloured and look.is_grey and values - coloured - {0}:
            raise UsageError(f"{look.name} holds numbers, where other masks hold colours: save them all alike")
    pairs = {max(values) for values in each if len(values - {0}) == 1}
    if present == {0, 1, WHITE} and pairs == {1, WHITE} and not any({1, WHITE} <= values for values in each):
        raise UsageError("some masks have 0 and 1, and others 0 and 255: save them all alike")


def _look_like_instances(looks: Sequence[Look], objects: Sequence[set[int]]) -> bool:
    several = [(look, values) for look, values in zip(looks, objects, strict=True) if len(values) > 1]
    numbered = sum(values == set(range(1, len(values) + 1)) and look.are_single for look, values in several)
    return len(several) > 0 and numbered >= 0.8 * len(several) and all(1 in its or not its for its in objects)


def _names(values: set[int], lines: Sequence[str], *, has_asked: bool) -> dict[int, str]:
    """A line gives its value or colour; or else line n names the value n, or the n-th of as many values."""
    entries = list(map(_entry, lines))
    named = dict(enumerate(name for name, _ in entries))
    if are_stated := bool(entries) and all(value is not None for _, value in entries):
        named = {value or 0: name for name, value in entries}
    if values <= named.keys():
        return named
    if not entries or max(values) >= COLOUR:
        if not has_asked and any(name.casefold() in _UNSCORED_NAMES for name in named.values()):
            raise UsageError(
                "classes.txt names a class that is not scored, and not its colour: write each line as NAME R G B, or "
                "give --ignore-value R,G,B"
            )
        return {value: in_words(value) for value in values} | (named if are_stated else {})
    if len(values) == len(entries) and not are_stated:
        return dict(zip(sorted(values), named.values(), strict=True))
    raise UsageError(
        f"the masks have the value {min(values - named.keys())}, which classes.txt does not name: its lines count "
        "from 0, so add the missing one in its place, or give --ignore-value"
    )


def _entry(line: str) -> tuple[str, int | None]:
    words = re.split(r"[\s,;:=]+", line.strip())
    numbers = [word for word in words if word.isdecimal()]
    if len(numbers) not in (1, 3) or len(numbers) == len(words) or (len(numbers) == 1 and words[0] != numbers[0]):
        return line.strip(), None
    return " ".join(word for word in words if word not in numbers), _value_of(map(int, numbers))


def _parse(word: str) -> int:
    return _value_of(bytes.fromhex(word[1:]) if word.startswith("#") else map(int, word.split(",")))


def _value_of(numbers: Iterable[int]) -> int:
    first, *rest = numbers
    return first if set(rest) <= {first} else COLOUR + int.from_bytes(bytes(min(WHITE, n) for n in (first, *rest)))
