"""`moco report`: one self-contained HTML page about one or more runs, with the verdict first."""

import base64
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import numpy as np
from matplotlib.figure import Figure

from common import dist, metrics, run_folder
from common.errors import UsageError
from common.options import Given
from moco.checkpoints import migration
from moco.checkpoints.files import PATCHES
from moco.commands import outputs
from moco.commands.table import ReportOptions
from moco.evaluate.result import Result
from moco.evaluate.verdict import Verdict, judge

_CURVES = {
    "Curves": {
        "loss": "Loss",
        "contrastive_top1": "Contrastive accuracy, %",
        "knn_top1": "kNN accuracy, %",
        "top1": "Linear probe's accuracy, %",
        "mean_ap": "Linear probe's mean average precision, %",
        "lr": "Learning rate",
        "images_per_second": "Images a second",
    },
    "Health": {
        "matching_top1": "Views matched, % (should rise)",
        "effective_rank": "Effective rank (collapse: falls far)",
        "spread": "Spread (collapse: near 0)",
        "batch_norm_gap": "BatchNorm gap, points (cheating: large)",
        "alignment": "Alignment (how far two views differ)",
        "uniformity": "Uniformity (lower is better)",
        "positive_similarity": "Similarity of an image's two views",
        "negative_similarity": "Similarity of different images",
    },
}
_PICTURES = {
    "mistakes/confident": "The most confident errors",
    "mistakes/labels": "The likeliest wrong labels; mistakes.csv in the run folder has more",
    "masks/predictions": "Image, true mask and prediction, by the image's mean IoU",
    PATCHES: "Images beside their patches' three principal components",
    "views/pairs": "View pairs",
    "features/neighbours": "Nearest neighbours of the images on the left",
}
_COLOURS = ("#2563eb", "#ea580c", "#16a34a", "#9333ea", "#dc2626", "#0891b2", "#a16207", "#db2777")
_MOST_POINTS = 400

Points = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class _Run:
    folder: Path
    colour: str
    settings: dict[str, Any]
    result: Result
    rows: list[dict[str, float]]

    @property
    def is_probe(self) -> bool:
        return "pretrained" in self.settings

    @property
    def verdict(self) -> Verdict:
        return judge(self.result, self.rows, self.folder)

    def confusion(self) -> list[list[int | None]]:
        counts = {(true, predicted): count for true, predicted, count in self.result.figures["confusion"]}
        classes = range(len(self.result.figures["class_names"]))
        return [[counts.get((true, predicted)) for predicted in classes] for true in classes]

    def few_labels_chart(self) -> str:
        if curve := self.result.figures.get("top1_by_labels_a_class"):
            return _line_chart([(self.colour, [(int(count), top1) for count, top1 in curve.items()])], "labels a class")
        few = [(float(share.rstrip("%")), top1) for share, top1 in self.result.figures["few_label_top1"].items()]
        return _line_chart([(self.colour, [*few, (100, self.result.figures["top1"])])], "% of the labels")


def run(given: Given) -> None:
    options = ReportOptions(**given.settings)
    if not options.runs:
        raise UsageError("name one or more run folders")
    outputs.check(options, [options.output], [])
    outputs.check_suffix(options.output, ".html", ".htm")
    runs = [_read(number, folder) for number, folder in enumerate(_with_their_probes(map(Path, options.runs)))]
    compared = [run for run in runs if not run.is_probe] or runs
    names = list(dict.fromkeys(name for run in compared for name in run.settings))
    pictures = [(run, _pictures(run.folder)) for run in runs]
    template = jinja2.Template(Path(__file__).with_suffix(".html").read_text("utf-8"), autoescape=True)
    page = template.render(
        runs=runs,
        charts={heading: _charts(curves, runs) for heading, curves in _CURVES.items()},
        pictures=[
            (caption, run, base64.b64encode(found[tag]).decode())
            for tag, caption in _PICTURES.items()
            for run, found in pictures
            if tag in found
        ],
        compared=compared,
        setting_names=names,
        differing=[name for name in names if len({str(run.settings.get(name)) for run in compared}) > 1],
    )
    with outputs.creating(options, options.output) as partial:
        partial.write_text(page.lstrip(), "utf-8", errors="backslashreplace")
    dist.rank_zero_info(f"wrote {options.output}")


def _pictures(folder: Path) -> dict[str, bytes]:
    return metrics.read_pictures(folder) | {path.name: path.read_bytes() for path in folder.glob(PATCHES)}


def _with_their_probes(folders: Iterable[Path]) -> list[Path]:
    """Each run, followed by the probes of it that lie inside or beside it."""
    found: dict[Path, Path] = {}
    for folder in folders:
        if not run_folder.is_ours(folder):
            raise UsageError(f"{folder} is not a run folder: it has no {run_folder.CONFIG} that a run wrote")
        found.setdefault(folder.resolve(), folder)
        for other in filter(run_folder.is_ours, sorted([*folder.glob("*"), *folder.parent.glob("*")])):
            pretrained = _read_settings(other).get("pretrained")
            if pretrained and Path(pretrained).resolve().parent == folder.resolve():
                found.setdefault(other.resolve(), other)
    return list(found.values())


def _read_settings(folder: Path) -> dict[str, Any]:
    if not (settings := run_folder.read_settings(folder)):
        raise UsageError(f"{folder / run_folder.CONFIG} is damaged")
    return migration.recipe(settings)


def _read(number: int, folder: Path) -> _Run:
    try:
        rows = metrics.read_rows(folder)
    except json.JSONDecodeError as error:
        raise UsageError(f"{folder / metrics.ROWS} is damaged ({error})") from None
    result = Result.of(migration.summary(run_folder.read_summary(folder)))
    return _Run(folder, _COLOURS[number % len(_COLOURS)], _read_settings(folder), result, rows)


def _charts(curves: Mapping[str, str], runs: Sequence[_Run]) -> list[tuple[str, str]]:
    """A probe's steps and loss are not pretraining's, so where there are both kinds each chart shows one."""
    charts = []
    for name, caption in curves.items():
        shown = [run for run in runs if run.is_probe == (name in ("top1", "mean_ap"))] or runs
        series = [(run.colour, [(row["step"], row[name]) for row in run.rows if name in row]) for run in shown]
        if (series := [(colour, points) for colour, points in series if points]) and not _is_solved(shown):
            charts.append((caption, _line_chart(series, "step")))
    return charts


def _is_solved(runs: Sequence[_Run]) -> bool:
    """One point makes no curve."""
    return all(run.result.figures.get("solver") == "logistic" for run in runs)


def _line_chart(series: Iterable[tuple[str, Points]], x_label: str) -> str:
    """As an <svg> element. It holds no text of the user's."""
    figure, svg = Figure(figsize=(4.2, 2.4), layout="constrained"), io.StringIO()
    axes = figure.subplots()
    for colour, points in series:
        means = [part.mean(0) for part in np.array_split(np.array(points), min(len(points), _MOST_POINTS))]
        axes.plot(*np.transpose(means), color=colour, marker="." if len(points) < 30 else "")
    axes.set_xlabel(x_label)
    axes.grid(color="#e5e7eb")
    axes.spines[:].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return svg.getvalue()[svg.getvalue().index("<svg") :]
