"""Picks the weight file among the files of a folder or of a hub repository."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from convolt.errors import FileError
from convolt.formats.shards import shard_names
from convolt.formats.weight_files import READERS, index_names, is_index

SETTINGS_FILES = ("config.json", "preprocessor_config.json")
PIPELINE_PART = "vae"  # of a whole diffusers pipeline, this is what convolt runs

# What `save_pretrained` writes: whole or in shards, and perhaps as a variant such as "fp16".
_USUAL = re.compile(
    rf"(?P<part>{PIPELINE_PART}/)?(?P<stem>model(?!.*\.bin)|diffusion_pytorch_model|pytorch_model)"
    r"(\.(?P<variant>\w+))?\.(?P<format>safetensors|bin)(\.index(\.(?P<index_variant>\w+))?\.json)?"
)
_VARIANTS = (None, "fp32", "fp16", "bf16")  # the most exact first
_TRAINING_STATE = re.compile(r"(optimizer|scheduler|scaler|rng_state|random_states|training_args)[\d_]*\.\w+")
_VISION_PARTS = {"vision_tower", "multi_modal_projector"}
_NAMES_IN_AN_ERROR = 20


def weight_file_among(files: Collection[str], place: object) -> str:
    """Returns the one to load of these relative paths, or raises an error that lists the candidates."""
    names = candidates(files)
    usual = sorted(filter(None, map(_USUAL.fullmatch, names)), key=_preference)
    others = [name for name in names if "/" not in name and not _USUAL.fullmatch(name)]
    # A lone file that someone put beside pytorch_model.bin is most likely a conversion of it.
    if usual and (usual[0]["format"] == "safetensors" or usual[0]["part"] or len(others) != 1):
        return usual[0].string
    choices = others or names or _onnx_files(files)
    if not choices:
        raise FileError(f"{place} holds no weight file that convolt reads")
    if len(choices) > 1:
        raise FileError(f"{place} holds several models; name one of {listed(names)}")
    return choices[0]


def _onnx_files(files: Collection[str]) -> list[str]:
    """Lists them, or gives the plain one alone where it lies among its quantised forms."""
    paths = [path for path in map(PurePosixPath, sorted(files)) if path.match("[!.]*.onnx")]
    return list(map(str, [path for path in paths if path.name == "model.onnx"] or paths))


def candidates(files: Collection[str]) -> list[str]:
    """Lists the weight files. Shards count once, by their index, and an ncnn pair by its .param."""
    present = set(files)
    return sorted(name for name in present if _is_candidate(name) and present.isdisjoint(index_names(name)))


def listed(names: list[str]) -> str:
    more = len(names) - _NAMES_IN_AN_ERROR
    return ", ".join(names[:_NAMES_IN_AN_ERROR]) + (f" and {more} more" if more > 0 else "")


def _is_candidate(name: str) -> bool:
    path = PurePosixPath(name)
    # Hidden files include the "._" twins that macOS leaves.
    if any(part.startswith(".") for part in path.parts) or _TRAINING_STATE.fullmatch(path.name):
        return False
    if path.suffix.lower() == ".bin":
        return "pytorch_model" in path.name
    return is_index(path.name) or path.suffix.lower() in READERS or path.match("*.pth.tar")


def _preference(name: re.Match[str]) -> tuple[bool, bool, int, bool, str]:
    variant = name["variant"] or name["index_variant"]
    exactness = _VARIANTS.index(variant) if variant in _VARIANTS else len(_VARIANTS)
    return name["format"] == "bin", bool(name["part"]), exactness, name["stem"] != "model", name.string


def companions(weights: str) -> list[str]:
    """Names the files that loading reads if they lie beside a weight file of this name."""
    path = PurePosixPath(weights)
    if path.suffix.lower() == ".onnx":
        return []
    if path.suffix in (".param", ".bin") and "pytorch_model" not in path.name:
        return [str(path.with_suffix(".bin" if path.suffix == ".param" else ".param"))]
    return [str(path.with_name(name)) for name in SETTINGS_FILES]


def needed_shards(index: Path) -> list[str]:
    """Names the shards to load. Those with only a vision-language model's language part are left out."""
    files = shard_names(index)
    vision = {file for name, file in files.items() if _VISION_PARTS.intersection(name.split("."))}
    return sorted(vision or set(files.values()))
