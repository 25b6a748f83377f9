"""The networks that can be trained. Each ends in one linear layer, its head; what comes before is the backbone."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torchvision
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from common import dist, hardware, torch_private
from common.errors import UsageError
from common.extras import require
from common.options import did_you_mean
from moco.config.spec import CUSTOM, VIT_PATCHES, VIT_WIDTHS, EncoderSpec
from moco.models import transformers
from moco.models.bands import first_convolution, take_channels
from moco.models.heads import get_head, without_head
from moco.models.norm import running_statistics
from moco.models.transformers import HUGGING_FACE
from moco.models.vit import VisionTransformer

_FAMILIES = ("resnet", "resnext", "wide_resnet", "regnet", "shufflenet")
NAMES = (
    *(name for name in torchvision.models.list_models(torchvision.models) if name.startswith(_FAMILIES)),
    *VIT_WIDTHS,
    "convnet",
)
TIMM = "timm/"
_DRAWS = ("uniform_", "normal_", "kaiming_uniform_")
MISFITS = (RuntimeError, AssertionError, AttributeError, TypeError, ValueError)  # as other libraries report one


def check_spec(spec: EncoderSpec, custom: nn.Module | None = None) -> None:
    arch = spec.arch
    if arch == CUSTOM and custom is None:
        raise UsageError("this run has a backbone of your own: use it from Python, and pass that as `backbone`")
    if arch not in (*NAMES, CUSTOM) and not arch.startswith((TIMM, HUGGING_FACE)):
        hint = did_you_mean(arch, NAMES) or f"; choose from {', '.join(NAMES)}"
        raise UsageError(f"--arch {arch} is not known{hint}")
    if spec.arch_config and not arch.startswith((TIMM, HUGGING_FACE)):
        raise UsageError(f"--arch-config has no effect with -a {arch}")
    if arch not in VIT_WIDTHS:
        return
    if spec.image_size % spec.patch:
        raise UsageError(f"--image-size {spec.image_size} is no multiple of {arch}'s {spec.patch} px patches")
    if "_conv" in arch and spec.patch != VIT_PATCHES["standard"]:
        raise UsageError(f"{arch} has patches of 16 px, so it can't take --stem small or --vit-patch")
    if VIT_WIDTHS[arch] % spec.heads:
        raise UsageError(f"--vit-heads {spec.heads} does not divide {arch}'s width of {VIT_WIDTHS[arch]}")


def build(spec: EncoderSpec, num_classes: int, custom: nn.Module | None = None, *, is_drawn: bool = True) -> nn.Module:
    """With random weights if it `is_drawn`, unless it is `custom`: a user's own backbone, which is copied."""
    if not is_drawn and custom is None:
        with Undrawn():
            return build(spec, num_classes)
    check_spec(spec, custom)
    if custom is not None or spec.arch.startswith((TIMM, HUGGING_FACE)):
        return Headed(_body(spec, custom), (spec.image_shape[0], spec.image_size, spec.image_size), num_classes)
    network = _built_in(spec, num_classes)
    take_channels(network, spec.channels or 3)
    return network


class Undrawn(TorchFunctionMode):
    """For building a network whose weights are about to be replaced: they are zeros, and no random numbers."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _DRAWS:
            with torch.no_grad():
                return (args[0] if args else kwargs["tensor"]).zero_()
        return func(*args, **kwargs or {})


def with_its_config(spec: EncoderSpec) -> EncoderSpec:
    """So that what is stored with it can be built offline."""
    if spec.arch_config or not spec.arch.startswith((TIMM, HUGGING_FACE)):
        return spec
    if spec.arch.startswith(TIMM):
        return replace(spec, arch_config="{}")
    return replace(spec, arch_config=transformers.config_of(spec.arch.removeprefix(HUGGING_FACE)))


def nearest_size(spec: EncoderSpec, wanted: int) -> int:
    """For another library's network: rounded up to whole patches, or else the one size that it takes."""
    if not spec.arch.startswith((TIMM, HUGGING_FACE)):
        return wanted
    with torch.random.fork_rng(devices=[]), Undrawn():
        body: Any = _body(spec).eval()
    size = wanted + -wanted % patch_side(body)
    if accepts(body, (spec.image_shape[0], size, size)):
        return size
    if spec.arch.startswith(HUGGING_FACE):
        own = getattr(body.model.config, "image_size", spec.image_size)
    else:
        own = json.loads(spec.arch_config or "{}").get("img_size", body.pretrained_cfg["input_size"])
    return int(np.ravel(own)[-1])


def patch_side(network: nn.Module) -> int:
    """1 unless it begins by cutting the image into patches."""
    first = first_convolution(network)
    return first.stride[0] if first is not None and first.kernel_size == first.stride else 1


def accepts(network: nn.Module, image_shape: tuple[int, int, int]) -> bool:
    try:
        with torch.no_grad():
            network(torch.zeros(1, *image_shape))
    except MISFITS:
        return False
    return True


def _body(spec: EncoderSpec, custom: nn.Module | None = None) -> nn.Module:
    try:
        if custom is not None:
            body = copy.deepcopy(custom)
        elif spec.arch.startswith(TIMM):
            body = _from_timm(spec.arch.removeprefix(TIMM), json.loads(spec.arch_config or "{}"))
        else:
            body = transformers.build(spec.arch.removeprefix(HUGGING_FACE), spec.arch_config)
    except MISFITS as error:
        raise UsageError(f"-a {spec.arch} can't be built: {str(error).strip().splitlines()[0]}") from None
    take_channels(body, spec.channels or 3)
    return body


def _from_timm(name: str, arguments: dict[str, Any]) -> nn.Module:
    timm = require("timm", "timm")
    if not timm.is_model(name):
        raise UsageError(f"timm has no model {name}{did_you_mean(name, timm.list_models())}")
    with suppress(TypeError):  # most of its ViTs can take any size, if they are asked to
        return timm.create_model(name, **{"dynamic_img_size": True, **arguments, "num_classes": 0})
    return timm.create_model(name, **arguments | {"num_classes": 0})


def _built_in(spec: EncoderSpec, num_classes: int) -> nn.Module:
    if spec.arch in VIT_WIDTHS:
        return VisionTransformer(
            VIT_WIDTHS[spec.arch],
            heads=spec.heads,
            image_size=spec.image_size,
            patch=spec.patch,
            num_classes=num_classes,
            conv_stem="_conv" in spec.arch,
        )
    if spec.arch == "convnet":
        return ConvNet(num_classes)
    network = torchvision.models.get_model(spec.arch, num_classes=num_classes)
    if spec.stem == "small":
        _shrink_stem(network, spec.padding)
    return network


def _shrink_stem(network: Any, padding: int) -> None:
    """A 3x3 convolution at stride 1 and no pooling, which leaves a 32 px image something to work on."""
    if isinstance(network, torchvision.models.ResNet):
        network.conv1 = nn.Conv2d(3, network.conv1.out_channels, 3, padding=padding, bias=False)
    else:  # RegNet's and ShuffleNet's are 3x3 already
        next(layer for layer in network.modules() if isinstance(layer, nn.Conv2d)).stride = (1, 1)
    if hasattr(network, "maxpool"):
        network.maxpool = nn.Identity()


class ConvNet(nn.Module):
    """Three convolutions: small enough to learn from thumbnails within a minute on a laptop."""

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs, stride in ((3, 32, 2), (32, 64, 2), (64, 128, 1)):
            layers += [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(True)]
        self.features = nn.Sequential(*layers)
        self.fc = nn.Linear(128, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.fc(self.features(images).mean((2, 3)))


class Headed(nn.Module):
    """Any module that turns images into features, with a head put after it."""

    def __init__(self, body: nn.Module, image_shape: tuple[int, int, int], num_classes: int) -> None:
        super().__init__()
        self.body = body.eval()
        try:
            with torch.no_grad():
                features = self.body(torch.zeros(2, *image_shape)).flatten(1)
        except MISFITS as error:
            raise UsageError(
                f"the backbone must turn images of {list(image_shape)} (--image-size) into one tensor: {error}"
            ) from None
        self.fc = nn.Linear(features.shape[1], num_classes)
        self.train()

    def forward(self, images: Tensor) -> Tensor:
        return self.fc(self.body(images).flatten(1))


def place(model: nn.Module, precision: str) -> None:
    """Move it to this rank's device, in the memory order that is fastest there."""
    device = dist.device()
    model.to(device=device, memory_format=hardware.memory_format(device, precision))  # type: ignore[call-overload]


def encode(network: nn.Module, images: Tensor, micro_batches: int) -> Tensor:
    """`network(images)`, holding only one micro-batch's backbone activations at a time.

    The backward pass computes them again. The head, and so the loss, sees the whole batch. The running statistics
    follow the first micro-batch, as they follow the first group.
    """
    if micro_batches == 1:
        return network(images)
    backbone = without_head(network)

    def features(part: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return backbone(part)
        contexts = lambda: (nullcontext(), statistics_kept(backbone))  # noqa: E731 - for forward and for recomputing
        return checkpoint(backbone, part, use_reentrant=False, context_fn=contexts)

    first, *rest = images.chunk(micro_batches)
    parts = [features(first)]
    with statistics_kept(backbone):
        parts += map(features, rest)
    return get_head(network)(torch.cat(parts))


@contextmanager
def statistics_kept(network: nn.Module) -> Iterator[None]:
    """Undo what happens to BatchNorm's running statistics inside."""
    buffers = [buffer.data for buffer in running_statistics(network)]  # unseen by autograd, which holds on to them
    before = [buffer.clone() for buffer in buffers]
    try:
        yield
    finally:
        if buffers:
            torch_private.foreach_copy_(buffers, before)
