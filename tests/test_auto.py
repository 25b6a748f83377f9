"""--config auto."""

import numpy as np
import pytest
import torch
from helpers import load, succeed, summary
from PIL import Image

from moco import norm
from moco.data.survey import Survey
from moco.pretrain import auto
from moco.pretrain.options import PretrainOptions


@pytest.mark.parametrize("images", [8, 50, 5000, 1_281_167])
@pytest.mark.parametrize(("device", "devices"), [("cpu", 1), ("cuda", 1), ("cuda", 2)])
def test_the_recipe_fits_the_data_and_the_devices(images, device, devices):
    for side in (8, 28, 64, 3000):
        survey = Survey(((side, side),), None, (0.5,) * 3, (0.2,) * 3)
        derived = auto.derive(images, survey, torch.device(device), devices, {})
        assert derived.keys() == auto.NAMES
        options = PretrainOptions(**{name: value for name, (value, _) in derived.items()})
        assert options.batch_size <= options.moco_k <= images
        assert options.image_size <= max(16, side)
        assert norm.default_groups(options.batch_size, devices) % devices == 0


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
    assert (summary(folder)["restarts"], load(folder)["settings"]["mask_own_keys"]) == (1, True)
    capsys.readouterr()
    succeed(*command, "--dry-run", "--moco-m", PretrainOptions.moco_m)
    log = capsys.readouterr().out
    assert "--moco-m" not in log
    assert folder.name not in log
