"""For pytest: each test starts on an H100, and fails if it misused the device where no error could be raised."""

import pytest
import torchvision
from torch import nn

from pretend_gpu import gpu


@pytest.fixture(autouse=True)
def pretend_h100():
    gpu.become("H100")
    gpu.generator.is_stuck = False
    yield gpu
    faults, gpu.faults = gpu.faults, []
    assert not faults


@pytest.fixture
def short_resnet(monkeypatch):
    """`-a resnet18` gets its stem and two blocks, one with a shortcut convolution: all 20 norms would take minutes."""
    get_model = torchvision.models.get_model

    def shortened(name, num_classes):
        network = get_model(name, num_classes=num_classes)
        network.layer1, network.layer2 = network.layer1[:1], network.layer2[:1]
        network.layer3, network.layer4, network.fc = nn.Identity(), nn.Identity(), nn.Linear(128, num_classes)
        return network

    monkeypatch.setattr(torchvision.models, "get_model", shortened)
