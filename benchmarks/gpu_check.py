"""Everything that we want to know from a GPU, most valuable first, in under 9 minutes.

Each part has its own process and time limit. Results are written as they come, and end as a table for docs/results.md.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from benchmarks import training
from benchmarks.training import Timing, Work
from common import hardware, run_folder
from moco.kernels import choose

ROOT = Path(__file__).parent.parent
_SECONDS = 530  # for all parts together
_JPEG_TEST = "tests/kernels/test_kernels.py::test_the_batch_jpeg_decoder_leaves_odd_files_to_the_usual_one"
_NO_MEASUREMENT = "A rehearsal on the CPU, with tiny runs: these figures are no measurement."


@dataclass(frozen=True)
class Part:
    name: str
    work: str  # for the table
    seconds: int
    command: Sequence[str]  # Python's arguments
    read: Callable[[str], str]  # from its output to the table's result
    env: dict[str, str] = field(default_factory=dict)


class Plan:
    """The parts, in order. Speeds are compared with those of earlier parts."""

    def __init__(
        self, photos: Path, cifar: Path | None, tiles: Path | None, vit: str, scratch: Path, *, rehearse: bool
    ) -> None:
        self.photos = photos
        self.cifar = cifar
        self.tiles = tiles
        self.vit = vit
        self.scratch = scratch
        self.rehearse = rehearse
        self.timings: dict[str, Timing] = {}
        if rehearse:
            self.main = self.small = Work("resnet18", size=32, batch=4, warm_up=2, steps=1, windows=1)
            self.rival = self.main
        else:
            self.main = Work("resnet50", size=224, batch=256, warm_up=20, steps=20, windows=3)
            self.rival = Work("resnet50", size=224, batch=256, warm_up=32, steps=16, windows=2)  # 16 loader workers
            self.small = Work("resnet18", size=32, batch=256, warm_up=10, steps=40, windows=3)
        self.images = training.link_tree(photos, scratch / "images", max(self.main.images, self.small.images))

    def parts(self) -> Iterator[Part]:
        v2 = f"{self.main.arch}, MoCo v2, batch {self.main.batch}, from JPEGs"
        fast = f"`cifar10-fast` on {self.small.size} px photos"
        yield self._tests()
        yield self._speed("ours", v2, 50, "ours", self.main)
        yield self._speed("reference", "the same, the reference's way", 45, "reference", self.rival, beside="ours")
        yield self._speed("stock", "the same in bf16, with chunked BatchNorm", 45, "stock", self.rival, beside="ours")
        yield self._frozen()
        if self.tiles is not None:
            yield from self._adapting()
        for fusion in (choose.RESIDUAL_GRADIENT, choose.STEM_POOL, choose.SPACE_TO_DEPTH):
            yield self._speed(fusion, f"ours without {fusion}", 35, "ours", self.main, beside="ours", without=fusion)
        yield self._speed("muon", fast, 30, "ours-muon", self.small)
        name = choose.BATCHED_MUON
        yield self._speed(name, f"the same without {name}", 25, "ours-muon", self.small, beside="muon", without=name)
        yield self._speed("adapt", "the same network with a teacher and frozen BatchNorm", 35, "ours-adapt", self.small)
        yield self._speed("sce", f"`sce`, batch {self.main.batch}", 45, "ours-sce", self.main)
        if self.cifar is not None:
            yield self._accuracy("cifar10", 220)
            yield self._accuracy("cifar10-fast", 100)
            yield self._accuracy("cifar10-sce", 260)
            yield from map(self._linear, ("cifar10-fast", "cifar10-sce"))
        yield self._speed("crops", f"`sce-multicrop`, batch {self.main.batch}", 70, "ours-crops", self.main)
        vit = replace(self.main, arch="vit_small")
        yield self._speed("vit", f"ViT-S, MoCo v3, batch {vit.batch}", 45, "v3-ours", vit)
        yield self._speed("vit-compiled", "the same with compiled blocks", 90, "v3-compiled", vit, beside="vit")
        work = "MoCo v2 the stock way, with compiled blocks"
        yield self._speed("compiled", work, 150, "compiled", self.rival, beside="ours")

    def _tests(self) -> Part:
        tests = ["tests/gpu/test_gpu.py", "tests/kernels/kernel_checks.py", _JPEG_TEST]
        if self.rehearse:
            tests += ["-p", "pretend_gpu.plugin", "-k", "no-fast-path or second_gradient or jpeg"]
        command = ["-m", "pytest", "-q", "-p", "no:cacheprovider", f"--basetemp={self.scratch / 'tests'}", *tests]
        return Part("tests", "the GPU tests", 150, command, lambda output: output.strip().splitlines()[-1])

    def _frozen(self) -> Part:
        def read(output: str) -> str:
            dinov2, resnet = re.findall(r"embed .* ([\d.]+) times", output)
            return f"{dinov2} times the script's speed with DINOv2-small, and {resnet} with ResNet-18"

        count, precision = (8, "fp32") if self.rehearse else (8000, "bf16")
        flags = f"--models untrained --short --turns 1 --images {count} --precision {precision}".split()
        title = f"`embed` of {count:,} JPEGs in {precision}"
        return Part("frozen", title, 180, ["-m", "benchmarks.frozen", str(self.photos), *flags], read)

    def _adapting(self) -> Iterator[Part]:
        """The run, and then its score beside its start's."""
        folder = self.scratch / "tiles"
        flags = ["--config", "adapt", str(self.tiles), "--init-from", self.vit, "--output-dir", str(folder)]
        flags += "--vertical-flip --quarter-turns --train-anyway --knn-freq 0".split()  # so no label has a say
        if self.rehearse:
            flags += "-b 8 --steps 2 --blocks 1".split()

        def steps(output: str) -> str:
            return f"{run_folder.read_summary(folder)['step']:,} steps"

        def scores(output: str) -> str:
            before, after = (line.split()[0] for line in output.splitlines()[-2:])
            return f"linear {after}, from {before}"

        yield Part("tiles", "`--config adapt` on the tiles", 150, ["-m", "moco", "pretrain", *flags], steps)
        command = ["-m", "benchmarks.few_labels", str(self.tiles), self.vit, str(folder)]
        yield Part("tiles-linear", "its accuracy from 10 labels a class", 60, command, scores)

    def _speed(
        self, name: str, title: str, seconds: int, way: str, work: Work, *, beside: str = "", without: str = ""
    ) -> Part:
        def read(output: str) -> str:
            timing = self.timings[name] = Timing.parse(output)
            result = f"{timing.speed:,.0f} images/s ({timing.spread}), {timing.peak / 2**30:.1f} GiB"
            if beside in self.timings:
                result += f"; ours is {self.timings[beside].speed / timing.speed:.2f} times that"
            # A fast path that fell back would pass for a slow one.
            fallbacks = re.findall(r"no CUDA graph, so.*|[\w-]+ (?:is off by|failed:).*", output)
            return "; ".join([result, *fallbacks])

        # Compiling takes minutes on a CPU too, so a rehearsal only wraps the blocks.
        env = {choose.WITHOUT: without} | ({"TORCHDYNAMO_DISABLE": "1"} if self.rehearse else {})
        return Part(name, title, seconds, work.command(way, self.images), read, env)

    def _accuracy(self, recipe: str, seconds: int) -> Part:
        folder = self.scratch / recipe
        flags = ["--config", recipe, str(self.cifar), "--output-dir", str(folder), "-p", "500"]
        if self.rehearse:
            flags += "-a convnet -b 16 --max-steps 1 --knn-images 64".split()

        def read(output: str) -> str:
            summary = run_folder.read_summary(folder)
            return f"kNN {summary['knn_top1']:.1f} after {summary['step']:,} steps"

        return Part(recipe, f"`--config {recipe}`", seconds, ["-m", "moco", "pretrain", *flags], read)

    def _linear(self, recipe: str) -> Part:
        """Of the run that the part of that recipe made."""
        folder = self.scratch / f"{recipe}-linear"
        flags = ["--pretrained", str(self.scratch / recipe), "--cache-features", "--output-dir", str(folder)]

        def read(output: str) -> str:
            return f"linear {run_folder.read_summary(folder)['top1']:.1f}"

        return Part(folder.name, f"the solved probe of `{recipe}`", 60, ["-m", "moco", "lincls", *flags], read)


def run(part: Part, seconds: float, log: Path, env: dict[str, str]) -> tuple[bool, str]:
    """Whether it ended well, and its result or what went wrong."""
    with log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, "-u", *part.command],
            stdout=file,
            stderr=subprocess.STDOUT,
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])} | env | part.env,
            start_new_session=True,
        )
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its loader workers too
            process.wait()
    output = log.read_text(errors="replace")
    if status == 0:
        return True, part.read(output)
    last_line = (output.strip().splitlines() or [""])[-1]
    return False, f"{'cut off' if status is None else 'failed'} (see {log.name}): {last_line}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of JPEGs; a few hundred will do")
    parser.add_argument("cifar", type=Path, nargs="?", help="CIFAR-10, for the accuracy runs")
    parser.add_argument("--tiles", type=Path, help="EuroSAT, with a validation split, to adapt to")
    parser.add_argument("--vit", default="facebook/dinov2-base", help="the weights to adapt; offline, their folder")
    parser.add_argument("--rehearse", action="store_true", help="run every part, tiny, on the CPU")
    parser.add_argument("--only", nargs="+", metavar="PART", help="run just these parts")
    parser.add_argument("--output-dir", type=Path, default=Path("runs/gpu-check"), help="for results.md and the logs")
    args = parser.parse_args()
    if not args.rehearse and not torch.cuda.is_available():
        parser.error("PyTorch sees no CUDA device here; --rehearse tries every part on the CPU")
    for path in (args.photos, args.cifar, args.tiles):
        if path is not None and not path.exists():
            parser.error(f"no such folder or file: {path}")

    deadline = time.monotonic() + _SECONDS
    device = torch.device("cpu" if args.rehearse else "cuda")
    env = {"CUDA_VISIBLE_DEVICES": ""} if args.rehearse else {}
    lines = [_NO_MEASUREMENT, ""] if args.rehearse else []
    lines += [f"{hardware.describe(device)}, {os.cpu_count()} cores, torch {torch.__version__}.", ""]
    lines += ["| work | result | seconds, with start-up |", "| --- | --- | --- |"]
    args.output_dir.mkdir(parents=True, exist_ok=True)
    all_well = True
    with tempfile.TemporaryDirectory() as scratch:
        cifar, tiles = (path and path.resolve() for path in (args.cifar, args.tiles))
        vit = str(Path(args.vit).resolve()) if Path(args.vit).exists() else args.vit
        plan = Plan(args.photos.resolve(), cifar, tiles, vit, Path(scratch), rehearse=args.rehearse)
        parts = [part for part in plan.parts() if args.only is None or part.name in args.only]
        if args.only and len(parts) < len(args.only):
            parser.error(f"--only takes {', '.join(part.name for part in plan.parts())}")
        for part in parts:
            began = time.monotonic()
            limit = _SECONDS if args.rehearse else min(part.seconds, deadline - began)
            run_needed = part.name.removesuffix("-linear")
            if limit < part.seconds / 2 or (run_needed != part.name and not Path(scratch, run_needed).exists()):
                result = f"no time left: run it with --only {' '.join(dict.fromkeys([run_needed, part.name]))}"
            else:
                ended_well, result = run(part, limit, args.output_dir / f"{part.name}.log", env)
                all_well &= ended_well
            lines.append(f"| {part.work} | {result.replace('|', '/')} | {time.monotonic() - began:.0f} |")
            (args.output_dir / "results.md").write_text("\n".join(lines) + "\n")
            print(f"{part.name}: {result}", flush=True)
    print("", *lines, sep="\n")
    return 0 if all_well else 1


if __name__ == "__main__":
    raise SystemExit(main())
