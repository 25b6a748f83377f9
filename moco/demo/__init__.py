"""`moco demo`: pretrain and probe on the images that come with the package."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from common import dist
from common.options import Scope, read_config
from moco.commands.frame import run_command
from moco.config.options import RECIPES
from moco.config.pretrain import PretrainOptions
from moco.lincls.setup import lincls
from moco.pretrain.setup import pretrain

DATA = Path(__file__).parent / "fashion-mnist.npz"


def main(argv: Sequence[str] | None = None, prog: str | None = None) -> int:
    about = "Pretrain and probe on 6,000 Fashion-MNIST images. Takes every flag of pretraining."
    return run_command(demo, PretrainOptions, argv, prog, about)


def demo(given: Mapping[str, Any]) -> None:
    settings: dict[str, Any] = read_config(PretrainOptions, RECIPES / "demo.yaml") | {"data": str(DATA)} | dict(given)
    dist.rank_zero_info("1. Pretraining, without labels")
    pretrained = pretrain(settings)
    if not pretrained.get("finished"):
        return
    dist.rank_zero_info("\n2. A linear classifier on the frozen features, and on a random network's")
    folder, options = Path(pretrained["folder"]), PretrainOptions(**settings).settings(Scope.RECIPE, Scope.RUN)
    shared = {
        name: options[name] for name in ("seed", "precision", "knn_k", "fast_path", "workers", "decode", "keep_decoded")
    }
    quick = {
        "cache_features": True,
        "epochs": 20,
        "cos": True,
        "print_freq": 200,
        "save_freq": 20,
        "baselines": ["random"],
    }
    probed = lincls({"pretrained": str(folder), "output_dir": str(folder / "lincls"), **shared, **quick})
    before = probed["baselines"]["random"]
    dist.rank_zero_info("\naccuracy on 1,000 unseen images  before   after")
    if pretrained["knn_top1"] is not None:
        dist.rank_zero_info(
            f"nearest neighbours (kNN)         {pretrained['knn_top1_at_start']:6.1f}  {pretrained['knn_top1']:6.1f}"
        )
    dist.rank_zero_info(f"linear classifier                {before['top1']:6.1f}  {probed['top1']:6.1f}")
    dist.rank_zero_info(f"\nfor curves and pictures: tensorboard --logdir {folder}   or: moco report {folder}")
