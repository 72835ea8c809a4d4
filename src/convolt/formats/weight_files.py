"""Chooses the reader for a weight file."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from convolt.errors import FileError
from convolt.formats.checkpoint import Checkpoint
from convolt.formats.gguf_file import read_gguf_checkpoint
from convolt.formats.ncnn import read_ncnn
from convolt.formats.safetensors import read_safetensors
from convolt.formats.shards import INDEX_SUFFIX, read_shards
from convolt.formats.torch_file import is_torch_file, read_torch

_SHARD_NUMBER = re.compile(r"-\d+-of-\d+(?=\.\w+$)")


def _read_bin(path: Path) -> Checkpoint:
    """Reads a .bin file, which is PyTorch's if transformers saved it, and otherwise ncnn's."""
    return read_torch(path) if is_torch_file(path) else read_ncnn(path)


READERS: dict[str, Callable[[Path], Checkpoint]] = {
    ".safetensors": read_safetensors,
    ".gguf": read_gguf_checkpoint,
    ".pth": read_torch,
    ".pt": read_torch,
    ".ckpt": read_torch,
    ".param": read_ncnn,
    ".bin": _read_bin,
}


def whole_of(path: Path) -> Path:
    """Gives the index of shards if `path` is one of its shards, and otherwise `path` itself."""
    index = path.with_name(_SHARD_NUMBER.sub("", path.name) + INDEX_SUFFIX)
    return index if _SHARD_NUMBER.search(path.name) and index.exists() else path


def read_checkpoint(path: Path) -> Checkpoint:
    path = whole_of(path)
    if path.name.endswith(INDEX_SUFFIX):
        return _read(path, partial(read_shards, read_shard=_read))
    return _read(path)


def _read(path: Path, reader: Callable[[Path], Checkpoint] | None = None) -> Checkpoint:
    reader = reader or READERS.get(path.suffix.lower())
    if reader is None:
        raise FileError(f"{path} is not a weight file that convolt reads: those end in {', '.join(READERS)}")
    try:
        with path.open("rb") as file:
            if file.read(64).startswith(b"version https://git-lfs"):
                raise FileError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`")
        return reader(path)
    except OSError as error:
        raise FileError(f"cannot read {error.filename or path}: {error.strerror}") from error
