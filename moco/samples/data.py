"""Opening a command's data, and the log's account of it."""

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from common import dist
from common.errors import UsageError
from common.log import log_row
from common.text import counted
from moco.config.options import InputOptions
from moco.config.resolve import Facts
from moco.images.decode import Decoder, hide_pillow_warnings
from moco.images.survey import Survey, survey
from moco.samples.layouts import read_samples, with_flags
from moco.samples.layouts.draft import few
from moco.samples.table import NO_LABEL, Samples, Split


@dataclass(frozen=True)
class Data:
    samples: Samples
    survey: Survey

    def decoder(self, options: InputOptions) -> Decoder:
        return Decoder.of(options, self.samples.packed_bands)

    @property
    def facts_for_trained(self) -> Facts:
        """A classifier can't take other channels than it learned from."""
        return replace(self.facts, pixels={"value_range": self.survey.value_range})

    @property
    def facts(self) -> Facts:
        seen = self.survey
        return Facts(
            images=len(self.samples.train),
            side=seen.typical_side,
            mean=seen.mean,
            std=seen.std,
            pixels={"value_range": seen.value_range, "channels": seen.channels},
            device=dist.device().type,
            devices=dist.world_size(),
        )


def open_data(options: InputOptions, samples: Samples | None = None, *, may_be_unreadable: bool = False) -> Data:
    hide_pillow_warnings()  # until the job ends
    if samples is None:
        if (location := options.data) is None:
            raise UsageError("no data given: name a folder of images as DIR")
        samples = dist.once_per_node_first(lambda: read_samples(location, options), "to list the data")
    else:
        samples = with_flags(samples, options)
    prints = dist.all_gather_objects(samples.fingerprint)
    if others := [rank for rank, seen in enumerate(prints) if seen != prints[0]]:
        raise UsageError(f"{options.data} holds other images on rank {others[0]} than on rank 0")
    decoder = Decoder.of(options, samples.packed_bands)
    look = partial(survey, samples.source, samples.train, decoder, is_strict=not may_be_unreadable)
    return Data(samples, dist.from_rank_zero(look, "to look at the data"))


def _summary(samples: Samples) -> str:
    counts = np.bincount(samples.splits, minlength=len(Split))
    sizes = [f"{counts[part]:,} {part.name.lower()}" for part in (Split.TRAIN, Split.VAL, Split.TEST) if counts[part]]
    if samples.tags is not None:
        return f"{', '.join(sizes)}; {counted(len(samples.tags.names), 'tag')}"
    return f"{', '.join(sizes)}; {f'{len(samples.classes):,}' if len(samples.classes) > 1 else 'no'} classes"


def describe_data(data: Data, options: InputOptions, *, with_knn: bool = True) -> None:
    samples, labelled = data.samples, data.samples.labelled
    bands = f"; {counted(options.channels, 'band')}" if options.channels else ""
    log_row("data", f"{options.data or samples.name}: {_summary(samples)}; about {data.survey.typical_side} px{bands}")
    for note in samples.notes:
        log_row("", note)
    if labelled and labelled.val_name == "held out" and with_knn:
        log_row("", f"no labelled validation split: {len(labelled.val):,} training images are held out from kNN")
    elif labelled and labelled.val_name == "test":
        log_row("", "no labelled val split: the test split validates")
    if labelled and (unlabelled := int((samples.labels[samples.train] == NO_LABEL).sum())):
        log_row("", f"{unlabelled:,} training images have no label")
    if options.value_range:
        log_row("", f"in 16-bit and float images, {_in_words(options.value_range)} (--value-range)")
    for doubt in _doubts(data):
        dist.rank_zero_warn(doubt)


def _in_words(ends: tuple[float, ...]) -> str:
    if len(ends) == 2:
        return "{:g} is black and {:g} white".format(*ends)
    return "the bands run from " + few(
        (f"{low:g} to {high:g}" for low, high in zip(ends[::2], ends[1::2], strict=True)), 16
    )


def _doubts(data: Data) -> Iterator[str]:
    samples, labelled = data.samples, data.samples.labelled
    yield from samples.doubts
    if samples.groups is not None:
        trained, scored = (
            samples.groups[np.isin(samples.splits, parts)] for parts in ([Split.TRAIN], [Split.VAL, Split.TEST])
        )
        if both := [samples.group_names[group] for group in np.intersect1d(trained, scored) if group >= 0]:
            yield f"groups cross the data's own splits, which flatters every score: {few(both)}"
    if data.survey.frames > 1:
        yield (
            f"a typical file has {data.survey.frames:,} pages or frames, and one is read: save the others as images of "
            "their own or, if they are bands, as an ImageJ or OME stack of channels"
        )
    if labelled and len(unseen := np.setdiff1d(samples.labels[labelled.val], samples.labels[labelled.train])):
        names = ", ".join(samples.classes[label] for label in unseen[:5])
        yield f"{len(unseen)} validation classes have no training images, and will score 0: {names}"
    spellings: dict[str, str] = {}
    for name in samples.classes:
        other = spellings.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip(". "), name)
        if other != name and len(name) > 1:
            yield f"{other!r} and {name!r} count as different classes; if they are one, spell them alike"
    if data.survey.is_blank:
        yield "the images look almost blank as they are read: check --value-range and --bands"
