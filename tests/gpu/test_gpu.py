"""What needs CUDA. `make test` runs these on a GPU where there is one, and always on the pretend GPU."""

import gc
import sys

import numpy as np
import pytest
import torch
from helpers import PROBE, TINY, fashion, losses, succeed, summary, write_folder

from moco.engine.executor import Executor
from moco.pretrain.task import Pretraining

pytestmark = pytest.mark.gpu
PRETENDING = "pretend_gpu" in sys.modules  # where a view takes a tenth of a second
SIZES = "--image-size 8 -b 8" if PRETENDING else "--image-size 64 -b 24"
RUN = (*TINY, *f"--device cuda -a resnet18 {SIZES} --epochs 6 --lr 0.003 --aug-plus --knn-freq 0".split())
ON_CUDA = ("--device", "cuda")
HOLDS = 1 if PRETENDING else 2  # steps in an epoch

RECIPES = {
    "v2": "--no-mask-own-keys",
    "masked": "--mask-own-keys",
    "symmetric": "--symmetric --mask-own-keys --moco-m-cos",
    "lars": "--method v3 --moco-mlp-dim 64 --optimizer lars --moco-m-cos",
    "muon": "--method v3 --moco-mlp-dim 64 --optimizer muon --no-predictor",
    "adamw": "--method v3 --moco-mlp-dim 64 --optimizer adamw --lr 0.001",
    "sce": "--method sce --soft-share 0.5 --symmetric --projector 64 --moco-mlp-dim 64 --extra-crops 6 --mask-own-keys",
}
CASES = [(name, precision) for name in RECIPES for precision in ("fp32", "bf16")]
if PRETENDING:  # each recipe once, and only the first with a ResNet
    RECIPES = {name: flags if name == "v2" else f"{flags} -a convnet" for name, flags in RECIPES.items()}
    CASES = list(zip(RECIPES, ("fp32", "fp32", "bf16", "fp32", "bf16", "fp32", "bf16"), strict=True))
else:
    RECIPES["adamw"] += " -a vit_small"


@pytest.fixture(scope="module")
def data(images, tmp_path_factory):
    if not PRETENDING:
        return images
    return write_folder(tmp_path_factory.mktemp("data") / "few", fashion(classes=2, train=4, val=2))


@pytest.fixture(autouse=True)
def sized_for_the_device(request):
    if PRETENDING:
        request.getfixturevalue("short_resnet")


@pytest.mark.parametrize(("recipe", "precision"), CASES)
def test_the_fast_path_is_on_and_follows_the_plain_one(data, tmp_path, capsys, recipe, precision):
    """Three steps: at this size, more of them magnify the paths' rounding until correct code would fail."""
    command = ("pretrain", data, *RUN, *RECIPES[recipe].split(), "--precision", precision, "--max-steps", 3)
    succeed(*command, "--output-dir", "fast")
    log = capsys.readouterr()
    assert "plain PyTorch" not in log.out
    assert "no CUDA graph" not in log.out + log.err
    assert "(" not in "".join(line for line in log.out.splitlines() if line.startswith("speed-ups"))
    assert ("speed-ups  residual-gradient, stem-pool, space-to-depth" in log.out) == (" -a " not in RECIPES[recipe])
    assert ("batched-muon" in log.out) == (recipe == "muon")
    succeed(*command, "--output-dir", "plain", "--no-fast-path")
    assert losses(tmp_path / "fast") == pytest.approx(losses(tmp_path / "plain"), rel=0.05, abs=0.05)


def test_deep_bands_take_the_fast_path_to_a_solved_probe(tmp_path, capsys):
    images = np.random.default_rng(0).integers(0, 4096, (8 if PRETENDING else 48, 12, 12, 4), np.uint16)
    np.savez("bands.npz", x=images, y=np.arange(len(images)) % 2)
    command = ("pretrain", "bands.npz", *RUN, "-a", "convnet", "--max-steps", 1, "--output-dir")
    succeed(*command, "fast")
    assert "plain PyTorch" not in capsys.readouterr().out
    succeed(*command, "plain", "--no-fast-path")
    assert losses(tmp_path / "fast") == pytest.approx(losses(tmp_path / "plain"), rel=0.02)
    for device in ("cuda", "cpu"):
        succeed(
            "lincls",
            "--pretrained",
            "fast",
            "--solver",
            "logistic",
            "--precision",
            "fp32",
            "--device",
            device,
            "--output-dir",
            device,
        )
    assert summary(tmp_path / "cuda")["val_loss"] == pytest.approx(summary(tmp_path / "cpu")["val_loss"], rel=0.1)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_trains_resumes_probes_and_embeds(data, tmp_path, precision):
    half = ("--precision", precision)
    small = ("-a", "convnet") if PRETENDING else ()
    command = ("pretrain", data, *RUN, *small, *half, "--keep-decoded", 0, "--epochs", 2, "--output-dir", "run")
    succeed(*command, "--max-steps", 1)
    succeed(*command, "--knn-freq", 1)
    assert len(losses(tmp_path / "run")) == 2 * HOLDS
    cached = ["--cache-features"] if precision == "fp16" else []
    succeed("lincls", "--pretrained", "run", *PROBE, *ON_CUDA, *half, *cached, "--output-dir", "probe")
    assert summary(tmp_path / "probe")["knn_top1"] > 50
    succeed("embed", "run", *ON_CUDA, *half, "-o", "gpu.npz")
    succeed("embed", "run", "--device", "cpu", "--precision", "fp32", "-o", "cpu.npz")
    got, want = (np.load(f"{device}.npz")["features"] for device in ("gpu", "cpu"))
    assert np.linalg.norm(got - want) < 0.03 * np.linalg.norm(want)


def test_a_teacher_and_frozen_batch_norm_take_the_fast_path(data, pretrained, tmp_path, capsys):
    weights = ("-a", "convnet", "--init-from", pretrained, "--teacher", pretrained, "--teacher-size", 8)
    unlabelled = data / "train/trouser"  # so that no comparison is run
    command = ("pretrain", unlabelled, *RUN, *weights, "-b", 4, "--freeze-bn", "--head-warmup", 1, "--max-steps", 3)
    succeed(*command, "--output-dir", "fast")
    log = capsys.readouterr()
    assert "speed-ups  frozen-norm\n" in log.out
    assert "no CUDA graph" not in log.out + log.err
    succeed(*command, "--output-dir", "plain", "--no-fast-path")
    assert losses(tmp_path / "fast") == pytest.approx(losses(tmp_path / "plain"), rel=0.05, abs=0.05)


@pytest.mark.parametrize("flags", ["--fast-path", "--no-fast-path --method v3 --optimizer muon --moco-mlp-dim 64"])
def test_a_step_never_waits_for_the_device(data, monkeypatch, flags):
    step, calls = Pretraining.step, []

    def strict_step(self, *args):
        torch.cuda.set_sync_debug_mode("error" if calls else "default")  # the first one checks its graph
        calls.append(self)
        try:
            return step(self, *args)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Pretraining, "step", strict_step)
    batches = Pretraining.batches  # made in advance: the mode holds for the feed's threads too, which do wait
    monkeypatch.setattr(Pretraining, "batches", lambda self, steps: iter(list(batches(self, steps))))
    succeed("pretrain", data, *RUN, *(("-a", "convnet") if PRETENDING else ()), *flags.split(), "--max-steps", 3)
    assert len(calls) == 3


def test_a_run_that_has_ended_holds_no_memory(data, monkeypatch):
    """Without the garbage collector's help: it knows nothing of the GPU's memory, and may not come for a long time."""
    held, step = [], Executor.step
    monkeypatch.setattr(Executor, "step", lambda *args: held.append(torch.cuda.memory_allocated()) or step(*args))
    monkeypatch.setattr(gc, "collect", lambda: None)
    command = ("pretrain", data, *RUN, "-a", "convnet", "--moco-k", 2**14, "--max-steps", 1, "--output-dir")
    gc.disable()
    try:
        succeed(*command, "first")
        after_one = torch.cuda.memory_allocated()
        succeed(*command, "second")
        after_two = torch.cuda.memory_allocated()
    finally:
        gc.enable()
    queue = 4 * 128 * 2**14
    assert held[1] - after_one >= queue
    # cuBLAS keeps a workspace of up to 33 MiB for each stream that a capture used.
    assert after_two - after_one < (queue // 8 if PRETENDING else 2**27)


def test_another_resampling_and_shape_give_the_cpus_patches(data):
    flags = "-a convnet --image-size 8 --image-width 12 --patches --resample bicubic --bgr --precision fp32".split()
    for device in ("cuda", "cpu"):
        succeed("embed", "random", data, *flags, "--device", device, "-o", f"{device}.npz")
    got, want = (np.load(f"{device}.npz")["patches"] for device in ("cuda", "cpu"))
    np.testing.assert_allclose(got, want, atol=0.03 * abs(want).max())
