"""The built kernels, as their manifest describes them."""

from __future__ import annotations

import functools
import json
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from convolt.backends.gpu.sources import LIBRARY_FOLDER, MANIFEST, SOURCE_FOLDER, variants
from convolt.notices import notices

Language = Literal["spv", "metal"]


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    family: str  # its source file
    parameters: Mapping[str, int]  # its build-time macros
    digest: str
    languages: Sequence[Language]
    threads: int  # in a workgroup, all along x
    shared_bytes: int
    features: Sequence[str]
    matrix_size: int  # 0 if it uses no matrix units
    constants: Mapping[str, int]  # specialisation constants, all of type int, with their ids
    arguments: Mapping[str, tuple[int, str]]  # by dotted path: byte offset and `struct` format

    @property
    def is_stacked(self) -> bool:
        """Says whether each of its 16x16 fragments is two matrices of 8 rows."""
        return bool(self.parameters.get("STACKED"))

    @functools.cached_property
    def argument_bytes(self) -> int:
        end = max(offset + struct.calcsize(layout) for offset, layout in self.arguments.values())
        return -(-end // 16) * 16

    def code(self, language: Language) -> bytes:
        return _code(f"{self.name}.{language}", self.digest)


@functools.cache
def _code(file_name: str, _digest: str) -> bytes:
    """Reads a file once, as many pipelines are made from it."""
    return (LIBRARY_FOLDER / file_name).read_bytes()


@functools.cache
def library() -> tuple[Kernel, ...]:
    """Every kernel. A checkout first rebuilds what is stale; a wheel has no sources to compare with."""
    if SOURCE_FOLDER.exists() and _is_stale():
        from convolt.backends.gpu.build.builder import build

        if MANIFEST.exists():  # a new checkout only unpacks them
            notices.warning("convolt: building the GPU kernels that changed")
        build()
    return _read_manifest()


def _read_manifest() -> tuple[Kernel, ...]:
    return tuple(Kernel(name, **entry) for name, entry in json.loads(MANIFEST.read_text("utf-8")).items())


def _is_stale() -> bool:
    built = {kernel.name: kernel.digest for kernel in _read_manifest()} if MANIFEST.exists() else {}
    return built != {variant.name: variant.digest for variant in variants()}
