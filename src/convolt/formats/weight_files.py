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
from convolt.formats.shards import read_shards
from convolt.formats.torch_file import is_torch_file, read_torch

_SHARD_NUMBER = re.compile(r"-\d+-of-\d+(?=(\.\w+){1,2}$)")
_INDEX = re.compile(r"\.index(\.\w+)?\.json$")  # a variant such as "fp16" is named in the middle


READERS: dict[str, Callable[[Path], Checkpoint]] = {
    ".safetensors": read_safetensors,
    ".safetensor": read_safetensors,
    ".sft": read_safetensors,
    ".gguf": read_gguf_checkpoint,
    ".pth": read_torch,
    ".pt": read_torch,
    ".ckpt": read_torch,
    ".param": read_ncnn,
    ".bin": read_ncnn,  # PyTorch's files of this name are told by their first bytes
}


def is_index(name: str) -> bool:
    return _INDEX.search(name) is not None


def index_names(name: str) -> list[str]:
    """Lists the names that the index may have, if this is the name of a shard."""
    whole, is_shard = _SHARD_NUMBER.subn("", name)
    of_variant = re.sub(r"\.(\w+)(\.\w+)$", r"\2.index.\1.json", whole)
    return [index for index in (f"{whole}.index.json", of_variant) if is_shard and is_index(index)]


def whole_of(path: Path) -> Path:
    """Gives the index of shards if `path` is one of its shards, and otherwise `path` itself."""
    return next(filter(Path.exists, map(path.with_name, index_names(path.name))), path)


def read_checkpoint(path: Path) -> Checkpoint:
    path = whole_of(path)
    return _read(path, partial(read_shards, read_shard=_read) if is_index(path.name) else None)


def _read(path: Path, reader: Callable[[Path], Checkpoint] | None = None) -> Checkpoint:
    try:
        with path.open("rb") as file:
            start = file.read(64)
        if start.startswith(b"version https://git-lfs"):
            raise FileError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`")
        if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
            raise FileError(f"{path} is a web page, not the weights; download them with the page's own link")
        return (reader or _reader_for(path, start))(path)
    except OSError as error:
        raise FileError(f"cannot read {error.filename or path}: {error.strerror}") from error


def _reader_for(path: Path, start: bytes) -> Callable[[Path], Checkpoint]:
    """Goes by a file's first bytes, since people rename files, and by its suffix if those say nothing."""
    if start.startswith(b"GGUF"):
        return read_gguf_checkpoint
    if is_torch_file(path):
        return read_torch
    if start[8:10] == b'{"' and int.from_bytes(start[:8], "little") < path.stat().st_size:
        return read_safetensors
    if path.suffix.lower() not in READERS:
        raise FileError(f"{path} is not a weight file that convolt reads: safetensors, GGUF, PyTorch or ncnn")
    return READERS[path.suffix.lower()]
