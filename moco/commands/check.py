"""`moco check`: read every image once, and say what training would meet."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from PIL import Image

from common import dist
from common.errors import RunError, UsageError
from common.log import log_row
from common.options import Given
from moco.commands import duplicates, outputs
from moco.commands.table import CheckOptions
from moco.config.pretrain import PretrainOptions
from moco.config.resolve import Origin, Settings, resolve
from moco.engine.resume import log_derived
from moco.evaluate.pictures import view_sheet
from moco.images.decode import Decoder
from moco.images.order import Order
from moco.images.raw import UnreadableImage
from moco.pretrain.memory import DeviceMemory
from moco.pretrain.settings import decide, facts_for, method_class, request_for, warnings_about
from moco.samples.copies import HASH, LEAST_SIDE, Hashes, hash_of, is_known
from moco.samples.data import Data, describe_data, open_data
from moco.samples.hashing import for_each_image
from moco.samples.layouts.manifest import write_manifest
from moco.samples.split import has_classes
from moco.samples.table import NO_LABEL, Samples, Split

_LISTED = 20


def run(given: Given) -> None:
    request = request_for(given)
    asked = resolve(CheckOptions, request.given, request.weights)
    options = asked.options
    inputs = [options.data, *options.labels, options.init_from, options.teacher]
    outputs.check_outside(options.output, options.data)
    if not options.dry_run:
        outputs.check(options, [options.output, options.manifest, options.duplicates], inputs)
    outputs.check_suffix(options.output, ".png")
    for table in (options.manifest, options.duplicates):
        outputs.check_suffix(table, ".csv", ".txt")
    if dist.world_size() > 1:
        raise UsageError("this command runs in one process, on all cores: start it without a launcher or --nprocs")
    data = open_data(asked)
    settings = decide(request.given, request.weights, facts_for(request, data, DeviceMemory(None, method_class)))
    describe_data(data, settings)
    _describe_classes(data.samples)
    if options.manifest and options.data and not options.dry_run:
        with outputs.creating(options, options.manifest) as partial:
            write_manifest(partial, data.samples, options.data)
        log_row("manifest", f"{options.manifest} has a row for each image; edit it, and give it as the data")
    hashes = _read_all(data.samples, replace(data.decoder(settings), least_side=LEAST_SIDE))
    unreadable = int((~is_known(hashes)).sum())
    _describe_copies(data.samples, hashes, options)
    log_derived(settings)
    for warning in warnings_about(request.given, settings):
        dist.rank_zero_warn(warning)
    if not options.dry_run:
        with outputs.creating(options, options.output) as partial:
            _views(data, settings).save(partial, "PNG")
        log_row("views", f"{options.output} shows images beside their views; each should still show the same thing")
    if unreadable > options.max_skipped * len(data.samples.source):
        raise RunError(
            f"training would stop: more than --max-skipped {options.max_skipped:g} of the images can't be read"
        )


def _describe_classes(samples: Samples) -> None:
    known = samples.labels != NO_LABEL
    if not has_classes(samples):
        return
    counts = {
        part: np.bincount(samples.labels[known & (samples.splits == part)], minlength=len(samples.classes))
        for part in Split
    }
    lines = [
        f"{name}: " + ", ".join(f"{counts[part][label]:,} {part.name.lower()}" for part in Split if counts[part].any())
        for label, name in enumerate(samples.classes)
    ]
    sizes = np.bincount(samples.labels[known])
    _list("classes", f"{len(lines):,}, of {sizes.min():,} to {sizes.max():,} images", lines)


def _read_all(samples: Samples, decoder: Decoder) -> Hashes:
    def read(index: int) -> tuple[tuple[int, int], str, Hashes]:
        raw = decoder.load_raw(samples.source, index)
        return raw.size, raw.mode, hash_of(raw, decoder)

    sizes, modes, unreadable = Counter[tuple[int, int]](), Counter[str](), []
    hashes = np.zeros(len(samples.source), HASH)
    for index, result in for_each_image(read, range(len(samples.source)), "reading"):
        if isinstance(result, UnreadableImage):
            unreadable.append(f"{samples.source.name(index)}: {result}")
        else:
            sizes[result[0]] += 1
            modes[result[1]] += 1
            hashes[index] = result[2]

    smallest, largest = (pick(sizes, key=lambda size: size[0] * size[1]) for pick in (min, max))
    (commonest, count), *_ = sizes.most_common(1)
    log_row(
        "sizes",
        "{} x {} to {} x {}; the commonest is {} x {} ({:,} images)".format(*smallest, *largest, *commonest, count),
    )
    log_row("modes", ", ".join(f"{count:,} {mode}" for mode, count in modes.most_common()))
    _list("unreadable", f"{len(unreadable):,}", unreadable, most=len(unreadable))
    return hashes


def _describe_copies(samples: Samples, hashes: Hashes, options: CheckOptions) -> None:
    pairs, name = duplicates.find_pairs(samples, hashes), samples.source.name
    near, across = sum(not pair.is_exact for pair in pairs), sum(pair.crosses_splits for pair in pairs)
    heading = f"{len(pairs):,} images repeat another, {near:,} of them nearly; {across:,} in a different split"
    heading += f", and {sum(pair.has_two_labels for pair in pairs):,} with another label"
    troubling = [pair for pair in pairs if pair.crosses_splits or pair.has_two_labels]
    lines = [f"{name(pair.first)} {'=' if pair.is_exact else '~'} {name(pair.copy)}" for pair in troubling]
    _list("duplicates", heading if pairs else "none", lines)
    if options.duplicates and not options.dry_run:
        with outputs.creating(options, options.duplicates) as partial:
            duplicates.write_pairs(partial, samples, pairs)
        log_row("", f"{options.duplicates} lists them all")


def _list(topic: str, heading: str, lines: Sequence[str], most: int = _LISTED) -> None:
    log_row(topic, heading)
    for line in lines[:most]:
        log_row("", f"  {line}")
    if len(lines) > most:
        log_row("", f"  and {len(lines) - most:,} more")


def _views(data: Data, settings: Settings[PretrainOptions]) -> Image.Image:
    if settings.origins["image_size"] == Origin.DEFAULT:  # the same crops, without the blur of enlarging them
        size = min(settings.spec.image_size, max(16, data.survey.typical_side))
        settings = Settings(replace(settings.options, image_size=size), replace(settings.spec, image_size=size))
    options = settings.options
    order = Order(data.samples.train, min(16, len(data.samples.train)), options.seed, drop_last=True)
    plans = method_class(vars(options)).view_plans(options)
    with data.feed(settings, quiet=True) as feed:
        return view_sheet(feed, data.samples, order, plans)
