"""--config auto."""

import numpy as np
import pytest
import torch
from helpers import ROOT, load, succeed, summary
from PIL import Image

from common.options import read_config
from moco.config.pretrain import PretrainOptions
from moco.data.survey import Survey
from moco.models import norm
from moco.pretrain import auto


@pytest.mark.parametrize("images", [8, 50, 5000, 1_281_167])
@pytest.mark.parametrize(("device", "devices"), [("cpu", 1), ("cuda", 1), ("cuda", 2)])
def test_the_recipe_fits_the_data_and_the_devices(images, device, devices):
    for side in (8, 28, 64, 3000):
        survey = Survey(((side, side),), None, (0.5,) * 3, (0.2,) * 3)
        derived = auto.derive(images, survey, torch.device(device), devices, {})
        assert derived.keys() <= auto.NAMES
        options = PretrainOptions(**{name: value for name, (value, _) in derived.items()})
        assert options.batch_size <= images
        with_queue = auto.derive(images, survey, torch.device(device), devices, {"method": "queue"})
        assert options.batch_size <= with_queue["moco_k"][0] <= images
        assert with_queue["mask_own_keys"][0] is True
        assert options.image_size <= max(16, side)
        assert norm.default_groups(options.batch_size, devices) % devices == 0


def derive(side, device="cuda", **fixed):
    survey = Survey(((side, side),), None, (0.5,) * 3, (0.2,) * 3)
    return {name: value for name, (value, _) in auto.derive(50_000, survey, torch.device(device), 1, fixed).items()}


def test_a_cpu_gets_the_fast_recipe_and_a_gpu_moco_v2():
    small, large = derive(32, "cpu"), derive(500)
    assert derive(32)["method"] == "queue"
    assert small.keys() | large.keys() == auto.NAMES
    fast = read_config(PretrainOptions, ROOT / "configs/cifar10-fast.yaml")
    for name in small.keys() - {"arch", "stem", "batch_size", "mean", "std", "epochs", "warmup_epochs"}:
        assert small[name] == fast[name], name
    v2 = PretrainOptions(**read_config(PretrainOptions, ROOT / "configs/mocov2.yaml"))
    for name in ("method", "optimizer", "lr", "batch_size", "moco_t", "mlp", "aug_plus", "symmetric"):
        assert large[name] == getattr(v2, name), name


@pytest.mark.parametrize(
    ("fixed", "expected"),
    [
        ({"moco_k": 512}, {"method": "queue", "optimizer": "sgd", "lr": 0.06}),
        ({"bn_groups": 2}, {"method": "queue"}),
        ({"init_from": "weights.pth"}, {"method": "queue", "lr": 0.006}),
        ({"method": "queue", "optimizer": "adamw"}, {"lr": 0.002, "weight_decay": 0.05}),
        ({"optimizer": "sgd"}, {"method": "v3", "lr": 0.3}),  # v3 scales it to the batch itself
        ({"arch": "vit_small"}, {"method": "v3", "optimizer": "adamw", "lr": 1.5e-4}),
        ({"optimizer": "adamw"}, {"method": "v3", "lr": 0.004}),
        ({"method": "v3", "init_from": "weights.pth"}, {"optimizer": "adamw", "lr": 0.0004}),
        ({"method": "v3", "image_size": 224}, {"predictor": True, "moco_m": 0.99, "optimizer": "adamw"}),
    ],
)
def test_the_rest_of_the_recipe_follows_what_was_given(fixed, expected):
    derived = derive(32, "cpu", **fixed)
    assert {name: derived[name] for name in expected} == pytest.approx(expected)
    PretrainOptions(**derived, **fixed)  # refuses settings that contradict each other


def test_it_runs_on_fifty_photos_says_why_and_resumes(tmp_path, capsys):
    (tmp_path / "photos").mkdir()
    rng = np.random.default_rng(0)
    for number in range(50):
        Image.fromarray(rng.integers(0, 256, (6, 8, 3), np.uint8)).resize((400, 300)).save(f"photos/{number}.jpg")
    command = ("pretrain", "--config", "auto", "photos", "--device", "cpu", "--knn-freq", 0)
    succeed(*command, "--max-steps", 1)
    log = capsys.readouterr()
    assert "--image-size 64            images are about 300 px" in log.out
    assert not log.err
    succeed(*command, "--max-steps", 2)
    (folder,) = (tmp_path / "runs").iterdir()
    assert (summary(folder)["restarts"], load(folder)["settings"]["method"]) == (1, "v3")
    capsys.readouterr()
    succeed(*command, "--dry-run", "--moco-m", PretrainOptions.moco_m)
    log = capsys.readouterr().out
    assert "--moco-m " not in log
    assert folder.name not in log
