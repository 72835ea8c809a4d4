"""Finds a model in the hub client's cache, without the network and without the client's slow import."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from convolt.atomic import atomic_file
from convolt.caches import cache_folder
from convolt.errors import FileError
from convolt.formats.json_file import read_json
from convolt.formats.weight_files import index_names, is_index
from convolt.models.candidates import candidates, companions, weight_file_among
from convolt.models.hub.names import HubName

_FIRST_CHOICES = ("model.safetensors", "diffusion_pytorch_model.safetensors")
_RECORD_FORMAT = 1


def hub_cache() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def own_copy(name: HubName) -> Path:
    """Gives the place where a user who cannot reach the hub may put a model's file or folder."""
    return cache_folder("models") / str(name)


class Snapshot:
    """What the cache holds of one revision of a repository, in the layout that the client documents.

    The client keeps no note of a file that a listing or a mirror lacks. So a record of our own, beside the
    snapshot, lists the files of each name that was fetched whole, with the weight file first.
    """

    def __init__(self, name: HubName) -> None:
        root, commit = hub_cache() / f"{name.kind}s--{name.repository.replace('/', '--')}", name.revision
        with suppress(OSError, ValueError):
            commit = (root / "refs" / name.revision).read_text().strip()
        self._name = name
        self.folder = root / "snapshots" / commit
        self._absent = root / ".no_exist" / commit
        self._record = root / f".convolt-{commit}.json"

    def files(self) -> list[str]:
        return [path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*") if path.is_file()]

    def whole_model(self) -> Path | None:
        """Returns the weight file, if the cache is known to hold all that the hub would give."""
        recorded = self._recorded().get(self._name.path)
        if recorded and all((self.folder / file).is_file() for file in recorded):
            return self.folder / recorded[0]
        for weights in [self._name.path] if self._name.path else _FIRST_CHOICES:
            is_whole = (self.folder / weights).is_file() and not (is_index(weights) or index_names(weights))
            if is_whole and all(map(self._is_settled, companions(weights))):
                return self.folder / weights
        return None

    def any_model(self) -> Path | None:
        """Returns the weight file that another program has left, which may lack its JSON files."""
        with suppress(FileError):
            path = self.folder / weights_named(self._name, self.files())
            return path if path.is_file() else None
        return None

    def record(self, files: Sequence[str]) -> None:
        names = self._recorded() | {self._name.path: list(files)}
        with suppress(FileError), atomic_file(self._record) as file:  # without it, the hub is asked again
            file.write(json.dumps({"format": _RECORD_FORMAT, "names": names}).encode())

    def _recorded(self) -> dict[str, list[str]]:
        with suppress(FileError):
            match read_json(self._record):
                case {"format": version, "names": dict(names)} if version == _RECORD_FORMAT:
                    return {name: [*map(str, files)] for name, files in names.items() if type(files) is list}
        return {}

    def _is_settled(self, file: str) -> bool:
        return (self.folder / file).is_file() or (self._absent / file).is_file()


def weights_named(name: HubName, files: Sequence[str]) -> str:
    """Returns the path of the weight file that a name stands for, given the files of its repository."""
    if name.is_file:
        return name.path
    start = f"{name.path}/" if name.path else ""
    inside = [file.removeprefix(start) for file in files if file.startswith(start)]
    return start + weight_file_among(inside, name)


def cached_weights() -> Iterator[tuple[HubName, Path]]:
    """Yields the name and the place of each weight file that the cache holds from a main branch."""
    for root in sorted(hub_cache().glob("*s--*--*")):
        kind, _, repository = root.name.partition("s--")
        name = HubName(repository.replace("--", "/", 1), kind=kind)
        snapshot = Snapshot(name)
        for file in candidates(snapshot.files()):
            yield name._replace(path=file), snapshot.folder / file
