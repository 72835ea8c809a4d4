"""Finds the weight file on disk that a hub id, a folder or a file name stands for."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path

from convolt.errors import FileError, UsageError
from convolt.formats.shards import INDEX_SUFFIX, shard_names
from convolt.formats.weight_files import READERS, whole_of

_WEIGHTS = "model.safetensors"
_DIFFUSERS_WEIGHTS = "diffusion_pytorch_model.safetensors"
SETTINGS_FILES = ("config.json", "preprocessor_config.json")
_VISION_PARTS = {"vision_tower", "multi_modal_projector"}
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = {*READERS, ".json", ".onnx"}


def locate(source: str | os.PathLike[str]) -> Path:
    """Returns the weight file of a source. An existing file or folder wins over a hub id of its name."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise UsageError(f"a model is a hub id, a folder or a file, not {source!r}")
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's raises for an unknown user)
    try:
        if path.is_dir():
            return _in_folder(path)
        if path.exists():
            return path
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from error
    if isinstance(source, str) and _HUB_ID.fullmatch(source) and path.suffix.lower() not in _FILE_SUFFIXES:
        return _from_hub(source)
    raise FileError(f"cannot read {path}: there is no such file or folder")


def _in_folder(folder: Path) -> Path:
    # Of a whole diffusers pipeline, the VAE is the part that convolt runs.
    for name in _WEIGHTS, _DIFFUSERS_WEIGHTS, f"vae/{_DIFFUSERS_WEIGHTS}":
        if (folder / name).exists():
            return folder / name
    # An ncnn pair counts once, by its .param. Hidden files include the "._" twins that macOS leaves.
    files = [path for path in folder.iterdir() if not path.name.startswith(".")]
    names = sorted(
        {whole_of(path).name for path in files if path.suffix.lower() in READERS.keys() - {".bin"}}
        or {whole_of(path).name for path in files if path.match("*pytorch_model*.bin")}
    )
    if not names:
        raise FileError(f"{folder} holds no weight file that convolt reads")
    if len(names) > 1:
        raise FileError(f"{folder} holds several models; name one of {', '.join(names)}")
    return folder / names[0]


def _from_hub(repository: str) -> Path:
    for name in SETTINGS_FILES:
        _hub_file(repository, name)
    weights = _hub_file(repository, _WEIGHTS)
    if weights is None and (weights := _hub_file(repository, _WEIGHTS + INDEX_SUFFIX)):
        for name in needed_shards(weights):
            _hub_file(repository, name)
    weights = weights or _hub_file(repository, _DIFFUSERS_WEIGHTS)
    if weights is None and _hub_file(repository, "vae/config.json"):
        weights = _hub_file(repository, f"vae/{_DIFFUSERS_WEIGHTS}")
    if weights is None:
        raise FileError(f"{repository} has no {_WEIGHTS} on the hub; download its weight file and name that")
    return weights


def needed_shards(index: Path) -> list[str]:
    """Names the shards to load. Those with only a vision-language model's language part are left out."""
    files = shard_names(index)
    vision = {file for name, file in files.items() if _VISION_PARTS.intersection(name.split("."))}
    return sorted(vision or set(files.values()))


def _hub_file(repository: str, name: str) -> Path | None:
    """Fetches a file from the hub, or returns None if the repository has no such file.

    Once the cache knows either way, the hub is not asked.
    """
    from huggingface_hub import (
        errors,
        get_hf_file_metadata,
        hf_hub_download,
        hf_hub_url,
        try_to_load_from_cache,
    )

    try:
        cached = try_to_load_from_cache(repository, name)
        if cached is not None:
            return Path(cached) if isinstance(cached, str) else None
        # With no network this fails at once, where a download would retry for half a minute.
        with suppress(errors.HfHubHTTPError):
            get_hf_file_metadata(hf_hub_url(repository, name))
        return Path(hf_hub_download(repository, name))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.GatedRepoError as error:
        raise FileError(
            f"{repository} is gated: accept its terms on the hub, then `hf auth login`"
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise FileError(f"{repository} is neither a folder nor a model that the hub will show you") from error
    except Exception as error:  # the client's HTTP library, and so its errors, change between versions
        reason = str(error.__cause__ or error).strip().partition("\n")[0] or type(error).__name__
        raise FileError(
            f"{repository} is not cached, and cannot be fetched from the hub: {reason}"
        ) from error
