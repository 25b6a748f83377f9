"""Was pretraining worth it? The same probe on other backbones, side by side."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from common import dist, run_folder
from common.options import Scope
from moco.checkpoints.weights import RANDOM
from moco.config.lincls import LinclsOptions
from moco.evaluate.verdict import against_baselines

_OF_THE_WEIGHTS = ("arch", "stem", "vit_heads", "image_size", "centre_crop", "mean", "std")
_COMPARED = ("top1", "top1_interval", "balanced_top1", "knn_top1", "lr")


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
        summary = probe(settings | {"pretrained": name, "output_dir": str(output)})
        rows[name] = {key: summary[key] for key in _COMPARED}

    width = max(8, *map(len, rows))
    dist.rank_zero_info(f"\n{'backbone':<{width}}  top-1  95% interval    kNN")
    for name, row in ({"ours": ours} | rows).items():
        knn = "" if row["knn_top1"] is None else f"{row['knn_top1']:.1f}"
        dist.rank_zero_info(
            f"{name:<{width}}  {row['top1']:5.1f}  {'{:.1f} to {:.1f}'.format(*row['top1_interval']):>12}  {knn:>5}"
        )
    summary = {**ours, "baselines": rows}
    dist.rank_zero_info(against_baselines(summary))
    if dist.rank() == 0:
        with run_folder.locked(folder):
            run_folder.write_summary(folder, {key: value for key, value in summary.items() if key != "folder"})
    return summary
