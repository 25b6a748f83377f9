"""Samples as an Arrow IPC file, which pyarrow and pandas can open. What is no column is in the schema's metadata."""

import json
import re
import zlib
from dataclasses import asdict

import pyarrow as pa

from common.errors import UsageError
from moco.samples.table import Provenance, Samples

_FACTS = ("name", "tag_names", "notes", "warnings", "packed_bands", "origin")
# Arrow has no checksum of its own. Ours is of all other bytes, and stands in both of the file's copies of the schema.
_BLANK = b"crc32\0moco\0" + 8 * b"0"
_CHECKSUM = re.compile(rb"crc32\0moco\0([0-9a-f]{8})")


class DamagedTable(UsageError):
    """The bytes are not those that `serialise` gave."""


def serialise(samples: Samples) -> pa.Buffer:
    provenance = asdict(samples.provenance)
    others = provenance.pop("others")
    facts = {name: getattr(samples, name) for name in _FACTS} | {"provenance": provenance}
    table = samples.table.replace_schema_metadata({"moco": json.dumps(facts), "others": others, "checksum": _BLANK})
    counter = pa.MockOutputStream()  # a buffer that grew as it was written would take twice the memory
    _write(table, counter)
    content = pa.allocate_buffer(counter.size())
    _write(table, pa.FixedSizeBufferWriter(content))
    view = memoryview(content).cast("B")
    checksum, marks = _checksum(view)
    for mark in marks:
        view[mark.start(1) : mark.end(1)] = checksum
    return content


def deserialise(content: bytes | pa.Buffer) -> Samples:
    """Without a copy. The places are those of then, and images that were `held` are not there: see `stored.rejoin`."""
    checksum, marks = _checksum(memoryview(content).cast("B"))
    if [mark[1] for mark in marks] != [checksum, checksum]:
        raise DamagedTable("the table of samples is damaged")
    table = pa.ipc.open_file(pa.BufferReader(content)).read_all()
    metadata = table.schema.metadata
    facts = json.loads(metadata[b"moco"])
    provenance = Provenance(**facts.pop("provenance"), others=metadata[b"others"])
    if facts["packed_bands"] is not None:
        facts["packed_bands"] = tuple(facts["packed_bands"])
    return Samples(table=table.replace_schema_metadata(), provenance=provenance, **facts)


def _write(table: pa.Table, sink: pa.NativeFile) -> None:
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table)


def _checksum(content: memoryview) -> tuple[bytes, list[re.Match[bytes]]]:
    marks = list(_CHECKSUM.finditer(content))
    checksum = start = 0
    for mark in marks:
        checksum = zlib.crc32(content[start : mark.start(1)], checksum)
        start = mark.end(1)
    return b"%08x" % zlib.crc32(content[start:], checksum), marks
