"""A stored tensor is read again long after loading, whatever has become of its file and of its name."""

import contextlib
import gc
import json
import os
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from safetensors.numpy import save, save_file
from support.gguf_writing import write_gguf

import convolt
from convolt.formats.weight_files import read_checkpoint

VALUES = np.arange(2**16, dtype=np.float32)


def write_ncnn(path, values):
    path.with_suffix(".param").write_text(f"7767517\n1 2\nPReLU a 1 1 x y 0={values.size}\n")
    values.tofile(path)


def write_shard(path, values):
    save_file({"a": values}, path)
    Path("a.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": path.name}}))


WRITERS = {
    "a.safetensors": lambda path, values: save_file({"a": values}, path),
    "padded.safetensors": lambda path, values: path.write_bytes(save({"a": values}) + bytes(5)),
    "a-1-of-1.safetensors": write_shard,
    "a.gguf": lambda path, values: write_gguf(path, "test", {"a": values}),
    "zip.pth": lambda path, values: torch.save({"a": torch.tensor(values)}, path),
    "legacy.pth": lambda path, values: torch.save(
        {"a": torch.tensor(values)}, path, _use_new_zipfile_serialization=False
    ),
    "ncnn.bin": write_ncnn,
}


@pytest.fixture(params=WRITERS)
def path(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    WRITERS[request.param](Path(request.param), VALUES)
    return Path(request.param)


def stored_in(path):
    checkpoint = read_checkpoint(path)
    return checkpoint.layers[0].weights[0] if checkpoint.layers else checkpoint.tensors["a"]


def replace(path):
    path.rename("old")
    WRITERS[path.name](path, -VALUES)
    Path("old").unlink()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows lets no open file be moved")
@pytest.mark.parametrize("change", [Path.unlink, replace, lambda path: os.chdir("..")])
def test_the_values_outlive_the_name(path, change):
    stored = stored_in(path)
    change(path)
    gc.collect()
    np.testing.assert_array_equal(stored.read(), VALUES, strict=True)


def test_a_read_keeps_no_array_and_maps_no_page(path):
    stored = stored_in(path)
    first = stored.read()
    assert not np.shares_memory(first, stored.read())
    if sys.platform == "linux":
        assert str(path.resolve()) not in {mapped.path for mapped in psutil.Process().memory_maps()}


def test_the_file_is_closed_with_its_last_tensor(path):
    def is_open():
        return str(path.resolve()) in {file.path for file in psutil.Process().open_files()}

    stored = stored_in(path)
    assert is_open()
    del stored
    assert not is_open()


def test_a_file_that_was_truncated_is_an_error(path):
    stored = stored_in(path)
    os.truncate(path, 1000)
    with pytest.raises(convolt.FileError, match=f"{path.name}.*'a'"):
        stored.read()


def test_a_file_that_was_overwritten_is_an_error_or_gives_other_values(path):
    stored = stored_in(path)
    path.write_bytes(bytes(path.stat().st_size))
    with contextlib.suppress(convolt.FileError):
        assert not stored.read().any()


def test_threads_may_read_at_once(path):
    stored = stored_in(path)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: np.array_equal(stored.read(), VALUES), range(40)))


@pytest.mark.parametrize(
    ("more", "start", "after"),
    [
        ({}, 0, b"\n"),
        ({}, 8, b""),
        ({"__metadata__": {"epoch": 3}}, 0, b""),
        ({"b": {"dtype": "Q4", "shape": [2], "data_offsets": [4, 5]}}, 0, b"\1"),
    ],
    ids=["trailing bytes", "a gap", "a number as metadata", "an unknown type"],
)
def test_whole_tensors_are_read_from_a_file_that_safetensors_refuses(tmp_path, more, start, after):
    header = json.dumps({"a": {"dtype": "BF16", "shape": [2], "data_offsets": [start, start + 4]}} | more)
    data = bytes(start) + struct.pack("<HH", 0x3FC0, 0xC000) + after
    (path := tmp_path / "a.safetensors").write_bytes(struct.pack("<Q", len(header)) + header.encode() + data)
    np.testing.assert_array_equal(stored_in(path).read(), np.float32([1.5, -2]), strict=True)
