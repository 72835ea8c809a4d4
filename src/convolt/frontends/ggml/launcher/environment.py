"""The environment variables that make a program load the plugin."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from convolt.frontends.ggml import worker
from convolt.frontends.ggml.plugin.location import plugin_path
from convolt.frontends.ggml.settings import BackendSettings


def plugin_variables(settings: BackendSettings, program: str = "") -> dict[str, str]:
    plugin = plugin_path()
    return {
        "GGML_BACKEND_PATH": str(plugin),
        "MTMD_BACKEND_DEVICE": os.environ.get("MTMD_BACKEND_DEVICE") or "convolt",  # llama.cpp's vision tower
        **_preloading(plugin, program),
        "CONVOLT_GGML_PYTHON": sys.executable,
        "CONVOLT_GGML_WORKER": str(Path(worker.__file__).with_name("start.py")),
        **settings.as_variables(),
    }


def _preloading(plugin: Path, program: str) -> dict[str, str]:
    """stable-diffusion.cpp looks for no plugin if its CPU backend is linked in."""
    if sys.platform == "linux":
        if " " not in str(plugin):
            return _appended("LD_PRELOAD", str(plugin))
        # Spaces separate LD_PRELOAD's entries, but not those of the search path.
        return _appended("LD_PRELOAD", plugin.name) | _appended("LD_LIBRARY_PATH", str(plugin.parent))
    # macOS ends a program into which it cannot insert a library, so others are not put at that risk.
    if sys.platform == "darwin" and Path(program).name.startswith("sd"):
        return _appended("DYLD_INSERT_LIBRARIES", str(plugin))
    return {}


def _appended(variable: str, entry: str) -> dict[str, str]:
    others = [each for each in os.environ.get(variable, "").split(":") if each not in ("", entry)]
    return {variable: ":".join([*others, entry])}
