"""The guard of every command that writes: it replaces its own earlier output, and never an input or a run's file."""

import mmap
import zipfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from PIL import Image

from common import run_folder
from common.errors import UsageError
from moco.commands.table import WritingOptions

IsOurs = Callable[[Path], bool]


def check(options: WritingOptions, output: str | Path, is_ours: IsOurs, inputs: Iterable[str | Path | None]) -> None:
    path = Path(output)
    if run_folder.is_ours(path.resolve().parent) and any(map(path.resolve().match, run_folder.FILES)):
        raise UsageError(f"{output} would overwrite a file of a run: choose another name")
    if not path.is_file():
        return
    for source in (Path(source).expanduser() for source in inputs if source):
        if source.exists() and path.samefile(source):
            raise UsageError(f"{output} would overwrite the input {source}: choose another name")
    with suppress(OSError, ValueError, zipfile.BadZipFile):
        if options.overwrite or not path.stat().st_size or is_ours(path):
            return
    raise UsageError(f"{output} exists, and this command did not write it: choose another name, or give --overwrite")


def check_outside(output: str, data: str | None) -> None:
    """A picture written among the data would become one of its images."""
    if data is not None and Path(output).resolve().is_relative_to(Path(data).expanduser().resolve()):
        raise UsageError(f"{output} would lie inside the data, which is never written to: name a place elsewhere")


def csv_with(beginning: str, end: str = "") -> IsOurs:
    def is_ours(path: Path) -> bool:
        with path.open(encoding="utf-8-sig") as file:
            header = file.readline(2**20).rstrip()
        return header.startswith(beginning) and header.endswith(end)

    return is_ours


def holding(mark: bytes) -> IsOurs:
    def is_ours(path: Path) -> bool:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.find(mark) >= 0

    return is_ours


def is_features(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return {"features.npy", "paths.npy", "splits.npy"} <= set(archive.namelist())


def is_sheet(path: Path) -> bool:
    """Ours have a white edge and no metadata."""
    with Image.open(path, formats=["PNG"]) as image:
        return not image.info and image.crop((0, 0, image.width, 1)).getextrema() == ((255, 255),) * 3
