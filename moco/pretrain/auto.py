"""--config auto: a recipe derived from the data and the device, each setting with its reason."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from common.options import flag
from moco.data.survey import Survey
from moco.models.backbones import VIT_WIDTHS

NAMES = frozenset(
    "arch stem image_size centre_crop mean std batch_size epochs warmup_epochs cos blur method optimizer lr "
    "weight_decay moco_m moco_t moco_k symmetric mlp aug_plus mask_own_keys predictor moco_dim moco_mlp_dim "
    "moco_m_cos".split()
)
_QUEUE_ONLY = frozenset("moco_k symmetric mlp aug_plus mask_own_keys bn_groups".split())
LEAST_BATCH = 4  # on a device
_FAST = "as in cifar10-fast"
_CPU_IMAGES, _GPU_IMAGES = 150_000, 20_000_000  # to train on, in all

Choose = Callable[[str, Any, str], Any]


def derive(
    images: int, survey: Survey, device: torch.device, devices: int, fixed: Mapping[str, Any], batch_that_fits: int = 0
) -> dict[str, tuple[Any, str]]:
    """name: (value, reason), for the settings that are not `fixed`. Later choices build on earlier and fixed ones."""
    chosen: dict[str, tuple[Any, str]] = {}

    def choose(name: str, value: Any, reason: str) -> Any:
        if name not in fixed:
            chosen[name] = (value, reason)
        return fixed.get(name, value)

    on_gpu, side, pretrained = device.type == "cuda", survey.typical_side, bool(fixed.get("init_from"))
    largest = 224 if on_gpu else 64
    size = choose(
        "image_size",
        max(16, min(side, largest) // 4 * 4),
        f"images are about {side} px; at most {largest} on {device.type}",
    )
    small = size <= 64
    choose(
        "centre_crop",
        1.0 if side <= 64 else 0.875,
        "tiny images have no margin" if side <= 64 else "photos have a margin",
    )
    if on_gpu or size > 32:
        big = on_gpu and images >= 100_000
        choose("arch", "resnet50" if big else "resnet18", f"{images:,} images on {device.type}")
    else:
        choose("arch", "convnet", "the most that a CPU can train well on tiny images")
    choose(
        "stem",
        "small" if small and on_gpu else "standard",
        "small views need the resolution" if small and on_gpu else "it is 16 times cheaper",
    )
    choose("mean", survey.mean, "measured on a sample")
    choose("std", survey.std, "measured on a sample")

    most = batch_that_fits or (256 if on_gpu else 128)
    limit = "to fit the GPU's memory" if batch_that_fits else f"on {device.type}"
    per_device = max(LEAST_BATCH, _power_of_two(min(most, images // 4) // devices))
    batch = choose("batch_size", per_device * devices, f"4 or more steps an epoch, and at most {most} {limit}")
    steps = max(1, images // batch)
    budget = _GPU_IMAGES if on_gpu else _CPU_IMAGES * (1 if size <= 32 else 1 / 3)
    epochs = choose(
        "epochs",
        int(max(1, min(200, budget // images))),
        f"up to {budget:,.0f} images in all on {device.type}, and 200 epochs",
    )
    choose("warmup_epochs", round(0.05 * epochs, 2), "5% of the run")
    choose("cos", True, "as in MoCo v2 and v3")
    choose("blur", not small, "blur would leave little of a small view" if small else "as in MoCo v2")

    short = small and not on_gpu  # the fast recipe's lead is known only for the few steps that a CPU can afford
    if queue_flags := sorted(_QUEUE_ONLY & fixed.keys()):
        method = choose("method", "queue", f"{flag(queue_flags[0])} belongs to it")
    elif short and not pretrained:
        method = choose("method", "v3", f"{_FAST}, for a short run on small views")
    else:
        method = choose(
            "method", "queue", "MoCo v2, for " + ("pretrained weights" if pretrained else "long runs and large views")
        )
    if method == "v3":
        _choose_v3(choose, short)
    else:
        _choose_queue(choose, images, batch, steps * epochs, small, on_gpu)

    is_vit = fixed.get("arch") in VIT_WIDTHS
    if method == "queue":
        optimizer = choose("optimizer", "sgd", "as in MoCo v2")
    elif short and not is_vit and not pretrained:
        optimizer = choose("optimizer", "muon", _FAST)
    else:
        optimizer = choose("optimizer", "adamw", "as in mocov3-vit-small")
    rate, decay, why = _rate_and_decay(optimizer, method, images, small, is_vit)
    choose(
        "lr",
        rate * (1 if method == "v3" else batch / 256) / (10 if pretrained else 1),
        ("for a batch of 256, and scaled to this one" if method == "v3" else "in proportion to the batch")
        + "; a tenth, for pretrained weights" * pretrained,
    )
    choose("weight_decay", decay, why)
    return chosen


def _rate_and_decay(optimizer: str, method: str, images: int, small: bool, is_vit: bool) -> tuple[float, float, str]:
    """The rate for a batch of 256, the weight decay, and the decay's reason."""
    if optimizer in ("adamw", "muon"):
        if is_vit:
            return 1.5e-4, 0.1, "as in mocov3-vit-small"
        return 0.01 if optimizer == "muon" else 0.004, 0.05, _FAST
    rate = 0.3 if method == "v3" else 0.12 if small else 0.03
    return rate, 5e-4 if images < 100_000 else 1e-4, "more for fewer than 100,000 images"


def _choose_v3(choose: Choose, short: bool) -> None:
    choose("predictor", not short, _FAST if short else "as in MoCo v3")
    for name, value in {"moco_dim": 256, "moco_m_cos": True, "moco_t": 0.2}.items():
        choose(name, value, _FAST if short else "as in mocov3-vit-small")
    choose("moco_mlp_dim", 512 if short else 4096, _FAST if short else "as in MoCo v3")
    choose("moco_m", 0.9 if short else 0.99, _FAST if short else "as in MoCo v3")


def _choose_queue(choose: Choose, images: int, batch: int, steps: int, small: bool, on_gpu: bool) -> None:
    choose(
        "moco_k",
        max(batch, min(65536, _power_of_two(images // 4))),
        "up to a quarter of the images, so that keys stay fresh",
    )
    choose(
        "moco_m",
        round(max(0.99, min(0.999, 1 - 50 / steps)), 4),
        f"the key encoder lags by 2% of the {steps:,} steps, within 0.99 and 0.999",
    )
    choose("moco_t", 0.1 if small else 0.2, "as in the CIFAR-10 recipe" if small else "as in MoCo v2")
    choose(
        "symmetric",
        not on_gpu,
        "one direction is the published loss" if on_gpu else "on a CPU, views are dear: use both ways",
    )
    for name in ("mlp", "aug_plus"):
        choose(name, True, "as in MoCo v2")
    choose("mask_own_keys", True, "an image must not be its own negative")


def _power_of_two(limit: int) -> int:
    return 1 << max(0, limit.bit_length() - 1)
