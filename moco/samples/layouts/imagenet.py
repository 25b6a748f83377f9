"""ImageNet's validation labels, which its development kit lists in the order of the images' numbers."""

import io
import re
import tarfile
from pathlib import Path

import numpy as np

from common.errors import UsageError
from moco.samples.layouts.column import Column
from moco.samples.layouts.draft import Draft

_VALIDATION_IMAGE = re.compile(r"ILSVRC2012_val_(\d{8})\.")
_META = "meta.mat"
_TRUTH = "ILSVRC2012_validation_ground_truth.txt"


def is_devkit(name: str) -> bool:
    return "ILSVRC2012_devkit" in name


def label_validation(draft: Draft, root: Path) -> None:
    unlabelled = np.flatnonzero(~draft.labels.filled)
    matches = {row: _VALIDATION_IMAGE.search(draft.name(row)) for row in unlabelled[:200_000].tolist()}
    if not (numbers := {row: int(match[1]) for row, match in matches.items() if match}):
        return
    kits = (path for folder in (root, root.parent) for path in sorted(folder.glob("ILSVRC2012_devkit_t12*")))
    if (kit := next(kits, None)) is None:
        draft.note("the validation images get their labels once ILSVRC2012_devkit_t12.tar.gz lies beside them")
        return
    from scipy.io import loadmat, matlab

    try:
        files = _read(kit)
        synsets = loadmat(io.BytesIO(files[_META]), squeeze_me=True)["synsets"]
        wnids = {int(synset["ILSVRC2012_ID"]): str(synset["WNID"]) for synset in synsets}
        truth = [wnids[int(label)] for label in files[_TRUTH].split()]
        labels = [truth[number - 1] for number in numbers.values()]
    except (tarfile.TarError, EOFError, LookupError, ValueError, matlab.MatReadError) as error:
        raise UsageError(f"{kit} is not a whole development kit ({type(error).__name__}: {error})") from None
    draft.labels = draft.labels.with_rows(np.array([*numbers]), Column.of(labels))
    draft.note(f"{kit.name}: the labels of {len(labels):,} validation images")
    for path in _unpacked(kit) if kit.is_dir() else [kit]:
        draft.depends_on(path)


def _unpacked(kit: Path) -> list[Path]:
    return [path for name in (_META, _TRUTH) for path in kit.rglob(name)]


def _read(kit: Path) -> dict[str, bytes]:
    if kit.is_dir():
        return {path.name: path.read_bytes() for path in _unpacked(kit)}
    with tarfile.open(kit) as archive:
        wanted = (member for member in archive if Path(member.name).name in (_META, _TRUTH))
        return {Path(member.name).name: file.read() for member in wanted if (file := archive.extractfile(member))}
