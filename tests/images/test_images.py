"""Images as cameras, scanners and microscopes save them, and files that are not images at all."""

import io
import json
import shutil
from dataclasses import replace
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from helpers import (
    PROBE,
    SHARED,
    TINY,
    assert_same_run,
    fashion,
    losses,
    needs_shared,
    refusal,
    succeed,
    summary,
    write_folder,
)
from PIL import Image, ImageOps

from common.errors import UsageError
from moco.images import decode
from moco.images.decode import Decoder
from moco.images.raw import UnreadableImage
from moco.images.survey import survey
from moco.samples.layouts import read_samples

ODD = SHARED / "data/odd-images"
OUTCOMES = json.loads(ODD.with_suffix(".json").read_text()) if ODD.is_dir() else {"absent": None}
RAMP = np.linspace(0, 255, 64)
PICTURE = np.stack(np.broadcast_arrays(RAMP[None], RAMP[:40, None], RAMP[None, ::-1]), 2).astype(np.uint8)


def read_alone(path, **settings):
    """As the one image of a data set, so that the value range comes from it."""
    Path("alone").mkdir()
    shutil.copy(path, "alone")
    decoder = replace(looked_at("alone", **settings).decoder, least_side=None)
    pixels = decoder.load(read_samples("alone").source, 0)
    return pixels if decoder.channels else np.asarray(decoder.picture(pixels))


def looked_at(folder, **settings):
    samples = read_samples(folder)
    return survey(samples.source, samples.train, Decoder(**settings))


def encoded(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def decoded(content, **settings):
    return Decoder(**settings).pixels(Decoder(**settings).open(content))


@needs_shared
@pytest.mark.parametrize("name", OUTCOMES)
def test_odd_images(name):
    outcome = OUTCOMES[name]
    if "bands" in outcome["expect"]:
        assert read_alone(ODD / name).shape[2] not in (1, 3)
        return
    if outcome["expect"] != "read":
        with pytest.raises(UsageError, match=f"can't be read, such as {name}"):
            read_alone(ODD / name)
        return
    pixels = read_alone(ODD / name)
    assert (pixels.shape, pixels.dtype) == ((*outcome["width_height"][::-1], 3), np.uint8)
    if likeness := outcome.get("looks_like"):
        original = Image.open(ODD / likeness.split()[0]).convert("L" if "grey" in likeness else "RGB").convert("RGB")
        assert np.abs(pixels.astype(int) - np.asarray(original)).mean() < 10


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("code", range(1, 9))
def test_orientation_is_applied_once(kind, code):
    exif = Image.Exif()
    exif[0x0112] = code
    content = encoded(Image.fromarray(PICTURE), kind, exif=exif)
    assert np.array_equal(decoded(content), ImageOps.exif_transpose(Image.open(io.BytesIO(content))))


@pytest.mark.parametrize("least_side", [None, 20, 4])
def test_both_jpeg_decoders_give_the_same_pixels(monkeypatch, least_side):
    content = encoded(Image.fromarray(np.random.default_rng(0).integers(0, 256, (83, 101, 3), np.uint8)), "JPEG")
    fast = decoded(content, least_side=least_side)
    monkeypatch.setattr(decode, "simplejpeg", None)
    assert np.array_equal(fast, decoded(content, least_side=least_side))
    assert len(fast) == {None: 83, 20: 21, 4: 6}[least_side]


def test_transparency_shows_white_and_heic_reads():
    assert (decoded(encoded(Image.new("RGBA", (2, 2), (9, 9, 9, 0)), "PNG")) == 255).all()
    assert np.abs(decoded(encoded(Image.fromarray(PICTURE), "HEIF", quality=95)).astype(int) - PICTURE).mean() < 3


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_twelve_bit_colour_keeps_its_depth(tmp_path, suffix):
    deep, path = PICTURE.astype(np.uint16) * 16, tmp_path / f"deep.{suffix}"
    path.write_bytes(imagecodecs.png_encode(deep)) if suffix == "png" else tifffile.imwrite(
        path, deep, compression="lzw"
    )
    assert np.abs(read_alone(path, value_range=(0, 4080)).astype(int) - PICTURE).max() <= 1


@pytest.mark.parametrize("planar", ["contig", "separate"])
def test_bands_are_chosen_by_number(tmp_path, planar):
    bands = np.concatenate([255 - PICTURE[..., :1], PICTURE[..., ::-1]], 2)
    tifffile.imwrite(
        "four.tif",
        bands if planar == "contig" else bands.transpose(2, 0, 1),
        photometric="minisblack",
        planarconfig=planar,
    )
    assert np.array_equal(read_alone("four.tif", bands=(4, 3, 2)), PICTURE)
    assert np.array_equal(Decoder(channels=4).load(read_samples("alone").source, 0), bands)
    with pytest.raises(UsageError, match=r"four\.tif: it has 4 bands"):
        looked_at("alone", bands=(5,))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_fourth_band_is_alpha_only_if_it_looks_like_it(dtype):
    top = np.iinfo(dtype).max
    tifffile.imwrite("opaque.tif", np.dstack([PICTURE, np.full(PICTURE.shape[:2], top)]).astype(dtype))
    assert np.array_equal(read_alone("opaque.tif"), PICTURE)
    tifffile.imwrite("alone/infrared.tif", np.dstack([PICTURE, PICTURE[..., 1]]).astype(dtype))
    shutil.copy("opaque.tif", "alone/opaque too.tif")
    with pytest.raises(UsageError, match=r"infrared\.tif: it has 4 bands"):
        looked_at("alone")


def test_the_mark_for_missing_values_does_not_stretch_the_range():
    heights = PICTURE[..., 0].astype(np.float32)
    heights[:4] = -9999
    tifffile.imwrite("heights.tif", heights)
    assert np.array_equal(read_alone("heights.tif")[4:, :, 0], PICTURE[4:, :, 0])


def test_a_run_stopped_by_bad_files_goes_on_once_they_are_mended(images, tmp_path, capsys):
    shutil.copytree(images, "data")
    for path in sorted(tmp_path.glob("data/train/trouser/*"))[:8]:
        path.write_text("cut")
    assert "8 of 63 images can't be read" in refusal(capsys, "pretrain", "data", *TINY, "--output-dir", "run", status=1)
    assert "8 of 63" in refusal(capsys, "knn", "random", "data", *TINY[:4], status=1)
    shutil.copytree(images, "data", dirs_exist_ok=True)
    succeed("pretrain", "data", *TINY, "--output-dir", "run")
    assert (summary(tmp_path / "run")["restarts"], summary(tmp_path / "run")["skipped"]) == (1, 0)


def test_declared_missing_pixels_count_for_neither_range_nor_mean():
    tile = np.random.default_rng(0).integers(1000, 3000, (64, 64), np.uint16)
    tile[:32] = 65535
    Path("data").mkdir()
    tifffile.imwrite("data/tile.tif", tile, extratags=[(42113, "s", 0, "65535", True)])
    seen = looked_at("data")
    assert seen.decoder.value_range == pytest.approx((1000, 3000), abs=10)
    assert seen.mean[0] == pytest.approx(0.5, abs=0.05)


def test_a_huge_image_is_refused_from_its_header():
    header = encoded(Image.new("1", (3000, 3000)), "PNG")[:100]
    with pytest.raises(UnreadableImage, match="3000 x 3000 is more than --max-pixels"):
        decoded(header, max_pixels=1_000_000)


@pytest.mark.slow
def test_broken_files_are_named_once_and_skipped_alike_everywhere(tmp_path, capfd):
    root = write_folder(tmp_path / "data", fashion(2, 96, 12))
    (root / "train/trouser/005.png").write_bytes((root / "train/trouser/005.png").read_bytes()[:90])
    (root / "val/T-shirt/001.png").write_text("<html>")
    command = ("pretrain", root, *TINY, "-b", 64, "--output-dir")
    for name, launches in {
        "whole": [()],
        "resumed": [("--max-steps", 4), ("--keep-decoded", 0)],
        "two": [("--nprocs", 2, "--keep-decoded", 0)],
    }.items():
        for flags in launches:
            succeed(*command, name, *flags)
        said = capfd.readouterr().err
        assert (said.count("train/trouser/005.png"), said.count("val/T-shirt/001.png: it is a web page")) == (1, 1)
        assert summary(tmp_path / name)["skipped"] == 2
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "whole"), rel=1e-4)
    succeed("lincls", "--pretrained", "whole", *PROBE, "--output-dir", "probe")
    assert summary(tmp_path / "probe")["val_images"] == 23
    assert "more than --max-skipped 0.001" in refusal(capfd, *command, "strict", "--max-skipped", 0.001, status=1)
