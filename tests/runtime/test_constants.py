"""A weight is held once on the host, and not at all once a device has it and its file can give it again."""

import gc
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from support import uniform
from support.upscalers import COMPACT, cat_eye

import convolt
from convolt import ops
from convolt.graph import host_bytes

MIB = 2**20


@contextmanager
def traced_memory():
    """Gives a function that returns the bytes held, and their peak. A driver's own are not counted."""
    tracemalloc.start()
    try:
        yield lambda: (gc.collect(), tracemalloc.get_traced_memory())[1]
    finally:
        tracemalloc.stop()


def repeated(layer):
    def function(x):
        for _ in range(12):
            x = ops.tanh(layer(x))
        return x

    return function


@pytest.mark.parametrize("use", ["linear", "transposed", "convolution"])
def test_a_weight_used_12_times_at_3_shapes_adds_under_two_and_a_half_copies(use):
    weight = np.full((4096, 4096), 2**-12, np.float32)
    layer = {
        "linear": lambda x: ops.linear(x, weight),
        "transposed": lambda x: x @ weight.T,
        "convolution": lambda x: ops.conv1d(x.transpose(0, 1), weight[..., None]).transpose(0, 1),
    }[use]
    program = convolt.compile(repeated(layer), "cpu")
    with traced_memory() as memory:
        for rows in 1, 2, 3:
            program(uniform(rows, 4096))
        held, peak = memory()
    assert held < 1.1 * weight.nbytes and peak < 2.5 * weight.nbytes


def test_a_new_shape_copies_no_weight(device):
    weight = uniform(1024, 1024)
    program = convolt.compile(lambda x: ops.linear(x, weight), device)
    program(uniform(1, 1024))
    with traced_memory() as memory:
        program(uniform(2, 1024))
        assert memory()[1] < weight.nbytes / 2


def test_an_array_that_changes_after_tracing_changes_only_shapes_that_are_traced_later(device):
    weight = np.ones(20_000, np.float32)
    program = convolt.compile(lambda x: x * weight, device)
    assert program(np.ones((1, 1), np.float32)).max() == 1
    weight[-1] = 2
    assert program(np.ones((1, 1), np.float32)).max() == 1
    assert program(np.ones((2, 1), np.float32)).max() == 2
    assert program(np.ones((1, 1), np.float32)).max() == 1


def test_a_function_may_reuse_one_array_for_several_weights(device):
    buffer = np.empty((8, 8), np.float32)

    def function(x):
        for value in 1, 2, 3:
            buffer[...] = value * np.eye(8)
            # A later shape needs the same bytes in another form, and so has to read them.
            x = ops.linear(x, buffer) if x.ndim == 2 else ops.conv1d(x, buffer[..., None])
        return x

    program = convolt.compile(function, device)
    for x in uniform(4, 8), uniform(1, 8, 5):
        np.testing.assert_allclose(program(x), 6 * x, rtol=1e-6)


def srvgg(width=192, layers=4):
    sizes = [3, *[width] * layers, 12]
    tensors = {}
    for index in range(layers + 1):
        outputs, inputs = sizes[index + 1], sizes[index]
        tensors[f"body.{2 * index}.weight"] = uniform(outputs, inputs, 3, 3, seed=index) / (3 * inputs)
        tensors[f"body.{2 * index}.bias"] = uniform(outputs, seed=index) / 10
        tensors |= {f"body.{2 * index + 1}.weight": uniform(outputs)} if index < layers else {}
    return tensors


def written(kind, folder):
    """A model or a saved program of a few MiB, and how to call it."""
    if kind == "ncnn":
        return COMPACT[2], lambda model: model.upscale(cat_eye(4, 4))
    path = folder / f"model.{kind}"
    if kind == "gguf":
        weight = uniform(1024, 1024)
        convolt.compile(lambda x: ops.linear(x, weight), "cpu").save(path, uniform(1, 1024))
        return path, lambda program: program(uniform(1, 1024))
    if kind == "pth":
        torch.save({name: torch.from_numpy(each) for name, each in srvgg().items()}, path)
    else:
        save_file(srvgg(), path)
    return path, lambda model: model.upscale(cat_eye(4, 4))


@pytest.mark.parametrize("kind", ["safetensors", "pth", "ncnn", "gguf"])
def test_a_model_on_a_gpu_keeps_no_copy_on_the_host(gpu, kind, tmp_path):
    path, call = written(kind, tmp_path)
    expected = call(convolt.load(path, gpu, "f32"))  # also imports and compiles
    with traced_memory() as memory:
        model = convolt.load(path, gpu, "f32")
        loaded = memory()[0]
        np.testing.assert_array_equal(call(model), expected)
        assert loaded > MIB and memory()[0] < loaded / 2.5


def test_weights_are_read_again_from_a_deleted_file_and_never_from_an_overwritten_one(tmp_path, gpu):
    path = tmp_path / "program.gguf"
    weight = uniform(64, 32, 2)
    program = convolt.compile(
        lambda x: ops.linear(x, weight.reshape(64, 64)) if x.ndim == 2 else ops.conv1d(x, weight)
    )
    row, image = uniform(1, 64), uniform(1, 32, 3)
    expected = program(row), program(image)
    program.save(path)

    overwritten = convolt.load(path, gpu)
    overwritten(image)
    content = path.read_bytes()
    path.write_bytes(content[:-4096] + bytes(4096))
    with pytest.raises(convolt.FileError, match=r"program\.gguf was overwritten after it was loaded"):
        overwritten(row)

    path.write_bytes(content)
    deleted = convolt.load(path, gpu)
    deleted(image)
    path.unlink()
    np.testing.assert_allclose(deleted(row), expected[0], atol=1e-5)


def test_a_models_weights_are_hashed_once_for_all_shapes(tmp_path, monkeypatch):
    save_file(srvgg(width=16), tmp_path / "model.safetensors")
    model = convolt.load(tmp_path / "model.safetensors", "cpu")
    model.upscale(cat_eye(4, 4))
    hashed, fingerprint = [], host_bytes._fingerprint
    monkeypatch.setattr(
        host_bytes, "_fingerprint", lambda data: hashed.append(data.nbytes) or fingerprint(data)
    )
    model.upscale(cat_eye(4, 5))
    assert sum(hashed) < 16 * 16 * 9 * 4
