"""The first release's reading of data (--layout-rules 1), for the runs that it began. Its results may never change."""

import tarfile
import zipfile
from pathlib import Path

from common.errors import UsageError
from moco.data.layouts.files import is_archive_name
from moco.data.layouts.first_release import archives, folders, lists, parquet
from moco.data.layouts.index import Index

_LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list")
_STRAY_IMAGES = 3


def index(path: Path, scratch: Path) -> Index:
    suffix, spill = path.suffix.lower(), scratch / "images"
    if path.is_dir():
        return _index_folder(path, spill)
    if suffix == ".parquet":
        return parquet.index(path.parent, [path.name], spill)
    if suffix in _LIST_SUFFIXES:
        return lists.index(path)
    if tarfile.is_tarfile(path) or zipfile.is_zipfile(path):
        return archives.index(path.parent, [path.name], spill)
    raise UsageError(f"{path} is not a data set")


def _index_folder(path: Path, spill: Path) -> Index:
    found, others = folders.index(path)
    shards = [name for name in others if is_archive_name(name)]
    tables = [name for name in others if name.lower().endswith(".parquet")]
    if (shards or tables) and len(found.names) <= _STRAY_IMAGES:
        packed = archives.index(path, shards, spill) if shards else parquet.index(path, tables, spill)
        packed.stamps += found.stamps
        return packed
    if not len(found.names):
        raise UsageError(f"no images in {path}")
    return found
