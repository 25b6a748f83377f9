"""A new run whose queue is longer than its data leaves each image's own keys out of its negatives."""

import sys
from contextlib import chdir

import pytest
import torch
import torch.nn.functional as F
from helpers import TINY, assert_same_run, load, losses, succeed
from outside import on_two_processes

from common import dist
from moco import api
from moco.methods.queue import MoCoQueue
from moco.methods.sce import SCE

# 48 images, so the second epoch meets the keys of the first.
SETTINGS = {"arch": "convnet", "image_size": 16, "batch_size": 16, "moco_k": 100, "moco_m": 0.9, "moco_t": 0.2}
SETTINGS |= {"epochs": 3, "print_freq": 1, "knn_freq": 0, "precision": "fp32", "device": "cpu"}
OF_SCE = {"projector": [16], "moco_mlp_dim": 16}


class Recording:
    """Writes down each step's images, queries and keys, and the queue that it began with."""

    def encode_views(self, inputs):
        pairs, new_keys = super().encode_views(inputs)
        self.seen = getattr(self, "seen", [self.queue.T.clone()])
        self.seen.append([dist.all_gather(tensor.detach()) for tensor in (inputs.images, pairs[0].q, pairs[0].k)])
        if dist.rank() == 0:
            torch.save(self.seen, f"{type(self).__name__}.pt")
        return pairs, new_keys


class Plain(Recording, MoCoQueue):
    pass


class Lean(Recording, SCE):
    def mean_over_pairs(self, inputs):
        assert self.is_lean
        return super().mean_over_pairs(inputs)


def oracle(first_queue, steps, soft_share):
    """An image at a time, against a list of the newest keys of other images."""
    queue, history, met_own = [(None, key) for key in first_queue.double()], [], 0
    for images, queries, keys in steps:
        total = 0
        for image, query, key in zip(images.tolist(), F.normalize(queries.double()), keys.double(), strict=True):
            negatives = torch.stack([other for source, other in queue if source != image])
            met_own += len(queue) - len(negatives)
            target = soft_share * F.pad(negatives @ key / 0.07, (1, 0)).softmax(0)
            target[0] += 1 - soft_share
            total -= target @ (torch.cat([key[None], negatives]) @ query / 0.2).log_softmax(0)
        history.append(float(total) / len(images))
        queue = [*queue[len(images) :], *zip(images.tolist(), keys.double(), strict=True)]
    assert met_own > 96
    return history


def train(images):
    for method, own in ((Plain, {}), (Lean, OF_SCE)):
        name = method.__name__
        for steps in (4, None):
            api.pretrain(images, method=method, output_dir=f"{name}-broken", max_steps=steps, **SETTINGS, **own)
        api.pretrain(images, method=method, output_dir=name, **SETTINGS, **own)


@pytest.fixture(scope="module", params=[1, 2], ids=["one process", "two processes"])
def runs(request, images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("own-keys")
    if request.param == 1:
        with chdir(folder):
            train(images)
    else:
        on_two_processes(__file__, images, cwd=folder)
    return folder


@pytest.mark.parametrize(("name", "soft_share"), [("Plain", 0), ("Lean", 0.5)])
def test_unasked_the_loss_is_that_without_own_keys_and_it_resumes_exactly(runs, name, soft_share):
    first_queue, *steps = torch.load(runs / f"{name}.pt")
    assert losses(runs / name) == pytest.approx(oracle(first_queue, steps, soft_share), rel=1e-5)
    assert_same_run(runs / f"{name}-broken", runs / name)
    assert not [key for key in load(runs / name)["state_dict"] if "images" in key]  # the reference loads strictly


@pytest.mark.parametrize(
    ("flags", "masks"),
    [
        ("--moco-k 48", False),
        ("--moco-k 49", True),
        ("--moco-k 20 --train-images 16", True),
        ("--moco-k 49 --no-mask-own-keys", False),
    ],
)
def test_it_goes_by_the_images_that_train_and_warns_of_nothing(images, tmp_path, capsys, flags, masks):
    succeed("pretrain", images, *TINY, *flags.split(), "--max-steps", 1, "--knn-freq", 0, "--output-dir", "run")
    output = capsys.readouterr()
    assert load(tmp_path / "run")["settings"]["mask_own_keys"] == ("--mask-own-keys" in output.out) == masks
    assert "warning" not in output.err


def test_a_run_that_began_without_the_mask_goes_on_without_it(images, tmp_path, monkeypatch):
    command = ("pretrain", images, *TINY, "--moco-k", 100, "--knn-freq", 0)
    succeed(*command, "--no-mask-own-keys", "--output-dir", "whole")
    with monkeypatch.context() as earlier:
        earlier.setattr("moco.methods.queue.masking", lambda *_: {})
        succeed(*command, "--max-steps", 3)
    succeed(*command)
    (folder,) = (tmp_path / "runs").iterdir()
    assert_same_run(folder, tmp_path / "whole")


if __name__ == "__main__":
    train(sys.argv[1])
