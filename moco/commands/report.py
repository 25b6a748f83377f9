"""`moco report`: one self-contained HTML page about one or more runs, with the verdict first."""

import base64
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

import yaml

from common import dist, metrics, run_folder
from common.errors import UsageError
from common.files import creating
from common.options import Options, option
from moco.commands.charts import COLOURS, line_chart
from moco.commands.frame import run_command
from moco.lincls import baselines

_CURVES = {
    "Curves": {
        "loss": "Loss (it rises while the queue fills)",
        "contrastive_top1": "Contrastive accuracy, %",
        "knn_top1": "kNN accuracy, %",
        "top1": "Linear probe's accuracy, %",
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
_PICTURES = {"views/pairs": "View pairs", "features/neighbours": "Nearest neighbours of the images on the left"}
_MATRIX_CLASSES = 30
_STYLE = """
body{font:15px/1.5 system-ui,sans-serif;color:#111827;background:#fff;max-width:1100px;margin:2em auto;padding:0 1em}
h2{margin-top:1.8em;border-bottom:1px solid #e5e7eb}h3,p,td,figcaption{overflow-wrap:anywhere}h3{margin:.3em 0}
.grid{display:grid;grid-template-columns:repeat(auto-fill,minmax(min(320px,100%),1fr));gap:1em}
.wide{grid-template-columns:repeat(auto-fill,minmax(min(500px,100%),1fr))}
figure{margin:0}figcaption{font-weight:600}svg text{font-size:11px;fill:#4b5563}
img{width:100%;image-rendering:pixelated}
.verdict{padding:.5em 1em;margin:.7em 0;border-radius:6px;background:#f3f4f6}
.good{background:#dcfce7}.bad{background:#fee2e2}
.verdict p{margin:.3em 0}.scroll{overflow-x:auto}table{border-collapse:collapse;margin:.7em 0}
th,td{padding:.2em .7em;text-align:right;border-bottom:1px solid #e5e7eb}th:first-child,td:first-child{text-align:left}
"""


@dataclass(frozen=True)
class ReportOptions(Options):
    """the report"""

    runs: tuple[str, ...] = option((), "run folders, of pretraining or the probe", positional="RUN...")
    output: str = option("report.html", "the page to write", "-o")


@dataclass(frozen=True)
class _Run:
    number: int
    folder: Path
    settings: dict[str, Any]
    summary: dict[str, Any]
    rows: list[dict[str, float]]

    @property
    def title(self) -> str:
        return f'<span style="color:{COLOURS[self.number % len(COLOURS)]}">&#9632;</span> {escape(str(self.folder))}'


def main(argv: Sequence[str] | None = None, prog: str | None = None) -> int:
    return run_command(report, ReportOptions, argv, prog, "Write one self-contained HTML page about one or more runs.")


def report(given: Mapping[str, Any]) -> None:
    options = ReportOptions(**given)
    if not options.runs:
        raise UsageError("name one or more run folders")
    runs = [_read(number, folder) for number, folder in enumerate(_with_their_probes(map(Path, options.runs)))]
    sections = {"Verdict": "".join(map(_verdict, runs))}
    for heading, curves in _CURVES.items():
        sections[heading] = _grid(_chart(name, title, runs) for name, title in curves.items())
    pictures = [(run, metrics.read_pictures(run.folder)) for run in runs]
    sections["Pictures"] = _grid(
        (
            _picture(f"{title}<br>{run.title}", found[tag])
            for tag, title in _PICTURES.items()
            for run, found in pictures
            if tag in found
        ),
        "wide",
    )
    sections["Probes and baselines"] = "".join(_probe(run) for run in runs if "top1_interval" in run.summary)
    sections["Settings"] = _settings([run for run in runs if "method" in run.settings] or runs)
    body = "".join(f"<h2>{heading}</h2>\n{content}\n" for heading, content in sections.items() if content)
    head = '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    with creating(Path(options.output)) as partial:
        page = f"{head}<title>MoCo report</title><style>{_STYLE}</style><h1>MoCo report</h1>\n{body}</html>\n"
        partial.write_text(page, "utf-8", errors="backslashreplace")
    dist.rank_zero_info(f"wrote {options.output}")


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
    try:
        return dict(yaml.safe_load((folder / run_folder.CONFIG).read_bytes()))
    except (yaml.YAMLError, TypeError, ValueError):
        raise UsageError(f"{folder / run_folder.CONFIG} is damaged") from None


def _read(number: int, folder: Path) -> _Run:
    try:
        return _Run(number, folder, _read_settings(folder), run_folder.read_summary(folder), metrics.read_rows(folder))
    except json.JSONDecodeError as error:
        raise UsageError(f"{folder / metrics.ROWS} is damaged ({error})") from None


def _verdict(run: _Run) -> str:
    summary, step = run.summary, run.rows[-1]["step"] if run.rows else 0
    lines = [text[0].upper() + text[1:] + "." for text in summary.get("warnings", {}).values()]
    mood = "bad" if lines else ""
    knn = [row["knn_top1"] for row in run.rows if "knn_top1" in row]
    matched = [row["matching_top1"] for row in run.rows if "matching_top1" in row]
    if "top1_interval" in summary:
        lines.append(
            "Linear probe: {:.1f}% (95% interval {:.1f} to {:.1f}).".format(summary["top1"], *summary["top1_interval"])
        )
        lines += (
            [baselines.verdict(summary)]
            if "baselines" in summary
            else ["To see if it was worth it, add --baselines random."]
        )
    elif len(knn) > 1 or len(matched) > 1:
        name, values, least = (
            ("kNN accuracy", knn, 2) if len(knn) > 1 else ("Without labels: views matched", matched, 5)
        )
        worked = not lines and values[-1] - values[0] >= least
        mood = "good" if worked else mood
        opening = (
            "It is learning. "
            if worked and not summary.get("finished")
            else "It worked. "
            if worked
            else ""
            if lines
            else "No clear gain. "
        )
        lines.insert(0, f"{opening}{name} went from {values[0]:.1f}% to {values[-1]:.1f}%.")
    if not (summary.get("finished") and summary["step"] >= step):
        lines.append(f"The run is not finished: its log ends at step {step:,}.")
    if summary.get("skipped"):
        lines.append(f"{summary['skipped']:,} unreadable images were skipped, such as {summary['skipped_files'][0]}.")
    lines = lines or ["The run finished without checks: --knn-freq was 0."]
    return (
        f'<div class="verdict {mood}"><h3>{run.title}</h3>{"".join(f"<p>{escape(line)}</p>" for line in lines)}</div>'
    )


def _chart(name: str, title: str, runs: Sequence[_Run]) -> str:
    """A probe's steps and loss are not pretraining's, so where there are both kinds each chart shows one."""
    shown = [run for run in runs if ("method" in run.settings) != (name == "top1")] or runs
    return line_chart(
        title, {run.number: [(row["step"], row[name]) for row in run.rows if name in row] for run in shown}
    )


def _grid(figures: Iterable[str], style: str = "") -> str:
    content = "".join(figures)
    return content and f'<div class="grid {style}">{content}</div>'


def _picture(caption: str, png: bytes) -> str:
    return (
        f'<figure><figcaption>{caption}</figcaption><img alt="" '
        f'src="data:image/png;base64,{base64.b64encode(png).decode()}"></figure>'
    )


def _table(head: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    """`head` is HTML; the cells are text."""

    def cell(value: object) -> str:
        return f"<td>{escape('' if value is None else f'{value:.1f}' if isinstance(value, float) else str(value))}</td>"

    body = "".join(f"<tr>{''.join(map(cell, row))}</tr>" for row in rows)
    return f'<div class="scroll"><table><tr>{"".join(f"<th>{text}</th>" for text in head)}</tr>{body}</table></div>'


def _probe(run: _Run) -> str:
    summary, names = run.summary, run.summary["class_names"]
    backbones = [
        (
            name,
            row["top1"],
            "{:.1f} to {:.1f}".format(*row["top1_interval"]),
            row["balanced_top1"],
            row["knn_top1"],
            f"{row['lr']:g}",
        )
        for name, row in ({"ours": summary} | summary.get("baselines", {})).items()
    ]
    parts = [
        f"<h3>{run.title}</h3>",
        _table(["backbone", "top-1", "95% interval", "balanced", "kNN", "rate"], backbones),
    ]
    if few := summary.get("few_label_top1"):
        points = [(float(share.rstrip("%")), top1) for share, top1 in few.items()] + [(100, summary["top1"])]
        parts.append(_grid([line_chart("Top-1 with fewer labels, %", {run.number: points}, "% of the labels")]))
    counts = {(true, predicted): count for true, predicted, count in summary["confusion"]}
    if len(names) <= _MATRIX_CLASSES:
        rows = [
            (name, summary["per_class_top1"].get(name), *(counts.get((i, j)) for j in range(len(names))))
            for i, name in enumerate(names)
        ]
        parts.append(_table(["true class, and what it was taken for", "top-1", *map(escape, names)], rows))
    else:
        worst = sorted(summary["per_class_top1"].items(), key=lambda item: item[1])[:_MATRIX_CLASSES]
        parts.append(_table(["the hardest classes", "top-1"], worst))
    return "".join(parts)


def _settings(runs: Sequence[_Run]) -> str:
    def table(names: Iterable[str]) -> str:
        return _table(
            ["", *(run.title for run in runs)],
            [(name, *(str(run.settings.get(name, "")) for run in runs)) for name in names],
        )

    names = list(dict.fromkeys(name for run in runs for name in run.settings))
    differing = [name for name in names if any(run.settings.get(name) != runs[0].settings.get(name) for run in runs)]
    return (table(differing) if differing else "") + f"<details><summary>All settings</summary>{table(names)}</details>"
