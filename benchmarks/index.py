"""Time and memory to index a folder of ImageNet's size, a table beside it, lists and a tar of tars, and to resume."""

import argparse
import io
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

# In a process of its own, without PyTorch, so that the peak is the index's and the interpreter's.
_MEASURE = """
import sys, time
from pathlib import Path
from moco.config.options import LayoutOptions
from moco.samples.layouts import read_samples
from moco.samples.stored import rejoin
start = time.perf_counter()
if sys.argv[2:]:
    data = rejoin(Path(sys.argv[2]).read_bytes(), sys.argv[1], LayoutOptions())
else:
    data = read_samples(sys.argv[1])
seconds = time.perf_counter() - start
peak = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(f"{len(data.source):>12,} images {seconds:7.2f} s {peak * 1024 / 1e6:7.0f} MB at the peak")
"""


def measure(label: str, path: Path, *stored: Path) -> None:
    environment = os.environ | {"MOCO_CACHE": str(path.parent / "cache")}
    print(f"{label:<16}", end="", flush=True)
    subprocess.run([sys.executable, "-c", _MEASURE, path, *stored], env=environment, check=True)


def name(number: int, files: int) -> str:
    label = f"n{number % files * 1000 // files:08d}"
    return f"train/{label}/{label}_{number}.JPEG"


def write_tar_of_tars(path: Path, files: int) -> None:
    with tarfile.open(path, "w") as outer:
        for label in range(1000):
            headers = (tarfile.TarInfo(f"n{label:08d}_{number}.JPEG").tobuf() for number in range(files // 1000))
            inner, member = b"".join(headers) + bytes(1024), tarfile.TarInfo(f"n{label:08d}.tar")
            member.size = len(inner)
            outer.addfile(member, io.BytesIO(inner))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=1_300_000)
    files = parser.parse_args().files
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "images")
        for folder in {os.path.dirname(name(number, files)) for number in range(files)}:
            (root / folder).mkdir(parents=True)
        for number in range(files):
            os.close(os.open(f"{root}/{name(number, files)}", os.O_CREAT))
        measure("folder", root)
        measure("from the cache", root)
        stored = next(Path(scratch, "cache", "indexes").iterdir())  # an index is what a run stores
        moved = root.rename(root.with_name("moved"))
        measure("resumed, moved", moved, stored)
        moved.rename(root)
        with (root / "labels.csv").open("w") as file:
            file.write("id,label\n")
            file.writelines(f"{Path(name(number, files)).stem},{number * 1000 // files}\n" for number in range(files))
        measure("and a table", root)
        for count in (files // 10, files):
            write_tar_of_tars(path := Path(scratch, f"{count}.tar"), count)
            measure("tar of tars", path)
        for count in (files // 10, files):
            path = Path(scratch, f"{count}.csv")
            with path.open("w") as file:
                file.writelines(f"images/{name(number, files)},{number % files % 1000}\n" for number in range(count))
            measure("list", path)


if __name__ == "__main__":
    main()
