"""The guard of every command that writes. It replaces only what the same command wrote, and nobody has edited."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from common import dist, files, run_folder
from common.errors import UsageError
from moco.commands.table import WritingOptions
from moco.samples.cache import is_marked, mark

Location = str | Path


def check(options: WritingOptions, outputs: Sequence[Location], inputs: Iterable[Location | None]) -> None:
    """Before any work is done."""
    sources = [Path(source).expanduser() for source in inputs if source]
    paths = [Path(output) for output in outputs if output]
    for path, count in Counter(map(Path.resolve, paths)).most_common(1):
        if count > 1:
            raise UsageError(f"two of this command's outputs would be {path}: choose another name")
    dist.from_rank_zero(lambda: _check_all(options, paths, sources), "to check the outputs")


@contextmanager
def creating(options: WritingOptions, output: Location) -> Iterator[Path]:
    """Yields a path to write, which takes the output's name if all goes well."""
    path = Path(output)
    with files.creating(path) as partial:
        yield partial
    mark(path, type(options).__name__)


def check_suffix(output: str, *suffixes: str) -> None:
    """A name must not promise another format than the file has."""
    if Path(output).suffix.lower() not in ("", *suffixes):
        raise UsageError(f"{output} would be written as {suffixes[0][1:].upper()}: end its name in {suffixes[0]}")


def check_outside(output: str, data: str | None) -> None:
    """A picture written among the data would become one of its images."""
    if data is not None and Path(output).resolve().is_relative_to(Path(data).expanduser().resolve()):
        raise UsageError(f"{output} would lie inside the data, which is never written to: name a place elsewhere")


def _check_all(options: WritingOptions, paths: Sequence[Path], inputs: Sequence[Path]) -> None:
    by_identity = {_identity(source): source for source in inputs if source.exists()}
    for path in paths:
        _check(options, path, by_identity)


def _identity(path: Path) -> tuple[int, int]:
    return path.stat().st_dev, path.stat().st_ino


def _check(options: WritingOptions, path: Path, inputs: Mapping[tuple[int, int], Path]) -> None:
    if run_folder.is_ours(path.resolve().parent) and any(map(path.resolve().match, run_folder.FILES)):
        raise UsageError(f"{path} would overwrite a file of a run: choose another name")
    if not path.is_file():
        return
    if source := inputs.get(_identity(path)):
        raise UsageError(f"{path} would overwrite the input {source}: choose another name")
    if options.overwrite or not path.stat().st_size or is_marked(path, type(options).__name__):
        return
    raise UsageError(
        f"{path} exists, and this command did not write it as it is now: choose another name, or give --overwrite"
    )
