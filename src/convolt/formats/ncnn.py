"""ncnn models: a .param text file with a layer on each line, and a .bin with their weights in that order."""

from __future__ import annotations

import io
import json
import math
from functools import partial
from pathlib import Path

import numpy as np

from convolt.errors import FileError
from convolt.formats.checkpoint import Checkpoint, Layer, StoredTensor
from convolt.formats.held_file import HeldFile
from convolt.input_limits import NAME_LENGTH, PARAM_BYTES

_MAGIC = "7767517"
_FIRST_ARRAY_KEY = -23300  # setting N, if an array, has the key -23300 - N and starts with its length
_TYPE_OF_TAG = {0: "<f4", 0x0002C056: "<f4", 0x01306B47: "<f2"}  # other tags mean 8-bit weights

# The .bin has no index, so one layer of an unknown kind would misplace all the weights after it.
_WEIGHTLESS = {
    "BinaryOp",
    "Clip",
    "Concat",
    "Eltwise",
    "HardSwish",
    "Mish",
    "Sigmoid",
    "Swish",
    "Input",
    "Interp",
    "PixelShuffle",
    "ReLU",
    "Reorg",
    "Split",
}


def read_ncnn(path: Path) -> Checkpoint:
    """Reads a model, given the path of either its .param or its .bin file."""
    param_path, bin_path = _partner(path, ".param"), _partner(path, ".bin")
    layers = _read_layers(param_path)
    for layer in layers:
        if layer.kind not in _WEIGHTLESS | {"Convolution", "PReLU"}:
            raise FileError(f"{param_path}: convolt does not run ncnn's {layer.kind!r} layers")
    stream = _WeightStream(bin_path)
    for layer in layers:
        if layer.kind == "Convolution":
            layer.weights.append(stream.tagged(layer, layer.integer(6)))
            if layer.integer(5):
                layer.weights.append(stream.take(layer, layer.integer(0)))
        elif layer.kind == "PReLU":
            layer.weights.append(stream.take(layer, layer.integer(0)))
    if stream.remaining:
        raise FileError(f"{bin_path} does not belong to {param_path}: {stream.remaining} bytes are left over")
    return Checkpoint(param_path, layers=layers)


def _partner(path: Path, suffix: str) -> Path:
    if path.suffix.lower() == suffix:
        return path
    for partner in path.with_suffix(suffix), path.with_suffix(suffix.upper()):
        if partner.exists():
            return partner
    raise FileError(f"{path} is read as an ncnn model, which needs {path.stem}{suffix} beside it")


def _read_layers(path: Path) -> list[Layer[StoredTensor]]:
    data = PARAM_BYTES.read_file(path)
    text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "replace").read().rstrip("\x1a")
    lines = [(number, line.split()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if len(lines) < 2 or lines[0][1] != [_MAGIC]:
        raise FileError(f"{path} is not an ncnn .param file, which starts with {_MAGIC} and a layer count")

    NAME_LENGTH.check(max(len(word) for _, words in lines for word in words[:2]), path)

    layers: list[Layer[StoredTensor]] = []
    number, words = lines[1]
    try:
        declared = int(words[0])
        for number, words in lines[2:]:  # noqa: B007 (the message below names the line)
            layers.append(_parse_layer(words))
    except ValueError as error:
        raise FileError(f"{path} is damaged or cut short at line {number}: {error!s:.200}") from error
    if len(layers) != declared:
        raise FileError(f"{path} is damaged or cut short: it declares {declared} layers, not {len(layers)}")
    return layers


def _parse_layer(words: list[str]) -> Layer[StoredTensor]:
    if len(words) < 4:
        raise ValueError("a layer has a kind, a name, and counts of its inputs and outputs")
    kind, name, input_count, output_count, *rest = words
    inputs, blobs = int(input_count), int(input_count) + int(output_count)
    if not 0 <= inputs < blobs <= len(rest):
        raise ValueError(f"it does not name {input_count} inputs and {output_count} outputs")
    settings = dict(map(_parse_setting, rest[blobs:]))
    return Layer(kind, name, tuple(rest[:inputs]), tuple(rest[inputs:blobs]), settings)


def _parse_setting(word: str) -> tuple[int, tuple[float, ...]]:
    key_text, _, values_text = word.partition("=")
    try:
        key, values = int(key_text), tuple(map(float, values_text.split(",")))
    except ValueError:
        raise ValueError(f"{word!r} is no setting") from None
    is_counted = key <= _FIRST_ARRAY_KEY
    if not all(map(math.isfinite, values)) or (is_counted and values[0] != len(values) - 1):
        raise ValueError(f"{word!r} is no setting")
    return (_FIRST_ARRAY_KEY - key, values[1:]) if is_counted else (key, values)


class _WeightStream:
    """Walks through a .bin file, and finds where each layer's weights lie."""

    def __init__(self, path: Path) -> None:
        self._path, self._file = path, HeldFile(path)
        self.remaining = self._file.size

    def take(self, layer: Layer[StoredTensor], count: int, dtype: str = "<f4") -> StoredTensor:
        padded_bytes = -(-count * np.dtype(dtype).itemsize // 4) * 4
        if not 0 < padded_bytes <= self.remaining:
            raise FileError(f"{self._path} is cut short or for another .param: it has no weights for {layer}")
        offset = self._file.size - self.remaining
        self.remaining -= padded_bytes
        return StoredTensor((count,), partial(self._file.array, offset, count, dtype, str(layer)))

    def tagged(self, layer: Layer[StoredTensor], count: int) -> StoredTensor:
        tag = int(np.asarray(self.take(layer, 1, "<u4").read())[0])
        if tag not in _TYPE_OF_TAG:
            raise FileError(f"{self._path} is 8-bit or for another .param: {layer} has no f32 or f16 weights")
        return self.take(layer, count, _TYPE_OF_TAG[tag])
