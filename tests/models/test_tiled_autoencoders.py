"""An autoencoder that does not fit runs in tiles, and gives what diffusers gives for whole frames."""

import re
import shutil
import tempfile
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from support import nmse
from support.autoencoders import decoded, encoded, latents_for, quarter_limit, seeded, untiled_footprint
from support.memory import Watch
from support.upscalers import psnr

import convolt
from convolt.runtime.devices import open_device
from convolt.runtime.executable import Executable
from convolt.runtime.tiled import function

LIMITS = {"f32": 1e-4, "f16": 1e-2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("tiled")

    def saved(kind):
        if not (root / kind).exists():
            seeded(kind).save_pretrained(root / kind)
        return root / kind

    return saved


def uneven_latents(kind, steps, height, width):
    """Their brightness and contrast change across the picture, so no tile has the whole's statistics."""
    ramp = np.linspace(0, 1, height * width, dtype=np.float32).reshape(height, width)
    return latents_for(kind, steps, height, width) * (0.3 + ramp) + ramp


def problem(kind, method, *size):
    """Returns an input, and diffusers' result."""
    latents = uneven_latents(kind, *size)
    frames = decoded(kind, latents)
    return (latents, frames) if method == "decode" else (frames, encoded(kind, frames))


def assert_close(model, result, expected):
    assert nmse(result - expected.mean(), expected - expected.mean()) ** 0.5 < LIMITS[model.precision]


def least_memory(path, method, given, device="cpu", precision=None):
    with pytest.raises(convolt.OutOfMemoryError, match="limit is 1 bytes") as raised:
        getattr(convolt.load(path, device, precision, max_memory=1), method)(given)
    return int(re.search(r"needs (\d+) bytes", str(raised.value))[1])


@pytest.mark.slow("gpu-sd-f32")
@pytest.mark.parametrize(("kind", "precision"), [("sd-flat", "f32"), ("sd-flat", "f16"), ("sd", "f32")])
def test_a_quarter_of_the_working_memory_gives_the_same_picture(
    folder, device, kind, precision, monkeypatch, caplog
):
    """This is the cut-down twin of the test with published weights."""
    latents = uneven_latents(kind, 1, *((8, 8) if kind == "sd" else (24, 24)))
    untiled = convolt.load(folder(kind), device, precision)
    whole, limit = untiled.decode(latents), quarter_limit(untiled, latents)
    assert caplog.messages == []
    del untiled  # or its weights would be shared, and not counted
    watch = Watch(open_device(device), monkeypatch)
    tiled = convolt.load(folder(kind), device, precision, limit).decode(latents)
    assert psnr(tiled, whole) > 45 and 0 < watch.peak <= limit and watch.nbytes == 0
    (notice,) = caplog.messages  # and so no fallback
    assert "runs in tiles" in notice


@pytest.mark.slow("wan2.1")
@pytest.mark.parametrize("kind", ["sd", "taesd", "wan2.1", "wan2.2"])
@pytest.mark.parametrize("method", ["decode", "encode"])
def test_the_least_memory_that_the_error_names_gives_diffusers_result(folder, kind, method, monkeypatch):
    """By Wan's fourth latent frame, all that a cache holds has passed through one before."""
    given, expected = problem(kind, method, 4 if "wan" in kind else 2, 5, 7)
    watch = Watch(open_device("cpu"), monkeypatch)
    limit = least_memory(folder(kind), method, given)
    assert watch.allocations == 0
    model = convolt.load(folder(kind), "cpu", max_memory=limit)
    assert_close(model, getattr(model, method)(given), expected)
    assert watch.peak <= limit
    with pytest.raises(convolt.OutOfMemoryError):
        getattr(convolt.load(folder(kind), "cpu", max_memory=limit - 1), method)(given)


@pytest.mark.slow(but="wan-flat-f32-decode")
@pytest.mark.parametrize("method", ["decode", "encode"])
@pytest.mark.parametrize(("kind", "precision"), [("wan-flat", "f32"), ("wan-flat", "f16"), ("wan2.2", "f32")])
def test_a_clip_on_a_gpu(folder, gpu, kind, precision, method, monkeypatch, caplog):
    steps = 1 if (kind, method) == ("wan-flat", "encode") else 3  # diffusers encodes frames in fours only
    given, expected = problem(kind, method, steps, *((17, 20) if kind == "wan-flat" else (2, 3)))
    limit = least_memory(folder(kind), method, given, gpu, precision)
    watch, model = Watch(open_device(gpu), monkeypatch), convolt.load(folder(kind), gpu, precision, limit)
    assert_close(model, getattr(model, method)(given), expected)
    assert watch.peak <= limit and len(caplog.messages) == 1


@pytest.mark.parametrize(("height", "width"), [(1, 67), (67, 1), (2, 44)])
@pytest.mark.parametrize("kind", ["sd", "wan2.2"])
def test_thin_pictures(folder, kind, height, width):
    given, expected = problem(kind, "decode", 1, height, width)
    model = convolt.load(folder(kind), "cpu", max_memory=3 * least_memory(folder(kind), "decode", given))
    assert_close(model, model.decode(given), expected)


def test_a_picture_whose_keys_alone_are_over_the_limit(folder):
    given, expected = problem("sd-flat", "decode", 1, 61, 59)
    model = convolt.load(folder("sd-flat"), "cpu", max_memory=61 * 59 * 16 * 4 - 1)
    assert_close(model, model.decode(given), expected)


@pytest.mark.parametrize("kind", ["sd", "wan2.1"])
def test_the_least_memory_does_not_grow_with_the_picture(folder, kind):
    small, large = (least_memory(folder(kind), "decode", latents_for(kind, 1, n, n)) for n in (8, 256))
    assert large < 1.5 * small


@pytest.mark.parametrize("kind", ["sd", "taesd", "wan2.2"])
def test_tiles_add_little_arithmetic(folder, kind, monkeypatch, caplog):
    run, flops = Executable.run, []

    def counted(executable, *arguments):
        steps = [placed.step for placed in executable.placement.steps if placed.step.op.is_contraction]
        flops.extend(each.op.flops(each.output.shape, *(x.shape for x in each.inputs)) for each in steps)
        return run(executable, *arguments)

    monkeypatch.setattr(Executable, "run", counted)
    latents, untiled = latents_for(kind, 1, 12, 12), convolt.load(folder(kind), "cpu")
    untiled.decode(latents)
    whole = sum(flops)
    limit = untiled_footprint(untiled, latents).working // 2  # with no room for weights besides
    convolt.load(folder(kind), "cpu", max_memory=limit).decode(latents)
    assert "runs in tiles" in caplog.text and whole <= sum(flops) - whole < 1.2 * whole


@pytest.mark.slow
def test_the_host_holds_what_the_notice_says_however_long_the_clip(folder, caplog):
    model = convolt.load(folder("wan2.1"), "cpu", max_memory="2M")
    model.decode(latents_for("wan2.1", 2, 16, 16))
    stated = float(re.search(r"([\d.]+) MiB more on the host", caplog.text)[1]) * 2**20
    tracemalloc.start()
    try:
        for _ in model.decoded_frames(latents_for("wan2.1", 4, 16, 16), None):
            pass
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 0.9 * stated < peak < 1.5 * stated


def test_what_is_too_much_for_the_hosts_memory_goes_to_temporary_files(folder, tmp_path, monkeypatch, caplog):
    given, expected = problem("wan2.2", "decode", 2, 3, 4)
    monkeypatch.setattr(function, "_HOST_SHARE", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    model = convolt.load(folder("wan2.2"), "cpu", max_memory="1M")
    assert_close(model, model.decode(given), expected)
    assert "in temporary files" in caplog.text and not list(tmp_path.iterdir())
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1024))
    with pytest.raises(convolt.OutOfMemoryError, match=r"only 1\.0 KiB free; set TMPDIR"):
        model.decode(given)


@pytest.mark.parametrize("obstacle", ["budget", "refusal", "cap"])
def test_tiles_are_found_with_no_limit_given(folder, gpu, obstacle, monkeypatch, caplog):
    given, expected = problem("sd-flat", "decode", 1, 24, 24)
    opened, room = open_device(gpu), 2**18
    watch = Watch(opened, monkeypatch, capacity=room if obstacle == "refusal" else None)
    if obstacle == "budget":
        monkeypatch.setattr(opened, "free_bytes", lambda: room - watch.nbytes)
    if obstacle == "cap":
        monkeypatch.setattr(opened, "max_buffer_bytes", 2**15)
    model = convolt.load(folder("sd-flat"), gpu, "f32")
    assert_close(model, model.decode(given), expected)
    assert caplog.text.count("runs in tiles") == 1


@pytest.mark.slow
def test_an_overflow_in_tiles_goes_on_at_f32(gpu, tmp_path, caplog):
    network = type(seeded("sd-flat")).from_config(seeded("sd-flat").config).requires_grad_(False)
    network.load_state_dict(seeded("sd-flat").state_dict())
    network.decoder.up_blocks[0].resnets[0].conv1.weight *= 5e5  # past f16; the norm after it undoes that
    network.decoder.up_blocks[0].resnets[0].conv1.bias *= 5e5
    network.save_pretrained(tmp_path)
    given, expected = problem("sd-flat", "decode", 2, 24, 24)
    model = convolt.load(tmp_path, gpu, "f16", max_memory="70K")
    assert_close(model, model.decode(given), expected)
    assert model.precision == "f32" and caplog.text.count("overflowed at f16") == 1
    assert "runs in tiles" in caplog.messages[0]


def test_a_profile_takes_a_corner_that_fits(folder):
    model = convolt.load(folder("wan-flat"), "cpu", max_memory="500K")
    assert "conv3d" in str(model.profile_step("decode", latents_for("wan-flat", 2, 32, 32)))
