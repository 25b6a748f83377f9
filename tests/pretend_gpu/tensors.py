"""CPU tensors that claim to be on a GPU: what Python sees of them, and what their operations do to the device."""

from functools import partial

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from pretend_gpu.device import Pinned, block_of, gpu, storage_of, tensors_in, unobserved

_NEED_A_VALUE = {"_local_scalar_dense", "equal", "allclose", "is_nonzero", "nonzero", "masked_select", "bincount"}
_NEED_A_VALUE |= {"_unique2", "unique_dim", "_linalg_svd"}
_TAKE_BOTH_DEVICES = {"__set__", "__deepcopy__", "_has_compatible_shallow_copy_type", "view_as", "expand_as"}


def _is_cuda(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


def _is_pinned(tensor):
    return hasattr(storage_of(tensor), "pinned")


def _pin(tensor):
    storage_of(tensor).pinned = Pinned(storage_of(tensor).nbytes())
    return tensor


def _call(func, args, kwargs, *, on_device):
    """What torch allocates within a call, outputs and scratch alike, lies where the call takes place."""
    outer, gpu.local.on_device = getattr(gpu.local, "on_device", None), on_device
    try:
        return func(*args, **kwargs)
    finally:
        gpu.local.on_device = outer


def _transfer(name, source, *, to_device, non_blocking):
    if bool(block_of(source)) != to_device and not (to_device and non_blocking and _is_pinned(source)):
        gpu.wait(f"{name} between the host and the device")


def _to(tensor, *args, copy=False, **kwargs):
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
    to_device = bool(block_of(tensor)) if device is None else _is_cuda(device)
    if args and isinstance(args[0], torch.Tensor):
        to_device = bool(block_of(args[0]))
    _transfer("a copy", tensor, to_device=to_device, non_blocking=non_blocking)
    options = {"copy": copy or to_device != bool(block_of(tensor)), "memory_format": layout or torch.preserve_format}
    return _call(torch.Tensor.to, (tensor, dtype or tensor.dtype), options, on_device=to_device)


def _numpy(tensor, *args, **kwargs):
    raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first")


_OF_ANY_TENSOR = {
    "to": _to,
    "cpu": lambda tensor: _to(tensor, "cpu"),
    "cuda": lambda tensor, device=None, non_blocking=False: _to(tensor, "cuda", non_blocking=non_blocking),
    "pin_memory": lambda tensor: _pin(_call(torch.clone, (tensor,), {}, on_device=False)),
    "is_pinned": _is_pinned,
}
_OF_DEVICE_TENSORS = {
    "device": lambda tensor: torch.device("cuda", gpu.index),
    "is_cuda": lambda tensor: True,
    "is_cpu": lambda tensor: False,
    "numpy": _numpy,
    "__array__": _numpy,
    "tolist": lambda tensor: _to(tensor, "cpu").tolist(),
    "__deepcopy__": lambda tensor, memo: _call(torch.clone, (tensor.detach(),), {}, on_device=True),
}


class Claims(TorchFunctionMode):
    """Every call from Python."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        if name == "__get__":
            name = getattr(func.__self__, "__name__", name)
        if name in _OF_ANY_TENSOR:
            return _OF_ANY_TENSOR[name](*args, **kwargs)
        if name in _OF_DEVICE_TENSORS and args and isinstance(args[0], torch.Tensor) and block_of(args[0]):
            return _OF_DEVICE_TENSORS[name](*args, **kwargs)
        tensors = tensors_in(args, kwargs)
        if not tensors and name in ("device", "_parse_to"):
            return func(*args, **kwargs)
        if kwargs.pop("pin_memory", False):
            return _pin(_call(func, args, kwargs, on_device=False))
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type != "meta":
            return self._create(name, func, args, kwargs)
        on_device = any(map(block_of, tensors))
        if on_device:
            self._check_devices(name, args, kwargs, tensors)
        return _call(func, args, kwargs, on_device=on_device)

    def _create(self, name, func, args, kwargs):
        on_device, kwargs["device"] = _is_cuda(kwargs["device"]), "cpu"
        if name in ("tensor", "as_tensor"):
            return _to(_call(func, args, kwargs, on_device=False), "cuda" if on_device else "cpu")
        return _call(func, args, kwargs, on_device=on_device)

    def _check_devices(self, name, args, kwargs, tensors):
        strangers = [tensor for tensor in tensors if tensor.ndim and not block_of(tensor)]
        if name == "copy_":
            non_blocking = kwargs.get("non_blocking", args[2:] == (True,))
            _transfer("copy_", args[1], to_device=bool(block_of(args[0])), non_blocking=non_blocking)
        elif name in ("__getitem__", "__setitem__") and block_of(args[0]):
            indices = args[1] if isinstance(args[1], tuple) else args[1:2]
            has_mask = any(getattr(index, "dtype", None) is torch.bool for index in indices)
            if strangers or has_mask or any(isinstance(index, np.ndarray | list) for index in indices):
                gpu.wait("indexing by a mask, or from the host")
        elif strangers and name not in _TAKE_BOTH_DEVICES:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got cuda and cpu")


class Kernels(TorchDispatchMode):
    """Every operation, those of the backward pass too."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        with unobserved():
            inputs = tensors_in(args, kwargs)
            reads_device = any(map(block_of, inputs))
            on_device = getattr(gpu.local, "on_device", None)
            if on_device is None:  # torch's own C++, such as DDP making its buckets
                on_device = reads_device or not inputs
            if func.is_view or not (on_device or reads_device) or func.namespace == "profiler":
                return func(*args, **kwargs)
            if reads_device and name in _NEED_A_VALUE:
                gpu.wait(name)
            arguments = zip(func._schema.arguments, args, strict=False)
            written = [value for spec, value in arguments if spec.alias_info and spec.alias_info.is_write]
            kernel = partial(gpu.generator.draw, func) if torch.Tag.nondeterministic_seeded in func.tags else func
            result = gpu.launch(name, kernel, args, kwargs, tensors_in(written))
            old = {id(storage_of(tensor)) for tensor in inputs}
            for tensor in tensors_in(result) if on_device else ():
                if id(storage_of(tensor)) not in old:
                    gpu.allocate(tensor)
            return result
