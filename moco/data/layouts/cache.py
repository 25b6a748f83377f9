"""Large indexes are kept on disk, outside the data. Processes map them, and so share one copy in memory."""

import atexit
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from moco.data.dataset import Names
from moco.data.layouts.index import Index, stamp

SMALL = 20_000  # images; a smaller data set is listed anew each time, which sees every change
_VERSION = 2
_ARRAYS = ("parts", "labels", "sizes", "places")
_FACTS = ("root", "classes", "containers", "notes", "stamps")
_SPILL = "images"


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "moco"
    return Path(os.environ.get("MOCO_CACHE") or default).absolute()


def cached(data: Path, build: Callable[[Path], Index]) -> Index:
    """`build` gets the path of a file that it may fill with images."""
    entry = cache_folder() / hashlib.sha256(os.fsencode(f"{_VERSION} {data}")).hexdigest()[:24]
    if (index := _load(entry)) is not None:
        return index
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix="building-", dir=entry.parent))
    except OSError:  # a read-only home: the index lasts as long as this process
        scratch = Path(tempfile.mkdtemp(prefix="moco-"))
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    index = build(scratch / _SPILL)
    if len(index) < SMALL and not (scratch / _SPILL).exists():
        scratch.rmdir()
        return index
    try:
        _save(index, scratch)
        if _load(entry) is None:  # or another process got there first
            shutil.rmtree(entry, ignore_errors=True)
            scratch.rename(entry)
    except OSError as error:
        index.notes.append(f"the index can't be kept in {entry.parent} ({error.strerror}); MOCO_CACHE names a folder")
        return index
    # Whatever happened to the data meanwhile, this is the index that was just built.
    return _load(entry, check=False) or index


def _save(index: Index, folder: Path) -> None:
    arrays: dict[str, Any] = {"text": index.names.text, "ends": index.names.ends} | {
        name: getattr(index, name) for name in _ARRAYS
    }
    for name, values in arrays.items():
        np.save(folder / f"{name}.npy", values)
    facts = {name: getattr(index, name) for name in _FACTS}
    (folder / "facts.json").write_text(json.dumps(facts | {"spill": str(folder / _SPILL)}))


def _load(folder: Path, check: bool = True) -> Index | None:
    """None if there is no index, or it is damaged or stale."""
    try:
        facts = json.loads((folder / "facts.json").read_text())
        if check and any(stamp(seen[0]) != tuple(seen) for seen in facts["stamps"]):
            return None
        arrays: dict[str, Any] = {
            name: np.asarray(np.load(folder / f"{name}.npy", "r")) for name in ("text", "ends", *_ARRAYS)
        }
    except (OSError, ValueError, EOFError):
        return None
    spill = facts.pop("spill")
    facts["containers"] = [str(folder / _SPILL) if name == spill else name for name in facts["containers"]]
    return Index(names=Names(arrays.pop("text"), arrays.pop("ends")), **arrays, **facts)
