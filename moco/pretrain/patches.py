"""What a finished run's patches are worth: a picture of them and, where masks are the labels, the verdict."""

import time
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image
from torch import nn

from common import dist
from common.errors import RunError, UsageError
from common.files import creating
from common.log import log_row
from common.seeded import sample
from moco.checkpoints import files
from moco.checkpoints.named import RANDOM, load_weights
from moco.checkpoints.weights import Weights
from moco.engine.run import Run
from moco.evaluate import verdict
from moco.evaluate.encoder import frozen_backbone
from moco.evaluate.patch_probe import PatchProbe
from moco.evaluate.pictures import component_sheet
from moco.evaluate.tiles import Tiler
from moco.images.raw import UnreadableImage
from moco.models.heads import without_head
from moco.samples.legend import legend_of
from moco.samples.masks import Masks, as_labelled, check_masks, has_only_masks
from moco.samples.split import check_recorded, check_score, divide, draw
from moco.samples.table import Role

_SHOWN, _PATCHES = 4, 12_000
_FEWEST, _MOST = 10, 100  # images that teach, and as many that score
_SECONDS, _SHARE_OF_TIME = 30.0, 0.02  # for each backbone, without --time and with it


def look_at_patches(run: Run, summary: dict[str, Any], custom: nn.Module | None) -> dict[str, Any]:
    """Adds to the summary, once."""
    if not (summary.get("finished") and run.options.knn_freq) or "has_patches" in summary:
        return summary
    ours, summary = load_weights(str(run.folder)), summary | {"has_patches": False}
    with suppress(UsageError):  # a backbone need not have a map
        tiler = _tiler(run, ours, custom, 1.0)
        summary["has_patches"] = True
    if summary["has_patches"]:
        seconds = dist.from_rank_zero(lambda: _draw(run, tiler), "to draw the patches")
        if has_only_masks(run.samples) and summary.get("kept") != verdict.KEPT_START:
            try:
                summary["comparison"] = _by_masks(run, ours, custom, seconds)
            except (RunError, UsageError) as why:  # pretraining never stops for its labels
                log_row("masks", f"no verdict, as {why}")
    run.write_summary({name: value for name, value in summary.items() if name != "folder"})
    return summary


def _tiler(run: Run, weights: Weights | None, custom: nn.Module | None, scale: float) -> Tiler:
    backbone = without_head(frozen_backbone(weights, run.settings.spec, custom))
    return Tiler.of(backbone, run.settings.spec, run.data.decoder(run.settings), run.options.precision, scale)


def _draw(run: Run, tiler: Tiler) -> float:
    """Returns the seconds that an image took."""
    shown, began = [], time.perf_counter()
    for image in sample(run.samples.train, _SHOWN, "patches").tolist():
        with suppress(UnreadableImage):
            pixels = run.data.decoder(run.settings).load(run.samples.source, image)
            shown.append((run.samples.source.name(image), pixels, tiler.at_its_size(pixels)))
    seconds = (time.perf_counter() - began) / _SHOWN
    if shown:
        with creating(run.folder / files.PATCHES) as partial:
            Image.fromarray(component_sheet(shown, tiler.decoder)).save(partial, "PNG")
    return seconds


def _by_masks(run: Run, ours: Weights | None, custom: nn.Module | None, seconds: float) -> dict[str, Any]:
    """A small probe of masks on the run and on its start, with images as large as those that it trained on."""
    options, decoder, seen = run.options, run.data.decoder(run.settings), run.lineage.backbone_seen
    start = load_weights(options.init_from, vars(options)) if options.init_from else None
    if not (start.are(run.lineage.weights) if start else run.lineage.weights is None):
        raise UsageError("the starting weights are no longer what they were")
    budget = _SHARE_OF_TIME * options.seconds if options.seconds else _SECONDS
    count = min(_MOST, max(_FEWEST, int(budget * dist.world_size() / seconds / 2)))
    check_masks(run.samples)
    check_recorded(seen, is_assumed=options.unseen)
    samples, _ = divide(as_labelled(run.samples), decoder, seen, most_teaching=count, most_scoring=count)
    check_score(samples)
    masks, teaching, scoring = Masks.of(samples, decoder), *(draw(samples, role, count) for role in list(Role)[1:])
    looks, side = dist.from_rank_zero(lambda: masks.survey(np.union1d(teaching, scoring)), "to read the masks")
    legend, outcomes = legend_of(looks, masks.lines, options.ignore_value, options.mask_values), []
    for weights in (ours, start):
        probe = PatchProbe(_tiler(run, weights, custom, options.image_size / side), masks, legend, run.skipped)
        outcomes.append(probe.score(scoring, probe.fit(teaching, 5, every_fold=False, most=_PATCHES)[0]))
    our_score, its_score = (each.mean_iou for each in outcomes)
    cost = {"size": options.image_size, "ms_an_image": 1000 * seconds}
    row = {"name": verdict.START, "weights": options.init_from or RANDOM, "top1": its_score, "our_top1": our_score}
    row |= {"bank": len(teaching), "queries": len(scoring)} | cost | outcomes[0].gain_over(outcomes[1])
    return cost | {"measure": "mean IoU", "rivals": [row]}
