"""A change to the queue's loss takes effect in every mode, under the default settings."""

import pytest
import torch

from moco.methods.method import Inputs
from moco.methods.queue import MoCoQueue
from moco.methods.sce import SCE
from moco.models.backbones import ConvNet

MODES = {
    "v1": (MoCoQueue, {}),
    "v2": (MoCoQueue, {"mlp": True, "mask_own_keys": True}),
    "symmetric": (MoCoQueue, {"symmetric": True}),
    "extra crops": (MoCoQueue, {"extra_crops": (8, 8)}),
    "soft share": (MoCoQueue, {"soft_share": 0.5, "mask_own_keys": True}),
    "sce": (SCE, {"soft_share": 0.5, "symmetric": True, "extra_crops": (8,), "projector": (12,), "moco_mlp_dim": 10}),
}
each_mode = pytest.mark.parametrize(("method", "settings"), MODES.values(), ids=MODES)


def first_step(method, settings):
    """The model and its loss, prepared as a run prepares it."""
    torch.manual_seed(0)
    model = method(method.Options(moco_dim=6, moco_k=20, moco_t=0.2, batch_size=8, **settings), ConvNet).double()
    model.group_norms()
    model.before_training()
    views = [torch.randn(8, 3, size, size, dtype=torch.float64) for size in (16, 16, *model.options.extra_crops)]
    return model, model.loss(Inputs(views, {"momentum": 0.9}, torch.randperm(8), torch.arange(8)))["loss"].item()


def with_margin(method, margin):
    class WithMargin(method):
        def logits(self, pair, queue):
            logits = super().logits(pair, queue)
            logits[:, 0] -= margin / self.T
            return logits

    return WithMargin


@each_mode
def test_a_subclass_adds_a_margin(method, settings):
    _, usual = first_step(method, settings)
    assert first_step(with_margin(method, 0.0), settings)[1] == pytest.approx(usual, abs=1e-12)
    assert first_step(with_margin(method, 0.5), settings)[1] > usual + 0.1


@each_mode
def test_the_slightest_edit_of_the_source_takes_effect(method, settings, monkeypatch):
    _, usual = first_step(method, settings)
    _, wanted = first_step(with_margin(method, 1e-5), settings)
    logits = MoCoQueue.logits

    def edited(self, pair, queue):
        result = logits(self, pair, queue)
        result[:, 0] -= 1e-5 / self.T
        return result

    monkeypatch.setattr(MoCoQueue, "logits", edited)
    assert first_step(method, settings)[1] == wanted != pytest.approx(usual, abs=1e-8)


def test_the_twin_is_on_by_default_but_never_for_an_override_or_without_the_fast_path():
    method, settings = MODES["sce"]
    assert first_step(method, settings)[0].is_lean
    assert not first_step(method, settings | {"fast_path": False})[0].is_lean
    assert not first_step(with_margin(method, 0.0), settings)[0].is_lean  # a margin may grow from 0
