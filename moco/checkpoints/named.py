"""Weights by name: a checkpoint of any kind, a run folder, public weights, or none at all."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from common import dist
from common.errors import UsageError
from moco.checkpoints import files, libraries
from moco.checkpoints.format import PRETRAIN, Checkpoint
from moco.checkpoints.importers import weights_in
from moco.checkpoints.libraries import TORCHVISION
from moco.checkpoints.weights import Weights
from moco.config.options import refuse_idle
from moco.models.backbones import TIMM

RANDOM = "random"
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(?<!\.tar)(?<!\.pth)(?<!\.pt)(?<!\.safetensors)")  # OWNER/MODEL


class DownloadError(UsageError):
    """Public weights that can't be had."""


def load_weights(location: str, given: Mapping[str, Any] | None = None) -> Weights | None:
    """None for a random backbone. Only rank 0 reads or downloads, so the nodes need no shared file system.

    `given` are the settings that the user gave for these weights.
    """
    weights = dist.from_rank_zero(lambda: _load(location, given or {}), "to read the weights")
    return replace(weights, metric=None) if weights and not (given or {}).get("metric", True) else weights


def _load(location: str, given: Mapping[str, Any]) -> Weights | None:
    path = Path(location).expanduser()
    if not path.exists() and (location == RANDOM or location.startswith((TORCHVISION, TIMM))):
        refuse_idle(given, {"weights_key": f"with {location}"})
    if location == RANDOM and not path.exists():
        return None
    try:
        if not path.exists() and location.startswith(TORCHVISION):
            return libraries.from_torchvision(location)
        if (path / "config.json").is_file() and not files.is_run_folder(path):
            return libraries.from_folder(Path(os.path.abspath(path)), is_fed="fit" in given)
        is_timms = not path.exists() and location.startswith(TIMM)
        if is_timms or (_HUB_NAME.fullmatch(location) and not path.parent.exists()):
            if not is_timms and find_spec("transformers") is None:  # it may as well be a mistyped path
                raise UsageError(f"no such checkpoint: {location}; a Hugging Face model needs pip install '.[adapt]'")
            return libraries.from_hub(location, is_fed="fit" in given)
    except (UsageError, MemoryError):
        raise
    except Exception as error:  # each library has types of its own
        raise DownloadError(f"can't get {location}: {_reason(error)}") from None
    file = files.load(location)
    if isinstance(file.content, Checkpoint) and file.content.kind == PRETRAIN:
        _warn_if_unfinished(file.content)
    return weights_in(file, given)


def _reason(error: Exception) -> str:
    text = str(error).strip() or type(error).__name__
    if re.search(r"\b(401|403) Client Error|gated repo", text):
        return "it is gated or private, or has another name. Accept its terms on the Hub, and log in with hf auth login"
    return text.splitlines()[0]


def _warn_if_unfinished(run: Checkpoint) -> None:
    steps, epochs = run.settings.get("steps"), run.settings["epochs"]
    if steps is not None and run.step >= steps > run.state.get("closed_step", steps):
        dist.rank_zero_warn(f"{run.path} is unfinished: it was saved before its last stage")
    elif steps and run.step < steps:
        dist.rank_zero_warn(f"{run.path} is unfinished: it was saved at step {run.step:,} of {steps:,}")
    elif steps is None and run.epoch < epochs:
        dist.rank_zero_warn(f"{run.path} is unfinished: it was saved after {run.epoch} of {epochs} epochs")
