"""Writes that a crash or a full disk can't leave half done."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from common.errors import RunError, UsageError

PARTIAL = ".partial"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's refusal to write into one line."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"can't write {path}: {error.strerror}; what was saved before is intact, and the same command resumes"
        ) from None


def write_atomically(
    path: Path, content: bytes | memoryview, *, keep_old_as: Path | None = None, same_as: Path | None = None
) -> None:
    """The path holds its old content or all of the new, whenever the process or the machine dies.

    `same_as` holds that content already, and shares its place on the disk if the file system can link files.
    """
    partial = path.with_name(f".{path.name}{PARTIAL}")
    try:
        with writing(path):
            if same_as is None or not _link(same_as, partial):
                with partial.open("wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
            if keep_old_as is not None and path.exists():
                os.replace(path, keep_old_as)
            os.replace(partial, path)
    finally:
        with suppress(OSError):
            partial.unlink()
    with suppress(OSError):  # Windows and some network file systems can't flush a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextmanager
def creating(path: Path) -> Iterator[Path]:
    """For a command's one output. Yields a path to write, which takes the real name only if all goes well."""
    partial = path.with_name(f".{path.name}{PARTIAL}")
    try:
        if path.is_dir():
            raise UsageError(f"{path} is a folder: name a file")
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
        yield partial
        os.replace(partial, path)
    except OSError as error:
        raise UsageError(f"can't write {path}: {error.strerror or error}") from None
    finally:
        with suppress(OSError):
            partial.unlink()


def _link(existing: Path, new: Path) -> bool:
    try:
        os.link(existing, new)
    except OSError:
        return False
    return True


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
