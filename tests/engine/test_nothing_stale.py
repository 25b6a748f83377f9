"""A run is known by what it saw, a cache by all that it was made from, and an output by our mark."""

import os
import random
import re
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import load, moco, refusal, succeed, summary
from PIL import Image
from torch import nn
from torchvision.transforms import v2

from moco import api

pytestmark = pytest.mark.slow

TINY = "-a convnet --image-size 16 --precision fp32 --device cpu".split()
SETTINGS = {"image_size": 16, "batch_size": 8, "moco_k": 8, "epochs": 1, "workers": 0, "knn_freq": 0, "device": "cpu"}


def picture(seed):
    coarse = np.random.default_rng(seed).integers(0, 255, (5, 5, 3), np.uint8)
    return Image.fromarray(coarse).resize((16, 16), Image.Resampling.BICUBIC)


def write(folder, count=24):
    """As BMP, so that an edit keeps a file's size."""
    folder.mkdir()
    for number in range(count):
        picture(number).save(folder / f"{number}.bmp")
    (folder / "labels.csv").write_text("file,label\n" + "".join(f"{n}.bmp,{'ab'[n % 2]}\n" for n in range(count)))
    return folder


def edit_an_image(data, rng):
    path = data / f"{rng.randrange(24)}.bmp"
    before = path.stat()
    picture(1000 + rng.randrange(1000)).save(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def edit_the_table(data, old, new):
    (data / "labels.csv").write_text(re.sub(old, new, (data / "labels.csv").read_text()))


def edit_a_label(data, rng):
    edit_the_table(data, rf"(\n{2 * rng.randrange(12)}\.bmp),a", r"\1,b")


def rename_a_class(data, rng):
    edit_the_table(data, rng.choice([",a", ",b"]), ",c")


def swap_two_names(data, rng):
    first, second = data / f"{2 * rng.randrange(12)}.bmp", data / f"{2 * rng.randrange(12) + 1}.bmp"
    first.rename(data / "x")
    second.rename(first)
    (data / "x").rename(second)


@pytest.mark.parametrize("edit", [edit_an_image, edit_a_label, rename_a_class, swap_two_names])
@pytest.mark.parametrize("source", ["data", "data/labels.csv"])
def test_after_any_edit_a_command_gives_what_it_gives_afresh_or_refuses(edit, source, tmp_path, monkeypatch):
    data = write(tmp_path / "data")
    succeed("export", "random", *TINY[:4], "-o", "teacher.safetensors")
    adapt = ["pretrain", source, "--config", "adapt", *TINY, "--teacher", "teacher.safetensors", "--steps", 2]
    commands = {"probe": ["lincls", source, "--pretrained", "random", *TINY, "--cache-features"], "run": adapt}
    for name, command in commands.items():
        succeed(*command, "--output-dir", name)
    succeed("embed", "probe", source)
    edit(data, random.Random(source))

    for name, command in commands.items():
        assert moco(*command, "--output-dir", name) == 2
    results = []
    for name in ("cached", "afresh"):
        succeed(*adapt, "--output-dir", name)
        succeed("embed", "probe", source)
        succeed("predict", "probe", source)
        results.append(
            (load(tmp_path / name)["state_dict"], dict(np.load("features.npz")), Path("predictions.csv").read_bytes())
        )
        monkeypatch.setenv("MOCO_CACHE", str(tmp_path / "empty"))
        for output in ("features.npz", "predictions.csv"):
            os.remove(output)
    torch.testing.assert_close(results[0][0], results[1][0], rtol=0, atol=0)
    np.testing.assert_equal(results[0][1:], results[1][1:])


def test_a_copy_of_the_data_is_the_same_data(tmp_path):
    command = ["--pretrained", "random", *TINY, "--epochs", 2, "--output-dir", "probe"]
    succeed("lincls", write(tmp_path / "data"), *command, "--max-steps", 1)
    succeed("lincls", shutil.copytree("data", "copy", copy_function=shutil.copyfile), *command)
    assert summary(tmp_path / "probe")["restarts"] == 1


def test_only_the_bad_files_may_be_mended(tmp_path, capsys):
    data = write(tmp_path / "data")
    (data / "3.bmp").write_bytes(b"BM")
    command = ["pretrain", data, *TINY, "-b", 8, "--moco-k", 8, "--epochs", 3, "--knn-freq", 0, "--output-dir", "run"]
    succeed(*command, "--max-steps", 4)
    picture(3).save(data / "3.bmp")
    picture(99).save(data / "5.bmp")
    assert "1 image changed, such as 5.bmp" in refusal(capsys, *command)
    picture(5).save(data / "5.bmp")
    succeed(*command)


def test_each_data_set_backbone_and_transform_has_a_run_of_its_own():
    def backbone(activation=nn.ReLU, gain=1.0):
        layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), activation(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
        nn.init.constant_(layers[1].weight, gain)
        return nn.Sequential(*layers)

    def transform(flip):
        steps = v2.Compose([v2.RandomResizedCrop(16), v2.RandomHorizontalFlip(flip), v2.ToImage()])
        return lambda image: steps(image) / 255

    def folder(first=0, **changes):
        parts = {"backbone": backbone(), "transform": transform(0.5)} | changes
        return api.pretrain([picture(first + number) for number in range(16)], **parts, **SETTINGS)["folder"]

    plain = folder()
    others = [folder(1), folder(backbone=backbone(nn.GELU)), folder(backbone=backbone(gain=0.9))]
    assert len({plain, *others, folder(transform=transform(0.0))}) == 5
    assert folder() == plain  # though its convolution was drawn anew
    with pytest.raises(api.UsageError, match="another backbone or transform"):
        folder(backbone=backbone(nn.GELU), output_dir=plain)


def test_a_data_set_that_augments_its_items_finds_its_run():
    class Noisy(list):
        def __getitem__(self, index):
            return np.array(super().__getitem__(index)) // np.uint8(np.random.randint(1, 9))

    data = Noisy(picture(number) for number in range(16))
    first, second = (api.pretrain(data, arch="convnet", max_steps=steps, **SETTINGS) for steps in (1, None))
    assert (second["folder"], second["restarts"]) == (first["folder"], 1)


@pytest.mark.parametrize(
    "command",
    [
        "check data --manifest out.csv",
        "check data -o out.png",
        "neighbours random data -a convnet --image-size 16 -o out.png",
        "embed random data -a convnet --image-size 16 -o out.csv",
    ],
)
def test_only_our_own_unedited_output_is_replaced(command, tmp_path, capsys):
    write(tmp_path / "data")
    *_, name = words = command.split()
    succeed(*words)
    succeed(*words)
    with open(name, "ab") as file:
        file.write(b"\n")
    edited = Path(name).read_bytes()
    assert "--overwrite" in refusal(capsys, *words)
    assert Path(name).read_bytes() == edited
    succeed(*words, "--overwrite")


def test_two_outputs_need_two_names(tmp_path, capsys):
    data = write(tmp_path / "data")
    assert "x.csv" in refusal(capsys, "check", data, "--manifest", "x.csv", "--duplicates", "./x.csv")


def test_an_exports_name_chooses_its_format(capsys):
    succeed("export", "random", "-a", "resnet18", "-o", "a.safetensors")
    assert Path("a.safetensors").read_bytes()[8:9] == b"{"
    assert "a name for onnx" in refusal(capsys, "export", "random", "--format", "timm", "-o", "b.onnx")


@pytest.mark.parametrize(
    "command", ["predict random data -o a.json", "neighbours random data -o a.jpg", "check data --manifest a.xlsx"]
)
def test_no_output_is_named_for_another_format(command, tmp_path, capsys):
    write(tmp_path / "data")
    assert "end its name in" in refusal(capsys, *command.split())


def test_a_probe_notices_a_table_that_was_added_only_if_it_changes_the_reading(tmp_path, capsys):
    data = write(tmp_path / "data")
    probe = ["lincls", data, "--pretrained", "random", *TINY, "--cache-features", "--output-dir", "probe"]
    succeed(*probe)
    succeed("predict", "probe", data, "-o", data / "answers.csv")
    succeed(*probe)
    (data / "val.csv").write_text("file\n0.bmp\n1.bmp\n")
    assert "is new" in refusal(capsys, *probe)


def test_an_archive_of_the_same_size_and_date_is_read_anew(tmp_path):
    def features(seed):
        picture(seed).save("a.bmp")
        with tarfile.open("d.tar.gz", "w:gz", compresslevel=0) as archive:
            archive.add("a.bmp", filter=lambda member: member.replace(mtime=0, deep=False))
        os.utime("d.tar.gz", (1, 1))
        succeed("embed", "random", "d.tar.gz", *TINY)
        return np.load("features.npz")["features"]

    assert not np.allclose(features(0), features(1))


def test_notes_in_a_probes_list_of_mistakes_outlast_its_next_list(tmp_path):
    command = ["lincls", write(tmp_path / "data"), "--pretrained", "random", *TINY, "--output-dir", "probe"]
    succeed(*command, "--epochs", 1)
    succeed(*command, "--epochs", 2, "--resume", "probe")
    assert not list(Path("probe").glob("mistakes-*"))
    Path("probe/mistakes.csv").write_text("my notes")
    succeed(*command, "--epochs", 3, "--resume", "probe")
    assert [path.read_text() for path in Path("probe").glob("mistakes-*")] == ["my notes"]
