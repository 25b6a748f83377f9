"""The flags that say where a job runs. They stand apart from `dist`, so that reading them needs no torch."""

from dataclasses import dataclass
from functools import partial

from common.options import Options, Scope, option

_option = partial(option, scope=Scope.LAUNCH)


@dataclass(frozen=True)
class LaunchOptions(Options):
    """devices and processes"""

    device: str = _option("auto", "where to compute", choices=("auto", "cuda", "mps", "cpu"))
    gpu: int | None = _option(None, "use this one CUDA device", low=0, high=127)
    multiprocessing_distributed: bool = _option(False, "start one process for each GPU of this node")
    nprocs: int | None = _option(None, "start this many processes on this node, also on a CPU", low=1, high=256)
    world_size: int = _option(-1, "number of nodes; -1 asks the launcher", low=-1, high=65536)
    rank: int = _option(-1, "number of this node, from 0; -1 asks the launcher", low=-1)
    dist_url: str | None = _option(None, "tcp://HOST:PORT, file://PATH or env:// (default: a loopback port)")
    dist_backend: str | None = _option(None, "nccl or gloo (default: nccl on CUDA, else gloo)")
    dist_timeout: float = _option(1800.0, "seconds that a rank waits for the others", low=0.001, high=10**7)
