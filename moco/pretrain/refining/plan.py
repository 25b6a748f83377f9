"""Whether there is anything to gain, and how many images and steps each stage gets. The run records the outcome."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from common import dist
from common.log import log_row
from common.text import counted
from moco.config.resolve import GIVEN
from moco.engine.run import Run
from moco.evaluate.comparison import seconds_an_image
from moco.evaluate.features import Extractor
from moco.images.feed import FixedView
from moco.methods.refine import Refine
from moco.models.halves import last_blocks
from moco.models.heads import without_head
from moco.models.metric import movement
from moco.pretrain import clock
from moco.pretrain.refining.ending import FEWEST_IMAGES, MOST_IMAGES, can_choose, verdict_images
from moco.pretrain.refining.passes import run_on
from moco.pretrain.refining.tokens import STORED
from moco.pretrain.teacher import in_turn
from moco.samples.copies import copy_sets, is_known
from moco.samples.hashing import hash_images

_LOOKED_AT = 160  # images
_LEAST_MOVEMENT = 0.33  # docs/results.md has the data sets on either side of it
_METRIC_IMAGES, _ENOUGH_FOR_A_METRIC = 1024, 512
_METRIC_SHARE = 0.4  # of --time, unless it would then have too few images
_FEWEST_STEPS, _EPOCHS = 100, 8
_CPU_IMAGES, _GPU_STEPS = 2048, 1000  # without --time
_STORE_BYTES = 1.5e9
_PASSES_A_STEP = 4.3  # of the last blocks: a query forward and backward, its key, and the optimizer


@dataclass(frozen=True)
class Costs:
    """Seconds, with all ranks at work."""

    image: float  # through the whole network, at the features' size
    top_share: float  # of that, in the last blocks
    view_share: float  # of that, at the views' size
    compares: bool  # whether the starting weights' last blocks run beside the trained ones, at the end

    def ending(self, images: int, run: Run, *, is_trained: bool) -> float:
        passes = 2 * images + verdict_images(run, images)
        return passes * self.image * (1 + self.top_share * (is_trained and self.compares))

    def stored_image(self, options: Any) -> float:
        return self.image * self.view_share * (1 - self.top_share) * (1 + options.stored_views)

    def step(self, options: Any) -> float:
        fresh = 0 if options.stored_views else 1 - self.top_share
        return options.batch_size * self.image * self.view_share * (_PASSES_A_STEP * self.top_share + fresh)


def plan(run: Run, method: Refine, extractor: Extractor, began: float) -> clock.Clock | None:
    """Settles `steps`, `train_images` and `metric_images`, unless they are given."""
    options = run.options
    if None not in (options.steps, options.train_images, options.metric_images):
        return None
    costs = _measure(run, method, extractor)
    is_timed = bool(options.seconds) and options.steps is None
    deadline = began + clock.AIM * options.seconds if is_timed else np.inf
    is_asked = options.train_anyway or options.steps is not None or run.settings.origins["epochs"] in GIVEN
    if is_timed:
        look = 0 if is_asked or costs.compares else 2 * _LOOKED_AT * costs.image * costs.view_share
        clock.check_enough(options, began, look + costs.ending(FEWEST_IMAGES, run, is_trained=False))
    reasons = [] if is_asked else _why_not(run, method, extractor)
    if reasons:
        log_row("plan", f"the weights stay as they are, since {' and '.join(reasons)}; --train-anyway trains")
        run.state.results["kept_because"] = " and ".join(reasons)
        run.record(steps=0, train_images=len(run.samples.train), metric_images=0)
        return None

    left = min(dist.all_gather_objects(deadline - time.time()))
    chosen = _share_out(run, costs, left, _storable(method))
    chosen = {name: value for name, value in chosen.items() if getattr(options, name) is None}
    run.record(**chosen)
    options = run.options
    stages = [f"{counted(options.steps, 'step')} on {options.train_images:,} images"] * bool(options.steps)
    stages += [f"a metric from {options.metric_images:,} images"] * bool(options.metric_images)
    seconds = costs.ending(options.metric_images, run, is_trained=bool(options.steps))
    training = options.steps * costs.step(options) + options.train_images * costs.stored_image(options)
    log_row("plan", f"{', then '.join(stages) or 'nothing'}: about {seconds + training * bool(options.steps):.0f} s")
    if is_timed and not options.steps:
        run.state.results["kept_because"] = f"--time leaves no room for {_FEWEST_STEPS} steps"
    return clock.Clock(deadline, seconds, may_choose_images="metric_images" in chosen) if is_timed else None


def _share_out(run: Run, costs: Costs, seconds: float, storable: int) -> dict[str, int]:
    """The metric comes first. It gives up half of its images where that makes room for enough steps."""
    options, count = run.options, len(run.samples.train)
    wanted = options.metric_images if options.metric_images is not None else _METRIC_IMAGES * options.metric
    usual = _CPU_IMAGES if options.stored_views and seconds == np.inf else count
    images = min(count, storable, options.train_images or usual)
    steps = max(_FEWEST_STEPS, _EPOCHS * images // options.batch_size) if options.stored_views else _GPU_STEPS
    if run.settings.origins["epochs"] in GIVEN and not options.seconds:
        steps = options.epochs * (images // options.batch_size)
    if seconds == np.inf:
        return {"steps": steps, "train_images": images, "metric_images": min(count, wanted)}

    for_metric = min(count, wanted)
    if options.metric_images is None:
        in_its_share = int(_METRIC_SHARE * seconds / costs.ending(count, run, is_trained=True) * count)
        for_metric = min(for_metric, max(_ENOUGH_FOR_A_METRIC, in_its_share))
    left = seconds - costs.ending(for_metric, run, is_trained=True)
    # Each stored view should be seen at least once.
    an_image = costs.stored_image(options) + max(1, options.stored_views) * costs.step(options) / options.batch_size
    images = options.train_images or min(images, max(options.batch_size, int(left / an_image)))
    steps = min(steps, int((left - images * costs.stored_image(options)) / costs.step(options)))
    if steps >= _FEWEST_STEPS:
        return {"steps": steps, "train_images": images, "metric_images": for_metric}
    affordable = int(seconds / costs.ending(count, run, is_trained=False) * count)
    return {
        "steps": 0,
        "train_images": images,
        "metric_images": min(count, affordable, MOST_IMAGES) * options.metric,
    }


def _measure(run: Run, method: Refine, extractor: Extractor) -> Costs:
    options, backbone = run.options, without_head(method.start)
    depth = len(last_blocks(backbone, 0))
    return Costs(
        image=seconds_an_image(backbone, extractor) / dist.world_size(),
        top_share=(min(options.blocks, depth) - 0.5) / depth,  # the last one mostly computes the class token alone
        view_share=(options.view_size / options.image_size) ** 2,
        compares=can_choose(run.samples),
    )


def _storable(method: Refine) -> int:
    halves = method.halves(method.start, method.options.view_size)
    numbers = halves.lower(halves.blank).numel() * (1 + method.options.stored_views)
    return max(method.options.batch_size, int(_STORE_BYTES / (numbers * STORED.itemsize)))


def _why_not(run: Run, method: Refine, extractor: Extractor) -> list[str]:
    """Where there are labels, they judge at the end whether the weights knew these images already."""
    options, reasons = run.options, []
    images = in_turn(run.data)[: 2 * FEWEST_IMAGES]
    hashes = hash_images(run.samples.source, extractor.feed.store.decoder, images)
    distinct = images[np.unique(copy_sets(hashes)[1][is_known(hashes)])]
    if len(distinct) > 1 and not can_choose(run.samples):
        halves = method.halves(method.start, options.view_size)

        def features(views: Tensor) -> Tensor:
            return halves.upper(halves.lower(views)).float()

        views, whole = (
            run_on(distinct[:_LOOKED_AT], features, extractor, "a first look", FixedView(plan, (options.seed, "look")))
            for plan in method.view_plans(options)
        )
        moved = dist.from_rank_zero(lambda: movement(whole.pooled, views.pooled), "to judge the images")
        log_row("look", f"views move the features {moved:.2f} times as far as images differ")
        if moved < _LEAST_MOVEMENT:
            reasons.append(
                f"they know such images well (views move their features only {moved:.2f} times as far as images "
                f"differ, and adapting gains from {_LEAST_MOVEMENT})"
            )
    if len(distinct) < FEWEST_IMAGES:
        reasons.append(f"adapting takes {FEWEST_IMAGES} different images, and {len(distinct):,} were found")
    return reasons
