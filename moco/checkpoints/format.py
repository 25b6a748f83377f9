"""The checkpoint format: the one place that knows key names and versions, ours and those of other programs."""

import io
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from common.errors import UsageError
from moco.config import released
from moco.config.options import VIT_WIDTHS
from moco.config.resolve import Stored
from moco.models.backbones import NAMES, Architecture, Headed
from moco.models.bands import widened
from moco.models.heads import HEAD_NAMES, head_name, without_head
from moco.models.vit import resized_positions

FORMAT_VERSION = 1
PRETRAIN, LINCLS, WEIGHTS = "pretrain", "lincls", "weights"
KINDS = {PRETRAIN: "a pretraining checkpoint", LINCLS: "a linear probe's checkpoint", WEIGHTS: "bare weights"}

_WRAPPER = "module."  # DistributedDataParallel's, which the reference's files all have
_PRETRAINED_ENCODERS = ("encoder_q", "base_encoder")
_FIRST_METRICS = {PRETRAIN: ["loss", "contrastive_top1"], LINCLS: ["loss", "train_top1"]}  # before they were stored

Weights = dict[str, Tensor]


class DataRecord(NamedTuple):
    fingerprint: str
    images: int
    classes: list[str]


class Lineage(NamedTuple):
    """What a run was made from."""

    data: DataRecord
    weights: str | None  # the digest of the checkpoint that its backbone began from
    resumed_from: str | None  # and of the one that --resume named
    origins: Mapping[str, str]  # of its settings


class Sweep(NamedTuple):
    """A probe's heads for all learning rates, before any standardising is folded in."""

    optimizer: dict[str, Any] | None
    heads: list[Tensor]


class Trained(NamedTuple):
    """A task's part of a checkpoint."""

    model: Mapping[str, Tensor]
    optimizer: dict[str, Any]
    scaler: dict[str, Any]
    encoder: str = ""  # the part of the model that is the trained network, if not all of it
    extra: Mapping[str, Tensor] = {}  # a method's, under names of its own
    best_top1: float | None = None
    sweep: Sweep | None = None


def serialise(
    kind: str, settings: Mapping[str, Any], lineage: Lineage, trained: Trained, *, epoch: int, state: Mapping[str, Any]
) -> memoryview:
    """`state` says how far the run is: the fields of `engine.run.State`."""
    content = {
        **trained.extra,
        "format_version": FORMAT_VERSION,
        "kind": kind,
        "arch": settings["arch"],
        "epoch": epoch,
        "state_dict": {_WRAPPER + name: tensor for name, tensor in trained.model.items()},
        "encoder": trained.encoder,
        "optimizer": trained.optimizer,
        "scaler": trained.scaler,
        "settings": settings,
        "origins": {name: str(origin) for name, origin in lineage.origins.items()},
        "step": state["step"],
        "restarts": state["restarts"],
        "progress": {name: value for name, value in state.items() if name not in ("step", "restarts")},
        "data": lineage.data._asdict(),
        "weights": lineage.weights,
        "resumed_from": lineage.resumed_from,
    }
    if trained.best_top1 is not None:
        content["best_acc1"] = torch.tensor(trained.best_top1)
    if trained.sweep is not None:
        content["sweep"] = trained.sweep._asdict()
    buffer = io.BytesIO()
    torch.save(_portable(content), buffer)
    return buffer.getbuffer()


def _portable(value: Any) -> Any:
    """On the CPU and in standard memory order, so that any machine and any older program can load it."""
    if isinstance(value, Tensor):
        return value.detach().cpu().contiguous()
    if isinstance(value, Mapping):
        return {key: _portable(item) for key, item in value.items()}
    return [_portable(item) for item in value] if isinstance(value, list | tuple) else value


@dataclass(frozen=True)
class Checkpoint:
    """A file of ours, or of another program. What only ours have, such as `lineage`, says so."""

    path: Path
    _content: dict[str, Any]
    _weights: Weights  # without the wrapper's prefix
    digest: str

    @classmethod
    def of(cls, path: Path, content: Any, digest: str) -> "Checkpoint":
        weights = content
        if isinstance(content, Mapping):
            if (version := content.get("format_version", 0)) > FORMAT_VERSION:
                raise UsageError(
                    f"{path} has checkpoint format {version}; this release reads up to {FORMAT_VERSION}: upgrade"
                )
            weights = content.get("state_dict", content.get("model", content))
        if not (
            isinstance(weights, Mapping) and weights and all(isinstance(value, Tensor) for value in weights.values())
        ):
            raise UsageError(f"{path} is a PyTorch file, but holds no model weights")
        bare = {re.sub(r"^(module\.|_orig_mod\.)+", "", name): tensor for name, tensor in weights.items()}
        return cls(path, {} if weights is content else dict(content), bare, digest)

    @classmethod
    def of_public(cls, name: str, weights: Weights, digest: str, settings: Mapping[str, Any]) -> "Checkpoint":
        return cls(Path(name), {"settings": settings}, weights, digest)

    @property
    def is_ours(self) -> bool:
        return "format_version" in self._content

    @property
    def kind(self) -> str:
        if self.is_ours:
            return str(self._content["kind"])
        if any(name.partition(".")[0] in _PRETRAINED_ENCODERS for name in self._weights):
            return PRETRAIN
        return LINCLS if "best_acc1" in self._content else WEIGHTS

    @property
    def step(self) -> int:
        return int(self._content.get("step", 0))

    @property
    def unfinished(self) -> str:
        """How far it is, if it is one of our pretraining runs and has not reached its end."""
        if not self.is_ours or self.kind != PRETRAIN:
            return ""
        if steps := self.settings.get("steps"):
            return f"it was saved at step {self.step:,} of {steps:,}" if self.step < steps else ""
        done, epochs = self._content["epoch"], self.settings["epochs"]
        return f"it was saved after {done} of {epochs} epochs" if done < epochs else ""

    def state(self, steps_per_epoch: int) -> dict[str, Any]:
        """As `serialise` took it. Another program's file knows only its epoch, and a probe's its best accuracy."""
        content = self._content
        if self.is_ours:
            first = {"metric_names": _FIRST_METRICS[self.kind]}
            return first | content["progress"] | {"step": content["step"], "restarts": content["restarts"]}
        results = {"best_top1": float(content["best_acc1"])} if "best_acc1" in content else {}
        return {"step": int(content.get("epoch", 0)) * steps_per_epoch, "results": results}

    @property
    def lineage(self) -> Lineage:
        """Ours only."""
        content = self._content
        return Lineage(
            DataRecord(**content["data"]), content["weights"], content["resumed_from"], content.get("origins", {})
        )

    @property
    def stored(self) -> Stored:
        return Stored(self.path, self.settings, self.is_ours, self._content.get("origins", {}))

    @property
    def optimizer(self) -> dict[str, Any] | None:
        return self._content.get("optimizer")

    @property
    def scaler(self) -> dict[str, Any] | None:
        return self._content.get("scaler")

    def extra(self, name: str) -> Tensor | None:
        return self._content.get(name)

    @property
    def sweep(self) -> Sweep:
        """A probe's. One that trained a single head has no more than the reference's keys."""
        if "sweep" in self._content:
            return Sweep(**self._content["sweep"])
        return Sweep(self.optimizer, self.head)

    @property
    def head(self) -> list[Tensor]:
        """A probe's weight and bias."""
        name = next(name for name in HEAD_NAMES if f"{name}.bias" in self._weights)
        return [self._weights[f"{name}.weight"], self._weights[f"{name}.bias"]]

    @cached_property
    def encoder(self) -> Weights:
        """The query encoder, or the one network that the file holds, with its head."""
        for part in filter(None, (self._content.get("encoder"), *_PRETRAINED_ENCODERS, "backbone")):
            prefix = f"{part}."
            if found := {k.removeprefix(prefix): v for k, v in self._weights.items() if k.startswith(prefix)}:
                return found
        return self._weights

    @cached_property
    def settings(self) -> dict[str, Any]:
        """All of a run's settings if we wrote the file, or else those that its contents give away."""
        if "settings" in self._content:
            return (released.RULES if self.is_ours else {}) | dict(self._content["settings"])
        found: dict[str, Any] = {}
        stem = self.encoder.get("conv1.weight", self.encoder.get("patch_embed.proj.weight"))
        if stem is not None:
            found["stem"] = "small" if stem.shape[-1] < 7 else "standard"
        if stem is not None and "pos_embed" in self.encoder:
            found["image_size"] = stem.shape[-1] * math.isqrt(self.encoder["pos_embed"].shape[1] - 1)
        if arch := self._content.get("arch") or self._recognise(found):
            found["arch"] = arch
        if "queue" in self._weights:
            found["moco_dim"], found["moco_k"] = self._weights["queue"].shape
            found["mlp"] = "fc.0.weight" in self.encoder
        if "predictor.0.weight" in self._weights:
            found["method"] = "v3"
            found["moco_mlp_dim"], found["moco_dim"] = self._weights["predictor.0.weight"].shape
        return found

    def _recognise(self, known: Mapping[str, Any]) -> str | None:
        shapes = {name: tensor.shape for name, tensor in self.encoder.items()}
        telltale = {"regnet": "stem.0.weight", "shuffl": "conv5.0.weight", "convne": "features.0.weight"}
        for arch in NAMES:
            if ("cls_token" if arch in VIT_WIDTHS else telltale.get(arch[:6], "conv1.weight")) not in shapes:
                continue
            with torch.device("cpu" if arch.startswith("regnet") else "meta"):  # RegNet computes its widths in tensors
                backbone = without_head(Architecture(arch, **known).build(1))
            if not any(_compare(backbone.state_dict(), self._backbone())):
                return arch
        return None

    def _backbone(self) -> Weights:
        return {name: value for name, value in self.encoder.items() if name.partition(".")[0] not in HEAD_NAMES}

    def load_backbone(self, network: nn.Module, arch: str) -> int:
        """Load every weight of the network but its head's, or none. Returns how many tensors that was."""
        backbone, weights = without_head(network), self._backbone()
        if isinstance(network, Headed) and not all(name.startswith("body.") for name in weights):
            backbone, weights = network.body, dict(self.encoder)  # the body's own state dict
            if weights.keys() - backbone.state_dict().keys():
                weights = self._backbone()
        wanted = backbone.state_dict()
        if "pos_embed" in weights and "pos_embed" in wanted and head_name(network) == "head":
            weights["pos_embed"] = resized_positions(weights["pos_embed"], math.isqrt(wanted["pos_embed"].shape[1] - 1))
        for name in weights.keys() & wanted.keys():
            if weights[name].ndim == wanted[name].ndim == 4 and weights[name].shape[1] == 3 != wanted[name].shape[1]:
                weights[name] = widened(weights[name], wanted[name].shape[1])
        self._load(backbone, weights, f"-a {arch}")
        return len(weights)

    def load_model(self, model: nn.Module) -> None:
        self._load(model, self._weights, "the model that these settings describe")

    def _load(self, module: nn.Module, weights: Weights, target: str) -> None:
        missing, surplus, reshaped = _compare(module.state_dict(), weights)
        faults = [
            f"{len(names)} {fault}, such as {names[0]}"
            for names, fault in ((missing, "missing"), (surplus, "left over"), (reshaped, "of another shape"))
            if names
        ]
        if faults:
            holds = f"; it holds {self.settings['arch']}" if "arch" in self.settings else ""
            raise UsageError(f"{self.path} does not fit {target}{holds} (weights: {'; '.join(faults)})")
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise UsageError(f"{self.path} holds weights that are NaN or infinite")
        module.load_state_dict(weights, strict=False)


def _compare(wanted: Mapping[str, Tensor], given: Mapping[str, Tensor]) -> tuple[list[str], list[str], list[str]]:
    """Missing, surplus and reshaped names. Old files lack BatchNorm's step counters, which nothing reads."""
    missing = [name for name in wanted if name not in given and not name.endswith("num_batches_tracked")]
    reshaped = [name for name in wanted if name in given and given[name].shape != wanted[name].shape]
    return missing, [name for name in given if name not in wanted], reshaped
