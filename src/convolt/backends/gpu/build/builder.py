"""Brings the library folder up to date with the sources."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from convolt.atomic import atomic_file
from convolt.backends.gpu.build.logical_copies import expand_logical_copies
from convolt.backends.gpu.build.reflection import Module
from convolt.backends.gpu.build.slang import compile_kernel
from convolt.backends.gpu.sources import LIBRARY_FOLDER, MANIFEST, Variant, variants

METAL_MATRIX_SIZE = 8  # Metal has no other


def build() -> int:
    """Compiles what is stale, and returns how many variants that was."""
    LIBRARY_FOLDER.mkdir(exist_ok=True)
    old = json.loads(MANIFEST.read_text("utf-8")) if MANIFEST.exists() else {}
    manifest, compiled = {}, 0
    for variant in variants():
        entry = old.get(variant.name)
        if entry is None or entry["digest"] != variant.digest:
            entry, compiled = _compile(variant), compiled + 1
            _write(MANIFEST, json.dumps(old := old | {variant.name: entry}).encode())
        manifest[variant.name] = entry
    _write(MANIFEST, json.dumps(manifest).encode())
    for path in LIBRARY_FOLDER.iterdir():
        if path.suffix in (".spv", ".metal") and path.stem not in manifest:
            path.unlink(missing_ok=True)
    return compiled


def _compile(variant: Variant) -> dict[str, Any]:
    spirv = expand_logical_copies(compile_kernel(variant.source, variant.parameters, "spirv"))
    entry = Module(spirv).describe()
    outputs = {"spv": spirv}
    if entry["matrix_size"] in (0, METAL_MATRIX_SIZE):
        outputs["metal"] = compile_kernel(variant.source, variant.parameters, "metal")
    for suffix, code in outputs.items():
        _write(LIBRARY_FOLDER / f"{variant.name}.{suffix}", code)
    return entry | {
        "family": variant.source.stem,
        "parameters": variant.parameters,
        "digest": variant.digest,
        "languages": list(outputs),
    }


def _write(path: Path, content: bytes) -> None:
    # Another process may be reading the library, or building it too.
    with atomic_file(path) as file:
        file.write(content)
