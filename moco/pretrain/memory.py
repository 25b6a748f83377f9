"""How much of a device's memory pretraining will take, estimated before it starts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from common import dist, hardware
from common.errors import UsageError
from moco.config.pretrain import PretrainOptions
from moco.config.spec import EncoderSpec
from moco.methods.method import Method
from moco.models.backbones import NAMES, build

_BACKWARD_SHARE = 1.1  # the backward pass holds a few gradients beside the saved activations
_WEIGHT_COPIES = 5  # two encoders, the gradient, and up to two of the optimizer's
_LOGIT_COPIES = 4
_MEASURED_SIZE = 256
_WORTH_CHECKING = 2**23  # pixels in a batch, or a sixteenth of its logits or the queue's numbers
_RESERVE = 2**30  # cuDNN's workspace, decoded images, and the allocator's waste


@dataclass(frozen=True)
class Footprint:
    weights: int
    activations: int  # numbers that one image leaves for the backward pass


def footprint(spec: EncoderSpec, custom: nn.Module | None = None) -> Footprint:
    """Measured on the CPU, with two images. Beyond a size, it grows with their area."""
    if spec.image_size > _MEASURED_SIZE and spec.arch in NAMES and not spec.vit_patch:
        small = footprint(replace(spec, image_size=_MEASURED_SIZE))
        return replace(small, activations=int(small.activations * (spec.image_size / _MEASURED_SIZE) ** 2))
    with torch.random.fork_rng(devices=[]):
        network, saved = build(spec, 1, custom), {}

        def note(tensor: Tensor) -> Tensor:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            network(torch.zeros(2, *spec.image_shape))
    for weight in network.parameters():
        saved.pop(weight.untyped_storage().data_ptr(), None)
    return Footprint(sum(weight.numel() for weight in network.parameters()), sum(saved.values()) // 8)


def needed_bytes(
    method: type[Method], options: PretrainOptions, network: Footprint, precision: str, devices: int
) -> float:
    """On each device."""
    images, number = options.batch_size // devices, hardware.DTYPES[precision].itemsize
    queries, negatives = method.cost_of_an_image(options)
    pixels = sum(plan.size**2 for plan in method.view_plans(options))
    whole = options.micro_batches == 1
    held_images = images * queries if whole else images // options.micro_batches
    views = (5 if whole else 3) * images * (options.channels or 3) * pixels  # the feed works ahead
    logits = queries * images * negatives
    in_fp32 = _WEIGHT_COPIES * network.weights + _LOGIT_COPIES * logits
    return number * (_BACKWARD_SHARE * held_images * network.activations + views) + 4 * in_fp32 + _RESERVE


class DeviceMemory:
    """What the smallest GPU of the job has free. All ranks must make one together."""

    def __init__(self, custom: nn.Module | None, method_for: Callable[[Mapping[str, Any]], type[Method]]) -> None:
        self.device = dist.device()
        self._method_for = method_for
        self.free = float("inf")
        self._footprint = cache(partial(footprint, custom=custom))
        if self.device.type == "cuda":
            self.free = min(dist.all_gather_objects(torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()))

    def needed(self, options: PretrainOptions) -> float:
        precision = hardware.choose_precision(options.precision, self.device)
        network = self._footprint(EncoderSpec.of(vars(options)))
        return needed_bytes(self._method_for(vars(options)), options, network, precision, dist.world_size())

    def fits(self, options: PretrainOptions) -> bool:
        return self.device.type != "cuda" or self.needed(options) <= self.free

    def check(self, options: PretrainOptions) -> None:
        """A GPU says when it runs out of memory. A host would kill the run without a word."""
        negatives = self._method_for(vars(options)).cost_of_an_image(options)[1]
        sizes = (options.batch_size * options.image_size**2, negatives * (options.batch_size + options.moco_dim) / 16)
        if self.device.type == "cuda" or max(sizes) < _WORTH_CHECKING or options.dry_run:
            return
        needed = self.needed(options)  # a CPU's peak lies about a quarter above this
        there = psutil.virtual_memory().total + psutil.swap_memory().total
        if needed > there:
            raise UsageError(
                f"this recipe needs about {needed / 2**30:,.0f} GiB, and the machine has {there / 2**30:,.0f}: give "
                "--micro-batches, or lower --batch-size, --image-size or --moco-k"
            )

    def advice(self, options: PretrainOptions) -> str:
        """Empty if the recipe should fit."""
        if self.fits(options):
            return ""
        # A micro-batch holds whole BatchNorm groups, or else two images or more.
        groups = getattr(options, "bn_groups", None)
        units = (groups or options.batch_size) // dist.world_size()
        most = units if groups else units // 2
        counts = (count for count in range(options.micro_batches + 1, most + 1) if units % count == 0)
        fitting = next((count for count in counts if self.fits(replace(options, micro_batches=count))), None)
        remedy = (
            f"--micro-batches {fitting} should fit" if fitting else "add devices, or lower --batch-size or --image-size"
        )
        needed, free = self.needed(options) / 2**30, self.free / 2**30
        return f"this recipe needs about {needed:.1f} GiB on each GPU, and {free:.1f} GiB are free: {remedy}"
