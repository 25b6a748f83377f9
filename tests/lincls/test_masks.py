"""The probe of masks, on bright squares and green discs whose places are known."""

import io
import runpy
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from helpers import ROOT, TINY, finish, refusal, start, succeed, summary, table
from PIL import Image, ImageFilter, PngImagePlugin
from sklearn.metrics import jaccard_score

from common.errors import UsageError
from moco import api
from moco.evaluate import scores
from moco.images.decode import Decoder
from moco.images.masks import Mask
from moco.samples.files import Files, encoded
from moco.samples.layouts import read_samples
from moco.samples.legend import legend_of
from moco.samples.masks import Masks, check_pairs

NETWORK = {"arch": "convnet", "image_size": 32, "mask_scale": 1.0, "precision": "fp32", "device": "cpu"}
FLAGS = "--pretrained random -a convnet --image-size 32 --mask-scale 1 --precision fp32 --device cpu".split()
COLOURS = np.array([(90, 20, 200), (250, 250, 0), (0, 130, 30), (5, 5, 5)], np.uint8)
PATCH = 8  # the convnet's coarser stride


def scene(rng, height=64, width=96):
    """0 is the ground, 1 a square, 2 a disc, and 3 a stripe that is not scored."""
    rows, columns = np.mgrid[:height, :width]
    top, left, row, column = rng.integers(4, [height - 28, width - 28] * 2)
    mask = np.zeros((height, width), np.uint8)
    mask[np.hypot(rows - row - 12, columns - column - 12) < 12] = 2
    mask[top : top + 24, left : left + 24] = 1
    tints = np.array([(60, 60, 70), (230, 220, 210), (30, 190, 40)])
    image = (tints[mask] + rng.normal(0, 10, (height, width, 3))).clip(0, 255).astype(np.uint8)
    mask[:3] = 3
    return image, mask


def save(path, picture, **settings):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture).save(path, **settings)


def write(root, splits=(("train", 8), ("val", 4))):
    rng = np.random.default_rng(0)
    for split, count in splits:
        for number in range(count):
            for folder, pixels in zip(("images", "masks"), scene(rng), strict=True):
                save(Path(root, split, folder, f"{split or 'all'}{number}.png"), pixels)
    Path(root, "classes.txt").write_text("ground\n=square\ndisc\nvoid\n")
    return Path(root)


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return write(tmp_path_factory.mktemp("scenes") / "data")


@pytest.fixture(scope="module")
def probe(scenes, private_cache):
    succeed("lincls", scenes, *FLAGS, "--output-dir", scenes.parent / "probe")
    return scenes.parent / "probe"


def paletted(mask, colours=COLOURS):
    image = Image.fromarray(mask)
    image.putpalette(colours.tobytes())
    return image


def is_left(mask):
    """True of some of MASKS."""
    return (mask == 1).nonzero()[1].min() < 36


def shuffled_palette(mask):
    order = np.random.default_rng(int(mask.sum())).permutation(4).astype(np.uint8)
    return paletted(order.argsort().astype(np.uint8)[mask], COLOURS[order])


def read(masks, how, suffix="png", lines=(), ignore=(), reading=None):
    """The legend, and the classes, of these masks saved in that way."""
    names = [f"{number}.{suffix}" for number in range(len(masks))]
    for name, mask in zip(names, masks, strict=True):
        tifffile.imwrite(name, how(mask)) if suffix == "tif" else save(name, how(mask))
    found = [Mask.read(Files.loose(".", encoded(names)), number, 10**8) for number in range(len(names))]
    legend = legend_of([mask.look() for mask in found], lines, ignore, reading)
    return legend, np.array([legend.classes(mask) for mask in found])


MASKS = np.array([scene(np.random.default_rng(seed))[1] for seed in range(6)])
NAMES = ["ground", "square", "disc", "void"]
WITH_COLOURS = [f"{name} {r} {g} {b}" for name, (r, g, b) in zip(NAMES, COLOURS, strict=True)]
WAYS = {
    "indices": (np.array, {"lines": NAMES}),
    "from 1": (lambda mask: mask + 1, {"lines": NAMES}),
    "numbered lines": (lambda mask: 7 * mask, {"lines": [f"{7 * n}: {name}" for n, name in enumerate(NAMES)]}),
    "255": (lambda mask: np.where(mask == 3, 255, mask), {"reading": "classes"}),
    "spread greys": (lambda mask: 85 * mask, {"lines": NAMES}),
    "16 bits": (lambda mask: 1000 * mask.astype(np.uint16), {"ignore": ["3000"]}),
    "floats": (lambda mask: mask.astype(np.float32), {"suffix": "tif", "lines": NAMES}),
    "grey RGB": (lambda mask: np.dstack([mask] * 3), {"lines": NAMES}),
    "palette": (paletted, {"lines": NAMES}),
    "palette in a GIF": (shuffled_palette, {"suffix": "gif", "lines": WITH_COLOURS}),
    "optimised palettes": (shuffled_palette, {"ignore": ["5,5,5"]}),
    "palettes among indices": (lambda mask: paletted(mask) if is_left(mask) else mask, {"lines": NAMES}),
    "colours": (COLOURS.__getitem__, {"lines": WITH_COLOURS}),
    "opaque colours": (lambda mask: Image.fromarray(COLOURS[mask]).convert("RGBA"), {"ignore": ["#050505"]}),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_way_of_saving_gives_the_same_classes(way):
    how, settings = WAYS[way]
    legend, classes = read(MASKS, how, **settings)
    pairs = np.unique(np.stack([MASKS.ravel(), classes.ravel()], 1), axis=0)
    assert (pairs[:, 0].tolist(), sorted(pairs[:3, 1]), pairs[3, 1]) == ([0, 1, 2, 3], [0, 1, 2], -1)
    if "lines" in settings:
        assert [legend.names[number] for number in pairs[:3, 1]] == NAMES[:3]
    original, written = Image.open(f"0.{settings.get('suffix', 'png')}"), legend.picture(classes[0].clip(min=0))
    if way != "palettes among indices":
        mode = "RGB" if "P" in (original.mode, written.mode) or original.mode.startswith("RGB") else "I"
        assert np.array_equal(*(np.asarray(each.convert(mode))[3:] for each in (original, written)))


@pytest.mark.parametrize(
    ("how", "suffix"),
    [
        (lambda inside: inside.astype(np.uint8), "png"),
        (lambda inside: np.uint8(255) * inside, "png"),
        (np.array, "png"),
        (lambda inside: np.uint8(255) * inside, "jpg"),
        (lambda inside: np.array([(0, 0, 0), (255, 0, 0)], np.uint8)[1 * inside], "png"),
        (lambda inside: Image.fromarray(np.uint8(255) * inside).filter(ImageFilter.GaussianBlur(0.6)), "png"),
        (lambda inside: np.dstack([np.zeros((*inside.shape, 3), np.uint8), np.uint8(255) * inside]), "png"),
    ],
)
def test_two_valued_masks_may_have_soft_edges(how, suffix):
    assert np.array_equal(read(MASKS == 1, how, suffix)[1], MASKS == 1)


@pytest.mark.parametrize(
    ("how", "settings", "words"),
    [
        (lambda mask: mask % 3, {}, "--mask-values instances"),
        (lambda mask: 85 * mask, {"suffix": "jpg"}, "is a JPEG"),
        (lambda mask: Image.fromarray(COLOURS[mask]).filter(ImageFilter.GaussianBlur(1)), {}, "edges were blurred"),
        (COLOURS.__getitem__, {"lines": NAMES}, "NAME R G B"),
        (np.array, {"lines": NAMES[:3]}, "value 3, which classes.txt does not name"),
        (lambda mask: COLOURS[mask] if is_left(mask) else mask, {}, "save them all alike"),
        (lambda mask: (mask == 1) * np.uint8(255 if is_left(mask) else 1), {}, "0 and 1, and others 0 and 255"),
        (np.zeros_like, {}, "the masks have 1"),
    ],
)
def test_masks_in_doubt_are_refused(how, settings, words):
    with pytest.raises(UsageError, match=words):
        read(MASKS, how, **settings)


def test_the_numbers_of_a_mask_count_where_its_tiff_shows_them_inverted():
    tifffile.imwrite("a.tif", MASKS[0], photometric="miniswhite")
    assert (Mask.read(Files.loose(".", encoded(["a.tif"])), 0, 10**8).shown == MASKS[0]).all()


def test_flags_settle_the_reading():
    assert np.array_equal(read(MASKS % 3, np.array, reading="instances")[1], MASKS % 3 > 0)
    assert np.array_equal(read(MASKS % 3, np.array, reading="classes")[1], MASKS % 3)
    assert read(MASKS, np.array, lines=NAMES, ignore=["none"])[0].names == NAMES


def test_the_interval_covers_the_truth_and_widens_for_groups():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(40):
        right = rng.integers(20, 81, (25, 2))  # of 100 pixels in each class; the others go to the other class
        pixels = np.stack([right, np.full_like(right, 100), right + 100 - right[:, ::-1]], 1)
        low, high = scores.of_masks(pixels, np.arange(25), "ab")["mean_iou_interval"]
        covered += low < 100 / 3 < high
    assert covered >= 34
    repeated = scores.of_masks(pixels.repeat(9, 0), np.arange(25).repeat(9), "ab")["mean_iou_interval"]
    assert repeated == pytest.approx([low, high])


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_mean_iou_is_scikit_learns_on_the_written_masks(scenes, probe, processes):
    ranks = ("--nprocs", 2) if processes == 2 else ()
    if ranks:
        succeed("lincls", scenes, *FLAGS, *ranks, "--output-dir", "two")
        assert summary(Path("two"))["mean_iou"] == pytest.approx(summary(probe)["mean_iou"], abs=0.3)
    fitted = Path("two") if ranks else probe
    succeed("predict", fitted, scenes / "val/images", "-o", "out", "--device", "cpu", *ranks)
    truth, guess = (
        np.array([Image.open(folder / f"val{number}.png") for number in range(4)])
        for folder in (scenes / "val/masks", Path("out"))
    )
    want = 100 * jaccard_score(truth[truth < 3], guess[truth < 3], average=None)
    result = summary(fitted)
    assert result["mean_iou"] == pytest.approx(want.mean(), abs=1e-9)
    assert [row["iou"] for row in result["per_class_iou"].values()] == pytest.approx(want)
    assert result["mean_iou"] > 75
    assert [int(row["pixels of =square"]) for row in table("out/areas.csv")] == (guess == 1).sum((1, 2)).tolist()


@pytest.mark.slow
@pytest.mark.parametrize(("height", "width", "turn"), [(64, 500, 1), (700, 1500, 1), (96, 160, 6)])
def test_a_square_is_found_to_within_a_patch(probe, height, width, turn):
    pixels = np.random.default_rng(0).normal((60, 60, 70), 10, (height, width, 3)).astype(np.uint8)
    top, left = height // 2 - 20, 2 * width // 3 - 20  # across the seams of the tiles
    pixels[top : top + 40, left : left + 40] += np.uint8(150)
    exif = Image.Exif()
    exif[0x0112] = turn
    save("photo.jpg", np.rot90(pixels, turn // 6).copy(), exif=exif, quality=95)
    (row,) = api.predict(probe, "photo.jpg")
    rows, columns = np.nonzero(np.asarray(row["mask"]) == 1)
    assert row["mask"].size == (width, height)
    box = [rows.min(), columns.min(), rows.max() + 1, columns.max() + 1]
    assert box == pytest.approx([top, left, top + 40, left + 40], abs=PATCH / 2)
    assert len(rows) > 0.8 * 40**2


@pytest.mark.slow
def test_colours_in_an_archive_and_a_table_of_paths_score_alike(scenes, probe):
    with zipfile.ZipFile("data.zip", "w") as archive:
        archive.writestr("classes.txt", "\n".join(WITH_COLOURS).encode("utf-16"))
        for path in scenes.rglob("*.png"):
            pixels = np.asarray(Image.open(path))
            Image.fromarray(pixels if pixels.ndim == 3 else COLOURS[pixels]).save(file := io.BytesIO(), "PNG")
            archive.writestr(str(path.relative_to(scenes)), file.getvalue())
    photos = sorted(scenes.glob("*/images/*"))
    lines = [f"{path},{str(path).replace('/images/', '/masks/')},{path.parts[-3]}\n" for path in photos]
    Path("list.csv").write_text("image,mask,split\n" + "".join(lines))
    for data in ("data.zip", "list.csv"):
        assert api.lincls("random", data, **NETWORK)["mean_iou"] == pytest.approx(summary(probe)["mean_iou"], abs=0.05)


@pytest.mark.slow
def test_meaningless_masks_score_no_better_for_their_copies():
    rng = np.random.default_rng(0)
    for number in range(24):
        image = Image.fromarray(rng.integers(0, 256, (1, 1, 3), np.uint8) + rng.integers(0, 9, (32, 32, 3), np.uint8))
        for copy in range(3):
            save(f"data/images/p{number}_{copy}.png", image)
            save(f"data/masks/p{number}_{copy}.png", np.full((32, 32), 255 * (number % 2), np.uint8))
    result = api.lincls("random", "data", **NETWORK)
    assert (result["folds"], result["val_images"], result["mean_iou"] < 55) == (5, 72, True)
    with pytest.raises(UsageError, match="nothing to score on"):
        api.lincls(result["folder"], evaluate=True)


@pytest.mark.slow
def test_a_finished_probe_is_of_its_own_masks(capsys):
    write("data")
    command = ("lincls", "data", *FLAGS, "--output-dir", "probe")
    succeed(*command)
    succeed(*command)
    assert "this run is finished" in capsys.readouterr().out
    succeed("lincls", "--resume", "probe", "-e", "--output-dir", "again")
    assert summary(Path("again"))["mean_iou"] == summary(Path("probe"))["mean_iou"]
    save("data/val/masks/val0.png", np.zeros((64, 96), np.uint8))
    assert "of other masks" in refusal(capsys, *command)
    save("data/val/masks/val0.png", np.zeros((96, 64), np.uint8))
    assert "val/masks/val0.png is 64 x 96, but val/images/val0.png is 96 x 64" in refusal(capsys, *command[:-1], "new")
    assert "--lr has no effect" in refusal(capsys, *command[:-1], "new", "--lr", 1)
    assert "inside the data" in refusal(capsys, "predict", "probe", "data/val", "-o", "data/val/masks")
    assert "give --overwrite" in refusal(capsys, "predict", "probe", "data/val/images", "-o", "data/val/masks")


@pytest.mark.slow
def test_beside_classes_masks_are_learned_on_request(scenes):
    for path in scenes.glob("train/*/*.png"):
        (folder := Path("data", path.parent.name, ("cat", "dog")[int(path.stem[-1]) % 2])).mkdir(
            parents=True, exist_ok=True
        )
        shutil.copy(path, folder)
    assert "top1" in api.lincls("random", "data", **NETWORK | {"mask_scale": None}, cache_features=True)
    assert api.lincls("random", "data", **NETWORK, target="masks", ignore_value=["3"], mask_values="classes")["folds"]


@pytest.mark.slow
def test_a_run_is_judged_by_masks_and_reported_with_pictures(scenes, capsys):
    succeed("pretrain", scenes, *TINY, "--image-size", 32, "--output-dir", "run")
    assert "points of mean IoU" in capsys.readouterr().out
    result = api.lincls("run", baselines=["random"], precision="fp32", output_dir="run/probe")
    its = result["baselines"]["random"]
    assert its["gain"] == pytest.approx(result["mean_iou"] - its["mean_iou"])
    assert its["gain_interval"][0] < its["gain"] < its["gain_interval"][1]
    succeed("report", "run")
    page = Path("report.html").read_text()
    assert all(words in page for words in ("true mask and prediction", "principal components", "its mean IoU", "disc"))


@pytest.mark.slow
def test_the_exported_map_is_predicts(scenes, probe):
    succeed("export", probe, "--classifier")
    script = runpy.run_path("load_classifier.py")
    save("wide.png", scene(np.random.default_rng(9), 96, 224)[0])
    for path in ("wide.png", scenes / "val/images/val0.png"):
        (probabilities,) = script["load"]()(script["prepare"](path)[None])
        np.testing.assert_allclose(probabilities.sum(0), 1, atol=1e-5)
        assert (probabilities.argmax(0) == np.asarray(api.predict(probe, path)[0]["mask"])).mean() > 0.999


@pytest.mark.slow
def test_the_documented_map_of_flaws_points_at_the_flaw(pretrained):
    torch.manual_seed(0)
    parts = (120 + 5 * torch.randn(6, 64, 64, 3)).byte().numpy()
    parts[5, 40:56, 8:24] = 255
    for number, part in enumerate(parts):
        save(f"{'good' if number < 4 else 'new'}/{number}.png", part)
    lines = finish(start(ROOT / "docs/examples/flaws.py", pretrained, "good", "new/4.png", "new/5.png")).splitlines()
    good, flawed = (float(line.split("\t")[1]) for line in lines[-2:])
    row, column = np.unravel_index(np.asarray(Image.open("5-flaws.png")).argmax(), (64, 64))
    assert (flawed > 3 * good, row >= 32, column < 32) == (True, True, True)
    assert np.asarray(Image.open("4-flaws.png")).max() < 255 / 3


@pytest.mark.parametrize(
    "folders", [("{}_images", "{}_masks"), ("{}", "{}_labels"), ("{}2017", "annotations/panoptic_{}2017")]
)
def test_masks_find_their_images_where_the_splits_share_names(folders):
    counts = {"train": 6, "val": 3}
    want = dict([f"{it.format(split)}/{n}.png" for it in folders] for split in counts for n in range(counts[split]))
    found = listed(want.items()).table.select(["name", "mask"]).to_pylist()
    assert {row["name"].decode(): row["mask"].decode() for row in found} == want


@pytest.mark.slow
def test_several_masks_of_one_image_are_refused_until_one_kind_is_left(scenes, probe, capsys):
    shutil.copytree(scenes, "data")
    for path in Path("data").glob("*/masks/*"):
        save(path.parent.with_name("instances") / path.name, (np.asarray(Image.open(path)) == 1).astype(np.uint8))
    for command in (FLAGS, ["--resume", probe, "-e"]):
        assert "train/instances/train0.png and train/masks/train0.png" in refusal(capsys, "lincls", "data", *command)
    assert api.lincls("random", "data", exclude=["instances"], **NETWORK)["mean_iou"] == summary(probe)["mean_iou"]


def listed(pairs):
    """The samples of scenes that are saved under these names; None leaves a file out."""
    rng = np.random.default_rng(0)
    for names in pairs:
        for name, pixels in zip(names, scene(rng), strict=True):
            if name is not None:
                save(Path("data", name), pixels)
    return read_samples("data")


def test_a_numbered_further_mask_is_a_rival_but_one_of_a_missing_image_is_not():
    pairs = [(f"case ({number}).png", f"case ({number})_mask.png") for number in range(8)]
    check_pairs(listed([*pairs, (None, "case (9)_mask.png")]))
    with pytest.raises(UsageError, match=r"case \(2\)_mask.png and case \(2\)_mask_1.png"):
        check_pairs(listed([(None, "case (2)_mask_1.png")]))


def test_beside_masks_the_videos_that_splits_share_are_groups():
    names = [f"{split}/{{}}/video{video}/{split}{n}.png" for split in ("train", "val") for video in "123" for n in "01"]
    found = listed([(name.format("images"), name.format("masks")) for name in names])
    assert (list(found.classes), sorted(found.group_names)) == ([], ["video1", "video2", "video3"])


def test_flat_pictures_that_belong_to_no_photo_are_no_masks_for_a_word_in_their_names():
    assert len(listed([(f"parcel_{100 + number}.jpg", f"label_{number}.png") for number in range(6)])) == 12


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_stated_values_name_the_classes_in_any_order(suffix):
    legend, _ = read(MASKS == 1, lambda mask: 255 * mask.astype(np.uint8), suffix, ["255: crack", "0: wall"])
    assert dict(zip(legend.values, legend.names, strict=True)) == {0: "wall", 255: "crack"}


@pytest.mark.parametrize(("kind", "nodata"), [(np.uint8, 3), (np.uint16, 3), (np.int16, -9999), (np.float32, np.nan)])
def test_a_geotiffs_missing_value_is_not_scored_unless_it_is_the_background_of_one_class(kind, nodata):
    def classes(masks):
        for number, mask in enumerate(masks):
            values = np.where(mask == 3, nodata, mask.astype(float)).astype(kind)
            tifffile.imwrite(f"{number}.tif", values, extratags=[(42113, "s", 0, str(nodata))])
        files = Files.loose(".", encoded([f"{number}.tif" for number in range(len(masks))]))
        found = [Mask.read(files, number, 10**8) for number in range(len(masks))]
        legend = legend_of([mask.look() for mask in found], (), (), "classes")
        return np.array([legend.classes(mask) for mask in found])

    assert np.array_equal(classes(MASKS), np.where(MASKS == 3, -1, MASKS.astype(int)))
    assert np.array_equal(classes(np.where(MASKS == 1, 1, 3)), MASKS != 1)


@pytest.mark.slow
def test_flags_that_would_have_no_effect_are_refused(scenes, probe, capsys):
    succeed("lincls", "--resume", probe, "-e", "--mask-scale", 1)
    for flag, value in (("--mask-scale", 2), ("--ignore-value", 0), ("--mask-values", "instances")):
        assert f"another {flag}" in refusal(capsys, "lincls", "--resume", probe, "-e", flag, value)
    assert "9 matches nothing" in refusal(capsys, "lincls", scenes, *FLAGS, "--ignore-value", 9)
    photos = sorted(scenes.glob("val/images/*"))
    assert "go into a folder" in refusal(capsys, "predict", probe, *photos, "-o", "predictions.csv")
    assert "--centre-crop has no effect" in refusal(capsys, "predict", probe, *photos, "--centre-crop", 0.5)
    assert "--fit has no effect" in refusal(capsys, "lincls", scenes, *FLAGS, "--fit", "pad")
    assert "--exclude has no effect" in refusal(capsys, "predict", probe, *photos, "--exclude", "val0.png")


def test_splits_whose_lists_of_classes_differ_are_refused():
    write("data")
    Path("data/val/classes.txt").write_text("ground\r\n=square\r\ndisc\r\nvoid")
    assert list(Masks.of(read_samples("data"), Decoder()).lines) == ["ground", "=square", "disc", "void"]
    Path("data/val/classes.txt").write_text("ground\ndisc\n=square\nvoid\n")
    with pytest.raises(UsageError, match=r"classes.txt and val/classes.txt differ"):
        Masks.of(read_samples("data"), Decoder())


@pytest.mark.slow
def test_a_predicted_mask_is_no_label_until_it_is_corrected(scenes, probe):
    succeed("predict", probe, scenes / "val/images/val0.png", "-o", "out")
    (path,) = Path("out").rglob("*.png")
    files = Files.loose(".", encoded([str(path)]))
    with pytest.raises(UsageError, match="is a prediction of ours"):
        Mask.read(files, 0, 10**8)
    image, notes = Image.open(path), PngImagePlugin.PngInfo()
    for key, text in image.info.items():  # as an editor may keep them
        notes.add_text(key, text)
    image.putpixel((0, 0), (image.getpixel((0, 0)) + 1) % 3)
    image.save("corrected.png", pnginfo=notes)
    assert np.array_equal(Mask.read(Files.loose(".", encoded(["corrected.png"])), 0, 10**8).shown, image)


def test_patients_that_only_the_masks_paths_name_are_groups():
    pairs = [(f"images/{number}.png", f"masks/patient{number // 2}/{number}.png") for number in range(8)]
    assert len(listed(pairs).group_names) == 4
    Path("data/list.csv").write_text("path,mask\n" + "".join(f"{image},{mask}\n" for image, mask in pairs))
    assert len(read_samples("data/list.csv").group_names) == 4


@pytest.mark.slow
def test_a_probe_is_not_scored_on_masks_of_another_numbering(scenes, probe, capsys):
    shutil.copytree(scenes, "data")
    Path("data/classes.txt").write_text("ground\ndisc\n=square\nvoid\n")
    assert "classes.txt differs" in refusal(capsys, "lincls", "data", "--resume", probe, "-e")
