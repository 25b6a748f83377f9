"""`moco export`: the backbone in another library's plain form, with how to feed it in a JSON file beside it."""

import json
from pathlib import Path

from common import dist
from common.errors import UsageError
from common.files import creating
from common.options import Given
from moco.checkpoints import exports
from moco.commands.encoder import Asked
from moco.commands.table import EXPORT_SUFFIXES, ExportOptions


def run(given: Given) -> None:
    asked = Asked.of(ExportOptions, given)
    backbone = asked.backbone(options := asked.options())
    output, source = Path(options.output or f"backbone{EXPORT_SUFFIXES[options.format]}"), Path(options.checkpoint)
    beside = output.with_suffix(".json")
    if output == beside or (output.exists() and source.exists() and output.samefile(source)):
        raise UsageError(f"-o {output} would overwrite the checkpoint or the JSON file: choose another name")
    if dist.rank() == 0:
        notes = {"format": options.format} | exports.describe(backbone, options)
        with creating(output) as partial, creating(beside) as partial_notes:
            notes |= exports.WRITERS[options.format](backbone, options, partial)
            partial_notes.write_text(json.dumps(notes, indent=2) + "\n")
    dist.rank_zero_info(f"wrote {output}, and {beside} with how to load it and prepare its input")
