"""`moco export`: a backbone or a classifier in another library's plain form, with its notes as JSON beside it."""

import json
from pathlib import Path

from common import dist
from common.errors import UsageError
from common.files import creating
from common.options import Given
from moco.checkpoints import exports
from moco.commands import outputs
from moco.commands.encoder import Asked
from moco.commands.table import EXPORT_SUFFIXES, ExportOptions
from moco.evaluate.classifier import Classifier


def run(given: Given) -> None:
    asked = Asked.of(ExportOptions, given)
    options, spec = asked.settings().options, asked.settings().spec
    kind = options.format or _format_for(options)
    output = Path(options.output or f"{'classifier' if options.classifier else 'backbone'}{EXPORT_SUFFIXES[kind]}")
    beside = output.with_suffix(".json")
    if output == beside:
        raise UsageError(f"-o {output} would overwrite the JSON file that goes beside it: choose another name")

    outputs.check(options, output, outputs.holding(exports.NOTES.encode()), asked.inputs())
    outputs.check(options, beside, _are_notes, asked.inputs())
    is_fine_tuned = bool(asked.weights and asked.weights.seen)
    if options.classifier:
        classifier = Classifier(asked.weights, spec, None)
        export = exports.Export(classifier.network, spec, classifier, is_fine_tuned)
    else:
        export = exports.Export(asked.backbone(spec), spec, None, is_fine_tuned)
    if dist.rank() == 0:
        with creating(output) as partial, creating(beside) as partial_notes:
            exports.WRITERS[kind](export, notes := export.notes(kind), partial)
            partial_notes.write_text(json.dumps(notes, indent=2) + "\n")
    dist.rank_zero_info(f"wrote {output}, and {beside} with how to load it and prepare its input")
    if asked.weights and asked.weights.head and not options.classifier:
        dist.rank_zero_warn("the probe's head was left out, so this gives features: --classifier keeps it")


def _format_for(options: ExportOptions) -> str:
    if not options.classifier:
        return "torchvision"
    return {".safetensors": "safetensors", ".pth": "torchvision"}.get(Path(options.output or "").suffix, "onnx")


def _are_notes(path: Path) -> bool:
    return bool(exports.as_notes(json.loads(path.read_bytes())))
