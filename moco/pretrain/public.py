"""--config adapt's choice of public weights. All are under the Apache 2.0 licence, or torchvision's BSD."""

from common import dist
from common.log import log_row
from common.options import Given, flag
from moco.checkpoints.libraries import TORCHVISION
from moco.checkpoints.named import RANDOM
from moco.models.backbones import NAMES, TIMM

# A run is found by its weights, so another choice here would leave stopped runs behind.
_STUDENTS = {f"resnet{depth}": f"timm/resnet{depth}.a1_in1k" for depth in (18, 34, 50, 101, 152)} | {
    "vit_small": "timm/vit_small_patch16_224.augreg_in21k_ft_in1k",
    "vit_base": "timm/vit_base_patch16_224.augreg2_in21k_ft_in1k",
    "convnet": RANDOM,
}
OFFLINE = "Offline, use --config auto, which downloads nothing, or name a local folder with --init-from and --teacher"


def with_public_weights(given: Given) -> Given:
    settings, on_gpu = given.settings, dist.device().type == "cuda"
    arch = settings.get("arch", "resnet50" if on_gpu else "resnet18")
    student = _STUDENTS.get(arch) or (
        TORCHVISION + arch if arch in NAMES else arch if arch.startswith(TIMM) else RANDOM
    )
    choices = {
        "init_from": (student, f"public weights for {arch}"),
        "teacher": (
            f"facebook/dinov2-{'base' if on_gpu else 'small'}",
            f"the best that a {dist.device().type} runs quickly",
        ),
    }
    choices = {name: choice for name, choice in choices.items() if name not in settings}
    for name, (weights, reason) in choices.items():
        note = f"there are no {reason}" if weights == RANDOM else f"{reason}; downloaded on first use"
        log_row("adapt", f"{flag(name)} {weights}: {note}")
    return given.with_recipe({name: weights for name, (weights, _) in choices.items()})
