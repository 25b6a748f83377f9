"""The rules that tell images from masks, splits from classes, and which tables label what."""

import csv
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import scipy.io
from helpers import ROOT, refusal, succeed
from PIL import Image

from common.errors import UsageError
from moco.config.options import LayoutOptions
from moco.samples import cache
from moco.samples.layouts import read_samples
from moco.samples.table import Split

RNG = np.random.default_rng(0)


def picture(kind="PNG", *, mask=False, grey=False):
    pixels = RNG.integers(0, 256, (24, 24) if grey else (24, 24, 3), np.uint8)
    if mask:
        pixels = np.where(np.hypot(*np.mgrid[-12:12, -12:12]) < RNG.uniform(4, 9), 1, 0).astype(np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


def write(files, root="data"):
    """Names with their contents; None makes a picture."""
    for name, content in (files if isinstance(files, dict) else dict.fromkeys(files)).items():
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).write_bytes(content.encode() if isinstance(content, str) else content or picture())
    return root


def tarred(members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name, content in members.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def table_of(data):
    return {
        data.source.name(n): (Split(data.splits[n]).name.lower(), data.label_name(n)) for n in range(len(data.source))
    }


def read(path="data", *, doubt=None, note="", **flags):
    """Each image's split and label. There is no warning, or else one with these words."""
    data = read_samples(path, LayoutOptions(**flags))
    assert note in " ".join(data.notes)
    assert [doubt in words for words in data.warnings if doubt or pytest.fail(words)] == ([True] if doubt else [])
    return table_of(data)


@pytest.mark.parametrize(
    "expected",
    [
        {"train/a/1.png": "train a", "train/b/1.png": "train b", "dev/a/2.png": "val a", "eval/b/3.png": "test b"},
        {"labeled/a/1.png": "train a", "labeled/b/1.png": "train b", "unlabeled/day/2.png": "train "},
        {"nut/train/ok/1.png": "train nut", "cap/train/ok/1.png": "train cap", "cap/test/bent/1.png": "test cap"},
        {
            "a/arch/1.png": "train a/arch",
            "a/arch/2.png": "train a/arch",
            "a/arena/ice/1.png": "train a/arena/ice",
            "b/bar/1.png": "train b/bar",
        },
        {"train/a/images/1.png": "train a", "train/b/images/1.png": "train b", "test/images/2.png": "test "},
        {"ill/patient_1/1.png": "train ill", "ill/patient_2/1.png": "train ill", "well/patient_3/1.png": "train well"},
        {"train2017/1.png": "train ", "val2017/2.png": "val "},
    ],
)
def test_folders_give_splits_and_classes(expected):
    assert {name: " ".join(row) for name, row in read(write(list(expected))).items()} == expected


def test_a_split_of_an_unknown_name_is_named_with_the_flag_that_takes_it_in():
    write(["train/a/1.png", "train/b/1.png", "val/a/1.png", "extra/b/1.png"])
    assert read(note="extra/b/ (1); --include")["extra/b/1.png"] == ("unused", "")
    assert read(include=("*", "extra"))["extra/b/1.png"][0] == "train"
    assert "extra/b/1.png" not in read(exclude="extra")


def test_validation_images_never_stand_in_for_a_training_split_that_cannot_be_read():
    write({"train/all.rar": "?", "val/a/1.png": None, "val/b/1.png": None})
    with pytest.raises(UsageError, match="the training split train holds no images"):
        read()


@pytest.mark.parametrize("mask", ["masks/{}.png", "images/{}_seg.png", "b/{}.png"])
def test_masks_are_left_out(mask):
    write({f"images/{n}.png": None for n in range(4)} | {mask.format(n): picture(mask=True) for n in range(4)})
    assert read(note="read as masks") == {f"images/{n}.png": ("train", "") for n in range(4)}


def test_photos_of_masks_are_a_class():
    write([f"{name}/{n}.png" for name in ("mask", "no_mask") for n in range(3)])
    assert {label for _, label in read().values()} == {"mask", "no_mask"}


IMAGES = [f"train/{name}.jpg" for name in ("k1", "k2", "k3", "k4")]
TABLES = {
    "ids.csv": "id,breed\nk1,cat\nk2,dog\nk3,cat\nk4,-1\n",
    "hot.csv": "image,cat,dog\nk1.jpg,1.0,0.0\nk2.jpg,0.0,1.0\nk3.jpg,1.0,0.0\nk4.jpg,0,0\n",
    "sums.csv": "image,cat,dog\nk1.jpg,1,0\nk2.jpg,0,1\nk3.jpg,1,0\nk4.jpg,0,0\nSumme,2,1\n",
    "savetxt.csv": "image,cat,dog\nk1.jpg,1.00e+00,0E+00\nk2.jpg,0.00e+00,\uff11\nk3.jpg,1,0\nk4.jpg,0,0\n",
    "places.csv": "path,x,y,species\ntrain/k1.jpg,1,2,cat\ntrain/k2.jpg,1,2,dog\n"
    "train/k3.jpg,3,4,cat\ntrain/k4.jpg,3,4,\n",
    "masks.csv": "mask,image,label\n"
    + "".join(f"m{n}.png,train/k{n}.jpg,{c}\n" for n, c in enumerate(["cat", "dog", "cat", ""], 1)),
    "both.csv": "filename,path,label\n"
    + "".join(f"k{n}.jpg,train/k{n}.jpg,{c}\n" for n, c in enumerate(["cat", "dog", "cat", ""], 1)),
    "total.csv": "path,\ntrain/k1.jpg,cat\ntrain/k2.jpg,dog\ntrain/k3.jpg,cat\ntrain/k4.jpg\nTotal,4\n",
    "boxes.txt": "k1.jpg\tcat\t0\t1\t5\t6\nk2.jpg\tdog\t2\t3\t7\t8\nk3.jpg\tcat\t2\t1\t7\t6\nk4.jpg\t-1\t0\t3\t5\t8\n",
    "metadata.jsonl": "".join(
        json.dumps({"file_name": f"k{n}.jpg", "label": c}) + "\n" for n, c in enumerate(["cat", "dog", "cat", None], 1)
    ),
    "map.json": json.dumps({"k1.jpg": "cat", "k2.jpg": "dog", "k3.jpg": "cat", "k4.jpg": None}),
}


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("as_the_data", [False, True])
def test_a_table_labels_the_images(name, as_the_data):
    write({**dict.fromkeys(IMAGES), name: TABLES[name]})
    got = read(f"data/{name}" if as_the_data else "data")
    assert got == {image: ("train", label) for image, label in zip(IMAGES, ["cat", "dog", "cat", ""], strict=True)}


@pytest.mark.parametrize(
    "text",
    [
        "image,labels\nk1,a|b\nk2,b\nk3,a\nk4,c\n",
        "image,tags\nk1,a b\nk2,b\nk3,a\nk4,c\n",
        "image,a,b,c\nk1,1,1,0\nk2,0,1,0\nk3,1,0,0\nk4,0,0,1\n",
        "image,label\ntrain/k1.jpg,a\ntrain/k1.jpg,b\ntrain/k2.jpg,b\ntrain/k3.jpg,a\ntrain/k4.jpg,c\n",
    ],
)
@pytest.mark.parametrize("path", ["data", "data/table.csv"])
def test_combinations_are_tags_and_no_classes(text, path):
    write({**dict.fromkeys(IMAGES), "table.csv": text})
    assert [label for _, label in read(path).values()] == ["a|b", "b", "a", "c"]
    assert (read_samples(path).classes, list(read_samples(path).tags.names)) == ([], ["a", "b", "c"])


def test_class_names_with_spaces_are_no_tags():
    write({**dict.fromkeys(IMAGES), "t.csv": "id,label\nk1,red fox\nk2,red deer\nk3,fox\nk4,roe deer\n"})
    assert len(read_samples("data").classes) == 4


@pytest.mark.parametrize("path", ["data", "data/t.csv"])
def test_an_unclosed_quote_loses_no_rows(path):
    write(
        {
            **dict.fromkeys(IMAGES),
            "t.csv": 'path,label\ntrain/k1.jpg,a\ntrain/k2.jpg,"b\ntrain/k3.jpg,a\ntrain/k4.jpg,b"\n',
        }
    )
    with pytest.raises(UsageError, match="line 3: a quote is not closed"):
        read(path)


def test_where_sources_disagree_the_user_chooses():
    write({"a/1.png": None, "a/2.png": None, "b/3.png": None, "t.csv": "id,label,site\n1,x,s\n2,y,s\n3,y,t\n"})
    assert read(doubt="--labels 't.csv'")["a/2.png"] == ("train", "a")
    assert read(labels="t.csv")["a/2.png"] == ("train", "y")
    assert read(label_column="site")["a/2.png"] == ("train", "s")
    assert read(label_column="folder1", labels="none")["a/2.png"] == ("train", "a")
    with pytest.raises(UsageError, match=r"--label-column lable: .* did you mean label"):
        read(label_column="lable")


def test_lists_named_for_splits_and_their_numbers_for_the_classes():
    lists = {"meta/train.txt": "a/1.png 7\nb/1.png 3\n", "meta/val.txt": "1.png 3\n2.png 7\n"}
    write(dict.fromkeys(["train/a/1.png", "train/b/1.png", "val/1.png", "val/2.png"]) | lists)
    assert list(read().values()) == [("train", "a"), ("train", "b"), ("val", "b"), ("val", "a")]
    write(dict.fromkeys(["a/1.png", "a/2.png", "b/3.png"]) | {"train.txt": "a/1\nb/3\n", "test.txt": "a/2\n"}, "flat")
    assert [split for split, _ in read("flat").values()] == ["train", "test", "train"]


def test_parquet_names_its_classes_in_any_column_and_may_hold_only_paths():
    metadata = {"huggingface": json.dumps({"info": {"features": {"kind": {"names": ["b", "a"]}}}})}
    write(IMAGES[:2])
    for name, cells in {
        "held": [{"bytes": picture(), "path": None}] * 2,
        "named": [{"bytes": None, "path": os.path.abspath(f"data/{name}")} for name in IMAGES[:2]],
    }.items():
        images = pyarrow.array(cells, pyarrow.struct([("bytes", pyarrow.binary()), ("path", pyarrow.string())]))
        table = pyarrow.table({"image": images, "size": [3, 3], "kind": [1, -1]}, metadata=metadata)
        pyarrow.parquet.write_table(table, f"{name}.parquet")
        assert [label for _, label in read(f"{name}.parquet").values()] == ["a", ""]


@pytest.mark.parametrize("unpacked", [(), ("train",), ("val",), ("train", "one class")])
def test_imagenet_as_it_is_downloaded(unpacked):
    classes = {f"{wnid}.tar": {f"{wnid}_{n}.JPEG": picture("JPEG") for n in range(4)} for wnid in ("n01", "n02")}
    tars = {name: tarred(members) for name, members in classes.items()}
    val = {f"ILSVRC2012_val_{n:08d}.JPEG": picture("JPEG") for n in range(1, 6)}
    synsets = np.array([(1, "n02"), (2, "n01")], [("ILSVRC2012_ID", "O"), ("WNID", "O")])
    scipy.io.savemat(meta := io.BytesIO(), {"synsets": synsets})
    kit = {"kit/data/meta.mat": meta.getvalue(), "kit/data/ILSVRC2012_validation_ground_truth.txt": b"1\n2\n1\n1\n2\n"}
    write({"ILSVRC2012_devkit_t12.tar.gz": tarred(kit)})
    write(tars, "data/train") if "train" in unpacked else write({"ILSVRC2012_img_train.tar": tarred(tars)})
    write(val, "data/val") if "val" in unpacked else None
    write({"ILSVRC2012_img_val.tar": tarred(val)})
    write(classes["n01.tar"], "data/train/n01") if "one class" in unpacked else None
    data = read_samples("data")
    got = {name.rpartition("/")[2]: (row, data.source.read(n)) for n, (name, row) in enumerate(read().items())}
    want = {name: (("train", name[:3]), content) for members in classes.values() for name, content in members.items()}
    want |= {name: (("val", wnid), val[name]) for name, wnid in zip(val, "n02 n01 n02 n02 n01".split(), strict=True)}
    assert (got, len(data.source)) == (want, len(want))


def test_a_range_of_shards_with_masks_and_hidden_labels():
    for number in range(3):
        members = {f"{number}.jpg": picture("JPEG"), f"{number}.seg.png": picture(mask=True)}
        write({f"s-{number:02d}.tar": tarred(members | {f"{number}.cls": b"%d" % (number - 1)})})
    assert read("data/s-{00..01}.tar") == {"s-00.tar/0.jpg": ("train", ""), "s-01.tar/1.jpg": ("train", "0")}
    with pytest.raises(UsageError, match=r"no such file: .*s-03\.tar"):
        read("data/s-{00..03}.tar")


def test_an_archive_beside_the_images_is_named():
    write(dict.fromkeys(IMAGES) | {"more.tar": tarred({"x.jpg": picture("JPEG")})})
    assert len(read(note="--include 'more.tar'")) == 4
    assert len(read(include=("*", "more.tar"), label_column=("none",))) == 5


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_an_archive_that_is_unpacked_adds_nothing(kind):
    write(IMAGES)
    shutil.make_archive("data/train", kind, "data", "train")
    assert list(read()) == IMAGES


def test_a_preview_beside_shards_is_no_sample():
    write({"preview.png": None, "s-0.tar": tarred({"x.jpg": picture("JPEG")})})
    assert list(read()) == ["x.jpg"]


def test_hard_links_in_a_tar_are_images():
    write(["a/1.png", "b/1.png"])
    os.link("data/a/1.png", "data/a/2.png")
    data = read_samples(shutil.make_archive("linked", "tar", "data"))
    assert data.source.read(0) == data.source.read(1) != data.source.read(2)


def test_a_cached_list_follows_the_folder_that_its_paths_resolve_from(monkeypatch, tmp_path):
    monkeypatch.setattr(cache, "SMALL", 0)
    write({"list.txt": "1.png\n"}, "lists/deep")
    for root in (write(["1.png"], "first"), write(["1.png"], "second")):
        monkeypatch.chdir(tmp_path / root)
        assert read_samples("../lists/deep/list.txt").source.read(0) == Path("1.png").read_bytes()
        monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("form", ["folder", "tar", "npz", "tags"])
def test_an_edited_manifest_is_the_data(form):
    names = [f"{split}/{name}/{n}.png" for split in ("train", "val") for name in ("=a", "b, c") for n in range(2)]
    path = write(names)
    if form == "tar":
        path = shutil.make_archive("packed", "tar", path)
    elif form != "folder":
        labels = np.eye(8, 3, dtype=int) + np.eye(8, 3, 1, int) if form == "tags" else np.arange(8) % 2
        np.savez(path := "arrays.npz", x_train=RNG.integers(0, 256, (8, 9, 9), np.uint8), y_train=labels)
    succeed("check", path, "--manifest", "manifest.csv")
    with open("manifest.csv", encoding="utf-8-sig", newline="") as file:
        header, _, *rows = csv.reader(file)
    assert not any(cell.startswith("=") for row in rows for cell in row)
    rows[0][-2] = "test"
    with open("manifest.csv", "w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    original, edited = read_samples(path), read_samples("manifest.csv")
    want = list(table_of(original).values())[1:]
    assert list(read("manifest.csv").values()) == [("test", want[0][1]), *want[1:]]
    assert all(np.array_equal(edited.source.read(n), original.source.read(n + 1)) for n in range(7))


def test_pack_keeps_odd_class_names_apart():
    names = ["a b", "a\nb", "a\u2028b", " 7", "0", "-1"]
    write([f"{name}/{n}.png" for name in names for n in range(2)])
    succeed("pack", "data", "packed")
    assert [label for _, label in read("packed").values()] == [label for _, label in read().values()]
    assert sorted(read_samples("packed").classes) == sorted(names)


def test_a_glob_that_leaves_nothing_is_refused(capsys):
    assert "--include" in refusal(capsys, "check", write(IMAGES), "--include", "nothing")


def test_folders_that_no_two_splits_share_are_groups():
    write([f"{place}/{n}.png" for place in ("train/bonn", "train/ulm", "val/kiel") for n in range(2)])
    assert {label for _, label in read(note="--label-column folder2").values()} == {""}
    assert len(read_samples("data").group_names) == 3


def test_lists_may_name_folders():
    videos = [f"frames/{name}/{n}.png" for name in ("bear", "bus", "car") for n in range(2)]
    write(dict.fromkeys(videos) | {"train.txt": "bear\nbus\n", "val.txt": "car\n"})
    assert [split for split, _ in read(note="groups, as no two splits").values()] == ["train"] * 4 + ["val"] * 2


def test_rows_that_differ_within_the_folder_that_they_name_label_nothing():
    rows = "".join(f"{plate},{well},{gene}\n" for plate in "pq" for well, gene in ("1x", "2y"))
    write(
        dict.fromkeys(f"{plate}/w_{n}_a.png" for plate in "pq" for n in "12") | {"t.csv": f"plate,well,label\n{rows}"}
    )
    assert {label for _, label in read(doubt="differ within them", labels="t.csv").values()} == {"p", "q"}


def test_a_table_of_ids_that_name_no_images_is_asked_about():
    names = [f"{name}/{name}{n}.png" for name in "ab" for n in "xyz"]
    flags = [int(number % 3 > 0) for number in range(1, 7)]
    ids = "".join(f"{number} {name}\n" for number, name in enumerate(names, 1))
    split = "".join(f"{number} {flag}\n" for number, flag in enumerate(flags, 1))
    write(dict.fromkeys(names) | {"images.txt": ids, "train_test_split.txt": split})
    assert list(read(doubt="read from train_test_split.txt").values()) == [("train", name[0]) for name in names]
    Path("t.csv").write_text("path,is_train\n" + "".join(map("{},{}\n".format, names, flags)))
    want = [(split, name) for name in "ab" for split in ("train", "train", "test")]
    assert list(read(labels=("t.csv",)).values()) == want


@pytest.mark.parametrize(("name", "head"), [("list_eval_partition.txt", ""), ("t.txt", "image partition\n")])
def test_signed_attributes_under_a_short_header_and_splits_by_number(name, head):
    attributes = "4\n5_Shadow Young\nk1.jpg 1 1\nk2.jpg -1 1\nk3.jpg 1 -1\nk4.jpg -1 -1\n"
    partition = f"{head}k1.jpg 0\nk2.jpg 0\nk3.jpg 1\nk4.jpg 2\n"
    write(dict.fromkeys(f"k{n}.jpg" for n in "1234") | {"attr.txt": attributes, name: partition})
    tags = ["5_Shadow|Young", "Young", "5_Shadow", ""]
    assert list(read(doubt="--split-column partition").values()) == [("train", tag) for tag in tags]
    splits = ["train", "train", "val", "test"]
    assert list(read(split_column="partition").values()) == list(zip(splits, tags, strict=True))


def test_numbers_in_a_table_named_for_a_split_are_classes_only_when_asked():
    write(dict.fromkeys(IMAGES) | {"train_split.txt": "k1.jpg 0\nk2.jpg 1\nk3.jpg 0\nk4.jpg 1\n"})
    assert set(read(doubt="--label-column split").values()) == {("train", "")}
    assert set(read(note="not used for labels or splits: train_split.txt", split_column="none").values()) == {
        ("train", "")
    }
    assert [label for _, label in read(label_column=("split",)).values()] == ["0", "1", "0", "1"]


def test_a_series_of_folders_below_a_class_is_its_clips_and_other_nesting_is_asked_about():
    frames = [f"{name}/v_{name}_g{clip}/{n}.png" for name in ("run", "sit") for clip in (1, 2) for n in (1, 2)]
    write(dict.fromkeys(frames) | {"testlist01.txt": "run/v_run_g2\nsit/v_sit_g2\n"})
    assert list(read().values())[::2] == [("train", "run"), ("test", "run"), ("train", "sit"), ("test", "sit")]
    write({"testlist01.txt": "run/v_run_g2.avi\nsit/v_sit_g2.avi\n"})
    assert set(read(doubt="read from testlist01.txt").values()) == {("train", "run"), ("train", "sit")}
    write([f"{path}/{n}.png" for path in ("cat/tabby", "cat/manx", "dog/pug") for n in (1, 2)], "pets")
    assert len(set(read("pets", doubt="--label-column folder1").values())) == 3


def test_a_folder_is_named_by_its_whole_path():
    rows = "train/p1/study/,a\ntrain/p2/study/,b\ntrain/p9/study/,b\n"
    write(
        dict.fromkeys(f"{p}/study/{n}.png" for p in ("train/p1", "train/p2", "val/p3") for n in "xy") | {"t.csv": rows}
    )
    assert [label for _, label in read(labels="t.csv").values()] == ["a", "a", "b", "b", "", ""]


def test_the_id_of_a_video_may_be_the_number_of_a_frame():
    frames = [f"{video}/0000{frame}.png" for video in (1, 2, 7) for frame in (1, 2)]
    write(dict.fromkeys(frames) | {"t.csv": "1;wave\n2;nod\n7;wave\n"})
    assert [label for _, label in read(labels="t.csv").values()][::2] == ["wave", "nod", "wave"]


def test_json_may_list_the_images_of_each_class_folder():
    lists = {
        f"{split}.json": json.dumps({c: [f"{c}/{c}{n}"] for c in "ab"}) for n, split in enumerate(["train", "test"])
    }
    write(dict.fromkeys(f"{c}/{c}{n}.png" for c in "ab" for n in "01") | lists)
    assert list(read().values()) == [("train", "a"), ("test", "a"), ("train", "b"), ("test", "b")]


def test_a_stray_word_among_zeros_and_ones_is_named():
    rows = [f"k{n}.jpg,{n % 2},{n % 3 // 2},{'tbd' if n == 7 else n // 6}\n" for n in range(12)]
    write({f"k{n}.jpg": None for n in range(12)} | {"labels.csv": "image,rust,scab,mould\n" + "".join(rows)})
    with pytest.raises(UsageError, match="line 9: mould is 'tbd'"):
        read_samples("data")


def test_an_empty_column_is_no_tag():
    write({**dict.fromkeys(IMAGES), "labels.csv": "image,cracked,comment\nk1,1,\nk2,0,\nk3,1,\nk4,0,\n"})
    assert [label for _, label in read().values()] == ["1", "0", "1", "0"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("name", ["café", "Müller", "naïve", "Größe", "men\u2019s", "5µm", "ñu"])
def test_a_short_table_keeps_the_letters_of_its_classes(name, encoding):
    write({"a.png": None, "b.png": None, "t.csv": f"path,label\na.png,{name}\nb.png,0\n".encode(encoding)})
    assert list(read_samples("data").classes) == ["0", name]


@pytest.mark.parametrize("path", ["data", "data/t.csv"])
def test_a_table_in_another_code_page_is_never_garbled_silently(path):
    rows = "a.png,cat\n" * 30_000  # more than a detector looks at unasked
    write({"a.png": None, "b.png": None, "t.csv": f"path,label\n{rows}b.png,kočka\n".encode("cp1250")})
    assert any("as Windows-1252, as in 'koèka'; if that is wrong" in note for note in read_samples(path).notes)
    for name, encoding in {
        "写真": "cp932",
        "犬": "cp932",
        "不良品": "cp932",
        "кот": "cp1251",
        "고양이": "cp949",
    }.items():
        write({"t.csv": f"path,label\n{rows}b.png,{name}\n".encode(encoding)})
        with pytest.raises(UsageError, match="save it as CSV in UTF-8"):
            read_samples(path)


@pytest.mark.parametrize("shards", ["s-{0,2}.tar", "s-{0..2..2}.tar"])
def test_shards_may_be_named_as_a_shell_would(shards):
    write({f"s-{number}.tar": tarred({"x.jpg": picture("JPEG")}) for number in range(3)})
    assert list(read(f"data/{shards}")) == ["s-0.tar/x.jpg", "s-2.tar/x.jpg"]


def test_class_names_do_not_depend_on_the_locale():
    write({"a.png": None, "b.png": None, "t.csv": "path,label\na.png,café\nb.png,猫\n"})
    program = "from moco.samples.layouts import read_samples; print(ascii(read_samples('data').classes))"
    plain = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONPATH": str(ROOT)}
    output = subprocess.check_output([sys.executable, "-c", program], env=os.environ | plain, text=True)
    assert output.strip() == ascii(["café", "猫"])
