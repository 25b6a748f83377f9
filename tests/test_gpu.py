"""What only a GPU can show. `make test` runs these where there is one."""

import pytest
import torch
from helpers import PROBE, TINY, losses, succeed, summary

from moco.engine.executor import Executor
from moco.pretrain.task import Pretraining

pytestmark = pytest.mark.gpu
RUN = (*TINY, *"--device cuda -a resnet18 --image-size 64 -b 24 --epochs 6 --lr 0.003 --aug-plus".split())


@pytest.mark.parametrize(
    "recipe",
    [
        "",
        "--symmetric --mask-own-keys --moco-m-cos",
        "--method v3 --optimizer lars",
        "--method v3 --optimizer muon --no-predictor",
        "--method v3 --optimizer adamw -a vit_small",
    ],
)
def test_the_fast_path_is_on_and_follows_the_plain_one(images, tmp_path, capsys, recipe):
    command = ("pretrain", images, *RUN, *recipe.split(), "--max-steps", 6, "--output-dir")
    succeed(*command, "fast")
    log = capsys.readouterr()
    assert "plain PyTorch" not in log.out
    assert "no CUDA graph" not in log.out + log.err
    succeed(*command, "plain", "--no-fast-path")
    assert losses(tmp_path / "fast") == pytest.approx(losses(tmp_path / "plain"), rel=0.05, abs=0.05)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_trains_resumes_and_probes(images, tmp_path, precision):
    command = ("pretrain", images, *RUN, "--precision", precision, "--keep-decoded", 0, "--output-dir", "run")
    succeed(*command, "--max-steps", 4)
    succeed(*command)
    assert len(losses(tmp_path / "run")) == 12
    succeed(
        "lincls", "--pretrained", "run", *PROBE, "--device", "cuda", "--precision", precision, "--output-dir", "probe"
    )
    assert summary(tmp_path / "probe")["knn_top1"] > 50


@pytest.mark.parametrize("path", ["--fast-path", "--no-fast-path"])
def test_a_step_never_waits_for_the_device(images, monkeypatch, path):
    step, calls = Executor.step, []

    def strict_step(self, *args):
        torch.cuda.set_sync_debug_mode("error" if calls else "default")  # the first one checks its graph
        calls.append(self)
        try:
            return step(self, *args)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Executor, "step", strict_step)
    batches = Pretraining.batches  # made in advance: the mode holds for the feed's threads too, which do wait
    monkeypatch.setattr(Pretraining, "batches", lambda self, steps: iter(list(batches(self, steps))))
    succeed("pretrain", images, *RUN, path, "--max-steps", 4)
    assert len(calls) == 4
