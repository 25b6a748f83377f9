"""Opening a command's data, and the log's account of it."""

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from common import dist
from common.errors import UsageError
from common.log import log_row
from moco.config.options import InputOptions
from moco.config.resolve import Facts
from moco.data.dataset import NO_LABEL, Dataset, Labelled, Part
from moco.data.decode import Decoder, hide_pillow_warnings
from moco.data.layouts import open_dataset
from moco.data.survey import Survey, survey


@dataclass(frozen=True)
class Data:
    dataset: Dataset
    survey: Survey

    @property
    def facts(self) -> Facts:
        seen = self.survey
        return Facts(
            images=len(self.dataset.train),
            side=seen.typical_side,
            mean=seen.mean,
            std=seen.std,
            value_range=seen.value_range,
            device=dist.device().type,
            devices=dist.world_size(),
        )


def open_data(options: InputOptions, dataset: Dataset | None = None) -> Data:
    hide_pillow_warnings()  # until the job ends
    if dataset is None:
        if (location := options.data) is None:
            raise UsageError("no data given: name a folder of images as DIR")
        dataset = dist.once_per_node_first(lambda: open_dataset(location), "to list the data")
    prints = dist.all_gather_objects(dataset.fingerprint)
    if others := [rank for rank, seen in enumerate(prints) if seen != prints[0]]:
        raise UsageError(f"{options.data} holds other images on rank {others[0]} than on rank 0")
    return Data(dataset, dist.from_rank_zero(lambda: survey(dataset, Decoder.of(options)), "to look at the data"))


def labelled_images(data: Data, options: InputOptions) -> Labelled:
    if data.dataset.labelled is None:
        raise UsageError(
            f"{options.data or 'the data'} has no labels to learn from: a classifier needs two or more classes, "
            "such as train/cat/ and train/dog/"
        )
    return data.dataset.labelled


def describe_data(data: Data, options: InputOptions) -> None:
    dataset, labelled = data.dataset, data.dataset.labelled
    counts = np.bincount(dataset.parts, minlength=len(Part))
    sizes = [f"{counts[part]:,} {part.name.lower()}" for part in (Part.TRAIN, Part.VAL, Part.TEST) if counts[part]]
    classes = f"{len(dataset.classes):,} classes" if labelled else "no classes"
    log_row(
        "data", f"{options.data or dataset.name}: {', '.join(sizes)}; {classes}; about {data.survey.typical_side} px"
    )
    for note in dataset.notes:
        log_row("", note)
    if labelled and labelled.val_name == "held out":
        log_row(
            "", f"no labelled validation split: {len(labelled.val):,} training images are held out from classifiers"
        )
    elif labelled and labelled.val_name == "test":
        log_row("", "no labelled val split: the test split validates")
    if labelled and (unlabelled := int((dataset.labels[dataset.train] == NO_LABEL).sum())):
        log_row("", f"{unlabelled:,} training images have no label, and serve pretraining only")
    if options.value_range:
        log_row(
            "", "in 16-bit and float images, {:g} is black and {:g} white (--value-range)".format(*options.value_range)
        )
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
