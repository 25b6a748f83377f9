"""The one cache of features: a row for each image that a frozen backbone has seen, in one SQLite file.

SQLite makes each write whole or absent, also when a process is killed or several write at once. Whatever goes wrong
with the file costs only time.
"""

import hashlib
import sqlite3
import time
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from common.log import log_row
from moco.samples.cache import cache_folder
from moco.samples.checksums import identity
from moco.samples.table import Samples

_TABLE = "CREATE TABLE IF NOT EXISTS features (key BLOB UNIQUE, type TEXT, vector BLOB, checksum INTEGER)"
# Rows of a few thousand bytes would leave much of a smaller page empty.
_SETTINGS = "PRAGMA page_size = 32768; PRAGMA synchronous = OFF;"
_SIZE = """SELECT page_size * (page_count - freelist_count)
    FROM pragma_page_size, pragma_page_count, pragma_freelist_count"""
_DROP_OLDEST = "DELETE FROM features WHERE rowid IN (SELECT rowid FROM features ORDER BY rowid LIMIT 64)"
_TYPES = {str(dtype): dtype for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.float64)}
_DAMAGED = ("SQLITE_CORRUPT", "SQLITE_NOTADB")
_WAIT_SECONDS, _WRITE_SECONDS = 5.0, 1.0  # for another command's write, and between ours
_OUR_CODE = ("images", "kernels", "models")
_LIBRARIES = "torch torchvision timm transformers numpy pillow pillow-heif simplejpeg tifffile imagecodecs pydicom"


class FeatureCache:
    def __init__(self, samples: Samples, made_by: object, most_bytes: int) -> None:
        """`made_by` is all else that the features depend on."""
        self.samples = samples
        self.most_bytes = most_bytes
        self.path = cache_folder() / "features.sqlite"
        self._made_by = hashlib.sha256(ascii([made_by, _code()]).encode()).digest()
        self._missing: dict[int, bytes] = {}  # the keys of the images that `get` did not find
        self._waiting: list[tuple[list[bytes | None], Tensor]] = []
        self._written_at = time.monotonic()
        self._can_write = True

    def get(self, indices: NDArray[np.int64]) -> tuple[Tensor, NDArray[np.int64]]:
        """Those features that are here, and their images. An image is identified now, before it is read."""
        self._missing = {
            index: hashlib.sha256(self._made_by + state).digest()[:16]
            for index in indices.tolist()
            if (state := identity(self.samples, index))
        }
        vectors, found, dtype = bytearray(), [], torch.float32
        with suppress(OSError, sqlite3.Error), self._transaction(writes=False) as database:
            for index, key in list(self._missing.items()):
                row = database.execute("SELECT type, vector, checksum FROM features WHERE key = ?", [key]).fetchone()
                if row and row[0] in _TYPES and isinstance(row[1], bytes) and row[2] == zlib.crc32(key + row[1]):
                    dtype = _TYPES[row[0]]
                    vectors += row[1]
                    found.append(index)
                    del self._missing[index]
        values = torch.frombuffer(vectors, dtype=dtype).view(len(found), -1) if found else torch.empty(0)
        return values, np.array(found, np.int64)

    def put(self, values: Tensor, indices: NDArray[np.int64]) -> None:
        """Of images that the last `get` missed. They wait for a while, as copying them waits for a GPU."""
        if self._can_write:
            self._waiting.append(([self._missing.get(index) for index in indices.tolist()], values))
        if time.monotonic() - self._written_at > _WRITE_SECONDS:
            self.flush()

    def flush(self) -> None:
        rows = [
            (key, str(values.dtype), vector.tobytes(), zlib.crc32(key + vector.tobytes()))
            for keys, values in self._waiting
            for key, vector in zip(keys, values.contiguous().cpu().view(torch.uint8).numpy(), strict=True)
            if key
        ]
        self._waiting.clear()
        try:
            if rows:
                with self._transaction(writes=True) as database:
                    database.execute(_TABLE)
                    database.executemany("INSERT OR REPLACE INTO features VALUES (?, ?, ?, ?)", rows)
                    while database.execute(_SIZE).fetchone()[0] > self.most_bytes:
                        if not database.execute(_DROP_OLDEST).rowcount:
                            break
        except (OSError, sqlite3.Error) as error:
            self._can_write = False
            log_row("cache", f"features can't be kept in {self.path.parent} ({error}); MOCO_CACHE names a folder")
        self._written_at = time.monotonic()

    @contextmanager
    def _transaction(self, *, writes: bool) -> Iterator[sqlite3.Connection]:
        """A damaged file is deleted. Nothing waits for the disk, so after a power cut the checksums decide."""
        if writes:
            self.path.parent.mkdir(parents=True, exist_ok=True)
        address = f"{self.path.as_uri()}?mode={'rwc' if writes else 'rw'}"
        try:
            with closing(sqlite3.connect(address, _WAIT_SECONDS, uri=True)) as database, database:
                database.executescript(f"{_SETTINGS} BEGIN {'IMMEDIATE' if writes else 'DEFERRED'}")
                yield database
        except sqlite3.DatabaseError as error:
            if getattr(error, "sqlite_errorname", "").startswith(_DAMAGED):
                self.path.unlink(missing_ok=True)
            raise


@cache
def _code() -> list[str]:
    """Whoever edits a network or upgrades a decoder must not get the old features."""
    package = Path(__file__).parent.parent
    sources = b"".join(path.read_bytes() for part in _OUR_CODE for path in sorted((package / part).glob("*.py")))
    versions = [found.version for name in _LIBRARIES.split() for found in metadata.distributions(name=name)]
    return [hashlib.sha256(sources).hexdigest(), *versions]
