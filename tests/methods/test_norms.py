"""Whatever takes statistics over the batch is grouped, synchronised or frozen; or it is refused."""

import copy
from functools import partial

import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import TINY, losses, refusal, succeed
from timm.layers import BatchNormAct2d, EvoNorm2dB0, EvoNorm2dS0, FrozenBatchNormAct2d, SyncBatchNormAct
from torch import nn

from common import dist
from common.errors import UsageError
from moco.builder import MoCo
from moco.methods.table import V3Options
from moco.methods.v3 import MoCoV3
from moco.models import norm
from moco.models.backbones import Headed


class Scaled(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x.tanh()) * 2


class ByHand(nn.BatchNorm2d):
    def forward(self, x):
        return x - x.mean((0, 2, 3), keepdim=True)


class OtherGains(nn.BatchNorm2d):
    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight.abs(), self.bias, self.training)


GROUPABLE = [
    BatchNormAct2d,
    partial(BatchNormAct2d, act_layer=nn.PReLU, momentum=None),
    partial(BatchNormAct2d, affine=False, track_running_stats=False),
    Scaled,
    nn.SyncBatchNorm,
    SyncBatchNormAct,
]


def body(layer):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 4, 3), layer(4), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
    for parameter in network.parameters():
        nn.init.normal_(parameter)
    return network


def gradients(y, network):
    return torch.autograd.grad(y.square().sum(), network.parameters())


def assert_as_on_separate_devices(plain, x):
    grouped = copy.deepcopy(plain)
    norm.group_batch_norms(grouped)
    norm.set_groups(grouped, 2)
    norm.check_separable(grouped, x.shape[1:])
    first, second = x.chunk(2)
    other_device = copy.deepcopy(plain)
    got, want = grouped(x), [plain(first), other_device(second)]
    torch.testing.assert_close(got, torch.cat(want))
    summed = list(map(torch.add, *map(gradients, want, (plain, other_device))))
    torch.testing.assert_close(gradients(got, grouped), summed)
    assert list(grouped.state_dict()) == list(plain.state_dict())
    torch.testing.assert_close(grouped.state_dict(), plain.state_dict())
    torch.testing.assert_close(grouped.eval()(x), plain.eval()(x))


@pytest.mark.parametrize("layer", [*GROUPABLE, EvoNorm2dS0, FrozenBatchNormAct2d])
def test_a_layer_computes_what_separate_devices_would(layer):
    layer = partial(layer, groups=2) if layer is EvoNorm2dS0 else layer
    assert_as_on_separate_devices(body(layer).double(), torch.randn(8, 3, 6, 6, dtype=torch.float64))


def test_and_so_does_a_network_of_timms():
    network = timm.create_model("mobilenetv3_small_050", num_classes=0).double()
    assert_as_on_separate_devices(network, torch.randn(8, 3, 32, 32, dtype=torch.float64))


def compare_with_one_device():
    for layer in GROUPABLE[:4]:
        plain, x = body(layer).double(), torch.randn(8, 3, 6, 6, dtype=torch.float64)
        ours = copy.deepcopy(plain)
        norm.synchronise_batch_norms(ours)
        got, want = ours(x[dist.share(8)]), plain(x)
        torch.testing.assert_close(dist.all_gather(got.detach()), want)
        torch.testing.assert_close(list(map(dist.all_sum, gradients(got, ours))), gradients(want, plain))
        torch.testing.assert_close(ours.state_dict(), plain.state_dict())

    def v3(layer):
        options = V3Options(image_size=6, moco_mlp_dim=4)
        return MoCoV3(options, partial(Headed, body(layer), (3, 6, 6)))

    with pytest.raises(UsageError, match="EvoNorm2dB0"):
        v3(EvoNorm2dB0).group_norms()
    model = v3(SyncBatchNormAct)
    model.group_norms()
    x = torch.randn(8, 3, 6, 6)
    got = model.encoder.body(x[dist.share(8)])
    torch.testing.assert_close(dist.all_gather(got.detach()), body(nn.BatchNorm2d)(x))


@pytest.mark.slow
def test_two_processes_normalise_as_one_does():
    assert dist.launch(compare_with_one_device, dist.LaunchOptions(device="cpu", nprocs=2)) == 0


@pytest.mark.parametrize("layer", [ByHand, OtherGains, EvoNorm2dB0])
def test_a_layer_that_the_groups_cant_reach_is_refused_by_name(layer):
    model = MoCo(partial(Headed, body(layer), (3, 6, 6)), 4, 16)
    with pytest.raises(UsageError, match=rf"layer body.1 \({layer.__name__}\)"):
        model(*torch.randn(2, 8, 3, 6, 6))


@pytest.mark.parametrize("layer", [BatchNormAct2d, EvoNorm2dB0])
def test_frozen_layers_keep_their_statistics(layer):
    network, x = body(layer), torch.randn(8, 3, 6, 6)
    want = copy.deepcopy(network).eval()(x)
    norm.group_batch_norms(network)
    norm.set_groups(network, 2)
    norm.freeze_batch_norms(network)
    torch.testing.assert_close([network(x), network(x)], [want, want])


def test_a_run_groups_timms_layers_or_refuses_them(images, tmp_path, capsys):
    command = ("pretrain", images, *TINY, "--image-size", 32, "--max-steps", 1, "--knn-freq", 0)
    for groups in (2, 4):
        succeed(*command, "-a", "timm/test_efficientnet", "--bn-groups", groups, "--output-dir", groups)
    assert losses(tmp_path / "2") != losses(tmp_path / "4")

    @timm.models.register_model
    def with_evonorm(**_):
        return body(EvoNorm2dB0)

    assert "(EvoNorm2dB0) takes statistics over the batch" in refusal(capsys, *command, "-a", "timm/with_evonorm")
