"""BatchNorm groups: one device normalises its batch as several devices would.

MoCo needs a query and its key normalised with different batch statistics, or the network matches them by those.
"""

import copy
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet

from common import dist
from common.errors import UsageError
from common.torch_private import BatchNorm
from moco.kernels.norm import FROZEN, GLOBAL, finish, forked, grouped_norm

_PLAIN = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class Grouped(BatchNorm):
    groups = 1  # on this device
    fork = False
    kernel: Callable[..., Tensor] = staticmethod(grouped_norm)


class GroupedBatchNorm(Grouped):
    """BatchNorm with the same state-dict keys, which also takes over the residual sum and ReLU that follow it."""

    relu = False
    pool = False

    def __init__(self, layer: BatchNorm) -> None:
        super().__init__(layer.num_features, layer.eps, layer.momentum, layer.affine, layer.track_running_stats)
        for name, tensor in (*layer.named_parameters(), *layer.named_buffers()):
            setattr(self, name, tensor)
        self.train(layer.training)

    def _check_input_dim(self, input: Tensor) -> None:
        """Any number of dimensions will do."""

    def forward(self, input: Tensor, skip: Tensor | None = None) -> Tensor:
        if self.training:
            return self.kernel(
                input, layer=self, groups=self.groups, skip=skip, relu=self.relu, pool=self.pool, fork=self.fork
            )
        return finish(super().forward(input), skip=skip, relu=self.relu, pool=self.pool)


class _GroupedSubclass(Grouped):
    """Mixed into a subclass of BatchNorm, such as timm's, which also activates. Its own `forward` still runs."""

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        if not self.training or self.groups == 1:
            return super().forward(*args, **kwargs)
        with _ThroughKernel(self):
            return super().forward(*args, **kwargs)


class _ThroughKernel(TorchFunctionMode):
    """Hands a layer's call of F.batch_norm to its kernel. Any other call passes, and `check_separable` judges it."""

    def __init__(self, layer: Grouped) -> None:
        self.layer = layer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        layer = self.layer
        if func is not F.batch_norm or not self._is_the_layers_own(*args[1:], **kwargs):
            return func(*args, **kwargs or {})
        if layer.num_batches_tracked is not None:
            layer.num_batches_tracked.sub_(1)  # its `forward` has counted this batch, and the kernel will too
        return layer.kernel(args[0], layer=layer, groups=layer.groups, skip=None, relu=False)

    def _is_the_layers_own(self, mean: Any, variance: Any, *, weight: Any, bias: Any, training: bool, **_: Any) -> bool:
        layer = self.layer
        return training and mean is layer.running_mean and weight is layer.weight and bias is layer.bias


class _Unsynchronised(nn.SyncBatchNorm):
    forward = BatchNorm.forward


@cache
def _with_groups(subclass: type) -> type:
    last = [_Unsynchronised] if issubclass(subclass, nn.SyncBatchNorm) else []
    return type(subclass.__name__, (_GroupedSubclass, subclass, *last), {})


class _FusedBasicBlock(BasicBlock):
    def forward(self, x: Tensor) -> Tensor:
        skip = forked(x) if self.downsample is None else self.downsample(forked(x))
        return self.bn2(self.conv2(self.bn1(self.conv1(x))), skip)


class _FusedBottleneck(Bottleneck):
    def forward(self, x: Tensor) -> Tensor:
        skip = forked(x) if self.downsample is None else self.downsample(forked(x))
        return self.bn3(self.conv3(self.bn2(self.conv2(self.bn1(self.conv1(x))))), skip)


_FUSED_BLOCKS: dict[type, type] = {BasicBlock: _FusedBasicBlock, Bottleneck: _FusedBottleneck}


def group_batch_norms(module: nn.Module) -> None:
    """Give a network grouped BatchNorm, in place. Its state dict and what it computes with one group stay the same."""
    for name, child in module.named_children():
        if type(child) in _PLAIN:
            setattr(module, name, GroupedBatchNorm(child))  # type: ignore[arg-type]
        else:
            group_batch_norms(child)
    if isinstance(module, BatchNorm) and not isinstance(module, Grouped):
        module.__class__ = _with_groups(type(module))  # type: ignore[arg-type]
    _fuse_activations(module)


@torch.no_grad()
def check_separable(network: nn.Module, image_shape: tuple[int, ...]) -> None:
    """Refuse a network in which a layer takes statistics over the batch in a way that the groups don't reach.

    A NaN is put into the last image of the second group. It must not spread to the first group.
    """

    def suspects(model: nn.Module) -> dict[str, nn.Module]:
        layers = model.named_modules()
        return {name: layer for name, layer in layers if _is_norm(layer) and type(layer) is not GroupedBatchNorm}

    def check(name: str, layer: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output[0].isnan().any():
            raise UsageError(
                f"the backbone's layer {name} ({type(layer).__name__}) takes statistics over the batch that can't be "
                "grouped or synchronised: use another backbone, or pretrain from trained weights with --freeze-bn"
            )

    if not suspects(network):
        return
    trial = copy.deepcopy(network)
    set_groups(trial, 2)
    for name, layer in suspects(trial).items():
        layer.register_forward_hook(partial(check, name))
    with torch.random.fork_rng(devices=[]):
        images = torch.randn(4, *image_shape).to(next(trial.parameters()))
        images[-1] = torch.nan
        trial(images)


def _is_norm(layer: nn.Module) -> bool:
    """BatchNorm, or another layer that keeps running statistics, such as timm's EvoNorm."""
    return isinstance(layer, BatchNorm) or getattr(layer, "running_var", None) is not None


def _fuse_activations(module: nn.Module) -> None:
    """Only where the order of calls is known: in torchvision's own classes, and in a Sequential."""
    norms = [child for child in module.children() if isinstance(child, GroupedBatchNorm)]
    if type(module) in _FUSED_BLOCKS and len(norms) == (2 if type(module) is BasicBlock else 3):
        module.__class__ = _FUSED_BLOCKS[type(module)]
        for layer in norms:
            layer.relu = True
    elif type(module) is ResNet and norms and type(module.relu) is nn.ReLU:
        norms[0].relu = True
        module.relu = nn.Identity()
    elif isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward:
        for index in range(1, len(module)):
            before = module[index - 1]
            if isinstance(before, GroupedBatchNorm) and type(module[index]) is nn.ReLU:
                before.relu = True
                module[index] = nn.Identity()


def synchronise_batch_norms(model: nn.Module) -> str:
    """Normalise over the global batch, as MoCo v3 does. Returns words for the log."""
    group_batch_norms(model)
    set_groups(model, GLOBAL if dist.world_size() > 1 else 1)
    return "synchronised over the devices" if dist.world_size() > 1 else "one group"


def freeze_batch_norms(model: nn.Module) -> None:
    """Those of a backbone that has running statistics. Their gains and biases still learn."""
    for layer in model.modules():
        if isinstance(layer, GroupedBatchNorm) and layer.track_running_stats:
            layer.groups = FROZEN
        elif _is_norm(layer):
            layer.eval()


def grouped_layers(model: nn.Module) -> list[Grouped]:
    return [layer for layer in model.modules() if isinstance(layer, Grouped)]


def set_groups(model: nn.Module, groups: int) -> None:
    for layer in grouped_layers(model):
        layer.groups = groups


def fuse_stem_pools(model: nn.Module) -> None:
    """Hand each ResNet's max-pool to the norm before it."""
    usual = repr(nn.MaxPool2d(3, stride=2, padding=1))
    modules: Iterable[Any] = model.modules()
    for network in modules:
        if type(network) is ResNet and repr(network.maxpool) == usual and getattr(network.bn1, "relu", False):
            network.bn1.pool = True
            network.maxpool = nn.Identity()


def running_statistics(model: nn.Module) -> list[Tensor]:
    return [buffer for layer in model.modules() if _is_norm(layer) for buffer in layer.buffers()]
