"""`moco export`: a backbone or a classifier in another library's plain form, with notes and a script beside it."""

import json
import shutil
import tempfile
from pathlib import Path

from common import dist
from common.errors import UsageError
from common.options import Given
from moco.checkpoints import exports
from moco.commands import outputs
from moco.commands.encoder import Asked
from moco.commands.table import EXPORT_SUFFIXES, ExportOptions
from moco.evaluate.classifier import Classifier
from moco.evaluate.segmenter import Segmenter
from moco.models.backbones import with_its_config
from moco.models.heads import without_head
from moco.samples.seen import NOTHING


def run(given: Given) -> None:
    asked = Asked.of(ExportOptions, given)
    options, spec = asked.settings().options, with_its_config(asked.settings().spec)
    kind = _format_for(options)
    output = Path(options.output or f"{'classifier' if options.classifier else 'backbone'}{EXPORT_SUFFIXES[kind]}")
    outputs.check(options, [output, exports.notes_path(output)], asked.inputs())
    seen = asked.weights.seen if asked.weights else NOTHING
    if options.classifier and asked.weights and asked.weights.segments:
        if kind != "onnx":
            raise UsageError("a classifier of masks is exported as --format onnx")
        segmenter = Segmenter(asked.weights, spec, None)
        export = exports.Export(segmenter.patches.backbone, spec, segmenter, seen, resizing=segmenter.resizing)
    elif options.classifier:
        classifier = Classifier(asked.weights, spec, None)
        export = exports.Export(classifier.network, spec, classifier, seen)
    else:
        backbone, metric = without_head(asked.frozen(spec)), asked.weights.metric if asked.weights else None
        export = exports.Export(backbone, spec, None, seen, has_patches=options.patches, metric=metric)

    with tempfile.TemporaryDirectory() as folder:  # which files there are is known only once they are written
        made = exports.write(export, kind, Path(folder, output.name))
        places = [output.parent / path.relative_to(folder) for path in made]
        outputs.check(options, places, asked.inputs())
        if not options.overwrite:
            dist.from_rank_zero(lambda: _check_namesakes(output, Path(folder, output.name)), "to check the outputs")
        if dist.rank() == 0:
            for path, place in zip(made, places, strict=True):
                with outputs.creating(options, place) as partial:
                    shutil.move(path, partial)
    beside = [str(place) for place in places if output not in (place, place.parent)]
    dist.rank_zero_info(f"wrote {output}, and beside it how to load it and prepare its input: {', '.join(beside)}")
    if asked.weights and asked.weights.head and not options.classifier:
        dist.rank_zero_info("the probe's head was left out, so this gives features: --classifier keeps it")


def _check_namesakes(output: Path, made: Path) -> None:
    """model.pth and model.onnx share their notes and their script, so both must be fed alike and answer alike."""
    namesakes = {output.with_suffix(suffix) for suffix in (*EXPORT_SUFFIXES.values(), ".pt") if suffix} - {output}
    if exports.notes_path(output).is_file() and (others := sorted(filter(Path.is_file, namesakes))):
        then, now = (json.loads(exports.notes_path(path).read_bytes() or "{}") for path in (output, made))
        shared = then.keys() & now.keys() & {"preprocessing", "features", "metric"}
        if any(then.get(key) != now.get(key) for key in (*shared, "class_names")):
            raise UsageError(
                f"{exports.notes_path(output)} describes {others[0]}, which differs from this export: choose another "
                "name, or give --overwrite"
            )


def _format_for(options: ExportOptions) -> str:
    suffix = Path(options.output or "").suffix.lower().replace(".pth", ".pt")
    named = [kind for kind, its in EXPORT_SUFFIXES.items() if its and its.replace(".pth", ".pt") == suffix]
    if named and options.format not in (None, *named):
        raise UsageError(f"-o {options.output} is a name for {named[0]}, not for --format {options.format}")
    kind = options.format or next(iter(named), "onnx" if options.classifier or options.patches else "torchvision")
    if options.patches and (kind != "onnx" or options.classifier):
        raise UsageError("--patches goes with --format onnx, and without --classifier")
    return kind
