"""`moco pretrain`, or `main_moco.py`."""

from common import dist
from common.options import Given
from moco.evaluate.result import Result
from moco.evaluate.verdict import against_start
from moco.pretrain.setup import pretrain


def run(given: Given) -> None:
    if not (summary := pretrain(given)):
        return
    folder, result = summary["folder"], Result.of(summary)
    has_labels = result.value is not None or result.baselines
    use = f"moco lincls --pretrained {folder}" if has_labels else f"moco embed {folder} -o features.npz"
    dist.rank_zero_info(f"next: {use}   or: moco report {folder}")
    if result.baselines is not None:
        dist.rank_zero_info("\n".join(["", *against_start(result, folder).lines]))
    elif "outcome" in summary:
        dist.rank_zero_info(summary["outcome"])
