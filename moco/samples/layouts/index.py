"""A layout as it was read in the end: what is kept in the cache, and what a Samples reads its images from."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from moco.samples.layouts.files import Files, Stamp
from moco.samples.table import Names, Samples, Tags, fingerprint


@dataclass
class Index:
    files: Files  # one for each sample; or, with a file for each band, equally many in a row
    names: Names
    splits: NDArray[np.int8]
    labels: NDArray[np.int32]
    classes: list[str]
    tags: Tags | None = None
    groups: NDArray[np.int32] | None = None
    group_names: list[str] = field(default_factory=list)
    packed_bands: tuple[int, ...] | None = None
    notes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    stamps: list[Stamp] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.names)

    def name(self, index: int) -> str:
        return self.names[index]

    def file(self, index: int) -> str | None:
        return self.files.file(index) if len(self.files) == len(self) else None

    def read(self, index: int) -> bytes | list[bytes]:
        if (width := len(self.files) // len(self)) == 1:
            return self.files.read(index)
        return [self.files.read(index * width + band) for band in range(width)]

    def dataset(self, name: str) -> Samples:
        tags = () if self.tags is None else (self.tags.sets, self.tags.set_of)
        groups = () if self.groups is None else (self.groups,)
        identity = fingerprint(self.names.text, self.splits, self.labels, *tags, *groups)
        return Samples(
            name=name,
            source=self,
            splits=self.splits,
            labels=self.labels,
            classes=self.classes,
            fingerprint=f"{identity}/{fingerprint(self.files.sizes)}",
            notes=self.notes,
            doubts=self.doubts,
            tags=self.tags,
            groups=self.groups,
            group_names=self.group_names,
            packed_bands=self.packed_bands,
        )
