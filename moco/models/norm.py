"""BatchNorm groups: one device normalises its batch as several devices would.

MoCo needs a query and its key normalised with different batch statistics, or the network matches them by those.
"""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet

from common import dist
from common.torch_private import BatchNorm
from moco.kernels.norm import FROZEN, GLOBAL, finish, forked, grouped_norm


class GroupedBatchNorm(BatchNorm):
    """BatchNorm with the same state-dict keys, which also takes over the residual sum and ReLU that follow it."""

    groups = 1  # on this device
    relu = False
    pool = False
    fork = False

    def __init__(self, layer: BatchNorm) -> None:
        super().__init__(layer.num_features, layer.eps, layer.momentum, layer.affine, layer.track_running_stats)
        for name, tensor in (*layer.named_parameters(), *layer.named_buffers()):
            setattr(self, name, tensor)
        self.train(layer.training)
        self.kernel: Callable[..., Tensor] = grouped_norm

    def _check_input_dim(self, input: Tensor) -> None:
        """Any number of dimensions will do."""

    def forward(self, input: Tensor, skip: Tensor | None = None) -> Tensor:
        if self.training:
            return self.kernel(
                input, layer=self, groups=self.groups, skip=skip, relu=self.relu, pool=self.pool, fork=self.fork
            )
        return finish(super().forward(input), skip=skip, relu=self.relu, pool=self.pool)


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
        if type(child) in (nn.BatchNorm1d, nn.BatchNorm2d):
            setattr(module, name, GroupedBatchNorm(child))  # type: ignore[arg-type]
        else:
            group_batch_norms(child)
    _fuse_activations(module)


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
        elif isinstance(layer, BatchNorm):
            layer.eval()


def grouped_layers(model: nn.Module) -> list[GroupedBatchNorm]:
    return [layer for layer in model.modules() if isinstance(layer, GroupedBatchNorm)]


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
    return [buffer for layer in model.modules() if isinstance(layer, BatchNorm) for buffer in layer.buffers()]
