"""Reads a checkpoint that is split into shards, with a JSON index that says which holds each tensor."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from convolt.errors import FileError
from convolt.formats.checkpoint import Checkpoint, StoredTensor
from convolt.formats.json_file import read_json
from convolt.input_limits import NAME_LENGTH, TENSORS


def shard_names(index: Path) -> dict[str, str]:
    """Reads an index, and gives the name of the file that holds each tensor."""
    match read_json(index):
        case {"weight_map": dict(files)} if all(isinstance(name, str) for name in files.values()):
            TENSORS.check(len(files), index)
            NAME_LENGTH.check(max(map(len, [*files, *files.values()]), default=0), index)
            if all(map(_is_file_name, set(files.values()))):
                return files
    raise FileError(f"{index} is not an index of shards: it needs a weight_map of files in its folder")


def _is_file_name(name: str) -> bool:
    return name.isprintable() and name not in ("", "..") and Path(name).name == name


def read_shards(index: Path, read_shard: Callable[[Path], Checkpoint]) -> Checkpoint:
    return Checkpoint(index, _ShardedTensors(index, read_shard))


class _ShardedTensors(Mapping[str, StoredTensor]):
    """Opens a shard on first use, so a vision tower loads without its language model's shards."""

    def __init__(self, index: Path, read_shard: Callable[[Path], Checkpoint]) -> None:
        self._index, self._read_shard = index, read_shard
        self._files = shard_names(index)
        self._opened: dict[Path, Checkpoint] = {}

    def __getitem__(self, name: str) -> StoredTensor:
        path = self._index.with_name(self._files[name])
        if path not in self._opened:
            if not os.path.exists(path):  # noqa: PTH110 (Path's raises for too long a name)
                raise FileError(f"{path} is missing, and tensor {name!r} is in it")
            self._opened[path] = self._read_shard(path)
        if name not in self._opened[path].tensors:
            raise FileError(f"{path} lacks tensor {name!r}, which {self._index.name} puts there")
        return self._opened[path].tensors[name]

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)
