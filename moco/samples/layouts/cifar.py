"""The official CIFAR-10 and CIFAR-100 downloads, Python or binary version, packed or unpacked."""

import codecs
import io
import pickle
import tarfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.errors import UsageError

_FOLDERS = ("cifar-10-batches-py", "cifar-10-batches-bin", "cifar-100-python", "cifar-100-binary")
_PIXELS = 3 * 32 * 32


def is_cifar(path: Path) -> bool:
    if path.is_dir():
        return _unpacked(path) is not None
    try:
        with tarfile.open(path) as archive:
            first = archive.next()
    except (tarfile.TarError, zlib.error, EOFError):
        return False
    return first is not None and any(folder in first.name for folder in _FOLDERS)


def load(path: Path) -> dict[str, NDArray[Any]]:
    try:
        return _arrays(_files(path))
    except (tarfile.TarError, zlib.error, EOFError, pickle.UnpicklingError, KeyError, ValueError) as error:
        raise UsageError(f"{path} is not a whole CIFAR download ({type(error).__name__}: {error})") from None


def _unpacked(path: Path) -> Path | None:
    """The folder itself, or the one that torchvision's download leaves inside it."""
    if path.name in _FOLDERS or any(path.glob("batches.meta*")):
        return path
    return next((path / name for name in _FOLDERS if (path / name).is_dir()), None)


def _files(path: Path) -> dict[str, bytes]:
    if path.is_dir():
        return {file.name: file.read_bytes() for file in (_unpacked(path) or path).iterdir() if file.is_file()}
    with tarfile.open(path) as archive:
        return {Path(member.name).name: file.read() for member in archive if (file := archive.extractfile(member))}


def _arrays(files: dict[str, bytes]) -> dict[str, NDArray[Any]]:
    binary = any(name.endswith(".bin") for name in files)
    hundred = "train" in files or "train.bin" in files
    batches = {"train": [f"data_batch_{number}" for number in range(1, 6)], "test": ["test_batch"]}
    arrays = {}
    for split, names in ({"train": ["train"], "test": ["test"]} if hundred else batches).items():
        if binary:  # each record is its label, after the coarse label in CIFAR-100, and then its pixels
            content = b"".join(files[f"{name}.bin"] for name in names)
            records = np.frombuffer(content, np.uint8).reshape(-1, 1 + hundred + _PIXELS)
            pixels = records[:, -_PIXELS:]
            labels = records[:, -_PIXELS - 1]
        else:
            tables = [unpickle_arrays(files[name]) for name in names]
            pixels = np.concatenate([table["data"] for table in tables])
            labels = np.concatenate([table["fine_labels" if hundred else "labels"] for table in tables])
        arrays[f"x_{split}"] = pixels.reshape(-1, 3, 32, 32)
        arrays[f"y_{split}"] = labels
    if binary:
        classes = files.get("fine_label_names.txt" if hundred else "batches.meta.txt", b"").decode().split()
    elif hundred:
        classes = unpickle_arrays(files["meta"])["fine_label_names"]
    else:
        classes = unpickle_arrays(files["batches.meta"])["label_names"]
    return arrays | {"classes": np.array(classes)}


class _ArrayUnpickler(pickle.Unpickler):
    """Builds NumPy arrays and nothing else, so a file can't run code."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {"_reconstruct": np.empty(0).__reduce__()[0], "ndarray": np.ndarray, "dtype": np.dtype}
        if module.partition(".")[0] == "numpy" and name in allowed:
            return allowed[name]
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes for Python 2
            return codecs.encode
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is never loaded")


def unpickle_arrays(content: bytes) -> dict[str, Any]:
    table = _ArrayUnpickler(io.BytesIO(content), encoding="latin1").load()
    return {key.decode() if isinstance(key, bytes) else key: value for key, value in table.items()}
