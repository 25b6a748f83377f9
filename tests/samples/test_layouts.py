"""The same images, stored in every way that is recognised."""

import io
import json
import os
import pickle
import shutil
import tarfile
import unicodedata
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from helpers import fashion, succeed, write_folder

from common.errors import UsageError
from moco.images.decode import Decoder
from moco.samples import cache
from moco.samples.layouts import read_samples, rules
from moco.samples.split import divide, own_split
from moco.samples.table import Role, Split

GROUPS = fashion(3, 4, 2)
CLASSES = sorted({name for _, name in GROUPS})
ENTRIES = [
    (split, name, f"{split}/{name}/{n:03d}.png") for (split, name), images in GROUPS.items() for n in range(len(images))
]
EXPECTED = sorted(
    (split == "train", name, image[..., None].repeat(3, 2).tobytes())
    for (split, name), images in GROUPS.items()
    for image in images
)


def contents(path):
    data = read_samples(path)
    train, val = own_split(data)
    return sorted(
        (index in train, data.classes[data.labels[index]], Decoder().load(data.source, index).tobytes())
        for index in (*train, *val)
    )


def stacked(split):
    return np.concatenate([GROUPS[split, name] for name in CLASSES]), np.repeat(
        range(3), len(GROUPS[split, CLASSES[0]])
    )


def odd_folder(root):
    """A wrapper, other split names, files without extensions, system litter and a loop."""
    inner = shutil.copytree(root, "outer/archive (1)")
    os.rename(f"{inner}/train", f"{inner}/Train")
    os.rename(f"{inner}/val", f"{inner}/VALIDATION")
    os.rename(f"{inner}/Train/trouser/000.png", f"{inner}/Train/trouser/no-extension")
    for litter in (
        ".DS_Store",
        "Train/trouser/._001.png",
        "Train/trouser/Thumbs.db",
        "__MACOSX/a/b.png",
        "Train/.cache/c.png",
        "README",
        "Train/trouser/notes.txt",
    ):
        Path(inner, litter).parent.mkdir(parents=True, exist_ok=True)
        Path(inner, litter).write_text("litter")
    shutil.copy(root / ENTRIES[0][2], "outer/preview.png")
    Path(inner, "Train/empty").mkdir()
    Path(inner, "Train/trouser/loop").symlink_to("..")
    return "outer"


def rearranged(pattern):
    def write(root):
        for split, name, path in ENTRIES:
            target = Path(
                "new", pattern.format(split=split, name=name, test=split.replace("val", "test")), Path(path).name
            )
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(root / path, target)
        return "new"

    return write


def shards(root):
    os.mkdir("shards")
    for number, (split, name, path) in enumerate(ENTRIES):
        with tarfile.open(f"shards/clothes-{split}-{number % 2:06d}.tar", "a") as shard:
            for suffix, content in (
                ("png", (root / path).read_bytes()),
                ("cls", b"%d" % CLASSES.index(name)),
                ("json", b"{}"),
            ):
                member = tarfile.TarInfo(f"{number}.{suffix}")
                member.size = len(content)
                shard.addfile(member, io.BytesIO(content))
    Path("shards/classes.txt").write_text("\n".join(CLASSES))
    return "shards"


def npz(root):
    (x, y), (test_x, test_y) = stacked("train"), stacked("val")
    np.savez("data.npz", x_train=x, y_train=y, x_test=test_x, y_test=test_y, classes=CLASSES)
    return "data.npz"


def npy_folder(root):
    os.mkdir("arrays")
    for split in ("train", "val"):
        x, y = stacked(split)
        np.save(f"arrays/{split}_images.npy", x[:, None].repeat(3, 1))
        np.save(f"arrays/{split}_labels.npy", np.array(CLASSES)[y][:, None])
    return "arrays"


def parquet(root):
    os.makedirs("hub/data")
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": CLASSES, "_type": "ClassLabel"}}}})}
    for wanted, file in (("train", "train"), ("val", "validation")):
        table = [
            {"img": {"bytes": (root / path).read_bytes(), "path": None}, "label": CLASSES.index(name)}
            for split, name, path in ENTRIES
            if split == wanted
        ]
        pyarrow.parquet.write_table(
            pyarrow.Table.from_pylist(table, metadata=metadata), f"hub/data/{file}-00000-of-00001.parquet"
        )
    return "hub"


def listed(line, head="", encoding="utf-8", end="\n"):
    def write(root):
        lines = [
            line.format(split=s, name=n, path=p, windows=p.replace("/", "\\"), root=root, Split=s.title())
            for s, n, p in ENTRIES
        ]
        (root / "list.csv").write_bytes((head + "\n".join(lines) + "\n").replace("\n", end).encode(encoding))
        return root / "list.csv"

    return write


def packed(root):
    succeed("pack", root, "packed", "--shard-images", 5)
    return "packed"


LAYOUTS = {
    "folder": lambda root: root,
    "odd folder": odd_folder,
    "test for val": rearranged("{test}/{name}/deeper"),
    "doubled split": rearranged("{split}/{split}/{name}"),
    "split words": rearranged("seg_{test}/{name}"),
    "class first": rearranged("{name}/{split}"),
    **{
        kind: lambda root, kind=kind: shutil.make_archive("data", kind, root.parent, root.name)
        for kind in ("zip", "tar", "gztar")
    },
    "shards": shards,
    "packed": packed,
    "npz": npz,
    "npy folder": npy_folder,
    "parquet": parquet,
    "csv": listed("{path},{name},{split}", "path,label,split\n"),
    "Excel": listed(
        '{Split};"{name}";.\\{windows};;', "My images;;;;\n;;;;\nSplit;CLASS;File Name;;\n", "utf-8-sig", "\r\n"
    ),
    "Unicode text": listed("7\t{root}/{path}\t{name}\t{split}", "id\timage\tcategory\tset\n", "utf-16", "\r\n"),
    "spaces": listed("./{path}  {name} {split}\n", "# typed by hand\n", end="\r"),
}


@pytest.fixture
def root(tmp_path):
    return write_folder(tmp_path / "clothes", GROUPS)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_features_and_labels(root, pretrained, layout):
    results = []
    for path in (LAYOUTS[layout](root), write_folder(Path("plain"), GROUPS)):
        assert contents(path) == EXPECTED
        succeed("embed", pretrained, path, "-o", "out.npz", "--precision", "fp32", "--device", "cpu")
        with np.load("out.npz") as out:
            order = [row for row in out["features"].sum(1).argsort() if out["splits"][row] != "unused"]
            results.append((out["features"][order], out["classes"][out["labels"]][order].tolist()))
    np.testing.assert_allclose(results[0][0], results[1][0], atol=1e-5)
    assert results[0][1] == results[1][1]


@pytest.mark.parametrize(
    "version", ["cifar-10-batches-py", "cifar-10-batches-bin", "cifar-100-python", "cifar-100-binary"]
)
def test_the_official_cifar_downloads(tmp_path, version):
    pixels, folder = np.random.default_rng(0).integers(0, 256, (10, 3072), np.uint8), tmp_path / "root" / version
    folder.mkdir(parents=True)
    hundred = "100" in version
    batches = (
        {"train": range(8), "test": [8, 9]}
        if hundred
        else {**{f"data_batch_{n + 1}": [n] for n in range(5)}, "test_batch": range(5, 10)}
    )
    for name, numbers in batches.items():
        if "bin" in version:
            (folder / f"{name}.bin").write_bytes(
                b"".join(bytes([9] * hundred + [n % 2]) + pixels[n].tobytes() for n in numbers)
            )
            (folder / ("fine_label_names.txt" if hundred else "batches.meta.txt")).write_text("plane\ncar\n\n")
        else:
            prefix = "fine_" * hundred
            (folder / name).write_bytes(
                pickle.dumps({"data": pixels[numbers], f"{prefix}labels": [n % 2 for n in numbers]}, 2)
            )
            (folder / ("meta" if hundred else "batches.meta")).write_bytes(
                pickle.dumps({f"{prefix}label_names": ["plane", "car"]}, 2)
            )
    for path in (folder, folder.parent, shutil.make_archive("cifar", "gztar", folder.parent, version)):
        data = read_samples(path)
        assert (data.classes, data.labels.tolist(), len(data.train)) == (
            ["plane", "car"],
            [0, 1] * 5,
            8 if hundred else 5,
        )
        assert (data.source.read(9) == pixels[9].reshape(3, 32, 32).transpose(1, 2, 0)).all()


def test_a_pickle_is_never_run(tmp_path):
    (tmp_path / "cifar-100-python").mkdir()
    (tmp_path / "cifar-100-python/train").write_bytes(pickle.dumps(os.getcwd))
    with pytest.raises(UsageError, match="never loaded"):
        read_samples("cifar-100-python")
    np.savez("objects.npz", x=np.array([{}]))
    with pytest.raises(UsageError, match="never loaded"):
        read_samples("objects.npz")


def test_without_a_validation_split_a_stratified_one_is_held_out(tmp_path, pretrained, capsys):
    write_folder(
        tmp_path / "data",
        {("", name): images for (split, name), images in fashion(3, 30, 0).items() if split == "train"},
    )
    first, second = (divide(read_samples("data"), Decoder())[0] for _ in range(2))
    held_out = first.in_role(Role.SCORES)
    assert np.bincount(first.labels[held_out]).tolist() == [3, 3, 3]
    assert sorted([*first.teaching, *held_out]) == list(range(90))
    assert first.scoring.tolist() == second.scoring.tolist()
    succeed("knn", pretrained, "data")
    assert f"on {len(first.scoring)} images" in capsys.readouterr().out


def test_classes_match_by_name_when_one_is_missing_or_spelled_as_a_mac_does(root):
    shutil.rmtree(root / "val/T-shirt")
    for split, form in (("train", "NFC"), ("val", "NFD")):
        (root / split / "trouser").rename(root / split / unicodedata.normalize(form, "hosé"))
    assert contents(root) == sorted(
        (train, name.replace("trouser", "hosé"), pixels)
        for train, name, pixels in EXPECTED
        if train or name != "T-shirt"
    )


def test_class_names_that_differ_only_in_spelling_are_one_class(root):
    (root / "val/trouser").rename(root / "val/Trouser.")
    assert contents(root) == EXPECTED


def test_a_class_may_be_called_train(root):
    (root / "train/trouser").rename(root / "train/train")
    assert read_samples(root / "train").classes == ["T-shirt", "pullover", "train"]


def test_unlabelled_arrays_join_pretraining_only():
    x, y = stacked("train")
    np.savez("data.npz", x_train=x, y_train=y, x_unlabeled=255 - x)
    data = read_samples("data.npz")
    assert (len(data.train), data.labels.tolist()) == (24, [*y, *[-1] * 12])
    assert (data.source.read(0) == x[0]).all()


def test_flat_data_has_no_labels(root):
    np.save("stack.npy", stacked("train")[0])
    Path("list.txt").write_text("".join(f"{root / path}\n" for _, _, path in ENTRIES))
    for path, count in ((root / "train/trouser", 4), ("stack.npy", 12), ("list.txt", 18)):
        assert (len(read_samples(path).train), read_samples(path).has_label.any()) == (count, False)


def test_a_list_keeps_commas_and_spaces_in_paths_and_sorts_numbers_by_value(root):
    for name in ("a, b.png", "c d.png", "é.png"):
        shutil.copy(root / ENTRIES[0][2], name)
    Path("bare.txt").write_text("a, b.png\nc d.png\n")
    Path("labels.txt").write_bytes("a, b.png 10\nc d.png 9\né.png 9.0\n".encode("cp1252"))
    assert read_samples("bare.txt").source.name(0) == "a, b.png"
    data = read_samples("labels.txt")
    assert (data.classes, data.labels.tolist(), data.source.name(2)) == (["9", "10"], [1, 0, 0], "é.png")
    assert (data.splits == Split.TRAIN).all()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("path,split\n{0},train\n{0},spare\n", "line 3: the split is 'spare'"),
        ("path,label,subset\n{0},a,train\n{0},b,spare\n", "line 3: the split is 'spare'"),
        ("path,label\n{0},a\n{0},b,c\n", "line 3: 3 cells, not 2"),
        ("elsewhere/1.png\nelsewhere/2.png\n", "don't exist, such as 'elsewhere/1.png'"),
        ("\n", "lists no images"),
        ("path,label\n", "lists no images"),
    ],
)
def test_an_unclear_list_names_the_cause(root, text, cause):
    (root / "list.csv").write_text(text.format(ENTRIES[0][2]))
    with pytest.raises(UsageError, match=cause):
        read_samples(root / "list.csv")


def test_a_list_without_heads_names_its_columns_by_number(root):
    (root / "list.csv").write_text("{0},a,b\n{0},c,d\n{0},c,b\n".format(ENTRIES[0][2]))
    data = read_samples(root / "list.csv")
    assert not data.has_label.any()
    assert "column 2, column 3: choose with --label-column" in data.warnings[0]


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_an_archive_cut_short_is_refused(root, kind):
    path = shutil.make_archive("data", kind, root)
    os.truncate(path, os.path.getsize(path) // 2 // 512 * 512)
    with pytest.raises(UsageError, match="cut short"):
        read_samples(path)


def test_the_index_is_cached_outside_the_data_and_noticed_when_stale(root, monkeypatch):
    scans, index = [], rules.index
    monkeypatch.setattr(cache, "SMALL", 0)
    monkeypatch.setattr(rules, "index", lambda *args: scans.append(args) or index(*args))
    before = {path: path.stat().st_mtime_ns for path in (root, *root.rglob("*"))}
    assert contents(root) == contents(root) == EXPECTED
    assert len(scans) == 1
    assert {path: path.stat().st_mtime_ns for path in (root, *root.rglob("*"))} == before
    prints = {read_samples(root).digest}
    for change in (
        lambda: (root / "val/trouser/000.png").unlink(),
        lambda: (root / "val/trouser/001.png").write_text("rewritten"),
    ):
        change()
        prints.add(read_samples(root).digest)
    assert len(prints) == len(scans) == 3
