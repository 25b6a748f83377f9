"""A stored table finds its images again without the rules, and refuses data that has changed."""

import json
import os
import pickle
import shutil
import sys
import tarfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image
from test_rules import picture, tarred, write

from common.errors import UsageError
from moco.config.options import LayoutOptions
from moco.samples import cache, listing
from moco.samples.layouts import arrays, contents, listed, read_samples, roles, rules
from moco.samples.layouts.manifest import write_manifest
from moco.samples.layouts.pytorch import from_torch
from moco.samples.stored import ChangedData, DamagedTable, rejoin, serialise

NAMES = [f"{split}/{name}/{name}{n}.png" for split in ("train", "val") for name in "ab" for n in (1, 2)]
FLAT = [f"k{n}.png" for n in range(6)]
LABELS = "path,label\n" + "".join(f"k{n}.png,{'ab'[n % 2]}\n" for n in range(6))
PIXELS = np.random.default_rng(0).integers(0, 256, (10, 3, 32, 32), np.uint8)


def folder():
    return write(NAMES, "home/data")


def with_a_table():
    return write(dict.fromkeys(FLAT) | {"labels.csv": LABELS}, "home/data")


def with_masks():
    masks = {f"masks/{n}.png": picture(mask=True) for n in range(4)}
    return write({f"images/{n}.png": None for n in range(4)} | masks, "home/data")


def with_json_files():
    sidecars = {f"k{n}.json": json.dumps({"label": "ab"[n % 2]}) for n in range(6)}
    return write(dict.fromkeys(FLAT) | sidecars, "home/data")


def band_files():
    return write({f"k{n}_{band}.png": picture(grey=True) for n in range(3) for band in ("dapi", "gfp")}, "home/data")


def archive(kind):
    return lambda: os.path.relpath(shutil.make_archive("home/data", kind, write(NAMES, "loose")))


def tar_of_archives():
    inner = {f"{name}.tar": tarred({f"{name}{n}.png": picture() for n in (1, 2)}) for name in "ab"}
    inner["c.zip"] = Path(shutil.make_archive("c", "zip", write(FLAT, "loose"))).read_bytes()
    return write({"data.tar": tarred(inner)}, "home") + "/data.tar"


def shard(number, label=b"1"):
    return tarred({f"{number}.png": picture(), f"{number}.cls": label, "x.png": picture(), "x.cls": b"0"})


def shards():
    return write({f"s-{number}.tar": shard(number) for number in range(3)} | {"classes.txt": "a\nb\n"}, "home/data")


def parquet(labels=(0, 1, 0), images=None):
    images = images or [{"bytes": picture(), "path": None} for _ in labels]
    Path("home/data").mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.table({"image": images, "label": labels}), "home/data/train-0.parquet")
    return "home/data"


def npz(**changed):
    os.makedirs("home", exist_ok=True)
    np.savez("home/data.npz", **{"x_train": PIXELS, "y_train": np.arange(10) % 2} | changed)
    return "home/data.npz"


def arrays_of_paths():
    write(FLAT, "home")
    return npz(x_train=FLAT, y_train=np.arange(6) % 2)


def cifar():
    batches = {"train": range(8), "test": [8, 9]}
    files = {
        name: pickle.dumps({"data": PIXELS[rows].reshape(-1, 3072), "fine_labels": [row % 2 for row in rows]}, 2)
        for name, rows in batches.items()
    }
    return write(files | {"meta": pickle.dumps({"fine_label_names": ["a", "b"]}, 2)}, "home/cifar-100-python")


def ids():
    return write(dict.fromkeys(FLAT) | {"ids.csv": LABELS.replace(".png", "")}, "home/data") + "/ids.csv"


def manifest(data):
    write_manifest(Path("home/table.csv"), read_samples(data), data)
    return "home/table.csv"


LAYOUTS = {
    "folder": folder,
    "table": with_a_table,
    "masks": with_masks,
    "JSON files": with_json_files,
    "bands": band_files,
    **{kind: archive(kind) for kind in ("zip", "tar", "gztar")},
    "tar of archives": tar_of_archives,
    "shards": shards,
    "range": lambda: shards() + "/s-{0..1}.tar",
    "parquet": parquet,
    "parquet file": lambda: parquet() + "/train-0.parquet",
    "npz": npz,
    "paths": arrays_of_paths,
    "cifar": cifar,
    "list": lambda: with_a_table() + "/labels.csv",
    "ids": ids,
    "manifest of a zip": lambda: manifest(archive("zip")()),
    "manifest of a range": lambda: manifest(shards() + "/s-{0..1}.tar"),
    "manifest of arrays": lambda: manifest(npz()),
}


def store(data, **flags):
    return serialise(read_samples(data, LayoutOptions(**flags)))


def again(stored, data, may_have_mended=False, **flags):
    return rejoin(stored, data, LayoutOptions(**flags), may_have_mended=may_have_mended)


def images_of(samples):
    contents = map(samples.source.read, range(len(samples)))
    return [content if isinstance(content, dict) else np.asarray(content).tobytes() for content in contents]


def break_the_rules(monkeypatch):
    def fail(*args, **keywords):
        raise AssertionError("a rule has run")

    guesses = (rules.index, contents.Listing, listed.read, listed.root_of, roles.interpret, arrays.from_arrays)
    for module in [module for name, module in sys.modules.items() if name.startswith("moco.")]:
        for name, value in list(vars(module).items()):
            if any(value is guess for guess in (*guesses, arrays.has_channels_first)):
                monkeypatch.setattr(module, name, fail)


@pytest.mark.parametrize("is_moved", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_is_found_again_without_the_rules(layout, is_moved, monkeypatch, tmp_path):
    data = LAYOUTS[layout]()
    first = read_samples(data)
    first = first.with_columns(role=np.arange(len(first), dtype=np.int8), seen=np.arange(len(first)) % 2 == 0)
    images = images_of(first)
    stored = serialise(first)
    if is_moved:
        shutil.copytree("home", "far/away", copy_function=shutil.copy)
        shutil.rmtree("home")
        data = data.replace("home", "far/away")
    monkeypatch.setenv("MOCO_CACHE", str(tmp_path / "empty cache"))
    break_the_rules(monkeypatch)
    with pytest.raises(AssertionError, match="a rule has run"):
        read_samples(data)
    found = again(stored, data)
    assert found.table.drop_columns("place") == first.table.drop_columns("place")
    assert images_of(found) == images_of(again(serialise(found), data)) == images
    assert (found.name, found.notes, found.digest) == (first.name, first.notes, first.digest)


def test_rules_that_read_differently_change_nothing(monkeypatch):
    data = with_masks()
    stored = store(data)
    monkeypatch.setattr(rules, "leave_out_masks", lambda *args: None)
    assert len(read_samples(data)) == 8
    assert [again(stored, data).source.name(row) for row in range(4)] == [f"images/{n}.png" for n in range(4)]
    monkeypatch.setattr(listing, "is_hidden", lambda name: name == "1.png")
    assert len(again(stored, data)) == 4


def edit(name, old, new):
    return lambda: Path(name).write_text(Path(name).read_text().replace(old, new))


def add(name, content=None):
    return lambda: write({name: content}, "home/data")


def relabel_parquet():
    parquet((0, 1, 1), pyarrow.parquet.read_table("home/data/train-0.parquet")["image"].to_pylist())


def relabel_shard():
    with tarfile.open("home/data/s-1.tar") as tar:
        members = {member.name: tar.extractfile(member).read() for member in tar}
    write({"s-1.tar": tarred(members | {"1.cls": b"0"})}, "home/data")


def append_to_tar():
    with tarfile.open("home/data.tar", "a") as tar:
        tar.add("loose/val/a/a1.png", "val/a/a3.png")


@pytest.mark.parametrize(
    ("layout", "change", "cause"),
    [
        ("folder", lambda: os.remove("home/data/val/a/a1.png"), "val/a/a1.png is gone"),
        ("folder", lambda: os.rename("home/data/val/a", "home/data/val/c"), "2 images are gone, such as val/a/a1.png"),
        ("folder", add("val/a/a1.png", "short"), "val/a/a1.png is of another size"),
        ("folder", add("train/c/1.jpg"), "train/c/1.jpg is new"),
        ("folder", add("train/a/no-extension"), "train/a/no-extension is new"),
        ("masks", add("images/9.png"), "images/9.png is new"),
        ("table", edit("home/data/labels.csv", ",a", ",c"), "labels.csv, .* has changed"),
        ("table", lambda: os.remove("home/data/labels.csv"), "labels.csv, .* is gone"),
        ("JSON files", edit("home/data/k3.json", '"b"', '"a"'), "k3.json, .* has changed"),
        ("bands", lambda: os.remove("home/data/k1_gfp.png"), "k1_gfp.png is gone"),
        ("tar", append_to_tar, "val/a/a3.png is new"),
        ("shards", add("s-3.tar", shard(3)), "s-3.tar is new"),
        ("shards", lambda: os.remove("home/data/s-1.tar"), "2 images are gone, such as s-1.tar/1.png"),
        ("shards", relabel_shard, "s-1.tar/1.cls, .* has changed"),
        ("range", add("classes.txt", "b\na\n"), "classes.txt, .* has changed"),
        ("parquet", relabel_parquet, "train-0.parquet, .* has changed"),
        ("parquet file", relabel_parquet, "train-0.parquet, .* has changed"),
        ("npz", lambda: npz(x_train=PIXELS[[1, 0, *range(2, 10)]]), r"2 images are different, such as x_train\[0\]"),
        ("npz", lambda: npz(x_train=PIXELS[:9]), r"x_train is \(9, 3, 32, 32\), and was \(10, "),
        ("npz", lambda: npz(y_train=np.arange(10) % 3), "y_train, .* has changed"),
        ("npz", lambda: npz(x_val=PIXELS), "x_val is new"),
        ("paths", lambda: npz(x_train=FLAT[::-1], y_train=np.arange(6) % 2), "x_train, .* has changed"),
        ("paths", lambda: os.remove("home/k1.png"), "k1.png is gone"),
        ("cifar", lambda: shutil.copy("home/cifar-100-python/test", "home/cifar-100-python/train"), "y_train"),
        ("list", edit("home/data/labels.csv", "k5.png,b\n", ""), "labels.csv is not the table that it was"),
        ("list", add("k1.png", "short"), "k1.png is of another size"),
        ("ids", edit("home/data/ids.csv", ",a", ",c"), "ids.csv is not the table that it was"),
        ("manifest of arrays", lambda: npz(x_train=255 - PIXELS), "10 images are different"),
    ],
)
def test_changed_data_is_refused(layout, change, cause):
    data = LAYOUTS[layout]()
    stored = store(data)
    change()
    with pytest.raises(ChangedData, match=cause):
        again(stored, data)


@pytest.mark.parametrize(("first", "second"), [("npz", "folder"), ("folder", "npz"), ("cifar", "zip"), ("list", "tar")])
def test_data_of_another_kind_is_refused(first, second):
    stored = store(LAYOUTS[first]())
    shutil.rmtree("home")
    with pytest.raises(ChangedData):
        again(stored, LAYOUTS[second]())


@pytest.mark.parametrize(
    ("layout", "added"),
    [
        ("folder", {"README": "words", "table.csv": LABELS, "features.npy": "?", "copy.tar": shard(0)}),
        ("folder", {"runs/a/metrics.jsonl": "{}", "runs/a/views.png": None, ".thumbnails/1.png": None}),
        ("masks", {"masks/9.png": picture(mask=True)}),
        ("list", {"k9.png": None}),
        ("ids", {"k9.png": None}),
        ("range", {"s-3.tar": shard(3)}),
    ],
)
def test_files_that_are_no_part_of_the_data_may_be_added(layout, added):
    data = LAYOUTS[layout]()
    first = read_samples(data)
    write(added, "home/data")
    assert again(serialise(first), data).digest == first.digest


def test_what_a_flag_leaves_out_may_change():
    data = folder()
    stored = store(data, exclude=("val",))
    write(["val/c/1.png"], data)
    os.remove(f"{data}/val/a/a1.png")
    assert len(again(stored, data, exclude=("val",))) == 4


@pytest.mark.parametrize("kind", ["folder", "zip", "tar"])
def test_a_mended_file_is_taken_where_the_run_had_met_bad_ones(kind):
    def pack():
        return "data" if kind == "folder" else shutil.make_archive("data", kind, "data")

    write(dict.fromkeys(NAMES) | {NAMES[0]: "damaged"})
    stored = store(pack())
    write(NAMES[:1])
    with pytest.raises(ChangedData, match=f"{NAMES[0]} is of another size"):
        again(stored, pack())
    mended = again(stored, pack(), may_have_mended=True)
    assert [mended.source.read(row) for row in range(8)] == [Path("data", name).read_bytes() for name in NAMES]
    assert len(again(serialise(mended), pack())) == 8
    os.remove(f"data/{NAMES[0]}")
    with pytest.raises(ChangedData, match="is gone"):
        again(stored, pack(), may_have_mended=True)


def test_a_tar_may_be_unpacked_or_hold_a_name_twice():
    data = archive("tar")()
    assert images_of(again(store(data), "loose")) == images_of(read_samples(data))
    with tarfile.open(data, "a") as tar:
        tar.add(f"loose/{NAMES[1]}", NAMES[0])
    assert len(set(images_of(read_samples(data))[:2])) == 2
    assert images_of(again(store(data), data)) == images_of(read_samples(data))


def test_a_copy_is_read_and_not_the_original_that_is_still_there():
    stored = store(with_a_table() + "/labels.csv")
    shutil.copytree("home", "copy")
    assert again(stored, "copy/data/labels.csv").source.file(0) == os.path.abspath("copy/data/k0.png")
    shutil.copy("home/data/labels.csv", "alone.csv")
    assert again(stored, "alone.csv").source.file(0) == os.path.abspath("home/data/k0.png")


@pytest.mark.parametrize("small", [0, cache.SMALL])
def test_the_table_that_a_flag_names_may_move_but_not_change(small, monkeypatch):
    monkeypatch.setattr(cache, "SMALL", small)
    data = write(FLAT)
    write({"first.csv": LABELS, "same.csv": LABELS, "other.csv": LABELS.replace(",a", ",c")}, "tables")
    stored = store(data, labels=("tables/first.csv",))
    for labels in ((), ("tables/first.csv",), ("tables/same.csv",)):
        assert again(stored, data, labels=labels).classes == ["a", "b"]
    for labels, cause in ((("tables/other.csv",), "other.csv, .* has changed"), (("none",), "--labels was .*first")):
        with pytest.raises(ChangedData, match=cause):
            again(stored, data, labels=labels)
    with pytest.raises(ChangedData, match="--labels was not given"):
        again(store(data), data, labels=("tables/first.csv",))
    shutil.copy("tables/other.csv", "tables/first.csv")
    with pytest.raises(ChangedData, match=r"first\.csv, .* has changed"):
        again(stored, data)


def test_large_data_that_is_untouched_is_not_listed_again(monkeypatch):
    monkeypatch.setattr(cache, "SMALL", 0)
    data = folder()
    stored = store(data)
    with monkeypatch.context() as patch:
        patch.delattr(listing, "walk")
        assert len(again(stored, data)) == 8
    write(["train/a/a3.png"], data)
    with pytest.raises(ChangedData, match=r"a3\.png is new"):
        again(stored, data)


class Pictures:
    def __init__(self, targets):
        self.targets = targets

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        return Image.fromarray(PIXELS[index, 0]), self.targets[index]


def test_a_pytorch_data_set_is_known_by_its_length_and_targets(monkeypatch):
    stored = serialise(from_torch(Pictures([0, 1, 1]), Pictures([1])))
    with pytest.raises(ChangedData, match="4 images then, 3 now"):
        again(stored, from_torch(Pictures([0, 1, 1])))
    with pytest.raises(ChangedData, match=r"the val set's list of targets, .* has changed"):
        again(stored, from_torch(Pictures([0, 1, 1]), Pictures([0])))
    with pytest.raises(ChangedData, match="it was a PyTorch data set"):
        again(stored, folder())
    monkeypatch.setattr("moco.samples.layouts.pytorch.from_texts", lambda texts: arrays.from_texts(np.full(4, "x")))
    found = again(stored, from_torch(Pictures([0, 1, 1]), Pictures([1])))
    assert (found.labels.tolist(), images_of(found)[2]) == ([0, 1, 1, 1], PIXELS[2, 0].tobytes())


def test_a_damaged_table_and_missing_data_are_told_from_changed_data():
    stored = bytearray(store(folder()))
    with pytest.raises(UsageError, match="no such folder or file: home/date; did you mean data"):
        again(bytes(stored), "home/date")
    stored[len(stored) // 2] ^= 1
    with pytest.raises(DamagedTable):
        again(bytes(stored), "home/data")
