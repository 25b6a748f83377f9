"""The frame around every command: start its ranks, and turn each kind of ending into a line and an exit status."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module

import torch

from common import dist, hardware
from common.errors import RunError
from common.launch_options import LaunchOptions
from common.options import Given, check_limits, pick


def launch(name: str, given: Given) -> int:
    run = import_module(f"{__package__}.{name}").run
    check_limits(LaunchOptions, given.settings)
    return dist.launch(partial(_on_each_rank, run, given), LaunchOptions(**pick(LaunchOptions, given.settings)))


def _on_each_rank(run: Callable[[Given], None], given: Given) -> None:
    if dist.device().type == "cpu":
        hardware.keep_freed_memory()
    with explained():
        run(given)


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
