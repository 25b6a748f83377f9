"""Where this process stands in its job, read from the launcher's environment variables."""

import os
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

from common.errors import UsageError

LOOPBACK = "127.0.0.1"
SPAWNED = "SPAWNED_BY_PID"  # set for the ranks that common.spawn starts


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    launcher: str = "none"

    def validate(self) -> None:
        if not 0 <= self.rank < self.world_size:
            raise UsageError(
                f"rank {self.rank} is outside a job of size {self.world_size}: "
                "check --rank and --world-size, or the variables RANK and WORLD_SIZE"
            )


def find_placement(env: Mapping[str, str] = os.environ) -> Placement:
    """The innermost launcher wins: our own or torchrun, then Open MPI, then SLURM."""

    def number(name: str, default: int) -> int:
        try:
            return int(env.get(name) or default)
        except ValueError:
            raise UsageError(f"the variable {name} must be a whole number, not {env[name]!r}") from None

    if env.get("RANK") or env.get("LOCAL_RANK"):
        local_rank = number("LOCAL_RANK", 0)
        return Placement(
            number("RANK", local_rank),
            number("WORLD_SIZE", 1),
            local_rank,
            number("LOCAL_WORLD_SIZE", local_rank + 1),
            "spawn" if SPAWNED in env else "torchrun" if "TORCHELASTIC_RUN_ID" in env else "environment",
        )
    if env.get("OMPI_COMM_WORLD_RANK"):
        return Placement(
            number("OMPI_COMM_WORLD_RANK", 0),
            number("OMPI_COMM_WORLD_SIZE", 1),
            number("OMPI_COMM_WORLD_LOCAL_RANK", 0),
            number("OMPI_COMM_WORLD_LOCAL_SIZE", 1),
            "Open MPI",
        )
    # sbatch sets SLURM_PROCID and SLURM_NTASKS for the lone batch script too; only srun starts a step.
    if number("SLURM_STEP_NUM_TASKS", 1) > 1 and not _was_typed_at_a_shell(env):
        local_rank = number("SLURM_LOCALID", 0)
        tasks = _tasks_per_node(env.get("SLURM_STEP_TASKS_PER_NODE", ""))
        node = number("SLURM_NODEID", 0)
        local_size = tasks[node] if node < len(tasks) else local_rank + 1
        return Placement(number("SLURM_PROCID", 0), number("SLURM_STEP_NUM_TASKS", 1), local_rank, local_size, "SLURM")
    return Placement()


def find_address(placement: Placement, env: Mapping[str, str] = os.environ) -> str:
    """The tcp:// address that every rank works out alone. Neither SLURM nor MPI sets MASTER_ADDR."""
    nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST")
    if env.get("MASTER_ADDR"):
        host = env["MASTER_ADDR"]
    elif placement.local_size == placement.world_size:
        host = LOOPBACK
    elif nodes:
        host = _first_host(nodes)
    else:
        raise UsageError("a job on several nodes needs the first node's address: give --dist-url tcp://HOST:PORT")
    # Jobs that share a node need different ports. These stay below the kernel's ephemeral range.
    names = ("SLURM_JOB_ID", "SLURM_STEP_ID") if placement.launcher == "SLURM" else ("PMIX_NAMESPACE",)
    job = " ".join(env.get(name, "") for name in names)
    port = env.get("MASTER_PORT") or 20000 + zlib.crc32(job.encode()) % 10000
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def _was_typed_at_a_shell(env: Mapping[str, str]) -> bool:
    """`srun --pty bash` gives its first task a terminal, and no other task runs what is typed there.

    An srun that is typed there inherits the variable, but its tasks read from no terminal.
    """
    task = env.get("SLURM_TASK_PID")
    if not env.get("SLURM_PTY_PORT") or env.get("SLURM_PROCID", "0") != "0" or task == str(os.getpid()):
        return False
    try:
        return os.readlink(f"/proc/{task}/fd/0").startswith(("/dev/pts", "/dev/tty"))
    except OSError:
        return True


def _tasks_per_node(text: str) -> list[int]:
    """'4(x2),1' is [4, 4, 1]."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(tasks) for tasks, repeats in runs for _ in range(int(repeats or 1))]


def _first_host(nodes: str) -> str:
    """'gpu[07-09,12],big1' begins with gpu07."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]
