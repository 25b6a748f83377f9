"""Was pretraining worth it? The same probe on other backbones, side by side."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from common import dist, run_folder
from common.options import Scope
from moco.checkpoints import files
from moco.checkpoints.weights import RANDOM
from moco.config.lincls import LinclsOptions
from moco.config.options import ENCODER_SETTINGS, PIXEL_SETTINGS
from moco.evaluate.scores import headline
from moco.evaluate.verdict import against_baselines
from moco.lincls.outcome import paired

_OF_THE_WEIGHTS = set(ENCODER_SETTINGS) - set(PIXEL_SETTINGS)
_COMPARED = ("mean_ap", "auc", "top1", "top1_interval", "balanced_top1", "knn_top1", "lr")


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
        has_begun = dist.from_rank_zero(partial(files.is_run_folder, output), "to look for the baseline")
        going_on = {"resume": str(output)} if has_begun else {}  # which may add epochs
        summary = probe(settings | going_on | {"pretrained": name, "weights_key": "", "output_dir": str(output)})
        rows[name] = {key: summary[key] for key in _COMPARED if key in summary}
        rows[name] |= dist.from_rank_zero(partial(paired, folder, output), "to compare the probes")

    width, key = max(8, *map(len, rows)), headline(ours)
    dist.rank_zero_info(
        f"\n{'backbone':<{width}}  {'top-1' if key == 'top1' else '  mAP'}  95% interval    kNN  our gain, paired"
    )
    for name, row in ({"ours": ours} | rows).items():
        knn = "" if row["knn_top1"] is None else f"{row['knn_top1']:.1f}"
        interval = "{:.1f} to {:.1f}".format(*row["top1_interval"]) if "top1_interval" in row else ""
        gain = "{:+.1f} ({:+.1f} to {:+.1f})".format(row["gain"], *row["gain_interval"]) if "gain" in row else ""
        dist.rank_zero_info(f"{name:<{width}}  {row[key]:5.1f}  {interval:>12}  {knn:>5}  {gain}".rstrip())
    summary = {**ours, "baselines": rows}
    dist.rank_zero_info(against_baselines(summary))
    if dist.rank() == 0:
        with run_folder.locked(folder):
            run_folder.write_summary(folder, {key: value for key, value in summary.items() if key != "folder"})
    return summary
