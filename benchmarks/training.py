"""MoCo end to end from image files: ours against the reference's way, the best stock ways, and lightly.

Each way runs in a fresh process. The defaults are ResNet-50 at 224 px on a GPU, and ResNet-18 at 64 px on a CPU.
The ways of v3 take --arch vit_small.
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
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import torch
import torchvision

from benchmarks import rivals
from common import dist, hardware
from moco import api
from moco.config.groups import default_groups
from moco.models import vit
from moco.pretrain.task import Pretraining
from moco.samples.layouts import read_samples

WAYS = {
    "reference": "fp32, Pillow views, one BatchNorm group",
    "stock": "bf16, channels-last, BatchNorm on chunks",
    "compiled": "the same, with each block compiled",
    "lightly-fp32": "its views and loss, one group",
    "lightly": "the same in bf16, channels-last",
    "ours-fp32": "--precision fp32",
    "ours-plain": "--no-fast-path",
    "ours": "the defaults",
    "limit": "the convolutions and matrix products of ours-plain alone; on a CPU",
    "v3-reference": "MoCo v3 as moco-v3 trains it: timm's ViT-S, Pillow views",
    "v3-ours": "--config mocov3-vit-small",
    "v3-compiled": "the same, with each block compiled",
    "v3-limit": "its convolutions, matrix products and attention alone; on a CPU",
    "ours-muon": "--config cifar10-fast",
    "ours-sce": "--config sce: both views are queries",
    "ours-crops": "the same with four extra crops",
    "ours-adapt": "adapt's step, from memory: frozen BatchNorm, a teacher, and half of the contrast",
    "ours-taught": "the same with the teacher alone",
}
_ADAPT = {"config": "auto", "keep_decoded": 4096, "teacher_size": 32, "epochs": 4}
_PRODUCTS = ("::mm", "::addmm", "::bmm", "convolution", "attention")  # in the names of their operations
_OUR_SETTINGS: dict[str, dict[str, Any]] = {
    "ours-fp32": {"precision": "fp32"},
    "ours-plain": {"fast_path": False},
    "ours": {},
    "limit": {"fast_path": False},
    "v3-ours": {"config": "mocov3-vit-small"},
    "v3-compiled": {"config": "mocov3-vit-small"},
    "v3-limit": {"config": "mocov3-vit-small"},
    "ours-muon": {"config": "cifar10-fast", "keep_decoded": 4096},
    "ours-sce": {"config": "sce"},
    "ours-crops": {"config": "sce-multicrop"},
    "ours-adapt": _ADAPT,
    "ours-taught": _ADAPT | {"contrast": 0},
}


@dataclass(frozen=True)
class Work:
    arch: str
    size: int
    batch: int
    warm_up: int  # steps; enough to drain the loaders' head start
    steps: int  # in a timed window
    windows: int

    @property
    def total_steps(self) -> int:
        return self.warm_up + self.windows * self.steps

    @property
    def images(self) -> int:
        """So that no epoch ends within the run."""
        return self.batch * (self.total_steps + 8)

    def command(self, way: str, images: Path) -> list[str]:
        """Python's arguments for a process that times one way, and prints a `Timing`."""
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in asdict(self).items()]
        return ["-m", "benchmarks.training", str(images), f"--child={way}", *flags]


@dataclass(frozen=True)
class Timing:
    speeds: list[float]  # images a second, in each window
    first_step_at: float
    peak: int  # bytes

    @classmethod
    def parse(cls, output: str) -> "Timing":
        return cls(**json.loads(next(line for line in output.splitlines() if line.startswith('{"speeds"'))))

    @property
    def speed(self) -> float:
        return statistics.median(self.speeds)

    @property
    def spread(self) -> str:
        return f"{min(self.speeds):,.0f} to {max(self.speeds):,.0f}"


def link_tree(photos: Path, root: Path, count: int) -> Path:
    """A folder of `count` links to the photos, in two classes."""
    source: Any = read_samples(photos).source
    for number in range(count):
        name = source.name(number % len(source))
        link = root / str(number % 2) / f"{number}{Path(name).suffix}"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(source.file(number % len(source)))
    return root


def time_one_way(way: str, work: Work, images: Path) -> Timing:
    """Every way is timed alike: by the clock after its first step and after each window, with the device drained."""
    device, stamps, products = dist.device(), [], [0.0]

    def stamp(step: int) -> None:
        if step == 1 or (step >= work.warm_up and (step - work.warm_up) % work.steps == 0):
            hardware.synchronize(device)
            stamps.append(products[0] if way.endswith("limit") and step > 1 else time.time())

    if way in _OUR_SETTINGS:
        step = Pretraining.step

        def stamped(task: Pretraining, batch: Any, number: int) -> torch.Tensor:
            with torch.profiler.profile() if way.endswith("limit") else nullcontext() as profile:
                metrics = step(task, batch, number)
            for event in profile.key_averages() if profile else ():
                products[0] += event.self_cpu_time_total / 1e6 * any(word in event.key for word in _PRODUCTS)
            stamp(number + 1)
            return metrics

        folder = images.parent / f"{way}-{os.getpid()}"
        Pretraining.step = stamped  # type: ignore[method-assign,assignment]
        if device.type == "cpu":
            hardware.keep_freed_memory()  # as the commands do
        settings: dict[str, Any] = {"config": "mocov2", "keep_decoded": 0, "knn_freq": 0} | _OUR_SETTINGS[way]
        settings |= {"arch": work.arch, "image_size": work.size, "batch_size": work.batch}
        if way == "v3-compiled":
            vit.Block.forward = torch.compile(vit.Block.forward, dynamic=False)  # type: ignore[method-assign]
        if way == "ours-crops":
            settings["extra_crops"] = [work.size * sevenths // 7 for sevenths in (6, 5, 4, 3)]
        if "teacher_size" in settings:  # random weights serve as well as any, and need no download
            weights = images.parent / f"{work.arch}.pth"
            torch.save(torchvision.models.get_model(work.arch).state_dict(), weights)
            settings |= {"init_from": weights, "teacher": weights, "head_warmup": 1}
            os.environ["MOCO_CACHE"], images = str(images.parent / "cache"), images / "0"  # one class: no comparison
        api.pretrain(images, max_steps=work.total_steps, output_dir=folder, **settings)
    else:
        steps = (rivals.v3_steps if way == "v3-reference" else rivals.steps)(
            way.partition("-")[0],
            images,
            arch=work.arch,
            size=work.size,
            batch=work.batch,
            groups=default_groups(work.batch),
            workers=hardware.cores_for(dist.placement()),
            device=device,
            half=way not in ("reference", "lightly-fp32") and hardware.has_bf16(device),
        )
        for number, _ in enumerate(islice(steps, work.total_steps), 1):
            stamp(number)
    if device.type == "cuda":
        peak = torch.cuda.max_memory_allocated()
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    return Timing([work.steps * work.batch / (end - start) for start, end in pairwise(stamps[1:])], stamps[0], peak)


def main() -> None:
    device = dist.device()
    on_gpu = device.type == "cuda"
    unusual = {
        *(way for way in WAYS if way.startswith("v3") or way == "limit"),
        "ours-muon",
        "ours-crops",
        "ours-adapt",
        "ours-taught",
        *(("lightly-fp32", "ours-fp32") if on_gpu else ("ours-plain",)),
    }
    usual = [way for way in WAYS if way not in unusual and ("lightly" not in way or find_spec("lightly"))]
    default = Work("resnet50", 224, 256, 40, 32, 3) if on_gpu else Work("resnet18", 64, 128, 3, 4, 3)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of JPEGs; a few hundred will do")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=usual)
    for name, value in asdict(default).items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=type(value), default=value, help=f"default: {value}")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    work = Work(**{name: getattr(args, name) for name in asdict(default)})
    if args.child:
        print(json.dumps(asdict(time_one_way(args.child, work, args.photos))))
        return

    machine = f"{hardware.describe(device)}, {hardware.cores_for(dist.placement())} cores, torch {torch.__version__}"
    print(f"{machine}; {work.arch}, {work.size} px, batch {work.batch}")
    print(f"{'way':<13}{'images/s':>9}{'spread':>16}{'ratio':>7}{'peak GiB':>10}{'first step':>12}")
    env = os.environ | {"LIGHTLY_DID_VERSION_CHECK": "True"}  # or lightly looks for updates on import
    with tempfile.TemporaryDirectory() as scratch:
        images, baseline = link_tree(args.photos, Path(scratch, "images"), work.images), 0.0
        for way in args.ways:
            started = time.time()
            child = subprocess.run(
                [sys.executable, *work.command(way, images)], capture_output=True, text=True, env=env
            )
            if child.returncode:
                print(f"{way:<13}failed: {child.stderr.strip().splitlines()[-1:]}", flush=True)
                continue
            timing = Timing.parse(child.stdout)
            baseline = baseline or timing.speed
            print(
                f"{way:<13}{timing.speed:>9,.0f}{timing.spread:>16}{timing.speed / baseline:>7.2f}"
                f"{timing.peak / 2**30:>10.1f}{timing.first_step_at - started:>10.0f} s  {WAYS[way]}",
                flush=True,
            )


if __name__ == "__main__":
    main()
