"""Pixels go to the device and come back as the 8 or 16-bit values that they are."""

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file
from support import uniform
from support.upscalers import nearest_tensors

import convolt
from convolt.backends.base import Device, Download, Upload
from convolt.media.picture import Picture, resize_pixels
from convolt.runtime.devices import open_device


def doubler(folder, device, precision="f32", tensors=None):
    save_file(tensors or nearest_tensors(2), folder / "x2.safetensors")
    return convolt.load(folder / "x2.safetensors", device, precision)


def noise(shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(0, 2**16, shape).astype(dtype)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_every_level_comes_back_as_it_went(device, dtype, channels, tmp_path):
    model, pixels = doubler(tmp_path, device, "f16"), noise((37, 41, channels), dtype)[::-1]
    result, colours = model.enlarge(pixels), 1 if channels < 3 else 3
    assert result.shape == (74, 82, channels) and result.flags.c_contiguous
    expected = pixels[..., :colours].repeat(2, 0).repeat(2, 1)
    np.testing.assert_array_equal(result[..., :colours], expected, strict=True)
    assert " 0 fallbacks" in model.explain(pixels)


@pytest.mark.parametrize("channels", [1, 3])
def test_colours_are_clamped_mixed_and_rounded(device, channels, tmp_path):
    tensors, pixels = nearest_tensors(2), noise((9, 11, channels))
    shifts = np.array([-0.301, 0.101, 0.401], np.float32)
    tensors["body.2.bias"][:] = shifts.repeat(4)
    exact = (pixels / 255 + shifts).clip(0, 1) * 255
    exact = exact if channels == 3 else exact @ [[0.299], [0.587], [0.114]]
    result = doubler(tmp_path, device, tensors=tensors).enlarge(pixels)
    np.testing.assert_allclose(result, exact.repeat(2, 0).repeat(2, 1), atol=0.501, rtol=0)


@pytest.mark.parametrize("tile", [None, 9])
def test_hard_edges_of_alpha_are_resized_as_pillow_does(device, tile, tmp_path):
    pixels = noise((21, 23, 4))
    pixels[..., 3] = np.where(pixels[..., 3] > 127, 255, 0)
    result = doubler(tmp_path, device).enlarge(pixels, tile=tile)
    expected = np.asarray(Image.fromarray(pixels[..., 3]).resize((46, 42), Image.Resampling.BICUBIC), int)
    assert np.abs(result[..., 3] - expected).max() <= 1


def test_little_but_the_pixels_crosses_the_bus(gpu, tmp_path, monkeypatch):
    model, pixels, moved = doubler(tmp_path, gpu), noise((40, 200, 4)), []
    opened = open_device(gpu)
    monkeypatch.setattr(opened, "round_trip", lambda *call: Device.round_trip(opened, *call))  # by `execute`
    model.enlarge(pixels)
    execute = opened.execute
    monkeypatch.setattr(opened, "execute", lambda given: execute(moved.extend(given) or given))
    result = model.enlarge(pixels)
    assert sum(each.source.nbytes for each in moved if isinstance(each, Upload)) == pixels.nbytes
    assert 1 <= sum(each.target.nbytes for each in moved if isinstance(each, Download)) / result.nbytes < 1.01


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_nan_and_infinity_are_not_clamped_into_pixels(device, value, tmp_path):
    tensors = nearest_tensors(2)
    tensors["body.2.bias"][11] = value
    with pytest.raises(convolt.Error, match="NaN or infinity"):
        doubler(tmp_path, device, tensors=tensors).enlarge(noise((5, 7, 3)))


def test_one_pixel_that_overflows_at_f16_is_noticed(gpu, tmp_path):
    tensors, pixels = nearest_tensors(2), np.zeros((30, 300, 3), np.uint8)
    tensors["body.0.weight"][:, :, 1, 1] = 6e4  # three of them add up to more than the largest f16
    tensors["body.2.weight"][:] = uniform(12, 8, 3, 3) * 1e-6
    pixels[-1, -1] = 255
    model = doubler(tmp_path, gpu, "f16", tensors)
    result = model.enlarge(pixels).astype(int)
    assert model.precision == "f32"
    assert np.abs(result - doubler(tmp_path, "cpu", tensors=tensors).enlarge(pixels)).max() <= 1


def test_resizing_in_bands_gives_what_pillow_does():
    pixels = noise((700, 1700, 3))
    expected = Image.fromarray(pixels).resize((1601, 900), Image.Resampling.LANCZOS)
    np.testing.assert_array_equal(resize_pixels(pixels, 900, 1601, Image.Resampling.LANCZOS), expected)


def test_colour_and_alpha_are_joined_without_a_copy_only_if_they_lie_together():
    pixels = noise((4, 5, 5))
    assert np.shares_memory(Picture(pixels[..., :3], pixels[..., 3:4]).pixels(), pixels)
    for alpha in 3, 4:
        joined = Picture(pixels[..., :3], pixels[..., alpha : alpha + 1]).pixels()
        np.testing.assert_array_equal(joined, pixels[..., [0, 1, 2, alpha]])
