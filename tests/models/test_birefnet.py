import re

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from support import nmse
from support.commands import run_command
from support.gguf_writing import write_gguf
from support.upscalers import CAT, COMPACT, cat_eye
from torch.nn.utils.fusion import fuse_conv_bn_weights

import convolt
from convolt.harness.networks.references.birefnet_oracle import seeded_birefnet

MAX_RELATIVE_ERROR = {"f32": 1e-4, "f16": 1e-2}
SMALL = {"embed_dim": 16, "depths": [2, 2, 3, 2], "num_heads": [1, 2, 4, 8], "dec_channels_inter": 8}


@pytest.fixture(scope="module")
def seeded(tmp_path_factory):
    reference, tensors = seeded_birefnet(**SMALL, window_size=7)
    path = tmp_path_factory.mktemp("birefnet") / "model.safetensors"
    save_file(tensors, path)
    return reference, tensors, path


def network_input(image, sides):
    values = torch.tensor(np.array(image.resize(sides, Image.Resampling.BILINEAR))) / 255
    values = (values - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    return values.permute(2, 0, 1)[None].contiguous()


def expected_alpha(reference, pixels, sides):
    """The original's own steps: squeeze, normalise, run, and resize the result to the picture."""
    image = Image.fromarray(pixels)
    with torch.no_grad():
        opacity = reference(network_input(image, sides))[0, 0].numpy()
    return np.asarray(Image.fromarray(opacity).resize(image.size)).clip(0, 1)


def photo(height=75, width=110):
    return (cat_eye(height, width) * 255).round().astype(np.uint8)


def assert_matches(model, reference, sides, limit=None, **options):
    expected = expected_alpha(reference, photo(), sides)
    assert expected.std() > 0.03
    result = model.matte(photo() / 255, **options)
    # About the mean, which would otherwise make up most of the norm.
    error = nmse(result[..., 3] - expected.mean(), expected - expected.mean()) ** 0.5
    assert error < (limit or MAX_RELATIVE_ERROR[model.precision])


def as_vision_cpp(path, tensors, size, layout="whcn", dtype=torch.float32):
    """What vision.cpp's converter makes of a checkpoint."""
    tensors = {name: tensor for name, tensor in tensors.items() if "position_index" not in name}
    convs = {"bn_in": "conv_in", "bn_out": "conv_out", "bn1": "conv1", "2": "1", "1": "0"}
    for norm in [name.removesuffix(".running_var") for name in tensors if name.endswith("running_var")]:
        keys = "running_mean", "running_var", "weight", "bias"
        mean, variance, gain, shift = (tensors.pop(f"{norm}.{key}") for key in keys)
        parent, _, last = norm.rpartition(".")
        if last == "bn":
            scale = gain / (variance + 1e-5).sqrt()
            tensors |= {f"{norm}.weight": scale, f"{norm}.bias": shift - mean * scale}
        else:
            del tensors[f"{norm}.num_batches_tracked"]
            weight, bias = (f"{parent}.{convs[last]}.{key}" for key in ("weight", "bias"))
            tensors[weight], tensors[bias] = fuse_conv_bn_weights(
                tensors[weight], tensors.get(bias), mean, variance, 1e-5, gain, shift
            )
    stored = {}
    for name, tensor in tensors.items():
        if tensor.ndim == 4 and (layout == "cwhn" or "patch_embed" in name):
            tensor = tensor.permute(0, 2, 3, 1)
        short = re.sub("atrous_|regular_|decoder_|(?<=offset)_conv|(?<=modulator)_conv", "", name)
        stored[short] = (tensor.to(dtype) if tensor.is_floating_point() else tensor).detach().numpy()
    return write_gguf(path, "birefnet", stored, layout, {"birefnet.image_size": size})


@pytest.mark.parametrize("size", [32, 160])
def test_safetensors_match_the_oracle(seeded, size):
    reference, _, path = seeded
    assert_matches(convolt.load(path, "cpu"), reference, (size, size), size=size)


def test_the_gpu_matches_the_oracle(gpu, seeded, tmp_path):
    reference, tensors, _ = seeded
    model = convolt.load(as_vision_cpp(tmp_path / "a.gguf", tensors, 64), gpu, "f32")
    assert_matches(model, reference, (64, 64))
    assert " 0 fallbacks" in model.explain(photo())


def test_the_full_networks_window_matches_from_a_compiled_checkpoint(tmp_path):
    reference, tensors = seeded_birefnet(**SMALL, window_size=12)
    torch.save({f"module._orig_mod.{name}": tensor for name, tensor in tensors.items()}, tmp_path / "a.pth")
    assert_matches(convolt.load(tmp_path, "cpu"), reference, (96, 96), size=96)


@pytest.mark.parametrize(
    ("layout", "dtype", "size", "sides"),
    [
        ("whcn", torch.float32, 64, (64, 64)),
        ("cwhn", torch.float32, -1, (128, 96)),
        ("whcn", torch.float16, 64, (64, 64)),
    ],
)
def test_vision_cpp_files_match_the_oracle(seeded, layout, dtype, size, sides, tmp_path):
    reference, tensors, _ = seeded
    model = convolt.load(as_vision_cpp(tmp_path / "a.gguf", tensors, size, layout, dtype), "cpu")
    assert_matches(model, reference, sides, MAX_RELATIVE_ERROR["f16" if dtype == torch.float16 else "f32"])


def test_colours_and_depth_are_kept_and_transparency_stays(seeded):
    model = convolt.load(seeded[2], "cpu")
    grey = photo()[..., 1].astype(np.uint16) * 257
    opaque = model.matte(grey, size=32)
    np.testing.assert_array_equal(opaque[..., 0], grey, strict=True)
    assert opaque.shape == (75, 110, 2)
    assert opaque[..., 1].min() > 0

    holed = np.dstack([photo(), np.full((75, 110), 255, np.uint8)])
    holed[:20, :, 3] = 0
    result = model.matte(holed, size=32)
    np.testing.assert_array_equal(result[..., :3], photo())
    assert not result[:20, :, 3].any()
    assert result[20:, :, 3].any()
    assert model.matte(photo(1, 1), size=32).shape == (1, 1, 4)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("decoder.decoder_block2.bn_in.running_var", None, "is missing"),
        ("bb.layers.1.blocks.1.attn.relative_position_bias_table", torch.zeros(9, 2), "has shape"),
        ("decoder.refiner.weight", torch.zeros(1), "has no place in BiRefNet"),
    ],
)
def test_a_wrong_tensor_is_named(seeded, name, value, message, tmp_path):
    tensors = {key: tensor for key, tensor in (seeded[1] | {name: value}).items() if tensor is not None}
    save_file(tensors, tmp_path / "a.safetensors")
    with pytest.raises(convolt.FileError, match=f"tensor '{name}' {message}"):
        convolt.load(tmp_path, "cpu")


def test_the_command_saves_a_cut_out_or_a_mask(seeded, tmp_path, monkeypatch, capsys):
    def run(*arguments):
        return run_command(capsys, "matte", str(CAT), "-b", "cpu", *arguments)

    reference, _, path = seeded
    monkeypatch.chdir(tmp_path)
    assert run("-m", path, "--size", 64)[:2] == (0, "cat-cutout.png\n")
    status, out, err = run("-m", path, "--size", 64, "--mask", "--profile")
    assert (status, out, "0 fallbacks" in err) == (0, "cat-mask.png\n", True)
    with Image.open(CAT) as cat, Image.open("cat-cutout.png") as cut, Image.open("cat-mask.png") as mask:
        assert cut.info["icc_profile"] == cat.info["icc_profile"]
        np.testing.assert_array_equal(cut, np.dstack([cat, mask]))
        expected = expected_alpha(reference, np.asarray(cat), (64, 64))
        np.testing.assert_allclose(mask, expected * 255, atol=0.51)

    for arguments, message in ((path, "--size", 100), "a multiple of 32"), ((COMPACT[2],), "cannot matte"):
        status, _, err = run("-m", *arguments)
        assert (status, message in err) == (2, True)


@pytest.mark.parametrize(("height", "width"), [(1792, 1792), (14, 512)])
def test_preprocessing_matches_the_models_own(seeded, height, width):
    checkerboard = np.indices((height, width)).sum(0)[..., None] % 2
    pixels = (checkerboard * np.random.default_rng(0).integers(128, 256, (height, width, 3))).astype(np.uint8)
    model = convolt.load(seeded[2], "cpu")
    result = convolt.compile(model._normalise, "cpu")(model._network_input(pixels, 1024))
    np.testing.assert_allclose(result, network_input(Image.fromarray(pixels), (1024, 1024)), atol=1e-5)
