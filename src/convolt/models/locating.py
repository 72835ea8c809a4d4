"""Finds the weight file on disk that a name on the hub, a folder or a file name stands for."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from convolt.errors import FileError, UsageError
from convolt.formats.weight_files import READERS
from convolt.models.candidates import PIPELINE_PART, weight_file_among
from convolt.models.hub.cache import Snapshot, own_copy
from convolt.models.hub.names import HubName, hub_name

_FILE_SUFFIXES = (*READERS, ".json", ".onnx", ".pt2", ".tar")


def locate(source: str | os.PathLike[str]) -> Path:
    """Returns the weight file of a source. An existing file or folder wins over a hub id of its name."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise UsageError(f"a model is a hub id, a folder or a file, not {source!r}")
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's raises for an unknown user)
    name = _name_on_the_hub(source, path)
    try:
        weights = _on_disk(path) or (name and (_on_this_machine(name) or _fetch(name)))
    except OSError as error:
        raise FileError(f"cannot read {error.filename or path}: {error.strerror}") from error
    if weights is None:
        raise FileError(f"cannot read {path}: there is no such file or folder")
    return weights


def is_on_this_machine(source: str) -> bool:
    """Says whether a model of the hub would load without the network."""
    name = hub_name(source)
    return bool(name and (_on_this_machine(name) or Snapshot(name).any_model()))


def _name_on_the_hub(source: str | os.PathLike[str], path: Path) -> HubName | None:
    """Reads a source as a name on the hub, unless it is a path, or more likely a mistyped one."""
    if not isinstance(source, str) or os.path.exists(path):  # noqa: PTH110 (Path's can raise)
        return None
    name = hub_name(source)
    if name is None or name.repository.lower().endswith(_FILE_SUFFIXES):
        return None
    return None if name.path and os.path.isdir(path.parent) else name  # noqa: PTH112


def _on_disk(path: Path) -> Path | None:
    if not os.path.exists(path):  # noqa: PTH110
        return None
    if not path.is_dir():
        return path
    files = [*path.iterdir(), *path.glob(f"{PIPELINE_PART}/*")]
    return path / weight_file_among([file.relative_to(path).as_posix() for file in files], path)


def _on_this_machine(name: HubName) -> Path | None:
    with suppress(FileError):  # a folder of copies that holds no model yet, or several
        if weights := _on_disk(own_copy(name)):
            return weights
    return Snapshot(name).whole_model()


def _fetch(name: HubName) -> Path:
    from convolt.models.hub.fetching import fetch  # late, as the hub's client takes 0.3 s to import

    return fetch(name)
