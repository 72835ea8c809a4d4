"""Going on at f32 after an overflow at f16, under a memory limit and among threads."""

import re

import numpy as np
import pytest
from safetensors.numpy import save_file
from support import uniform
from support.autoencoders import latents_for, seeded
from support.upscalers import cat_eye, nearest_tensors

import convolt
from convolt.runtime.compiled_function import CompiledFunction


@pytest.fixture
def overflowing(monkeypatch):
    """Every result at f16 is infinite, and `meanwhile` runs before the first is returned."""
    call, meanwhile = CompiledFunction.__call__, []

    def hot(program, *arguments, keep=False):
        result = call(program, *arguments, keep=keep)
        if program.precision == "f32" or keep:
            return result
        while meanwhile:
            meanwhile.pop()()
        return np.full_like(result[-1] if isinstance(result, tuple) else result, np.inf)

    monkeypatch.setattr(CompiledFunction, "__call__", hot)
    return meanwhile


def test_a_run_that_overflows_while_another_moves_the_model_to_f32(overflowing, tmp_path, caplog):
    save_file(nearest_tensors(2), tmp_path / "nearest.safetensors")
    model, pixels = convolt.load(tmp_path / "nearest.safetensors", "cpu", "f16"), cat_eye(8, 8)
    overflowing.append(lambda: model.upscale(pixels))
    np.testing.assert_allclose(model.upscale(pixels), pixels.repeat(2, 0).repeat(2, 1), atol=1e-5)
    assert caplog.text.count("overflowed at f16") == 1


def test_an_upscaler_takes_smaller_tiles_for_f32(gpu, tmp_path):
    tensors, path, pixels = nearest_tensors(2), tmp_path / "hot.safetensors", cat_eye(80, 80)
    tensors["body.0.bias"][:] = 1e6  # past the largest f16
    tensors["body.2.weight"][:] = uniform(12, 8, 3, 3) * 1e-8
    save_file(tensors, path)
    with pytest.raises(convolt.OutOfMemoryError) as raised:
        convolt.load(path, gpu, "f16", max_memory=1).upscale(pixels, tile=80)
    limit = int(re.search(r"needs (\d+) bytes", str(raised.value))[1])
    model, totals = convolt.load(path, gpu, "f16", limit), []
    result = model.upscale(pixels, progress=lambda done, total: totals.append(total))
    np.testing.assert_allclose(result, convolt.load(path, "cpu").upscale(pixels), atol=1e-5)
    assert totals[0] == 1 < totals[-1]


def test_an_autoencoder_takes_tiles_for_f32(overflowing, tmp_path):
    """The CPU needs as much at either precision, so the limit falls as the run overflows."""
    seeded("sd").save_pretrained(tmp_path)
    latents, model = latents_for("sd", 2, 2, 44), convolt.load(tmp_path, "cpu", "f16")
    workspace = model._program.workspace

    def tighten():
        (recorded,) = workspace._recorded.values()
        workspace.limit = int(0.9 * recorded.footprint.nbytes)

    overflowing.append(tighten)
    result = model.decode(latents)
    np.testing.assert_array_equal(
        result, convolt.load(tmp_path, "cpu", "f32", workspace.limit).decode(latents)
    )
