"""Was pretraining worth it? The same probe on other backbones, side by side."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from common import dist, run_folder
from common.options import Scope
from moco.checkpoints import files
from moco.checkpoints.named import RANDOM
from moco.config.lincls import LinclsOptions
from moco.config.spec import ENCODER_SETTINGS, PIXEL_SETTINGS
from moco.evaluate.result import MEAN_IOU, TOP1, Outcomes, Result
from moco.evaluate.verdict import against_baselines

_OF_THE_WEIGHTS = set(ENCODER_SETTINGS) - set(PIXEL_SETTINGS)
_COMPARED = (
    "mean_iou",
    "mean_iou_interval",
    "mean_ap",
    "auc",
    "top1",
    "top1_interval",
    "balanced_top1",
    "knn_top1",
    "lr",
)


def compare(
    ours: Mapping[str, Any], options: LinclsOptions, probe: Callable[[dict[str, Any]], dict[str, Any]]
) -> dict[str, Any]:
    """Each baseline is a run of its own inside the folder, so it resumes like any other."""
    folder, rows = Path(ours["folder"]), {}
    for name in options.baselines:
        dist.rank_zero_info(f"\nbaseline: {name}")
        settings = options.settings(Scope.RECIPE, Scope.RUN)
        if name != RANDOM:  # other weights are fed as they were trained; a random backbone, as ours is
            settings = {key: value for key, value in settings.items() if key not in _OF_THE_WEIGHTS}
        output = folder / "baselines" / re.sub(r"[^\w.-]+", "_", name)[-100:]
        if dist.from_rank_zero(partial(files.is_run_folder, output), "to look for the baseline"):
            settings["resume"] = str(output)  # which may add epochs
        summary = probe(settings | {"pretrained": name, "weights_key": "", "output_dir": str(output)})
        rows[name] = {key: summary[key] for key in _COMPARED if key in summary}
        rows[name] |= dist.from_rank_zero(partial(_paired_gain, folder, output), "to compare the probes")

    summary = {**ours, "baselines": rows}
    _print_table(Result.of(summary))
    if dist.rank() == 0:
        with run_folder.locked(folder):
            run_folder.write_summary(folder, {key: value for key, value in summary.items() if key != "folder"})
    return summary


def _paired_gain(ours: Path, theirs: Path) -> dict[str, Any]:
    first, second = Outcomes.read(ours), Outcomes.read(theirs)
    return first.gain_over(second) if first and second else {}


def _print_table(result: Result) -> None:
    rows = {"ours": result.figures} | {baseline.name: baseline.figures for baseline in result.baselines or ()}
    width, metric = max(8, *map(len, rows)), {TOP1: "top-1", MEAN_IOU: "mIoU"}.get(result.metric, "mAP")
    knn = "kNN" if result.metric == TOP1 else ""
    dist.rank_zero_info(f"\n{'backbone':<{width}}  {metric:>5}  95% interval  {knn:>5}  our gain, paired")
    for name, row in rows.items():
        knn = "" if row.get("knn_top1") is None else f"{row['knn_top1']:.1f}"
        ends = row.get(f"{result.metric}_interval")
        interval = "{:.1f} to {:.1f}".format(*ends) if ends else ""
        gain = "{:+.1f} ({:+.1f} to {:+.1f})".format(row["gain"], *row["gain_interval"]) if "gain" in row else ""
        dist.rank_zero_info(f"{name:<{width}}  {row[result.metric]:5.1f}  {interval:>12}  {knn:>5}  {gain}".rstrip())
    dist.rank_zero_info(against_baselines(result))
