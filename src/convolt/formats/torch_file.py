"""Reads what `torch.save` writes, without PyTorch: a pickle that describes tensors, and their storages.

Since PyTorch 1.6 these are entries of a zip archive. Before, they followed one another in the file.
"""

from __future__ import annotations

import io
import math
import mmap
import re
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convolt.errors import FileError
from convolt.formats.checkpoint import Checkpoint, StoredTensor, check_entry, is_size
from convolt.formats.held_file import HeldFile
from convolt.formats.inert_pickle import Call, Reference, read_pickle
from convolt.formats.quantized import Quantized
from convolt.input_limits import EXPANSION, HEADER_BYTES, NAME_LENGTH, NESTING, TENSORS

_ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")

# Where training code keeps the network, beside its optimiser. Averaged weights are the better ones.
_NESTS = ("params_ema", "params", "state_dict", "model_state_dict", "model")

_READABLE = {"Double": "<f8", "Float": "<f4", "Half": "<f2", "BFloat16": "<u2"}
_READABLE |= {"Long": "<i8", "Int": "<i4", "Byte": "u1", "Bool": "?"}  # of index tables and masks
_ITEM_BYTES = {"Short": 2, "Char": 1, "Untyped": 1} | {
    kind: np.dtype(code).itemsize for kind, code in _READABLE.items()
}
_SMALL_FILE_BYTES = 2**20  # a smaller file may expand as far as one of this size


def is_torch_file(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(32)
    return start.startswith(_ZIP_MAGIC) or _LEGACY_MAGIC in start


def read_torch(path: Path) -> Checkpoint:
    if not is_torch_file(path):
        raise FileError(f"{path} is not a PyTorch file")
    try:
        file = HeldFile(path)
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            views, read_storage = (_open_zip if data[:4] == _ZIP_MAGIC else _open_legacy)(file, data)
            # Any number of tensors may share a storage, and each is read as a copy.
            _check_expansion(path, sum(view.nbytes for view in views), len(data))
    except FileError:
        raise
    except Exception as error:  # zipfile's errors are of many kinds
        raise FileError(f"{path} is damaged or cut short: its list of tensors cannot be read") from error
    read = partial(_read_tensor, path, read_storage)
    return Checkpoint(path, {view.name: StoredTensor(view.shape, partial(read, view)) for view in views})


class _Storage(NamedTuple):
    key: str
    kind: str  # "Float" for torch.FloatStorage
    length: int

    @property
    def nbytes(self) -> int:
        return self.length * _ITEM_BYTES.get(self.kind, 1)


class _View(NamedTuple):
    """Where a tensor lies in its storage. The offset and the strides count elements."""

    name: str
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return self.storage._replace(length=min(math.prod(self.shape), self.storage.length)).nbytes


_ReadStorage = Callable[[_Storage], bytes | memoryview]


def _check_expansion(path: Path, nbytes: int, file_bytes: int) -> None:
    EXPANSION.check(nbytes // max(file_bytes, _SMALL_FILE_BYTES), f"{path}, unpacked,")


def _open_zip(file: HeldFile, data: mmap.mmap) -> tuple[list[_View], _ReadStorage]:
    path = file.path
    if not zipfile.is_zipfile(file):
        raise FileError(f"{path} is cut short: it ends {_end_of_cut_zip(path, data)}")
    archive = zipfile.ZipFile(io.BufferedReader(file))  # which reads a large entry without a second copy
    entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
    if "data.pkl" not in entries:
        raise FileError(f"{path} is a zip archive, but not a PyTorch file")
    if "constants.pkl" in entries:
        raise FileError(f"{path} holds a TorchScript program; save the network's state_dict() instead")
    if any(
        entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in entries.values()
    ):
        raise FileError(f"{path} is compressed by a method other than deflate, as no PyTorch file is")
    HEADER_BYTES.check(entries["data.pkl"].file_size, path)
    _check_expansion(path, sum(entry.file_size for entry in entries.values()), len(data))

    def read(name: str) -> bytes:
        with archive.open(entries[name]) as entry:
            return entry.read(entries[name].file_size)  # without a size, it inflates more than is declared

    if "byteorder" in entries and read("byteorder") != b"little":
        raise FileError(f"{path} is big-endian; convolt reads only little-endian files")
    views = _views(path, read_pickle(io.BytesIO(read("data.pkl")), path))
    return views, lambda storage: read(f"data/{storage.key}")


def _end_of_cut_zip(path: Path, data: mmap.mmap) -> str:
    """Says at which tensor a truncated archive ends.

    Its directory, which was at the end, is lost. But the pickle comes first, and each entry bears its name.
    """
    data.seek(30 + int.from_bytes(data[26:28], "little") + int.from_bytes(data[28:30], "little"))
    views = _views(path, read_pickle(data, path))
    data.seek(0)
    keys = re.findall(rb"(?s)PK\x03\x04.{26}[^/]{1,255}/data/(\d+)", data)
    last = (view.name for view in views if not keys or view.storage.key == keys[-1].decode())
    return next((f"at tensor {name!r}" for name in last), "before its directory")


def _open_legacy(file: HeldFile, data: mmap.mmap) -> tuple[list[_View], _ReadStorage]:
    path = file.path
    for _ in ("magic number", "version", "facts about the machine"):
        read_pickle(data, path)
    references: list[Reference] = []
    views = _views(path, read_pickle(data, path, references))
    storages = {storage.key: storage for storage in map(_storage, references) if storage}
    keys = read_pickle(data, path)

    spans, position = {}, data.tell()
    for storage in (storages[key] for key in keys):
        start = position + 8  # after its length
        position = start + storage.length * _ITEM_BYTES[storage.kind]
        if position > len(data):
            break
        spans[storage.key] = start, position
    missing = {view.storage.key: view.name for view in reversed(views) if view.storage.key not in spans}
    if missing:
        first = next(missing[key] for key in keys if key in missing)
        raise FileError(f"{path} is cut short: it ends before tensor {first!r} does")

    def read_storage(storage: _Storage) -> memoryview:
        start, stop = spans[storage.key]
        return file.array(start, stop - start, np.uint8, "the tensor").data

    return views, read_storage


def _views(path: Path, saved: Any) -> list[_View]:
    seen = {id(saved)}
    while isinstance(saved, dict):
        inner = next((saved[key] for key in _NESTS if isinstance(saved.get(key), dict) and saved[key]), saved)
        if id(inner) in seen:
            break
        seen.add(id(saved := inner))
    if not isinstance(saved, dict):
        kind = saved.name if isinstance(saved, Call) else type(saved).__name__
        raise FileError(f"{path} holds no named tensors but a {kind!r:.80}; save a state_dict() instead")
    views = list(islice(_walk(path, saved, (), seen), TENSORS.most + 1))
    TENSORS.check(len(views), path)
    return views


def _walk(path: Path, values: dict[Any, Any], parents: tuple[str, ...], seen: set[int]) -> Iterator[_View]:
    NESTING.check(len(parents) + 1, path)
    for key, value in values.items():
        if isinstance(value, dict) and id(value) not in seen:
            seen.add(id(value))
            yield from _walk(path, value, (*parents, str(key)), seen)
        elif isinstance(value, Call) and value.name.startswith(("_rebuild_parameter", "_rebuild_tensor")):
            NAME_LENGTH.check(sum(map(len, parents)), path)  # before they are joined
            tensor = value.arguments[0] if value.name.startswith("_rebuild_parameter") else value
            yield _view(path, ".".join([*parents, str(key)]), tensor)


def _view(path: Path, name: str, tensor: Any) -> _View:
    check_entry(path, name)
    match tensor:
        case Call(_, [Reference() as reference, offset, list(shape), list(strides), *_]):
            check_entry(path, name, len(shape))
            storage = _storage(reference)
            if storage and len(shape) == len(strides) and all(map(is_size, (offset, *shape, *strides))):
                return _View(name, storage, offset, tuple(shape), tuple(strides))
    raise FileError(f"{path} is damaged: the description of tensor {name!r} is malformed")


def _storage(reference: Reference) -> _Storage | None:
    match reference.description:
        case ["storage", Call(kind), str(key), _, length] | [
            "storage",
            Call(kind),
            str(key),
            _,
            length,
            None,
        ]:
            if is_size(length):
                return _Storage(key, kind[:80].removesuffix("Storage"), length)
    return None


def _read_tensor(path: Path, read_storage: _ReadStorage, view: _View) -> NDArray[Any]:
    kind = view.storage.kind
    if kind not in _READABLE:
        raise FileError(f"{path}: tensor {view.name!r} has type {kind!r}, not one of {', '.join(_READABLE)}")
    try:
        stored = np.frombuffer(read_storage(view.storage), _READABLE[kind])
        if math.prod(view.shape) > stored.size:
            raise ValueError("it has more elements than its storage")
        strides = [stride * stored.itemsize for stride in view.strides]
        # This constructor checks the bounds.
        values: NDArray[Any] = np.ndarray(view.shape, stored.dtype, stored[view.offset :], 0, strides).copy()
    except Exception as error:  # zipfile's errors depend on the entry's compression
        raise FileError(f"{path} is damaged at tensor {view.name!r}: {error!s:.200}") from error
    if kind == "BFloat16":
        return Quantized(values.reshape(-1).view(np.uint8), "bf16", view.shape).dequantize()
    return values
