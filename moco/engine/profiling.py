"""--profile: trace a few steps, and say where their time goes."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, record_function

from common import dist, hardware

T = TypeVar("T")
_WARM_UP, _TRACED = 2, 3
_FEED = "waiting for data"
_KINDS = {
    "views": r"_crop|_finish_colour|_blur",
    "BatchNorm": r"batch_norm|GroupedNorm|^norm_",
    "communication": r"nccl|gloo|c10d",
    "convolutions and matrix products": r"conv(?!ert)|gemm|mm$|cudnn|cutlass|xmma|nvjet|attention|mkldnn",
    "optimizer and momentum update": r"foreach|fused_|multi_tensor|Optimizer",
    "pooling": r"pool",
    "copies and casts": r"copy|[Mm]emcpy|::cat$|::to$",
}


def profiled(batches: Iterable[T], trace: Path) -> Iterator[T]:
    """Pass the batches on, tracing what is done with a few of them."""
    device, source = dist.device(), iter(batches)
    yield from (batch for _, batch in zip(range(_WARM_UP), source, strict=False))
    steps = 0
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if device.type == "cuda" else [ProfilerActivity.CPU]
    with profile(activities=activities) as profiler:
        while steps < _TRACED:
            with record_function(_FEED):
                batch = next(source, None)
            if batch is None:
                break
            yield batch
            steps += 1
        hardware.synchronize(device)
    if steps:
        profiler.export_chrome_trace(str(trace))
        _report(profiler, steps, device.type == "cuda", trace)
    else:
        dist.rank_zero_warn(f"--profile needs more than {_WARM_UP} steps")
    yield from source


def _report(profiler: profile, steps: int, on_gpu: bool, trace: Path) -> None:
    microseconds = Counter[str]()
    for event in profiler.events() or ():
        outermost = event
        while outermost.cpu_parent is not None:
            outermost = outermost.cpu_parent
        kind = next((kind for kind, pattern in _KINDS.items() if re.search(pattern, event.name)), "other")
        if not on_gpu:
            microseconds["decoding and views" if outermost.name == _FEED else kind] += event.self_cpu_time_total
        elif event.device_type == DeviceType.CUDA and not event.is_user_annotation:
            microseconds[kind] += event.device_time_total
    dist.rank_zero_info(f"{'GPU' if on_gpu else 'CPU'} time in a step, over {steps} steps (trace: {trace}):")
    for kind, time in microseconds.most_common():
        dist.rank_zero_info(f"  {time / steps / 1000:8.1f} ms {time / microseconds.total():5.0%}  {kind}")
