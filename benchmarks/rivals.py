"""MoCo v2 and v3 as others train it: Pillow views in worker processes, and stock layers."""

import copy
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler
from torchvision import transforms
from torchvision.models.resnet import BasicBlock, Bottleneck

from moco.loader import GaussianBlur, TwoCropsTransform
from moco.models.heads import mlp

QUEUE, MOMENTUM, TEMPERATURE = 65536, 0.999, 0.2


def pillow_view(size: int) -> Callable[[Any], Tensor]:
    return transforms.Compose(
        [
            transforms.RandomResizedCrop(size, scale=(0.2, 1)),
            transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8),
            transforms.RandomGrayscale(0.2),
            transforms.RandomApply([GaussianBlur()], 0.5),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )


class _ChunkedNorm(nn.Module):
    def __init__(self, layer: nn.Module, groups: int) -> None:
        super().__init__()
        self.layer, self.groups = layer, groups

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.layer(part) for part in x.chunk(self.groups)])


def steps(
    way: str,
    data: Path,
    *,
    arch: str,
    size: int,
    batch: int,
    groups: int,
    workers: int,
    device: torch.device,
    half: bool,
) -> Iterator[None]:
    """Trains for ever, and yields after each step. `way` is reference, stock, compiled or lightly."""
    query = torchvision.models.get_model(arch, num_classes=128)
    query.fc = nn.Sequential(nn.Linear(query.fc.in_features, query.fc.in_features), nn.ReLU(), query.fc)
    if way in ("stock", "compiled"):
        for module in list(query.modules()):
            for name, child in module.named_children():
                if isinstance(child, nn.BatchNorm2d):
                    setattr(module, name, _ChunkedNorm(child, groups))
    layout = torch.channels_last if half else torch.contiguous_format
    query.to(device, memory_format=layout)
    key = copy.deepcopy(query).requires_grad_(False)
    if way == "compiled":
        torch._dynamo.config.recompile_limit = 128  # blocks share their code, but not their shapes
        for block in (*query.modules(), *key.modules()):
            if isinstance(block, BasicBlock | Bottleneck):
                block.compile(dynamic=False)
    views, contrast = (
        _lightly(size, device) if way == "lightly" else (TwoCropsTransform(pillow_view(size)), _queue_loss(device))
    )
    images = torchvision.datasets.ImageFolder(data, views)
    endless = RandomSampler(images, replacement=True, num_samples=2**40)
    loader = DataLoader(images, batch, sampler=endless, num_workers=workers, pin_memory=device.type == "cuda")
    optimizer = torch.optim.SGD(query.parameters(), 0.03, 0.9, weight_decay=1e-4)
    torch.backends.cudnn.benchmark = True
    for pair, _ in loader:
        first, second = (view.to(device, non_blocking=True, memory_format=layout) for view in pair)
        with torch.autocast(device.type, torch.bfloat16, enabled=half):
            q = query(first)
            with torch.no_grad():
                torch._foreach_lerp_(list(key.parameters()), list(query.parameters()), 1 - MOMENTUM)
                order = torch.randperm(batch, device=device)
                k = key(second[order])[order.argsort()]
        optimizer.zero_grad()
        contrast(q.float(), k.float()).backward()
        optimizer.step()
        yield


def v3_steps(
    way: str, data: Path, *, size: int, batch: int, workers: int, device: torch.device, half: bool, **_: Any
) -> Iterator[None]:
    """The same for ViT-S. Its views are v2's, which cost about as much as v3's."""
    import timm

    base = timm.create_model("vit_small_patch16_224", img_size=size, num_heads=12)
    base.set_submodule("head", mlp(384, 4096, 4096, 256, last_norm=True))
    base.get_submodule("patch_embed").requires_grad_(False)
    query = nn.Sequential(base, mlp(256, 4096, 256, last_norm=True)).to(device)
    key = copy.deepcopy(base).requires_grad_(False)
    images = torchvision.datasets.ImageFolder(data, TwoCropsTransform(pillow_view(size)))
    endless = RandomSampler(images, replacement=True, num_samples=2**40)
    loader = DataLoader(images, batch, sampler=endless, num_workers=workers, pin_memory=device.type == "cuda")
    optimizer = torch.optim.AdamW(query.parameters(), 1e-5, weight_decay=0.1)
    labels = torch.arange(batch, device=device)
    for pair, _ in loader:
        views = [view.to(device, non_blocking=True) for view in pair]
        with torch.autocast(device.type, torch.bfloat16, enabled=half):
            queries = [F.normalize(query(view)) for view in views]
            with torch.no_grad():
                for slow, fast in zip(key.parameters(), base.parameters(), strict=True):
                    slow.lerp_(fast, 0.01)
                keys = [F.normalize(key(view)) for view in reversed(views)]
            losses = [F.cross_entropy(q @ k.T / TEMPERATURE, labels) for q, k in zip(queries, keys, strict=True)]
        optimizer.zero_grad()
        torch.stack(losses).sum().backward()
        optimizer.step()
        yield


def _queue_loss(device: torch.device) -> Callable[[Tensor, Tensor], Tensor]:
    queue = F.normalize(torch.randn(QUEUE, 128, device=device))

    def loss(q: Tensor, k: Tensor) -> Tensor:
        nonlocal queue
        q, k = F.normalize(q), F.normalize(k)
        logits = torch.cat([(q * k).sum(1, keepdim=True), q @ queue.T], 1) / TEMPERATURE
        queue = torch.cat([queue[len(k) :], k])
        return F.cross_entropy(logits, logits.new_zeros(len(q), dtype=torch.long))

    return loss


def _lightly(size: int, device: torch.device) -> tuple[Any, Callable[[Tensor, Tensor], Tensor]]:
    from lightly.loss import NTXentLoss
    from lightly.transforms import MoCoV2Transform

    return MoCoV2Transform(input_size=size), NTXentLoss(TEMPERATURE, memory_bank_size=(QUEUE, 128)).to(device)
