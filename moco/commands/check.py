"""`moco check`: read every image once, and say what training would meet."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from common.errors import RunError
from common.files import creating
from common.options import option
from moco.commands.each_image import for_each_image
from moco.commands.frame import run_command
from moco.config.pretrain import PretrainOptions
from moco.data.dataset import NO_LABEL, Dataset, Part
from moco.data.decode import Decoder, UnreadableImage
from moco.data.opening import Data, check_output, decoder_for, describe_data, open_data, open_feed, say
from moco.data.order import Order
from moco.evaluate.pictures import pair_sheet

_LISTED = 20


@dataclass(frozen=True)
class CheckOptions(PretrainOptions):
    """the check (pretraining's flags shape the views)"""

    output: str = option("views.png", "the contact sheet of view pairs", "-o")


def main(argv: Sequence[str] | None = None, prog: str | None = None) -> int:
    return run_command(check, CheckOptions, argv, prog, "Read every image once, and say what training would meet.")


def check(given: Mapping[str, Any]) -> None:
    options = CheckOptions(**given)
    check_output(options.output, options.data)
    data = open_data(options)
    options = replace(options, value_range=data.survey.value_range)
    describe_data(data, options)
    _describe_classes(data.dataset)
    unreadable = _read_all(data.dataset, decoder_for(options))
    if "image_size" not in given:  # views far larger than the images would show nothing but blur
        options = replace(options, image_size=min(options.image_size, max(16, data.survey.typical_side)))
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
    say(
        "sizes",
        "{} x {} to {} x {}; the commonest is {} x {} ({:,} images)".format(*smallest, *largest, *commonest, count),
    )
    say("modes", ", ".join(f"{count:,} {mode}" for mode, count in modes.most_common()))
    _list("unreadable", f"{len(unreadable):,}", unreadable, most=len(unreadable))
    groups = [indices for indices in copies.values() if len(indices) > 1]
    across = [indices for indices in groups if len(set(dataset.parts[indices])) > 1]
    heading = f"{len(groups):,} images occur more than once; {len(across):,} of them in different splits"
    _list("duplicates", heading, [" = ".join(map(dataset.source.name, indices[:4])) for indices in across])
    return len(unreadable)


def _list(topic: str, heading: str, lines: Sequence[str], most: int = _LISTED) -> None:
    say(topic, heading)
    for line in [*lines[:most], *[f"and {len(lines) - most:,} more"] * (len(lines) > most)]:
        say("", f"  {line}")


def _draw_views(data: Data, options: CheckOptions) -> None:
    order = Order(data.dataset.train, min(16, len(data.dataset.train)), options.seed, drop_last=True)
    with open_feed(data, options, reused=False, quiet=True) as feed:
        (batch,) = feed.training(order, range(1), options.view_plans(), shuffled=False)
    with creating(Path(options.output)) as partial:
        Image.fromarray(pair_sheet(batch, options.mean, options.std)).save(partial, "PNG")
    say("views", f"{options.output} shows pairs of views; each pair should still show the same thing")
