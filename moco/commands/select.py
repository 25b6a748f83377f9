"""`moco select`: a table of images to label, and a numbered sheet of their pictures."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from common import dist, seeded
from common.errors import RunError, UsageError
from common.log import log_row
from common.options import Given, flag, specs_of
from common.text import counted, csv_rows
from moco.commands import outputs
from moco.commands.encoder import Asked
from moco.commands.predict import Row, classifying, least_sure
from moco.commands.table import SelectOptions
from moco.config.lincls import LinclsOptions
from moco.config.options import LAYOUT_SETTINGS
from moco.evaluate.choosing import k_means, one_each
from moco.evaluate.features import Extractor
from moco.evaluate.knn import directions
from moco.evaluate.pictures import captioned_sheet
from moco.models.metric import Metric
from moco.samples.draws import Indices
from moco.samples.hashing import hash_images
from moco.samples.layouts.joined import CHOSEN, RANDOM
from moco.samples.table import Samples
from moco.samples.unlabelled import originals, shares_a_group, unlabelled

_MOST_CLUSTERED = 20_000
_UNSURE_A_PLACE = 10  # as in Zhdanov's diverse mini-batches (arXiv 1901.05954)
_NOT_PASSED_ON = ("data", "labels", "label_column", "seed", "batch_size")
_SHARE_OF_GROUPS = 0.2  # that a set to score on takes


def run(given: Given) -> None:
    asked = Asked.of(SelectOptions, given)
    options = asked.settings().options
    sheet = Path(options.output).with_suffix(".png")
    outputs.check_suffix(options.output, ".csv", ".txt")
    outputs.check_outside(str(sheet), options.data)
    outputs.check(options, [options.output, sheet], asked.inputs())
    rows, picture = selection(asked)
    if dist.rank() == 0:
        with outputs.creating(options, options.output) as partial, csv_rows(partial, list(rows[0])) as write:
            for row in rows:
                write(row.values())
        with outputs.creating(options, sheet) as partial:
            Image.fromarray(picture).save(partial, "PNG")
    following = "choose images to learn from" if options.random else "fit a classifier"
    dist.rank_zero_info(
        f"wrote {options.output} and {sheet}: {counted(len(rows), f'{rows[0][CHOSEN]} image')}\n"
        f"next: fill in its column label, and {following}: {_next_command(options, given)}"
    )


def _next_command(options: SelectOptions, given: Given) -> str:
    """It names the data, since the table's paths might fit the files of the weights' own data too."""
    weights, data = options.checkpoint or "", options.data or ""
    words = (
        ["select", weights, data, "-o", "chosen.csv"] if options.random else ["lincls", data, "--pretrained", weights]
    )
    for name, value in given.typed.items():
        if name in specs_of(LinclsOptions) and name not in _NOT_PASSED_ON and value is not None:
            words += _as_flags(name, value)
    words += _as_flags("labels", tuple(name for name in (*options.labels, options.output) if name != "none"))
    return shlex.join(["moco", *words, *["--cache-features"] * (not options.random)])


def _as_flags(name: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [flag(name if value else f"no_{name}")]
    values = list(map(str, value if isinstance(value, tuple) else [value]))
    if name in LAYOUT_SETTINGS:  # these are repeated, where others take several values
        return [word for each in values for word in (flag(name), each)]
    return [flag(name), *values]


def selection(asked: Asked[SelectOptions], own: Samples | None = None) -> tuple[list[Row], NDArray[np.uint8]]:
    options = asked.settings().options
    if asked.weights and asked.weights.head and not (options.random or asked.weights.segments):
        with classifying(asked, own) as (classifier, backbone, extractor, samples):
            pool = np.sort(_candidates(samples))
            count = max(options.count, min(_UNSURE_A_PLACE * options.count, len(pool) // 3))
            pool = least_sure(classifier, extractor.stream(backbone, pool, "predicting"), count)
            images = _central(backbone, asked.weights.metric, extractor, samples, pool, options)
            return _listed(images, "unsure", samples, extractor, options)
    with asked.open(own) as (network, extractor, data):
        samples = data.samples
        if options.random:
            return _listed(_at_random(samples, extractor, options), RANDOM, samples, extractor, options)
        images = _central(network, None, extractor, samples, _candidates(samples)[:_MOST_CLUSTERED], options)
        return _listed(images, "typical", samples, extractor, options)


def _candidates(samples: Samples) -> Indices:
    if not len(images := unlabelled(samples)):
        raise UsageError("every training image has a label: to choose as if none had, give --label-column none")
    return images


def _central(
    backbone: nn.Module,
    metric: Metric | None,
    extractor: Extractor,
    samples: Samples,
    pool: Indices,
    options: SelectOptions,
) -> Indices:
    """The images nearest to k-means' centres, among which the labelled ones hold their places."""
    labelled = seeded.sample(samples.train[samples.has_label[samples.train]], _MOST_CLUSTERED, "labelled")
    found = extractor.extract(backbone, np.union1d(pool, labelled), "features")
    x = directions((found.pooled if metric is None else metric.to(dist.device()).exactly(found.pooled)).cpu())
    is_labelled = samples.has_label[found.indices]
    pool, x, fixed = found.indices[~is_labelled], x[np.flatnonzero(~is_labelled)], x[np.flatnonzero(is_labelled)]
    if not len(pool):
        return pool
    centres = dist.from_rank_zero(lambda: k_means(x, min(options.count, len(x)), fixed, options.seed), "to cluster")
    return _distinct(pool, len(centres), lambda place: x @ centres[place], samples, extractor, by_group=True)


def _at_random(samples: Samples, extractor: Extractor, options: SelectOptions) -> Indices:
    """From a few whole groups that have no label, since an image can't score if its group teaches."""
    pool = _candidates(samples)
    pool = pool[~shares_a_group(samples, pool, samples.train[samples.has_label[samples.train]])]
    if not len(pool):
        raise UsageError("every group has labels, so no image could score; if they don't matter, --group-column none")
    if samples.groups is not None:
        groups = np.where(samples.groups[pool] < 0, -1 - pool, samples.groups[pool])
        draws = seeded.uniform(("groups to score on", options.seed), groups, 1)[:, 0]
        levels = np.unique(draws)
        pool = pool[draws <= levels[int(_SHARE_OF_GROUPS * (len(levels) - 1))]]
    draws = seeded.uniform(("to score on", options.seed), pool, 1)[:, 0]
    preference = torch.from_numpy(draws)
    return _distinct(pool, options.count, lambda _: preference, samples, extractor, by_group=False)


def _distinct(
    pool: Indices,
    count: int,
    preference: Callable[[int], Tensor],
    samples: Samples,
    extractor: Extractor,
    *,
    by_group: bool,
) -> Indices:
    """None is a copy of another, or of a labelled image. Only those that would be taken are hashed."""
    decoder = extractor.feed.store.decoder
    known = [hash_images(samples.source, decoder, np.flatnonzero(samples.has_label))]

    def keep(rows: Indices) -> NDArray[np.bool_]:
        images, hashes = originals(samples, decoder, pool[rows], np.concatenate(known))
        known.append(hashes)
        return np.isin(pool[rows], images)

    groups = samples.groups[pool] if by_group and samples.groups is not None else np.full(len(pool), -1)
    return pool[one_each(count, preference, groups, keep)]


def _listed(
    images: Indices, how: str, samples: Samples, extractor: Extractor, options: SelectOptions
) -> tuple[list[Row], NDArray[np.uint8]]:
    if not len(images):
        raise RunError("no image is left to label: the others can't be read, or are copies of labelled ones")
    if len(images) < options.count:
        log_row("select", f"only {counted(len(images), 'different image')} can be taken")
    split = "val" if how == RANDOM else "train"
    rows: list[dict[str, Any]] = [
        {"number": number, "path": samples.source.name(index), "label": "", "split": split, CHOSEN: how}
        for number, index in enumerate(images.tolist(), 1)
    ]
    captions = [[str(row["number"]), row["path"]] for row in rows]
    return rows, captioned_sheet(extractor.feed.store, images.tolist(), captions, 10)
