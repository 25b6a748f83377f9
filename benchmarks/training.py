"""MoCo v2 end to end from image files: ours against the reference's way, the best stock ways, and lightly.

Each way runs in a fresh process. The defaults are ResNet-50 at 224 px on a GPU, and ResNet-18 at 64 px on a CPU.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import torch

from benchmarks import rivals
from common import dist, hardware
from moco import api, norm
from moco.data.layouts import open_dataset
from moco.pretrain.task import Pretraining

WAYS = {
    "reference": "fp32, Pillow views, one BatchNorm group",
    "stock": "bf16, channels-last, BatchNorm on chunks",
    "compiled": "the same, with each block compiled",
    "lightly-fp32": "its views and loss, one group",
    "lightly": "the same in bf16, channels-last",
    "ours-fp32": "--precision fp32",
    "ours-plain": "--no-fast-path",
    "ours": "the defaults",
}


def link_tree(photos: Path, root: Path, count: int) -> Path:
    """A folder of `count` links to the photos, in two classes."""
    source: Any = open_dataset(photos).source
    for number in range(count):
        name = source.name(number % len(source))
        link = root / str(number % 2) / f"{number}{Path(name).suffix}"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(Path(source.root, name))
    return root


def time_one_way(way: str, args: argparse.Namespace) -> dict[str, Any]:
    """Every way is timed alike: by the clock after its first step and after each window, with the device drained."""
    device, stamps = dist.device(), []

    def stamp(step: int) -> None:
        if step == 1 or (step >= args.warm_up and (step - args.warm_up) % args.steps == 0):
            hardware.synchronize(device)
            stamps.append(time.time())

    total = args.warm_up + args.windows * args.steps
    if way.startswith("ours"):
        step = Pretraining.step

        def stamped(task: Pretraining, batch: Any, number: int) -> torch.Tensor:
            figures = step(task, batch, number)
            stamp(number + 1)
            return figures

        Pretraining.step = stamped  # type: ignore[method-assign,assignment]
        settings = {"arch": args.arch, "image_size": args.size, "batch_size": args.batch, "max_steps": total}
        settings |= {"precision": "fp32" if way == "ours-fp32" else "auto", "fast_path": way != "ours-plain"}
        api.pretrain(
            args.photos,
            config="mocov2",
            keep_decoded=0,
            knn_freq=0,
            output_dir=args.photos.parent / f"{way}-{os.getpid()}",
            **settings,
        )
    else:
        half = way not in ("reference", "lightly-fp32") and hardware.has_bf16(device)
        shape = (
            args.arch,
            args.size,
            args.batch,
            norm.default_groups(args.batch),
            hardware.cores_for(dist.placement()),
        )
        for number, _ in enumerate(
            islice(rivals.steps(way.partition("-")[0], args.photos, *shape, device, half), total), 1
        ):
            stamp(number)
    peak = (
        torch.cuda.max_memory_allocated()
        if device.type == "cuda"
        else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    )
    rates = [args.steps * args.batch / (end - start) for start, end in pairwise(stamps[1:])]
    return {"rates": rates, "first_step_at": stamps[0], "peak": peak}


def main() -> None:
    device = dist.device()
    on_gpu = device.type == "cuda"
    usual = [way for way in WAYS if way not in (("lightly-fp32", "ours-fp32") if on_gpu else ("ours-plain",))]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of JPEGs; a few hundred will do")
    parser.add_argument(
        "--ways", nargs="+", choices=WAYS, default=[w for w in usual if "lightly" not in w or find_spec("lightly")]
    )
    parser.add_argument("--arch", default="resnet50" if on_gpu else "resnet18")
    parser.add_argument("--size", type=int, default=224 if on_gpu else 64)
    parser.add_argument("--batch", type=int, default=256 if on_gpu else 128)
    parser.add_argument(
        "--warm-up", type=int, default=40 if on_gpu else 3, help="steps; enough to drain the loaders' head start"
    )
    parser.add_argument("--steps", type=int, default=32 if on_gpu else 4, help="in a timed window")
    parser.add_argument("--windows", type=int, default=3)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(json.dumps(time_one_way(args.child, args)))
        return

    cores = hardware.cores_for(dist.placement())
    print(
        f"{hardware.describe(device)}, {cores} cores, torch {torch.__version__}; {args.arch}, {args.size} px, "
        f"batch {args.batch}"
    )
    print(f"{'way':<13}{'images/s':>9}{'spread':>16}{'ratio':>7}{'peak GiB':>10}{'first step':>12}")
    with tempfile.TemporaryDirectory() as scratch:
        tree = link_tree(
            args.photos, Path(scratch, "images"), args.batch * (args.warm_up + args.windows * args.steps + 8)
        )
        baseline = 0.0
        for way in args.ways:
            flags = [
                f"--{name.replace('_', '-')}={getattr(args, name)}"
                for name in ("arch", "size", "batch", "warm_up", "steps", "windows")
            ]
            started = time.time()
            command = [sys.executable, "-m", "benchmarks.training", str(tree), f"--child={way}", *flags]
            # The variable keeps lightly from looking for updates on import.
            child = subprocess.run(
                command, capture_output=True, text=True, env=os.environ | {"LIGHTLY_DID_VERSION_CHECK": "True"}
            )
            if child.returncode:
                print(f"{way:<13}failed: {child.stderr.strip().splitlines()[-1:]}", flush=True)
                continue
            result = json.loads(child.stdout.splitlines()[-1])
            rate, spread = (
                statistics.median(result["rates"]),
                f"{min(result['rates']):,.0f} to {max(result['rates']):,.0f}",
            )
            baseline = baseline or rate
            figures = (
                f"{rate:>9,.0f}{spread:>16}{rate / baseline:>7.2f}{result['peak'] / 2**30:>10.1f}"
                f"{result['first_step_at'] - started:>10.0f} s"
            )
            print(f"{way:<13}{figures}  {WAYS[way]}", flush=True)


if __name__ == "__main__":
    main()
