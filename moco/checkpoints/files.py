"""Checkpoint files: their names in a run folder, and reading them, damaged or foreign, without running any code."""

import json
import pickle
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from common.dist import rank_zero_warn
from common.errors import UsageError
from common.extras import require
from common.files import digest
from moco.checkpoints import exports, migration
from moco.checkpoints.format import Checkpoint, deserialise, is_ours
from moco.checkpoints.unpickling import load_tensors
from moco.samples.layouts.cifar import unpickle_arrays

PATCHES = "patches.png"
SAMPLES = "samples.arrow"
LAST, PREVIOUS = "last.pth.tar", "previous.pth.tar"
EPOCH, EPOCHS = "checkpoint_{:04d}.pth.tar", "checkpoint_[0-9][0-9][0-9][0-9]*.pth.tar"
PROBE_EPOCH, BEST = "checkpoint.pth.tar", "model_best.pth.tar"


class DamagedCheckpoint(UsageError):
    """The file is not what was written, so an older one may serve."""


class File(NamedTuple):
    path: Path
    digest: str
    content: Any  # a Checkpoint, if it is one of ours
    notes: exports.Notes  # empty unless it is one of our exports

    @property
    def step(self) -> int:
        return self.content.step if isinstance(self.content, Checkpoint) else 0


def is_run_folder(folder: Path) -> bool:
    return (folder / LAST).exists() or (folder / PREVIOUS).exists()


def load(location: str | Path) -> File:
    """A checkpoint file, or the newest one of a run folder."""
    path = Path(location).expanduser()
    if not path.is_dir():
        return load_file(path)
    newest = load_newest(path)
    if newest is None:
        raise UsageError(f"{location} is a folder that holds no checkpoint")
    return newest


def load_newest(folder: Path) -> File | None:
    """The folder's most advanced checkpoint that is whole. None only if it has no checkpoint at all."""
    damaged: list[DamagedCheckpoint] = []

    def first_whole(*paths: Path) -> list[File]:
        for path in filter(Path.exists, paths):
            try:
                return [load_file(path)]
            except DamagedCheckpoint as error:
                damaged.append(error)
        return []

    found = first_whole(folder / LAST) or first_whole(folder / PREVIOUS) + first_whole(*_epoch_files(folder))
    if not found and damaged:
        raise DamagedCheckpoint(f"{damaged[0]}, and {folder} holds no older checkpoint that is whole")
    newest = max(found, key=lambda candidate: candidate.step, default=None)
    if newest is not None and damaged:
        rank_zero_warn(f"{damaged[0]}; going back to {newest.path.name}, at step {newest.step}")
    return newest


def peek(folder: Path) -> Checkpoint | None:
    """Any checkpoint of the folder's run, to see what run that is. No tensor is read, and nothing is verified."""
    for path in (folder / LAST, folder / PREVIOUS, *_epoch_files(folder)):
        with suppress(Exception), warnings.catch_warnings(action="ignore"):  # a damaged file can raise any type
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            return deserialise(migration.checkpoint(content, path), path, "")
    return None


def _epoch_files(folder: Path) -> list[Path]:
    return [*sorted(folder.glob(EPOCHS), reverse=True), folder / PROBE_EPOCH]


def load_file(path: Path) -> File:
    try:
        content, notes = _read(path)
        if is_ours(content):
            checkpoint = deserialise(migration.checkpoint(content, path), path, digest(path))
            return File(path, checkpoint.digest, checkpoint, {})
        return File(path, digest(path), content, exports.as_notes(notes or _notes_beside(path, content)))
    except FileNotFoundError:
        raise UsageError(f"no such checkpoint: {path}") from None
    except OSError as error:
        raise UsageError(f"can't read {path}: {error.strerror}") from None


def _read(path: Path) -> tuple[Any, Any]:
    """Its content, and its notes if it is one of our exports."""
    with path.open("rb") as file:
        head = file.read(64)
    if head.startswith(b"PK"):
        _verify(path)
    elif head[8:9] != b"{" and not head.startswith(b"\x80"):  # safetensors; a pickle, as PyTorch wrote before 1.6
        raise DamagedCheckpoint(f"{path} is not a checkpoint: {_what_else(head)}")
    try:
        if head[8:9] == b"{" and not head.startswith(b"PK"):
            with require("safetensors", "export", least=(0, 6)).safe_open(path, "pt") as file:
                content, metadata = {name: file.get_tensor(name) for name in file.offset_keys()}, file.metadata()
        elif head.startswith(b"\x80\x04") and b"\x8c\x05model" in head:  # as we write it for Detectron2
            metadata = unpickle_arrays(path.read_bytes())
            content = {exports.torchvision_name(name): torch.tensor(array) for name, array in metadata["model"].items()}
        else:
            content = _unpickle(path)
            metadata = getattr(content, "_metadata", None)
        return content, json.loads((metadata or {}).get(exports.NOTES, "null"))
    except UsageError:
        raise
    except Exception:  # a damaged file can raise any type
        raise DamagedCheckpoint(f"{path} is cut short or is not a PyTorch file") from None


def _unpickle(path: Path) -> Any:
    """Only tensors and plain containers are ever built, so a file can't run code."""
    with warnings.catch_warnings(action="ignore"):
        try:
            return torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            return load_tensors(path)


def _notes_beside(path: Path, content: Any) -> Any:
    """Tools that save an export again keep only its tensors."""
    is_bare = isinstance(content, dict) and all(isinstance(value, torch.Tensor) for value in content.values())
    with suppress(OSError, ValueError, RecursionError):
        return json.loads(path.with_suffix(".json").read_bytes()) if is_bare else None
    return None


def _verify(path: Path) -> None:
    """torch.save records each part's CRC-32, but torch.load does not check it."""
    try:
        with zipfile.ZipFile(path) as archive:
            if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                raise UsageError(f"{path} is a TorchScript program, which is never run here: save its state_dict()")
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
    if b"pytorch" in head:
        return "it is an ONNX model, whose layers are fused; export as safetensors to read it back"
    return "it is not a PyTorch file"
