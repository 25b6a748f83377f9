"""--config auto: a recipe derived from the data and the device, each setting with its reason."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from moco.config.pretrain import PretrainOptions
from moco.config.resolve import Derived, Facts
from moco.config.spec import PAD, SQUASH, VIT_PATCHES, VIT_WIDTHS
from moco.methods.method import Choose, Method, Situation

_GENTLE_LR, _TEACHER_SIZE = 3e-4, 112
# Contrast alone gains on unfamiliar images for about this many steps, and then drifts from what the weights knew.
_UNTAUGHT_STEPS, _ANCHOR = 200, 150
_LEAST_BATCH = 4  # on a device
_CPU_IMAGES, _GPU_IMAGES = 150_000, 20_000_000  # to train on, in all


def choose_method(fixed: Mapping[str, Any], facts: Facts) -> Derived:
    if facts.weights_size:
        return Derived("adapt", "made for weights that are good already")
    size = _choose_network(lambda name, value, reason: fixed.get(name, value), facts, fixed.get("arch") in VIT_WIDTHS)
    if _is_short(size, facts):
        return Derived("v3", "as in cifar10-fast, for a short run on small views")
    return Derived("queue", "MoCo v2, for long runs and large views")


def derive(
    method: type[Method], options: PretrainOptions, fixed: Mapping[str, Any], facts: Facts
) -> dict[str, Derived]:
    """The settings that are not `fixed`, with the largest batch that the device's memory holds."""
    on_cpu = 64 if facts.weights_size or fixed.get("teacher") else 128  # few images are affordable; steps count
    largest, limit = 256 if facts.device == "cuda" else on_cpu, f"on {facts.device}"
    while True:
        chosen = _derive(method, fixed, facts, largest, limit)
        candidate = replace(options, **{name: choice.value for name, choice in chosen.items()})
        if "batch_size" in fixed or candidate.batch_size <= _LEAST_BATCH * facts.devices or facts.fits(candidate):
            return chosen
        largest, limit = candidate.batch_size // 2, "to fit the GPU's memory"


def _derive(
    method: type[Method], fixed: Mapping[str, Any], facts: Facts, largest_batch: int, limit: str
) -> dict[str, Derived]:
    """Later choices build on earlier and fixed ones."""
    chosen: dict[str, Derived] = {}

    def choose(name: str, value: Any, reason: str) -> Any:
        if name not in fixed:
            chosen[name] = Derived(value, reason)
        return fixed.get(name, value)

    images, on_gpu, is_vit = facts.images, facts.device == "cuda", fixed.get("arch") in VIT_WIDTHS
    size = _choose_network(choose, facts, is_vit)
    small, pretrained = size <= 64, facts.weights_size is not None
    if pretrained and size > 112 and not on_gpu:
        largest_batch //= 2

    share = max(1, min(largest_batch, images // 4) // facts.devices)
    each = max(_LEAST_BATCH, 1 << (share.bit_length() - 1))
    batch = choose("batch_size", each * facts.devices, f"4 or more steps an epoch, and at most {largest_batch} {limit}")
    budget = _GPU_IMAGES if on_gpu else _CPU_IMAGES // (1 if size <= 32 else 3)
    if pretrained:  # large views are paid for with fewer steps
        budget = budget // 10 if on_gpu else int(budget * min(1, 64 / size) ** 2)
    if pretrained and not fixed.get("teacher"):
        budget = min(budget, _UNTAUGHT_STEPS * batch)
    why = f"up to {budget:,} images in all on {facts.device}, and 200 epochs"
    epochs = choose("epochs", max(1, min(200, budget // images)), why)
    steps = max(1, images // batch) * epochs
    if pretrained and images > 2 * budget and not fixed.keys() & {"epochs", "time"}:
        steps = choose("steps", budget // batch, f"less than an epoch, to keep to {budget:,} images")
    if pretrained:
        choose("freeze_bn", True, "new BatchNorm statistics would undo what the weights know")
        choose("head_warmup", 20, "a random head's gradients would do the same")
        choose("head_lr_scale", 7.0, "the heads start from nothing")
    else:
        choose("warmup_epochs", round(0.05 * epochs, 2), "5% of the run")
    if facts.teacher_size and not on_gpu and facts.side <= _TEACHER_SIZE < facts.teacher_size:
        small_size = facts.teachers_nearest_size(_TEACHER_SIZE)
        if small_size < facts.teacher_size:
            choose("teacher_size", small_size, "enough for images this small, and a quarter of the time")
    choose("cos", True, "as in MoCo v2 and v3")
    if small or pretrained:
        choose("blur", False, "blur would leave little of a small view" if small else "mild views suit trained weights")
    else:
        choose("blur", True, "as in MoCo v2")

    situation = Situation(
        facts=facts,
        batch_size=batch,
        steps=steps,
        small_views=small,
        is_short=_is_short(size, facts),
        is_vit=is_vit,
        pretrained=pretrained,
        taught=bool(fixed.get("teacher")),
    )
    sgd_lr = method.auto(choose, situation)
    optimizer = fixed.get("optimizer") or chosen["optimizer"].value
    lr, decay, why_decay = _lr_and_decay(optimizer, sgd_lr, situation)
    why = "for a batch of 256, and scaled to this one"
    if not method.scales_lr:
        lr, why = lr * (batch / 256), "in proportion to the batch"
    if pretrained and optimizer == "adamw" and not is_vit:
        lr, why = _GENTLE_LR * (256 / batch if method.scales_lr else 1), "gentle, for pretrained weights"
        if not situation.taught and (steps > _UNTAUGHT_STEPS or "time" in fixed):
            share = 1 if "time" in fixed else min(1, (steps / _UNTAUGHT_STEPS - 1) / 2)
            choose("anchor", float(round(_ANCHOR * share)), "without a teacher, a long run drifts from what they knew")
    elif pretrained:
        lr, why = lr / 10, f"{why}; a tenth, for pretrained weights"
    choose("lr", lr, why)
    choose("weight_decay", decay, why_decay)
    return chosen


def _choose_network(choose: Choose, facts: Facts, is_vit: bool) -> int:
    """Returns the size of the views."""
    on_gpu, side = facts.device == "cuda", facts.side
    largest = 224 if on_gpu else 64
    why_size = f"images are about {side} px; at most {largest} on {facts.device}"
    size = max(16, min(side, largest) // 4 * 4)
    if facts.weights_size:  # their strides leave too little of a tiny view
        size = min(facts.weights_size, max(side // 4 * 4, 128 if on_gpu else 64))
        why_size = f"images are about {side} px, and the weights were trained on {facts.weights_size}"
    if (accepted := facts.nearest_size(size)) != size:
        size, why_size = accepted, f"{why_size}; the nearest that the backbone takes"
    size = int(choose("image_size", size, why_size))
    if size <= 64 and on_gpu and not facts.weights_size:
        stem = choose("stem", "small", "small views need the resolution")
    else:
        stem = choose("stem", "standard", "it is 16 times cheaper")
    if is_vit and size % (patch := VIT_PATCHES[stem]):
        size = choose("image_size", size + -size % patch, f"{why_size}; in whole patches of {patch} px")
    if choose("fit", SQUASH, "so that no part of an image is lost") in (PAD, SQUASH):
        choose("centre_crop", 1.0, "nothing is cropped")
    elif side <= 64:
        choose("centre_crop", 1.0, "tiny images have no margin")
    else:
        choose("centre_crop", 0.875, "photos have a margin")
    if on_gpu or size > 32:
        big = on_gpu and facts.images >= 100_000
        choose("arch", "resnet50" if big else "resnet18", f"{facts.images:,} images on {facts.device}")
    else:
        choose("arch", "convnet", "the most that a CPU can train well on tiny images")
    if not facts.weights_size:  # weights that don't say how they were fed were most likely fed as on ImageNet
        choose("mean", facts.mean, "measured on a sample")
        choose("std", facts.std, "measured on a sample")
    return size


def _is_short(size: int, facts: Facts) -> bool:
    """The fast recipe's lead is known only for the few steps on small views that a CPU can afford."""
    return size <= 64 and facts.device != "cuda"


def _lr_and_decay(optimizer: str, sgd_lr: float, situation: Situation) -> tuple[float, float, str]:
    """The learning rate for a batch of 256, the weight decay, and the decay's reason."""
    if optimizer not in ("adamw", "muon"):
        return sgd_lr, 5e-4 if situation.facts.images < 100_000 else 1e-4, "more for fewer than 100,000 images"
    if situation.is_vit:
        return 1.5e-4, 0.1, "as in mocov3-vit-small"
    return 0.01 if optimizer == "muon" else 0.004, 0.05, "as in cifar10-fast"
