"""Reads safetensors files, which hold the header's length, a JSON header, and then the tensors' bytes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convolt.errors import FileError
from convolt.formats.checkpoint import Checkpoint, StoredTensor, check_entry, is_size
from convolt.formats.held_file import HeldFile
from convolt.formats.json_file import parse_json
from convolt.input_limits import JSON_BYTES, TENSORS

_READABLE = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_READABLE |= {"I64": "int64", "I32": "int32", "U8": "uint8", "BOOL": "bool"}  # of index tables and masks
_ITEM_BYTES = {"F64": 8, "F32": 4, "F16": 2, "BF16": 2, "I64": 8, "I32": 4, "U8": 1, "BOOL": 1}


class _Entry(NamedTuple):
    name: str
    dtype: str
    shape: list[int]
    fetch: Callable[[], NDArray[Any]]  # gives the values in their stored type


def read_safetensors(path: Path) -> Checkpoint:
    from safetensors import SafetensorError, safe_open

    header_bytes = _header_length(path)
    try:
        file: Any = safe_open(path, "numpy", backend="pread")  # holds the file open, and maps none of it
    except SafetensorError:
        entries = _irregular_entries(HeldFile(path), header_bytes)
    else:
        entries = _entries(file, path)
    tensors = {}
    for entry in entries:
        check_entry(path, entry.name, len(entry.shape))
        tensors[entry.name] = StoredTensor(tuple(entry.shape), partial(_read_tensor, path, entry))
    return Checkpoint(path, tensors)


def _header_length(path: Path) -> int:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if not length or file.read(1) not in (b"{", b" "):
            raise FileError(f"{path} is not a safetensors file")
    JSON_BYTES.check(length, f"the header of {path}")
    if 8 + length > path.stat().st_size:
        raise FileError(f"{path} is cut short: it ends inside its header")
    return length


def _entries(file: Any, path: Path) -> Iterator[_Entry]:
    names = file.offset_keys()
    TENSORS.check(len(names), path)
    for name in names:
        stored = file.get_slice(name)
        yield _Entry(name, stored.get_dtype(), stored.get_shape(), partial(file.get_tensor, name))


def _irregular_entries(file: HeldFile, header_bytes: int) -> Iterator[_Entry]:
    """Lists the tensors of a file that the package refuses, or raises an error that names the damaged one.

    The package also refuses files whose tensors are all whole: those with padding between or after them, with
    metadata that is not text, or with a type that it does not know.
    """
    path, data_start = file.path, 8 + header_bytes
    try:
        header = parse_json(
            file.array(8, header_bytes, np.uint8, "its header").tobytes(), f"the header of {path}"
        )
    except ValueError:
        header = None
    if not isinstance(header, dict):
        raise FileError(f"{path} is not a safetensors file: its header is no JSON object")
    header.pop("__metadata__", None)
    TENSORS.check(len(header), path)
    claimed_bytes = 0
    for name, entry in header.items():
        check_entry(path, name)
        match entry:
            case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [start, stop]} if (
                all(map(is_size, (*shape, start, stop))) and start <= stop
            ):
                check_entry(path, name, len(shape))
            case _:
                raise FileError(f"{path} is damaged: the header entry of tensor {name!r} is malformed")
        count, subject = math.prod(shape), f"tensor {name!r}"
        if data_start + stop > file.size:
            raise FileError(f"{path} is cut short: it ends before {subject} does")
        if dtype in _READABLE and stop - start != count * _ITEM_BYTES[dtype]:
            raise FileError(f"{path} is damaged: the bytes of {subject} do not fit its shape")
        claimed_bytes += stop - start
        yield _Entry(
            name,
            dtype,
            shape,
            partial(file.array, data_start + start, count, _READABLE.get(dtype, np.void), subject),
        )
    if data_start + claimed_bytes > file.size:
        raise FileError(f"{path} is damaged: its tensors overlap")


def _read_tensor(path: Path, entry: _Entry) -> NDArray[Any]:
    from safetensors import SafetensorError

    name, dtype, shape, fetch = entry
    if dtype not in _READABLE:
        raise FileError(f"{path}: tensor {name!r} has type {dtype!r:.80}, not one of {', '.join(_READABLE)}")
    if dtype == "BF16":
        import ml_dtypes  # noqa: F401 (importing it teaches NumPy the type "bfloat16")
    try:
        values = fetch().reshape(shape)
    except (SafetensorError, ValueError) as error:
        raise FileError(f"{path}: cannot read tensor {name!r}: {error}") from error
    return values.astype(np.float32) if dtype == "BF16" else values
