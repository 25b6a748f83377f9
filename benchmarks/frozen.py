"""The frozen pass, start-up included: `moco embed` with an empty cache against a user's script and two engines.

Then the commands that follow it, from the cache. Each row is a fresh process, on four crops of each photo.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

MODELS = ("facebook/dinov2-small", "timm/resnet18.a1_in1k")
_ENGINES = ("onnxruntime", "openvino")


class Cost(NamedTuple):
    seconds: float
    peak: float  # GB


def write_crops(photos: Path, root: Path, count: int) -> None:
    """The photos' four corners, as JPEGs in two class folders. Each round through the photos cuts a pixel less."""
    files = sorted(filter(Path.is_file, photos.rglob("*")))
    for number in range(count // 4):
        image = Image.open(files[number % len(files)]).convert("RGB")
        width, height = (max(1, side * 17 // 20 - number // len(files)) for side in image.size)
        (root / str(number % 2)).mkdir(parents=True, exist_ok=True)
        for corner in range(4):
            left, top = corner % 2 * (image.width - width), corner // 2 * (image.height - height)
            crop = image.crop((left, top, left + width, top + height))
            crop.save(root / str(number % 2) / f"{4 * number + corner:06}.jpg", quality=90)


def save_untrained(folder: Path) -> list[str]:
    """The two models with random weights, which are as fast as any and need no download."""
    import timm
    import transformers

    vit, resnet = folder / "dinov2-small", folder / "resnet18"
    config = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518)
    transformers.Dinov2Model(config).save_pretrained(vit)
    transformers.BitImageProcessor(size={"shortest_edge": 256}).save_pretrained(vit)
    timm.models._hub.save_for_hf(timm.create_model("resnet18"), str(resnet), safe_serialization=True)
    return [str(vit), str(resnet)]


def cost_of(*arguments: object, cache: Path) -> Cost:
    began = time.perf_counter()
    command = [sys.executable, "-m", *map(str, arguments)]
    environment = os.environ | {"MOCO_CACHE": str(cache)}
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            raise SystemExit(f"{' '.join(command)} failed:\n{log.read().decode()}")
    return Cost(time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e9)


def print_limit(model: str, images: int) -> None:
    """The network's counted operations, at the speed of one large matrix product. In a process of its own."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    from moco import api

    backbone, preprocess = api.load(model)
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        backbone.requires_grad_(False)(torch.zeros(1, *preprocess.spec.image_shape))
    matrix, times = torch.randn(2048, 2048), []
    for _ in range(15):
        began = time.perf_counter()
        matrix @ matrix
        times.append(time.perf_counter() - began)
    seconds = images * counter.get_total_flops() * statistics.median(times) / (2 * 2048**3)
    print(f"  {'the limit, in fp32':<22}{seconds:8.1f}")


def race(model: str, images: Path, count: int, scratch: Path, args: argparse.Namespace) -> None:
    library, onnx = "timm" if "resnet" in Path(model).name else "transformers", scratch / "model.onnx"
    ways = {library: model} | {engine: onnx for engine in _ENGINES if find_spec(engine) and not args.short}
    if len(ways) > 1:
        cost_of("moco", "export", model, "-o", onnx, cache=scratch)
    ours = [model, images, "--precision", args.precision]
    costs: dict[str, list[Cost]] = {}
    for turn in range(args.turns):
        cache, probe = scratch / f"cache{turn}", scratch / f"probe{turn}"
        script = [images, scratch / "features.npy", args.precision]
        commands = {way: ["benchmarks.scripts", way, file, *script] for way, file in ways.items()} | {
            "embed": ["moco", "embed", *ours, "-o", scratch / f"{turn}.npz"],
            "then knn": ["moco", "knn", *ours],
            "then the solved probe": [
                "moco",
                "lincls",
                "--pretrained",
                *ours,
                "--cache-features",
                "--output-dir",
                probe,
            ],
            "then predict": ["moco", "predict", probe, *ours[1:], "-o", scratch / f"{turn}.csv"],
        }
        for way in [library, "embed"] if args.short else commands:
            costs.setdefault(way, []).append(cost_of(*commands[way], cache=cache))

    seconds = {way: statistics.median(cost.seconds for cost in its) for way, its in costs.items()}
    print(f"{model}, {count:,} images, {args.precision}\n  {'way':<22}{'seconds':>8}{'range':>16}{'peak GB':>9}")
    for way, its in costs.items():
        share = f"{seconds[way] / seconds['embed']:.0%} of embed's time"
        note = share if way.startswith("then") else f"{seconds[library] / seconds[way]:.2f} times the script's speed"
        spread = f"{min(its).seconds:.1f} to {max(its).seconds:.1f}"
        print(f"  {way:<22}{seconds[way]:8.1f}{spread:>16}{max(cost.peak for cost in its):9.2f}  {note}", flush=True)
    code = f"from benchmarks.frozen import print_limit; print_limit({model!r}, {count})"
    if not args.short:
        subprocess.run([sys.executable, "-c", code], check=True)


def second_pass(count: int, scratch: Path) -> None:
    """Of small PNG files, through a small network."""
    rng = np.random.default_rng(0)
    for number in range(count):
        (folder := scratch / "small" / f"{number // 1000:04}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 255, (32, 32, 3), np.uint8)).save(folder / f"{number}.png", compress_level=0)
    command = ["moco", "embed", "random", scratch / "small", "-a", "convnet", "--image-size", 32]
    for name in ("first", "second"):
        cost = cost_of(*command, "-o", scratch / "small.npz", cache=scratch / "cache")
        print(f"{name} pass over {count:,} small images: {cost.seconds:.1f} s, {cost.peak:.2f} GB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of JPEGs")
    parser.add_argument("--models", nargs="*", default=MODELS, help="names or folders, or the word untrained")
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    parser.add_argument("--turns", type=int, default=3, help="the ways take turns, and each one's median counts")
    parser.add_argument("--images", type=int, default=800)
    parser.add_argument("--short", action="store_true", help="only the script and embed")
    parser.add_argument("--small-images", type=int, nargs="*", default=[], help="also time two passes over this many")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_crops(args.photos, Path(folder, "images"), args.images)
        for model in save_untrained(Path(folder)) if args.models == ["untrained"] else args.models:
            race(model, Path(folder, "images"), args.images, Path(tempfile.mkdtemp(dir=folder)), args)
        for small in args.small_images:
            second_pass(small, Path(tempfile.mkdtemp(dir=folder)))


if __name__ == "__main__":
    main()
