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

from moco.config.options import LAYOUT_SETTINGS, LayoutOptions
from moco.samples.layouts.files import Files, stamp
from moco.samples.layouts.index import Index
from moco.samples.table import Names, Tags

SMALL = 20_000  # images; a smaller data set is listed anew each time, which sees every change
_VERSION = 3
_FACTS = ("classes", "group_names", "packed_bands", "notes", "doubts", "stamps")


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "moco"
    return Path(os.environ.get("MOCO_CACHE") or default).absolute()


def cached(data: object, options: LayoutOptions, build: Callable[[Path], Index]) -> Index:
    """`build` gets a folder for copies of what can't be read in place."""
    settings = [getattr(options, name) for name in LAYOUT_SETTINGS]
    tables = [os.path.abspath(name) for name in options.labels if os.path.isfile(name)]
    entry = cache_folder() / hashlib.sha256(os.fsencode(f"{_VERSION} {data} {settings} {tables}")).hexdigest()[:24]
    if (index := _load(entry)) is not None:
        return index
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix="building-", dir=entry.parent))
    except OSError:  # a read-only home: the index lasts as long as this process
        scratch = Path(tempfile.mkdtemp(prefix="moco-"))
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    index = build(scratch)
    if len(index) < SMALL and not any(scratch.iterdir()):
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
    files, tags = index.files, index.tags
    arrays: dict[str, Any] = {
        "parts": index.splits,
        "labels": index.labels,
        "sizes": files.sizes,
        "places": files.places,
    }
    arrays |= {"text": files.names.text, "ends": files.names.ends}
    if len(index) != len(files):
        arrays |= {"sample_text": index.names.text, "sample_ends": index.names.ends}
    if index.groups is not None:
        arrays["groups"] = index.groups
    if tags is not None:
        arrays |= {"sets": tags.sets, "set_of": tags.set_of}
    for name, values in arrays.items():
        np.save(folder / f"{name}.npy", values)
    facts = {name: getattr(index, name) for name in _FACTS} | {"arrays": [*arrays], "tags": tags and tags.names}
    places = {"root": files.root, "containers": files.containers, "built_in": str(folder)}
    text = json.dumps(facts | places).encode()
    (folder / "facts").write_bytes(hashlib.sha256(text).digest() + text)


def _load(folder: Path, check: bool = True) -> Index | None:
    """None if there is no index, or it is damaged or stale."""
    try:
        stored = (folder / "facts").read_bytes()
        if hashlib.sha256(text := stored[32:]).digest() != stored[:32]:
            return None
        facts = json.loads(text)
        if check and any(stamp(seen[0]) != tuple(seen) for seen in facts["stamps"]):
            return None
        arrays: dict[str, Any] = {name: np.asarray(np.load(folder / f"{name}.npy", "r")) for name in facts["arrays"]}
    except (OSError, ValueError, EOFError):
        return None
    containers = [name.replace(facts["built_in"], str(folder)) for name in facts["containers"]]
    files = Files(facts["root"], Names(arrays["text"], arrays["ends"]), arrays["sizes"], arrays["places"], containers)
    if facts["packed_bands"] is not None:
        facts["packed_bands"] = tuple(facts["packed_bands"])
    return Index(
        files=files,
        names=Names(arrays["sample_text"], arrays["sample_ends"]) if "sample_text" in arrays else files.names,
        splits=arrays["parts"],
        labels=arrays["labels"],
        groups=arrays.get("groups"),
        tags=Tags(facts["tags"], arrays["sets"], arrays["set_of"]) if facts["tags"] else None,
        **{name: facts[name] for name in _FACTS},
    )
