"""Our checkpoint: a run's state, with the reference's keys among its own."""

import io
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from moco.checkpoints.migration import FORMAT_VERSION
from moco.config.spec import EncoderSpec
from moco.models.metric import Metric
from moco.samples.copies import HASH
from moco.samples.seen import NOTHING, Seen
from moco.samples.table import Samples

PRETRAIN, LINCLS, WEIGHTS = "pretrain", "lincls", "weights"
KINDS = {PRETRAIN: "a pretraining checkpoint", LINCLS: "a linear probe's checkpoint", WEIGHTS: "bare weights"}

_WRAPPER = "module."  # DistributedDataParallel's, which the reference's files all have
# moco-v3's --resume can't load an empty one.
_FRESH_SCALER = {
    "scale": 65536.0,
    "growth_factor": 2.0,
    "backoff_factor": 0.5,
    "growth_interval": 2000,
    "_growth_tracker": 0,
}

Tensors = dict[str, Tensor]


class DataRecord(NamedTuple):
    reading: str  # a digest of names, splits, labels and groups, which ties a checkpoint to its run's table
    digest: str  # and of the images' stamps too
    images: int
    classes: list[str]
    clues: Mapping[str, Any] = {}  # the migration's

    @classmethod
    def of(cls, samples: Samples) -> "DataRecord":
        unstamped = samples.with_columns(stamp=np.zeros(len(samples), np.int8))
        return cls(unstamped.digest, samples.digest, len(samples), list(samples.outputs))


class Lineage(NamedTuple):
    """What a run was made from. Weights and checkpoints are known by their digests."""

    data: DataRecord
    weights: str | None  # that its backbone began from
    teacher: str | None
    resumed_from: str | None
    own_transform: bool  # whether a user's function made its views
    objects: str | None  # a digest of the user's own backbone and transform
    backbone_seen: Seen  # in a fine-tuning of those weights or of that teacher


class Sweep(NamedTuple):
    """A probe's heads for all learning rates, before any standardising is folded in."""

    optimizer: dict[str, Any] | None
    heads: list[Tensor]


@dataclass
class Trained:
    """A task's part of a checkpoint."""

    model: Tensors
    optimizer: dict[str, Any] | None = None
    scaler: dict[str, Any] | None = None
    encoder: str = ""  # the part of the model that is exported, if not all of it
    extra: Tensors = field(default_factory=dict)  # a method's own state
    metric: Metric | None = None  # after that encoder, or before a probe's head
    # A probe's:
    best_top1: float | None = None
    sweep: Sweep | None = None
    seen: Seen | None = None  # None if it was not recorded
    temperature: float | None = None  # that calibrates its logits
    has_tags: bool = False
    is_deep_only: bool = False  # whether it learned from no 8-bit image
    familiar: Tensors | None = None  # see `evaluate.familiar`
    legend: dict[str, Any] | None = None  # of a probe of masks, whose head takes patches

    def release(self) -> None:
        """Once the model has them, or a run would hold its checkpoint in memory to its end."""
        self.model, self.optimizer, self.extra, self.sweep = {}, None, {}, None


@dataclass(frozen=True)
class Checkpoint:
    kind: str
    settings: Mapping[str, Any]  # of another program's, those that its tensors give away
    origins: Mapping[str, str]
    spec: EncoderSpec
    lineage: Lineage | None  # None for another program's
    epoch: int  # completed
    state: Mapping[str, Any]  # the fields of `engine.run.State`
    trained: Trained
    path: Path = Path()  # of the file that it was read from
    digest: str = ""

    @property
    def step(self) -> int:
        return int(self.state.get("step", 0))


def is_ours(content: Any) -> bool:
    if not isinstance(content, Mapping) or not isinstance(version := content.get("format_version"), int):
        return False
    return version > FORMAT_VERSION or ("settings" in content and content.get("kind") in KINDS)


def serialise(checkpoint: Checkpoint) -> memoryview:
    trained, lineage, state = checkpoint.trained, checkpoint.lineage, dict(checkpoint.state)
    assert lineage is not None
    content = {
        "epoch": checkpoint.epoch,
        "arch": checkpoint.spec.arch,
        "state_dict": {_WRAPPER + name: tensor for name, tensor in trained.model.items()},
        "optimizer": trained.optimizer or {},
        "scaler": trained.scaler or _FRESH_SCALER,
        "format_version": FORMAT_VERSION,
        "kind": checkpoint.kind,
        "spec": checkpoint.spec.stored(),
        "encoder": trained.encoder,
        "extra": trained.extra,
        "metric": trained.metric and trained.metric.state_dict(),
        "settings": checkpoint.settings,
        "origins": {name: str(origin) for name, origin in checkpoint.origins.items()},
        "step": state.pop("step"),
        "restarts": state.pop("restarts"),
        "progress": state,
        **lineage._asdict(),
        "data": lineage.data._asdict(),
        "backbone_seen": _stored(lineage.backbone_seen),
    }
    if checkpoint.kind == LINCLS:
        content |= {
            "best_acc1": torch.tensor(trained.best_top1),
            "sweep": trained.sweep and trained.sweep._asdict(),
            "seen": _stored(trained.seen),
            "temperature": trained.temperature,
            "has_tags": trained.has_tags,
            "is_deep_only": trained.is_deep_only,
            "familiar": trained.familiar,
            "legend": trained.legend,
        }
    buffer = io.BytesIO()
    torch.save(_portable(content), buffer)
    return buffer.getbuffer()


def deserialise(content: Mapping[str, Any], path: Path, digest: str) -> Checkpoint:
    trained = Trained(
        model={name.removeprefix(_WRAPPER): tensor for name, tensor in content["state_dict"].items()},
        optimizer=content.get("optimizer"),
        scaler=content["scaler"],
        encoder=content["encoder"],
        extra=content["extra"],
        metric=Metric(**content["metric"]) if content.get("metric") else None,
        sweep=Sweep(**content["sweep"]) if content.get("sweep") else None,
        seen=_seen(content.get("seen")),
        temperature=content.get("temperature"),
        has_tags=content.get("has_tags", False),
        is_deep_only=content.get("is_deep_only", False),
        familiar=content.get("familiar"),
        legend=content.get("legend"),
    )
    lineage = Lineage(
        data=DataRecord(**content["data"]),
        weights=content["weights"],
        teacher=content["teacher"],
        resumed_from=content["resumed_from"],
        own_transform=content["own_transform"],
        objects=content["objects"],
        backbone_seen=_seen(content["backbone_seen"]) or NOTHING,
    )
    return Checkpoint(
        kind=content["kind"],
        settings=content["settings"],
        origins=content["origins"],
        spec=EncoderSpec.of(content["spec"]),
        lineage=lineage,
        epoch=content["epoch"],
        state=content["progress"] | {"step": content["step"], "restarts": content["restarts"]},
        trained=trained,
        path=path,
        digest=digest,
    )


def _stored(seen: Seen | None) -> dict[str, Any] | None:
    if not seen:
        return None
    hashes = torch.from_numpy(seen.hashes.view(np.uint8).copy())
    return {"hashes": hashes, "groups": seen.groups, "is_complete": seen.is_complete, "kinds": list(seen.kinds)}


def _seen(stored: Mapping[str, Any] | None) -> Seen | None:
    if stored is None:
        return None
    hashes = NOTHING.hashes if stored["hashes"] is None else stored["hashes"].numpy().view(HASH)
    return Seen(hashes, tuple(stored["groups"]), stored["is_complete"], tuple(stored.get("kinds", ())))


def _portable(value: Any) -> Any:
    """On the CPU and in standard memory order, so that any machine and any older program can load it."""
    if isinstance(value, Tensor):
        return value.detach().cpu().contiguous()
    if isinstance(value, Mapping):
        return {key: _portable(item) for key, item in value.items()}
    return [_portable(item) for item in value] if isinstance(value, list | tuple) else value
