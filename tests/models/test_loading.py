import contextlib
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save, save_file
from support import autoencoders
from support.upscalers import COMPACT, cat_eye, named_tensors, nearest_tensors, rrdb_layer_names, seeded_rrdb

import convolt


def refusal(source):
    with pytest.raises(convolt.FileError) as caught:
        convolt.load(source, "cpu")
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.fixture
def rrdb_tensors(tmp_path):
    return named_tensors(seeded_rrdb(tmp_path / "seeded.param"), rrdb_layer_names(1, 2, "basicsr"))


@pytest.fixture
def param(tmp_path):
    shutil.copy(COMPACT[2].with_suffix(".bin"), tmp_path / "x2.v3.bin")
    return shutil.copy(COMPACT[2], tmp_path / "x2.v3.param")


def test_importing_convolt_leaves_the_heavy_libraries_alone():
    code = "import sys, convolt.cli.main; print({'PIL', 'huggingface_hub', 'tifffile'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_an_ncnn_pair_loads_by_either_file_or_its_folder(param):
    (param.parent / "._x2.v3.param").write_bytes(b"\0\5\26\7")
    for source in param, str(param.with_suffix(".bin")), param.parent:
        assert convolt.load(source, "cpu").name == "SRVGG x2"


def test_the_default_precision_follows_the_matrix_units(device, param):
    info = next(info for info in convolt.devices() if info.name == device)
    assert convolt.load(param, device).precision == ("f16" if info.matrix_size else "f32")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_param_file_may_have_been_saved_on_windows(param, encoding):
    expected = convolt.load(param, "cpu").upscale(cat_eye(6, 6))
    param.write_text(param.read_text().replace("   ", "\t") + "\n \n", encoding, newline="\r\n")
    np.testing.assert_array_equal(convolt.load(param, "cpu").upscale(cat_eye(6, 6)), expected)


def test_the_averaged_copy_of_a_training_checkpoint_is_taken(tmp_path):
    tensors = {f"params.{name}": array for name, array in nearest_tensors(2).items()}
    tensors |= {f"params_ema.{name}": array for name, array in nearest_tensors(3).items()}
    save_file(tensors, tmp_path / "both.safetensors")
    assert convolt.load(tmp_path, "cpu").name == "SRVGG x3"


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: {"state_dict": {f"model.{name}": state[name] for name in state}},  # Lightning
        lambda state: {"state_dict": {f"generator.{name}": state[name] for name in state}},  # MMagic
        lambda state: {f"_orig_mod.module.{name}": state[name] for name in state},
        lambda state: {"netG": state, "netD": {"body.0.weight": torch.ones(1)}},
        lambda state: {"params-ema": state},
    ],
)
def test_a_network_is_found_in_the_wrappers_of_training_code(wrap, tmp_path):
    state = {name: torch.tensor(values) for name, values in nearest_tensors(3).items()}
    torch.save(wrap(state), tmp_path / "model_best.pth.tar")
    assert convolt.load(tmp_path, "cpu").name == "SRVGG x3"


@pytest.mark.parametrize(
    "name", ["ae.sft", "ae.safetensor", "ae.SAFETENSORS", "ae.pt", "ae.bin", "ae", "ae.1"]
)
def test_a_safetensors_file_loads_under_any_name(name, tmp_path):
    save_file(autoencoders.state_of("sd"), tmp_path / name)
    latents = autoencoders.latents_for("sd", 1)
    result = convolt.load(tmp_path if name == "ae.sft" else tmp_path / name, "cpu").decode(latents)
    np.testing.assert_allclose(result, autoencoders.decoded("sd", latents), atol=1e-4)


@pytest.mark.parametrize("name", ["x3.pkl", "x3.model", "x3.safetensors", "x3.pth.download"])
def test_a_pytorch_file_loads_under_any_name(name, tmp_path):
    torch.save({name: torch.tensor(values) for name, values in nearest_tensors(3).items()}, tmp_path / name)
    assert convolt.load(tmp_path / name, "cpu").name == "SRVGG x3"


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("body.0.rdb2.conv3.bias", None, "is missing"),
        ("conv_last.weight", np.zeros((1, 8, 3, 3), np.float32), "has shape [1, 8, 3, 3], not [3, 8, 3, 3]"),
        ("conv_hr.bias", np.zeros(8, np.int8), "has type 'I8'"),
        ("body.0.rdb1.conv1x1.weight", np.zeros((4, 8, 1, 1), np.float32), "has no place in RRDBNet"),
    ],
)
def test_a_wrong_tensor_is_named(rrdb_tensors, name, value, message, tmp_path):
    tensors = {key: array for key, array in (rrdb_tensors | {name: value}).items() if array is not None}
    save_file(tensors, tmp_path / "wrong.safetensors")
    assert f"tensor {name!r} {message}" in refusal(tmp_path / "wrong.safetensors")


def test_an_unknown_network_is_refused_by_name(tmp_path):
    save_file({"encoder.layer.0.weight": np.zeros(3, np.float32)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    assert "unknown network (model type 'bert', 1 tensors, such as 'encoder.layer.0.weight')" in refusal(
        tmp_path
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.safetensors", save(nearest_tensors(2))[:-1], "ends before tensor 'body.2.weight' does"),
        ("a.safetensors", save(nearest_tensors(2))[:40], "ends inside its header"),
        ("a.safetensors", b"", "not a safetensors file"),
        ("a.safetensors", b"<!DOCTYPE html><html>Sign in</html>", "is a web page"),
        ("a.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.txt", b"notes", "not a weight file that convolt reads"),
        ("a.bin", b"PK", "needs a.param beside it"),
        ("a.param", b"7767517\n", "needs a.bin beside it"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_file_is_explained(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert message in refusal(tmp_path / name)


@pytest.mark.parametrize(
    ("suffix", "change", "message"),
    [
        (".bin", lambda data: data[:-1], "no weights for layer 'Conv_34'"),
        (".bin", lambda data: data + bytes(8), "8 bytes are left over"),
        (".bin", lambda data: b"\x38\x4b\x0d\0" + data[4:], "layer 'Conv_0' (Convolution) has no f32 or f16"),
        (".param", lambda data: data[: data.rindex(b"Interp")], "declares 41 layers, not 40"),
        (".param", lambda data: data[:-14], "line 43"),
        (".param", lambda data: data[1:], "not an ncnn .param file"),
        (".param", lambda data: data.replace(b"PixelShuffle", b"Deconvolution"), "ncnn's 'Deconvolution'"),
        (".param", lambda data: data.replace(b"106 0=4", b"106 0=4 1=1"), "setting 1 is not supported"),
        (".param", lambda data: data.replace(b"4=1", b"4=0"), "'Conv_0' (Convolution): it changes the"),
        (".param", lambda data: data.replace(b"5.000000e-01", b"0.625"), "it is no upscaler"),
    ],
)
def test_a_wrong_ncnn_pair_is_explained(param, suffix, change, message):
    path = param.with_suffix(suffix)
    path.write_bytes(change(path.read_bytes()))
    assert message in refusal(param)


@pytest.mark.parametrize("source", ["models/x4.param", "./no/folder", "x4plus", "weights/x4.pth"])
def test_a_missing_file_is_not_taken_for_a_hub_id(source):
    assert "no such file or folder" in refusal(source)


def test_a_folder_must_hold_one_model(param, tmp_path):
    save_file(nearest_tensors(2), tmp_path / "other.safetensors")
    assert "name one of other.safetensors, x2.v3.param" in refusal(tmp_path)
    (tmp_path / "empty").mkdir()
    assert "holds no weight file" in refusal(tmp_path / "empty")


@settings(max_examples=150)
@given(
    st.sampled_from([".param", ".safetensors"]),
    st.integers(0, 10**6),
    st.sampled_from(b'0129-=., \n"[}e\xff'),
)
def test_one_changed_byte_loads_or_raises_our_error(tmp_path, suffix, position, byte):
    param = seeded_rrdb(tmp_path / "fuzzed.param", upsamplers=1)
    data = bytearray(param.read_bytes() if suffix == ".param" else save(nearest_tensors(2)))
    data[position % (len(data) if suffix == ".param" else 400)] = byte
    param.with_suffix(suffix).write_bytes(data)
    with contextlib.suppress(convolt.FileError):
        assert convolt.load(param.with_suffix(suffix), "cpu").upscale(cat_eye(2, 2)).shape == (4, 4, 3)
