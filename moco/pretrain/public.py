"""--config adapt's choice of public weights. All are under the Apache 2.0 licence, or torchvision's BSD."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from common import dist
from common.log import log_row
from common.options import Given, flag, specs_of
from moco.checkpoints import files, migration
from moco.checkpoints.format import Checkpoint
from moco.checkpoints.libraries import TORCHVISION
from moco.checkpoints.named import RANDOM
from moco.config.spec import EncoderSpec
from moco.engine.request import Request
from moco.methods.table import METHOD_OPTIONS, RefineOptions
from moco.models.backbones import NAMES, TIMM
from moco.models.halves import is_vit

# A run is found by its weights, so another choice here would leave stopped runs behind.
_STUDENTS = {f"resnet{depth}": f"timm/resnet{depth}.a1_in1k" for depth in (18, 34, 50, 101, 152)} | {
    "vit_small": "timm/vit_small_patch16_224.augreg_in21k_ft_in1k",
    "vit_base": "timm/vit_base_patch16_224.augreg2_in21k_ft_in1k",
    "convnet": RANDOM,
}
_REFINE = "refine"
OFFLINE = "Offline, use --config auto, which downloads nothing, or name a local folder with --init-from"


def adapting(bare: Request, loaded: Callable[[Given], Request], *, has_own_method: bool) -> Request:
    """A ViT is refined. Whatever asks for another network, a teacher or another method is distilled into."""
    given, settings = bare.given, bare.given.settings
    of_other_methods = specs_of(*METHOD_OPTIONS).keys() - specs_of(RefineOptions).keys()
    may_refine = not (
        has_own_method or bare.own_transform or settings.keys() & of_other_methods or settings.get("teacher")
    )
    may_refine &= "init_from" in settings or "arch" not in settings
    if settings.get("method") == _REFINE or (may_refine and "method" not in settings):
        if "method" not in settings and (earlier := _run_that_distils(bare, loaded)):
            return earlier
        request = loaded(_with_chosen(given, {"init_from": _dinov2()}))
        if "method" in settings or (request.weights and is_vit(EncoderSpec.of(request.stated))):
            return replace(request, given=request.given.with_implied(method=_REFINE))
    given = _for_distilling(given)
    return loaded(
        given if given.settings["teacher"] in ("", "none") or has_own_method else given.with_recipe({"method": "adapt"})
    )


def _run_that_distils(bare: Request, loaded: Callable[[Given], Request]) -> Request | None:
    """The request for one that this command began under an earlier default."""

    def began_so(folder: Path) -> Checkpoint | None:
        run = files.peek(folder)
        return run if run and migration.distilled_by_default(run.settings, run.origins) else None

    if not dist.from_rank_zero(lambda: any(map(began_so, bare.known_folders())), "to look for the run"):
        return None
    request = loaded(_for_distilling(bare.given))
    folder = request.folder()
    if dist.from_rank_zero(lambda: bool((run := began_so(folder)) and not request.unlike(run)), "to look for the run"):
        log_row("adapt", f"{folder} was begun with a teacher, and keeps it; a new --output-dir starts from DINOv2")
        return request
    return None


def _dinov2() -> tuple[str, str]:
    device = dist.device().type
    return f"facebook/dinov2-{'base' if device == 'cuda' else 'small'}", f"the best that a {device} runs quickly"


def _for_distilling(given: Given) -> Given:
    settings, on_gpu = given.settings, dist.device().type == "cuda"
    arch = settings.get("arch", "resnet50" if on_gpu else "resnet18")
    student = _STUDENTS.get(arch) or (
        TORCHVISION + arch if arch in NAMES else arch if arch.startswith(TIMM) else RANDOM
    )
    return _with_chosen(given, {"init_from": (student, f"public weights for {arch}"), "teacher": _dinov2()})


def _with_chosen(given: Given, choices: dict[str, tuple[str, str]]) -> Given:
    choices = {name: choice for name, choice in choices.items() if name not in given.settings}
    for name, (weights, reason) in choices.items():
        note = f"there are no {reason}" if weights == RANDOM else f"{reason}; downloaded on first use"
        log_row("adapt", f"{flag(name)} {weights}: {note}")
    return given.with_recipe({name: weights for name, (weights, _) in choices.items()})
