"""Features are computed once, and whatever happens to their cache costs only time."""

import os
import shutil
import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from helpers import finish, start, succeed
from PIL import Image

from moco.evaluate.frozen import Frozen

pytestmark = pytest.mark.slow

RANDOM = "-a convnet --image-size 16 --device cpu".split()
FILE = Path("cache/features.sqlite")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MOCO_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def computed(monkeypatch):
    """Runs a command, and says for how many images it ran the network."""
    counts, forward = [], Frozen.forward

    def counting(frozen, images):
        counts.append(int((images.flatten(2).std(2).amax(1) > 0).sum()))  # the padding is black
        return forward(frozen, images)

    def run(*command):
        counts.clear()
        succeed(*command)
        return sum(counts)

    monkeypatch.setattr(Frozen, "forward", counting)
    return run


def features(name="features.npz"):
    return np.load(name)["features"]


def noise(count):
    np.save("d.npy", np.random.default_rng(0).integers(0, 255, (count, 8, 8, 3), np.uint8))
    return "d.npy"


def kept():
    try:
        with closing(sqlite3.connect(f"file:{FILE}?mode=rw", uri=True)) as database:
            return database.execute("SELECT count(*) FROM features").fetchone()[0]
    except sqlite3.OperationalError:
        return 0


def test_after_embed_no_command_runs_the_network_and_ten_new_images_cost_ten(images, pretrained, computed):
    data = shutil.copytree(images, Path("data"))
    assert computed("embed", pretrained, data) == 63
    assert computed("knn", pretrained, data) == 0
    assert computed("neighbours", pretrained, data) == 0
    assert computed("lincls", "--pretrained", pretrained, data, "--cache-features", "--output-dir", "probe") == 0
    assert computed("lincls", "--pretrained", "probe", data, "-e") == 0
    assert computed("predict", "probe", data) == 0
    for path in sorted(data.glob("train/trouser/*"))[:10]:
        Image.open(path).rotate(90).save(path.with_stem(f"{path.stem}-turned"))
    assert computed("embed", "probe", data) == 10
    assert computed("embed", pretrained, data, "--keep-features", 0, "-o", "afresh.npz") == 73
    assert np.array_equal(features(), features("afresh.npz"))


@pytest.mark.parametrize(
    "change", ["--image-size 20", "--fit pad", "--mean 0 0 0", "--precision bf16", "-a resnet18", "--no-fast-path"]
)
def test_whatever_changes_the_features_misses_the_cache(images, computed, change):
    command = ("embed", "random", images, *RANDOM, "--precision", "fp32")
    assert [computed(*command, *more.split()) for more in ("", change, change, "")] == [63, 63, 0, 0]


def test_other_weights_of_the_same_network_miss_the_cache(images, pretrained, computed):
    assert computed("embed", pretrained, images) == 63
    assert computed("embed", pretrained / "checkpoint_0000.pth.tar", images) == 63


def test_a_full_cache_drops_the_oldest(computed):
    data = np.load(noise(6000))  # of 512 bytes each
    np.save("first.npy", data[:100])
    np.save("last.npy", data[-100:])
    flags = (*RANDOM, "--precision", "fp32", "--keep-features", 1)
    succeed("embed", "random", "d.npy", *flags)
    assert 1000 < kept() < 2048
    assert [computed("embed", "random", name, *flags) for name in ("last.npy", "first.npy")] == [0, 100]


@pytest.mark.parametrize("damage", ["cut", "garbage", "a bit", "no folder"])
def test_a_damaged_or_unwritable_cache_costs_only_time(images, computed, damage):
    command = ("embed", "random", images, *RANDOM, "--precision", "fp32", "--overwrite")
    succeed(*command)
    want, content = features(), bytearray(FILE.read_bytes())
    content[content.index(want[7].tobytes()) + 3] ^= 0x10
    FILE.write_bytes({"cut": content[:40_000], "garbage": b"x" * 5000}.get(damage, content))
    if damage == "no folder":
        shutil.rmtree("cache")
        Path("cache").touch()
    assert computed(*command) == (1 if damage == "a bit" else 63)
    assert np.array_equal(features(), want)
    assert computed(*command) == (63 if damage == "no folder" else 0)


def test_a_kill_in_mid_write_and_two_commands_at_once(computed):
    command = ("embed", "random", noise(6000), *RANDOM, "--image-size", 96, "--precision", "fp32")
    program = """
import itertools, os, sys
from moco import cli
from moco.evaluate import cache

writes = itertools.count()
def connect(*args, connect=cache.sqlite3.connect, **kwargs):
    database = connect(*args, **kwargs)
    database.execute("PRAGMA cache_size = 1")  # so that unfinished rows reach the file
    database.set_trace_callback(lambda sql: sql == cache._SIZE and next(writes) == 1 and os.kill(os.getpid(), 9))
    return database
cache.sqlite3.connect, cache._WRITE_SECONDS = connect, 0.1
cli.main(sys.argv[1:])
"""
    finish(start("-c", program, *command), status=-signal.SIGKILL)
    assert os.path.exists(f"{FILE}-journal")
    assert 0 < kept() < 6000
    processes = [start("-m", "moco", *command, "-o", f"{name}.npz", env={"OMP_NUM_THREADS": "1"}) for name in "ab"]
    assert ["can't be kept" in finish(process) for process in processes] == [False, False]
    assert computed(*command) == 0
    succeed(*command, "--keep-features", 0, "-o", "afresh.npz")
    for name in ("a.npz", "b.npz", "features.npz"):
        np.testing.assert_allclose(features(name), features("afresh.npz"), atol=1e-6)
