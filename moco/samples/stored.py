"""The table that a run stores, and finding its images again."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from common.errors import UsageError
from moco.config.options import LayoutOptions
from moco.samples.ipc import DamagedTable, deserialise, serialise
from moco.samples.layouts import read_samples, with_flags
from moco.samples.table import Samples

__all__ = ["ChangedData", "DamagedTable", "rejoin", "serialise"]


class ChangedData(UsageError):
    """The message is a short phrase that says how."""


def rejoin(
    stored: bytes | pa.Buffer, data: str | Samples, options: LayoutOptions, *, may_have_mended: bool = False
) -> Samples:
    then = deserialise(stored)
    now = with_flags(data, options) if isinstance(data, Samples) else read_samples(data, options)
    if len(then) != len(now):
        raise ChangedData(f"{len(then):,} images then, {len(now):,} now")
    if now.with_columns(stamp=then.table["stamp"]).digest != then.digest:
        raise ChangedData("the names or labels have changed")
    changed = np.flatnonzero(then.column("stamp") != now.column("stamp"))
    if len(changed) and not (may_have_mended and now.held is None):
        raise ChangedData(f"{now.source.name(changed[0])} has changed")
    found = then.with_columns(place=now.table["place"], stamp=now.table["stamp"])
    return replace(found, provenance=now.provenance, held=now.held, origin=now.origin)
