"""`moco pretrain`, or `main_moco.py`."""

from common import dist
from common.options import Given
from moco.evaluate.verdict import against_rivals
from moco.pretrain.setup import pretrain


def run(given: Given) -> None:
    if summary := pretrain(given):
        folder, has_labels = summary["folder"], summary["knn_top1"] is not None
        use = f"moco lincls --pretrained {folder}" if has_labels else f"moco embed {folder} -o features.npz"
        dist.rank_zero_info(f"next: {use}   or: moco report {folder}")
        if "comparison" in summary:
            dist.rank_zero_info("\n".join(["", *against_rivals(summary["comparison"], folder).lines]))
