"""Stable Diffusion's published VAEs against diffusers, whole and in tiles."""

from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from PIL import Image
from support import nmse
from support.autoencoders import decoded, encoded, quarter_limit
from support.memory import Watch
from support.upscalers import CAT, psnr

import convolt
from convolt.runtime.devices import open_device

FT_MSE, SDXL = "stabilityai/sd-vae-ft-mse", "stabilityai/sdxl-vae"


def downloaded(name):
    hf_hub_download(name, "config.json")
    return Path(hf_hub_download(name, "diffusion_pytorch_model.safetensors"))


def photo(side):
    with Image.open(CAT) as image:
        square = image.convert("RGB").resize((side, side), Image.Resampling.LANCZOS, (75, 0, 375, 300))
    return np.asarray(square, np.float32)[None] / 255


@pytest.mark.slow(but="ft-mse-whole")
@pytest.mark.parametrize("limit", [None, "24M"], ids=["whole", "tiled"])
@pytest.mark.parametrize("name", [FT_MSE, SDXL])
def test_a_photo_goes_there_and_back_as_in_diffusers(name, limit, caplog):
    pixels, model = photo(96 if limit else 48), convolt.load(downloaded(name), "cpu", max_memory=limit)
    latents = model.encode(pixels)
    assert nmse(latents, encoded(name, pixels)) ** 0.5 < 1e-4
    again = model.decode(latents)
    assert psnr(again, decoded(name, latents)) > 80
    assert caplog.text.count("runs in tiles") == (2 if limit else 0)


@pytest.mark.slow
@pytest.mark.parametrize("limit", [None, "40M"], ids=["whole", "tiled"])
@pytest.mark.parametrize(("name", "final_precision"), [(FT_MSE, "f16"), (SDXL, "f32")])
def test_at_f16_only_sdxls_overflows_and_both_are_right(gpu, name, final_precision, limit, caplog):
    latents = encoded(name, photo(64 if name == SDXL else 32))  # a smaller one stays within f16
    model = convolt.load(downloaded(name), gpu, "f16", limit)
    assert psnr(model.decode(latents), decoded(name, latents)) > 55
    assert model.precision == final_precision and ("runs in tiles" in caplog.text) == bool(limit)


@pytest.mark.slow
def test_512x512_in_a_quarter_of_the_working_memory(monkeypatch, caplog):
    """The second limit has no room for all the weights either, so its tiles are smaller."""
    untiled = convolt.load(downloaded(FT_MSE), "cpu")
    latents = untiled.encode(photo(512))
    whole, quarter = untiled.decode(latents), quarter_limit(untiled, latents)
    assert psnr(whole, photo(512)) > 30 and caplog.messages == []
    del untiled
    for limit in quarter, 64 * 2**20:
        watch = Watch(open_device("cpu"), monkeypatch)
        tiled = convolt.load(downloaded(FT_MSE), "cpu", max_memory=limit).decode(latents)
        print(f"within {limit} bytes: {psnr(tiled, whole):.1f} dB")
        assert psnr(tiled, whole) > 45 and watch.peak <= limit
    assert caplog.text.count("runs in tiles") == 2
