"""TIFF, JPEG 2000, PPM and DICOM give the values that were written into them."""

import io
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from helpers import dicom_file
from PIL import Image

from common.errors import UsageError
from moco.images.decode import Decoder
from moco.images.survey import survey
from moco.samples.layouts import read_samples

STACK = np.random.default_rng(0).integers(1, 4096, (13, 20, 24), np.uint16)
GREY, BANDS = STACK[0], STACK.transpose(1, 2, 0)
RESCALE = {"RescaleSlope": 2, "RescaleIntercept": -1000}
UNITS = 2.0 * GREY - 1000


def tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


def samples(content, **settings):
    return Decoder(**settings).open(content).samples.squeeze()


def nodata(value):
    return [(42113, "s", 0, str(value), True)]


def looked_at(folder, **settings):
    data = read_samples(folder)
    return survey(data.source, data.train, Decoder(**settings))


@pytest.mark.parametrize("compression", [None, "zlib", "lzw"])
@pytest.mark.parametrize("dtype", ["u2", "i2", "i4", "f4"])
def test_a_tiffs_byte_order_changes_nothing(dtype, compression):
    for order in "<>":
        assert np.array_equal(samples(tiff(GREY.astype(dtype), byteorder=order, compression=compression)), GREY)


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize(
    ("values", "axes", "want", "frames"),
    [
        (BANDS, None, BANDS, 1),
        (BANDS[None], None, BANDS, 1),
        (BANDS[:20, :20], None, BANDS[:20, :20], 1),
        (BANDS, "YXC", BANDS, 1),
        (BANDS, "HWC", BANDS, 1),
        (STACK, "CHW", BANDS, 1),
        (STACK, "ZYX", STACK[6], 13),
        (np.stack([STACK, STACK // 2], 1), "CTYX", BANDS, 2),
        (np.tile(STACK, (2, 1, 1)), None, GREY, 26),
    ],
)
def test_a_tiffs_axes_say_which_are_bands(values, axes, want, frames, compression):
    raw = Decoder().open(tiff(values, metadata={"axes": axes} if axes else {}, compression=compression))
    assert np.array_equal(raw.samples.squeeze(), want)
    assert raw.frames == frames


def test_an_imagej_stack_of_one_page_has_all_its_channels():
    assert np.array_equal(
        samples(tiff(STACK[:4], imagej=True, truncate=True, metadata={"axes": "CYX"})), BANDS[..., :4]
    )


def test_a_palette_gives_colours_even_beside_a_value_for_missing_pixels():
    indices, palette = (GREY % 256).astype(np.uint8), STACK.ravel()[:768].reshape(3, 256) * 16
    content = tiff(indices, photometric="palette", colormap=palette, extratags=nodata(255))
    assert np.array_equal(samples(content), palette.T[indices] // 256)


def test_high_values_are_white_also_where_the_file_has_them_black():
    assert np.array_equal(samples(tiff(65535 - GREY, photometric="miniswhite")), GREY)
    with_a_gap = samples(tiff(65535 - GREY, photometric="miniswhite", extratags=nodata(65535 - GREY[0, 0])))
    np.testing.assert_array_equal(with_a_gap, np.where(GREY[0, 0] == GREY, np.nan, GREY))


@pytest.mark.parametrize(
    ("mode", "compression"),
    [("1", "group4"), ("P", "tiff_lzw"), ("CMYK", "packbits"), ("LAB", "raw"), ("YCbCr", "jpeg"), ("LA", "raw")],
)
def test_a_tiff_of_a_picture_shows_as_pillow_shows_it(mode, compression):
    picture = Image.fromarray((BANDS[..., :3] // 16).astype(np.uint8)).convert(mode)
    picture.save(file := io.BytesIO(), "TIFF", compression=compression)
    assert np.array_equal(Decoder().pixels(Decoder().open(file.getvalue())), Image.open(file).convert("RGB"))


def test_colours_that_were_multiplied_by_alpha_show_over_white():
    pixels = np.full((4, 4, 4), (200, 100, 0, 255), np.uint8)
    pixels[0] = (40, 20, 0, 51)
    shown = Decoder().pixels(Decoder().open(tiff(pixels, extrasamples=["assocalpha"])))
    assert shown[:2, 0].tolist() == [[244, 224, 204], [200, 100, 0]]


def test_a_geotiff_names_its_bands():
    items = "".join(
        f'<Item name="DESCRIPTION" sample="{n}" role="description">B{n}</Item>' for n in reversed(range(13))
    )
    tag = (42112, "s", 0, f"<GDALMetadata>{items}</GDALMetadata>", True)
    content = tiff(BANDS, photometric="minisblack", planarconfig="contig", metadata=None, extratags=[tag])
    assert Decoder().open(content).names == tuple(f"b{n}" for n in range(13))


def test_the_other_series_of_an_ome_file_are_counted():
    with tifffile.TiffWriter(file := io.BytesIO(), ome=True) as writer:
        writer.write(STACK[:2], metadata={"axes": "CYX", "Channel": {"Name": ["DAPI", "GFP"]}})
        writer.write(STACK[2:7, :9], metadata={"axes": "CYX"})
    raw = Decoder().open(file.getvalue())
    assert np.array_equal(raw.samples, BANDS[..., :2])
    assert (raw.frames, raw.names) == (2, ("dapi", "gfp"))


@pytest.mark.parametrize(("axis", "sizes"), [("T", 'SizeT="2" SizeC="2"'), ("C", 'SizeT="1" SizeC="4"')])
@pytest.mark.parametrize("own", [0, 1])
def test_one_file_of_an_ome_set_gives_its_own_planes(axis, sizes, own):
    planes = "".join(
        f'<TiffData IFD="{page}" PlaneCount="1" FirstT="{file if axis == "T" else 0}" '
        f'FirstC="{page if axis == "T" else 2 * file + page}"><UUID FileName="{file}.ome.tif">urn:uuid:{file}</UUID>'
        "</TiffData>"
        for file, page in np.ndindex(2, 2)
    )
    description = (
        f'<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:uuid:{own}">'
        f'<Image ID="Image:0"><Pixels DimensionOrder="XYCZT" Type="uint16" SizeX="24" SizeY="20" SizeZ="1" {sizes}>'
        f"{planes}</Pixels></Image></OME>"
    )
    raw = Decoder().open(tiff(STACK[:2], description=description, metadata=None))
    assert np.array_equal(raw.samples, BANDS[..., :2])
    assert raw.frames == 1


@pytest.mark.parametrize("bits", [12, 16])
@pytest.mark.parametrize("values", [GREY, np.ascontiguousarray(BANDS[..., :3])], ids=["grey", "colour"])
def test_deep_jpeg_2000_and_ppm_give_the_files_values(values, bits):
    header = f" 24 20\n# a comment\n{2**bits - 1}\n".encode()
    binary, plain = (b"P5", b"P2") if values.ndim == 2 else (b"P6", b"P3")
    for content in (
        imagecodecs.jpeg2k_encode(values, bitspersample=bits, level=0, codecformat="jp2"),
        imagecodecs.jpeg2k_encode(values, bitspersample=bits, level=0, codecformat="j2k"),
        binary + header + values.astype(">u2").tobytes(),
        plain + header + " ".join(map(str, values.flat)).encode(),
    ):
        assert np.array_equal(samples(bytes(content)), values)


def item(**elements):
    dataset = pydicom.Dataset()
    dataset.update(elements)
    return [dataset]


def test_dicom_is_rescaled_windowed_inverted_and_grouped_by_patient():
    assert np.array_equal(samples(dicom_file(GREY, **RESCALE)), UNITS)
    assert np.array_equal(samples(dicom_file(4095 - GREY, PhotometricInterpretation="MONOCHROME1", **RESCALE)), UNITS)
    windowed = dicom_file(GREY, WindowCenter=[1000.5, 9], WindowWidth=[2001, 9], **RESCALE)
    np.testing.assert_allclose(samples(windowed), (UNITS / 2000).clip(0, 1), atol=1e-6)
    assert np.array_equal(samples(windowed, value_range=(-100, 300)), UNITS)

    Path("data").mkdir()
    for number, patient in enumerate("abab"):
        Path(f"data/IM{number}").write_bytes(dicom_file(STACK[number], PatientID=patient))
    assert read_samples("data").groups.tolist() == [0, 1, 0, 1]


def test_an_enhanced_file_has_its_steps_in_functional_groups():
    steps = [item(RescaleSlope=slope, RescaleIntercept=-1000) for slope in (9, 2, 9)]
    content = dicom_file(
        STACK[[1, 0, 2]],
        SharedFunctionalGroupsSequence=item(FrameVOILUTSequence=item(WindowCenter=1000.5, WindowWidth=2001)),
        PerFrameFunctionalGroupsSequence=[item(PixelValueTransformationSequence=step)[0] for step in steps],
    )
    assert np.array_equal(samples(content, value_range=(0, 9)), UNITS)
    np.testing.assert_allclose(samples(content), (UNITS / 2000).clip(0, 1), atol=1e-6)


def test_a_sigmoid_window_is_one():
    content = dicom_file(GREY, WindowCenter=2000, WindowWidth=3000, VOILUTFunction="SIGMOID", **RESCALE)
    np.testing.assert_allclose(samples(content), 1 / (1 + np.exp(-4 * (UNITS - 2000) / 3000)), atol=1e-6)


@pytest.mark.parametrize("bits", [8, 12])
def test_a_voi_lut_comes_before_a_window(bits):
    entries = (np.linspace(0, 1, 1000) ** 0.5 * (2**bits - 1)).astype(np.uint16)
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [1000, 500, bits])
    table.add_new("LUTData", "OW", entries.tobytes())
    content = dicom_file(GREY, VOILUTSequence=[table], WindowCenter=9, WindowWidth=9)
    np.testing.assert_allclose(samples(content), entries[GREY.clip(500, 1499) - 500] / (2**bits - 1), atol=1e-6)


def test_padding_is_black_and_outside_the_range():
    stored = GREY // 4 + 1000
    stored[:5], stored[5:10] = 4090, 4095
    padding = {0x00280120: (0x00280120, "US", 4090), 0x00280121: (0x00280121, "US", 4095)}
    Path("data").mkdir()
    content = dicom_file(stored, {tag: pydicom.DataElement(*element) for tag, element in padding.items()})
    Path("data/1.dcm").write_bytes(content)
    decoder = looked_at("data").decoder
    assert decoder.value_range == pytest.approx((1000, 2023), abs=20)
    assert not np.asarray(decoder.picture(decoder.pixels(decoder.open(content))))[:10].any()


def test_dicom_may_hold_floats():
    file = pydicom.dcmread(io.BytesIO(dicom_file(GREY)))
    del file.PixelData, file.BitsStored, file.HighBit, file.PixelRepresentation
    file.update({"BitsAllocated": 32, "FloatPixelData": (GREY / 8).astype("<f4").tobytes()})
    file.save_as(content := io.BytesIO())
    assert np.array_equal(samples(content.getvalue()), GREY / 8)
    file.update({"WindowCenter": 100, "WindowWidth": 200, "VOILUTFunction": "LINEAR_EXACT"})
    file.save_as(content := io.BytesIO())
    np.testing.assert_allclose(samples(content.getvalue()), (GREY / 1600).clip(0, 1), atol=1e-6)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_damaged_dicom_file_is_skipped_and_a_missing_decoder_is_named():
    Path("data").mkdir()
    for number in range(3):
        file = pydicom.dcmread(io.BytesIO(dicom_file(STACK[number])))
        file.compress(pydicom.uid.RLELossless)
        if not number:
            file.PixelData = pydicom.encaps.encapsulate([bytes(80)])
        file.save_as(f"data/{number}.dcm")
    assert len(looked_at("data").sizes) == 2
    file.file_meta.TransferSyntaxUID = pydicom.uid.JPEGLosslessSV1
    file.save_as("data/3.dcm")
    if not pydicom.pixels.get_decoder(pydicom.uid.JPEGLosslessSV1).is_available:
        with pytest.raises(UsageError, match=r"3\.dcm: .* needs pip install pylibjpeg"):
            looked_at("data")


def test_where_only_some_files_have_a_window_all_are_read_by_one_range():
    Path("data").mkdir()
    Path("data/1.dcm").write_bytes(dicom_file(GREY, WindowCenter=100, WindowWidth=200))
    Path("data/2.dcm").write_bytes(dicom_file(GREY))
    decoder, source = looked_at("data").decoder, read_samples("data").source
    assert decoder.value_range == pytest.approx((0, 4095), abs=30)
    assert np.array_equal(decoder.load(source, 0), decoder.load(source, 1))
