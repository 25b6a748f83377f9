"""The frame around every command: parse, launch, and turn each kind of ending into a line and an exit status."""

import re
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from common import console, dist
from common.dist import LaunchOptions
from common.errors import CommandError, RunError
from common.options import Options, parse, pick
from moco.config.options import RECIPES, TrainingOptions

Settings = dict[str, Any]


def run_command(
    work: Callable[[Settings], object], cls: type[Options], argv: Sequence[str] | None, prog: str | None, about: str
) -> int:
    try:
        given = parse(
            cls, argv, prog=prog, description=about, recipes=RECIPES if issubclass(cls, TrainingOptions) else None
        )
        return dist.launch(partial(_work, work, given), LaunchOptions(**pick(LaunchOptions, given)))
    except CommandError as error:
        console.error(str(error))
        return error.status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _work(work: Callable[[Settings], object], given: Settings) -> None:
    with explained():
        work(given)


@contextmanager
def explained() -> Iterator[None]:
    """Say what to change when memory runs out or a loader's process dies, instead of where it happened."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if "/dev/shm" in str(error):
            raise RunError("NCCL needs a larger /dev/shm: enlarge it (Docker: --shm-size 8g)") from None
        if died := re.search(r"DataLoader worker \(pid\D*(\d+)", str(error)):
            raise RunError(f"the loader worker with process id {died[1]} died; the same command resumes") from None
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or re.search(
            r"allocate memory|out of memory|bad_alloc", str(error)
        ):
            raise RunError(
                "out of memory: add devices, pretrain in --micro-batches, or lower --batch-size, "
                "--image-size, --moco-k, --knn-images or --keep-decoded"
            ) from None
        raise
