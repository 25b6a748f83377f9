"""MoCo v1 and v2 against the reference's recorded steps and plain oracles."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from PIL import Image
from torch import nn

from common import dist
from moco import loader
from moco.builder import MoCo
from moco.config.groups import default_groups
from moco.config.spec import EncoderSpec
from moco.engine.executor import Executor
from moco.engine.optim.optimizers import make_optimizer
from moco.methods.method import Inputs
from moco.methods.queue import MoCoQueue
from moco.methods.table import QueueOptions
from moco.models import norm
from moco.models.backbones import ConvNet, build, place
from moco.models.heads import without_head

# Five steps of facebookresearch/moco on 2 ranks, in float64.
FIVE_STEPS = json.loads((Path(__file__).parent / "five_steps.json").read_text())


def repeat_five_steps():
    for expected in FIVE_STEPS.values():
        model = MoCo(torchvision.models.resnet18, 128, 64, 0.99, expected["temperature"], expected["mlp"], bn_groups=2)
        model, random = model.double(), np.random.RandomState(0)
        with torch.no_grad():
            for name, parameter in model.encoder_q.named_parameters():
                z = torch.from_numpy(random.standard_normal(parameter.shape))
                parameter.copy_(
                    z * (2 / parameter[0].numel()) ** 0.5 if z.ndim > 1 else 0.1 * z + name.endswith("weight")
                )
            model.encoder_k.load_state_dict(model.encoder_q.state_dict())
            model.queue.copy_(F.normalize(torch.from_numpy(random.standard_normal((128, 64))), dim=0))
        place(model, "fp32")
        executor = Executor(model, make_optimizer("sgd", [{"params": list(model.parameters())}], 0.9, 1e-4), "fp32")
        for loss, permutation in zip(expected["mean_loss_per_step"], expected["permutations"], strict=True):
            q = torch.from_numpy(random.standard_normal((16, 3, 64, 64)))
            k = q + 0.5 * torch.from_numpy(random.standard_normal(q.shape))
            shuffle, mine = torch.from_numpy(random.permutation(16)), dist.share(16)
            assert shuffle.tolist() == permutation
            figures = executor.step([q[mine], dist.permute(k[mine], shuffle), shuffle, 0.99], [0.03])
            assert float(dist.all_sum(figures)[0]) / dist.world_size() == pytest.approx(loss, abs=1e-9, rel=0)
        dist.broadcast(norm.running_statistics(model))
        state = model.state_dict()
        assert state["queue_ptr"] == expected["queue_ptr"]
        for name, total in expected["sum_after_last_step"].items():
            assert float(state[name.removeprefix("module.")].sum()) == pytest.approx(total, abs=1e-9, rel=0), name


@pytest.mark.parametrize("processes", [1, 2])
def test_five_steps_match_the_reference(processes):
    assert dist.launch(repeat_five_steps, dist.LaunchOptions(device="cpu", nprocs=processes)) == 0


@pytest.mark.parametrize("arch", ["resnet18", "resnext50_32x4d", "regnet_y_400mf", "shufflenet_v2_x0_5", "convnet"])
def test_a_grouped_network_computes_what_separate_devices_would(arch):
    torch.manual_seed(0)
    plain = build(EncoderSpec(arch), 5).double()
    grouped, x = copy.deepcopy(plain), torch.randn(8, 3, 32, 32, dtype=torch.float64)
    norm.group_batch_norms(grouped)
    norm.set_groups(grouped, 2)
    got, first = grouped(x), plain(x[:4])
    after_first = copy.deepcopy(plain.state_dict())
    want = torch.cat([first, plain(x[4:])])
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().sum(), n.parameters()) for y, n in ((got, grouped), (want, plain)))
    )
    assert list(grouped.state_dict()) == list(after_first)
    torch.testing.assert_close(grouped.state_dict(), after_first)
    plain.load_state_dict(after_first)
    torch.testing.assert_close(grouped.eval()(x), plain.eval()(x))


@pytest.mark.parametrize(
    ("arch", "reduction"), [("wide_resnet50_2", 4), ("regnet_x_400mf", 2), ("shufflenet_v2_x0_5", 4)]
)
def test_the_small_stem_keeps_resolution(arch, reduction):
    sides = []
    for stem in ("standard", "small"):
        network = without_head(build(EncoderSpec(arch, stem=stem), 1)).eval()
        last = [layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)][-1]
        last.register_forward_hook(lambda layer, inputs, output: sides.append(output.shape[-1]))
        network(torch.zeros(1, 3, 32, 32))
    assert sides == [1, reduction]


@pytest.mark.parametrize(
    ("batch", "devices", "groups"), [(256, 1, 8), (512, 8, 16), (256, 16, 16), (16, 1, 2), (96, 2, 2), (100, 1, 4)]
)
def test_default_groups(batch, devices, groups):
    assert default_groups(batch, devices) == groups


@pytest.mark.parametrize("length", [3, 8, 13, 16])
def test_a_queue_of_any_length_holds_the_newest_keys(length):
    torch.manual_seed(0)
    model, keys = MoCo(ConvNet, 4, length, bn_groups=2), []
    model.encoder_k.register_forward_hook(lambda module, inputs, output: keys.extend(F.normalize(output, dim=1)))
    for _ in range(5):
        model.loss(*torch.randn(2, 8, 3, 8, 8), torch.arange(8), 0.9)
    for number in range(40 - length, 40):
        torch.testing.assert_close(model.queue[:, number % length], keys[number])
    assert model.queue_ptr == 40 % length


def by_groups(encoder, x):
    return F.normalize(torch.cat([encoder(part) for part in x.chunk(2)]), dim=1)


def test_the_symmetric_loss_sums_both_directions_against_the_old_queue():
    torch.manual_seed(0)
    model, plain = MoCo(ConvNet, 6, 32, 0.9, 0.2, bn_groups=2, symmetric=True), ConvNet(6)
    plain.load_state_dict(model.encoder_q.state_dict())
    (a, b), shuffle, queue = torch.randn(2, 8, 3, 8, 8), torch.randperm(8), model.queue.clone()
    za, zb = by_groups(plain, a), by_groups(plain, b[shuffle])[shuffle.argsort()]
    want = sum(
        -(torch.cat([(q * k).sum(1, keepdim=True), q @ queue], 1) / 0.2).log_softmax(1)[:, 0].mean()
        for q, k in ((za, zb.detach()), (zb, za.detach()))
    )
    got = model.loss(a, b[shuffle], shuffle, 0.9)["loss"]
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, n.parameters()) for y, n in ((got, model.encoder_q), (want, plain))),
        atol=1e-4,
        rtol=1e-3,
    )
    torch.testing.assert_close(model.queue[:, :16].T, torch.cat([zb, za[shuffle]]))


def test_an_images_own_earlier_keys_are_masked():
    model = MoCoQueue(QueueOptions(moco_dim=4, moco_k=8, mask_own_keys=True), ConvNet)
    views = list(torch.randn(2, 4, 3, 8, 8))
    model.loss(Inputs(views, {"momentum": 0.9}, torch.tensor([2, 0, 3, 1]), torch.tensor([10, 11, 12, 13])))
    (pair,), _ = model.encode_views(Inputs(views, {}, torch.arange(4), torch.tensor([12, 99, 98, 10])))
    probabilities = model.logits(pair, model.queue).softmax(1)
    assert (probabilities == 0).nonzero().tolist() == [[0, 1 + 2], [3, 1 + 0]]


def test_micro_batches_change_nothing_where_they_hold_whole_groups():
    results = []
    for parts in (1, 2):
        torch.manual_seed(0)
        model = MoCo(ConvNet, 4, 16, mlp=True, bn_groups=4).double()
        model.micro_batches = parts
        loss = model.loss(*torch.randn(2, 8, 3, 16, 16, dtype=torch.float64), torch.randperm(8), 0.9)["loss"]
        results.append((loss, torch.autograd.grad(loss, model.encoder_q.parameters()), model.state_dict()))
    torch.testing.assert_close(*results)


def train_as_the_reference_does():
    model = MoCo(torchvision.models.shufflenet_v2_x0_5, 8, 32, 0.99, 0.2, True)
    wrapped = nn.parallel.DistributedDataParallel(model) if dist.world_size() > 1 else model
    optimizer, before = torch.optim.SGD(model.parameters(), 0.1), model.encoder_q.fc[2].weight.clone()
    for _ in range(2):
        logits, labels = wrapped(im_q=torch.randn(8, 3, 32, 32), im_k=torch.randn(8, 3, 32, 32))
        optimizer.zero_grad()
        F.cross_entropy(logits, labels).backward()
        optimizer.step()
    assert (logits.shape, labels.tolist()) == ((8, 33), [0] * 8)
    assert model.queue_ptr == 16 * dist.world_size() % 32
    assert not torch.equal(before, model.encoder_q.fc[2].weight)


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_code_written_against_the_reference_trains(processes):
    assert dist.launch(train_as_the_reference_does, dist.LaunchOptions(device="cpu", nprocs=processes)) == 0


def test_the_references_transforms():
    noise = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    first, second = map(np.asarray, loader.TwoCropsTransform(loader.GaussianBlur([1.0, 5.0]))(Image.fromarray(noise)))
    assert max(first.std(), second.std()) < noise.std() / 2
    counter = iter(range(2))
    assert loader.TwoCropsTransform(lambda x: x + next(counter))(10) == [10, 11]
