"""What a file's tags say of its samples: their depth, their colours and their printed size."""

import struct
import sys
import zlib

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image
from safetensors.numpy import save_file
from support.clips import HDR_QUARTERS, centres, ffmpeg, quartered
from support.commands import run_command
from support.upscalers import CAT, nearest_tensors

import convolt
from convolt.media.reading import read_picture

RAMP = np.linspace(0, 1, 128).reshape(8, 16)


@pytest.fixture
def double(tmp_path, monkeypatch, capsys):
    """Runs `upscale` in a folder of its own, with a network that repeats each pixel."""
    monkeypatch.chdir(tmp_path)
    save_file(nearest_tensors(2), "doubler.safetensors")

    def double(*arguments):
        status, _, err = run_command(capsys, "upscale", "-m", "doubler.safetensors", "-b", "cpu", *arguments)
        assert status == 0, err

    return double


@pytest.mark.parametrize(
    ("samples", "options"),
    [
        (np.uint16((RAMP * 4095).round()), {"bitspersample": 12}),
        (np.int16((RAMP * 32767).round()), {}),
        (np.uint16(((1 - RAMP) * 65535).round()), {"photometric": "miniswhite"}),
        (np.float32(1 - RAMP), {"photometric": "miniswhite"}),
    ],
    ids=["12 bits", "signed", "white is zero", "white is zero, floats"],
)
def test_a_deep_grey_tiff_runs_from_black_to_white(samples, options, tmp_path):
    tifffile.imwrite(tmp_path / "ramp.tif", samples, **options)
    picture = read_picture(tmp_path / "ramp.tif").as_type(np.float32)
    np.testing.assert_allclose(picture.array(), RAMP, atol=2e-4)


def test_packed_colours_are_refused_by_their_depth(tmp_path):
    tifffile.imwrite(
        tmp_path / "rgb.tif", np.zeros((4, 4, 3), np.uint16), bitspersample=12, photometric="rgb"
    )
    with pytest.raises(convolt.FileError, match="12 bits"):
        read_picture(tmp_path / "rgb.tif")


def test_premultiplied_alpha_is_divided_out(tmp_path):
    samples = np.full((4, 4, 2), [10_000, 20_000], np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", samples, photometric="minisblack", extrasamples=["assocalpha"])
    assert read_picture(tmp_path / "a.tif").array()[0, 0].tolist() == [32768, 20_000]


def save_heic(path):
    with Image.open(CAT) as cat:
        pillow_heif.from_pillow(cat.convert("RGB").resize((96, 64))).save(path, quality=90)
    return np.array(pillow_heif.open_heif(path))


@pytest.mark.parametrize(
    "arguments", [("in/IMG_1.HEIC", "-o", "IMG_1.png"), ("in", "-o", "./", "--format", "png")]
)
def test_heic_is_read_by_name_and_in_a_folder(double, tmp_path, arguments):
    (tmp_path / "in").mkdir()
    expected = save_heic("in/IMG_1.HEIC")
    double(*arguments)
    np.testing.assert_array_equal(imagecodecs.imread("IMG_1.png")[::2, ::2], expected)


def test_heic_without_its_package_names_it(tmp_path, monkeypatch):
    save_heic(tmp_path / "a.heic")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(convolt.FileError, match=r"HEIC.*pip install pillow-heif"):
        read_picture(tmp_path / "a.heic")


def save_hdr(name):
    samples = np.uint16(quartered(1, colours=HDR_QUARTERS)[0] * 65535)
    png = imagecodecs.png_encode(samples)
    chunk = b"cICP" + bytes([9, 16, 0, 1])
    with open("in.png", "wb") as file:  # noqa: PTH123
        file.write(png[:33] + struct.pack(">I8sI", 4, chunk, zlib.crc32(chunk)) + png[33:])
    if name == "in.avif":
        tags = "-color_primaries", "bt2020", "-color_trc", "smpte2084", "-colorspace", "bt2020nc"
        ffmpeg("-i", "in.png", "-pix_fmt", "yuv444p10le", *tags, "-crf", "0", name)
    if name == "in.heic":
        tags = {"color_primaries": 9, "transfer_characteristics": 16, "matrix_coefficients": 9}
        pillow_heif.from_bytes("RGB;16", (48, 32), samples.tobytes()).save(
            name, quality=-1, chroma=444, **tags
        )


@pytest.mark.parametrize("name", ["in.avif", "in.png", "in.heic"])
def test_hdr_is_tone_mapped_with_a_notice(double, caplog, name):
    save_hdr(name)
    double(name, "-o", "out.png")
    result = imagecodecs.imread("out.png")
    dim, white, highlight, red = centres(result[None] / np.iinfo(result.dtype).max)[0]
    assert caplog.text.count("HDR") == 1
    # PQ's 0.30 is 10 nits, a twentieth of white, which sRGB writes as 0.25.
    np.testing.assert_allclose(dim, 0.25, atol=0.02)
    assert 0.85 < white.mean() < highlight.mean() - 0.03 and red[0] > 0.85 and red[1:].max() < 0.3


def test_an_ordinary_avif_is_left_as_it_is(tmp_path, caplog):
    with Image.open(CAT) as cat:
        cat.convert("RGB").save(tmp_path / "cat.avif")
    with Image.open(tmp_path / "cat.avif") as saved:
        np.testing.assert_array_equal(read_picture(tmp_path / "cat.avif").array(), saved)
    assert not caplog.messages


@pytest.mark.parametrize("target", ["out.jpg", "out.png", "out.tif"])
@pytest.mark.parametrize("source", ["in.jpg", "in.png", "in.tif"])
def test_the_print_resolution_is_kept(double, source, target):
    Image.new("RGB", (6, 4)).save(source, dpi=(300, 150))
    double(source, "-o", target)
    with Image.open(target) as result:
        np.testing.assert_allclose(np.float64(result.info["dpi"]), (300, 150), atol=0.02)


@pytest.mark.parametrize("name", ["in.jpg", "in.png", "in.tif"])
def test_the_resolution_turns_with_the_picture_and_none_is_made_up(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (6, 4)).save(tmp_path / name, exif=exif)
    assert read_picture(tmp_path / name).dpi is None
    Image.new("RGB", (6, 4)).save(tmp_path / name, exif=exif, dpi=(300, 150))
    np.testing.assert_allclose(read_picture(tmp_path / name).dpi, (150, 300), atol=0.02)
