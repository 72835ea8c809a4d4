"""The Slang sources, and the variants that each one declares.

A line `//! variant NAME: MACRO=1 ...` makes the kernel `<file>_NAME`. A file without one is one kernel.
"""

from __future__ import annotations

import hashlib
import re
from pathlib import Path
from typing import NamedTuple

SOURCE_FOLDER = Path(__file__).parent / "kernels"
LIBRARY_FOLDER = Path(__file__).parent / "library"
MANIFEST = LIBRARY_FOLDER / "manifest.json"

_VARIANT = re.compile(r"^//! variant (\w+):(.*)$", re.MULTILINE)
_IMPORT = re.compile(r"^(?:__exported )?import (\w+);", re.MULTILINE)


class Variant(NamedTuple):
    name: str
    source: Path
    parameters: dict[str, int]
    digest: str  # changes with anything that goes into the compiled code


def variants() -> list[Variant]:
    modules = {path.stem: path.read_text("utf-8") for path in (SOURCE_FOLDER / "modules").glob("*.slang")}
    tools = "".join(path.read_text("utf-8") for path in sorted((SOURCE_FOLDER.parent / "build").glob("*.py")))
    found, imports = [], {name: _IMPORT.findall(text) for name, text in modules.items()}
    for source in sorted(SOURCE_FOLDER.glob("*.slang")):
        text = source.read_text("utf-8")
        imported = _IMPORT.findall(text)
        for module in imported:
            imported += [name for name in imports[module] if name not in imported]
        everything = tools + _VARIANT.sub("", text).lstrip() + "".join(modules[name] for name in imported)
        for suffix, settings in _VARIANT.findall(text) or [("", "")]:
            parameters = {name: int(value) for name, value in (item.split("=") for item in settings.split())}
            digest = hashlib.sha256(f"{parameters}{everything}".encode()).hexdigest()[:32]
            found.append(Variant(f"{source.stem}_{suffix}".rstrip("_"), source, parameters, digest))
    return found
