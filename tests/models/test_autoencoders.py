import gc
import weakref

import gguf
import numpy as np
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_ldm_vae_checkpoint, convert_wan_vae_to_diffusers
from PIL import Image
from safetensors.numpy import save_file
from support import nmse, uniform
from support.autoencoders import (
    decoded,
    early_diffusers_sd,
    encoded,
    latents_for,
    original_sd,
    original_tiny,
    original_wan,
    seeded,
    state_of,
)
from support.memory import Watch

import convolt
from convolt.errors import FileError, UsageError
from convolt.formats.dtypes import F32
from convolt.graph.trace import TensorType
from convolt.runtime.compiled_function import Resident
from convolt.runtime.devices import open_device

LIMITS = {"f32": 1e-4, "f16": 1e-2}
CELL = {"wan2.1": 8, "wan2.2": 16, "sd": 8, "flux": 8, "wan-flat": 1, "taesd": 8, "taef1": 8}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("autoencoders")
    for kind in CELL:
        seeded(kind).save_pretrained(root / kind)
    return root


@pytest.fixture(autouse=True)
def no_fallback(caplog):
    yield
    assert not [record for record in caplog.get_records("call") if record.name.startswith("convolt")]


def frames_for(kind, count):
    return uniform(count, 2 * CELL[kind], 3 * CELL[kind], 3) / 2 + 0.5


def assert_decodes(model, kind, latents):
    expected = decoded(kind, latents) - 0.5
    assert expected.std() > 0.1 and (np.abs(expected) < 0.5).mean() > 0.7
    assert nmse(model.decode(latents) - 0.5, expected) ** 0.5 < LIMITS[model.precision]


def assert_encodes(model, kind, frames):
    expected = encoded(kind, frames)
    assert expected.std(axis=(-1, -2)).mean() > 0.05
    assert nmse(model.encode(frames), expected) ** 0.5 < LIMITS[model.precision]


@pytest.mark.slow("gpu-wan2.1")
@pytest.mark.parametrize("kind", ["wan2.1", "wan2.2", "sd", "taesd"])
def test_matches_diffusers(folders, device, kind):
    model = convolt.load(folders / kind, device, "f32")
    # By the fourth latent frame, all that a cache holds has passed through one before.
    assert_decodes(model, kind, latents_for(kind, 4 if "wan" in kind else 2))
    assert_encodes(model, kind, frames_for(kind, 13 if "wan" in kind else 2))


def test_matches_diffusers_at_f16_with_an_f16_cache(folders, device):
    kind = "wan2.2" if device == "cpu" else "wan-flat"
    model, latents = convolt.load(folders / kind, device, "f16"), latents_for(kind, 3)
    assert_decodes(model, kind, latents)
    *cache, _ = model._program(latents[:, :, :1], "decode", keep=True)
    *later, _ = model._program(latents[:, :, :1], "decode", *cache, keep=True)
    assert {(each.dtype, each.device) for each in cache + later} == {("f16", model.device)}


def test_the_form_without_quant_convs(folders):
    model = convolt.load(folders / "flux", "cpu")
    assert_decodes(model, "flux", latents_for("flux", 1))
    assert_encodes(model, "flux", frames_for("flux", 1))


@pytest.mark.slow(but="2-5")
@pytest.mark.parametrize(("steps", "frames"), [(1, 1), (2, 5), (3, 9), (9, 33)])
def test_wan_latents_of_8x8_give_frames_of_64x64(folders, steps, frames):
    model, latents = convolt.load(folders / "wan2.1", "cpu"), latents_for("wan2.1", steps, 8, 8)
    assert model.decode(latents).shape == (frames, 64, 64, 3)
    assert_decodes(model, "wan2.1", latents)


def test_the_planner_alone_gives_the_peak_for_33_frames_of_512x768(folders, device, monkeypatch):
    """Steps are planned one after the other, each with the cache that the one before leaves."""
    watch, program = (
        Watch(open_device(device), monkeypatch),
        convolt.load(folders / "wan2.1", device)._program,
    )
    cache, peaks = [], []
    for _ in range(4):
        plan = program.plan([TensorType((1, 16, 1, 64, 96), F32), "decode", *cache])
        *kept, frames = plan.placement.outputs
        cache = [Resident(view.shape, view.dtype) for view in kept]
        peaks.append(plan.footprint(sum(view.storage.nbytes for view in kept), keep=True).nbytes)
    assert frames.shape[-4:] == (4, 512, 768, 3) and watch.allocations == 0
    assert peaks[2] == peaks[3]  # and so for every later step, whose cache has the same shapes
    last_layer_unfolded = 4 * 512 * 768 * 8 * 27 * 4
    assert max(peaks) < last_layer_unfolded


def test_33_frames_need_no_more_device_memory_than_9(folders, device, monkeypatch):
    opened = open_device(device)
    allocate, alive, peak = opened.allocate, weakref.WeakKeyDictionary(), [0]

    def counted(nbytes):
        buffer = allocate(nbytes)
        alive[buffer] = nbytes
        peak[0] = max(peak[0], sum(alive.values()))
        return buffer

    def peak_for(steps):
        gc.collect()
        alive.clear()
        peak[0] = 0
        frames = convolt.load(folders / "wan2.1", device, "f32").decode(latents_for("wan2.1", steps))
        assert len(frames) == 4 * steps - 3
        return peak[0]

    # Its weights stay on the device and are shared, so that their bulk cannot hide growth in the rest.
    resident = convolt.load(folders / "wan2.1", device, "f32")
    resident.decode(latents_for("wan2.1", 3))
    monkeypatch.setattr(opened, "allocate", counted)
    assert 0 < peak_for(9) <= 1.1 * peak_for(3)


def write_gguf(path, tensors, folded=False):
    writer = gguf.GGUFWriter(path, "wan")
    for name, values in tensors.items():
        writer.add_tensor(
            name, values.reshape(-1, *values.shape[2:]) if folded and values.ndim == 5 else values
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def prefixed(prefix, tensors):
    others = {"model.diffusion_model.out.2.bias": uniform(4), "model_ema.decay": uniform(1)}
    return {prefix + name: values for name, values in tensors.items()} | others


FILES = {
    "wan2.1 original.safetensors": lambda path: save_file(original_wan("wan2.1"), path),
    "wan2.2 original.safetensors": lambda path: save_file(original_wan("wan2.2"), path),
    "wan2.1 original.pth": lambda path: torch.save(
        {name: torch.tensor(values) for name, values in original_wan("wan2.1").items()}, path
    ),
    "wan2.1 five-axes.gguf": lambda path: write_gguf(path, original_wan("wan2.1")),
    "wan2.2 folded.gguf": lambda path: write_gguf(path, original_wan("wan2.2"), folded=True),
    "sd original.safetensors": lambda path: save_file(prefixed("", original_sd()), path),
    "sd checkpoint.safetensors": lambda path: save_file(prefixed("first_stage_model.", original_sd()), path),
    "sd early-diffusers.safetensors": lambda path: save_file(early_diffusers_sd(), path),
    "sd original.gguf": lambda path: write_gguf(path, original_sd()),
}


@pytest.mark.parametrize("file", FILES)
def test_file_forms(tmp_path, file):
    kind, name = file.split()
    FILES[file](tmp_path / name)
    model = convolt.load(tmp_path / name, "cpu")
    assert model.name == {"wan2.1": "Wan 2.1 VAE", "wan2.2": "Wan 2.2 VAE"}.get(kind, "Stable Diffusion VAE")
    assert_decodes(model, kind, latents_for(kind, 2))
    assert_encodes(model, kind, frames_for(kind, 1 if kind == "sd" else 5))


@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
@pytest.mark.parametrize("half", ["encoder", "decoder"])
def test_each_of_taesds_own_files_does_its_half(tmp_path, half, suffix):
    path, tensors = tmp_path / f"taef1_{half}{suffix}", original_tiny("taef1", half)
    if suffix == ".pth":
        torch.save({name: torch.tensor(values) for name, values in tensors.items()}, path)
    else:
        save_file(tensors, path)
    model = convolt.load(path, "cpu")
    checks = [(assert_encodes, frames_for("taef1", 1)), (assert_decodes, latents_for("taef1", 1))]
    (works, given), (refuses, other) = checks if half == "encoder" else checks[::-1]
    works(model, "taef1", given)
    with pytest.raises(UsageError, match=f"holds only TAESD's {half}"):
        refuses(model, "taef1", other)


@pytest.mark.parametrize("prefix", ["", "taesd_"])
def test_taesds_halves_in_one_file(tmp_path, prefix):
    tensors = {
        f"{prefix}{half}.{name}": values
        for half in ("encoder", "decoder")
        for name, values in original_tiny("taesd", half).items()
    }
    save_file(tensors, tmp_path / "both.safetensors")
    model = convolt.load(tmp_path / "both.safetensors", "cpu")
    assert model.name == "TAESD"
    assert_decodes(model, "taesd", latents_for("taesd", 1) * 4)  # far enough out to be clamped
    assert_encodes(model, "taesd", frames_for("taesd", 1))


def test_variants_of_taesd_that_compute_otherwise_are_refused(tmp_path):
    seeded("taesd").save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"upsample_fn": "bilinear"}')
    with pytest.raises(FileError, match="upsample_fn"):
        convolt.load(tmp_path, "cpu")
    (tmp_path / "config.json").unlink()
    pooling = {"3.pool.0.weight": uniform(64, 16, 1, 1)}  # as in the one for FLUX.2
    save_file(original_tiny("taesd", "decoder") | pooling, tmp_path / "pooling.safetensors")
    with pytest.raises(FileError, match=r"3\.pool\.0\.weight"):
        convolt.load(tmp_path / "pooling.safetensors", "cpu")


def test_diffusers_reads_our_original_names_back():
    wan = convert_wan_vae_to_diffusers(original_wan("wan2.1"))
    sd = convert_ldm_vae_checkpoint(original_sd(), seeded("sd").config)
    for found, expected in (wan, state_of("wan2.1")), (sd, state_of("sd")):
        assert found.keys() == expected.keys()
        assert all(np.array_equal(found[name], expected[name]) for name in expected)


def test_a_pipeline_folder_gives_its_vae(tmp_path):
    seeded("flux").save_pretrained(tmp_path / "vae")
    (tmp_path / "model_index.json").write_text("{}")
    assert_decodes(convolt.load(tmp_path, "cpu"), "flux", latents_for("flux", 1))


@pytest.mark.parametrize(
    ("tensors", "name"),
    [
        (lambda: original_wan("wan2.1"), "decoder.upsamples.3.time_conv.weight"),
        (lambda: original_wan("wan2.2"), "encoder.middle.1.to_qkv.weight"),
        (lambda: state_of("taesd"), "decoder.layers.7.conv.2.weight"),
        (lambda: original_tiny("taesd", "encoder"), "6.weight"),
        (original_sd, "decoder.up.1.block.0.nin_shortcut.weight"),
    ],
)
def test_a_missing_or_wrong_tensor_is_named(tmp_path, tensors, name):
    state = tensors()
    for damaged in {k: v for k, v in state.items() if k != name}, state | {name: state[name][:, 1:].copy()}:
        save_file(damaged, tmp_path / "vae.safetensors")
        with pytest.raises(FileError, match=name):
            convolt.load(tmp_path / "vae.safetensors", "cpu")


def test_ragged_sizes_and_lengths_repeat_their_edges(folders):
    frames = uniform(3, 5, 11, 3) / 2 + 0.5
    whole = np.pad(frames, ((0, 2), (0, 3), (0, 5), (0, 0)), "edge")
    assert nmse(convolt.load(folders / "wan2.1", "cpu").encode(list(frames)), encoded("wan2.1", whole)) < 1e-8


def test_one_picture_is_taken_as_it_looks(folders):
    grey = np.arange(128, dtype=np.uint8).reshape(8, 16)
    alpha = np.where(grey < 64, 255, 0).astype(np.uint8)
    shown = np.where(grey < 64, grey / 255, 1)[None, ..., None].repeat(3, -1)
    model, picture = convolt.load(folders / "sd", "cpu"), Image.fromarray(np.dstack([grey, alpha]))
    assert nmse(model.encode(picture), encoded("sd", shown)) < 1e-8
    assert "conv" in model.explain(picture).lower()


def test_wrong_inputs(folders):
    model, latents = convolt.load(folders / "wan2.1", "cpu"), latents_for("wan2.1", 1)
    assert np.array_equal(model.decode(latents[0].astype(np.float64)), model.decode(latents))
    for wrong in latents[:, :4], latents[:, :, :0], latents.repeat(2, 0), latents[0, 0]:
        with pytest.raises(UsageError, match=r"\[1, 16, frames, height, width\]"):
            model.decode(wrong)
    with pytest.raises(UsageError, match="NaN"):
        model.decode(latents * np.nan)
    with pytest.raises(UsageError, match="floats"):
        model.decode("latents.npy")
    with pytest.raises(UsageError, match="8x8 and another 16x8"):
        model.encode([np.zeros((8, 8), np.uint8), np.zeros((8, 16), np.uint8)])
    with pytest.raises(UsageError, match="no frames"):
        model.encode([])
