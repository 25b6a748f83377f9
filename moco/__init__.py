"""Self-supervised pretraining of image encoders by momentum contrast."""

from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path


def _check_common() -> None:
    """A wheel has a private copy of `common`. A checkout shares that name with whatever else is on the path."""
    ours = Path(__file__).resolve().parent.parent / "common"
    if (Path(__file__).parent / "_common").is_dir() or (spec := find_spec("common")) is None:
        return
    others = takewhile(lambda place: place.resolve() != ours, map(Path, spec.submodule_search_locations or ()))
    clashes = (other / file.name for other in others for file in ours.glob("*.py") if (other / file.name).exists())
    if clash := spec.origin or next(clashes, None):
        raise ImportError(
            f"{clash} hides {ours}, which moco needs in a checkout: install it with pip install, without -e"
        )


_check_common()
