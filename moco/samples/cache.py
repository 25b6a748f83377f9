"""What is kept on disk, outside the data: large indexes, and copies of what can't be read in place."""

import atexit
import hashlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import IO

import pyarrow as pa

from common.files import digest
from moco.samples.ipc import DamagedTable, deserialise, serialise
from moco.samples.table import Samples, Stamp

SMALL = 20_000  # images; a smaller data set is listed anew each time, which sees every change
_VERSION = 13  # of the rules and of the files' contents

Write = Callable[[IO[bytes]], object]


def cache_folder() -> Path:
    if folder := os.environ.get("MOCO_CACHE"):
        return Path(folder).absolute()
    import platformdirs

    return platformdirs.user_cache_path("moco", appauthor=False)


def stamp(path: str | Path) -> Stamp:
    status = os.stat(path)
    return str(path), status.st_mtime_ns, status.st_size


def is_fresh(samples: Samples) -> bool:
    """Whether a large data set is as it was when it was listed. Folders show a file added, removed or renamed."""
    watched = samples.provenance.watched
    with suppress(OSError):
        if len(samples) >= SMALL and watched and all(stamp(seen[0]) == tuple(seen) for seen in watched):
            return not samples.files.have_other_sizes()
    return False


def cached(key: Sequence[object], build: Callable[[], Samples]) -> Samples:
    """Processes map a large index, and so share one copy in memory. Replacing its file leaves them theirs."""
    path = cache_folder() / "indexes" / f"{_hashed(key)}.arrow"
    with suppress(OSError, DamagedTable):
        if is_fresh(samples := _mapped(path)):
            return samples
        del samples  # or the stale table would stay in memory beside the new one
    samples = build()
    if len(samples) < SMALL or samples.held is not None:
        return samples
    try:
        _create(path, partial(_write_index, samples))
    except OSError as error:
        note = f"the index can't be kept in {cache_folder()} ({error.strerror}); MOCO_CACHE names a folder"
        return replace(samples, notes=[*samples.notes, note])
    del samples  # or the table would be in memory twice
    pa.default_memory_pool().release_unused()
    return _mapped(path)


def _write_index(samples: Samples, file: IO[bytes]) -> None:
    pa.default_memory_pool().release_unused()  # what the rules have left
    file.write(serialise(samples))


def copy_of(original: Path, part: object, write: Write) -> Path:
    """A file that `write` makes from this part of the original. Another state of the original gets another file."""
    folder = cache_folder() / "copies"
    name = _hashed([stamp(original), original.stat().st_ctime_ns, part])
    if not (folder / name).exists():
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError:  # a read-only home
            folder = _folder_of_this_process()
        _create(folder / name, write, may_replace=False)
    return folder / name


def mark(path: Path, writer: str) -> None:
    """As written by this writer. A CSV file has no place for a mark, so it is kept here, under the file's path."""
    with suppress(OSError):
        _mark_path(path).parent.mkdir(parents=True, exist_ok=True)
        _mark_path(path).write_text(f"{writer} {digest(path)}")


def is_marked(path: Path, writer: str) -> bool:
    """And not edited since."""
    with suppress(OSError):
        return _mark_path(path).read_text() == f"{writer} {digest(path)}"
    return False


def _mark_path(path: Path) -> Path:
    return cache_folder() / "outputs" / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:24]


def _hashed(key: Sequence[object]) -> str:
    return hashlib.sha256(ascii([_VERSION, *key]).encode()).hexdigest()[:24]


def _mapped(path: Path) -> Samples:
    with pa.memory_map(os.fsencode(path)) as file:
        return deserialise(file.read_buffer())


def _create(path: Path, write: Write, *, may_replace: bool = True) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f"unfinished-{uuid.uuid4().hex}")
    try:
        with unfinished.open("wb") as file:
            write(file)
        if may_replace or not path.exists():  # or another process got there first
            unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


@cache
def _folder_of_this_process() -> Path:
    folder = tempfile.mkdtemp(prefix="moco-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
