"""An image's features depend on that file and the weights alone. Data that the weights don't fit is refused."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from helpers import dicom_file, fashion, load, moco, refusal, succeed, summary, write_folder
from PIL import Image

from moco import api
from moco.images import levels

pytestmark = pytest.mark.slow

CPU = "--precision fp32 --device cpu".split()
RANDOM = ["--pretrained", "random", "-a", "convnet", "--image-size", 16, "--cache-features", *CPU]


def pattern(level, seed):
    coarse = np.random.default_rng(seed).integers(level - 25, level + 25, (6, 6)).astype(np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((16, 16), Image.Resampling.BILINEAR))


def photo(path, first, second):
    Image.fromarray(first).save(f"{path}.png")


def deep(path, first, second):
    Image.fromarray(first * np.uint16(12) + 100).save(f"{path}.png")


def fractions(path, first, second):
    tifffile.imwrite(f"{path}.tif", first / np.float32(255))


def windowed(path, first, second):
    Path(f"{path}.dcm").write_bytes(dicom_file(first * np.uint16(16), WindowCenter=2048, WindowWidth=4096))


def windowless(path, first, second):
    Path(f"{path}.dcm").write_bytes(dicom_file(first * np.uint16(16)))


def ct(path, first, second, window=(1000, 4000)):
    tags = {"Modality": "CT", "RescaleSlope": 1, "RescaleIntercept": -1024}
    tags |= {"WindowCenter": window[0], "WindowWidth": window[1]} if window else {}
    Path(f"{path}.dcm").write_bytes(dicom_file(first * np.uint16(16), **tags))


def five_bands(path, first, second):
    np.save(f"{path}.npy", np.dstack([first, second, first, second, first]))


def band_files(path, first, second, names=("gfp", "dapi")):
    for name, plane in zip(names, (first, second), strict=True):
        deep(f"{path}_{name}", plane, None)


def named_stack(path, first, second):
    """Its channels come in either order."""
    order = slice(None, None, 1 if first[0, 0] % 2 else -1)
    planes, names = np.stack([first, second]) * np.uint16(12) + 100, ["GFP", "DAPI"]
    tifffile.imwrite(f"{path}.ome.tif", planes[order], metadata={"axes": "CYX", "Channel": {"Name": names[order]}})


def write_classes(root, save, count=10, seed=0, **options):
    for name, (first, second) in {"dark": (60, 190), "light": (190, 60)}.items():
        Path(root, name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            planes = (pattern(level, [seed, number, first, level]) for level in (first, second))
            save(Path(root, name, f"{name}{number}"), *planes, **options)
    return root


@pytest.fixture(scope="module")
def probe_for(tmp_path_factory):
    """Each is trained once, on files that its function saves."""
    root = tmp_path_factory.mktemp("probes")

    def probe_for(save):
        if not (folder := root / f"{save.__name__}-probe").exists():
            flags = ["--channel-files", "gfp,dapi"] if save is band_files else []
            succeed("lincls", write_classes(root / save.__name__, save), *RANDOM, *flags, "--output-dir", folder)
        return folder

    return probe_for


def embedded(weights, data, *flags):
    """Features by file, or None if the data is refused."""
    output = f"{data}.npz"
    if (status := moco("embed", weights, data, "-o", output, "--overwrite", *CPU, *flags)) == 2:
        return None
    assert status == 0
    with np.load(output) as stored:
        return dict(zip(stored["paths"], stored["features"], strict=True))


def predicts_rightly(probe, data, **settings):
    rows = api.predict(probe, data, device="cpu", **settings)
    return len(rows) > 1 and all(row["prediction"] == row["label"] for row in rows)


@pytest.mark.parametrize(
    ("trained_on", "kind", "is_read"),
    [
        (photo, photo, True),
        (photo, fractions, True),
        (photo, windowed, True),
        (photo, five_bands, True),
        (photo, deep, False),
        (photo, windowless, False),
        (deep, deep, True),
        (deep, windowed, True),
        (windowed, windowed, True),
        (windowed, windowless, False),
        (windowed, deep, False),
        (band_files, band_files, True),
        (band_files, named_stack, True),
    ],
)
def test_a_files_features_are_the_same_alone_and_in_any_company(probe_for, trained_on, kind, is_read):
    rng, probe = np.random.default_rng([*kind.__name__.encode(), *trained_on.__name__.encode()]), probe_for(trained_on)

    def save(how, path):
        how(path, *(pattern(rng.integers(25, 230), rng.integers(2**32)) for _ in range(2)))

    Path("alone").mkdir()
    save(kind, "alone/m")
    alone = embedded(probe, "alone")
    assert (alone is not None) == is_read
    for company, kinds in {"alike": [kind], "mixed": [kind, trained_on]}.items():
        shutil.copytree("alone", company)
        for number in range(rng.integers(2, 9)):
            save(kinds[number % len(kinds)], f"{company}/{rng.choice(['a', 'z'])}{number}")
        together = embedded(probe, company, "-b", rng.integers(1, 9))
        if company == "alike":
            assert (together is not None) == is_read
        elif together is None or not any(name.startswith("m") for name in together):
            continue  # files of two kinds may be refused, or one kind left out
        if together is not None:
            ((name, features),) = alone.items()
            np.testing.assert_allclose(together[name], features, atol=1e-5)


def test_deep_images_need_a_range_where_the_weights_have_none(probe_for, capsys):
    probe = probe_for(photo)
    write_classes("new", lambda path, first, _: photo(path, first * np.uint16(257), None), 2, seed=1)
    for command in (("predict", probe, "new"), ("embed", probe, "new"), ("lincls", "new", "--resume", probe, "-e")):
        assert "--value-range" in refusal(capsys, *command)
    assert predicts_rightly(probe, "new", value_range=(0, 65535))
    succeed("knn", probe, write_classes("bank", deep), *CPU)  # its bank trains it

    write_classes("new", photo, 3, seed=1)
    deep("new/dark/odd", pattern(60, 0), None)
    errors = {row["path"]: row["error"] for row in api.predict(probe, "new", device="cpu") if row["error"]}
    assert list(errors) == ["dark/odd.png"]
    assert "--value-range" in errors["dark/odd.png"]


def test_dicom_without_a_window_is_refused_by_a_probe_that_learned_from_windows(probe_for, capsys):
    write_classes("new", windowless, 2, seed=1)
    assert "without a window" in refusal(capsys, "predict", probe_for(windowed), "new")
    assert predicts_rightly(probe_for(windowed), "new", value_range=(0, 4095))
    write_classes("mostly windows", windowed, 3, seed=1)
    deep("mostly windows/dark/odd", pattern(60, 0), None)
    rows = api.predict(probe_for(windowed), "mostly windows", device="cpu")
    assert [row["path"] for row in rows if row["error"]] == ["dark/odd.png"]
    assert predicts_rightly(probe_for(windowless), write_classes("windows", windowed, 2, seed=1))


def test_bands_are_found_by_name_in_files_stacks_packs_and_exports(probe_for, capsys):
    probe = probe_for(band_files)
    assert predicts_rightly(probe, write_classes("files", band_files, 3, seed=1))
    assert predicts_rightly(probe, write_classes("stacks", named_stack, 3, seed=1))
    succeed("pack", "files", "packed")
    assert predicts_rightly(probe, "packed")

    succeed("export", probe, "--format", "safetensors", "-o", "net.safetensors")
    assert json.loads(Path("net.json").read_text())["preprocessing"]["band_names"] == ["gfp", "dapi"]
    _, preprocess = api.load("net.safetensors")
    by_name = {name: f"files/dark/dark0_{name}.png" for name in ("dapi", "gfp")}
    assert preprocess(by_name).equal(preprocess([by_name["gfp"], by_name["dapi"]]))

    write_classes("others", band_files, 3, seed=1, names=("cy5", "hoechst"))
    assert "where the network takes gfp, dapi" in refusal(capsys, "predict", probe, "others")
    assert predicts_rightly(probe, "others", band_names=("cy5", "hoechst"))
    write_classes("unjoined", band_files, 3, seed=1)
    assert "--channel-files gfp,dapi" in refusal(capsys, "predict", probe, "unjoined", "--channel-files", "none")


def test_a_stain_may_be_saved_in_its_colour(probe_for):
    _, preprocess = api.load(probe_for(band_files))
    gfp, dapi = pattern(60, 0), pattern(190, 1)
    assert preprocess([np.dstack([0 * gfp, gfp, 0 * gfp]), dapi]).equal(preprocess([gfp, dapi]))


def test_a_measured_range_is_stated_stored_and_refuses_other_units(capsys):
    write_folder(Path("deep"), {key: 1000 + 8 * images.astype(np.uint16) for key, images in fashion().items()})
    succeed("lincls", "deep", *RANDOM, "--output-dir", "probe")
    assert "1000 is black and 3040 white" in capsys.readouterr().out
    assert load(Path("probe"))["spec"]["value_range"] == [1000, 3040]
    _, preprocess = api.load("probe")
    assert (preprocess(np.full((9, 9), 1000 + 8 * 51, np.uint16)) == preprocess(np.full((9, 9), 51, np.uint8))).all()
    noise = np.random.default_rng(0).random((9, 8, 8))
    for name, values in {"fractions": noise, "below": 900 * noise, "above": 60_000 * noise}.items():
        np.save(f"{name}.npy", values)
        assert "nearly blank" in refusal(capsys, "embed", "probe", f"{name}.npy")
    succeed("embed", "probe", "below.npy", "--value-range", 1000, 3040)
    assert "nearly blank" in capsys.readouterr().err


def test_rare_bright_spots_survive_and_exports_say_how():
    for number in range(120):
        pixels = np.random.default_rng(number).integers(90, 110, (64, 64)).astype(np.uint16)
        pixels[30, 30] += 30_000 * (number % 2)
        Path("data", str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"data/{number % 2}/{number}.png")
    succeed("lincls", "data", *RANDOM, "--image-size", 64, "--centre-crop", 1, "--output-dir", "probe")
    assert summary(Path("probe"))["top1"] > 90

    succeed("export", "probe", "--format", "safetensors", "-o", "net.safetensors")
    notes = json.loads(Path("net.json").read_text())["preprocessing"]
    values = np.resize([0, 89, 100, 110, 300, 30_000, 65_535], (64, 64)).astype(np.uint16)
    got = api.load("net.safetensors")[1](values)[0, 0, :7] * notes["std"][0] + notes["mean"][0]
    assert (got.diff() > 0).all()
    assert got[2] == pytest.approx((100 - 90) / (109 - 90), abs=1e-3)  # the tails cost the range no contrast
    for value, level in zip(values[0].tolist(), got.tolist(), strict=False):
        scope = vars(np) | dict(zip(("low", "high"), notes["value_range"], strict=True)) | {"value": value}
        scope |= dict(zip(("below", "above"), notes["value_tails"], strict=True))
        exec(notes["value_formula"], scope)
        assert level == pytest.approx(scope["level"], abs=1e-3)


def test_a_range_that_is_given_clips_though_the_stored_one_does_not(probe_for):
    stored, given = (api.load(probe_for(deep), **flags)[1] for flags in ({}, {"value_range": (0, 3000)}))
    bright, brighter = (np.full((4, 4), value, np.uint16) for value in (3000, 4000))
    assert given(bright).equal(given(brighter))
    assert (stored(bright) < stored(brighter)).all()


def test_values_from_minus_one_do_not_fit_a_range_from_zero():
    fractions = np.random.default_rng(0).random((1000, 3))
    assert [levels.is_off_scale(values, (0, 1)) for values in (1.2 * fractions, 2 * fractions - 1)] == [False, True]


def test_dark_images_among_many_in_other_units_get_no_answer(probe_for, capsys):
    write_classes("scaled", deep, seed=1)
    paths = sorted(Path("scaled").glob("*/*"))
    for path in paths[::3]:
        Image.fromarray(pattern(60, 0) * np.uint16(256)).save(path)
    assert "these images would be nearly blank" in refusal(capsys, "predict", probe_for(deep), "scaled")


def test_bright_values_on_a_dark_background_show_other_units(capsys):
    for folder, times in {"old": 1, "new": 16}.items():
        write_folder(Path(folder), {key: (100 + 12 * it.astype(np.uint16)) * times for key, it in fashion().items()})
    succeed("lincls", "old", *RANDOM, "--output-dir", "probe")
    assert "these images would be nearly blank or clipped" in refusal(capsys, "predict", "probe", "new")


def test_a_few_spots_on_a_flat_background_set_the_range():
    pixels, extremes = np.zeros((10_000, 1)), np.array([[[0.0], [0.0]], [[0.0], [700.0]]])
    assert levels.measure(pixels, extremes)[0] == (0, 700)


def test_a_file_in_other_units_is_left_out_among_good_ones(probe_for, capsys):
    write_classes("mixed", deep, seed=1)
    Image.fromarray(pattern(60, 0) * np.uint16(256)).save("mixed/dark/odd.png")
    rows = api.predict(probe_for(deep), "mixed", device="cpu")
    assert [row["path"] for row in rows if row["error"]] == ["dark/odd.png"]
    with pytest.raises(Exception, match="nearly blank"):
        api.load(probe_for(deep))[1]("mixed/dark/odd.png")
    succeed("embed", probe_for(deep), "mixed", "--device", "cpu")
    assert sorted(np.load("features.npz")["paths"]) == sorted(row["path"] for row in rows if not row["error"])
    assert "odd.png: it would be nearly blank" in capsys.readouterr().err


def test_a_file_without_any_value_gets_no_answer(probe_for):
    write_classes("gaps", deep, seed=1)
    tifffile.imwrite("gaps/dark/void.tif", np.full((32, 32), np.nan, np.float32))
    rows = api.predict(probe_for(deep), "gaps", device="cpu")
    assert [row["path"] for row in rows if row["error"]] == ["dark/void.tif"]


def test_bands_that_were_chosen_by_place_need_as_many_to_choose_among(capsys):
    rng = np.random.default_rng(0)
    x, y = rng.integers(0, 256, (20, 16, 16, 7), np.uint8), np.arange(20) % 2
    np.savez("seven.npz", x_train=x, y_train=y)
    np.savez("six.npz", x_train=x[..., 1:])
    succeed("lincls", "seven.npz", *RANDOM, "--bands", 4, 3, 2, "--output-dir", "probe")
    for command in ("predict", "embed"):
        assert "6 bands, where these weights chose theirs among 7" in refusal(capsys, command, "probe", "six.npz")
    rows = api.predict("probe", "seven.npz"), api.predict("probe", "six.npz", bands=[3, 2, 1])
    assert [row["confidence"] for row in rows[1]] == pytest.approx([row["confidence"] for row in rows[0]])
    succeed("predict", "probe", "six.npz", "--bands-in-file", 6)


def test_a_probe_of_deep_images_alone_refuses_8_bit_ones(probe_for, capsys):
    write_classes("exported", photo, seed=1)
    probe = probe_for(deep)
    capsys.readouterr()
    assert "knows only deeper ones" in refusal(capsys, "predict", probe, "exported", *CPU)
    assert "knows only deeper ones" in refusal(capsys, "lincls", "exported", "--resume", probe, "-e", *CPU)
    succeed("predict", probe, "exported", "--value-range", *load(Path(probe))["spec"]["value_range"], *CPU)
    refitted = api.lincls(probe, "exported", cache_features=True)["folder"]
    for fitting in (refitted, probe_for(fractions)):
        assert all(row["prediction"] == row["label"] for row in api.predict(fitting, "exported", device="cpu"))


def test_imagejs_labels_name_the_bands_unless_they_differ_from_file_to_file(probe_for, capsys):
    def imagej(path, first, second, names=("DAPI", "GFP")):
        planes, labels = np.stack([second, first]) * np.uint16(12) + 100, [name.format(path) for name in names]
        tifffile.imwrite(f"{path}.tif", planes, imagej=True, metadata={"axes": "CYX", "Labels": labels})

    assert predicts_rightly(probe_for(named_stack), write_classes("named", imagej))
    succeed("lincls", write_classes("numbered", imagej, names=["c:1 {}", "c:2 {}"]), *RANDOM, "--output-dir", "probe")
    assert load(Path("probe"))["spec"]["band_names"] is None
    bare = write_classes("bare", five_bands)
    assert "by place" in refusal(capsys, "lincls", bare, *RANDOM, "--band-names", *"abcde")


def pillows_pages(path, first, second):
    Image.fromarray(first).save(f"{path}.tif", save_all=True, append_images=[Image.fromarray(second)])


def appended_pages(path, first, second):
    for page in (first, second):
        tifffile.imwrite(f"{path}.tif", page, append=True)


@pytest.mark.parametrize("save", [pillows_pages, appended_pages])
def test_grey_pages_that_may_be_bands_are_refused_unless_the_first_is_asked_for(save, tmp_path, capsys):
    for number in range(40):
        (folder := tmp_path / "data" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        save(folder / str(number), pattern(60 + 120 * (number % 2), number), pattern(120, 100 + number))
    command = ("lincls", tmp_path / "data", *RANDOM, "--output-dir", tmp_path / "probe")
    assert "several grey pages" in refusal(capsys, *command)
    assert "several grey pages" in refusal(capsys, "check", tmp_path / "data", "--output", tmp_path / "views.png")
    succeed(*command, "--bands", 1)
    assert summary(tmp_path / "probe")["top1"] == 100


def near_infrared(path, first, second):
    tifffile.imwrite(f"{path}.tif", np.dstack([first] * 3 + [second]), photometric="rgb", extrasamples=["unspecified"])


def opaque(path, first, second):
    Image.fromarray(first).convert("RGBA").save(f"{path}.png")


def test_an_opaque_alpha_does_not_pass_for_a_fourth_band(probe_for, capsys):
    command = ("predict", probe_for(near_infrared), write_classes("screenshots", opaque), *CPU)
    assert "it has 3 bands, where the network takes 4" in refusal(capsys, *command)
    succeed(*command, "--bands", 1, 2, 3, 4)


def test_a_probe_of_ct_in_one_window_reads_later_scans_in_that_window(probe_for):
    probe = probe_for(ct)
    in_own_window = embedded(probe, write_classes("same", ct, seed=1), "--value-range", 0, 1)
    for data, window in {"same": (1000, 4000), "lung": (-600, 1500), "bare": None}.items():
        features = embedded(probe, write_classes(data, ct, seed=1, window=window))
        assert np.allclose(list(features.values()), list(in_own_window.values()), atol=1e-4)
        assert predicts_rightly(probe, data)


def with_offset(path, first, second, offset=0, times=1):
    items = {"offset": -offset / 10_000, "scale": 0.0001 / times}
    text = "".join(f'<Item sample="{n}" role="{role}">{it}</Item>' for role, it in items.items() for n in range(2))
    tags = [(42112, "s", 0, f"<GDALMetadata>{text}</GDALMetadata>", True)]
    bands = np.dstack([first, second]) * np.uint16(12 * times) + offset
    tifffile.imwrite(f"{path}.tif", bands, photometric="minisblack", planarconfig="contig", extratags=tags)


def test_a_geotiffs_offset_counts_in_a_measured_range_and_not_in_a_given_one(probe_for):
    probe = probe_for(with_offset)
    old, new = (write_classes(Path(str(offset)), with_offset, offset=offset) for offset in (0, 1000))
    for flags, is_alike in (([], True), (["--value-range", 0, 4000], False)):
        first, second = ([*embedded(probe, data, *flags).values()] for data in (old, new))
        assert np.allclose(first, second, atol=1e-5) == is_alike


def test_a_geotiffs_scale_counts_too(probe_for):
    old, new = (write_classes(Path(f"times{times}"), with_offset, times=times) for times in (1, 2))
    first, second = ([*embedded(probe_for(with_offset), data).values()] for data in (old, new))
    assert np.allclose(first, second, atol=1e-5)


@pytest.mark.parametrize("flags", [["--value-range", 300, 1500], ["--bands", 2, 1]])
def test_a_file_that_taught_never_scores_however_it_is_read(capsys, flags):
    for number, image in enumerate(np.random.default_rng(0).integers(0, 3000, (24, 16, 16, 2), np.uint16)):
        Path(f"data/{number % 2}").mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(f"data/{number % 2}/{number}.tif", image, photometric="minisblack", planarconfig="contig")
    succeed("lincls", "data", *RANDOM, "--output-dir", "probe")
    assert "nothing to score on" in refusal(capsys, "lincls", "data", "--resume", "probe", "-e", *flags)


@pytest.mark.parametrize("flags", [["--bands", 3, 1, 2], ["--band-names", "c", "a", "b"]])
def test_a_probe_of_a_pack_reads_the_originals_as_they_were_packed(flags):
    for number, image in enumerate(np.random.default_rng(0).integers(0, 256, (8, 3, 16, 16), np.uint8)):
        Path(f"data/{number % 2}").mkdir(parents=True, exist_ok=True)
        names = {"axes": "CYX", "Channel": {"Name": list("abc")}}
        tifffile.imwrite(f"data/{number % 2}/{number}.ome.tif", image, photometric="minisblack", metadata=names)
    succeed("pack", "data", "packed", *flags)
    succeed("lincls", "packed", *RANDOM, "--output-dir", "probe")
    assert np.allclose(*([*embedded("probe", data).values()] for data in ("data", "packed")), atol=1e-5)
