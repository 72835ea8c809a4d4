"""Downloads a model's files from the hub, or from the mirror that HF_ENDPOINT names."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path, PurePosixPath

from huggingface_hub import HfApi, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

from convolt.errors import FileError
from convolt.formats.weight_files import index_names, is_index
from convolt.models.candidates import PIPELINE_PART, candidates, companions, listed, needed_shards
from convolt.models.defaults import DEFAULTS
from convolt.models.hub.cache import Snapshot, own_copy, weights_named
from convolt.models.hub.names import HubName, is_plain_path
from convolt.notices import notices

_LISTING_SECONDS = 10
_ANNOUNCED_BYTES = 10**6


def fetch(name: HubName) -> Path:
    """Brings a model into the cache, and returns its weight file."""
    try:
        return _Repository(name).fetch_model()
    except FileError:
        raise
    except Exception as error:  # the client's HTTP library, and so its errors, change between versions
        if weights := Snapshot(name).any_model():
            notices.warning("convolt: cannot ask the hub whether %s is whole; taking what is cached", name)
            return weights
        raise FileError(_explained(name, error)) from error


class _Repository:
    def __init__(self, name: HubName) -> None:
        self._name = name
        self._listing = self._list()

    def fetch_model(self) -> Path:
        weights = self._weights()
        beside = list(filter(self._has, companions(weights)))
        for file in beside:
            self._download(file)
        path = self._download(weights)
        for shard in needed_shards(path) if is_index(weights) else ():
            beside.append(str(PurePosixPath(weights).with_name(shard)))
            self._download(beside[-1])
        Snapshot(self._name).record([weights, *beside])
        return path

    def _weights(self) -> str:
        name = self._name
        if self._listing is not None and not name.is_file:
            return weights_named(name, self._listing)
        wanted = [*index_names(name.path), name.path] if name.is_file else _usual_files(name.path)
        if found := next(filter(self._has, wanted), None):
            return found
        if self._listing is None:
            advice = "" if name.is_file else f"; if it has weights under another name, give {name}/FILE"
            raise FileError(f"{name} is not on this machine, and the hub does not show it{advice}")
        others = listed(candidates(self._listing)) or "no weight file"
        raise FileError(f"{name._replace(path='')} has no {name.path}; it has {others}")

    def _list(self) -> list[str] | None:
        """Lists the files, or returns None if the server does not, as a mirror of plain files cannot."""
        name = self._name
        with suppress(errors.HfHubHTTPError, ValueError, KeyError, TypeError):
            info = HfApi().repo_info(
                name.repository, revision=name.revision, repo_type=name.kind, timeout=_LISTING_SECONDS
            )
            files = getattr(info, "siblings", None) or ()
            return [file.rfilename for file in files if is_plain_path(file.rfilename)] or None
        return None

    def _has(self, file: str) -> bool:
        if self._listing is not None:
            return file in self._listing
        try:
            self._size(file)
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            raise
        except errors.HfHubHTTPError as error:
            if error.response.status_code != HTTPStatus.NOT_FOUND:
                raise
            return False
        return True

    def _size(self, file: str) -> int:
        """Asks for a file's size. Unlike a download, this fails at once and with the server's own answer."""
        name = self._name
        address = hf_hub_url(name.repository, file, repo_type=name.kind, revision=name.revision)
        return get_hf_file_metadata(address).size or 0

    def _download(self, file: str) -> Path:
        name, size = self._name, self._size(file)
        if size >= _ANNOUNCED_BYTES and not (Snapshot(name).folder / file).exists():
            licence = "".join(f", {each.licence}" for each in DEFAULTS if each.source == str(name))
            notices.warning(
                "convolt: downloading %s (%.0f MB%s)", name._replace(path=file), size / 1e6, licence
            )
        return Path(hf_hub_download(name.repository, file, repo_type=name.kind, revision=name.revision))


def _usual_files(folder: str) -> Iterator[str]:
    """Yields the names that transformers, timm and diffusers give weights, for a server that lists none."""
    diffusers = "diffusion_pytorch_model"
    for suffix, stem in ("safetensors", "model"), ("bin", "pytorch_model"):
        for start in stem, diffusers, f"{PIPELINE_PART}/{diffusers}":
            for ending in suffix, f"{suffix}.index.json", f"fp16.{suffix}":
                yield str(PurePosixPath(folder, f"{start}.{ending}"))


def _explained(name: HubName, error: Exception) -> str:
    match error:
        case errors.GatedRepoError():
            return f"{name.repository} is gated: accept its terms on the hub, then `hf auth login`"
        case errors.RevisionNotFoundError():
            return f"{name.repository} has no revision {name.revision} on the hub"
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            local = "a file" if name.is_file else "a folder"
            return f"{name} is neither {local} nor a model that the hub will show you"
    reason = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    if isinstance(error, errors.OfflineModeIsEnabled):
        reason = "HF_HUB_OFFLINE is set"
    if name.is_file:
        what, folder = name.address, own_copy(name).parent
    else:
        files = next(
            (each.files for each in DEFAULTS if each.source == str(name)), ["the weights and JSON files"]
        )
        what, folder = f"{', '.join(files)} from {name.address}", own_copy(name)
    return (
        f"{name} is not cached, and cannot be fetched from the hub: {reason}. "
        f"Download {what} into {folder}, or name a copy with -m"
    )
