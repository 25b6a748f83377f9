"""Start this node's ranks and see them to their end.

torch.multiprocessing.spawn won't do: it does not forward SIGINT, and reports an interrupted child as a success.
"""

import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from multiprocessing import resource_tracker
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

from common import stop
from common.ranks import SPAWNED, Placement

_GRACE_SECONDS = 5.0  # for the other ranks to notice a failure and end by themselves


def run_ranks(main: Callable[[], int], placements: Sequence[Placement]) -> int:
    """Run `main` in a new process for each placement. Returns the job's exit status."""
    context = multiprocessing.get_context("spawn")
    ranks: dict[int, BaseProcess] = {
        place.rank: context.Process(target=_enter, args=(main, place, os.getpid())) for place in placements
    }

    def kill_ranks() -> None:
        for process in ranks.values():
            if process.pid is not None:
                process.kill()
                process.join()

    def abort() -> None:
        kill_ranks()
        stop.exit_at_once()

    if os.name == "posix":
        resource_tracker.ensure_running()  # starting it would lift the block below
    with stop.deferred(), stop.handled(on_second_interrupt=abort):
        try:
            stop.set_blocked(True)
            for process in ranks.values():
                process.start()
            stop.set_blocked(False)
            return _supervise(ranks)
        finally:
            kill_ranks()


def _enter(main: Callable[[], int], place: Placement, parent: int) -> None:
    os.environ.update(
        RANK=str(place.rank),
        WORLD_SIZE=str(place.world_size),
        LOCAL_RANK=str(place.local_rank),
        LOCAL_WORLD_SIZE=str(place.local_size),
    )
    os.environ[SPAWNED] = str(parent)
    with stop.only_where_handled():  # a signal to the group may be forwarded after this rank has acted on it
        sys.exit(main())


def _supervise(ranks: dict[int, BaseProcess]) -> int:
    running = dict(ranks)
    statuses = list[int]()
    forwarded = False
    deadline = float("inf")
    while running and time.monotonic() < deadline:
        wait([process.sentinel for process in running.values()], timeout=0.05)
        if stop.requested() and not forwarded:
            forwarded = True
            for process in running.values():
                if process.pid is not None:
                    os.kill(process.pid, stop.requested())
        for rank, process in list(running.items()):
            status = process.exitcode
            if status is None:
                continue
            del running[rank]
            if status < 0:
                hint = " (by the kernel, if memory ran out)" if -status == signal.SIGKILL else ""
                print(f"error: rank {rank} was killed by {signal.Signals(-status).name}{hint}", file=sys.stderr)
                status = 1
            elif status > 2 and status - 128 not in stop.SIGNALS:
                print(f"error: rank {rank} exited with status {status}", file=sys.stderr)
                status = 1
            if status:
                statuses.append(status)
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
    # A rank that ends early makes its peers fail with 1. A stop or a usage error is then the cause.
    return max(statuses, default=0)
