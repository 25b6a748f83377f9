"""Writes format-1.tar.xz: what a user of commit ed151e5 had on disk, and what that release made of it.

Run it with that commit on PYTHONPATH, in an empty folder with a neutral name, since checkpoints hold their data's path:

    python pin.py format-1.tar.xz

A later release gets an archive of its own. This one is never written again.
"""

import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

_BOTH = "-p 1 --precision fp32 --device cpu"
COMMANDS = {  # {queue} and {v3} stand for those runs' folders
    "queue": "pretrain bands.npz --bands 4 2 1 -a convnet --image-size 16 -b 8 --moco-k 20 --moco-m 0.9 --knn-freq 0 "
    f"--moco-dim 8 --aug-plus --cos --symmetric --mask-own-keys --epochs 2 {_BOTH}",
    "v3": f"pretrain --config auto clothes --epochs 2 --moco-dim 8 --moco-mlp-dim 16 {_BOTH}",
    "probe": f"lincls bands.npz --pretrained {{queue}} -b 10 --epochs 2 --lr 0.5 {_BOTH}",
    "cached": f"lincls clothes --pretrained {{v3}} -b 10 --epochs 2 --cache-features {_BOTH}",
}
DATA = {"queue": "bands.npz", "v3": "clothes", "probe": "bands.npz", "cached": "clothes"}
STOPPED_AT = 3  # within the first epoch


def moco(words):
    subprocess.run([sys.executable, "-m", "moco", *words.split()], check=True)


def write_data():
    """From the demo's Fashion-MNIST images: a folder of PNGs, and an array of five 16-bit bands."""
    from moco.demo import DATA

    arrays = {}
    with np.load(DATA) as demo:
        for split, count in (("train", 16), ("val", 5)):
            images, labels = demo[f"x_{split}"], demo[f"y_{split}"]
            chosen = np.concatenate([np.flatnonzero(labels == label)[:count] for label in range(3)])
            for number, row in enumerate(chosen):
                path = Path("clothes", split, str(demo["classes"][labels[row]]), f"{number:02d}.png")
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(images[row]).save(path)
            grey = images[chosen].astype(np.uint16)
            bands = [grey * 9, grey.transpose(0, 2, 1) * 12, 4000 - grey, grey[:, ::-1] * 15, grey * 0]
            arrays |= {f"x_{split}": np.stack(bands, 3), f"y_{split}": labels[chosen]}
    np.savez_compressed("bands.npz", **arrays)


def main(archive):
    write_data()
    Path("expected").mkdir()
    folders = {}
    for name, command in COMMANDS.items():
        before = set(Path().glob("runs/*"))
        moco(f"{command.format(**folders)} --max-steps {STOPPED_AT}")
        (folder,) = set(Path().glob("runs/*")) - before
        folders[name] = folder.as_posix()
        moco(f"embed {folder} {DATA[name]} -o expected/{name}.npz --precision fp32 --device cpu")

    shutil.copytree("runs", "stopped")
    for name in reversed(COMMANDS):  # the probes first, as a pretraining run that went on is another checkpoint
        moco(COMMANDS[name].format(**folders))
        for file in ("metrics.jsonl", "summary.json"):
            shutil.copy(Path(folders[name], file), f"expected/{name}.{file}")
    shutil.rmtree("runs")
    Path("stopped").rename("runs")
    commands = {name: command.format(**folders) for name, command in COMMANDS.items()}
    runs = {name: {"command": commands[name], "folder": folders[name], "data": DATA[name]} for name in COMMANDS}
    Path("expected/runs.json").write_text(json.dumps(runs, indent=2))
    Path("expected/flags.json").write_text(json.dumps(flags(), indent=2))
    with tarfile.open(archive, "w:xz") as tar:
        for name in ("clothes", "bands.npz", "runs", "expected"):
            tar.add(name, filter=lambda member: member.replace(uid=0, gid=0, uname="", gname="", deep=False))


def flags():
    """For each command, every spelling of every flag, with values that it takes."""
    from dataclasses import fields
    from importlib import import_module

    from common.options import Options, _shape, flag
    from moco.cli import _COMMANDS

    found = {}
    for command, (module, _) in _COMMANDS.items():
        classes = [c for c in vars(import_module(module)).values() if isinstance(c, type) and issubclass(c, Options)]
        found[command] = []
        for spec in fields(max(classes, key=lambda cls: len(fields(cls)))):
            (kind, _, _), meta = _shape(spec), spec.metadata
            values = [meta["choices"][0] if meta["choices"] else "1" if spec.default in (None, ()) else spec.default]
            values = list(values[0]) if isinstance(values[0], tuple) else values * (meta["count"] or 1)
            for name in () if meta["positional"] else (*meta["aliases"], flag(spec.name)):
                found[command].append([name] if kind is bool else [name, *map(str, values)])
            if kind is bool:
                found[command].append([flag(f"no_{spec.name}")])
    return found


if __name__ == "__main__":
    main(sys.argv[1])
