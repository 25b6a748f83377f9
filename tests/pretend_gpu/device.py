"""The pretend device: its memory, streams, events and graphs.

Work is done at once, but counts as queued until something waits for it. Each stream counts its launches, and knows how
far it has waited for each other stream, so that a missing wait shows without any luck in timing.
"""

import itertools
import threading
from collections import Counter
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

MODELS = {  # name, compute capability, GiB
    "H100": ("NVIDIA H100 80GB HBM3", (9, 0), 79.2),
    "T4": ("Tesla T4", (7, 5), 14.6),
    "V100": ("Tesla V100-SXM2-16GB", (7, 0), 15.8),
}


@contextmanager
def unobserved():
    """Tensors are what they really are."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def storage_of(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def block_of(tensor):
    """None for a tensor on the host."""
    return getattr(storage_of(tensor), "block", None)


class Stream:
    def __init__(self, device=None):
        self.launched, self.finished = 0, 0
        self.waited_for = Counter()
        self.capture = None

    @property
    def device_index(self):
        return gpu.index

    def is_capturing(self):
        return self.capture is not None

    def record_event(self):
        event = Event()
        event.record(self)
        return event

    def wait_event(self, event):
        self.waited_for |= event.after

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        gpu.note_wait("synchronize")
        self.record_event().synchronize()

    def follows(self, other, launch):
        return other is self or launch <= max(other.finished, self.waited_for[other])


class Event:
    def __init__(self, **options):
        self.after = Counter()

    def record(self, stream=None):
        stream = stream or gpu.stream
        self.after = stream.waited_for | Counter({stream: stream.launched})

    def synchronize(self):
        gpu.forbid_in_capture()
        for stream, launch in self.after.items():
            stream.finished = max(stream.finished, launch)


class Block:
    """Device memory. Once freed, it goes back to the stream that allocated it, at once unless `recorded`."""

    def __init__(self, size):
        if gpu.allocated + size > gpu.capacity:
            self.size, self.used_by = 0, {}
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes")
        self.size, self.owner, self.recorded = size, gpu.stream, set()
        self.written, self.used_by = (gpu.stream, gpu.stream.launched), {}
        gpu.allocated += size
        gpu.peak = max(gpu.peak, gpu.allocated)

    def __del__(self):
        gpu.allocated -= self.size
        for stream, (launch, name) in self.used_by.items():
            if stream not in self.recorded and not self.owner.follows(stream, launch):
                gpu.faults.append(f"memory was freed while {name} on another stream may still use it")


class Pinned:
    def __init__(self, size):
        self.size = size
        gpu.pinned += size
        gpu.peak_pinned = max(gpu.peak_pinned, gpu.pinned)

    def __del__(self):
        gpu.pinned -= self.size


class Graph:
    """A capture must run its kernels here, to learn their shapes, so it undoes them when it ends."""

    def __init__(self):
        self.kernels, self.pool, self.spoilt, self.ended = [], None, False, False
        self._before = {}

    def begin(self, pool):
        self.pool, gpu.stream.capture = pool, self
        gpu.pools[pool] = {}

    def end(self):
        gpu.stream.capture = None
        with unobserved():
            for storage, content in self._before.values():
                storage.copy_(content)
            for storage in gpu.pools[self.pool].values():
                storage.fill_(255)  # NaN: nothing has been computed yet
        self._before = {}
        if self.spoilt:
            self.kernels, gpu.generator.is_stuck = [], True
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        self.ended = True

    def record(self, kernel, args, kwargs):
        def fix(tensor):  # device memory is captured by its address, and the host's by its value
            return tensor.detach() if block_of(tensor) else tensor.clone()

        for storage in (storage_of(tensor) for tensor in tensors_in(args, kwargs) if block_of(tensor)):
            if id(storage) not in self._before and id(storage) not in gpu.pools[self.pool]:
                self._before[id(storage)] = (storage, storage.clone())
        fixed = tree_map_only(torch.Tensor, fix, (args, kwargs))
        old = {id(storage_of(tensor)) for tensor in tensors_in(args, kwargs)}
        result = kernel(*args, **kwargs)
        new = {n: tensor.detach() for n, tensor in enumerate(tensors_in(result)) if id(storage_of(tensor)) not in old}
        gpu.pools[self.pool] |= {id(storage_of(tensor)): storage_of(tensor) for tensor in new.values()}
        self.kernels.append((kernel, *fixed, new))
        return result

    def replay(self):
        assert self.ended
        gpu.replays += 1
        with unobserved(), torch.no_grad(), torch._C._DisableAutocast():
            for kernel, args, kwargs, outputs in self.kernels:
                gpu.order("a graph", tensors_in(args, kwargs), written=outputs.values())
                results = tensors_in(kernel(*tree_map_only(torch.Tensor, torch.detach, args), **kwargs))
                for number, output in outputs.items():
                    output.copy_(results[number])

    def __del__(self):
        if self.pool is not None and (self.ended or torch.__version__ >= "2.14"):
            gpu.release_pool(self.pool)


class Generator:
    """The device's random numbers, apart from the host's. After a failed capture it refuses, as older torch's does."""

    def __init__(self):
        self.state, self.is_stuck = torch.Generator().get_state(), False

    def manual_seed(self, seed):
        with unobserved():
            self.state = torch.Generator().manual_seed(seed + 1).get_state()

    def clone_state(self):
        clone = Generator()
        clone.state = self.state
        return clone

    def graphsafe_set_state(self, other):
        self.state, self.is_stuck = other.state, other.is_stuck

    def draw(self, kernel, *args, **kwargs):
        if self.is_stuck:
            raise RuntimeError("Offset increment outside graph capture encountered unexpectedly")
        on_host = torch.get_rng_state()
        torch.set_rng_state(self.state)
        try:
            return kernel(*args, **kwargs)
        finally:
            self.state = torch.get_rng_state()
            torch.set_rng_state(on_host)


class Gpu:
    def __init__(self):
        self.allocated = self.peak = self.pinned = self.peak_pinned = self.replays = self.index = 0
        self.launches, self.faults, self.pools = Counter(), [], {}
        self.default_stream, self.sync_debug_mode = Stream(), "default"
        self.pool_handles = ((0, number) for number in itertools.count(1))
        self.local, self.generator = threading.local(), Generator()
        self.become("H100")

    def become(self, model, *, count=2, has_kernels=True):
        self.name, self.capability, gib = MODELS[model]
        self.capacity, self.count, self.has_kernels = int(gib * 2**30), count, has_kernels

    @property
    def stream(self):
        return getattr(self.local, "stream", self.default_stream)

    def set_stream(self, stream):
        self.local.stream = stream

    def allocate(self, tensor):
        if block_of(tensor) is None:
            storage_of(tensor).block = Block(storage_of(tensor).nbytes())
        return tensor

    def release_pool(self, pool):
        if self.pools.pop(pool, None) is None:
            self.faults.append("a graph's pool was released twice")

    def launch(self, name, kernel, args, kwargs, written):
        if not self.has_kernels:
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
        self.launches[name] += 1
        if self.stream.capture:
            return self.stream.capture.record(kernel, args, kwargs)
        self.order(name, tensors_in(args, kwargs), written)
        return kernel(*args, **kwargs)

    def order(self, name, used, written):
        stream = self.stream
        stream.launched += 1
        for block in filter(None, map(block_of, used)):
            if not stream.follows(*block.written):
                raise RuntimeError(f"{name} uses memory that another stream may still be writing")
            block.used_by[stream] = (stream.launched, name)
        for block in filter(None, map(block_of, written)):
            block.written = (stream, stream.launched)

    def forbid_in_capture(self):
        if self.stream.capture:
            self.stream.capture.spoilt = True
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

    def note_wait(self, name):
        self.forbid_in_capture()
        if self.sync_debug_mode == "error" or getattr(self.local, "may_not_wait", False):
            raise RuntimeError(f"called a synchronizing CUDA operation: {name}")

    def wait(self, name):
        """The host waits for the current stream."""
        self.note_wait(name)
        self.stream.record_event().synchronize()


gpu = Gpu()
