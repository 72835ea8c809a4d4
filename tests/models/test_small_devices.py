"""Models choose tiles that fit, and get over an overflow at f16."""

import re

import numpy as np
import pytest
from safetensors.numpy import save_file
from support import uniform
from support.memory import Watch
from support.upscalers import COMPACT, cat_eye, nearest_tensors

import convolt
from convolt.runtime.devices import open_device

MIB = 2**20


@pytest.fixture(scope="module")
def nearest(tmp_path_factory):
    path = tmp_path_factory.mktemp("nearest") / "nearest.safetensors"
    save_file(nearest_tensors(2), path)
    return path


def photo(height, width):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


def assert_doubles(model, pixels):
    """Returns how many tiles it took."""
    totals = set()
    result = model.upscale(pixels, progress=lambda done, total: totals.add(total))
    np.testing.assert_array_equal(result, pixels.repeat(2, 0).repeat(2, 1))
    return totals.pop()


@pytest.mark.slow("gpu")
def test_an_upscaler_takes_smaller_tiles_under_a_limit(nearest, device, monkeypatch):
    pixels, watch = photo(250, 200), Watch(open_device(device), monkeypatch)
    assert assert_doubles(convolt.load(nearest, device, max_memory="1M"), pixels) > 1
    assert watch.peak <= MIB
    assert assert_doubles(convolt.load(nearest, device), pixels) == 1


def test_smaller_tiles_give_real_weights_the_same_picture():
    pixels = cat_eye(150, 150)
    whole, tiled = (
        convolt.load(COMPACT[2], "cpu", max_memory=limit).upscale(pixels) for limit in (None, "20M")
    )
    assert 0 < np.abs(whole - tiled).max() < 1e-3


@pytest.mark.parametrize("obstacle", ["budget", "refusal", "cap"])
def test_an_upscaler_finds_its_tiles_with_no_limit_given(nearest, gpu, obstacle, monkeypatch, caplog):
    opened = open_device(gpu)
    watch = Watch(opened, monkeypatch, capacity=MIB if obstacle == "refusal" else None)
    if obstacle == "budget":
        monkeypatch.setattr(opened, "free_bytes", lambda: MIB - watch.nbytes)
    if obstacle == "cap":
        monkeypatch.setattr(opened, "max_buffer_bytes", MIB // 2)
    assert assert_doubles(convolt.load(nearest, gpu), photo(250, 200)) > 1
    (notice,) = caplog.messages  # and so no fallback
    assert "as larger ones do not fit" in notice


def test_ten_times_the_pixels_need_no_more_device_memory(nearest, monkeypatch):
    peaks, tiles = [], []
    for height, width in (256, 256), (1012, 632):
        watch = Watch(open_device("cpu"), monkeypatch)
        tiles.append(assert_doubles(convolt.load(nearest, "cpu", max_memory="700K"), photo(height, width)))
        peaks.append(watch.peak)
    assert peaks[1] <= peaks[0] <= 700 * 2**10
    assert 8 <= tiles[1] / tiles[0] <= 12


@pytest.mark.slow("gpu")
def test_when_no_tile_fits_the_error_comes_first_and_gives_the_bytes(nearest, device, monkeypatch):
    pixels, watch = photo(250, 200), Watch(open_device(device), monkeypatch)
    with pytest.raises(convolt.OutOfMemoryError, match=r"limit is 10\.0 KiB") as raised:
        convolt.load(nearest, device, max_memory="10K").upscale(pixels)
    with pytest.raises(convolt.OutOfMemoryError):
        convolt.load(nearest, device, max_memory="1M").upscale(pixels, tile=256)
    assert watch.allocations == 0
    needed = int(re.search(r"needs (\d+) bytes", str(raised.value))[1])
    assert_doubles(convolt.load(nearest, device, max_memory=needed), pixels)


def test_an_overflow_at_f16_is_rerun_at_f32(gpu, tmp_path, caplog):
    tensors = nearest_tensors(2)
    tensors["body.0.bias"][:] = 1e6  # past the largest f16
    tensors["body.2.weight"][:] = uniform(12, 8, 3, 3) * 1e-8
    save_file(tensors, tmp_path / "hot.safetensors")
    pixels, model = cat_eye(20, 20), convolt.load(tmp_path / "hot.safetensors", gpu, "f16")
    expected = convolt.load(tmp_path / "hot.safetensors", "cpu").upscale(pixels)
    np.testing.assert_allclose(model.upscale(pixels), expected, atol=1e-5)
    assert model.precision == "f32" and "overflowed at f16" in caplog.text
