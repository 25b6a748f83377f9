"""Generated input for the readers that we wrote. `python tests/fuzz.py SECONDS` runs them for longer than CI does."""

import io
import os
import random
import resource
import sys
import tarfile
import tempfile
import time
import traceback
from contextlib import suppress
from pathlib import Path

from common.errors import UsageError
from moco.checkpoints.migration import RECIPES
from moco.methods.table import METHOD_OPTIONS
from moco.samples import cache
from moco.samples.layouts import read_samples

IMAGES = ["train/a/1.png", "train/b/2.png", "val/3.png", "4.png"]
WORDS = [
    *IMAGES,
    *"path label split group id y x train val test 1 2 -1 0 3.0 1e999 nan true null ~".split(),
    *"lr mean epochs schedule arch".split(),
    *"\n \n \n \r\n , , , ; \t | : - \" ' [ ] { } # & * ! ? % \\ / . .. :: ² ٣ é \xa0 \ufeff \x00 \x1b \u2028".split(
        " "
    ),
    *(" ", ": ", "&a ", "*a", "!!set ", "!!binary ", "<<: ", "---\n", "file://", "9" * 5000, "[" * 600, "a" * 300),
]
SEEDS = {
    "r.yaml": "lr: 0.1\nschedule: [1, 2]\nmean:\n  - 0.5\narch: &a resnet18\n",
    "t.csv": 'path,label,split\ntrain/a/1.png,"a",train\ntrain/b/2.png,b|a,train\nval/3.png,a,val\n',
    "hot.csv": "id,a,b,patient\n1,1,0,p\n2,0,1,p\n3,1,0,q\n",
    "train.txt": "train/a/1.png 0\ntrain/b/2.png 1\n4.png 1\n",
    "t.jsonl": '{"file_name": "1.png", "label": ["a"]}\n{"file_name": "3.png", "label": 2}\n',
    "nested.json": '[{"data": {"image": "1.png"}, "marks": [{"value": {"choices": ["a"]}}]}]',
    "labels.json": '{"classes": ["a", "b"], "labels": {"1": 0, "3": [1]}}',
    "m.csv": 'path,a,b,split,group\ntrain/a/1.png,1,0,train,"""p"""\nfile://val/3.png,0,0,val,q\n',
    "t.json": '{"1.png": "a", "3.png": {"label": "b"}}',
}


def mutated(text, rng):
    for _ in range(rng.randint(1, 6)):
        place = rng.randint(0, len(text))
        text = text[:place] + rng.choice(["", *WORDS]) + text[place + rng.choice([0, 0, 1, 3, 20]) :]
    return text


def try_text(rng, root):
    """As a recipe, as the data, and beside the data."""
    path = root / (name := rng.choice(list(SEEDS)))
    path.write_bytes(mutated(SEEDS[name], rng).encode(rng.choice(["utf-8"] * 5 + ["utf-16"])))
    for read in (
        [lambda: RECIPES.read(path, METHOD_OPTIONS)]
        if name == "r.yaml"
        else [lambda: read_samples(path), lambda: read_samples(root)]
    ):
        with suppress(UsageError):
            read()
    path.unlink()


def try_archive(rng, root):
    """Odd names and labels, damaged bytes, and then a damaged index."""
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name in rng.choices([*IMAGES, "4.cls", "4.json", "train.txt"], k=5):
            content = mutated("1", rng).encode()
            (member := tarfile.TarInfo(mutated(name, rng) if rng.random() < 0.3 else name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    content = bytearray(file.getvalue())
    if rng.random() < 0.2:
        content[rng.randrange(3000)] = rng.randrange(256)
    (path := root.parent / "data.tar").write_bytes(content)
    with suppress(UsageError):
        want = read_samples(path).digest
        for stored in cache.cache_folder().glob("indexes/*.arrow"):
            stored.write_bytes(mutated(stored.read_text("latin-1"), rng).encode("latin-1", "replace"))
        assert read_samples(path).digest == want


def try_one(seed, folder):
    rng, root = random.Random(seed), folder / "data"
    for name in IMAGES:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    for name in SEEDS:
        (root / name).unlink(missing_ok=True)
    (try_archive if seed % 5 == 0 else try_text)(rng, root)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
    seen, end, seed = set(), time.monotonic() + float(sys.argv[1]), 0
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["MOCO_CACHE"] = f"{scratch}/cache"
        while (began := time.monotonic()) < end:
            cache.SMALL = 20_000 if seed % 5 else 0
            try:
                try_one(seed, Path(scratch))
                assert time.monotonic() - began < 5, "too slow"
            except Exception as error:
                if (place := str(traceback.extract_tb(error.__traceback__)[-1])) not in seen:
                    seen.add(place)
                    print(f"seed {seed}:", *traceback.format_exception(error)[-3:], flush=True)
            seed += 1
    print(f"{seed:,} inputs, {len(seen)} kinds of fault")
