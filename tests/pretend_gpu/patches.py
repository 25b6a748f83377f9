"""Puts the pretend device behind torch.cuda, NCCL, nvJPEG and Triton's launches."""

import sys
import threading
from collections import Counter
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed as c10d
import torch.utils.checkpoint
import torchvision.io
import triton_interpreter  # noqa: F401
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter

from pretend_gpu.device import Event, Graph, Stream, block_of, gpu, tensors_in, unobserved
from pretend_gpu.tensors import Claims, Kernels


def install():
    _patch_cuda()
    _patch_torch()
    _patch_nccl()
    _patch_triton()
    Claims().__enter__()
    Kernels().__enter__()


def _wrap(owner, name):
    """Replace a function by the decorated one, which gets the original as its first argument."""

    def replace(function):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: function(original, *args, **kwargs))

    return replace


def _patch_cuda():
    streams = [gpu.default_stream]

    def new_stream(device=None):
        streams.append(Stream())
        return streams[-1]

    def synchronize(device=None):
        gpu.note_wait("synchronize")
        for stream in streams:
            stream.finished = stream.launched

    @contextmanager
    def on_stream(stream):
        outer = gpu.stream
        gpu.set_stream(stream)
        try:
            yield
        finally:
            gpu.set_stream(outer)

    @contextmanager
    def capturing(graph, pool=None, stream=None, capture_error_mode="global"):
        synchronize()
        outer = gpu.stream
        gpu.set_stream(stream or new_stream())
        graph.begin(pool or next(gpu.pool_handles))
        try:
            yield
        finally:
            graph.end()  # as in torch, the stream stays current if this raises
            gpu.set_stream(outer)

    def set_device(device):
        gpu.index = torch.device(device).index or 0

    replacements = {
        "is_available": lambda: True,
        "device_count": lambda: gpu.count,
        "current_device": lambda: gpu.index,
        "set_device": set_device,
        "get_device_name": lambda device=None: gpu.name,
        "get_device_capability": lambda device=None: gpu.capability,
        "get_device_properties": lambda device=None: SimpleNamespace(name=gpu.name, total_memory=gpu.capacity),
        "is_bf16_supported": lambda including_emulation=True: including_emulation or gpu.capability >= (8, 0),
        "mem_get_info": lambda device=None: (gpu.capacity - gpu.allocated, gpu.capacity),
        "memory_allocated": lambda device=None: gpu.allocated,
        "memory_reserved": lambda device=None: gpu.allocated,
        "max_memory_allocated": lambda device=None: gpu.peak,
        "empty_cache": lambda: None,
        "Stream": new_stream,
        "stream": on_stream,
        "current_stream": lambda device=None: gpu.stream,
        "set_stream": gpu.set_stream,
        "synchronize": synchronize,
        "set_sync_debug_mode": partial(setattr, gpu, "sync_debug_mode"),
        "Event": Event,
        "CUDAGraph": Graph,
        "graph": capturing,
        "graph_pool_handle": lambda: next(gpu.pool_handles),
        "is_current_stream_capturing": lambda: gpu.stream.is_capturing(),
        "get_rng_state": lambda device=None: gpu.generator.state,
        "set_rng_state": lambda state, device=None: setattr(gpu.generator, "state", state),
        "manual_seed": gpu.generator.manual_seed,
        "manual_seed_all": gpu.generator.manual_seed,
        "default_generators": (gpu.generator,) * gpu.count,
    }
    for name, replacement in replacements.items():
        setattr(torch.cuda, name, replacement)
    torch.accelerator.synchronize, torch.accelerator.current_stream = synchronize, torch.cuda.current_stream
    torch.Tensor.record_stream = lambda tensor, stream: block_of(tensor).recorded.add(stream)
    torch._C._cuda_endAllocateToPool = lambda device, pool: None
    torch._C._cuda_releasePool = lambda device, pool: gpu.release_pool(pool)


def _patch_torch():
    @_wrap(threading.Thread, "run")
    def in_every_thread(run, thread):
        with Claims(), Kernels():
            run(thread)

    @_wrap(torch.autograd, "_engine_run_backward")
    def in_the_backward_pass(run, *args, **kwargs):
        with Claims():
            return run(*args, **kwargs)

    @_wrap(torch.autocast, "__init__")
    def autocast(initialise, self, device_type, *args, **kwargs):
        initialise(self, "cpu" if device_type == "cuda" else device_type, *args, **kwargs)

    @_wrap(torch._C, "_group_tensors_by_device_and_dtype")
    def by_claimed_device(group, *args):
        return {(lists[0][0].device, dtype): (lists, rest) for (_, dtype), (lists, rest) in group(*args).items()}

    # It compares what it recomputes with what was saved from within an operation, where tensors make no claims.
    torch.utils.checkpoint._allowed_determinism_checks_to_fns["default"] = lambda x: (x.shape, x.dtype)

    @_wrap(torchvision.io, "decode_jpeg")
    def nvjpeg(decode, jpegs, mode, device):
        return [image.to(device) for image in decode(jpegs, mode=mode)]


def _patch_nccl():
    """gloo does the work. The default group still takes device tensors only."""
    c10d.is_nccl_available = lambda: True
    c10d.distributed_c10d._abort_process_group = c10d.destroy_process_group

    @_wrap(c10d, "init_process_group")
    def with_gloo(initialise, backend, **options):
        initialise("gloo", **options)

    def on_the_device(collective, *args, group=None, **kwargs):
        if group is None and not all(map(block_of, tensors_in(args))):
            raise RuntimeError("No backend type associated with device type cpu")
        return collective(*args, group=group, **kwargs)

    for name in ("all_reduce", "all_gather", "broadcast", "all_to_all_single"):
        _wrap(c10d, name)(on_the_device)


def _patch_triton():
    one_at_a_time = threading.Lock()  # the interpreter keeps its place in the grid in a global
    runs = Counter()
    TritonSemantic.binary_op_sanitize_overflow_impl = lambda *args: None  # slow, and only debug mode heeds it

    @_wrap(interpreter.InterpretedFunction, "run")
    def launch(run, function, *args, grid, **options):
        def kernel(*args):
            variant, tracer = (function, *(arg for arg in args if isinstance(arg, bool))), sys.gettrace()
            with one_at_a_time:
                runs[variant] += 1
                sys.settrace(tracer if runs[variant] <= 4 else None)  # coverage slows the interpreter badly
                try:
                    run(function, *args, grid=grid, **options)
                finally:
                    sys.settrace(tracer)

        if not all(map(block_of, tensors_in(args))):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        with unobserved():
            gpu.launch(function.fn.__name__, kernel, args, {}, written=())

    @_wrap(interpreter.InterpretedFunction, "__call__")
    def call_within_a_kernel(call, function, *args, **kwargs):
        """Most of the interpreter's time goes on patching its language again for our helpers, which share it."""
        return (function.rewrite() if function.fn.__module__.startswith("moco") else partial(call, function))(
            *args, **kwargs
        )
