"""The checkpoint format: the one place that knows key names and versions, ours and those of other programs."""

import io
import math
import pickle
import re
import warnings
import zipfile
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from common import files
from common.dist import rank_zero_warn
from common.errors import UsageError
from common.extras import require
from moco.models.backbones import HEAD_NAMES, NAMES, VIT_WIDTHS, Architecture, Headed, head_name, without_head
from moco.models.vit import resized_positions

FORMAT_VERSION = 1
PRETRAIN, LINCLS, WEIGHTS = "pretrain", "lincls", "weights"
KINDS = {PRETRAIN: "a pretraining checkpoint", LINCLS: "a linear probe's checkpoint", WEIGHTS: "bare weights"}

LAST, PREVIOUS = "last.pth.tar", "previous.pth.tar"
EPOCH, EPOCHS = "checkpoint_{:04d}.pth.tar", "checkpoint_[0-9][0-9][0-9][0-9]*.pth.tar"
PROBE_EPOCH, BEST = "checkpoint.pth.tar", "model_best.pth.tar"

_WRAPPER = "module."  # DistributedDataParallel's, which the reference's files all have
_ENCODERS = ("encoder_q.", "base_encoder.", "backbone.")

Weights = dict[str, Tensor]


class DamagedCheckpoint(UsageError):
    """The file is not what was written, so an older one may serve."""


def serialise(model: Mapping[str, Tensor], **entries: Any) -> memoryview:
    weights = {_WRAPPER + name: tensor for name, tensor in model.items()}
    buffer = io.BytesIO()
    torch.save(_portable({"format_version": FORMAT_VERSION, "state_dict": weights, **entries}), buffer)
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
    path: Path
    content: dict[str, Any]
    weights: Weights  # without the wrapper's prefix
    digest: str

    @property
    def is_ours(self) -> bool:
        return "format_version" in self.content

    @property
    def kind(self) -> str:
        if self.is_ours:
            return str(self.content["kind"])
        if any(name.startswith(("encoder_q.", "base_encoder.")) for name in self.weights):
            return PRETRAIN
        return LINCLS if "best_acc1" in self.content else WEIGHTS

    @cached_property
    def encoder(self) -> Weights:
        """The query encoder, or the one network that the file holds, with its head."""
        for prefix in _ENCODERS:
            if found := {k.removeprefix(prefix): v for k, v in self.weights.items() if k.startswith(prefix)}:
                return found
        return self.weights

    @cached_property
    def settings(self) -> dict[str, Any]:
        """All of a run's settings if we wrote the file, or else those that its contents give away."""
        if "settings" in self.content:
            return dict(self.content["settings"])
        found: dict[str, Any] = {}
        stem = self.encoder.get("conv1.weight", self.encoder.get("patch_embed.proj.weight"))
        if stem is not None:
            found["stem"] = "small" if stem.shape[-1] < 7 else "standard"
        if stem is not None and "pos_embed" in self.encoder:
            found["image_size"] = stem.shape[-1] * math.isqrt(self.encoder["pos_embed"].shape[1] - 1)
        if arch := self.content.get("arch") or self._recognise(found):
            found["arch"] = arch
        if "queue" in self.weights:
            found["moco_dim"], found["moco_k"] = self.weights["queue"].shape
            found["mlp"] = "fc.0.weight" in self.encoder
        if "predictor.0.weight" in self.weights:
            found["method"] = "v3"
            found["moco_mlp_dim"], found["moco_dim"] = self.weights["predictor.0.weight"].shape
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
        self._load(backbone, weights, f"-a {arch}")
        return len(weights)

    def load_model(self, model: nn.Module) -> None:
        self._load(model, self.weights, "the model that these settings describe")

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


def is_run_folder(folder: Path) -> bool:
    return (folder / LAST).exists() or (folder / PREVIOUS).exists()


def load(location: str | Path) -> Checkpoint:
    """A checkpoint file, or the newest one of a run folder."""
    path = Path(location).expanduser()
    if not path.is_dir():
        return load_file(path)
    newest = load_newest(path)
    if newest is None:
        raise UsageError(f"{location} is a folder that holds no checkpoint")
    return newest


def load_newest(folder: Path) -> Checkpoint | None:
    """The folder's most advanced checkpoint that is whole. None only if it has no checkpoint at all."""
    damaged: list[DamagedCheckpoint] = []

    def first_whole(*paths: Path) -> list[Checkpoint]:
        for path in filter(Path.exists, paths):
            try:
                return [load_file(path)]
            except DamagedCheckpoint as error:
                damaged.append(error)
        return []

    older = (*sorted(folder.glob(EPOCHS), reverse=True), folder / PROBE_EPOCH)
    found = first_whole(folder / LAST) or first_whole(folder / PREVIOUS) + first_whole(*older)
    if not found and damaged:
        raise DamagedCheckpoint(f"{damaged[0]}, and {folder} holds no older checkpoint that is whole")
    newest = max(found, key=lambda candidate: candidate.content.get("step", 0), default=None)
    if newest is not None and damaged:
        rank_zero_warn(f"{damaged[0]}; going back to {newest.path.name}, at step {newest.content.get('step', '?')}")
    return newest


def load_file(path: Path) -> Checkpoint:
    try:
        content, digest = _read(path), files.digest(path)
    except FileNotFoundError:
        raise UsageError(f"no such checkpoint: {path}") from None
    except OSError as error:
        raise UsageError(f"can't read {path}: {error.strerror}") from None
    weights = content
    if isinstance(content, Mapping):
        if (version := content.get("format_version", 0)) > FORMAT_VERSION:
            raise UsageError(
                f"{path} has checkpoint format {version}; this release reads up to {FORMAT_VERSION}: upgrade"
            )
        weights = content.get("state_dict", content.get("model", content))
    if not (isinstance(weights, Mapping) and weights and all(isinstance(value, Tensor) for value in weights.values())):
        raise UsageError(f"{path} is a PyTorch file, but holds no model weights")
    bare = {re.sub(r"^(module\.|_orig_mod\.)+", "", name): tensor for name, tensor in weights.items()}
    return Checkpoint(path, {} if weights is content else dict(content), bare, digest)


def _read(path: Path) -> Any:
    with path.open("rb") as file:
        head = file.read(64)
    if head.startswith(b"PK"):
        _verify(path)
    elif head[8:9] == b"{":
        try:
            return require("safetensors.torch", "export").load_file(path)
        except UsageError:
            raise
        except Exception as error:
            raise DamagedCheckpoint(f"{path} is damaged ({error})") from None
    elif not head.startswith(b"\x80"):  # a pickle, as PyTorch wrote before 1.6
        raise DamagedCheckpoint(f"{path} is not a checkpoint: {_what_else(head)}")
    try:
        # Only tensors and plain containers are ever built, so a file can't run code.
        with warnings.catch_warnings(action="ignore"), torch.serialization.safe_globals([Namespace]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise any type
        if isinstance(error, pickle.UnpicklingError) and (named := re.search(r"GLOBAL (\S+)", str(error))):
            raise UsageError(
                f"{path} holds a Python object ({named[1]}); loading it could run code, so it is refused"
            ) from None
        raise DamagedCheckpoint(f"{path} is cut short or is not a PyTorch file") from None


def _verify(path: Path) -> None:
    """torch.save records each part's CRC-32, but torch.load does not check it."""
    try:
        with zipfile.ZipFile(path) as archive:
            broken = archive.testzip() if any(member.CRC for member in archive.infolist()) else None
    except (zipfile.BadZipFile, ValueError, NotImplementedError, EOFError, RuntimeError):
        raise DamagedCheckpoint(f"{path} is cut short or damaged") from None
    if broken:
        raise DamagedCheckpoint(f"{path} is damaged: a checksum does not match")


def _what_else(head: bytes) -> str:
    if not head:
        return "the file is empty"
    if head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        return "it is a web page, perhaps from a failed download"
    if head.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; run git lfs pull"
    return "it is not a PyTorch file"
