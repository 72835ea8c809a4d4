"""Each weight format, as its own library writes it, read through `Weights`."""

import argparse
import contextlib
import json

import gguf
import numpy as np
import pytest
import torch
from huggingface_hub import save_torch_state_dict
from hypothesis import given, settings
from hypothesis import strategies as st
from support.gguf_writing import write_gguf

import convolt
from convolt.graph.tensor import node_of
from convolt.models.locating import locate
from convolt.models.weights import Weights

both_pickles = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


def state():
    base = torch.randn(6, 50, generator=torch.Generator().manual_seed(0))
    return {
        "plain": base,
        "view": base[1:5, 3::2].T,
        "parameter": torch.nn.Parameter(base * 2),
        "half": base.half(),
        "brain": base.bfloat16(),
        "scalar": torch.tensor(2.5),
        "double": base.double(),
    }


def saved(path, contents, zipped=True):
    torch.save(contents, path, _use_new_zipfile_serialization=zipped)
    return path


def assert_holds(weights, tensors):
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(weights.array(name, tensor.shape), tensor.detach().double().numpy())
    weights.require_all_used("the test")


def through_gguf(path, tensors, layout=None):
    return Weights.read(write_gguf(path, "test", tensors, layout))


@both_pickles
@pytest.mark.parametrize("name", ["a.pth", "a.PT", "a.ckpt", "pytorch_model.bin"])
def test_pytorch_files_give_their_tensors(tmp_path, zipped, name):
    saved(tmp_path / name, state(), zipped)
    assert_holds(Weights.read(locate(tmp_path)), state())


@both_pickles
@pytest.mark.parametrize("nest", ["params_ema", "params", "state_dict", "model"])
def test_the_network_is_found_in_a_training_checkpoint(tmp_path, zipped, nest):
    extras = {"step": torch.tensor(3), "best": np.float64(0.5), "options": argparse.Namespace(rate=[1])}
    worse = {"params": {"plain": torch.zeros(6, 50)}} if nest == "params_ema" else {}
    wrapped = {f"module.{name}": tensor for name, tensor in state().items()}
    *_, inner = Weights.read(saved(tmp_path / "a.pth", extras | worse | {nest: wrapped}, zipped)).unwrapped()
    assert_holds(inner, state())


@both_pickles
def test_no_function_that_a_pickle_names_is_called(tmp_path, zipped):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    assert_holds(Weights.read(saved(tmp_path / "a.pth", state() | {"extra": Touches()}, zipped)), state())
    assert not (tmp_path / "touched").exists()


@both_pickles
def test_a_pickled_module_is_refused(tmp_path, zipped):
    with pytest.raises(convolt.FileError, match="but a 'Linear'; save a state_dict"):
        Weights.read(saved(tmp_path / "a.pt", torch.nn.Linear(2, 2), zipped))


@both_pickles
def test_a_cut_pytorch_file_names_the_tensor(tmp_path, zipped):
    path = saved(tmp_path / "a.pth", {"a": torch.ones(9), "b": torch.ones(9000), "c": torch.ones(9)}, zipped)
    path.write_bytes(path.read_bytes()[:20000])
    with pytest.raises(convolt.FileError, match=r"cut short.*tensor 'b'"):
        Weights.read(path)


def test_changed_values_in_an_archive_name_the_tensor(tmp_path):
    path = saved(tmp_path / "a.pth", {"a": torch.full([9], 3.0)})
    path.write_bytes(path.read_bytes().replace(np.float32(3).tobytes() * 2, bytes(8), 1))
    with pytest.raises(convolt.FileError, match="damaged at tensor 'a'"):
        Weights.read(path).array("a", [9])


@settings(max_examples=200)
@given(st.booleans(), st.integers(0, 1200), st.integers(0, 255), st.booleans())
def test_a_damaged_pytorch_file_reads_or_raises_our_error(tmp_path, zipped, position, byte, cut):
    path = saved(tmp_path / "a.pth", state(), zipped)
    data = path.read_bytes()
    path.write_bytes(data[:position] + (b"" if cut else bytes([byte]) + data[position + 1 :]))
    with contextlib.suppress(convolt.FileError):
        weights = Weights.read(path)
        assert not cut
        assert weights.array("view", [24, 4]).shape == (24, 4)


@pytest.mark.parametrize("source", ["", "model.safetensors.index.json", "model-00002-of-00003.safetensors"])
def test_shards_load_by_folder_index_or_shard(tmp_path, source):
    tensors = {name: torch.randn(100) for name in "abc"}
    save_torch_state_dict(tensors, tmp_path, max_shard_size=400)
    assert_holds(Weights.read(locate(tmp_path / source)), tensors)


def test_only_the_shards_in_use_are_needed(tmp_path):
    save_torch_state_dict({name: torch.randn(100) for name in "ab"}, tmp_path, max_shard_size=400)
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    weights = Weights.read(locate(tmp_path))
    assert weights.array("a", [100]).any()
    with pytest.raises(convolt.FileError, match="is missing, and tensor 'b' is in it"):
        weights.array("b", [100])


def test_an_index_may_not_point_out_of_its_folder(tmp_path):
    (index := tmp_path / "a.index.json").write_text(json.dumps({"weight_map": {"a": "../a.safetensors"}}))
    with pytest.raises(convolt.FileError, match="files in its folder"):
        Weights.read(index)


def test_gguf_blocks_stay_packed_for_matrices_only(tmp_path):
    kind = gguf.GGMLQuantizationType.Q8_0
    blocks = gguf.quantize(np.random.default_rng(0).standard_normal((3, 64), np.float32), kind)
    weights = through_gguf(tmp_path / "a.gguf", {"a": (blocks, kind), "count": np.ones(2, np.int32)})
    assert weights.metadata.get("general.architecture", "") == "test"
    np.testing.assert_array_equal(node_of(weights.matrix("a", [3, 64])).op.data.read(), blocks.ravel())
    np.testing.assert_array_equal(weights.array("a", [3, 64]), gguf.dequantize(blocks, kind))
    with pytest.raises(convolt.FileError, match="tensor 'count' holds int32"):
        weights.array("count", [2])


@pytest.mark.parametrize(
    ("stored", "asked", "shape"),
    [
        ((4, 3, 3), [1, None, 3, 3], (1, 4, 3, 3)),
        ((1, 1, 1, 5), [None], (5,)),
        ((6, 3, 2, 2), [None, 2, 3, 2, 2], (3, 2, 3, 2, 2)),
        ((6, 3, 2, 2), [3, None, 3, 2, 2], (3, 2, 3, 2, 2)),
        ((3, 2, 3, 2, 2), [None] * 5, (3, 2, 3, 2, 2)),
        ((6, 3, 2, 2), [None, 4, 3, 2, 2], None),
        ((6, 3, 2, 2), [None] * 5, None),
    ],
)
def test_ggml_shapes_are_restored(tmp_path, stored, asked, shape):
    weights = through_gguf(tmp_path / "a.gguf", {"a": np.ones(stored, np.float32)})
    if shape:
        assert weights.array("a", asked).shape == shape
    else:
        with pytest.raises(convolt.FileError, match=r"tensor 'a' has shape \[6, 3, 2, 2\]"):
            weights.array("a", asked)


@pytest.mark.parametrize("layout", ["whcn", "cwhn"])
def test_channels_last_kernels_are_turned_back(tmp_path, layout):
    shapes = {"dense": (3, 3, 3, 3), "depthwise": (5, 1, 3, 3), "patch": (1, 4, 1, 1), "up": (4, 2, 2, 2)}
    kernels = {f"{name}.weight": torch.randn(shape) for name, shape in shapes.items()}
    axes = {"patch.weight": (0, 2, 3, 1)}
    if layout == "cwhn":
        axes |= {"dense.weight": (0, 2, 3, 1), "depthwise.weight": (2, 3, 1, 0)}
    stored = {name: kernel.permute(axes.get(name, (0, 1, 2, 3))).numpy() for name, kernel in kernels.items()}
    weights = through_gguf(tmp_path / "a.gguf", stored, layout)
    assert_holds(weights.with_pytorch_kernels(always=["patch"], never=["up"]), kernels)
