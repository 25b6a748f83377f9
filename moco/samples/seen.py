"""The images whose labels have taught a network. Known by content and group, they can't score it anywhere."""

import base64
import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from moco.samples.copies import HASH, Hashes

PERSON_WORDS = ("patient", "subject", "participant", "donor")
GROUP_WORDS = (*PERSON_WORDS, "lesion", "slide", "video")  # the widest first
_DISGUISE = "sha256:"
_MOST_NOTED = 500_000  # images; safetensors allows its header 100 MB


@dataclass(frozen=True, eq=False)
class Seen:
    hashes: Hashes
    groups: tuple[str, ...] = ()
    is_complete: bool = True  # or else others have taught it too, which were not recorded
    kinds: tuple[str, ...] = ()  # of the groups, where they are known: see `kind_of`

    def __bool__(self) -> bool:
        return len(self.hashes) > 0 or not self.is_complete

    def __or__(self, other: "Seen") -> "Seen":
        hashes = np.concatenate([self.hashes, other.hashes])
        kinds = tuple(sorted({*self.kinds, *other.kinds}))
        return Seen(hashes, (*self.groups, *other.groups), self.is_complete and other.is_complete, kinds)

    def has_groups(self, names: Iterable[str]) -> list[bool]:
        """One source may give an id whole, as NYU-1040, and another just its number. UCLA-1040 is someone else."""
        marks = self._marks()
        return [not marks.isdisjoint(map(_disguised, _spellings(name))) for name in names]

    def _marks(self) -> set[str]:
        numbers = (_number_in(name) for name in self.groups if not name.startswith(_DISGUISE))
        return set(map(_disguised, [*self.groups, *(f"number {number}" for number in numbers if number)]))

    def as_notes(self) -> dict[str, Any]:
        """For a file that is handed on, so without the groups' names, which may be patients'."""
        return {
            "hashes": base64.b64encode(self.hashes[:_MOST_NOTED].tobytes()).decode(),
            "groups": sorted(self._marks()),
            "is_complete": self.is_complete and len(self.hashes) <= _MOST_NOTED,
            "kinds": list(self.kinds),
        }

    @classmethod
    def of_notes(cls, notes: Mapping[str, Any]) -> "Seen":
        hashes = np.frombuffer(base64.b64decode(notes["hashes"]), HASH)
        return cls(hashes, tuple(notes["groups"]), notes["is_complete"], tuple(notes.get("kinds", ())))


def kind_of(texts: Iterable[str]) -> str:
    """The widest that these heads or names speak of, if any. Ids of one kind say nothing of another's."""
    text = " ".join(texts).lower()
    word = next((word for word in GROUP_WORDS if word in text), "")
    return "person" if word in PERSON_WORDS else word


def plain_id(group: str) -> str:
    """The folder Patient_007 is patient7, P07, and the 7 in a column of patients."""
    parts = re.findall(r"\d+|[^\W\d_]+", group.casefold())
    return " ".join(part.lstrip("0") or "0" for part in parts if part not in (*GROUP_WORDS, "id", "p")) or group


def _spellings(group: str) -> list[str]:
    """Under which it may have been recorded."""
    number = _number_in(group)
    return [group, f"number {group}", *filter(None, [number])]


def _number_in(group: str) -> str:
    """Where it has just one, of three digits or more, and words besides. Smaller ones are often counted anew."""
    parts = plain_id(group).split()
    numbers = [part for part in parts if part.isdecimal()]
    return numbers[0] if len(numbers) == 1 < len(parts) and len(numbers[0]) > 2 else ""


def _disguised(group: str) -> str:
    if group.startswith(_DISGUISE):
        return group
    return _DISGUISE + hashlib.sha256(plain_id(group).encode(errors="surrogatepass")).hexdigest()[:16]


NOTHING = Seen(np.empty(0, HASH))
UNRECORDED = Seen(np.empty(0, HASH), is_complete=False)
