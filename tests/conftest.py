import socket

import pytest
import torch
from helpers import TINY, fashion, succeed, write_folder


def pytest_itemcollected(item):
    if "images" in item.fixturenames:  # it runs whole commands
        item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOCO_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """48 training and 15 validation images in 3 classes. Tests must not change it."""
    return write_folder(tmp_path_factory.mktemp("data") / "clothes", fashion())


@pytest.fixture(scope="session")
def pretrained(images, tmp_path_factory, private_cache):
    """A finished run of 12 steps. Tests must not change it."""
    folder = tmp_path_factory.mktemp("runs") / "pretrained"
    succeed("pretrain", images, *TINY, "--output-dir", folder)
    return folder


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
