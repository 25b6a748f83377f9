"""`moco export`: a backbone or a classifier in another library's plain form, with its notes as JSON beside it."""

import json
from pathlib import Path

from common import dist
from common.errors import UsageError
from common.options import Given
from moco.checkpoints import exports
from moco.commands import outputs
from moco.commands.encoder import Asked
from moco.commands.table import EXPORT_SUFFIXES, ExportOptions
from moco.evaluate.classifier import Classifier
from moco.samples.seen import NOTHING


def run(given: Given) -> None:
    asked = Asked.of(ExportOptions, given)
    options, spec = asked.settings().options, asked.settings().spec
    kind = _format_for(options)
    output = Path(options.output or f"{'classifier' if options.classifier else 'backbone'}{EXPORT_SUFFIXES[kind]}")
    beside = output.with_suffix(".json")
    outputs.check(options, [output, beside], asked.inputs())
    seen = asked.weights.seen if asked.weights else NOTHING
    if options.classifier:
        classifier = Classifier(asked.weights, spec, None)
        export = exports.Export(classifier.network, spec, classifier, seen)
    else:
        export = exports.Export(asked.backbone(spec), spec, None, seen)
    if dist.rank() == 0:
        with outputs.creating(options, output) as partial, outputs.creating(options, beside) as partial_notes:
            exports.WRITERS[kind](export, notes := export.notes(kind), partial)
            partial_notes.write_text(json.dumps(notes, indent=2) + "\n")
    dist.rank_zero_info(f"wrote {output}, and {beside} with how to load it and prepare its input")
    if asked.weights and asked.weights.head and not options.classifier:
        dist.rank_zero_info("the probe's head was left out, so this gives features: --classifier keeps it")


def _format_for(options: ExportOptions) -> str:
    suffix = Path(options.output or "").suffix.lower().replace(".pth", ".pt")
    named = [kind for kind, its in EXPORT_SUFFIXES.items() if its.replace(".pth", ".pt") == suffix]
    if named and options.format not in (None, *named):
        raise UsageError(f"-o {options.output} is a name for {named[0]}, not for --format {options.format}")
    return options.format or next(iter(named), "onnx" if options.classifier else "torchvision")
