"""The checkpoint format: the one place that knows key names and versions, ours and those of other programs."""

import io
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from common.errors import UsageError
from common.options import flag
from moco.checkpoints import foreign, statements
from moco.checkpoints.foreign import Weights
from moco.config import released
from moco.config.options import InputOptions
from moco.config.resolve import Stored
from moco.models.backbones import VIT_HEADS, Headed
from moco.models.bands import widened
from moco.models.heads import HEAD_NAMES, head_name, without_head
from moco.models.vit import resized_positions
from moco.samples.copies import HASH, Hashes

FORMAT_VERSION = 1
PRETRAIN, LINCLS, WEIGHTS = "pretrain", "lincls", "weights"
KINDS = {PRETRAIN: "a pretraining checkpoint", LINCLS: "a linear probe's checkpoint", WEIGHTS: "bare weights"}

_WRAPPER = "module."  # DistributedDataParallel's, which the reference's files all have
_PRETRAINED_ENCODERS = ("encoder_q", "base_encoder")
_FIRST_METRICS = {PRETRAIN: ["loss", "contrastive_top1"], LINCLS: ["loss", "train_top1"]}  # before they were stored
# moco-v3's --resume can't load an empty one.
_FRESH_SCALER = {
    "scale": 65536.0,
    "growth_factor": 2.0,
    "backoff_factor": 0.5,
    "growth_interval": 2000,
    "_growth_tracker": 0,
}
_BUILT_IN = ("arch", "stem", "vit_heads", "vit_patch", "stem_padding")


class DataRecord(NamedTuple):
    fingerprint: str
    images: int
    classes: list[str]


class Taught(NamedTuple):
    """The images whose labels a network has seen."""

    hashes: Hashes
    groups: list[str]

    def stored(self) -> dict[str, Any]:
        return {"hashes": torch.from_numpy(self.hashes.view(np.uint8).copy()), "groups": self.groups}


NOTHING = Taught(np.empty(0, HASH), [])


class Lineage(NamedTuple):
    """What a run was made from."""

    data: DataRecord
    weights: str | None  # the digest of the checkpoint that its backbone began from
    resumed_from: str | None  # and of the one that --resume named
    origins: Mapping[str, str]  # of its settings
    fine_tuning: Taught | None = None  # of the weights that it began from or learned from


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
    taught: Taught | None = None
    sharpness: float | None = None  # the factor that calibrates a probe's logits
    has_tags: bool = False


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
        "scaler": trained.scaler or _FRESH_SCALER,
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
    if trained.taught is not None:
        content |= {"taught": trained.taught.stored(), "sharpness": trained.sharpness, "has_tags": trained.has_tags}
    if lineage.fine_tuning is not None:
        content["fine_tuning"] = lineage.fine_tuning.stored()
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
    _values: dict[str, Any] | None = None  # of another program's file: all that it holds, by dotted path
    _known: Mapping[str, Any] | None = None  # settings that came with the weights
    _key: str = ""  # --weights-key

    @classmethod
    def of(cls, path: Path, content: Any, digest: str, known: Mapping[str, Any] | None = None) -> "Checkpoint":
        top = dict(content) if isinstance(content, Mapping) else {}
        if isinstance(version := top.get("format_version"), int) and version > FORMAT_VERSION:
            raise UsageError(
                f"{path} has checkpoint format {version}; this release reads up to {FORMAT_VERSION}: upgrade"
            )
        if not (isinstance(version, int) and "settings" in top and top.get("kind") in KINDS):
            top.pop("format_version", None)
        values = None if "format_version" in top else foreign.flattened(content)
        state = top.get("state_dict", top.get("model", content))
        weights = {name: value for name, value in foreign.flattened(state).items() if isinstance(value, Tensor)}
        if top.get("format_version") == 1:  # adapt's head for the teacher
            weights = {re.sub(r"^pupil\.", "student_head.", name): value for name, value in weights.items()}
        if not weights and not any(isinstance(value, Tensor) for value in (values or {}).values()):
            raise UsageError(f"{path} is a PyTorch file, but holds no model weights")
        return cls(path, {} if state is content else top, weights, digest, values, known)

    @classmethod
    def of_public(cls, name: str, weights: Weights, digest: str, settings: Mapping[str, Any]) -> "Checkpoint":
        return cls(Path(name), {}, weights, digest, _known=settings)

    def with_key(self, key: str) -> "Checkpoint":
        return replace(self, _key=key)

    def forget_tensors(self) -> None:
        """Its settings and its lineage stay."""
        _ = self.settings, self.kind
        extras = [name for name, value in self._content.items() if isinstance(value, Tensor)]
        for name in ("state_dict", "optimizer", "sweep", *extras):
            self._content.pop(name, None)
        for held in (self._weights, self._values or {}):
            held.clear()
        for name in ("encoder", "_found"):
            vars(self).pop(name, None)

    @property
    def is_ours(self) -> bool:
        return "format_version" in self._content

    @cached_property
    def kind(self) -> str:
        if self.is_ours:
            return str(self._content["kind"])
        if any(name.partition(".")[0] in _PRETRAINED_ENCODERS for name in self._weights):
            return PRETRAIN
        return LINCLS if "best_acc1" in self._content else WEIGHTS

    @property
    def has_v3_keys(self) -> bool:
        return any(name.startswith("base_encoder.") for name in self._weights)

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
        began = content["weights"], content["resumed_from"]
        return Lineage(DataRecord(**content["data"]), *began, content.get("origins", {}), self._record("fine_tuning"))

    @property
    def stored(self) -> Stored:
        return Stored(self.path, self.settings, self.is_ours, self._content.get("origins", {}))

    @property
    def optimizer(self) -> dict[str, Any] | None:
        return self._content.get("optimizer")

    @property
    def last_lr(self) -> float | None:
        return float(self.optimizer["param_groups"][0]["lr"]) if self.optimizer else None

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
    def taught(self) -> Taught | None:
        """A probe's, unless the first release or another program wrote it."""
        return self._record("taught")

    @property
    def backbone_taught(self) -> Taught | None:
        """None unless it comes from a fine-tuning of ours. NOTHING if the images were not recorded, as in an export."""
        if self.settings.get("finetune"):
            return self.taught or NOTHING
        return self._record("fine_tuning")

    def _record(self, name: str) -> Taught | None:
        if not self.is_ours or (record := self._content.get(name)) is None:
            return None
        return Taught(record["hashes"].numpy().view(HASH), record["groups"])

    @property
    def sharpness(self) -> float | None:
        return self._content.get("sharpness") if self.is_ours else None

    @property
    def has_tags(self) -> bool:
        return self.is_ours and bool(self._content.get("has_tags"))

    def class_names(self, otherwise: Sequence[str]) -> list[str]:
        """A probe's. Another program does not store them."""
        return list(self.lineage.data.classes if self.is_ours else otherwise)

    @property
    def head(self) -> list[Tensor]:
        """A probe's weight and bias."""
        name = next(name for name in HEAD_NAMES if f"{name}.bias" in self._weights)
        return [self._weights[f"{name}.weight"], self._weights[f"{name}.bias"]]

    @cached_property
    def _found(self) -> list[foreign.Found]:
        """The backbones that it holds, where nothing else says what it holds. The first is the one that is used."""
        if not self._key and (self.is_ours or self._known):
            return []
        tensors = {name: value for name, value in (self._values or self._weights).items() if isinstance(value, Tensor)}
        found = foreign.backbones(tensors)
        chosen = [foreign.choose(found, self._key, self.path)] if found else []
        return chosen + [other for other in found if other is not chosen[0]]

    @cached_property
    def encoder(self) -> Weights:
        """The query encoder, or the one network that the file holds. It may have its head."""
        if self._found:
            return self._found[0].weights
        if self._key:  # of a network that is not one of ours, but that -a names
            values = {n: value for n, value in (self._values or {}).items() if isinstance(value, Tensor)}
            if found := foreign.under(self._weights, self._key) or foreign.under(values, self._key):
                return found
            raise UsageError(f"--weights-key {self._key}: {self.path} has no tensors there")
        parts = filter(None, (self._content.get("encoder") if self.is_ours else "", *_PRETRAINED_ENCODERS, "backbone"))
        return next(filter(None, (foreign.under(self._weights, part) for part in parts)), self._weights)

    @property
    def account(self) -> str:
        """Which backbone is used, where there was a choice."""
        if len(self._found) < 2:
            return ""
        others = ", ".join(other.key for other in self._found[1:])
        return f"{self._found[0].key} of {self.path.name}; --weights-key would take another: {others}"

    @property
    def assumed(self) -> dict[str, tuple[int, str]]:
        """Settings that no shape shows: each one's value, with a doubt unless the file proves it."""
        if not self._found or self.is_ours or self._known:
            return {}
        return foreign.unseen_settings(self._found[0], self._values or {})

    def doubts(self, given: Mapping[str, Any]) -> list[str]:
        """What may be wrong in how another program's weights are read, unless the `given` settings have settled it."""
        if not self._found or self.is_ours or self._known:
            return []
        open_ones = {name: doubt for name, (_, doubt) in self.assumed.items() if doubt and name not in given}
        doubts = [f"{doubt}; {flag(name)} settles it" for name, doubt in open_ones.items()]
        return [*doubts, *statements.contradictions(self.settings, self._values or {}, given)]

    @cached_property
    def settings(self) -> dict[str, Any]:
        """All of a run's settings if we wrote the file, or else those that its contents give away."""
        if self.is_ours:
            return released.RULES | dict(self._content["settings"])
        if self._known:
            return dict(self._known)
        found = dict(self._found[0].settings) if self._found else {}
        found |= {name: value for name, (value, _) in self.assumed.items() if (name, value) != ("stem_padding", 1)}
        if not found and (arch := statements.arch(self._values or {})):
            found["arch"] = arch
        if self.kind == PRETRAIN and "queue" in self._weights:
            found |= dict(zip(("moco_dim", "moco_k"), self._weights["queue"].shape, strict=False))
            found["mlp"] = "encoder_q.fc.0.weight" in self._weights
        if self.has_v3_keys and "predictor.0.weight" in self._weights:
            found["method"] = "v3"
            found["moco_mlp_dim"], found["moco_dim"] = self._weights["predictor.0.weight"].shape
        return found

    def _backbone(self) -> Weights:
        return {name: value for name, value in self.encoder.items() if name.partition(".")[0] not in HEAD_NAMES}

    def load_backbone(self, network: nn.Module, options: InputOptions) -> int:
        """Load every weight of the network but its head's, or none. Returns how many tensors that was."""
        self._check_built_alike(options)
        backbone, weights = without_head(network), self._backbone()
        if isinstance(network, Headed) and not all(name.startswith("body.") for name in weights):
            backbone, weights = network.body, self._of_a_body(network.body)
        wanted = backbone.state_dict()
        is_our_vit = head_name(network) == "head" and "pos_embed" in weights.keys() & wanted.keys()
        if is_our_vit and self.settings.get("image_size"):
            weights["pos_embed"] = resized_positions(weights["pos_embed"], math.isqrt(wanted["pos_embed"].shape[1] - 1))
        for name in weights.keys() & wanted.keys():
            if weights[name].ndim == wanted[name].ndim == 4 and weights[name].shape[1] == 3 != wanted[name].shape[1]:
                weights[name] = widened(weights[name], wanted[name].shape[1])
        self._load(backbone, weights, f"-a {options.arch}")
        return len(weights)

    def _of_a_body(self, body: nn.Module) -> Weights:
        """Of a network that -a names, or that the user has built: wherever its tensors fit."""
        shapes = {name: tensor.shape for name, tensor in body.state_dict().items()}
        tensors = {name: value for name, value in (self._values or {}).items() if isinstance(value, Tensor)}
        first, found = next(iter(shapes), ""), []
        for key in [name.removesuffix(first).removesuffix(".") for name in tensors if f".{name}".endswith(f".{first}")]:
            if (weights := foreign.fitting(foreign.under(tensors, key), shapes)) is not None:
                found.append(foreign.Found(key, weights, {}))
        if found:
            return foreign.choose(found, self._key, self.path).weights
        return self._backbone() if self.encoder.keys() - shapes.keys() else dict(self.encoder)

    def load_model(self, model: nn.Module, options: InputOptions) -> None:
        self._check_built_alike(options)
        self._load(model, self._weights, "the model that these settings describe")

    def _check_built_alike(self, options: InputOptions) -> None:
        """Other heads or another stride would load without a word, and give other features."""
        usual = {"vit_heads": VIT_HEADS, "stem_padding": 1}
        for name in _BUILT_IN if self.is_ours or "pixel_rules" in (self._known or {}) else ():
            its, asked = (value or usual.get(name) for value in (self.settings.get(name), getattr(options, name)))
            if its != asked:
                spelling = "-a" if name == "arch" else flag(name)
                raise UsageError(f"{self.path} does not fit {spelling} {asked}; it holds {its}: leave that flag out")

    def _load(self, module: nn.Module, weights: Weights, target: str) -> None:
        missing, surplus, reshaped = _compare(module.state_dict(), weights)
        faults = [
            f"{len(names)} {fault}, such as {names[0]}"
            for names, fault in ((missing, "missing"), (surplus, "left over"), (reshaped, "of another shape"))
            if names
        ]
        if faults:
            other = ", or any network that is built in: name its own with -a timm/NAME"
            holds = f"; it holds {self.settings['arch']}" if "arch" in self.settings else other
            raise UsageError(f"{self.path} does not fit {target}{holds} (weights: {'; '.join(faults)})")
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise UsageError(f"{self.path} holds weights that are NaN or infinite")
        module.load_state_dict(weights, strict=False)


def _compare(wanted: Mapping[str, Tensor], given: Mapping[str, Tensor]) -> tuple[list[str], list[str], list[str]]:
    """Missing, surplus and reshaped names. Old files lack BatchNorm's step counters, which nothing reads."""
    missing = [name for name in wanted if name not in given and not name.endswith("num_batches_tracked")]
    reshaped = [name for name in wanted if name in given and given[name].shape != wanted[name].shape]
    return missing, [name for name in given if name not in wanted], reshaped
