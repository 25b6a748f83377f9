"""Where the evidence settles a reading, it is taken unasked. Where it does not, nothing is scored or predicted."""

import csv
import io
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from helpers import dicom_file, refusal, succeed
from PIL import Image, ImageDraw
from test_rules import RNG, picture, read, table_of, tarred, write

from common.errors import UsageError
from moco.config.options import LayoutOptions
from moco.samples import cache
from moco.samples.layouts import read_samples
from moco.samples.layouts.manifest import write_manifest
from moco.samples.seen import GROUP_WORDS

TINY = ["-a", "convnet", "--image-size", 16, "--workers", 0]
PROBE = ["--pretrained", "random", *TINY, "--cache-features"]
FLAT = [f"k{n}.png" for n in range(12)]
CLASSES = [f"{'ab'[n % 2]}/k{n}.png" for n in range(12)]


def lines(line, head="", names=FLAT):
    return head + "".join(line(n, name) + "\n" for n, name in enumerate(names))


def pictures(names):
    return dict.fromkeys(names)


def labels(path="data", **flags):
    return {name: label for name, (_, label) in read(path, **flags).items()}


def groups(path="data", **flags):
    data = read_samples(path, LayoutOptions(**flags))
    return [] if data.groups is None else sorted(np.bincount(data.groups).tolist())


# The files, the words of the doubt, and the flags that settle it.
DOUBTS = {
    "a grade and a kind": (
        pictures(FLAT) | {"labels.csv": lines(lambda n, name: f"{name} {n % 3 / 2 + 0.1} {'xy'[n // 6]}")},
        "column 2, column 3: choose with --label-column",
        {"label_column": ("2",)},
    ),
    "two heads of labels": (
        pictures(FLAT) | {"t.csv": lines(lambda n, name: f"{name},{n % 3},{n // 6}", "file,species,target\n")},
        "target, species: choose with --label-column",
        {"label_column": ("species",)},
    ),
    "a head that says nothing": (
        pictures(FLAT) | {"t.csv": lines(lambda n, name: f"{name},{'xy'[n % 2]}", "file,camera\n")},
        "camera: choose with --label-column",
        {"labels": ("t.csv",)},
    ),
    "a table against the folders": (
        pictures(CLASSES) | {"t.csv": lines(lambda n, name: f"{name},{n // 6}", "file,label\n")},
        "--labels 't.csv'",
        {"labels": ("t.csv",)},
    ),
    "a table that joins the folders": (
        pictures(f"{name}/{n}.png" for name in "pqr" for n in "xy") | {"t.csv": "id,label\np,ill\nq,ill\nr,well\n"},
        "--labels 't.csv'",
        {"labels": ("t.csv",)},
    ),
    "nested folders": (
        pictures(f"{path}/{n}.png" for path in ("cat/tabby", "cat/manx", "dog") for n in "xy"),
        "--label-column folder1",
        {"label_column": ("folder1", "folder2")},
    ),
    "crossed folders": (
        pictures(f"{site}/{name}" for site in ("north", "south") for name in CLASSES),
        "--label-column folder2",
        {"label_column": ("folder2",)},
    ),
    "a class under two names": (
        pictures(f"{path}/{n}.png" for path in ("train/cat", "train/fox", "val/cat", "val/foxes") for n in "vwxyz"),
        "only train has fox, and only val has foxes",
        {"label_column": ("folder2",)},
    ),
    "numbers in one split and names in the other": (
        pictures(f"{split}{n}.png" for split in "tv" for n in range(10))
        | {"train.csv": lines(lambda n, _: f"t{n}.png,{n % 2}", "path,label\n", range(10))}
        | {"val.csv": lines(lambda n, _: f"v{n}.png,{'xy'[n % 2]}", "path,label\n", range(10))},
        "one numbers the classes and one names them",
        {"label_column": ("label",)},
    ),
    "merged cells": (
        pictures(FLAT)
        | {"t.csv": lines(lambda n, name: f"{f'p{n}' * (n % 3 == 0)},{name},{n // 6}", "patient,path,label\n")},
        "fill in any merged cells",
        {"group_column": "patient"},
    ),
    "-1 as a class or as none": (
        pictures(FLAT) | {"t.csv": lines(lambda n, name: f"{name},{n % 3 - 1}", "file,label\n")},
        "label in t.csv has -1 beside 0 and 1",
        {"label_column": ("label",)},
    ),
    "corrected labels": (
        pictures(FLAT) | {"t.csv": lines(lambda n, name: f"{name},{n % 2},{n // 6}", "file,label,corrected_label\n")},
        "label, corrected_label: choose with --label-column",
        {"label_column": ("corrected_label",)},
    ),
    "numbered splits": (
        pictures(CLASSES) | {"t.csv": lines(lambda n, name: f"{name},{n % 3}", "file,split\n")},
        "--split-column split",
        {"split_column": "split"},
    ),
    "the lists of two folds": (
        pictures(CLASSES)
        | {f"train{fold}.txt": "\n".join(FLAT[6 * fold :][:6]) for fold in (0, 1)}
        | {f"val{fold}.txt": "\n".join(FLAT[6 - 6 * fold :][:6]) for fold in (0, 1)},
        "choose with --labels",
        {"labels": ("train0.txt", "val0.txt")},
    ),
    "a list that can't be read": (
        pictures(CLASSES) | {"test.xlsx": "?"},
        "--split-column none",
        {"split_column": "none"},
    ),
    "flat pictures with the names of others": (
        pictures(f"{name}/{n}.png" for name in "ab" for n in range(4))
        | {f"c/{n}.png": picture(mask=True) for n in range(4)},
        "--include 'c'",
        {"include": ("*", "c")},
    ),
    "sets of grey files": (
        {f"{name}/w{name}{n}_{word}.png": picture(grey=True) for name in "ab" for n in "xy" for word in ("fa", "qu")},
        "--channel-files fa,qu",
        {"channel_files": ("fa,qu",)},
    ),
}


@pytest.mark.parametrize("case", DOUBTS)
def test_a_doubt_stops_a_score_until_its_flag_settles_it(case, capsys):
    files, words, flags = DOUBTS[case]
    assert words in refusal(capsys, "knn", "random", write(files), *TINY)
    assert len(set(labels(**flags).values()) - {""}) > 1


def test_in_doubt_only_pretraining_goes_on(capsys):
    succeed("lincls", write(CLASSES, "plain"), *PROBE, "--output-dir", "probe")
    files, words, _ = DOUBTS["a table against the folders"]
    write(files)
    assert words in refusal(capsys, "lincls", "data", *PROBE)
    assert words in refusal(capsys, "lincls", "data", "--evaluate", "--resume", "probe")
    assert words in refusal(capsys, "predict", "probe", "data", "-o", "p.csv")
    succeed("predict", "probe", "data", "-o", "p.csv", "--labels", "none")
    capsys.readouterr()
    succeed("pretrain", "data", *TINY, "-b", 4, "--moco-k", 4, "--epochs", 1, "--output-dir", "run")
    assert words in capsys.readouterr().err
    assert not [
        key for key, value in json.loads(Path("run/summary.json").read_text()).items() if "knn" in key and value
    ]


def test_a_typed_glob_that_matches_nothing_is_refused(capsys):
    assert "--exclude mask matches nothing" in refusal(capsys, "check", write(CLASSES), "--exclude", "mask")


@pytest.mark.parametrize(
    "table",
    [
        lines(lambda n, name: f"{name},{'ab'[n % 2]},0.9,", "path,prediction,confidence,error\n"),
        lines(
            lambda n, name: f"{name},a,1.0,{n % 2},{n % 3 // 2}", "path,prediction,confidence,chance of a,chance of b\n"
        ),
        lines(lambda n, name: f"{name},{'ab'[n % 2]}", "file,pred\n"),
    ],
)
@pytest.mark.parametrize("name", ["results.csv", "labels.csv", "test.csv"])
def test_predictions_are_no_labels_and_no_split(table, name):
    write(pictures(f"labeled/{'ab'[n % 2]}/x{n}.png" for n in range(4)) | pictures(f"unlabeled/{k}" for k in FLAT))
    before = read()
    write({name: table})
    assert read(note="holds predictions") == read(labels=(name,)) == before


def test_a_guess_under_another_head_labels_nothing_unless_the_user_says_so():
    write(pictures(f"labeled/{'ab'[n % 2]}/x{n}.png" for n in range(4)) | pictures(f"unlabeled/{k}" for k in FLAT))
    write({"out.csv": lines(lambda n, name: f"{name},{'ab'[n % 2]}", "file,guess\n")})
    assert labels(doubt="guess")["unlabeled/k1.png"] == ""
    assert labels(label_column=("guess",))["unlabeled/k1.png"] == "b"


@pytest.mark.parametrize("held_out", ["val", "test"])
def test_an_image_that_two_lists_share_does_not_train(held_out):
    write(pictures(CLASSES) | {"train.txt": "\n".join(CLASSES[:9]), f"{held_out}.txt": "\n".join(CLASSES[8:])})
    assert [read()[name][0] for name in CLASSES] == ["train"] * 8 + [held_out] * 4


PATIENTS = [f"{('tumour', 'normal')[n % 2]}/patient{n // 4}/k{n}.png" for n in range(12)]


def given_as(form):
    """The data, and the flags that read it."""
    write(PATIENTS)
    rows = lines(lambda n, name: f"{name},{n % 2}", "path,label\n", PATIENTS)
    if form in ("zip", "ids in a zip"):
        path = shutil.make_archive("packed", "zip", "data")
        Path("t.csv").write_text(lines(lambda n, name: f"{path}::{name},{n % 2}", "path,label\n", PATIENTS))
        return path if form == "zip" else "t.csv", {}
    if form in ("paths", "ids", "named table"):
        Path("data/t.csv").write_text(rows if form == "paths" else lines(lambda n, _: f"k{n},{n % 2}", "id,label\n"))
        return ("data", {"labels": ("t.csv",)}) if form == "named table" else ("data/t.csv", {})
    if form == "arrays of paths":
        np.savez("data/lists.npz", x_train=PATIENTS, y_train=np.arange(12) % 2)
        return "data/lists.npz", {}
    if form == "arrays":
        np.savez(
            "a.npz", x=RNG.integers(0, 256, (12, 9, 9), np.uint8), y=np.arange(12) % 2, patient_id=np.arange(12) // 4
        )
        return "a.npz", {}
    if form == "JSON files":
        return write(
            pictures(CLASSES) | {name[:-3] + "json": json.dumps({"patient": n // 4}) for n, name in enumerate(CLASSES)},
            "new",
        ), {}
    if form == "a column beside the classes":
        return write(
            pictures(CLASSES) | {"t.csv": lines(lambda n, name: f"{name},g{n // 4}", "file,group\n")}, "new"
        ), {}
    return "data", {"label_column": ("folder1",)} if form == "a level" else {}


@pytest.mark.parametrize(
    "form",
    [
        *("folders", "a level", "zip", "ids in a zip", "paths", "ids", "named table"),
        *("arrays of paths", "arrays", "JSON files", "a column beside the classes"),
    ],
)
def test_one_patient_is_one_group_however_the_data_is_given(form):
    path, flags = given_as(form)
    assert groups(path, **flags) == [4, 4, 4]
    assert groups(path, **flags, group_column="none") == []


@pytest.mark.parametrize("path", ["data", "data/t.csv", "data/ids.csv", "packed.tar"])
def test_the_patients_of_dicom_files_are_groups_however_they_are_given(path):
    pydicom = pytest.importorskip("pydicom")
    for n in range(6):
        file = pydicom.Dataset()
        file.file_meta = pydicom.dataset.FileMetaDataset()
        file.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
        file.update(
            {"SOPClassUID": pydicom.uid.CTImageStorage, "SOPInstanceUID": f"2.25.{n}", "PatientID": f"p{n // 3}"}
        )
        file.save_as(content := io.BytesIO(), enforce_file_format=True)
        write({f"k{n}.dcm": content.getvalue()})
    write({"t.csv": lines(lambda n, _: f"k{n}.dcm,{n % 2}", "path,label\n", range(6))})
    write({"ids.csv": lines(lambda n, _: f"k{n},{n % 2}", "id,label\n", range(6))})
    shutil.make_archive("packed", "tar", "data")
    assert groups(path) == [3, 3]
    write({"k2_screenshot.jpg": None})
    assert len(read_samples("data", LayoutOptions(labels=("none",))).group_names) == 2


def test_a_series_of_folders_is_groups_where_a_table_puts_it_below_the_classes():
    names = [f"P00{n // 3}/k{n}.png" for n in range(12)]
    write(pictures(names) | {"t.csv": lines(lambda n, name: f"{name},{n // 6}", "path,label\n", names)})
    assert groups("data/t.csv") == groups(labels=("t.csv",)) == [3, 3, 3, 3]


def test_a_series_of_folders_is_groups_above_the_classes_too():
    write([f"P00{n // 4}/{name}" for n, name in enumerate(CLASSES)])
    assert groups(label_column=("folder2",)) == [4, 4, 4]
    write([f"part{n // 4}/{name}" for n, name in enumerate(CLASSES)], "parts")
    assert groups("parts") == []


@pytest.mark.parametrize(
    "names", [("10234", "55871", "90210"), ("site1", "site2", "site3"), ("part1", "part2", "part3")]
)
def test_folders_that_the_splits_share_are_classes_whatever_their_names(names):
    write([f"{split}/{name}/{split}{n}.png" for split in ("train", "val") for name in names for n in "xy"])
    assert (set(labels().values()), groups()) == (set(names), [])


def test_shared_folders_of_ids_may_hold_groups_or_be_groups():
    write(
        [f"{s}/{code}/patient_{s}{code}/{n}.png" for s in ("train", "val") for code in (3001, 5002, 9003) for n in "xy"]
    )
    assert (set(labels().values()), groups()) == ({"3001", "5002", "9003"}, [2] * 6)
    names = [f"{('train', 'val')[n // 6]}/patient{n % 3}/k{n}.png" for n in range(12)]
    write(pictures(names) | {"t.csv": lines(lambda n, name: f"{name},{n % 2}", "file,label\n")}, "new")
    assert (set(labels("new").values()), groups("new")) == ({"0", "1"}, [4, 4, 4])


def test_patients_that_the_splits_share_below_a_class_stay_groups():
    write([f"{split}/{name}" for split in ("train", "val") for name in PATIENTS])
    assert (set(labels().values()), groups()) == ({"tumour", "normal"}, [8, 8, 8])


def soft_mask(kind):
    large = Image.new("L", (256, 256))
    x, y = RNG.integers(60, 180, 2).tolist()
    if kind == "scratch":
        ImageDraw.Draw(large).line((x, y - 50, x + 20, y + 50), 255, 7)
    if kind == "stain":  # too smooth to be told on its own
        large = Image.radial_gradient("L").rotate(x, translate=(x - 120, y - 120))
    large.resize((64, 64), Image.Resampling.LANCZOS).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_masks_with_soft_edges_and_the_rest_of_their_pattern_are_left_out():
    stems = {f"{kind}/{k}{n}": kind for k, kind in enumerate(("fine", "scratch", "stain"), 1) for n in range(4)}
    write({f"{stem}.jpg": picture("JPEG") for stem in stems} | {f"{s}.png": soft_mask(k) for s, k in stems.items()})
    assert labels() == {f"{stem}.jpg": kind for stem, kind in stems.items()}
    assert read_samples("data").table["mask"].to_pylist() == [f"{stem}.png".encode() for stem in stems]


@pytest.mark.parametrize(
    ("folders", "classes"),
    [
        ("dent rust no_label", "dent rust"),
        ("dent rust Not-Annotated", "dent rust"),
        ("fine no_cap no_label", "fine no_cap no_label"),
        ("fine no_label", "fine no_label"),
        ("Cat cat dog", "Cat dog"),
        ("a A Co CO", "A CO Co a"),
    ],
)
def test_which_folders_are_one_class_or_none(folders, classes):
    data = read_samples(write([f"{name}/{name}{n}.png" for name in folders.split() for n in "xy"]))
    assert (list(data.classes), data.warnings) == (classes.split(), [])


def test_a_tables_spellings_are_one_class_by_the_commonest():
    write(pictures(FLAT[:5]) | {"t.csv": "id,label\nk0,Cat\nk1,cat\nk2,cat\nk3,dog\nk4,\uff43at.\n"})
    assert list(labels().values()) == list(labels("data/t.csv").values()) == ["cat", "cat", "cat", "dog", "cat"]


@pytest.mark.parametrize(
    ("names", "cells"), [("a.jpg a.png b.png", "a.jpg a.png b.png"), ("01.png 1.png 2.png", "01 1 2")]
)
def test_as_much_of_a_name_counts_as_it_takes(names, cells):
    write(pictures(f"images/{name}" for name in names.split()))
    write({"t.csv": "name,label\n" + "".join(map("{},{}\n".format, cells.split(), "xyz"))})
    assert list(labels().values()) == ["x", "y", "z"]


@pytest.mark.parametrize("prefix", ["", "0a1b2c3d-"])
@pytest.mark.parametrize("form", ["csv", "json"])
def test_a_labelling_servers_export(form, prefix):
    def answer(choice):
        return [{"id": 1, "result": [{"value": {"choices": [choice]}, "type": "choices"}]}]

    links = [f"/data/upload/3/0a1b2c3d-{name}" for name in FLAT[:3]]
    tasks = [
        {
            "id": n + 50,
            "annotations": answer(choice) if choice else [],
            "predictions": answer("c"),
            "data": {"image": link},
            "project": 3,
        }
        for n, (link, choice) in enumerate(zip(links, ["a", "b", ""], strict=True))
    ]
    rows = lines(lambda n, link: f"{n + 50},{n % 2},{'ab'[n]},{link}", "id,annotator,choice,image\n", links[:2])
    write(
        pictures(prefix + name for name in FLAT[:3]) | {f"export.{form}": json.dumps(tasks) if form == "json" else rows}
    )
    assert list(labels().values()) == ["a", "b", ""]


@pytest.mark.parametrize("path", ["data", "data/labels.json"])
@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ({"classes": ["b", "a"], "labels": {"k0": 1, "k1": 0, "k2": None}}, ["a", "b", ""]),
        ({"classes": None, "labels": {"k0": ["a", "b"], "k1": ["b"], "k2": ["a"]}}, ["a|b", "b", "a"]),
    ],
)
def test_json_may_hold_its_labels_beside_their_names(content, expected, path):
    write(pictures(f"data/{name}" for name in FLAT[:3]) | {"labels.json": json.dumps(content)})
    assert list(labels(path).values()) == expected


def test_json_that_cannot_be_read_says_what_to_export():
    content = {"images": [{"id": 7, "file_name": name} for name in FLAT], "marks": [{"image_id": 7}]}
    write(pictures(FLAT) | {"t.json": json.dumps(content)})
    read(doubt="export them as CSV")
    with pytest.raises(UsageError, match="export them as CSV"):
        read(labels=("t.json",))


ODD_NAMES = ["NA", "-1", "a|b", "a b", "a", "b", "1.0", "[x]", "x\ny,z,w,v", " y", "=1'", '"q"', "a\\b", "\udcff"]


@pytest.mark.parametrize("form", ["folder", "tar", "arrays", "tags"])
def test_a_manifest_reads_back_any_names(form):
    path = write([f"{name}/{n}{k}.png" for k, name in enumerate(ODD_NAMES) for n in "xy"])
    names = ODD_NAMES[:-1]
    pixels = RNG.integers(0, 256, (len(names), 9, 9), np.uint8)
    if form == "tar":
        path = shutil.make_archive("packed", "tar", path)
    elif form == "arrays":
        np.savez(path := "a.npz", x=pixels, y=np.arange(len(names)), classes=names, groups=[f"{n}|" for n in names])
    elif form == "tags":
        tags = ["patient", "test", "width", "label"]
        np.savez(path := "a.npz", x=pixels, y=np.eye(len(names), 4, dtype=int), classes=tags)
    first = read_samples(path)
    write_manifest(Path("manifest.csv"), first, path)
    second = read_samples("manifest.csv")
    assert len(first.outputs) == {"folder": 14, "tags": 4}.get(form, 13)  # in archives, a backslash parts folders
    assert list(table_of(second).values()) == list(table_of(first).values())
    assert (second.tag_names, second.group_names, second.warnings) == (first.tag_names, first.group_names, [])
    assert all(np.array_equal(second.source.read(n), first.source.read(n)) for n in range(len(first)))


def test_a_manifest_spells_a_folders_name_plainly():
    write_manifest(Path("manifest.csv"), read_samples(write(["EU/1.png", "NA/2.png", "NA/3.png"])), "data")
    with open("manifest.csv", encoding="utf-8-sig", newline="") as file:
        assert [row["label"] for row in csv.DictReader(file)] == ["EU", "NA", "NA"]


def hub_file(columns, features):
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if features else None
    os.makedirs("data", exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.table(columns, metadata=metadata), "data/train-0.parquet")


@pytest.mark.parametrize("form", ["shards", "arrays", "parquet"])
def test_a_list_that_repeats_a_name_keeps_its_classes_apart(form):
    names = ["crane", "owl", "crane"]
    if form == "shards":
        members = {f"{n}.{end}": it for n in range(3) for end, it in (("png", picture()), ("cls", b"%d" % n))}
        write({"s-0.tar": tarred(members), "classes.txt": "\n".join(names) + "\n\n"})
    elif form == "arrays":
        os.mkdir("data")
        for key, values in {"x": np.zeros((3, 9, 9), np.uint8), "y": range(3), "classes": names}.items():
            np.save(f"data/{key}.npy", values)
    else:
        hub_file({"image": [picture() for _ in names], "label": range(3)}, {"label": {"names": names}})
    data = read_samples("data")
    assert (list(data.classes), data.labels.tolist()) == (["crane", "owl", "crane (2)"], [0, 1, 2])


@pytest.mark.parametrize("is_declared", [False, True])
def test_parquets_images_are_found_behind_a_hash_and_a_null(is_declared):
    images = [None, picture(), picture()]
    cells = [image and {"bytes": image, "path": None} for image in images] if is_declared else images
    hub_file(
        {"md5": [b"\1" * 16] * 3, "photo": cells, "label": [0, 1, 0]}, is_declared and {"photo": {"_type": "Image"}}
    )
    data = read_samples("data")
    assert ([data.source.read(n) for n in range(3)], data.labels.tolist()) == ([b"", *images[1:]], [0, 1, 0])


@pytest.mark.parametrize(("image", "sidecar"), [("rgb.jpg", "json"), ("jpg", "meta.json"), ("rgb.jpg", "meta.json")])
def test_a_key_ends_at_the_first_dot(image, sidecar):
    members = {f"k{n}.{image}": picture("JPEG") for n in range(4)}
    members |= {f"k{n}.{sidecar}": json.dumps({"label": "ab"[n % 2]}).encode() for n in range(4)}
    write({"s-0.tar": tarred(members)})
    assert list(labels().values()) == ["a", "b", "a", "b"]


def test_a_new_index_leaves_a_live_command_its_images(monkeypatch):
    monkeypatch.setattr(cache, "SMALL", 0)

    def add_shard(number):
        shutil.make_archive(f"data/s-{number}", "gztar", write(FLAT, f"loose{number}"))

    add_shard(1)
    live = read_samples("data")
    before = [live.source.read(n) for n in range(12)]
    add_shard(0)
    add_shard(1)
    assert read_samples("data").source.read(12) not in before
    assert [live.source.read(n) for n in range(12)] == before


def test_a_large_index_notices_any_file_that_is_rewritten_in_place(monkeypatch):
    monkeypatch.setattr(cache, "SMALL", 0)
    names = [f"k{n:04}.png" for n in range(2002)]
    write(dict.fromkeys(names, "?") | {f"k{n:04}.json": '{"label": "a"}' for n in range(4)})
    first = read_samples("data")
    write({names[1001]: "longer"})
    assert read_samples("data").digest != first.digest
    write({"k0001.json": '{"label": "b"}'})
    assert read_samples("data").label_name(1) == "b"


def test_patients_folders_hold_over_a_table_of_their_videos():
    names = [f"{'ab'[n // 8]}/patient_{n // 4}/k{n}.png" for n in range(16)]
    write(pictures(names) | {"t.csv": lines(lambda n, name: f"{name},v{n // 2}", "path,video_id\n", names)})
    assert groups() == [4, 4, 4, 4]


def test_folders_below_the_named_classes_are_groups_unless_the_splits_share_them():
    names = [f"{path}/{n}.png" for path in ("ill/TCGA-AB", "ill/TCGA-CD", "well/TCGA-EF", "well/x") for n in "xyz"]
    write(pictures(names))
    assert groups(label_column=("folder1",)) == [3, 3, 3, 3]
    assert groups(label_column=("folder1", "folder2")) == []
    write(pictures(f"{split}/{name}" for split in ("train", "val") for name in names), "split")
    assert groups("split", label_column=("folder2",)) == []


@pytest.mark.parametrize(
    ("head", "cell", "sizes"),
    [
        ("donor", lambda n: n % 4, [3, 3, 3, 3]),
        ("mouse_id", lambda n: n // 3, [3, 3, 3, 3]),
        ("animal_id", lambda n: (0, 0, 0, 0, 1, 1, 1, 2, 2, 2, 2, 2)[n], [3, 4, 5]),  # one is in both classes
        ("camera_id", lambda n: n % 4, []),
        ("photo_id", lambda n: n, []),
        ("kind_id", lambda n: n // 6, []),
    ],
)
def test_ids_that_repeat_within_a_class_are_groups(head, cell, sizes):
    write(pictures(FLAT) | {"t.csv": lines(lambda n, name: f"{name},{n // 6},{cell(n)}", f"path,label,{head}\n")})
    assert groups() == sizes


@pytest.mark.parametrize(("head", "sizes"), [("mouse_id", [3, 3, 3, 3]), ("camera_id", [])])
def test_ids_are_groups_also_where_the_folders_give_the_classes(head, sizes):
    names = [f"{'ab'[n // 6]}/{n}.png" for n in range(12)]
    rows = "".join(f"{name},{n // 3 if sizes else n % 3}\n" for n, name in enumerate(names))
    write(pictures(names) | {"t.csv": f"path,{head}\n{rows}"})
    assert groups() == sizes


@pytest.mark.parametrize(
    ("key", "flag"), [("patient_id", ""), ("mouse_id", ""), ("cage", "meta.cage"), ("cage", "cage")]
)
def test_a_nested_key_beside_each_image_gives_groups(key, flag):
    records = {f"{n}.json": {"label": "ab"[n // 6], "meta": {key: f"m{n // 3}"}} for n in range(12)}
    write(pictures(f"{n}.png" for n in range(12)) | {name: json.dumps(it) for name, it in records.items()})
    assert groups(group_column=flag) == [3, 3, 3, 3]


def test_a_row_without_a_patient_stays_with_its_lesion():
    patients = ["p0"] * 5 + [""] * 7  # the second lesion's last image has none
    rows = lines(lambda n, name: f"{name},{n % 2},{patients[n]},l{n // 3}", "path,label,patient_id,lesion_id\n")
    write(pictures(FLAT) | {"t.csv": rows})
    assert groups() == [3, 3, 6]


@pytest.mark.parametrize(
    ("path", "sizes"), [("patient{0}_frame{1}.png", [3] * 4), ("slide{0}/{1}.png", [3] * 4), ("scan_{0}.png", [])]
)
def test_the_paths_in_a_parquet_file_give_groups(path, sizes):
    images = [{"bytes": picture(), "path": path.format(n // 3, n)} for n in range(12)]
    hub_file({"image": images, "label": [n // 6 for n in range(12)]}, {"image": {"_type": "Image"}})
    assert groups() == sizes


@pytest.mark.parametrize("agree", [True, False])
def test_each_splits_shards_may_have_a_list_of_classes(agree):
    for split, names in {"train": "cat\ndog", "val": "cat\ndog" if agree else "dog\ncat"}.items():
        members = {f"{n}.{end}": it for n in range(2) for end, it in (("png", picture()), ("cls", b"%d" % n))}
        write({f"{split}/s-0.tar": tarred(members), f"{split}/classes.txt": names})
    data = read_samples("data")
    assert list(data.classes) == ["cat", "dog"]
    assert any("number the classes differently" in warning for warning in data.warnings) != agree


@pytest.mark.parametrize(("key", "flag"), [("patient_id", ""), ("mouse_id", ""), ("cage", "meta.cage")])
def test_a_field_of_a_parquet_struct_gives_groups(key, flag):
    meta = [{key: f"m{n // 3}", "boxes": [1, 2]} for n in range(12)]
    hub_file({"image": [picture() for _ in meta], "label": [n // 6 for n in range(12)], "meta": meta}, None)
    assert groups(group_column=flag) == [3, 3, 3, 3]


def test_ids_that_are_groups_in_one_table_are_so_in_the_others():
    head = "path,label,mouse_id\n"
    write(pictures(FLAT) | {"train.csv": lines(lambda n, name: f"{name},{n // 4},m{n // 2}", head, FLAT[:8])})
    write({"val.csv": lines(lambda n, name: f"{name},{n // 2},m{n}", head, FLAT[8:])})
    assert groups() == [3, 3, 3, 3]


@pytest.mark.parametrize(("ids", "sizes"), [(np.arange(12) // 3, [3] * 4), (np.arange(12) % 3, [])])
def test_an_array_of_ids_that_give_the_class_away_is_groups(ids, sizes):
    np.savez("a.npz", x=RNG.integers(0, 256, (12, 9, 9), np.uint8), y=np.arange(12) // 6, mouse_id=ids)
    assert groups("a.npz") == sizes


def test_a_second_table_says_whose_each_slide_is():
    write(pictures(FLAT) | {"t.csv": lines(lambda n, name: f"{name},{n // 6},s{n // 2}", "path,label,slide_id\n")})
    write({"slides.csv": lines(lambda n, _: f"s{n},p{n // 3}", "slide_id,patient_id\n", range(6))})
    assert groups() == [6, 6]


@pytest.mark.parametrize("path", ["data", "data/t.csv"])
def test_the_slides_that_such_a_table_knows_may_begin_the_names(path):
    names = [f"{'ab'[n % 2]}/AB-0{n // 2}_{n}.png" for n in range(12)]
    write(pictures(names) | {"t.csv": lines(lambda n, name: f"{name},{name[0]}", "path,label\n", names)})
    write({"slides.csv": lines(lambda n, _: f"AB-0{n},p{n // 3}", "slide_id,patient_id\n", range(6))})
    assert groups(path) == [6, 6]


def test_a_second_group_column_is_not_dropped(capsys):
    assert "given twice" in refusal(capsys, "knn", "random", "data", "--group-column", "a", "--group-column", "b")


def test_a_test_folder_of_unknown_images_leaves_the_classes_alone():
    write(pictures([*(f"train/{name}" for name in CLASSES), "test/unknown/x.png", "test/unknown/y.png"]))
    assert set(labels().values()) == {"a", "b", ""}


def test_a_question_mark_among_other_marks_is_a_class():
    write(pictures(FLAT) | {"t.csv": lines(lambda n, name: f"{name},{'a!?'[n % 3]}", "path,label\n")})
    assert set(labels().values()) == {"a", "!", "?"}


def test_a_cell_that_says_unlabelled_is_no_class():
    cells = ["cat", "dog", "Unlabeled", "?"]
    write(pictures(FLAT) | {"t.csv": lines(lambda n, name: f"{name},{cells[n % 4]}", "path,label\n")})
    assert labels() == dict(zip(FLAT, 3 * ["cat", "dog", "", ""], strict=True))


@pytest.mark.parametrize(
    ("patients", "sizes"), [([""] * 4, [2, 2, 2, 2]), (["anon"] * 4, [2, 2, 2, 2]), (["p", "p", "q", ""], [2, 2, 4])]
)
def test_a_dicom_study_stands_in_for_its_patient(patients, sizes):
    for n in range(8):
        tags = {"PatientID": patients[n // 2], "StudyInstanceUID": f"2.25.{n // 2}"}
        write({f"k{n}.dcm": dicom_file(np.zeros((4, 4), np.uint16), **tags)})
    assert groups() == sizes


@pytest.mark.parametrize("word", [*GROUP_WORDS, "person", "mouse"])
def test_every_word_that_heads_a_column_of_groups_also_tells_in_file_names(word):
    write(pictures([f"{'ab'[n // 4]}/{word}{n // 2}_img{n % 2}.png" for n in range(8)]))
    assert groups() == [2, 2, 2, 2]


def test_initials_name_people_in_files_and_in_folders_below_the_classes():
    names = [
        f"{split}/{'ab'[len(who) % 2]}/subject_{who}{{}}{split}.png"
        for who in "AK BL CMD DEF".split()
        for split in "xy"
    ]
    write(pictures([name[2:].format("_") for name in names]))
    assert groups() == [2, 2, 2, 2]
    shutil.rmtree("data")
    write(pictures([{"x": "train", "y": "val"}[name[0]] + name[1:].format("/") for name in names]))
    assert len(read_samples("data", LayoutOptions(label_column=("folder2",))).group_names) == 4


@pytest.mark.parametrize(
    ("video", "sizes"),
    [(lambda n: n // 4, [4] * 3), (lambda n: n % 3, [2] * 6), (lambda n: n if n > 2 else 0, [2, 2, 2, 2, 4])],
)
def test_a_further_column_joins_the_groups_unless_it_recurs_in_most(video, sizes):
    rows = lines(lambda n, name: f"{name},s{n // 2},v{video(n)}", "path,subject,video\n", CLASSES)
    write(pictures(CLASSES) | {"t.csv": rows})
    assert groups() == sizes


@pytest.mark.parametrize(("last", "is_doubted"), [("Residental", True), ("Sea Lake", True), ("Industrial", False)])
def test_a_lone_class_that_is_spelled_almost_like_another_is_in_doubt(last, is_doubted):
    names = [*["Residential"] * 6, *["SeaLake"] * 5, last]
    write(pictures(FLAT) | {"labels.csv": lines(lambda n, name: f"{name},{names[n]}", "path,label\n")})
    assert [last in warning for warning in read_samples("data").warnings] == [True] * is_doubted
    assert not read_samples("data", LayoutOptions(label_column=("label",))).warnings


@pytest.mark.parametrize(
    ("choices", "is_doubted"), [([["a"], ["b"]], True), ([["a"], ["a"]], False), ([["a", "b"]], False)]
)
def test_label_studios_annotators_may_disagree(choices, is_doubted):
    def task(name, choices):
        notes = [{"completed_by": n, "result": [{"value": {"choices": its}}]} for n, its in enumerate(choices)]
        return {"data": {"image": name}, "annotations": notes}

    tasks = [task(name, [["ab"[n % 2]]] if n else choices) for n, name in enumerate(FLAT)]
    write(pictures(FLAT) | {"export.json": json.dumps(tasks)})
    warnings = read_samples("data", LayoutOptions(labels=("data/export.json",))).warnings
    assert ["different labels" in warning for warning in warnings] == [True] * is_doubted


@pytest.mark.parametrize(("head", "sizes"), [("pid", [2] * 6), ("MRN", [2] * 6), ("mouse", [2] * 6), ("age", None)])
def test_ids_that_give_the_class_away_are_groups_under_any_head_of_ids(head, sizes):
    write(
        pictures(FLAT)
        | {"t.csv": lines(lambda n, name: f"{name},{'ab'[n // 6]},{70 + n // 2}", f"path,label,{head}\n")}
    )
    assert (groups() if read_samples("data").groups is not None else None) == sizes


@pytest.mark.parametrize("name", ["patient{who}_{visit}/{n}.png", "slide{who}{when}_patient{who}_{n}.png"])
def test_a_person_holds_their_visits_and_slides(name):
    visits = list(enumerate(["baseline", "followup"]))
    names = [name.format(who=who, when=when, visit=it, n=n) for who in range(6) for when, it in visits for n in "01"]
    write(pictures([f"{'ab'[number // 12]}/{name}" for number, name in enumerate(names)]))
    assert groups() == [4] * 6


def test_groups_that_each_parquet_file_numbers_anew_are_matched_by_name():
    Path("data").mkdir()
    for split, names in (("train", ["S20", "S21"]), ("validation", ["S00", "S20"])):
        rows = [{"image": {"bytes": picture(), "path": None}, "label": n % 2, "subject": n // 2} for n in range(4)]
        features = {"image": {"_type": "Image"}, "subject": {"_type": "ClassLabel", "names": names}}
        features["label"] = {"_type": "ClassLabel", "names": ["a", "b"]}
        notes = {"huggingface": json.dumps({"info": {"features": features}})}
        table = pyarrow.Table.from_pylist(rows).replace_schema_metadata(notes)
        pyarrow.parquet.write_table(table, f"data/{split}-00000-of-00001.parquet")
    samples = read_samples("data")
    assert [samples.group_names[group] for group in samples.groups[::2]] == ["S20", "S21", "S00", "S20"]


def test_hashes_and_odd_ids_in_file_names_are_whole_groups():
    ids = ["a5b5dbbc", "a5c0ffee", "dd2fea98", "fdddefea", "xy12", "000007a", "000007b"]
    write(pictures([f"{'ab'[n % 2]}/patient_{name}_{n}.png" for name in ids for n in range(2)]))
    assert sorted(groups()) == [2, 2, 2, 2, 2, 4]


@pytest.mark.parametrize("ids", [["007", "7", "patient_010", "P10"], ["Patient_007", "patient7", "P 1-11", "p01_11"]])
def test_an_id_in_two_spellings_is_one_group(ids):
    write(pictures(CLASSES) | {"t.csv": lines(lambda n, name: f"{name},{ids[n % 4]}", "path,patient\n", CLASSES)})
    assert groups() == [6, 6]


def test_groups_that_only_one_side_has_give_no_score(capsys):
    write(pictures([*(f"train/{name}" for name in CLASSES), "val/a/x.png", "val/b/y.png"]))
    assert "none of the images that score" in refusal(capsys, "lincls", "data", *PROBE, "--group-pattern", r"k(\d)|$")


def test_a_pattern_that_misses_labelled_images_gives_no_score(capsys):
    write(pictures([f"{'ab'[n // 8]}/P{n // 2}{'_-'[n > 11]}{n}.png" for n in range(16)] + ["no_label/x.png"]))
    message = refusal(capsys, "lincls", "data", *PROBE, "--group-pattern", r"(P\d+)_")
    assert "misses 4 labelled images, such as b/P6-12.png" in message
    for pattern, count in {r"(P\d+)[_-]": 8, r"(P\d+)_|$": 6, r"P\d+_|$": 6}.items():
        data = read_samples("data", LayoutOptions(group_pattern=pattern))
        assert (len(data.group_names), data.warnings) == (count, [])


@pytest.mark.parametrize("form", ["data", "data/paths.csv", "data.zip"])
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("patient{individual:03}_frame{image}", [4, 4, 4, 4]),
        ("sub-0{individual}_run-{image}", [4, 4, 4, 4]),
        ("{image} Slide A{individual}", [4, 4, 4, 4]),
        ("study1_PatientID_{individual}_{image}", [4, 4, 4, 4]),
        ("subject{label}_{individual}_{image}", [4, 4, 4, 4]),
        ("img{individual}_jpg.rf.{image:032x}", [4, 4, 4, 4]),
        ("scan_{image}", []),
        ("tile_{individual}_{image}", [4, 4, 4, 4]),
        ("staircase{label}_{image}", []),
    ],
)
def test_file_names_that_name_individuals_are_groups(name, sizes, form):
    stems = [name.format(individual=n // 4, image=n % 8, label=n // 8) for n in range(16)]
    names = [f"{'ab'[n // 8]}/{stem}.png" for n, stem in enumerate(stems)]
    shutil.make_archive("data", "zip", write(pictures(names)))
    if form.endswith(".csv"):
        write({"paths.csv": lines(lambda n, name: f"{name},{name[0]}", "path,label\n", names)})
    assert groups(form) == sizes


def test_the_folders_of_a_partitioned_parquet_table_are_columns():
    rows = [{"image": picture("PNG"), "label": "ab"[n % 2], "patient_id": f"P {n // 4}"} for n in range(12)]
    pyarrow.parquet.write_to_dataset(pyarrow.Table.from_pylist(rows), "data", partition_cols=["label", "patient_id"])
    assert (set(labels().values()), groups()) == ({"a", "b"}, [4, 4, 4])


@pytest.mark.parametrize(("numbers", "is_sure"), [([0, 1, 2], True), ([1, 2, 3], True), ([0, 1, 3], False)])
def test_names_fit_numbers_from_0_or_from_1_or_are_in_doubt(numbers, is_sure):
    np.savez("d.npz", x=np.zeros((3, 8, 8, 3), np.uint8), y=numbers, classes=["red", "green", "blue"])
    data = read_samples("d.npz")
    assert bool(data.warnings) != is_sure
    assert ([data.label_name(row) for row in range(3)] == ["red", "green", "blue"]) == is_sure


@pytest.mark.parametrize(
    ("path", "flags"), [("data", {"labels": ("t.csv",)}), ("data", {"labels": ("none",)}), ("data/t.csv", {})]
)
def test_choosing_the_table_of_labels_keeps_the_groups_of_another(path, flags):
    write(pictures(FLAT) | {"t.csv": lines(lambda n, name: f"{name},{n % 2}", "path,label\n")})
    write({"people.csv": lines(lambda n, name: f"{name},p{n // 4}", "filename,patient_id\n")})
    assert groups(path, **flags) == [4, 4, 4]


@pytest.mark.parametrize(
    ("head", "line", "doubt", "columns"),
    [
        ("label,annotator", lambda n, name: f"{name},{n % 2},a\n{name},{n % 2 * (n > 2)},b", "annotator", ("label",)),
        ("edema,mass", lambda n, name: f"{name},{n % 3 - 1},{n % 2}", "-1 beside 0 and 1", ("edema", "mass")),
    ],
)
def test_disagreement_and_uncertainty_are_no_tags_unless_the_user_says_so(head, line, doubt, columns, capsys):
    write(pictures(FLAT) | {"labels.csv": lines(line, f"file,{head}\n")})
    assert doubt in refusal(capsys, "lincls", "data", *PROBE)
    assert not read_samples("data", LayoutOptions(label_column=columns)).warnings


def test_labels_with_unquoted_commas_are_refused_however_many_rows_have_them():
    names = ["normal", "carcinoma, ductal", "carcinoma, lobular"]
    write(FLAT)
    write({"t.csv": "path,label\n" + "".join(f"{path},{names[n % 3]}\n" for n, path in enumerate(FLAT))})
    with pytest.raises(UsageError, match="3 cells, not 2; quote"):
        read_samples("data/t.csv")


@pytest.mark.parametrize("form", ["data", "a.npz"])
def test_minus_one_is_a_step_of_a_scale_that_goes_lower(form):
    write(pictures(FLAT) | {"t.csv": lines(lambda n, name: f"{name},{n % 4 - 2}", "path,label\n")})
    np.savez("a.npz", x=RNG.integers(0, 256, (12, 9, 9), np.uint8), y=np.arange(12.0) % 4 - 2)
    data = read_samples(form)
    assert [data.label_name(n) for n in data.train if n < 2] == ["-2", "-1"]
    assert (data.has_label.all(), list(data.warnings)) == (True, [])


def test_a_table_of_numbers_beside_one_of_words_is_in_doubt():
    words = lines(lambda n, name: f"{name},{'ab'[n % 2]}", "path,label\n", FLAT[:6])
    numbers = lines(lambda n, name: f"{name},{n % 2}", "path,label\n", FLAT[6:])
    write(pictures(FLAT) | {"first.csv": words, "second.csv": numbers})
    assert "one numbers the classes and one names them" in read_samples("data").warnings[0]


def test_one_class_that_is_left_over_gives_no_score(capsys):
    rows = lines(lambda n, name: f"{name},{n % 2},{'val' if n > 7 else 'train'},{n % 4 if n < 11 else 9}")
    write(pictures(FLAT) | {"t.csv": "path,label,split,patient\n" + rows})
    assert "only one class is left to score on" in refusal(capsys, "knn", "random", "data", *TINY)


def test_a_typed_exclude_adds_to_that_of_the_run():
    write(pictures(f"{name[0]}/{kind}_{name[2:]}" for name in CLASSES for kind in ("day", "night", "blurry")))
    succeed("lincls", "data", *PROBE, "--exclude", "*blurry*", "--group-column", "none", "--output-dir", "probe")
    for _ in range(2):
        succeed("embed", "probe", "data", "--exclude", "*night*", "-o", "features.npz")
        assert {"day" in path for path in np.load("features.npz")["paths"]} == {True}
        for path in Path("data").glob("*/blurry*"):  # a stored glob may have nothing left to match
            path.unlink()


@pytest.mark.parametrize("head", ["image_id", "Frame no", "code"])
def test_a_count_of_the_rows_does_not_name_the_images(head):
    write(pictures(f"{n}.png" for n in range(12)))
    write({"t.csv": lines(lambda n, _: f"{n},{(n + 1) % 12},{'ab'[(n + 1) % 2]}", f"id,{head},label\n")})
    if head == "code":
        assert "both id and code may name the images" in read_samples("data").warnings[0]
    else:
        assert labels() == {f"{n}.png": "ab"[n % 2] for n in range(12)}


def test_a_skipped_task_gives_no_label():
    notes = [{"was_cancelled": n > 9, "result": [{"value": {"choices": ["ab"[n % 2]]}}]} for n in range(12)]
    tasks = [{"data": {"image": name}, "annotations": [note]} for name, note in zip(FLAT, notes, strict=True)]
    write(pictures(FLAT) | {"export.json": json.dumps(tasks)})
    assert labels(labels=("data/export.json",)) == {name: "ab"[n % 2] * (n < 10) for n, name in enumerate(FLAT)}


@pytest.mark.parametrize(
    ("heads", "cells", "doubt"),
    [
        ("bird,is_blurry,is_checked", lambda n: ["xyz"[n % 3], n % 2, n // 9], "may have labels in bird, is_blurry"),
        ("x1,x2,x3,is_male", lambda n: [*np.eye(3, dtype=int)[n % 3], n % 2], "without is_male"),
    ],
)
def test_remarks_of_yes_and_no_are_not_taken_for_tags(heads, cells, doubt):
    names = [f"{n}.png" for n in range(18)]
    rows = lines(lambda n, name: ",".join(map(str, [name, *cells(n)])), f"path,{heads}\n", names)
    assert doubt in read_samples(write(pictures(names) | {"labels.csv": rows})).warnings[0]


def test_other_data_is_not_scored_by_another_column_than_the_probes(capsys):
    for folder in ("data", "new"):
        rows = lines(lambda n, name: f"{name},{'ab'[n % 2]},{'ab'[n // 6]}", "path,label,expert\n")
        write(pictures(FLAT) | {"t.csv": rows}, folder)
    succeed("lincls", "data", *PROBE, "--label-column", "expert", "--output-dir", "probe")
    assert "took its labels from expert" in refusal(capsys, "lincls", "new", "--resume", "probe", "-e")
    succeed("lincls", "new", "--resume", "probe", "-e", "--label-column", "expert")


@pytest.mark.parametrize(("head", "flags"), [("label", {}), ("expert", {"label_column": ("expert",)})])
def test_a_selection_adds_to_the_table_beside_the_images_and_stays_one_in_a_manifest(head, flags):
    write(pictures(FLAT) | {"t.csv": lines(lambda n, name: f"{name},{'ab'[n % 2]}", f"path,{head}\n", FLAT[:6])})
    Path("s.csv").write_text(
        lines(lambda n, it: f"{n},{it},b,train,unsure", "number,path,label,split,chosen\n", FLAT[9:])
    )
    data = read_samples("data", LayoutOptions(labels=("s.csv",), **flags))
    write_manifest(Path("manifest.csv"), data, "data")
    for read_back in (data, read_samples("manifest.csv")):
        assert (np.bincount(read_back.labels + 1).tolist(), read_back.provenance.has_chosen_labels) == ([3, 3, 6], True)


def test_a_rows_split_says_which_of_two_files_of_its_name_it_means():
    files = [(split, n) for split, count in {"train": 8, "val": 4}.items() for n in range(count)]
    rows = "".join(f"{n}.png,{split},{split}{n // 2}\n" for split, n in files)
    write(pictures(f"{split}/{'ab'[n % 2]}/{n}.png" for split, n in files) | {"t.csv": "file,split,patient\n" + rows})
    data = read_samples("data")
    for row in range(len(data)):
        split, _, name = data.source.name(row).split("/")
        assert (data.splits[row], data.group_names[data.groups[row]]) == (split == "val", f"{split}{int(name[0]) // 2}")


def test_the_images_in_cocos_json_may_name_their_videos():
    images = [{"id": n, "file_name": name, "video_id": n // 3} for n, name in enumerate(CLASSES)]
    write(pictures(CLASSES) | {"annotations.json": json.dumps({"images": images, "annotations": [{"id": 1}]})})
    assert groups() == [3, 3, 3, 3]
