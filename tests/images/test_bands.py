"""Any number of bands, from the file to the export."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tifffile
import torch
import torchvision
from helpers import TINY, load, refusal, succeed, summary
from PIL import Image

from moco import api
from moco.config.spec import EncoderSpec
from moco.images.decode import Decoder
from moco.images.pixels import alone
from moco.images.survey import survey
from moco.images.views import fitted
from moco.kernels.bands import render_any
from moco.kernels.views import Canvas, render
from moco.samples.layouts import read_samples

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
STACK = RNG.integers(0, 4096, (5, 12, 16), np.uint16)


def write_tiles(root, count):
    """13 bands of noise on very different scales. Only bands 5 and 9 have the stripes that tell the class."""
    stripes = np.tile(np.arange(16) // 2 % 2, (16, 1))
    for split, number, label in np.ndindex(2, count, 2):
        tile = RNG.random((16, 16, 13))
        tile[..., [4, 8]] += 2 * (stripes.T if label else stripes)[..., None]
        path = root / ("train", "val")[split] / ("along", "across")[label] / f"{number}.tif"
        path.parent.mkdir(parents=True, exist_ok=True)
        values = (tile * np.geomspace(30, 9000, 13)).astype(np.uint16)
        tifffile.imwrite(path, values, photometric="minisblack", planarconfig="contig")
    return root


@pytest.fixture(scope="module")
def tiles(tmp_path_factory):
    return write_tiles(tmp_path_factory.mktemp("bands") / "tiles", 24)


@pytest.fixture(scope="module")
def run(tiles):
    succeed("pretrain", tiles, *TINY, "--output-dir", tiles.parent / "run")
    return tiles.parent / "run"


def features(*args):
    succeed("embed", *args, "-o", "out.npz", "--precision", "fp32")
    return np.load("out.npz")["features"]


def test_bands_5_and_9_of_13_reach_pretraining_the_probe_and_onnx(tiles, run, capfd):
    probe = {"epochs": 20, "batch_size": 16, "cache_features": True}
    assert summary(run)["knn_top1"] > 90
    assert api.lincls(run, **probe)["top1"] > 90
    said = capfd.readouterr()
    assert "13 bands" in said.out
    assert len(said.err.splitlines()) < 3
    assert api.lincls("random", tiles, arch="convnet", image_size=16, bands=(1, 2, 3), **probe)["top1"] < 75

    succeed("export", run, "--format", "onnx", "-o", "net.onnx")
    _, preprocess = api.load(run)
    batch = torch.stack([preprocess(path) for path in sorted(tiles.glob("*/*/*.tif"))]).numpy()
    (exported,) = onnxruntime.InferenceSession("net.onnx").run(None, {"images": batch})
    np.testing.assert_allclose(exported, features(run, tiles), atol=1e-4)
    np.testing.assert_allclose([batch.mean((0, 2, 3)), batch.std((0, 2, 3))], [[0] * 13, [0.8] * 13], atol=0.35)


@pytest.mark.parametrize("bands", [(9, 5), (9, 5, 2), ()])
def test_a_packed_copy_gives_the_features_of_its_original(tiles, bands):
    flags = ("--bands", *bands) if bands else ()
    succeed("pretrain", tiles, *TINY, *flags, "--max-steps", 1, "--output-dir", "run")
    for name, packing in {"some": flags, "all": ()}.items():
        succeed("pack", tiles, name, *packing)
        np.testing.assert_allclose(features("run", name), features("run", tiles), atol=1e-5)


def test_init_from_keeps_bands_and_range_on_the_same_data(tiles):
    succeed("pretrain", tiles, *TINY, "--bands", 9, 5, "--value-range", 0, 999, "--max-steps", 1, "--output-dir", "a")
    succeed("pretrain", tiles, *TINY, "--init-from", "a", "--max-steps", 1, "--output-dir", "b")
    first, second = (load(Path(name))["settings"] for name in "ab")
    assert all(first[name] == second[name] for name in ("bands", "value_range", "channels", "mean", "std"))


def test_a_network_for_bands_refuses_photos(run, images, capsys):
    assert "where the network takes 13" in refusal(capsys, "embed", run, images)


@pytest.mark.parametrize("channels", [2, 4, 13])
def test_rgb_weights_grow_a_first_layer_with_the_same_response(pretrained, channels):
    grey = RNG.integers(0, 256, (4, 16, 16, 1), np.uint8)
    np.save("rgb.npy", grey.repeat(3, 3))
    np.save("bands.npy", grey.repeat(channels, 3))
    scale = [["--mean", *[0.5] * count, "--std", *[0.2] * count] for count in (3, channels)]
    got = features(pretrained, "bands.npy", *scale[1])
    np.testing.assert_allclose(got, features(pretrained, "rgb.npy", *scale[0]), atol=1e-4)


def test_views_of_bands_keep_more_than_8_bits_and_each_band_its_gain():
    picture, gains = RNG.integers(0, 2**14, (8, 8, 5), np.int16), RNG.uniform(0.5, 1.5, (1, 5)).astype(np.float32)
    canvas = Canvas(8, (0.1, 0.2, 0.3, 0.4, 0.5), (2.0,) * 5, torch.device("cpu"), has_bands=True)
    got = render_any(
        render, images := alone(picture), fitted(images.sizes, EncoderSpec(image_size=8, centre_crop=1)), canvas, gains
    )
    np.testing.assert_allclose(got[0].permute(1, 2, 0), (picture / 32767 * gains - canvas.mean) / 2, atol=1e-6)


def save_band_files(path):
    for band, plane in zip(("B02", "B03", "B08", "B8A", "B11"), STACK, strict=True):
        Image.fromarray(plane).save(f"{path}_{band}.png")


@pytest.mark.parametrize(
    "save",
    [
        lambda path: tifffile.imwrite(f"{path}.tif", STACK, imagej=True, metadata={"axes": "CYX"}),
        lambda path: tifffile.imwrite(
            f"{path}.tif", np.stack([STACK * 0, STACK, STACK * 0]), imagej=True, metadata={"axes": "ZCYX"}
        ),
        lambda path: tifffile.imwrite(
            f"{path}.ome.tif", np.stack([STACK, STACK * 0]), ome=True, metadata={"axes": "TCYX"}
        ),
        lambda path: tifffile.imwrite(f"{path}.tif", STACK),
        lambda path: np.save(f"{path}.npy", STACK),
        lambda path: np.save(f"{path}.npy", STACK.transpose(1, 2, 0)),
        save_band_files,
    ],
)
def test_each_way_to_store_five_bands(save):
    Path("data").mkdir()
    save("data/field_1")
    data = read_samples("data")
    assert (len(data.source), survey(data.source, data.train, Decoder()).decoder.channels) == (1, 5)
    assert np.array_equal(Decoder().load_raw(data.source, 0).samples, STACK.transpose(1, 2, 0))


def test_another_programs_weights_for_13_bands_give_its_networks_features():
    network = torchvision.models.resnet18(num_classes=128)
    network.conv1 = torch.nn.Conv2d(13, 64, 7, 2, 3, bias=False)
    state = {f"module.encoder_q.{name}": tensor for name, tensor in network.state_dict().items()}
    torch.save({"epoch": 100, "arch": "resnet18", "state_dict": state}, "bands.pth")
    tiles = RNG.integers(0, 10_000, (3, 32, 32, 13), np.uint16)
    np.save("tiles.npy", tiles)
    got = features(
        *"bands.pth tiles.npy --image-size 32 --centre-crop 1 --value-range 0 10000 --mean 0 --std 1".split()
    )
    network.fc = torch.nn.Identity()
    want = network.eval()(torch.from_numpy(tiles / np.float32(10_000)).permute(0, 3, 1, 2))
    np.testing.assert_allclose(got, want.detach(), atol=1e-3)
