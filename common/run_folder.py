"""The folder that holds one run: its single writer, its settings and its summary."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from common.errors import UsageError
from common.files import PARTIAL, write_atomically
from common.options import Options, Scope

CONFIG = "config.yaml"
SUMMARY = "summary.json"
FILES = ("*.pth.tar", "*.arrow", CONFIG, SUMMARY, "metrics.jsonl", "scored.npz", "patches.png")
_HEADING = "# Every setting of this run. --config takes this file back.\n"
_LOCK_SECONDS = 5.0  # a run that was just stopped may still be saving


def is_ours(folder: Path) -> bool:
    with suppress(OSError), (folder / CONFIG).open(errors="replace") as file:
        return file.readline() == _HEADING
    return False


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the folder's only writer. The system drops the lock when its holder dies, so none is ever stale."""
    lock = FileLock(folder / ".lock", timeout=_LOCK_SECONDS)
    try:
        created = [path for path in (folder, *folder.parents) if not path.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise UsageError(f"another run is writing to {folder}: stop it, or give another --output-dir") from None
    except NotImplementedError:
        raise UsageError(f"the file system of {folder} has no file locks: give another --output-dir") from None
    except OSError as error:
        raise UsageError(f"can't write to {folder} ({error.strerror}): give another --output-dir") from None
    try:
        for leftover in folder.glob(f".*{PARTIAL}"):
            leftover.unlink()
        yield
    finally:
        lock.release()
        with suppress(OSError):  # a command that was refused leaves no empty folder behind
            if created and set(os.listdir(folder)) <= {".lock"}:
                (folder / ".lock").unlink(missing_ok=True)
                for path in created:
                    path.rmdir()


def write_config(folder: Path, options: Options) -> None:
    def dump(*scopes: Scope) -> str:
        settings = options.settings(*scopes)  # what can't be printed is escaped, so that it reads back as it is
        is_plain = json.dumps(settings, ensure_ascii=False).isprintable()
        return yaml.safe_dump(settings, sort_keys=False, allow_unicode=is_plain, default_flow_style=False)

    # As comments, so that the file serves another machine or a changed recipe as it is.
    launch = "".join(f"# {line}\n" for line in dump(Scope.LAUNCH).splitlines())
    text = f"{_HEADING}{dump(Scope.RECIPE)}\n{dump(Scope.RUN)}\n# How the run was last started:\n{launch}"
    write_atomically(folder / CONFIG, text.encode())


def read_settings(folder: Path) -> dict[str, Any]:
    """Empty where there are none, or they are damaged."""
    try:
        return dict(yaml.safe_load((folder / CONFIG).read_bytes()))
    except (OSError, yaml.YAMLError, TypeError, ValueError):
        return {}


def read_summary(folder: Path) -> dict[str, Any]:
    """Empty where the run has not written one yet."""
    try:
        return dict(json.loads((folder / SUMMARY).read_bytes()))
    except (OSError, ValueError):
        return {}


def write_summary(folder: Path, summary: Mapping[str, Any]) -> None:
    write_atomically(folder / SUMMARY, json.dumps(summary, indent=2).encode() + b"\n")
