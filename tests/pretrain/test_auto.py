"""--config auto."""

import itertools
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from helpers import load, succeed, summary
from PIL import Image

from common.errors import UsageError
from common.options import Given
from moco.config.resolve import Facts
from moco.config.spec import EncoderSpec
from moco.methods.method import Progress
from moco.methods.table import METHODS, QueueOptions
from moco.models.backbones import build, check_spec
from moco.pretrain.settings import decide, method_class, warnings_about, with_implied
from moco.pretrain.setup import check_recipe

FACTS = Facts(images=50_000, side=32, mean=(0.5,) * 3, std=(0.2,) * 3)
FROM_SCRATCH = [name for name, entry in METHODS.items() if not entry.load().has_stages]


def resolved(facts=FACTS, **typed):
    facts = replace(facts, weights_size=224) if "init_from" in typed else facts
    return decide(with_implied(Given({"auto": True, **typed})), None, facts)


@pytest.mark.parametrize(
    "typed",
    [{}, {"arch": "vit_small"}, {"arch": "vit_small", "stem": "small"}, {"init_from": "weights"}, {"moco_k": 8}]
    + [{"method": name} for name in FROM_SCRATCH]
    + [{"predictor": False}, {"optimizer": "lars"}],
    ids=str,
)
def test_whatever_the_data_and_the_devices_the_recipe_can_run_and_draws_no_warning(typed):
    places = (("cpu", 1), ("cuda", 1), ("cuda", 2))
    for images, side, (device, devices) in itertools.product((8, 50, 5000, 1_281_167), (8, 28, 100, 3000), places):
        facts = replace(FACTS, images=images, side=side, device=device, devices=devices)
        result = resolved(facts, **typed)
        check_spec(result.spec)
        assert [
            *check_recipe(
                method_class(vars(result.options)),
                result.options,
                replace(facts, weights_size=224 if "init_from" in typed else None),
            ),
            *warnings_about(Given({"auto": True, **typed}), result),
        ] == []
        assert vars(result.options).items() >= typed.items()
        assert {name for name, origin in result.origins.items() if origin == "derived"} <= {*result.reasons, "method"}


def test_refine_needs_weights_and_then_runs_on_any_data_and_devices():
    with pytest.raises(UsageError, match="needs trained weights"):
        resolved(method="refine")
    for images, (device, devices) in itertools.product((8, 5000), (("cpu", 1), ("cuda", 2))):
        facts = replace(FACTS, images=images, device=device, devices=devices, weights_size=224)
        options = resolved(facts, method="refine", init_from="weights", arch="vit_small").options
        assert [*check_recipe(method_class(vars(options)), options, facts)] == []
        assert (options.image_size, options.view_size, bool(options.stored_views)) == (224, 112, device == "cpu")


def test_the_step_size_follows_the_batch_and_is_gentler_on_pretrained_weights():
    def peak(name, **typed):
        options = resolved(method=name, optimizer="sgd", warmup_epochs=0, **typed).options
        with torch.device("meta"):
            return METHODS[name].load()(options, partial(build, EncoderSpec("convnet"))).lr(Progress(0, 0, 0))

    for name in FROM_SCRATCH:
        assert peak(name, batch_size=128) == pytest.approx(2 * peak(name, batch_size=64))
        assert peak(name, init_from="weights", batch_size=128) == pytest.approx(peak(name, batch_size=128) / 10)


def test_the_batch_is_the_largest_that_fits_unless_it_is_given():
    facts = replace(FACTS, device="cuda", devices=2, fits=lambda options: options.batch_size <= 100)
    assert (resolved(facts).options.batch_size, resolved(facts).reasons["batch_size"]) == (
        64,
        "4 or more steps an epoch, and at most 64 to fit the GPU's memory",
    )
    assert resolved(facts, batch_size=512).options.batch_size == 512
    assert resolved(replace(facts, fits=lambda options: False)).options.batch_size == 8


@pytest.mark.slow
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
    succeed(*command, "--dry-run", "--moco-m", QueueOptions.moco_m)
    log = capsys.readouterr().out
    assert "--moco-m " not in log
    assert folder.name not in log


def test_a_vit_trains_on_28_px_images(images, capsys):
    succeed("pretrain", images, "--config", "auto", "-a", "vit_small", "--max-steps", 1, "--knn-freq", 0)
    assert "--image-size 32 " in capsys.readouterr().out


def test_check_shows_the_views_that_the_run_trains_on(images, tmp_path, capsys):
    def choices():
        return [line for line in capsys.readouterr().out.splitlines() if line.startswith("auto")]

    flags = (images, "--config", "auto", "-a", "vit_small")
    succeed("check", *flags, "--dry-run")
    previewed = choices()
    assert not any(tmp_path.iterdir())
    succeed("pretrain", *flags, "--dry-run")
    assert previewed == choices() != []
    succeed("check", *flags)
    assert np.asarray(Image.open("views.png")).std() > 30


@pytest.mark.parametrize(("side", "size"), [(32, 64), (64, 64), (160, 160), (3000, 224)])
def test_from_public_weights_a_cpu_takes_fewer_steps_rather_than_smaller_views(side, size):
    options = resolved(replace(FACTS, side=side), init_from="weights", teacher="other", method="adapt").options
    assert (options.image_size, options.freeze_bn) == (size, True)
    images = options.steps * options.batch_size if options.steps else options.epochs * FACTS.images
    assert images * size**2 == pytest.approx(50_000 * 64**2, rel=0.05)


def test_without_a_teacher_a_run_from_weights_is_short_or_anchored():
    usual = resolved(init_from="weights").options
    assert (usual.steps, usual.anchor) == (200, 0)
    assert resolved(init_from="weights", epochs=1).options.anchor > 0
    assert resolved(init_from="weights", time="9m").options.anchor > 0
    assert resolved(init_from="weights", epochs=9, teacher="other", method="adapt").options.anchor == 0
