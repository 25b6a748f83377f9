"""One job on any number of processes: launch, ranks, device, collectives, and who may print.

Everything here also works in a lone process, where the collectives hand their input back.
"""

import builtins
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar, cast

import torch
import torch.distributed as c10d
from torch import Tensor

from common import console, hardware, network, spawn, stop, torch_private
from common.errors import CommandError, LostPeerError, Stopped, UsageError
from common.launch_options import LaunchOptions
from common.ranks import SPAWNED, Placement, find_address, find_placement
from common.rendezvous import Rendezvous, free_loopback_url, is_loopback

P = ParamSpec("P")
T = TypeVar("T")


@dataclass
class _Job:
    placement: Placement
    device: torch.device
    rendezvous: Rendezvous | None = None
    finished: bool = False  # together with the other ranks
    host_group: c10d.ProcessGroup | None = None  # gloo: ranks agree through it without waiting for their GPUs


_job: _Job | None = None


# Launch


def launch(main: Callable[[], object], options: LaunchOptions) -> int:
    """Run `main` on every rank of the job that the options and the environment describe; return the exit status.

    Where this starts processes, `main` must be picklable.
    """
    outer = _outer_placement(options)
    count = _processes_to_start(options, outer)
    url = _resolve_url(options.dist_url, outer) if count * outer.world_size > 1 else ""
    if count == 1:
        return _run_rank(main, options, url, outer)
    placements = [Placement(outer.rank * count + i, outer.world_size * count, i, count) for i in range(count)]
    return spawn.run_ranks(partial(_run_rank, main, options, url), placements)


def _outer_placement(options: LaunchOptions) -> Placement:
    found = find_placement()
    if options.world_size > 1 and options.rank == -1 and found.launcher == "none":
        raise UsageError(f"--world-size {options.world_size} needs --rank, the number of this node")
    placement = replace(
        found,
        rank=found.rank if options.rank == -1 else options.rank,
        world_size=found.world_size if options.world_size == -1 else options.world_size,
    )
    if placement != found and found.local_size > 1:
        raise UsageError(f"{found.launcher} has already set the ranks: leave out --world-size and --rank")
    placement.validate()
    return placement


def _processes_to_start(options: LaunchOptions, outer: Placement) -> int:
    if options.gpu is not None and max(options.nprocs or 1, outer.local_size) > 1 and outer.launcher != "environment":
        raise UsageError("--gpu names one device for one process: choose several with CUDA_VISIBLE_DEVICES")
    if outer.local_size > 1:
        if options.nprocs not in (None, 1, outer.local_size):
            raise UsageError(f"{outer.launcher} has already started this node's processes: leave out --nprocs")
        return 1
    if options.nprocs is not None:
        return options.nprocs
    if options.multiprocessing_distributed and options.gpu is None and options.device in ("auto", "cuda"):
        return max(1, torch.cuda.device_count())
    return 1


def _resolve_url(url: str | None, outer: Placement) -> str:
    if url not in (None, "env://"):
        return str(url)
    if outer.world_size == 1 and not (url and "MASTER_PORT" in os.environ):
        return free_loopback_url()
    return find_address(outer)


@contextmanager
def session(options: LaunchOptions) -> Iterator[None]:
    """For a program with its own `main`: be one rank of the job, alone or under a launcher. Errors are raised."""
    outer = _outer_placement(options)
    if _processes_to_start(options, outer) > 1:
        raise UsageError("processes can't be started from inside Python: run your script with torchrun or srun")
    url = _resolve_url(options.dist_url, outer) if outer.world_size > 1 else ""
    with _stoppable(outer), _joined(options, url, outer):
        yield
        _finish()


@contextmanager
def _stoppable(placement: Placement) -> Iterator[None]:
    # A terminal and our launcher both pass on the same Ctrl-C, so there the launcher does the counting.
    with stop.handled(on_second_interrupt=(lambda: None) if placement.launcher == "spawn" else stop.exit_at_once):
        if placement.launcher in ("spawn", "torchrun"):
            stop.when_orphaned(int(os.environ.get(SPAWNED, os.getppid())))
        yield


def _run_rank(main: Callable[[], object], options: LaunchOptions, url: str, placement: Placement | None = None) -> int:
    placement = placement or find_placement()
    with ExitStack() as stack:
        try:
            stack.enter_context(_stoppable(placement))
            stack.enter_context(_joined(options, url, placement))
            main()
            _finish()
        except (Exception, Stopped) as error:
            with stop.deferred():
                return _report(error, placement)
    return 0


def _report(error: BaseException, placement: Placement) -> int:
    if isinstance(error, Stopped):
        rank_zero_info(f"stopped by {error.signal.name}")
        return error.status
    prefix = f"rank {placement.rank}: " if placement.world_size > 1 else ""
    if not isinstance(error, CommandError):
        sys.stderr.write(prefix + "".join(traceback.format_exception(error)))
        return 1
    rendezvous = _job.rendezvous if _job else None
    if rendezvous is None or isinstance(error, LostPeerError) or rendezvous.first_to_say(str(error)):
        console.error(str(error) if isinstance(error, UsageError) else f"{prefix}{error}")
    return error.status


@contextmanager
def _joined(options: LaunchOptions, url: str, placement: Placement) -> Iterator[None]:
    """Join the job, and leave the process as it was found."""
    global _job
    job = _Job(placement, hardware.choose_device(options.device, options.gpu, placement))
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(min(torch.get_num_threads(), hardware.cores_for(placement)))
        stack.enter_context(hardware.using(job.device))
        stack.enter_context(console.plain_warnings(RunWarning))
        if placement.rank != 0:
            stack.enter_context(_print_suppressed())
        if placement.world_size > 1:
            backend = _choose_backend(options.dist_backend, job.device)
            job.rendezvous = Rendezvous(url, placement, options.dist_timeout)
            stack.callback(job.rendezvous.close)
            job.rendezvous.join()
            for variable, interface in _interfaces(job.rendezvous, placement).items():
                if interface and variable not in os.environ:
                    os.environ[variable] = interface
                    stack.callback(os.environ.pop, variable)
            timeout = timedelta(seconds=options.dist_timeout)
            with job.rendezvous.waiting("to connect"):
                c10d.init_process_group(
                    backend,
                    store=job.rendezvous.store,
                    rank=placement.rank,
                    world_size=placement.world_size,
                    timeout=timeout,
                )
                stack.callback(_leave_group, job, backend)
                job.host_group = cast(c10d.ProcessGroup, c10d.new_group(backend="gloo", timeout=timeout))
        _job = job
        try:
            yield
        finally:
            _job = job.host_group = None


def _interfaces(rendezvous: Rendezvous, placement: Placement) -> dict[str, str]:
    """For the backends' variables. NCCL finds its way to other nodes alone, and may know a faster one."""
    interface = rendezvous.interface_for_gloo()  # on every rank, since not all may know that they share one node
    if is_loopback(rendezvous.url) or placement.local_size == placement.world_size:
        return dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), network.LOOPBACK_INTERFACE)
    return {"GLOO_SOCKET_IFNAME": interface}


def _finish() -> None:
    assert _job is not None
    barrier("to finish")
    _job.finished = True


def _leave_group(job: _Job, backend: str) -> None:
    """NCCL's orderly shutdown waits for the other ranks, which after an error here may be waiting for this one."""
    if backend == "nccl" and not job.finished:
        torch_private.abort_process_group()
    else:
        c10d.destroy_process_group()


def _choose_backend(wanted: str | None, device: torch.device) -> str:
    usable = ["nccl", "gloo"] if device.type == "cuda" and c10d.is_nccl_available() else ["gloo"]
    if wanted is not None and wanted.lower() not in usable:
        raise UsageError(f"--dist-backend {wanted} can't run on {device.type}: use {' or '.join(usable)}")
    return (wanted or usable[0]).lower()


# Ranks and device


def placement() -> Placement:
    return _job.placement if _job else find_placement()


def is_distributed() -> bool:
    return c10d.is_available() and c10d.is_initialized()


def rank() -> int:
    """The global rank, also before the process group exists."""
    return c10d.get_rank() if is_distributed() else placement().rank


def local_rank() -> int:
    return placement().local_rank


def world_size() -> int:
    """The number of processes that take part in collectives."""
    return c10d.get_world_size() if is_distributed() else 1


def device() -> torch.device:
    return _job.device if _job else hardware.choose_device("auto", None, placement())


def share(total: int) -> slice:
    """This rank's consecutive part of `total` items."""
    each = total // world_size()
    return slice(rank() * each, (rank() + 1) * each) if is_distributed() else slice(0, total)


# Collectives


def waiting(purpose: str) -> AbstractContextManager[None]:
    """Wrap a call that blocks on other ranks, so that a long wait or a lost rank is reported by name."""
    return _job.rendezvous.waiting(purpose) if _job and _job.rendezvous else nullcontext()


def _collective(purpose: str, operation: Callable[..., object], *args: Any, **kwargs: Any) -> None:
    if world_size() > 1:
        with waiting(purpose):
            operation(*args, **kwargs)


def _host_group() -> c10d.ProcessGroup | None:
    return _job.host_group if _job else None


def barrier(purpose: str = "at a barrier") -> None:
    _collective(purpose, c10d.barrier, group=_host_group())


def start_host_max(*values: int, purpose: str) -> Callable[[], list[int]]:
    """Starts to find each value's largest over the ranks, without the device. The result waits for the answer."""
    shared = torch.tensor(values)
    if world_size() == 1:
        return shared.tolist
    work = c10d.all_reduce(shared, c10d.ReduceOp.MAX, group=_host_group(), async_op=True)

    def result() -> list[int]:
        _collective(purpose, work.wait)
        return shared.tolist()

    return result


def check_for_stop() -> None:
    """All ranks raise Stopped here if any got a signal."""
    (signal_number,) = start_host_max(stop.requested(), purpose="to reach the next batch")()
    if signal_number:
        raise Stopped(signal_number)


def all_sum(tensor: Tensor) -> Tensor:
    total = tensor.clone()
    _collective("to add up results", c10d.all_reduce, total)
    return total


def all_gather(tensor: Tensor) -> Tensor:
    """Every rank's tensor, all of one shape, joined along dimension 0. Carries no gradient."""
    if world_size() == 1:
        return tensor
    gathered = tensor.new_empty(world_size(), *tensor.shape)
    _collective("to share results", c10d.all_gather, list(gathered), tensor.contiguous())
    return gathered.flatten(0, 1)


def all_gather_objects(value: T, purpose: str = "to share results") -> list[T]:
    values = [value] * world_size()
    _collective(purpose, c10d.all_gather_object, values, value, group=_host_group())
    return values


def broadcast(tensors: list[Tensor]) -> None:
    """Overwrite the tensors with rank 0's."""
    for tensor in tensors:
        _collective("to share state", c10d.broadcast, tensor, 0)


def permute(rows: Tensor, order: Tensor) -> Tensor:
    """This rank's share of `all_gather(rows)[order]`, sending each row only to the rank that needs it.

    `order` is the same host tensor on every rank, so all of them know the routes without asking.
    """
    if world_size() == 1:
        return rows[hardware.to_device(order, rows.device)]
    each = len(rows)
    sources = (order // each).view(world_size(), each)  # [receiver, slot]: the rank that holds that slot's row
    outgoing = order[sources.flatten() == rank()] % each
    send_counts = (sources == rank()).sum(1).tolist()
    receive_counts = sources[rank()].bincount(minlength=world_size()).tolist()
    arrival = sources[rank()].argsort(stable=True).argsort()  # rows arrive sorted by sender
    sent = rows[hardware.to_device(outgoing, rows.device)].contiguous()
    received = torch.empty_like(sent)
    _collective("to exchange images", c10d.all_to_all_single, received, sent, receive_counts, send_counts)
    return received[hardware.to_device(arrival, rows.device)]


def from_rank_zero(work: Callable[[], T], purpose: str) -> T:
    """Do the work once, on rank 0. Every rank gets its result, or its one-line error."""
    if world_size() == 1:
        return work()
    outcome: list[Any] = [None]
    if rank() == 0:
        try:
            outcome = [work()]
        except CommandError as error:
            outcome = [error]
    _collective(purpose, c10d.broadcast_object_list, outcome, 0, group=_host_group())
    if isinstance(outcome[0], CommandError):
        raise outcome[0]
    result: T = outcome[0]
    return result


def once_per_node_first(work: Callable[[], T], purpose: str) -> T:
    """Do the work on every rank, but on each node's first rank before the others, which can then use its cache."""
    results: list[T] = []
    for my_turn in (local_rank() == 0, local_rank() != 0):
        failure = None
        try:
            if my_turn:
                results.append(work())
        except CommandError as error:
            failure = error
        for failure_of_rank in all_gather_objects(failure, purpose):
            if failure_of_rank is not None:
                raise failure_of_rank
    return results[0]


# Only rank 0 speaks


class RunWarning(UserWarning):
    """Something about the run that its user should know."""


class RankZeroDeprecationWarning(FutureWarning):
    """A FutureWarning, because Python hides DeprecationWarning from most users."""


def rank_zero_only(function: Callable[P, T]) -> Callable[P, T | None]:
    """Make the function do nothing, and return None, on every rank but global rank 0."""

    @wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T | None:
        return function(*args, **kwargs) if rank() == 0 else None

    return guarded


def rank_zero_debug(message: object, *args: object, stacklevel: int = 1, **kwargs: Any) -> None:
    if rank() == 0:
        console.logger.log(logging.DEBUG, message, *args, stacklevel=stacklevel + 1, **kwargs)


def rank_zero_info(message: object, *args: object, stacklevel: int = 1, **kwargs: Any) -> None:
    if rank() == 0:
        console.logger.log(logging.INFO, message, *args, stacklevel=stacklevel + 1, **kwargs)


def rank_zero_warn(message: str, category: type[Warning] = RunWarning, stacklevel: int = 1) -> None:
    if rank() == 0:
        warnings.warn(message, category, stacklevel=stacklevel + 1)


def rank_zero_deprecation(message: str, stacklevel: int = 1) -> None:
    rank_zero_warn(message, RankZeroDeprecationWarning, stacklevel + 1)


@contextmanager
def _print_suppressed() -> Iterator[None]:
    """Drop what `print` sends to standard output. Standard error and files still get theirs."""
    original = builtins.print

    def quiet_print(*args: object, file: Any = None, **kwargs: Any) -> None:
        if file is not None and file is not sys.stdout:
            original(*args, file=file, **kwargs)

    builtins.print = quiet_print
    try:
        yield
    finally:
        builtins.print = original
