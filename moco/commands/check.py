"""`moco check`: read every image once, and say what training would meet."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from common import dist
from common.errors import RunError
from common.files import check_output, creating
from common.log import log_row
from common.options import Given
from moco.commands.each_image import for_each_image
from moco.commands.table import CheckOptions
from moco.config.resolve import Origin
from moco.data.account import Data, describe_data, open_data
from moco.data.dataset import NO_LABEL, Dataset, Part
from moco.data.decode import Decoder
from moco.data.layouts.manifest import write_manifest
from moco.data.order import Order
from moco.data.raw import UnreadableImage
from moco.data.routing import open_feed
from moco.engine.resume import log_derived
from moco.evaluate.pictures import view_sheet
from moco.methods.table import METHODS
from moco.pretrain.memory import DeviceMemory
from moco.pretrain.settings import facts_for, request_for, unused_flags

_LISTED = 20


def run(given: Given) -> None:
    request, teacher = request_for(given, CheckOptions)
    asked = request.resolve().options
    check_output(asked.output, asked.data)
    data = open_data(asked)
    resolved = request.resolve(facts_for(request, teacher, data, DeviceMemory(None)))
    options = resolved.options
    log_derived(resolved)
    for warning in unused_flags(resolved):
        dist.rank_zero_warn(warning)
    describe_data(data, options)
    _describe_classes(data.dataset)
    if options.manifest and options.data and not options.dry_run:
        with creating(Path(options.manifest)) as partial:
            write_manifest(partial, data.dataset, options.data)
        log_row("manifest", f"{options.manifest} has a row for each image; edit it, and give it as the data")
    unreadable = _read_all(data.dataset, data.decoder(options))
    if resolved.origins["image_size"] == Origin.DEFAULT:  # the same crops, without the blur of enlarging them
        options = replace(options, image_size=min(options.image_size, max(16, data.survey.typical_side)))
    if not options.dry_run:
        _draw_views(data, options)
    if unreadable > options.max_skipped * len(data.dataset.source):
        raise RunError(
            f"training would stop: more than --max-skipped {options.max_skipped:g} of the images can't be read"
        )


def _describe_classes(dataset: Dataset) -> None:
    known = dataset.labels != NO_LABEL
    if dataset.labelled is None:
        return
    counts = {
        part: np.bincount(dataset.labels[known & (dataset.parts == part)], minlength=len(dataset.classes))
        for part in Part
    }
    lines = [
        f"{name}: " + ", ".join(f"{counts[part][label]:,} {part.name.lower()}" for part in Part if counts[part].any())
        for label, name in enumerate(dataset.classes)
    ]
    sizes = np.bincount(dataset.labels[known])
    _list("classes", f"{len(lines):,}, of {sizes.min():,} to {sizes.max():,} images", lines)


def _read_all(dataset: Dataset, decoder: Decoder) -> int:
    def read(index: int) -> tuple[tuple[int, int], str, bytes]:
        raw = decoder.load_raw(dataset.source, index)
        decoder.chosen(raw)
        samples = np.ascontiguousarray(raw.samples)
        return (
            raw.size,
            raw.mode,
            hashlib.blake2b(samples.data, digest_size=12, salt=str(raw.size).encode()[:16]).digest(),
        )

    sizes, modes, unreadable = Counter[tuple[int, int]](), Counter[str](), []
    copies: dict[bytes, list[int]] = defaultdict(list)
    for index, result in for_each_image(read, range(len(dataset.source)), "reading"):
        if isinstance(result, UnreadableImage):
            unreadable.append(f"{dataset.source.name(index)}: {result}")
        else:
            sizes[result[0]] += 1
            modes[result[1]] += 1
            copies[result[2]].append(index)

    smallest, largest = (pick(sizes, key=lambda size: size[0] * size[1]) for pick in (min, max))
    (commonest, count), *_ = sizes.most_common(1)
    log_row(
        "sizes",
        "{} x {} to {} x {}; the commonest is {} x {} ({:,} images)".format(*smallest, *largest, *commonest, count),
    )
    log_row("modes", ", ".join(f"{count:,} {mode}" for mode, count in modes.most_common()))
    _list("unreadable", f"{len(unreadable):,}", unreadable, most=len(unreadable))
    groups = [indices for indices in copies.values() if len(indices) > 1]
    across = [indices for indices in groups if len(set(dataset.parts[indices])) > 1]
    heading = f"{len(groups):,} images occur more than once; {len(across):,} of them in different splits"
    _list("duplicates", heading, [" = ".join(map(dataset.source.name, indices[:4])) for indices in across])
    return len(unreadable)


def _list(topic: str, heading: str, lines: Sequence[str], most: int = _LISTED) -> None:
    log_row(topic, heading)
    for line in lines[:most]:
        log_row("", f"  {line}")
    if len(lines) > most:
        log_row("", f"  and {len(lines) - most:,} more")


def _draw_views(data: Data, options: CheckOptions) -> None:
    order = Order(data.dataset.train, min(16, len(data.dataset.train)), options.seed, drop_last=True)
    plans = METHODS[options.method].load().view_plans(options)
    with open_feed(data, options, reused=False, quiet=True) as feed, creating(Path(options.output)) as partial:
        view_sheet(feed, data.dataset, order, plans).save(partial, "PNG")
    log_row("views", f"{options.output} shows images beside their views; each view should still show the same thing")
