"""The Triton kernels against their plain twins. test_kernels.py runs these in the interpreter, or on a GPU."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
import triton_interpreter  # noqa: F401
from helpers import TINY, losses, succeed
from test_views import CANVAS, RECIPES, noise, with_torchvision, worst_error
from torch import nn
from torchvision.models.resnet import Bottleneck, ResNet

from moco.config.spec import EncoderSpec
from moco.images.views import fitted
from moco.kernels import norm, norm_triton, views, views_triton
from moco.kernels.checks import norm_error, render_error
from moco.kernels.choose import choose_norm
from moco.models.backbones import encode
from moco.models.norm import fuse_stem_pools, group_batch_norms, grouped_layers

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")


@pytest.mark.parametrize("shape", [(4, 80, 7, 7), (6, 3, 9, 5), (8, 130, 1, 1)])
def test_norm_matches_in_values_gradients_and_running_statistics(shape):
    assert norm_error(norm_triton.grouped_norm, DEVICE, torch.float32, shape) < 1e-4


def test_norm_matches_in_half_precision():
    for dtype in [torch.float16, torch.bfloat16]:
        assert norm_error(norm_triton.grouped_norm, DEVICE, dtype) < 1e-2


@pytest.mark.parametrize("shape", [(4, 80, 7, 7), (6, 3, 10, 5), (4, 5, 1, 2), (2, 4, 18, 18)])
@pytest.mark.parametrize(("pool", "fork"), [(True, False), (False, True), (True, True)])
def test_norm_matches_with_the_pool_and_with_a_second_gradient(shape, pool, fork):
    assert norm_error(norm_triton.grouped_norm, DEVICE, torch.float32, shape, pool=pool, fork=fork) < 1e-4


@pytest.mark.parametrize("pool", [False, True])
def test_norm_matches_when_frozen(pool):
    assert norm_error(norm_triton.grouped_norm, DEVICE, torch.float32, pool=pool, groups=norm.FROZEN) < 1e-4


def test_the_fused_pool_breaks_ties_as_torch_does():
    x = torch.randint(3, (4, 3, 9, 9), generator=torch.Generator().manual_seed(0)).float().to(DEVICE).requires_grad_()
    layer = nn.BatchNorm2d(3).to(DEVICE)
    layer.weight.data, layer.bias.data = torch.tensor([[1.0, -1, 0], [0.3, 0.3, 0.3]], device=DEVICE)
    got = norm_triton.grouped_norm(x, layer, 1, None, True, pool=True)
    want = nn.MaxPool2d(3, 2, 1)(layer(x).relu())
    gradients = [torch.autograd.grad(y.square().sum(), [x, *layer.parameters()]) for y in (got, want)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_norm_matches_where_a_group_has_more_strips_than_a_tile_has_rows():
    assert norm_error(norm_triton.grouped_norm, DEVICE, torch.float32, (1, 2, 66, 66), groups=1, fork=True) < 1e-4


def test_norm_matches_where_a_strip_has_several_tiles(monkeypatch):
    monkeypatch.setattr(norm_triton, "_PROGRAMS", 4)
    assert norm_error(norm_triton.grouped_norm, DEVICE, torch.float32, (4, 8, 13, 13)) < 1e-4


def test_norm_takes_the_layers_own_settings_and_survives_a_large_mean():
    x = 1000 + torch.randn(4, 5, 6, 6, device=DEVICE)
    ours, theirs = (nn.BatchNorm2d(5, eps=0.1, momentum=0.3).to(DEVICE) for _ in range(2))
    want = norm.grouped_norm(x.double(), theirs.double(), 2, None, False).float()
    torch.testing.assert_close(norm_triton.grouped_norm(x, ours, 2, None, False), want, atol=1e-3, rtol=0)
    torch.testing.assert_close(ours.state_dict(), theirs.float().state_dict(), atol=1e-4, rtol=1e-5)


def test_norm_does_not_hide_a_nan():
    x = torch.randn(4, 2, 3, 3, device=DEVICE)
    x[0, 0, 1, 1] = torch.nan
    assert norm_triton.grouped_norm(x, nn.BatchNorm2d(2).to(DEVICE), 2, None, True)[:2, 0].isnan().all()


@pytest.mark.skipif(not ON_GPU, reason="too large for the interpreter")
def test_norm_serves_more_tiles_than_a_grids_second_axis_could():
    assert norm_error(norm_triton.grouped_norm, DEVICE, torch.float32, (700, 8, 112, 112)) < 5e-3


def test_fused_blocks_give_torchvisions_gradients_in_micro_batches_too():
    torch.manual_seed(0)
    plain = ResNet(Bottleneck, [2, 1, 1, 1], width_per_group=8)
    plain.layer2 = plain.layer3 = plain.layer4 = nn.Identity()
    plain.fc, x = nn.Linear(256, 3), torch.randn(4, 3, 12, 12, device=DEVICE)
    fused = copy.deepcopy(plain.to(DEVICE))
    group_batch_norms(fused)
    fuse_stem_pools(fused)
    for layer in grouped_layers(fused):
        layer.kernel, layer.fork = norm_triton.grouped_norm, True
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        outputs = {fused: encode(fused, x, micro_batches=2), plain: torch.cat([plain(part) for part in x.chunk(2)])}
        gradients = [torch.autograd.grad(y.square().sum(), network.parameters()) for network, y in outputs.items()]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_norm_serves_a_subclass_that_has_its_own_forward():
    class Activating(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x).tanh()

    plain, x = Activating(5).to(DEVICE), torch.randn(4, 5, 3, 3, device=DEVICE)
    fused = copy.deepcopy(plain)
    group_batch_norms(fused)
    fused.groups, fused.kernel = 2, norm_triton.grouped_norm
    torch.testing.assert_close(fused(x), torch.cat([plain(x[:2]), copy.deepcopy(plain)(x[2:])]))
    torch.testing.assert_close(fused.state_dict(), plain.state_dict())


def test_views_match_their_twin():
    assert 255 * render_error(views_triton.render, replace(CANVAS, device=DEVICE), 512 if ON_GPU else 8) < 0.1


@pytest.mark.parametrize("recipe", RECIPES)
def test_views_match_torchvision(recipe):
    count = 400 if ON_GPU else 6
    pictures, images = noise(count, torch.uint8)
    drawn = RECIPES[recipe].draw((0,), np.arange(count), images.sizes, 24)
    got = views_triton.render(replace(images, pixels=images.pixels.to(DEVICE)), drawn, replace(CANVAS, device=DEVICE))
    assert worst_error(got.cpu(), list(map(with_torchvision, pictures, drawn))) < 0.1


@pytest.mark.parametrize("fit", ["crop", "pad", "squash"])
def test_each_fit_matches_its_twin(fit):
    _, images = noise(4)
    crops = fitted(images.sizes, EncoderSpec(image_size=24, fit=fit, centre_crop=0.75))
    got = views_triton.render(
        replace(images, pixels=images.pixels.to(DEVICE, torch.uint8)), crops, replace(CANVAS, device=DEVICE)
    )
    torch.testing.assert_close(got.cpu(), views.render(images, crops, CANVAS), atol=1e-3, rtol=0)


def test_a_wrong_kernel_is_not_used(monkeypatch):
    monkeypatch.setattr(
        norm_triton, "grouped_norm", lambda x, layer, groups, *rest: norm.grouped_norm(x, layer, 1, *rest)
    )
    choice = choose_norm.__wrapped__(DEVICE, torch.float32, True)
    assert choice.function is norm.grouped_norm
    assert "is off by" in choice.description


def test_a_run_on_the_kernels_has_the_plain_paths_losses(images, tmp_path, capsys):
    command = ("pretrain", images, *TINY, "--device", DEVICE.type, "--max-steps", 2, "--knn-freq", 0, "--output-dir")
    succeed(*command, "fast")
    log = capsys.readouterr().out
    assert "views      Triton" in log
    assert "groups of 4; Triton" in log
    succeed(*command, "plain", "--no-fast-path")
    assert losses(tmp_path / "fast") == pytest.approx(losses(tmp_path / "plain"), abs=0.02)
