"""Reads GGUF files. The `gguf` package's reader refuses a whole file for one q2_0, pq2_0 or ptq1_0 tensor.

A file is a header (counts, metadata, a table of tensors) and then, aligned, the tensors' bytes.
"""

from __future__ import annotations

import math
import mmap
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convolt.errors import FileError
from convolt.formats.dtypes import ALL, DType, dtype_named
from convolt.formats.held_file import HeldFile
from convolt.formats.quantized import Quantized
from convolt.input_limits import AXES, HEADER_BYTES, HEADER_VALUES, NAME_LENGTH, NESTING, TENSORS, Limit

if TYPE_CHECKING:
    from convolt.formats.checkpoint import Checkpoint

# Files may hold these too, although no op computes in them.
_STORAGE_TYPES = (
    DType("i8", 24, 1, 1, np.int8),
    DType("i16", 25, 1, 2, np.int16),
    DType("i64", 27, 1, 8, np.int64),
    DType("f64", 28, 1, 8, np.float64),
)
_TENSOR_TYPES = {dtype.gguf_id: dtype for dtype in (*ALL, *_STORAGE_TYPES)}
_Q2_0, _PQ2_0 = dtype_named("q2_0"), dtype_named("pq2_0")

# Metadata value types, the numbers as `struct` codes.
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9


@dataclass(frozen=True, eq=False, repr=False)
class GGUFFile:
    """A GGUF file's metadata, as Python numbers, strings and lists, and its tensors, in the file's order."""

    metadata: dict[str, Any]
    tensors: dict[str, NDArray[Any] | Quantized]

    def __repr__(self) -> str:
        return f"<GGUFFile: {len(self.metadata)} metadata keys, {len(self.tensors)} tensors>"


def read_gguf(path: str | os.PathLike[str]) -> GGUFFile:
    """Opens a GGUF file, giving its `metadata` and `tensors`.

    Tensors are read-only views of the memory-mapped file: NumPy arrays, or `Quantized`s for the types
    that NumPy lacks. Shapes are in NumPy's order, the reverse of ggml's.
    """
    with _errors_naming(path), HeldFile(Path(path)) as file:
        buffer = _mapped(file)
        metadata, entries, data_start = _read_header(buffer)
    data = np.frombuffer(buffer, np.uint8)[data_start:]
    return GGUFFile(
        metadata, {entry.name: _typed(entry, data[entry.offset : entry.end]) for entry in entries}
    )


def read_gguf_checkpoint(path: Path) -> Checkpoint:
    """Opens a GGUF file without keeping it mapped: each tensor is copied out of the file when it is read."""
    from convolt.formats.checkpoint import Checkpoint, StoredTensor  # `import convolt` does without it

    with _errors_naming(path), _mapped(file := HeldFile(path)) as buffer:
        metadata, entries, data_start = _read_header(buffer)

    def read(entry: _Entry) -> NDArray[Any] | Quantized:
        nbytes = entry.end - entry.offset
        offset = data_start + entry.offset if nbytes else 0  # an empty tensor's offset was never checked
        return _typed(entry, file.array(offset, nbytes, np.uint8, f"tensor {entry.name!r}"))

    tensors = {entry.name: StoredTensor(entry.shape, partial(read, entry)) for entry in entries}
    return Checkpoint(path, tensors, metadata=metadata, has_ggml_shapes=True)


def _mapped(file: HeldFile) -> mmap.mmap:
    if file.read(4) != b"GGUF":
        raise FileError("not a GGUF file: it does not start with the letters GGUF")
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


@contextmanager
def _errors_naming(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror or error}") from error
    except FileError as error:
        raise FileError(f"{path}: {error}") from None


@dataclass(frozen=True)
class _Entry:
    """A row of the table of tensors."""

    name: str
    shape: tuple[int, ...]
    dtype: DType
    offset: int  # from the start of the tensors' bytes

    @property
    def end(self) -> int:
        return self.offset + self.dtype.nbytes(math.prod(self.shape))


class _Header(NamedTuple):
    metadata: dict[str, Any]
    entries: list[_Entry]
    data_start: int  # where the tensors' bytes begin in the file


class _Cursor:
    """Reads the header in order, and checks each length before it is used."""

    def __init__(self, buffer: mmap.mmap, position: int) -> None:
        self.buffer = buffer
        self.position = position
        self.place = "the header"  # what is being read, for messages
        self._values = 0

    def damaged(self, problem: str) -> FileError:
        return FileError(f"damaged at {self.place}: {problem}")

    def take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        HEADER_BYTES.check(self.position, self.place)
        if self.position > len(self.buffer):
            raise FileError(f"cut short or damaged: {self.place} runs past the end of the file")
        return self.buffer[start : self.position]

    def unsigned(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def count(self, limit: Limit, size: int = 8) -> int:
        count = self.unsigned(size)
        limit.check(count, self.place)
        return count

    def string(self) -> str:
        return self.take(self.unsigned(8)).decode(errors="replace")

    def name(self) -> str:
        name = self.string()
        NAME_LENGTH.check(len(name), self.place)
        return name

    def values(self, kind: int, count: int, depth: int = 0) -> list[Any]:
        self._values += count
        HEADER_VALUES.check(self._values, self.place)
        if kind in _NUMBERS:
            layout = struct.Struct(f"<{count}{_NUMBERS[kind]}")
            return list(layout.unpack(self.take(layout.size)))
        if kind == _STRING:
            return [self.string() for _ in range(count)]
        if kind != _ARRAY:
            raise self.damaged(f"unknown value type {kind}")
        NESTING.check(depth + 1, self.place)
        return [self.values(self.unsigned(4), self.unsigned(8), depth + 1) for _ in range(count)]


def _read_header(buffer: mmap.mmap) -> _Header:
    cursor = _Cursor(buffer, position=4)
    _require_known_version(cursor.unsigned(4))
    tensor_count, key_count = cursor.count(TENSORS), cursor.count(HEADER_VALUES)
    metadata = _read_metadata(cursor, key_count)
    entries = _read_entries(cursor, tensor_count)

    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise FileError(f"general.alignment must be a power of two, not {alignment!r:.40}")
    data_start = _round_up(cursor.position, alignment)
    data_size = max(len(buffer) - data_start, 0)

    if _uses_old_q2_0(entries, data_size, alignment):
        entries = [replace(entry, dtype=_PQ2_0) if entry.dtype is _Q2_0 else entry for entry in entries]
    _check_placement(entries, data_size, alignment)
    return _Header(metadata, entries, data_start)


def _require_known_version(version: int) -> None:
    if version in (2 << 24, 3 << 24):
        raise FileError("this GGUF file is big-endian; convolt reads only little-endian files")
    if version not in (2, 3):
        raise FileError(f"this file is GGUF version {version}; convolt reads versions 2 and 3")


def _read_metadata(cursor: _Cursor, count: int) -> dict[str, Any]:
    metadata: dict[str, Any] = {}
    for index in range(count):
        cursor.place = f"metadata key {index + 1} of {count}"
        key = cursor.name()
        cursor.place = f"metadata key {key!r:.200}"
        if key in metadata:
            raise cursor.damaged("the key appears twice")
        [metadata[key]] = cursor.values(cursor.unsigned(4), 1)
    return metadata


def _read_entries(cursor: _Cursor, count: int) -> list[_Entry]:
    entries: dict[str, _Entry] = {}
    for index in range(count):
        cursor.place = f"tensor {index + 1} of {count}"
        name = cursor.name()
        cursor.place = f"tensor {name!r:.200}"
        if name in entries:
            raise cursor.damaged("the name appears twice")
        shape = tuple(cursor.unsigned(8) for _ in range(cursor.count(AXES, size=4)))[::-1]
        type_id, offset = cursor.unsigned(4), cursor.unsigned(8)
        dtype = _TENSOR_TYPES.get(type_id)
        if dtype is None:
            raise FileError(f"{cursor.place} has type id {type_id}, which convolt does not know")
        if math.prod(size or 1 for size in shape) >= 1 << 56:  # too much for NumPy, even beside a 0
            raise cursor.damaged(f"it claims the shape {shape}")
        if not dtype.fills_blocks(shape):
            raise cursor.damaged(f"the rows of shape {shape} are not whole {dtype} blocks")
        entries[name] = _Entry(name, shape, dtype, offset)
    return list(entries.values())


def _uses_old_q2_0(entries: list[_Entry], data_size: int, alignment: int) -> bool:
    """Older PrismML files give q2_0's id to the block now called pq2_0: 34 bytes for 128 values, not 36.

    Only the distance to the next tensor tells. Padding hides it for a small tensor, so the whole file
    decides, and q2_0 stands unless the evidence is all against it.
    """
    following = dict(pairwise(sorted({entry.offset for entry in entries})))

    def fits(entry: _Entry) -> bool:
        return following.get(entry.offset, data_size) in (entry.end, _round_up(entry.end, alignment))

    doubtful = [entry for entry in entries if entry.dtype is _Q2_0]
    if not all(_PQ2_0.fills_blocks(entry.shape) for entry in doubtful):
        return False
    verdicts = {(fits(replace(entry, dtype=_PQ2_0)), fits(entry)) for entry in doubtful}
    return (True, False) in verdicts and (False, True) not in verdicts


def _check_placement(entries: list[_Entry], data_size: int, alignment: int) -> None:
    stored = sorted((entry for entry in entries if entry.end > entry.offset), key=lambda entry: entry.offset)
    for entry in stored:
        if entry.offset % alignment:
            raise FileError(f"damaged: tensor {entry.name!r} is not aligned to {alignment} bytes")
        if entry.end > data_size:
            missing = max(other.end for other in stored) - data_size
            raise FileError(f"cut short at tensor {entry.name!r}: {missing} bytes are missing")
    for first, second in pairwise(stored):
        if first.end > second.offset:
            raise FileError(f"damaged: tensors {first.name!r} and {second.name!r} overlap")


def _typed(entry: _Entry, raw: NDArray[np.uint8]) -> NDArray[Any] | Quantized:
    if entry.dtype.numpy is None:
        return Quantized(raw, entry.dtype, entry.shape)
    return raw.view(entry.dtype.numpy).reshape(entry.shape)


def _round_up(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment
