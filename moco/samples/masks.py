"""Masks as labels: their files, their legend, and the split of their images."""

import hashlib
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from common.errors import RunError, UsageError
from common.text import encoding_of
from moco.images.decode import Decoder
from moco.images.masks import Look, Mask
from moco.samples.draws import Indices
from moco.samples.files import MISSING, Files, decoded, encoded
from moco.samples.hashing import for_each_image
from moco.samples.layouts.rules import NAME_LISTS
from moco.samples.split import check_reading, has_classes, own_split
from moco.samples.stored import files_named
from moco.samples.table import Samples, coded


def has_mask(samples: Samples) -> np.ndarray:
    return np.asarray(samples.table["mask"].is_valid())


def has_only_masks(samples: Samples) -> bool:
    """And no classes or tags."""
    return bool(has_mask(samples).any()) and not has_classes(samples) and samples.tags is None


def as_labelled(samples: Samples) -> Samples:
    """For the one split: each image that has a mask is of one class, and no other has a label."""
    return replace(samples.with_columns(label=coded(np.where(has_mask(samples), 0, -1), ["mask"])), tag_names=None)


def check_pairs(samples: Samples) -> None:
    check_reading(samples)
    if not has_mask(samples).any():
        raise UsageError("no image has a mask, such as masks/a.png for images/a.jpg; moco check says what was found")
    if rivals := samples.provenance.rival_masks:
        raise UsageError(
            f"an image has several masks, such as {' and '.join(rivals)}: leave one kind out with --exclude GLOB, or "
            "merge each image's into one"
        )


def check_masks(samples: Samples) -> None:
    """To learn from."""
    check_pairs(samples)
    if len(own_split(as_labelled(samples))[0]) < 2:
        raise UsageError(
            f"fewer than two training images have a mask, of {has_mask(samples).sum():,} in all: add masks or, to "
            "learn from those of the other splits, give --split-column none --label-column none"
        )


def _lists_for(folder: str) -> list[str]:
    """Where the names of its masks' classes may stand, the nearest first."""
    parts = folder.split("/") if folder else []
    return ["/".join([*parts[:depth], name]) for depth in range(len(parts), -1, -1) for name in NAME_LISTS]


@dataclass(frozen=True)
class Masks:
    samples: Samples
    images: Indices  # that have one, in order
    files: Files  # theirs
    lines: Sequence[str]  # of the classes.txt nearest to them
    decoder: Decoder

    @classmethod
    def of(cls, samples: Samples, decoder: Decoder) -> "Masks":
        images = np.flatnonzero(has_mask(samples))
        names = samples.table["mask"].take(images).combine_chunks()
        folders = {name.rpartition("/")[0] for name in decoded(names)}
        lists = sorted({name for folder in folders for name in _lists_for(folder)})
        files, found = files_named(samples, pa.concat_arrays([names, encoded(lists)])), {}
        for row in (len(names) + np.flatnonzero(files.sizes[len(names) :] != MISSING)).tolist():
            text = files.read(row).decode(encoding_of(partial(files.open, row), files.name(row)))
            found[lists[row - len(names)]] = [line.strip() for line in text.splitlines() if line.strip()]
        nearest = {name for folder in folders for name in [*filter(found.__contains__, _lists_for(folder))][:1]}
        if len(readings := {tuple(found[name]): name for name in sorted(nearest)}) > 1:
            raise UsageError(f"{' and '.join([*readings.values()][:2])} differ: write all masks by one list of classes")
        return cls(samples, images, files.take(np.arange(len(names))), next(iter(readings), ()), decoder)

    def __getitem__(self, image: int) -> Mask:
        return Mask.read(self.files, int(self.images.searchsorted(image)), self.decoder.max_pixels)

    def digest(self) -> str:
        digest = hashlib.sha256(self.images.tobytes() + ascii(list(self.lines)).encode())
        for row in np.flatnonzero(self.files.sizes != MISSING).tolist():
            digest.update(self.files.read(row))
        return digest.hexdigest()[:16]

    def survey(self, images: Indices) -> tuple[list[Look], float]:
        """Of those that can be read. With the side of a square that is as large as a typical training image."""
        source, small = self.samples.source, replace(self.decoder, least_side=32)

        def look(image: int) -> tuple[Look, float]:
            size, mask = small.load_raw(source, image).size, self[image]
            if mask.shown.shape[::-1] != size:
                sizes = "{} x {}".format(*mask.shown.shape[::-1]), "{} x {}".format(*size)
                raise UsageError(f"the mask {mask.name} is {sizes[0]}, but {source.name(image)} is {sizes[1]} upright")
            return mask.look(), mask.shown.size**0.5

        results = for_each_image(look, images.tolist(), "reading masks")
        found = {image: result for image, result in results if isinstance(result, tuple)}
        if not found:
            raise RunError("none of the images that have a mask can be read")
        sides = [found[image][1] for image in np.intersect1d(list(found), self.samples.train).tolist() or found]
        return [look for look, _ in found.values()], statistics.median(sides)
