"""Pretraining from Python, on one's own data set, backbone and transform."""

import os
import signal
from pathlib import Path

import pytest
import torch
import torchvision
from helpers import assert_same_run, finish, load, losses, refusal, start, wait_until
from torch import nn
from torchvision import transforms

from moco import api
from moco.commands.frame import explained
from moco.samples.layouts.pytorch import from_torch

SETTINGS = {
    "image_size": 16,
    "batch_size": 8,
    "moco_k": 20,
    "moco_m": 0.9,
    "epochs": 2,
    "print_freq": 1,
    "precision": "fp32",
    "device": "cpu",
}
TRANSFORM = transforms.Compose([transforms.RandomResizedCrop(16), transforms.RandomRotation(20), transforms.ToTensor()])


def own_backbone():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(), nn.AdaptiveAvgPool2d(2))


def test_a_torch_dataset_trains_as_its_folder_does(images, pretrained):
    train, val = (torchvision.datasets.ImageFolder(images / split) for split in ("train", "val"))
    result = api.pretrain(train, val=val, arch="convnet", **SETTINGS)
    assert_same_run(Path(result["folder"]), pretrained)
    assert api.lincls(result["folder"], train, val=val, epochs=1)["class_names"] == train.classes


def test_labels_of_two_datasets_match_by_name(images):
    train, val = torchvision.datasets.ImageFolder(images / "train"), torchvision.datasets.ImageFolder(images / "val")
    val.classes, val.targets = ["trouser"], [0] * len(val)
    data = from_torch(train, val)
    assert {data.classes[label] for label in data.labels[len(train) :]} == {"trouser"}


def test_an_own_backbone_and_transform_resume_exactly_with_any_workers(images, tmp_path, capsys):
    def run(folder, **settings):
        return api.pretrain(
            images, backbone=own_backbone(), transform=TRANSFORM, output_dir=folder, **SETTINGS, **settings
        )

    run("whole", workers=0)
    run("broken", workers=2, max_steps=5)
    run("broken", workers=1)
    assert_same_run(tmp_path / "broken", tmp_path / "whole")
    backbone, preprocess = api.load("whole", backbone=own_backbone())
    assert torch.equal(
        backbone.body[0].weight, load(tmp_path / "whole")["state_dict"]["module.encoder_q.body.0.weight"]
    )
    assert backbone(preprocess(images / "val/trouser/000.png")[None]).shape == (1, 32)
    assert "use it from Python" in refusal(capsys, "pretrain", "--resume", "whole")


def test_mistakes_are_raised(images):
    with pytest.raises(api.UsageError, match="did you mean batch_size"):
        api.pretrain(images, batchsize=8)
    with pytest.raises(api.UsageError, match="must return one view"):
        api.pretrain(images, transform=lambda image: image, arch="convnet", workers=0, **SETTINGS)


SCRIPT = """
import sys, test_api
from moco import api
api.pretrain(sys.argv[1], transform=test_api.TRANSFORM, arch="convnet", workers=1, output_dir="run", knn_freq=0,
             **test_api.SETTINGS | {"epochs": 10000})
"""


def training(images, tmp_path, prefix=""):
    process = start("-c", prefix + SCRIPT, images)
    wait_until(lambda: len(losses(tmp_path / "run")) >= 3, process)
    return process


def test_a_signal_to_the_whole_group_spares_the_loader_workers_until_the_save(images, tmp_path):
    process = training(images, tmp_path)
    os.killpg(process.pid, signal.SIGTERM)
    assert "saved at step" in finish(process, 128 + signal.SIGTERM)


def test_a_dead_loader_worker_is_named(images, tmp_path):
    process = training(images, tmp_path)
    worker = int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()[-1])
    os.kill(worker, signal.SIGKILL)
    assert f"the loader worker with process id {worker} died" in finish(process, 1)


def test_loader_workers_need_no_shared_memory(images):
    """A limit on the size of files holds for those in /dev/shm too. A batch is larger than this one."""
    prefix = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))"
    script = SCRIPT.replace("test_api.TRANSFORM", "lambda image: test_api.torch.ones(3, 48, 48)")
    output = finish(start("-c", prefix + script, images), 1)
    assert "step 6/" in output
    assert "can't write run/checkpoint_0000" in output


def test_nccls_complaint_about_shared_memory_becomes_a_plain_line():
    with pytest.raises(api.RunError, match="--shm-size"), explained():
        raise torch.distributed.DistBackendError(
            "NCCL error\nError while creating shared memory segment /dev/shm/nccl-1"
        )


GUEST = """
import ctypes, os, random, signal, sys, warnings
import numpy as np, torch, torchvision, torch._dynamo
from PIL import Image

def state():
    block = ctypes.CDLL(None).malloc
    block.restype = ctypes.c_void_p
    is_mapped = block(2**26) > 2**46  # far above the heap, unless the allocator was told to map nothing
    seeds = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    torchs = torch.backends.cudnn.benchmark, torch.get_num_threads()
    return is_mapped, seeds, torchs, list(warnings.filters), signal.getsignal(signal.SIGTERM), Image.MAX_IMAGE_PIXELS

before = state()
from moco import api
flip = torchvision.transforms.Compose([torchvision.transforms.RandomCrop(16), torchvision.transforms.ToTensor()])
small = dict(image_size=16, batch_size=8, epochs=1, max_pixels=10**9)
run = api.pretrain(sys.argv[1], arch="convnet", moco_k=8, transform=flip, workers=0, **small)
api.lincls(run["folder"], **small)
api.load(run["folder"])[1](Image.new("RGB", (20, 20)))
print("changed:", [number for number, (old, new) in enumerate(zip(before, state())) if old != new])
"""


def test_the_callers_process_is_left_as_it_was(images):
    assert finish(start("-c", GUEST, images)).endswith("changed: []\n")


SPAWNING = """
import multiprocessing, sys, test_api
from moco import api
multiprocessing.set_start_method("spawn", force=True)
def main():
    settings = test_api.SETTINGS | dict(arch="convnet", knn_freq=0, epochs=1)
    api.pretrain(sys.argv[1], transform={transform}, workers=1, output_dir="run", **settings)
{call}
"""


@pytest.mark.parametrize(
    ("transform", "call", "advice"),
    [
        ("test_api.TRANSFORM", "if __name__ == '__main__': main()", None),
        ("lambda image: test_api.TRANSFORM(image)", "if __name__ == '__main__': main()", "or pass workers=0"),
        ("test_api.TRANSFORM", "main()", 'put its work under `if __name__ == "__main__":`'),
    ],
)
def test_a_transform_works_where_workers_are_spawned_or_says_what_to_change(images, tmp_path, transform, call, advice):
    Path("script.py").write_text(SPAWNING.format(transform=transform, call=call))
    output = finish(start("script.py", images), 1 if advice else 0)
    if advice:
        assert advice in output
    else:
        settings = SETTINGS | {"arch": "convnet", "knn_freq": 0, "epochs": 1}
        api.pretrain(images, transform=TRANSFORM, workers=0, output_dir="here", **settings)
        assert losses(tmp_path / "run") == losses(tmp_path / "here")
