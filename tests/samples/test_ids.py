"""An id that could stand in for the class is a group or a doubt, wherever it is written and whatever it is called."""

import json

import numpy as np
import pytest
from helpers import refusal, succeed
from test_evidence import PROBE, TINY, hub_file, pictures
from test_rules import RNG, picture, write
from torchvision.datasets import ImageFolder

from moco.config.options import LayoutOptions
from moco.samples.layouts import read_samples
from moco.samples.layouts.pytorch import from_torch

WHO = np.arange(48) // 4  # 12 individuals, 6 of each class
CLASS = WHO % 2
CODES = [f"{code}" for code in np.random.default_rng(0).permutation(900)[:12] + 100]
NAMES = "ann bob cat dan eve fay gus hal ida joe kim lee".split()


def in_names(pattern):
    def make(ids, splits):
        names = [
            pattern.format(who=ids[WHO[n]], n=n % 4, letter="wxyz"[n % 4], more="x_" * (WHO[n] % 3)) for n in range(48)
        ]
        write(pictures(f"{splits[n]}{'ab'[CLASS[n]]}/{name}.png" for n, name in enumerate(names)))
        return "data"

    return make


def in_a_table(path, *, of_its_own=False):
    def make(ids, splits):
        names = [f"{splits[n]}{n}.png" for n in range(48)]
        columns = {"label": CLASS, "split": [split[:-1] or "train" for split in splits], "k": [ids[w] for w in WHO]}
        tables = {"labels.csv": ["label", "split"], "more.csv": ["k"]} if of_its_own else {"labels.csv": [*columns]}
        write(pictures(names))
        for name, heads in tables.items():
            rows = [["path", *heads], *zip(names, *(columns[head] for head in heads), strict=True)]
            write({name: "".join(",".join(map(str, row)) + "\n" for row in rows)})
        return path

    return make


def in_folders(ids, splits):
    names = [f"{splits[n]}{ids[WHO[n]]}/{n}.png" for n in range(48)]
    rows = "".join(f"{name},{CLASS[n]},{splits[n][:-1] or 'train'}\n" for n, name in enumerate(names))
    write(pictures(names) | {"t.csv": "path,label,split\n" + rows})
    return "data/t.csv"


def in_sidecars(ids, splits):
    for n in range(48):
        name = f"{splits[n]}{'ab'[CLASS[n]]}/{n}"
        write({f"{name}.png": None, f"{name}.json": json.dumps({"about": {"k": ids[WHO[n]]}, "ok": n % 2})})
    return "data"


def in_parquet(is_in_paths):
    def make(ids, splits):
        images = [{"bytes": picture(), "path": f"{ids[WHO[n]]}_{n}.png" if is_in_paths else None} for n in range(48)]
        columns = {"image": images, "label": CLASS, "split": [split[:-1] or "train" for split in splits]}
        hub_file(columns | ({} if is_in_paths else {"k": [ids[w] for w in WHO]}), {"image": {"_type": "Image"}})
        return "data"

    return make


def in_arrays(ids, splits):
    columns = {"x": RNG.integers(0, 256, (48, 9, 9), np.uint8), "y": CLASS, "k": np.array(ids)[WHO]}
    parts = {split[:-1] or "train": np.array(splits) == split for split in set(splits)}
    np.savez("a.npz", **{f"{head}_{part}": it[rows] for head, it in columns.items() for part, rows in parts.items()})
    return "a.npz"


PLACES = {
    "the start of a name": in_names("{who}_{n}"),
    "the middle of a name": in_names("IMG_{who}-{letter}"),
    "the end of a name": in_names("{more}{n}_{who}"),
    "a table beside the images": in_a_table("data"),
    "a table as the data": in_a_table("data/labels.csv"),
    "a second table": in_a_table("data/labels.csv", of_its_own=True),
    "folders": in_folders,
    "sidecars": in_sidecars,
    "a column of Parquet": in_parquet(False),
    "Parquet's paths": in_parquet(True),
    "arrays": in_arrays,
}
NO_SPLITS = [""] * 48
APART = ["val/" if who < 4 else "train/" for who in WHO]
ACROSS = ["train/" if n % 4 else "val/" for n in range(48)]


def sizes(data):
    return [] if data.groups is None else np.bincount(data.groups).tolist()


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("ids", "splits"), [(CODES, NO_SPLITS), (CODES, APART), (NAMES, APART)])
def test_they_are_groups_where_that_costs_little(place, ids, splits):
    data = read_samples(PLACES[place](ids, splits))
    assert (sizes(data), list(data.warnings)) == ([4] * 12, [])


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("ids", "splits"), [(CODES, ACROSS), (NAMES, NO_SPLITS)])
def test_elsewhere_either_flag_that_the_doubt_names_settles_it(place, ids, splits):
    path = PLACES[place](ids, splits)
    (doubt,) = read_samples(path).warnings
    for column, expected in ((doubt.split("'")[1], [4] * 12), ("none", [])):
        data = read_samples(path, LayoutOptions(group_column=column))
        assert (sizes(data), list(data.warnings)) == (expected, [])


def test_such_a_doubt_stops_a_score(capsys):
    path = PLACES["the start of a name"](CODES, ACROSS)
    assert "--group-column 'stem1'" in refusal(capsys, "knn", "random", path, *TINY)
    assert "nothing to score on" in refusal(capsys, "knn", "random", path, *TINY, "--group-column", "stem1")
    succeed("knn", "random", path, *TINY, "--group-column", "none")


def test_packing_settles_no_doubt(capsys):
    path = PLACES["the start of a name"](CODES, ACROSS)
    succeed("pack", path, "packed")
    assert "pack the original again" in refusal(capsys, "knn", "random", "packed", *TINY)
    succeed("pack", path, "settled", "--group-column", "none")
    succeed("knn", "random", "settled", *TINY)


@pytest.mark.parametrize("pattern", ["{who}_{n}", "patient{who}/{n}"])
def test_an_image_folder_from_python_has_its_paths_groups(pattern):
    images = ImageFolder(in_names(pattern)(CODES, NO_SPLITS))
    assert (sizes(from_torch(images)), from_torch(images).source.name(1)) == ([4] * 12, "train[1]")
    assert sizes(from_torch(images, group_column="none")) == []


def test_an_id_may_take_several_words():
    people = [f"{first}_{last}" for first in NAMES[:4] for last in NAMES[4:8]]
    write(pictures(f"{'ab'[(who + who // 4) % 2]}/{name}_{n}.png" for who, name in enumerate(people) for n in range(3)))
    assert "--group-column 'stem:-1'" in read_samples("data").warnings[0]
    assert sizes(read_samples("data", LayoutOptions(group_column="stem:-1"))) == [3] * 16


@pytest.mark.parametrize("head", ["patient_id", "k"])
@pytest.mark.parametrize("path", ["data", "data/labels.csv"])
def test_a_second_table_is_joined_by_a_key(path, head):
    labels = "".join(f"{n}.png,{CLASS[n]},A{n}\n" for n in range(48))
    studies = "".join(f"A{n},{CODES[WHO[n]]}\n" for n in range(48))
    write(pictures(f"{n}.png" for n in range(48)))
    write({"labels.csv": "path,label,accession\n" + labels, "studies.csv": f"accession,{head}\n" + studies})
    assert sizes(read_samples(path)) == [4] * 12


@pytest.mark.parametrize("shape", [(-1, 1), (1, -1)])
def test_an_array_of_ids_may_be_a_column_or_a_row(shape):
    np.savez("a.npz", x=RNG.integers(0, 256, (48, 9, 9), np.uint8), y=CLASS, subjects=WHO.reshape(shape))
    assert sizes(read_samples("a.npz")) == [4] * 12


def test_a_count_within_known_groups_is_no_id_though_each_class_writes_it_otherwise():
    names = [f"a/patient{who}_{n}.png" for who in range(8) for n in range(4)]
    write(pictures([*names, *(f"b/patient{who}_{n}.png" for who in range(8, 16) for n in "wxyz")]))
    data = read_samples("data")
    assert (sizes(data), list(data.warnings)) == ([4] * 16, [])


def test_the_tiles_of_a_slide_stay_together_whatever_its_code_is_made_of():
    names = [f"T-{('A7', 'BH')[who % 2]}-{CODES[who]}_{n % 2}_{n // 2 % 2}.png" for n, who in enumerate(WHO)]
    rows = "".join(f"images/{name},masks/{name}\n" for name in names)
    write(pictures(f"{kind}/{name}" for kind in ("images", "masks") for name in names))
    write({"t.csv": "path,mask\n" + rows})
    assert sizes(read_samples("data/t.csv")) == [4] * 12


def test_slides_are_not_taken_for_other_patients(capsys):
    for folder, heads in {"data": "patient,slide", "new": "note,slide"}.items():
        rows = "".join(f"{n}.png,{CLASS[n]},{f'p{WHO[n]}' * (folder == 'data')},s{WHO[n]}\n" for n in range(48))
        write(pictures(f"{n}.png" for n in range(48)) | {"t.csv": f"path,label,{heads}\n{rows}"}, folder)
    succeed("lincls", "data", *PROBE, "--output-dir", "probe")
    assert "by their person, and these by their slide" in refusal(capsys, "lincls", "new", "--resume", "probe", "-e")
    succeed("lincls", "new", "--resume", "probe", "-e", "--group-column", "none")


def test_each_class_may_count_its_own():
    write(pictures(f"{'ab'[who % 2]}/P{who // 2 + 1}_{n % 4}.png" for n, who in enumerate(WHO)))
    assert sizes(read_samples("data")) == [8] * 6


def test_a_nameless_column_may_hold_the_groups_that_a_word_has_named():
    rows = "".join(f"{n}.png,{CLASS[n]},s{n // 2},{CODES[WHO[n]]}\n" for n in range(48))
    write(pictures(f"{n}.png" for n in range(48)) | {"t.csv": "path,label,slide,k\n" + rows})
    assert sizes(read_samples("data")) == [4] * 12


def test_the_slices_of_a_volume_stay_together_though_masks_have_no_class():
    names = [f"{CODES[who]}_{n % 4}.png" for n, who in enumerate(WHO)]
    rows = "".join(f"images/{name},masks/{name}\n" for name in names)
    write(
        pictures(f"{kind}/{name}" for kind in ("images", "masks") for name in names) | {"t.csv": "path,mask\n" + rows}
    )
    assert sizes(read_samples("data/t.csv")) == [4] * 12


ORDINARY = {
    "counted in each folder": lambda n, label: f"{n // 2}",
    "after the class": lambda n, label: f"{label}.{n}",
    "of two sources": lambda n, label: f"{label if n % 8 < 4 else 'IMG'}_{n}",
    "from three sides": lambda n, label: f"{('top', 'front', 'back')[n // 2 % 3]}_{n // 6}",
    "named for class and side": lambda n, label: f"{label}_{('top', 'front', 'back')[n // 2 % 3]}_{n // 6}",
    "by the day": lambda n, label: f"IMG_202401{n // 12 + 10}_{n}",
    "downloaded": lambda n, label: (f"{label}-photo-{n}", f"images ({n})", f"w{'x' * n}", f"{label}let {n}")[
        n // 2 % 4
    ],
    "hashed": lambda n, label: f"{hash((n, 0)) % 16**10:010x}",
}


@pytest.mark.parametrize("scheme", ORDINARY)
@pytest.mark.parametrize("splits", [[""], ["train/", "val/"]])
def test_ordinary_names_hold_no_ids(scheme, splits):
    labels = ["cat", "dog"] * 40
    write(pictures(f"{split}{it}/{ORDINARY[scheme](n, it)}.png" for split in splits for n, it in enumerate(labels)))
    data = read_samples("data")
    assert (sizes(data), list(data.warnings)) == ([], [])


@pytest.mark.parametrize("seed", range(5))
def test_columns_that_say_nothing_of_the_class_are_no_ids(seed):
    random = np.random.default_rng(seed)
    rows = [[f"{n}.png", n % 3, *random.integers(0, [3, 6, 12, 40])] for n in range(60)]
    write(pictures(row[0] for row in rows))
    write({"t.csv": "path,label,a,b,c,d\n" + "".join(",".join(map(str, row)) + "\n" for row in rows)})
    data = read_samples("data")
    assert (sizes(data), list(data.warnings)) == ([], [])


def test_a_part_of_the_names_may_be_the_class():
    write(pictures(f"{label}.{n}.png" for label in ("cat", "dog") for n in range(3)))
    assert list(read_samples("data", LayoutOptions(label_column=("stem1",))).classes) == ["cat", "dog"]
