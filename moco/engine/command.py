"""The frame around every command: parse, launch, and turn each kind of ending into a line and an exit status."""

import signal
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from common import console, dist
from common.dist import LaunchOptions
from common.errors import CommandError, RunError
from common.options import parse, pick
from moco.engine.options import RECIPES

Settings = dict[str, Any]


def run_command(
    work: Callable[[Settings], object], cls: type[LaunchOptions], argv: Sequence[str] | None, prog: str | None, about: str
) -> int:
    try:
        given = parse(cls, argv, prog=prog, description=about, recipes=RECIPES)
        return dist.launch(partial(_explaining_memory, work, given), LaunchOptions(**pick(LaunchOptions, given)))
    except CommandError as error:
        console.error(str(error))
        return error.status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _explaining_memory(work: Callable[[Settings], object], given: Settings) -> None:
    try:
        work(given)
    except (MemoryError, RuntimeError) as error:
        out_of_memory = "allocate memory" in str(error) or "out of memory" in str(error) or "bad_alloc" in str(error)
        if not (isinstance(error, MemoryError | torch.OutOfMemoryError) or out_of_memory):
            raise
        raise RunError(
            "out of memory: add devices, pretrain in --micro-batches, or lower --batch-size, --image-size, --moco-k "
            "or --keep-decoded"
        ) from None
