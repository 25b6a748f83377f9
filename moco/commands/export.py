"""`moco export`: a backbone or a classifier in another library's plain form, with its notes as JSON beside it."""

import json
from pathlib import Path

from common import dist
from common.errors import UsageError
from common.files import creating
from common.options import Given
from moco.checkpoints import exports
from moco.checkpoints.format import LINCLS
from moco.commands import outputs
from moco.commands.encoder import Asked
from moco.commands.table import EXPORT_SUFFIXES, ExportOptions
from moco.evaluate.classifier import Classifier


def run(given: Given) -> None:
    asked = Asked.of(ExportOptions, given)
    options = asked.options()
    kind = options.format or _format_for(options)
    output = Path(options.output or f"{'classifier' if options.classifier else 'backbone'}{EXPORT_SUFFIXES[kind]}")
    beside = output.with_suffix(".json")
    if output == beside:
        raise UsageError(f"-o {output} would overwrite the JSON file that goes beside it: choose another name")

    def is_an_export(path: Path) -> bool:
        """Only the notes beside them tell the first release's, which lack `settings`."""
        is_released = beside.is_file() and _are_notes(beside) and "settings" not in json.loads(beside.read_bytes())
        return is_released or outputs.holding(exports.NOTES.encode())(path)

    outputs.check(options, output, is_an_export, asked.inputs())
    outputs.check(options, beside, _are_notes, asked.inputs())
    is_fine_tuned = asked.weights is not None and asked.weights.backbone_taught is not None
    if options.classifier:
        classifier = Classifier(asked.weights, options, None)
        export = exports.Export(classifier.network, options, classifier, is_fine_tuned)
    else:
        export = exports.Export(asked.backbone(options), options, None, is_fine_tuned)
    if dist.rank() == 0:
        with creating(output) as partial, creating(beside) as partial_notes:
            exports.WRITERS[kind](export, notes := export.notes(kind), partial)
            partial_notes.write_text(json.dumps(notes, indent=2) + "\n")
    dist.rank_zero_info(f"wrote {output}, and {beside} with how to load it and prepare its input")
    if asked.weights is not None and asked.weights.kind == LINCLS and not options.classifier:
        dist.rank_zero_warn("the probe's head was left out, so this gives features: --classifier keeps it")


def _format_for(options: ExportOptions) -> str:
    if not options.classifier:
        return "torchvision"
    return {".safetensors": "safetensors", ".pth": "torchvision"}.get(Path(options.output or "").suffix, "onnx")


def _are_notes(path: Path) -> bool:
    return bool(exports.settings_in(json.loads(path.read_bytes())))
