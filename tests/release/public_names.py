"""A program written against the releases. It uses every name that their docs call stable, as they describe it.

Its one argument is a folder of labelled images, with train/ and val/.
"""

import logging
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
import torchvision
from PIL import Image
from torch import nn
from torchvision import transforms

import moco.builder
import moco.loader
from common import dist
from moco import api

SETTINGS = {"image_size": 16, "batch_size": 8, "epochs": 1, "device": "cpu", "precision": "fp32"}


def use_the_api(folder):
    photo = next(folder.glob("val/*/*.png"))
    run = api.pretrain(folder, config="mocov2", arch="convnet", moco_k=16, **SETTINGS)
    assert {"folder", "step", "loss", "images", "skipped", "images_per_second", "knn_top1", "health"} <= run.keys()
    assert 0 <= api.lincls(run["folder"], cache_features=True, **SETTINGS)["top1"] <= 100
    backbone, preprocess = api.load(run["folder"])
    inputs = [photo, str(photo), photo.read_bytes(), Image.open(photo), np.asarray(Image.open(photo))]
    features = backbone(torch.stack([preprocess(image) for image in inputs]))
    assert features.shape == (5, 128)
    torch.testing.assert_close(features, features[:1].expand(5, -1))

    train, val = (torchvision.datasets.ImageFolder(folder / split) for split in ("train", "val"))
    own = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(2))
    view = transforms.Compose([transforms.RandomResizedCrop(16), transforms.ToTensor()])
    run = api.pretrain(data=train, val=val, backbone=own, transform=view, workers=0, moco_k=16, **SETTINGS)
    scores = api.lincls(pretrained=run["folder"], data=train, val=val, backbone=own, **SETTINGS)
    assert scores["class_names"] == train.classes
    backbone, preprocess = api.load(checkpoint=run["folder"], backbone=own)
    assert backbone(preprocess(photo)[None]).shape == (1, 16)

    for error, settings in ((api.UsageError, {"lr": -1}), (api.RunError, {"lr": 1e30, "knn_freq": 0})):
        try:
            api.pretrain(folder, arch="convnet", moco_k=16, **SETTINGS, **settings)
        except error:
            continue
        raise AssertionError(f"no {error.__name__}")


def predict(folder):
    photos = sorted(folder.glob("val/*/*.png"))
    run = api.pretrain(data=folder, arch="convnet", moco_k=16, output_dir=Path("backbone"), **SETTINGS)
    probe = api.lincls(run["folder"], folder, cache_features=True, folds=3, output_dir="probe", device="cpu")
    assert {"folder", "solver", "strength", "top1_interval", "mean_confidence", "val_images"} <= probe.keys()

    rows = api.predict(probe["folder"], folder / "val")
    columns = "path prediction confidence second second_confidence third third_confidence label error"
    assert (len(rows), set(columns.split()) - set(rows[0])) == (len(photos), set())
    answers = [row["prediction"] for row in rows]
    assert round(100 * np.mean([row["prediction"] == row["label"] for row in rows])) == round(probe["top1"])
    for data in (photos, list(map(str, photos)), torchvision.datasets.ImageFolder(folder / "val")):
        assert [row["prediction"] for row in api.predict(probe=probe["folder"], data=data, batch_size=4)] == answers
    assert [row["prediction"] for row in api.predict(probe["folder"], photos[0])] == answers[:1]
    least_sure = api.predict(probe["folder"], photos, least_sure=2)
    np.testing.assert_allclose(
        [row["confidence"] for row in least_sure], sorted(row["confidence"] for row in rows)[:2], atol=1e-4
    )

    own = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(2))
    run = api.pretrain(folder, backbone=own, moco_k=16, **SETTINGS)
    probe = api.lincls(run["folder"], backbone=own, cache_features=True, device="cpu")
    assert len(api.predict(probe["folder"], photos, backbone=own)) == len(photos)


def load_with_settings(folder):
    photo = next(folder.glob("val/*/*.png"))
    backbone, preprocess = api.load("random", arch="convnet", image_size=20, mean=(0, 0, 0), std=(1, 1, 1))
    assert (preprocess(photo).shape, backbone.training) == ((3, 20, 20), False)
    assert 0 <= preprocess(photo).min() < preprocess(photo).max() <= 1.001

    networks = {name: torchvision.models.shufflenet_v2_x0_5().eval() for name in ("student", "teacher")}
    for network in networks.values():
        network.fc = nn.Identity()
    torch.save({name: network.state_dict() for name, network in networks.items()}, "two.pth")
    for name, network in networks.items():
        backbone, preprocess = api.load("two.pth", weights_key=name, image_size=32)
        images = preprocess(photo)[None]
        torch.testing.assert_close(backbone(images), network(images), rtol=1e-3, atol=1e-9)


def load_for_bands(folder):
    """An image with a file for each band is a list of those."""
    for number, photo in enumerate(sorted(folder.glob("train/*/*.png"))):
        files = [Path(f"stains/{number:02d}_{stain}.png") for stain in ("dapi", "gfp")]
        files[0].parent.mkdir(exist_ok=True)
        Image.open(photo).save(files[0])
        Image.open(photo).rotate(90).save(files[1])
    run = api.pretrain("stains", channel_files="dapi,gfp", arch="convnet", moco_k=16, **SETTINGS)
    backbone, preprocess = api.load(run["folder"])
    image = preprocess(files)
    assert (image.shape, backbone(image[None]).shape) == ((2, 16, 16), (1, 128))
    torch.testing.assert_close(preprocess(np.stack([Image.open(file) for file in files], 2)), image)


def use_the_references_names(folder):
    view = transforms.Compose([moco.loader.GaussianBlur(sigma=[0.1, 2.0]), transforms.ToTensor()])
    pairs = torchvision.datasets.ImageFolder(folder / "train", moco.loader.TwoCropsTransform(base_transform=view))
    (im_q, im_k), _ = next(iter(torch.utils.data.DataLoader(pairs, 4)))
    network = torchvision.models.shufflenet_v2_x0_5
    model = moco.builder.MoCo(network, 8, 16, 0.99, 0.2, True)
    logits, labels = model(im_q=im_q, im_k=im_k)
    nn.functional.cross_entropy(logits, labels).backward()
    assert (logits.shape, labels.tolist(), model.queue.shape, int(model.queue_ptr)) == ((4, 17), [0] * 4, (8, 16), 4)
    assert (model.K, model.m, model.T) == (16, 0.99, 0.2)
    assert model.encoder_q.fc[2].weight.grad.any()
    assert model.encoder_k.fc[2].weight.grad is None
    model = moco.builder.MoCo(base_encoder=network, dim=8, K=16, m=0.9, T=0.1, mlp=False, bn_groups=2, symmetric=True)
    assert model(im_q, im_k)[0].shape == (8, 17)
    assert torch.equal(moco.builder.concat_all_gather(tensor=im_q), im_q)


def use_dist():
    assert (dist.rank(), dist.local_rank(), dist.world_size()) == (0, 0, 1)
    assert isinstance(dist.device(), torch.device)
    assert dist.rank_zero_only(lambda x: x + 1)(1) == 2
    records, logger = [], logging.getLogger("rank_zero")
    logger.setLevel(logging.DEBUG)
    logger.addFilter(records.append)
    dist.rank_zero_debug("one %d", 1, stacklevel=1)
    dist.rank_zero_info("two %d", 2, stacklevel=1)
    assert [record.getMessage() for record in records] == ["one 1", "two 2"]
    with warnings.catch_warnings(record=True, action="always") as caught:
        dist.rank_zero_warn("careful", stacklevel=1)
        dist.rank_zero_deprecation("old", stacklevel=1)
    assert [warning.category for warning in caught] == [dist.RunWarning, dist.RankZeroDeprecationWarning]


if __name__ == "__main__":
    for use in (use_the_api, predict, load_with_settings, load_for_bands, use_the_references_names):
        use(Path(sys.argv[1]))
    use_dist()
    print("every name works")
