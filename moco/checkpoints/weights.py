"""Trained weights, wherever they came from, and loading them into a network."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from common.errors import UsageError
from common.options import flag
from moco.checkpoints import foreign
from moco.checkpoints.format import DataRecord, Tensors
from moco.checkpoints.names_on_disk import as_in_memory
from moco.config.spec import VIT_WIDTHS, EncoderSpec
from moco.models.backbones import Headed
from moco.models.bands import widened
from moco.models.heads import HEAD_NAMES, without_head
from moco.models.metric import Metric
from moco.models.transformers import HUGGING_FACE
from moco.models.vit import resized_positions
from moco.samples.seen import NOTHING, Seen


@dataclass(frozen=True)
class Head:
    """A probe's linear classifier. Another program's has only the two tensors."""

    weight: Tensor
    bias: Tensor
    classes: list[str] | None = None
    has_tags: bool = False
    temperature: float | None = None
    seen: Seen | None = None
    is_deep_only: bool = False
    familiar: Tensors | None = None
    legend: Mapping[str, Any] | None = None  # of masks: then it classifies patches


@dataclass(frozen=True)
class Weights:
    path: Path  # or their public name
    spec: EncoderSpec
    tensors: Tensors  # of one network, perhaps with its head
    digest: str
    seen: Seen = NOTHING  # the images whose labels taught the backbone
    head: Head | None = None
    metric: Metric | None = None  # for the pooled features. A head takes those without it
    trained_with: Mapping[str, Any] = field(default_factory=dict)  # settings
    trained_on: DataRecord | None = None  # if a run of ours made them
    is_exact: bool = False  # whether the spec was recorded, and not inferred
    unplaced: Tensors = field(default_factory=dict)  # all of another program's file, for a network that we don't build
    key: str = ""  # --weights-key
    has_v3_keys: bool = False
    module: nn.Module | None = None  # a caller's own, which holds them
    refusal: str = ""  # why nothing new may be made of them; a run that has begun needs only their digest
    former_digest: str | None = None  # by which runs of format 1 know them

    @property
    def segments(self) -> bool:
        return self.head is not None and self.head.legend is not None

    def are(self, digest: str | None) -> bool:
        return digest is not None and digest in (self.digest, self.former_digest)

    def load_into(self, network: nn.Module, spec: EncoderSpec) -> int:
        """Load every weight of the network but its head's, or none. Returns how many tensors that was."""
        if self.refusal and spec.arch == self.spec.arch:
            raise UsageError(self.refusal)
        if self.module is not None:
            return len(self.module.state_dict())
        if self.is_exact:
            self._check_built_alike(spec)
        backbone = without_head(network)
        tensors = {name: value for name, value in self.tensors.items() if name.partition(".")[0] not in HEAD_NAMES}
        if isinstance(network, Headed) and not all(name.startswith("body.") for name in tensors):
            backbone = network.body
            tensors = self._of_a_body(network.body, tensors)
        wanted, tensors = backbone.state_dict(), as_in_memory(backbone, tensors)
        if self.spec.arch in VIT_WIDTHS and spec.arch in VIT_WIDTHS:
            side = math.isqrt(wanted["pos_embed"].shape[1] - 1)
            tensors["pos_embed"] = resized_positions(tensors["pos_embed"], (side, side))
        for name in tensors.keys() & wanted.keys():
            if tensors[name].ndim == wanted[name].ndim == 4 and tensors[name].shape[1] == 3 != wanted[name].shape[1]:
                tensors[name] = widened(tensors[name], wanted[name].shape[1])
        load_exactly(backbone, tensors, self.path, f"-a {spec.arch}", holds=self.spec.arch)
        return len(tensors)

    def release(self) -> None:
        """Once the model has them, or a run would hold them in memory to its end."""
        self.tensors.clear()
        self.unplaced.clear()

    def _of_a_body(self, body: nn.Module, headless: Tensors) -> Tensors:
        """Of a network that -a names, or that the user has built: wherever its tensors fit."""
        shapes = {name: tensor.shape for name, tensor in body.state_dict().items()}
        if found := foreign.places_for(shapes, self.unplaced):
            return foreign.choose(found, self.key, self.path).tensors
        return headless if self.tensors.keys() - shapes.keys() else dict(self.tensors)

    def _check_built_alike(self, spec: EncoderSpec) -> None:
        """Other heads or another stride would load without a word, and give other features."""
        flags = {"arch": "-a", "stem": "--stem", "heads": flag("vit_heads"), "patch": flag("vit_patch")}
        if self.spec.arch.startswith(HUGGING_FACE) and not self.spec.arch_config and spec.arch.startswith(HUGGING_FACE):
            del flags["arch"]  # it says where the model is now
        for name, spelling in (flags | {"padding": flag("stem_padding")}).items():
            if (its := getattr(self.spec, name)) != (asked := getattr(spec, name)):
                raise UsageError(f"{self.path} does not fit {spelling} {asked}; it holds {its}: leave that flag out")


def load_exactly(module: nn.Module, tensors: Mapping[str, Tensor], path: Path, target: str, *, holds: str) -> None:
    """All of them, or none. Old files lack BatchNorm's step counters, which nothing reads."""
    wanted = module.state_dict()
    tensors = as_in_memory(module, tensors)
    faults = {
        "missing": [name for name in wanted if name not in tensors and not name.endswith(foreign.STEP_COUNTER)],
        "left over": [name for name in tensors if name not in wanted],
        "of another shape": [name for name in wanted if name in tensors and tensors[name].shape != wanted[name].shape],
    }
    if words := [f"{len(names)} {fault}, such as {names[0]}" for fault, names in faults.items() if names]:
        hint = f"; it holds {holds}" if holds else ", or any network that is built in: name its own with -a timm/NAME"
        raise UsageError(f"{path} does not fit {target}{hint} (weights: {'; '.join(words)})")
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise UsageError(f"{path} holds weights that are NaN or infinite")
    module.load_state_dict(tensors, strict=False)


def stored_order(module: nn.Module, tensors: Mapping[str, Tensor]) -> Callable[[list[Tensor]], list[Tensor]]:
    """Puts its parameters in the order that they had when they were stored, which its library may have changed."""
    named = dict(module.named_parameters())
    places: dict[Tensor, int] = {
        named[name]: place for place, name in enumerate(as_in_memory(module, tensors)) if name in named
    }
    if [*map(id, places)] == [*map(id, named.values())]:
        return list
    return lambda some: sorted(some, key=places.__getitem__) if all(each in places for each in some) else some
