"""Keeping to --time while the run goes: a run that falls behind gets fewer steps, and records that."""

import time
from dataclasses import dataclass, field

from common import dist
from common.errors import UsageError
from common.log import log_row
from moco.config.pretrain import PretrainOptions
from moco.engine.run import Run

AIM = 0.96  # of the budget; the rest is for start-up and for saving
_EVERY = 5  # steps between looks
_SLACK = 0.02  # of the steps; a smaller difference changes nothing


@dataclass
class Clock:
    deadline: float
    ending: float  # seconds that must be left after the last step
    may_choose_images: bool = False  # for a metric
    _first_look: tuple[int, float] | None = field(default=None, init=False)  # the first steps compile

    def follow(self, run: Run, step: int) -> None:
        """After so many steps. All ranks must call this together."""
        if step % _EVERY or step >= run.total_steps:
            return
        since, began = self._first_look = self._first_look or (step, time.time())
        if step == since:
            return
        left = (self.deadline - self.ending - time.time()) * (step - since) / max(1e-9, time.time() - began)
        steps = step + max(0, int(min(dist.all_gather_objects(left))))
        steps = min(steps, (*run.options.earlier_steps[1:], run.total_steps)[0])  # at most as first planned
        if abs(steps - run.total_steps) > _SLACK * run.total_steps:
            log_row("time", f"by the clock, the run now ends at step {steps:,}")
            run.record(steps=steps, earlier_steps=(*run.options.earlier_steps, step, run.total_steps))

    def is_up(self, after: float) -> bool:
        """Whether so many more seconds would pass the deadline, on any rank."""
        return any(dist.all_gather_objects(time.time() + after > self.deadline))


def check_enough(options: PretrainOptions, began: float, needed: float) -> None:
    """`needed` are the seconds from now on for the least that is worth doing."""
    least = max(dist.all_gather_objects((time.time() - began + needed) / AIM))
    if least > (options.seconds or least):
        raise UsageError(f"--time {options.time} is too short for anything here: give at least {1.1 * least + 1:.0f}s")
