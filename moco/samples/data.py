"""Opening a command's data, and the log's account of it."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from common import dist
from common.errors import UsageError
from common.log import log_row
from common.text import counted
from moco.config.options import InputOptions
from moco.config.resolve import Facts, Origin, Settings
from moco.images.decode import WINDOWS, Decoder, hide_pillow_warnings
from moco.images.feed import Feed
from moco.images.routing import open_feed
from moco.images.survey import Survey, survey
from moco.samples.layouts import read_samples, with_flags
from moco.samples.layouts.draft import NONE, few, is_of_the_path
from moco.samples.split import has_classes, own_split
from moco.samples.table import NO_LABEL, Samples, Split

_FULL_SCALES = {0, 1, 255, 65535}


@dataclass(frozen=True)
class Data:
    """Samples, with what a first look at their images has shown."""

    samples: Samples
    survey: Survey

    @classmethod
    def of(
        cls, samples: Samples, settings: Settings[InputOptions], *, trains: bool = True, may_be_unreadable: bool = False
    ) -> "Data":
        """Only what `trains` may measure how these images are scaled, for it stores that with its weights."""
        hide_pillow_warnings()  # until the job ends
        digests = dist.all_gather_objects(samples.digest)
        if others := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
            raise UsageError(f"{settings.options.data} holds other images on rank {others[0]} than on rank 0")
        # One dark frame must not stop a command: the data is judged here, and each file when it is decoded.
        decoder = replace(Decoder.of(settings, samples.packed_bands), checks_units=False)
        images = samples.train if trains else np.arange(len(samples))
        look = partial(survey, samples.source, images, decoder, measures=trains, is_strict=not may_be_unreadable)
        seen = dist.from_rank_zero(look, "to look at the data")
        if seen.is_off_scale and settings.origins.get("value_range") == Origin.WEIGHTS:
            raise UsageError(
                "these images would be nearly blank or clipped, since for these weights "
                f"{_in_words(decoder.value_range or ())}: say which values are black and white with --value-range "
                "(moco check suggests one)"
            )
        if settings.origins.get("band_names") == Origin.TYPED and not seen.has_names and samples.packed_bands is None:
            raise UsageError("--band-names: these images don't name their bands; choose by place with --bands")
        if not trains:  # an RGB network sees bands 1, 4, 7 and so on as red
            count = seen.decoder.channels or 3
            mean, std = (np.resize(values, count) for values in (settings.spec.mean, settings.spec.std))
            seen = replace(seen, mean=tuple(mean.tolist()), std=tuple(std.tolist()))
        return cls(samples, seen)

    def check_deep(self, settings: Settings[InputOptions]) -> None:
        """For a classifier of deep images alone. Which of their values an 8-bit export made white, nothing says."""
        ends = settings.spec.value_range or ()
        if self.survey.has_8_bits and settings.origins["value_range"] == Origin.WEIGHTS and set(ends) - _FULL_SCALES:
            raise UsageError(
                f"there are 8-bit images here, and this probe knows only deeper ones, where {_in_words(ends)}: give "
                "the originals or, if these show just that range, repeat it with --value-range"
            )

    def check_pages(self, settings: Settings[InputOptions]) -> None:
        """For what begins to learn from them. A run that has begun, and its weights, keep the first page."""
        if self.survey.may_be_bands and settings.spec.bands != (1,):
            raise UsageError(
                "these TIFF files hold several grey pages, and don't say what they are: if they are bands, save them "
                "as an ImageJ or OME stack of channels; if the first page is the image, give --bands 1"
            )

    def decoder(self, settings: Settings[InputOptions]) -> Decoder:
        return Decoder.of(settings, self.samples.packed_bands)

    def feed(
        self,
        settings: Settings[InputOptions],
        *,
        reused: bool = False,
        quiet: bool = False,
        parts: int = 1,
        sizes: Collection[int] = (),
    ) -> AbstractContextManager[Feed]:
        """`reused` says that the images are needed more than once, so that keeping them decoded pays."""
        decoder = self.decoder(settings)
        fits = self.survey.mean_bytes(decoder) * len(self.samples) <= settings.options.keep_decoded * 2**20
        return open_feed(
            self.samples.source, decoder, settings, resident=reused and fits, quiet=quiet, parts=parts, sizes=sizes
        )

    @property
    def facts(self) -> Facts:
        return Facts(
            images=len(self.samples.train),
            side=self.survey.typical_side,
            mean=self.survey.mean,
            std=self.survey.std,
            value_range=self.survey.decoder.value_range,
            value_tails=self.survey.decoder.value_tails,
            value_offsets=self.survey.decoder.value_offsets or None,
            value_unit=self.survey.decoder.value_unit,
            bands=self.samples.packed_bands or None,  # so that the originals are read as they were packed
            bands_in_file=self.survey.decoder.bands_in_file if self.samples.packed_bands is None else None,
            band_names=self.survey.decoder.band_names or tuple(self.samples.provenance.packed_band_names) or None,
            channels=self.survey.decoder.channels,
            device=dist.device().type,
            devices=dist.world_size(),
        )

    @property
    def facts_for_trained(self) -> Facts:
        """A classifier can't take other channels than it learned from."""
        return replace(self.facts, channels=None, bands=None, band_names=self.survey.decoder.band_names)


def open_data(
    settings: Settings[InputOptions],
    own: Samples | None = None,
    *,
    trains: bool = True,
    may_be_unreadable: bool = False,
) -> Data:
    data = Data.of(list_asked(settings, own), settings, trains=trains, may_be_unreadable=may_be_unreadable)
    if trains:
        data.check_pages(settings)
    return data


def list_asked(settings: Settings[InputOptions], own: Samples | None = None) -> Samples:
    """Refuses a typed filter that matches nothing. Those that a run has stored may have nothing left to match."""
    samples = list_samples(settings.options, own)
    for glob in sorted(set(samples.provenance.unmatched_globs) - set(settings.inherited_globs)):
        for name in ("include", "exclude"):
            if glob in getattr(settings.options, name) and settings.origins[name] == Origin.TYPED:
                raise UsageError(f"--{name} {glob} matches nothing; the paths are such as {samples.source.name(0)}")
    doubts = list(_rivals(samples, settings)) if own is None else []
    return replace(samples, warnings=[*samples.warnings, *doubts]) if doubts else samples


def _rivals(samples: Samples, settings: Settings[InputOptions]) -> Iterator[str]:
    """A doubt, where the weights' run took its labels from a column that this data has beside its own."""
    heads = tuple(settings.their_label_column)
    is_a_column = bool(heads) and not any(head == NONE or is_of_the_path(head) for head in heads)
    if settings.options.label_column or not samples.has_label.any() or not is_a_column:
        return
    with suppress(UsageError):
        theirs = list_samples(replace(settings.options, label_column=heads))
        if not theirs.table["label"].equals(samples.table["label"]):
            yield f"these weights' run took its labels from {few(heads)}, which this data has too: give --label-column"


def list_samples(options: InputOptions, own: Samples | None = None) -> Samples:
    """By today's rules. `own` are those of a user's Dataset."""
    if own is not None:
        if own.held is not None and own.provenance.kind == "dataset" and set(options.labels) - {NONE}:
            raise UsageError("`labels` names a table for files or arrays: a Dataset gives its labels itself")
        return with_flags(own, options)
    if (location := options.data) is None:
        raise UsageError("no data given: name a folder of images as DIR")
    return dist.once_per_node_first(lambda: read_samples(location, options), "to list the data")


def _summary(samples: Samples) -> str:
    counts = np.bincount(samples.splits, minlength=len(Split))
    sizes = [f"{counts[part]:,} {part.name.lower()}" for part in (Split.TRAIN, Split.VAL, Split.TEST) if counts[part]]
    if samples.tags is not None:
        return f"{', '.join(sizes)}; {counted(len(samples.tags.names), 'tag')}"
    return f"{', '.join(sizes)}; {f'{len(samples.classes):,}' if len(samples.classes) > 1 else 'no'} classes"


def describe_data(data: Data, settings: Settings[InputOptions]) -> None:
    samples, spec = data.samples, settings.spec
    bands = f"; {counted(spec.channels, 'band')}" if spec.channels else ""
    bands += f" ({few(spec.band_names, 16)})" if spec.channels and spec.band_names else ""
    name = settings.options.data or samples.name
    log_row("data", f"{name}: {_summary(samples)}; about {data.survey.typical_side} px{bands}")
    for note in samples.notes:
        log_row("", note)
    if samples.groups is not None and not any("groups" in note for note in samples.notes):
        log_row("", f"groups: {few(samples.group_names)}")
    if has_classes(samples):
        val = own_split(samples)[1]
        if len(val) and samples.splits[val[0]] == Split.TEST:
            log_row("", "no labelled val split: the test split validates")
        if unlabelled := int((samples.labels[samples.train] == NO_LABEL).sum()):
            log_row("", f"{unlabelled:,} training images have no label")
    if spec.value_range == WINDOWS and data.survey.has_windows:
        log_row("", "each DICOM file is read in its own window (--value-range)")
    elif spec.value_range:
        beyond = "compressed" if spec.value_tails else "clipped"
        log_row("", f"in 16-bit and float images, {_in_words(spec.value_range)}; the rest is {beyond} (--value-range)")
    for warning in _warnings(data):
        dist.rank_zero_warn(warning)


def _in_words(ends: tuple[float, ...]) -> str:
    if len(ends) == 2:
        return "{:g} is black and {:g} white".format(*ends)
    return "the bands run from " + few(
        (f"{low:g} to {high:g}" for low, high in zip(ends[::2], ends[1::2], strict=True)), 16
    )


def _warnings(data: Data) -> Iterator[str]:
    samples = data.samples
    train, val = own_split(samples)
    yield from samples.warnings
    if samples.groups is not None:
        crossing = np.intersect1d(samples.groups[train], samples.groups[val])
        if names := [samples.group_names[group] for group in crossing if group >= 0]:
            yield f"groups cross the data's own splits, so their validation images don't score: {few(names)}"
    if data.survey.frames > 1:
        yield (
            f"files have up to {data.survey.frames:,} pages, frames or series, and one is read: save the others as "
            "images of their own or, if they are bands, as an ImageJ or OME stack of channels"
        )
    if len(unseen := np.setdiff1d(samples.labels[val], samples.labels[train])):
        classes = ", ".join(samples.classes[label] for label in unseen[:5])
        yield f"{len(unseen)} validation classes have no training images, and will score 0: {classes}"
    if data.survey.is_off_scale:
        yield "the images are nearly blank or clipped in the --value-range that was given"
