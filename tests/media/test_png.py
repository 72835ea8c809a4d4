"""The PNG encoder, against libpng and Pillow."""

import io
import zlib

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageDraw
from support.upscalers import CAT

from convolt import cores
from convolt.media import png


def encoded(pixels):
    file = io.BytesIO()
    png.write_png(file, pixels)
    return file.getvalue()


def assert_decodes(pixels):
    np.testing.assert_array_equal(np.atleast_3d(imagecodecs.png_decode(encoded(pixels))), pixels, strict=True)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 300, 2), (300, 1, 3), (37, 29, 4), (37, 29, 3)])
def test_libpng_reads_it_back(dtype, shape, monkeypatch):
    monkeypatch.setattr(cores, "_BAND_BYTES", 500)
    assert_decodes(np.random.default_rng(0).integers(0, 2**16, shape).astype(dtype)[::-1, :, ::-1])


@pytest.mark.parametrize("kind", range(5))
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_each_filter_is_undone(kind, dtype, monkeypatch):
    filtered = png._filtered
    monkeypatch.setattr(png, "_filtered", lambda framed, step, _: filtered(framed, step, kind))
    monkeypatch.setattr(cores, "_BAND_BYTES", 5000)
    levels = np.array([0, 1, 2, 3, 127, 128, 254, 255, 65535, 256])  # with many ties and carries
    assert_decodes(np.random.default_rng(0).choice(levels, (90, 70, 3)).astype(dtype))


def test_the_bands_are_one_stream_with_the_right_checksum():
    pixels = np.random.default_rng(0).integers(200, 256, (900, 1000, 3), np.uint8)
    pieces = png.compressed_rows(pixels)
    assert len(pieces) == 3
    assert len(zlib.decompress(b"".join(pieces))) == 900 * 3001


def drawing():
    image = Image.new("RGB", (900, 400), "white")
    for line in range(12):
        ImageDraw.Draw(image).text((30 * line, 30 * line), f"Line {line}", (20 * line, 0, 90), font_size=30)
    return image


def photo(scale):
    with Image.open(CAT) as cat:
        return cat.convert("RGB").resize((cat.width * scale, cat.height * scale)).crop((0, 0, 450, 300))


@pytest.mark.parametrize("image", [lambda: photo(1), lambda: photo(4), drawing])
def test_a_file_is_little_larger_than_pillows(image):
    image, file = image(), io.BytesIO()
    image.save(file, "PNG")
    assert_decodes(np.asarray(image))
    assert len(encoded(np.asarray(image))) < 1.15 * file.tell()
