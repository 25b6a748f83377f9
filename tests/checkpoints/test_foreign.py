"""Other programs' weights."""

import argparse
import os
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from helpers import refusal
from torch import nn

from moco import api

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::common.dist.RunWarning")]


def resnet(padding=None):
    network = torchvision.models.resnet18().eval()
    network.fc = nn.Identity()
    if padding is not None:
        network.conv1, network.maxpool = nn.Conv2d(3, 64, 3, padding=padding, bias=False), nn.Identity()
    return network


def keyed(prefix, module, factor=1):
    return {prefix + name: tensor * factor for name, tensor in module.state_dict().items()}


def assert_gives_its_features(content, network, size=32, **settings):
    torch.save(content, "weights.pth")
    images = torch.randn(2, 3, size, size)
    torch.testing.assert_close(api.load("weights.pth", **settings)[0](images), network(images), atol=1e-4, rtol=0)


class Log(dict):
    def __reduce__(self):
        return os.mkdir, ("it ran",)


FILES = {
    "nested": lambda net: {"task": {"model": {"trunk": keyed("_blocks.", net), "heads": keyed("0.", nn.Linear(4, 4))}}},
    "with a copy first": lambda net: {
        "state_dict": keyed("momentum_encoder.", net, 0.9) | keyed("encoder.", net) | {"queue": torch.ones(2, 4, 8)}
    },
    "a teacher": lambda net: {"student": keyed("module.backbone.", net, 0.9), "teacher": keyed("backbone.", net)},
    "twice the same": lambda net: {"state_dict": keyed("encoder_q.0.", net) | keyed("backbone.", net)},
    "numbered": lambda net: keyed("backbone.", nn.Sequential(*list(net.children())[:-1])),
    "with objects": lambda net: {
        "model": keyed("", net),
        "lr": np.float64(1),
        "log": Log(),
        "args": argparse.Namespace(path=Path()),
    },
    "a whole module": lambda net: net,
}


@pytest.mark.parametrize("kind", FILES)
def test_the_backbone_is_found_by_its_tensors(kind):
    network = resnet()
    assert_gives_its_features(FILES[kind](network), network)
    assert not Path("it ran").exists()


def test_two_equal_candidates_need_the_flag(images, capsys):
    left, right = resnet(), resnet()
    assert_gives_its_features(keyed("left.", left) | keyed("right.", right), right, weights_key="right")
    assert "--weights-key left or right" in refusal(capsys, "embed", "weights.pth", images)


def test_a_deeper_network_is_not_taken_for_the_part_that_fits():
    network = torchvision.models.resnet34().eval()
    network.fc = nn.Identity()
    assert_gives_its_features(keyed("net.", network), network)


def test_the_padding_of_a_small_stem_is_never_guessed_silently():
    network = resnet(padding=2)
    solo = {
        "pytorch-lightning_version": "2",
        "state_dict": keyed("backbone.", network) | keyed("classifier.", nn.Linear(4, 4)),
    }
    assert_gives_its_features(solo, network)
    assert_gives_its_features(keyed("", network), network, stem_padding=2)
    with pytest.warns(UserWarning, match="--stem-padding"):
        api.load("weights.pth")


@pytest.mark.slow
def test_a_vit_with_learned_positions_has_6_heads_and_its_own_patches():
    network = timm.create_model("vit_small_patch8_224", num_classes=0, img_size=32).eval()
    for block in network.blocks:
        block.attn.qkv.weight.data *= 4
    with pytest.warns(UserWarning, match="--vit-heads"):
        assert_gives_its_features(keyed("", network), network)


def test_a_network_that_is_not_ours_is_found_once_it_is_named():
    network = timm.create_model("test_convnext", num_classes=0).eval()
    assert_gives_its_features(
        {"model": keyed("online.", network) | keyed("target.", network, 0.9)}, network, arch="timm/test_convnext"
    )


@pytest.mark.parametrize("flag", ["--stem small", "--vit-heads 6", "-a resnet18"])
@pytest.mark.parametrize("command", ["embed", "knn", "export", "lincls --pretrained", "pretrain DATA -b 8 --init-from"])
def test_flags_that_contradict_our_own_checkpoint_are_refused(pretrained, images, capsys, command, flag):
    words = [images if word == "DATA" else word for word in command.split()]
    cause = "--vit-heads has no effect" if "vit" in flag else f"does not fit {flag}"
    assert cause in refusal(capsys, *words, pretrained, *flag.split())


@pytest.mark.parametrize(
    ("stated", "variant"),
    [
        ({"args": argparse.Namespace(model="resnet18", model_kwargs={"act_layer": "gelu"})}, "act_layer gelu"),
        ({"meta": {"cfg": "model = dict(backbone=dict(type='ResNet', style='caffe'))"}}, "style caffe"),
        ({"train": {"img_size": 160}, "test": {"img_size": 192}}, "several values for --image-size"),
    ],
)
def test_a_file_that_states_what_we_dont_build_is_refused(stated, variant):
    torch.save({"state_dict": keyed("", resnet()), **stated}, "weights.pth")
    with pytest.raises(api.UsageError, match=variant):
        api.load("weights.pth")


def test_what_a_file_states_is_used():
    network = timm.create_model("resnet18", num_classes=0, act_layer="gelu").eval()
    content = {"state_dict": keyed("", network), "args": {"act_layer": "gelu"}}
    assert_gives_its_features(content, network, arch="timm/resnet18", arch_config='{"act_layer": "gelu"}')
    network = timm.create_model("resnetblur18", num_classes=0).eval()
    stated = {"arch": "resnetblur18", "img_size": 160, "mean": [127.5] * 3, "gp": "avg"}
    assert_gives_its_features({"state_dict": keyed("", network), "args": stated}, network)
    spec = api.load("weights.pth")[1].spec
    assert (spec.image_size, spec.mean) == (160, (0.5, 0.5, 0.5))


def test_a_network_of_timm_is_built_if_the_file_names_it():
    network = timm.create_model("test_convnext", num_classes=0).eval()
    assert_gives_its_features({"arch": "test_convnext", "state_dict": keyed("", network)}, network)


@pytest.mark.filterwarnings("ignore")
def test_a_torchscript_file_is_called_one(images, capsys):
    torch.jit.script(nn.Conv2d(3, 4, 3)).save("program.pt")
    assert "TorchScript" in refusal(capsys, "embed", "program.pt", images)
