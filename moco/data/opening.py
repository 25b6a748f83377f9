"""From options to a data set and its feed, with the lines of the log that describe them."""

import unicodedata
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from common import dist, hardware
from common.errors import UsageError
from moco.config.options import InputOptions
from moco.data.dataset import NO_LABEL, Dataset, Labelled, Part
from moco.data.decode import Decoder
from moco.data.feed import Feed
from moco.data.gpu_jpeg import GpuJpeg
from moco.data.layouts import open_dataset
from moco.data.pixels import PixelStore
from moco.data.survey import Survey, survey
from moco.kernels.choose import choose_render
from moco.kernels.views import Canvas

_FEW_THREADS = 6  # for one GPU. A core decodes about 800 ImageNet JPEGs a second, and an H100 trains on over 4,000
_MOST_THREADS = 32  # for one rank, unless -j says otherwise


@dataclass(frozen=True)
class Data:
    dataset: Dataset
    survey: Survey


def say(topic: str, text: str) -> None:
    """One line of the table that opens the log."""
    dist.rank_zero_info(f"{topic:<11}{text}", stacklevel=2)


def open_data(options: InputOptions, dataset: Dataset | None = None) -> Data:
    if dataset is None:
        if (location := options.data) is None:
            raise UsageError("no data given: name a folder of images as DIR")
        dataset = dist.once_per_node_first(lambda: open_dataset(location), "to list the data")
    prints = dist.all_gather_objects(dataset.fingerprint)
    if others := [rank for rank, seen in enumerate(prints) if seen != prints[0]]:
        raise UsageError(f"{options.data} holds other images on rank {others[0]} than on rank 0")
    return Data(dataset, dist.from_rank_zero(lambda: survey(dataset, decoder_for(options)), "to look at the data"))


def check_output(output: str, data: str | None) -> None:
    """A picture written among the data would become one of its images."""
    if data is not None and Path(output).resolve().is_relative_to(Path(data).expanduser().resolve()):
        raise UsageError(f"{output} would lie inside the data, which is never written to: name a place elsewhere")


def labelled_images(data: Data, options: InputOptions) -> Labelled:
    if data.dataset.labelled is None:
        raise UsageError(
            f"{options.data or 'the data'} has no labels to learn from: a classifier needs two or more classes, "
            "such as train/cat/ and train/dog/"
        )
    return data.dataset.labelled


def decoder_for(options: InputOptions) -> Decoder:
    return Decoder(options.least_side(), options.max_pixels, options.value_range, options.bands)


def describe_data(data: Data, options: InputOptions) -> None:
    dataset, labelled = data.dataset, data.dataset.labelled
    counts = np.bincount(dataset.parts, minlength=len(Part))
    sizes = [f"{counts[part]:,} {part.name.lower()}" for part in (Part.TRAIN, Part.VAL, Part.TEST) if counts[part]]
    classes = f"{len(dataset.classes):,} classes" if labelled else "no classes"
    say("data", f"{options.data or dataset.name}: {', '.join(sizes)}; {classes}; about {data.survey.typical_side} px")
    for note in dataset.notes:
        say("", note)
    if labelled and labelled.val_name == "held out":
        say("", f"no labelled validation split: {len(labelled.val):,} training images are held out from classifiers")
    elif labelled and labelled.val_name == "test":
        say("", "no labelled val split: the test split validates")
    if labelled and (unlabelled := int((dataset.labels[dataset.train] == NO_LABEL).sum())):
        say("", f"{unlabelled:,} training images have no label, and serve pretraining only")
    if options.value_range:
        say("", "in 16-bit and float images, {:g} is black and {:g} white (--value-range)".format(*options.value_range))
    for doubt in _doubts(data):
        dist.rank_zero_warn(doubt)


def _doubts(data: Data) -> Iterator[str]:
    dataset, labelled = data.dataset, data.dataset.labelled
    if labelled and len(unseen := np.setdiff1d(dataset.labels[labelled.val], dataset.labels[labelled.train])):
        names = ", ".join(dataset.classes[label] for label in unseen[:5])
        yield f"{len(unseen)} validation classes have no training images, and will score 0: {names}"
    spellings: dict[str, str] = {}
    for name in dataset.classes:
        other = spellings.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip(". "), name)
        if other != name and len(name) > 1:
            yield f"{other!r} and {name!r} count as different classes; if they are one, spell them alike"
    if data.survey.is_blank:
        yield "the images look almost blank as they are read: check --value-range and --bands"


def describe_devices(precision: str) -> None:
    place, device = dist.placement(), dist.device()
    launcher = "" if place.launcher in ("none", "spawn") else f", started by {place.launcher}"
    count = torch.get_num_threads()
    threads = f", {count} thread{'s' * (count > 1)}" if device.type == "cpu" else ""
    layout = ", channels-last" * (hardware.memory_format(device, precision) == torch.channels_last)
    say(
        "devices",
        f"{place.world_size} x {device.type} ({hardware.describe(device)}{threads}){launcher}; {precision}{layout}",
    )


@contextmanager
def open_feed(
    data: Data, options: InputOptions, *, reused: bool = True, quiet: bool = False, parts: int = 1
) -> Iterator[Feed]:
    """`reused` says that the images are needed more than once, so that keeping them decoded pays.

    A training batch is decoded and rendered in this many `parts`.
    """
    device, place = dist.device(), dist.placement()
    precision = hardware.choose_precision(options.precision, device)
    dtype, layout = hardware.DTYPES[precision], hardware.memory_format(device, precision)
    canvas = Canvas(options.image_size, options.mean, options.std, device, dtype, layout)
    renderer, decoder = choose_render(canvas, options.fast_path), decoder_for(options)
    home = device if renderer.is_fast else torch.device("cpu")
    cores = hardware.cores_for(place)
    threads = max(1, min(cores, _MOST_THREADS if options.workers is None else options.workers // place.local_size))
    resident = reused and data.survey.mean_bytes(decoder) * len(data.dataset.source) <= options.keep_decoded * 2**20

    decoding, gpu_jpeg = f"on {threads} CPU thread{'s' * (threads > 1)}", None
    if options.decode == "gpu" or (
        options.decode == "auto" and home.type == "cuda" and threads < _FEW_THREADS and not resident
    ):
        candidate = GpuJpeg(decoder, home)
        reason = candidate.why_not() if home.type == "cuda" else "it needs the Triton views on a CUDA device"
        gpu_jpeg = None if reason else candidate
        decoding += f" (no nvJPEG: {reason})" if reason else ", and ordinary JPEGs with nvJPEG"
        decoding += "; there are cores for a higher -j" * (threads < min(cores, _FEW_THREADS))
    if not quiet:
        describe_devices(precision)
        say("views", f"{renderer.description}; decoded {decoding}{f', once, and kept on {home.type}' * resident}")

    store = PixelStore(data.dataset.source, decoder, home, threads, gpu_jpeg)
    with closing(Feed(store, renderer.function, canvas, options.centre_crop, parts)) as feed:
        if resident:
            store.keep_resident()
        yield feed
