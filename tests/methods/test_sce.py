"""SCE, and its ideas with MoCo v1 and v2."""

import copy
from itertools import product
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import TINY, assert_same_run, finish, losses, rows, start, succeed, wait_until
from torch import nn

from common import dist
from moco.checkpoints.migration import RECIPES
from moco.engine.executor import Executor
from moco.engine.optim.optimizers import make_optimizer
from moco.methods.method import Inputs, Progress
from moco.methods.sce import SCE
from moco.methods.table import SceOptions
from moco.models.backbones import ConvNet

SMALL = {
    "moco_dim": 6,
    "moco_k": 20,
    "moco_t": 0.1,
    "key_t": 0.07,
    "batch_size": 8,
    "projector": (12, 12),
    "moco_mlp_dim": 10,
}
RUN = (*TINY, *"--method sce --soft-share 0.5 --symmetric --projector 32 --moco-mlp-dim 32 --extra-crops 12 8".split())


def cross_entropy(q, k, queue):
    """From the paper, an image at a time."""
    total = 0
    for query, key in zip(F.normalize(q), k, strict=True):
        logits = torch.cat([(query @ key)[None], query @ queue]) / 0.1
        target = 0.5 * (torch.cat([key.new_zeros(1), key @ queue]) / 0.07).softmax(0)
        target[0] += 0.5
        total -= (target * logits.log_softmax(0)).sum()
    return total / len(q)


def compare_with_an_oracle():
    for (crops, grouped), fast in product((((), False), ((12, 8), False), ((), True), ((12,), True)), (False, True)):
        torch.manual_seed(0)
        settings = {"predictor": False, "bn_groups": 2} if grouped else {"symmetric": True}
        model = SCE(
            SceOptions(soft_share=0.5, extra_crops=crops, fast_path=fast, **SMALL, **settings), ConvNet
        ).double()
        plain, shuffle = copy.deepcopy(model), torch.randperm(8)
        views = [torch.randn(8, 3, size, size, dtype=torch.float64) for size in (16, 16, *crops)]

        if grouped:
            k = torch.cat([plain.encoder_k(part) for part in views[1][shuffle].chunk(2)])[shuffle.argsort()]
            keys, queries = [F.normalize(k)], [views[0], *views[2:]]
            terms = [
                cross_entropy(torch.cat([*map(plain.encoder_q, x.chunk(2))]), keys[0], plain.queue) for x in queries
            ]
        else:
            keys = [F.normalize(plain.encoder_k(view)) for view in views[:2]]
            queries = [plain.predictor(plain.encoder_q(view)) for view in views]
            terms = [
                cross_entropy(q, k, plain.queue) for n, q in enumerate(queries) for m, k in enumerate(keys) if n != m
            ]
        (want := torch.stack(terms).mean()).backward()

        model.group_norms()
        model.before_training()
        assert model.is_lean == fast
        views[1] = views[1][shuffle] if grouped else views[1]
        inputs = Inputs([view[dist.share(8)] for view in views], {"momentum": 0.9}, shuffle if grouped else None)
        optimizer = make_optimizer("sgd", [{"params": list(model.parameters())}], 0, 0)
        metrics = Executor(model, optimizer, "fp32").step([inputs], [0.0])
        torch.testing.assert_close(dist.all_sum(metrics)[0] / dist.world_size(), want, rtol=0, atol=1e-10)
        gradients = [{name: p.grad for name, p in m.named_parameters() if p.requires_grad} for m in (model, plain)]
        torch.testing.assert_close(*gradients, rtol=0, atol=1e-8)
        torch.testing.assert_close(model.queue[:, : 8 * len(keys)].T, torch.cat(keys[::-1]), rtol=0, atol=1e-10)


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_loss_and_gradients_match_an_oracle(processes):
    assert dist.launch(compare_with_an_oracle, dist.LaunchOptions(device="cpu", nprocs=processes)) == 0


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(("share", "crops"), [(0, ()), (0, (8,)), (0.5, ()), (0.5, (8,))])
def test_the_lean_twin_is_the_plain_loss(symmetric, share, crops):
    settings = {"symmetric": symmetric, "soft_share": share, "extra_crops": crops, "mask_own_keys": True}
    plain = SCE(SceOptions(bn_groups=2, **settings, **SMALL), ConvNet).double()
    plain.group_norms()
    lean = copy.deepcopy(plain)
    lean.before_training()
    assert (plain.is_lean, lean.is_lean) == (False, True)
    for _ in range(2):  # the second time, the queue holds the images' own keys
        views = [torch.randn(8, 3, size, size, dtype=torch.float64) for size in (16, 16, *crops)]
        inputs = Inputs(views, {"momentum": 0.9}, torch.randperm(8), torch.arange(8))
        want, got = plain.loss(inputs), lean.loss(inputs)
        torch.testing.assert_close(got, want)
        gradients = [
            torch.autograd.grad(m["loss"], [*n.encoder_q.parameters()]) for m, n in ((got, lean), (want, plain))
        ]
        torch.testing.assert_close(*gradients)


def test_no_matrix_of_batch_by_queue_waits_for_the_backward_pass():
    model, saved = SCE(SceOptions(soft_share=0.5, **SMALL | {"moco_k": 777}), ConvNet), []
    model.before_training()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape) or tensor, lambda x: x):
        model.loss(Inputs([*torch.randn(2, 8, 3, 16, 16)], {"momentum": 0.9}))
    assert saved
    assert not [shape for shape in saved if {777, 778} & set(shape)]


def test_the_recipes_build_the_published_heads_and_views():
    def method(name):
        return SCE(SceOptions(**RECIPES.read(name, [SceOptions])), ConvNet)

    def layers(head):
        return [
            (m.out_features, m.bias is not None) if isinstance(m, nn.Linear) else m.affine
            for m in head
            if not isinstance(m, nn.ReLU)
        ]

    imagenet, crops, cifar = map(method, ("sce", "sce-multicrop", "cifar10-sce"))
    assert layers(imagenet.encoder_q.fc) == [(2048, False), True, (2048, False), True, (256, False), False]
    assert layers(imagenet.predictor) == [(4096, False), True, (256, False)]
    assert layers(cifar.encoder_q.fc) == [(512, False), True, (128, True)]
    assert [m.lr(Progress(0, epochs, 0)) for m, epochs in ((imagenet, 10), (crops, 10), (cifar, 5))] == pytest.approx(
        (9.6, 4.8, 0.06)
    )
    plans = [
        (p.size, p.augmentation.crop_min, p.augmentation.crop_max, p.augmentation.blur, p.augmentation.solarise)
        for p in crops.view_plans(crops.options)
    ]
    assert plans[:3] + plans[-1:] == [
        (224, 0.2, 1, 1, 0),
        (224, 0.2, 1, 0.1, 0.2),
        (192, 0.172, 0.86, 0.5, 0.2),
        (96, 0.086, 0.429, 0.5, 0.2),
    ]
    query, key = cifar.view_plans(cifar.options)
    assert (query.augmentation.jitter, key.augmentation.jitter, key.augmentation.grey, key.shuffled) == (
        0.8,
        0,
        0,
        True,
    )


def test_its_flags_serve_v2_and_its_runs_probe_in_micro_batches(images):
    succeed(
        "pretrain",
        images,
        *TINY,
        "--mlp",
        "--aug-plus",
        "--soft-share",
        0.5,
        "--weak-keys",
        "--extra-crops",
        8,
        "--output-dir",
        "v2",
    )
    assert len(losses(Path("v2"))) == 12
    succeed("pretrain", images, *RUN, "--micro-batches", 2, "--output-dir", "sce")
    succeed("lincls", "--pretrained", "sce", "--cache-features")


def test_a_killed_run_resumes_exactly(images, tmp_path):
    command = ("-m", "moco", "pretrain", images, *RUN, "--epochs", 6, "--output-dir")
    finish(start(*command, "whole"))
    process = start(*command, "killed")
    wait_until(lambda: len(rows(tmp_path / "killed")) > 10, process)
    process.kill()
    finish(process, status=None)
    assert "(restart 1)" in finish(start(*command, "killed"))
    assert_same_run(tmp_path / "killed", tmp_path / "whole")
