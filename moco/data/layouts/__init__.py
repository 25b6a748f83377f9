"""Recognise how a user's images are stored, and read that into a Dataset. The data itself is never written to."""

import os
import tarfile
import zipfile
from functools import partial
from pathlib import Path

from common.errors import UsageError
from common.options import did_you_mean
from moco.data.dataset import Dataset
from moco.data.layouts import archives, arrays, cifar, folders, lists, parquet
from moco.data.layouts.cache import cached
from moco.data.layouts.index import Index

_LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list")


def open_dataset(location: str | os.PathLike[str]) -> Dataset:
    path = Path(os.path.abspath(Path(location).expanduser()))
    try:
        if not path.exists():
            beside = os.listdir(path.parent) if path.parent.is_dir() else []
            raise UsageError(f"no such folder or file: {location}{did_you_mean(path.name, beside)}")
        if cifar.is_cifar(path):
            return cifar.read(path)
        if arrays.is_arrays(path):
            return arrays.read(path)
        return cached(path, partial(_index, path)).dataset(path)
    except OSError as error:
        raise UsageError(f"can't read {error.filename or path}: {error.strerror or error}") from None


def _index(path: Path, spill: Path) -> Index:
    """`spill` is a file for the images of formats that can't be read in place."""
    suffix = path.suffix.lower()
    if path.is_dir():
        return _index_folder(path, spill)
    if suffix == ".parquet":
        return parquet.index(path.parent, [path.name], spill)
    if suffix in _LIST_SUFFIXES:
        return lists.index(path)
    if tarfile.is_tarfile(path) or zipfile.is_zipfile(path):
        return archives.index(path.parent, [path.name], spill)
    if archives.is_archive_name(path.name):
        raise UsageError(f"{path} is not a readable archive: was its download cut short?")
    raise UsageError(
        f"{path} is not a data set: give a folder of images, a zip or tar archive, .npz, .npy, .parquet, "
        "or a .txt or .csv list of paths"
    )


def _index_folder(path: Path, spill: Path) -> Index:
    found, others = folders.index(path)
    shards = [name for name in others if archives.is_archive_name(name)]
    tables = [name for name in others if name.lower().endswith(".parquet")]
    # A preview picture or two beside the shards does not make it a folder of images.
    if (shards or tables) and len(found.names) <= folders.STRAY_IMAGES:
        packed = archives.index(path, shards, spill) if shards else parquet.index(path, tables, spill)
        packed.stamps += found.stamps
        return packed
    if not len(found.names):
        hint = f"; to use a file in it, name that file, such as {path / others[0]}" if others else ""
        raise UsageError(f"no images in {path}{hint}")
    return found
