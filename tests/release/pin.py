"""Writes an archive of what a release's users have on disk, and of what that release made of it.

Run it with the release's commit on PYTHONPATH, in an empty folder with a neutral name, since checkpoints hold paths:

    python pin.py 1b3973b.tar.xz
    python pin.py ed151e5-more.tar.xz

Delete the folder afterwards, or the tests could find files there. An archive is never written again: a later release
gets one of its own. The pin.py of commit 1b3973b wrote ed151e5.tar.xz.
"""

import contextlib
import io
import json
import os
import re
import shutil
import sys
import tarfile
from pathlib import Path
from unittest import mock

import numpy as np
import tifffile
import torch
import torchvision
from PIL import Image
from torch import nn
from torchvision import transforms

from moco import api, cli

CPU = "--precision fp32 --device cpu"
HUB = "hub"
STOPPED_AT = 3  # within the first epoch
_TINY = "-a convnet --image-size 16 -b 8 --moco-dim 8 --moco-k 16 --moco-m 0.9 --epochs 2"


def moco(words):
    assert cli.main(words.split()) == 0, words


def own_backbone():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(2))


class Clothes(torch.utils.data.Dataset):
    def __init__(self, split):
        self.paths = sorted(Path("clothes", split).glob("*/*.png"))
        self.classes = sorted({path.parent.name for path in self.paths})
        self.targets = [self.classes.index(path.parent.name) for path in self.paths]

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return Image.open(self.paths[index]).convert("RGB"), self.targets[index]


def pretrain_from_python(**more):
    """A user's program, which the tests run again. It must stay as it is, like the archives."""
    view = transforms.Compose([transforms.RandomResizedCrop(16), transforms.ToTensor()])
    objects = {"val": Clothes("val"), "backbone": own_backbone(), "transform": view}
    recipe = {"image_size": 16, "batch_size": 8, "moco_dim": 8, "moco_k": 16, "epochs": 2}
    machine = {"workers": 0, "print_freq": 1, "precision": "fp32", "device": "cpu"}
    return api.pretrain(Clothes("train"), **objects, **recipe, **machine, **more)


def features_from_python(folder):
    backbone, preprocess = api.load(folder, backbone=own_backbone())
    return backbone(torch.stack([preprocess(path) for path in Clothes("val").paths])).detach().numpy()


def fashion(split, count):
    """From the demo's Fashion-MNIST: the class, number and pixels of this many images in each of three classes."""
    from moco.demo import DATA

    with np.load(DATA) as demo:
        images, labels, classes = demo[f"x_{split}"], demo[f"y_{split}"], demo["classes"]
    for label in range(3):
        for number, pixels in enumerate(images[labels == label][:count]):
            yield str(classes[label]), number, pixels


def save(path, pixels):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if path.endswith(".tif"):
        tifffile.imwrite(path, pixels, photometric="minisblack", planarconfig="contig")
    else:
        Image.fromarray(pixels).save(path)


def write_splits(folder, suffix=".png", convert=np.asarray):
    for split, count in (("train", 16), ("val", 5)):
        for name, number, pixels in fashion(split, count):
            save(f"{folder}/{split}/{name}/{number:02d}{suffix}", convert(pixels))


def write_unsplit(copies):
    """Class folders with no validation split. This many files of each class are there twice."""
    for name, number, pixels in fashion("train", 30):
        save(f"unsplit/{name}/{number:02d}.png", pixels)
        if number < copies:
            save(f"unsplit/{name}/{number:02d} copy.png", pixels)


def five_bands(pixels):
    grey = pixels.astype(np.uint16)
    return np.stack([grey * 9, grey.T * 12, 4000 - grey, grey[::-1] * 15, grey * 200], 2)


def write_patients(folder, split, first):
    for name, number, pixels in fashion(split, 16):
        save(f"{folder}/{name}/{name}{first + number // 4}_{number % 4}.png", pixels)


def write_tags(folder, split):
    rows = ["image,tags"]
    for row, (name, _, pixels) in enumerate(fashion(split, 16)):
        save(f"{folder}/images/{row:02d}.png", pixels)
        rows.append(f"{row:02d}.png,{name}{'|bright' if pixels.mean() > 75 else ''}")
    Path(folder, "labels.csv").write_text("\n".join(rows) + "\n")


@contextlib.contextmanager
def offline_hub():
    """Hub names are served from the user's folder. The library reads its variables only once, on import."""
    with mock.patch.multiple("huggingface_hub.constants", HF_HUB_CACHE=os.path.abspath(HUB), HF_HUB_OFFLINE=True):
        yield


def write_hugging_face_models():
    """The folder dino, and example/dino and example/resnet as if they had been downloaded."""
    import transformers

    torch.manual_seed(0)
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 7}
    dino = transformers.Dinov2Model(transformers.Dinov2Config(**shape, initializer_range=0.2))
    resnet = transformers.ResNetModel(transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1]))
    sizes = {"size": {"shortest_edge": 32}, "crop_size": {"height": 28, "width": 28}, "do_center_crop": True}
    values = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.5] * 3, "resample": 2}
    processor = {"image_processor_type": "BitImageProcessor", **sizes, **values}
    folders, commit = {"dino": dino}, "1" * 40
    for name, model in (("dino", dino), ("resnet", resnet)):
        cached = Path(HUB, f"models--example--{name}")
        (cached / "refs").mkdir(parents=True)
        (cached / "refs/main").write_text(commit)
        folders[cached / "snapshots" / commit] = model
    for folder, model in folders.items():
        model.save_pretrained(folder)
        Path(folder, "preprocessor_config.json").write_text(json.dumps(processor))


def write_repeating_weights(network, path):
    """No library's network is small, but weights that repeat are, once compressed."""
    generator = torch.Generator().manual_seed(0)
    for weight in network.parameters():
        if weight.ndim > 1:
            pattern = torch.randn(101, generator=generator) * weight[0].numel() ** -0.5
            weight.data = pattern[torch.arange(weight.numel()) % 101].view_as(weight)
    torch.save(network.state_dict(), path)


class Pin:
    """Runs commands, and notes them in expected/. In a command, {NAME} stands for an earlier run's folder."""

    def __init__(self):
        self.runs, self.packs, self.exports = {}, {}, {}
        Path("expected").mkdir()

    def filled(self, words):
        return words.format(**{name: run["folder"] for name, run in self.runs.items()})

    def run(self, name, command, *, stopped, unseen=None):
        """Features, predictions and scores are those of the `unseen` data, or else of the run's own."""
        command, before = self.filled(f"{command} -p 1 {CPU}"), set(Path().glob("runs/*"))
        moco(f"{command} --max-steps {STOPPED_AT}" if stopped else command)
        (folder,) = set(Path().glob("runs/*")) - before
        kind, data = command.split()[:2]
        self.runs[name] = {"command": command, "folder": folder.as_posix(), "data": data, "stopped": stopped}
        if unseen:
            self.runs[name]["unseen"] = data = unseen
        moco(f"embed {folder} {data} -o expected/{name}.npz {CPU}")
        if kind == "lincls":
            moco(f"lincls {data} --resume {folder} -e --output-dir scores {CPU}")
            shutil.copy("scores/summary.json", f"expected/{name}.scores.json")
            shutil.rmtree("scores")
        if kind == "lincls" and hasattr(api, "predict"):
            moco(f"predict {folder} {data} -o expected/{name}.csv {CPU}")

    def run_from_python(self, name):
        folder = os.path.relpath(pretrain_from_python(max_steps=STOPPED_AT)["folder"])
        self.runs[name] = {"command": None, "folder": folder, "data": None, "stopped": True}
        np.savez(f"expected/{name}.npz", features=features_from_python(folder))

    def pack(self, name, data, flags, *, weights):
        moco(f"pack {data} packs/{name} {flags}")
        self.packs[name] = {"folder": f"packs/{name}", "weights": self.filled(weights)}
        moco(f"embed {self.filled(weights)} packs/{name} -o expected/pack-{name}.npz {CPU}")

    def export(self, file, weights, flags, *, data):
        """The features are those of the weights that it was made from."""
        name, weights = Path(file).stem, self.filled(weights)
        Path("exports").mkdir(exist_ok=True)
        moco(f"export {weights} {flags} -o exports/{file}")
        self.exports[name] = {"file": f"exports/{file}", "data": data}
        moco(f"embed {weights} {data} -o expected/export-{name}.npz {CPU}")

    def finish_runs(self):
        """Notes how each run ends, and leaves it as it was."""
        shutil.copytree("runs", "stopped")
        for name, run in reversed(self.runs.items()):  # a run that went on is other weights to those made from it
            if run["command"] is None:
                pretrain_from_python()
            elif run["stopped"]:
                moco(run["command"])
            for file in ("metrics.jsonl", "summary.json"):
                shutil.copy(Path(run["folder"], file), f"expected/{name}.{file}")
        shutil.rmtree("runs")
        Path("stopped").rename("runs")

    def write(self, archive):
        self.finish_runs()
        notes = {"runs": self.runs, "packs": self.packs, "exports": self.exports, "help": flags_in_help()}
        for name, content in notes.items():
            Path(f"expected/{name}.json").write_text(json.dumps(content, indent=2))
        with tarfile.open(archive, "w:xz", preset=9) as tar:  # whose window finds the backbone that the probes share
            for name in sorted(set(os.listdir()) - {Path(archive).name}):
                tar.add(name, filter=lambda member: member.replace(uid=0, gid=0, uname="", gname="", deep=False))


def help_of(*command):
    os.environ["COLUMNS"] = "1000"
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        cli.main([*command, "--help"])
    return text.getvalue()


def flags_in_help():
    """For each command, every spelling that its --help shows, with values of the right kind."""
    found = {}
    for command in re.findall(r"^  (\w+)  ", help_of(), re.MULTILINE):
        found[command] = []
        for line in re.findall(r"^  (-(?!h,).*?)(?:  |$)", help_of(command), re.MULTILINE):
            for spelling in line.split(", "):
                flag, *kinds = re.sub(r"[][]|\.\.\.", "", spelling).split()
                values = [
                    "auto" if kind == "CONFIG" else "1" if kind.isupper() else kind.split("|")[0] for kind in kinds
                ]
                found[command].append(" ".join([flag, *values]))
    return found


def pin_1b3973b(pin):
    import timm

    write_splits("clothes")
    write_splits("bands", ".tif", five_bands)
    write_unsplit(copies=3)
    write_patients("patients", "train", first=0)
    write_patients("new-patients", "val", first=3)  # one patient of each class comes again, and must not score
    write_tags("tagged", "train")
    write_tags("new-tagged", "val")
    write_hugging_face_models()

    sce = "--method sce --projector 16 --moco-mlp-dim 16 --soft-share 0.5 --symmetric --extra-crops 8 --knn-freq 0"
    pin.run("sce", f"pretrain clothes {_TINY} {sce}", stopped=True)
    # adapt's heads are 1,024 wide whatever the flags, so only a backbone with few features keeps its checkpoint small.
    adapt = "--config adapt --init-from example/resnet --teacher example/dino --head-warmup 2"
    pin.run("adapt", f"pretrain clothes {adapt} --image-size 16 -b 8 --moco-dim 8 --epochs 2", stopped=True)
    pin.run("bands", f"pretrain bands {_TINY} --aug-plus --knn-freq 0", stopped=True)
    pin.run_from_python("python")

    pin.run("sweep", "lincls unsplit --pretrained {sce} -b 10 --epochs 2", stopped=True)
    solved = "--pretrained {sce} --cache-features"
    # Without a validation split, every image teaches a solved probe, so -e needs others.
    groups = r"--group-pattern ([^/]+)_\d --folds 3"
    pin.run("groups", f"lincls patients {solved} {groups}", stopped=False, unseen="new-patients")
    pin.run("tags", f"lincls tagged {solved}", stopped=False, unseen="new-tagged")
    # Its default name would hash the model's absolute path, which is another wherever the archive is unpacked.
    on_folder = "--pretrained dino --cache-features --output-dir runs/dino-probe"
    pin.run("hugging-face", f"lincls clothes {on_folder}", stopped=False)
    pin.run("fine-tuned", "lincls clothes --pretrained {sce} --finetune -b 8 --epochs 1", stopped=False)
    pin.run("baselines", f"lincls clothes {solved} --baselines random", stopped=False)

    pin.pack("clothes", "clothes", "--shorter-side 20 --shard-images 30", weights="{sce}")
    pin.pack("bands", "bands", "", weights="{bands}")
    pin.pack("tags", "tagged", "", weights="{sce}")
    pin.export("convnet.safetensors", "{sce}", "--format safetensors", data="clothes")
    pin.export("bands.safetensors", "{bands}", "--format safetensors", data="bands")
    pin.export("classifier.safetensors", "{baselines}", "--classifier", data="clothes")
    pin.exports["classifier"]["probe"] = "baselines"
    write_repeating_weights(torchvision.models.shufflenet_v2_x0_5(), "other.pth")
    pin.export("torchvision.pth", "other.pth --image-size 32", "--format torchvision", data="clothes")
    write_repeating_weights(timm.create_model("test_resnet"), "other.pth")
    pin.export("timm.pth", "other.pth -a timm/test_resnet --image-size 32", "--format timm", data="clothes")
    os.remove("other.pth")


def pin_more_of_ed151e5(pin):
    write_splits("deep", convert=lambda pixels: pixels.astype(np.uint16) * 13 + pixels.T // 20 + 100)
    write_splits("bands", ".tif", five_bands)
    write_unsplit(copies=0)  # later releases leave copies out of a score
    for row, (_, _, pixels) in enumerate(fashion("train", 16)):
        save(f"scenes/images/{row:02d}.png", pixels)
        save(f"scenes/masks/{row:02d}.png", (pixels > 20).astype(np.uint8) * 255)

    # That release takes the masks for photos, so the features are those of data that all releases read alike.
    pin.run("masks", f"pretrain scenes {_TINY} --knn-freq 0", stopped=True, unseen="unsplit")
    pin.run("deep", f"pretrain deep {_TINY} --aug-plus --knn-freq 0", stopped=True)
    pin.run("unsplit", "lincls unsplit --pretrained {masks} -b 10 --epochs 2", stopped=True)
    pin.pack("bands", "bands", "--bands 4 2 1", weights="{masks}")
    pin.export("deep.safetensors", "{deep}", "--format safetensors", data="deep")


if __name__ == "__main__":
    archive, pin = sys.argv[1], Pin()
    with offline_hub():
        {"1b3973b.tar.xz": pin_1b3973b, "ed151e5-more.tar.xz": pin_more_of_ed151e5}[Path(archive).name](pin)
        pin.write(archive)
