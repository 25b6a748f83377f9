"""`moco demo`: pretrain and probe on the images that come with the package."""

from pathlib import Path

from common import dist
from common.options import Given
from moco import demo
from moco.checkpoints.migration import RECIPES
from moco.lincls.setup import lincls
from moco.methods.table import METHOD_OPTIONS
from moco.pretrain.setup import pretrain

_PROBE = {
    "cache_features": True,
    "epochs": 20,
    "cos": True,
    "print_freq": 200,
    "save_freq": 20,
    "baselines": ["random"],
}
_FOR_BOTH = ("seed", "precision", "knn_k", "fast_path", "workers", "decode", "keep_decoded")


def run(given: Given) -> None:
    given = given.with_recipe(RECIPES.read(RECIPES.folder / "demo.yaml", METHOD_OPTIONS) | {"data": str(demo.DATA)})
    dist.rank_zero_info("1. Pretraining, without labels")
    pretrained = pretrain(given)
    if not pretrained.get("finished"):
        return
    dist.rank_zero_info("\n2. A linear classifier on the frozen features, and on a random network's")
    folder, shared = Path(pretrained["folder"]), {name: given.settings.get(name) for name in _FOR_BOTH}
    probed = lincls(Given({"pretrained": str(folder), "output_dir": str(folder / "lincls"), **shared}, _PROBE))
    before = probed["baselines"]["random"]
    dist.rank_zero_info("\naccuracy on 1,000 unseen images  before   after")
    if pretrained["knn_top1"] is not None:
        dist.rank_zero_info(
            f"nearest neighbours (kNN)         {pretrained['knn_top1_at_start']:6.1f}  {pretrained['knn_top1']:6.1f}"
        )
    dist.rank_zero_info(f"linear classifier                {before['top1']:6.1f}  {probed['top1']:6.1f}")
    dist.rank_zero_info(f"\nfor curves and pictures: tensorboard --logdir {folder}   or: moco report {folder}")
