"""Brings the library folder up to date with the sources."""

from __future__ import annotations

import json
import re
from pathlib import Path

from convolt.atomic import atomic_file
from convolt.backends.gpu.build.archive import Built, archived
from convolt.backends.gpu.build.logical_copies import expand_logical_copies
from convolt.backends.gpu.build.reflection import Module
from convolt.backends.gpu.build.slang import compile_kernel
from convolt.backends.gpu.sources import LIBRARY_FOLDER, MANIFEST, Variant, variants

METAL_MATRIX_SIZE = 8  # Metal has no other
# Turning Metal's fast math off also picks slow, precise functions. Vulkan's exponential is the quick one too.
_EXPONENTIAL = re.compile(rb"(?<![\w:])exp2?\(")


def build() -> int:
    """Takes what is stale from the archive, or else compiles it, and returns how many variants that was."""
    LIBRARY_FOLDER.mkdir(exist_ok=True)
    old = json.loads(MANIFEST.read_text("utf-8")) if MANIFEST.exists() else {}
    manifest, compiled = {}, 0
    for variant in variants():
        entry = old.get(variant.name)
        if entry is None or entry["digest"] != variant.digest:
            (entry, codes), compiled = archived(variant) or compile_variant(variant), compiled + 1
            for language, code in codes.items():
                _write(LIBRARY_FOLDER / f"{variant.name}.{language}", code)
            _write(MANIFEST, json.dumps(old := old | {variant.name: entry}).encode())
        manifest[variant.name] = entry
    _write(MANIFEST, json.dumps(manifest).encode())
    for path in LIBRARY_FOLDER.iterdir():
        if path.suffix in (".spv", ".metal") and path.stem not in manifest:
            path.unlink(missing_ok=True)
    return compiled


def compile_variant(variant: Variant) -> Built:
    spirv = expand_logical_copies(compile_kernel(variant.source, variant.parameters, "spirv"))
    entry = Module(spirv).describe()
    outputs = {"spv": spirv}
    if entry["matrix_size"] in (0, METAL_MATRIX_SIZE) and "matrix_conversions" not in entry["features"]:
        source = compile_kernel(variant.source, variant.parameters, "metal")
        outputs["metal"] = _EXPONENTIAL.sub(rb"fast::\g<0>", source)
    entry |= {
        "family": variant.source.stem,
        "parameters": variant.parameters,
        "digest": variant.digest,
        "languages": list(outputs),
    }
    return entry, outputs


def _write(path: Path, content: bytes) -> None:
    # Another process may be reading the library, or building it too.
    with atomic_file(path) as file:
        file.write(content)
