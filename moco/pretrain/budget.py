"""Time: how many steps fit --time, and how long a run would take."""

import time
from contextlib import closing

import torch
from torch import nn

from common import console, dist, hardware
from common.errors import UsageError
from common.log import log_row
from moco.engine.run import Run
from moco.evaluate.comparison import seconds_an_image
from moco.evaluate.encoder import Encoder
from moco.evaluate.features import evaluating
from moco.images.feed import Feed
from moco.pretrain import clock
from moco.pretrain.memory import DeviceMemory
from moco.pretrain.task import Pretraining
from moco.pretrain.teacher import images_that_fit

_TEACHER_SHARE = 0.4
_TRIAL_SHARE, _LONGEST_TRIAL = 0.04, 60.0  # of the budget, and seconds
_FEWEST_STEPS, _SAVING_SECONDS = 10, 1.0


def fit_images(run: Run, teacher: Encoder | None) -> None:
    """A new run with --time trains on no more images than its teacher can see in a share of that."""
    options, images = run.options, len(run.samples.train)
    if not options.seconds or options.steps is not None:
        return
    if run.resumed is not None:
        raise UsageError("--time can't go with --resume: start from those weights with --init-from")
    if teacher is None or options.train_images:
        return
    if (count := images_that_fit(teacher, run.data, _TEACHER_SHARE * options.seconds)) is not None:
        count = min(images, max(count, options.batch_size))
        log_row("time", f"the teacher has time for {count:,} of the {images:,} images, so those train")
        run.record(train_images=count)


def fit_steps(task: Pretraining, seconds: float, began: float) -> int:
    """Times real steps, and undoes them. The first check is done here too, since the last will take as long."""
    checked_at = time.time()
    task.evaluate(final=False)
    ending = time.time() - checked_at + _SAVING_SECONDS
    ending += task.monitor.images_at_the_end() * seconds_an_image(task.method.encoder, task.monitor.extractor)
    step_seconds = _time_steps(task, min(_LONGEST_TRIAL, _TRIAL_SHARE * seconds))
    clock.check_enough(task.options, began, ending + _FEWEST_STEPS * step_seconds)
    task.clock = clock.Clock(began + clock.AIM * seconds, ending)
    left = task.clock.deadline - ending - time.time()
    log_row("time", f"a step takes {step_seconds:.2f} s, and {max(0, left):.0f} s are left for them")
    return max(_FEWEST_STEPS, min(dist.all_gather_objects(int(left / step_seconds))))


def _time_steps(task: Pretraining, seconds: float) -> float:
    stamps: list[float] = []
    with task.executor.undone(), closing(task.batches(range(2**40))) as batches:  # type: ignore[type-var]
        for step, batch in enumerate(batches):
            dist.check_for_stop()
            task.step(batch, step)
            hardware.synchronize(dist.device())
            stamps.append(time.time())
            if step >= 3 and max(dist.all_gather_objects(stamps[-1] - stamps[1])) > seconds:
                break
    return (stamps[-1] - stamps[1]) / (len(stamps) - 2)  # the first two compile, and make the heap grow


def log_estimate(task: Pretraining, feed: Feed, memory: DeviceMemory, steps: int) -> None:
    """For --dry-run. A whole step could take minutes, or more memory than there is, so a few images stand for it."""
    options, encoder = task.options, task.method.encoder
    queries, _ = task.method.cost_of_an_image(options)
    most = options.batch_size // (dist.world_size() * options.micro_batches) if memory.fits(options) else 2
    count = 2
    while (seconds := _pass_seconds(encoder, feed, count)) < 0.1 and 2 * count <= most:
        count *= 2
    step = seconds / count * options.batch_size / dist.world_size() * queries * 4 / 3  # a key costs a third of a query
    duration = options.time or f"roughly {console.duration(step * steps)} for the steps"
    log_row("estimate", f"{duration}, and {memory.needed(options) / 2**30:.1f} GiB on each device")


def _pass_seconds(encoder: nn.Module, feed: Feed, count: int) -> float:
    """Forward and backward, on the slowest rank."""
    for _ in range(2):  # the first one tunes and compiles
        began = time.perf_counter()
        with evaluating(encoder), hardware.autocast(dist.device(), feed.precision):
            outputs = encoder(feed.canvas.empty(count).zero_())
        torch.autograd.grad(
            outputs.sum(), [weight for weight in encoder.parameters() if weight.requires_grad], allow_unused=True
        )
        hardware.synchronize(dist.device())
    return max(dist.all_gather_objects(time.perf_counter() - began))
