"""What this machine offers a process: a device, cores and number formats."""

import atexit
import ctypes
import os
import platform
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import joblib
import torch

from common import torch_private
from common.errors import UsageError
from common.ranks import Placement
from common.text import counted

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_M_TRIM_THRESHOLD = -1  # these two are from malloc.h
_M_MMAP_MAX = -4


def device_kind(wanted: str, gpu: int | None, alone: bool) -> str:
    """'cuda', 'mps' or 'cpu'. `alone` is false in a job of several processes, which MPS can't serve."""
    if gpu is not None and wanted not in ("auto", "cuda"):
        raise UsageError(f"--gpu {gpu} names a CUDA device, but --device is {wanted}")
    if gpu is not None or wanted == "cuda":
        if not torch.cuda.is_available():
            flag = "--device cuda" if gpu is None else f"--gpu {gpu}"
            raise UsageError(f"{flag}: PyTorch sees no CUDA device here; without the flag, the CPU is used")
        return "cuda"
    has_mps = alone and torch.backends.mps.is_available()
    if wanted == "mps" and not has_mps:
        raise UsageError("--device mps needs a Mac with Metal, and a single process")
    if wanted == "auto":
        return "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
    return wanted


def choose_device(wanted: str, gpu: int | None, placement: Placement) -> torch.device:
    kind = device_kind(wanted, gpu, alone=placement.world_size == 1)
    if kind != "cuda":
        return torch.device(kind)
    count = torch.cuda.device_count()
    if count == 1 and gpu is None and placement.launcher in ("SLURM", "Open MPI"):
        return torch.device("cuda", 0)  # with srun --gpus-per-task=1, every rank sees only its own GPU, as number 0
    index = placement.local_rank if gpu is None else gpu
    if index >= count:
        asked = f"--gpu {gpu}" if gpu is not None else f"{placement.local_size} processes on this node"
        raise UsageError(f"{asked}, but PyTorch sees only {counted(count, 'CUDA device')}")
    return torch.device("cuda", index)


@contextmanager
def using(device: torch.device) -> Iterator[None]:
    """Make it the current one for a while, and see that this build of torch can compute on it."""
    with ExitStack() as stack:
        if device.type == "cuda":
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", module="torch.cuda")  # its own, longer account of what is said below
                stack.callback(torch.cuda.set_device, torch.cuda.current_device())
                torch.cuda.set_device(device)
            try:
                torch.ones(1, device=device).add_(1).item()
            except RuntimeError as error:
                if "no kernel image" not in str(error):
                    raise
                raise UsageError(_without_kernels(device)) from None
            stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
            torch.backends.cudnn.benchmark = True
        yield


def _without_kernels(device: torch.device) -> str:
    major, minor = torch.cuda.get_device_capability(device)
    build = "for CUDA 12.6" if major < 8 else "for a newer CUDA"  # later builds dropped the GPUs before Turing
    return (
        f"torch {torch.__version__} has no kernels for the {describe(device)} (sm_{major}{minor}): install torch and "
        f"torchvision built {build}, as pytorch.org/get-started shows, or give --device cpu"
    )


def cores_for(placement: Placement) -> int:
    """This process's share of the cores that its affinity mask and its container allow."""
    allowed = joblib.cpu_count()
    if placement.launcher in ("SLURM", "Open MPI") and allowed * placement.local_size <= (os.cpu_count() or 1):
        return allowed  # the launcher has already dealt the cores out
    return max(1, allowed // placement.local_size)


def has_bf16(device: torch.device) -> bool:
    """Whether bf16 runs in hardware. Where it is emulated, it is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch_private.cpu_has_bf16()


def choose_precision(wanted: str, device: torch.device) -> str:
    if wanted == "auto" and has_bf16(device):
        return "bf16"
    if wanted == "auto":
        has_tensor_cores = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0)
        return "fp16" if has_tensor_cores else "fp32"
    if wanted == "bf16" and device.type == "cuda" and not has_bf16(device):
        raise UsageError(f"--precision bf16: {describe(device)} has no bf16; use fp16 or fp32")
    return wanted


def autocast(device: torch.device, precision: str) -> torch.autocast:
    dtype = None if precision == "fp32" else DTYPES[precision]
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)  # graphs forbid the cache


def memory_format(device: torch.device, precision: str) -> torch.memory_format:
    """Channels-last suits oneDNN and tensor cores. GPUs before Ampere use their tensor cores in fp16 only."""
    suits = device.type == "cpu" or (device.type == "cuda" and (precision != "fp32" or has_bf16(device)))
    return torch.channels_last if suits else torch.contiguous_format


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. By default it returns them to the kernel, and every step faults them in anew.

    This can't be undone, so it is for a process of our own.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_MAX_" not in os.environ:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        atexit.register(libc.malloc_trim, 0)  # unloading torch's libraries takes 70 MB, which would be the peak


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy from the host without waiting for the GPU, which a copy from pageable memory would."""
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
