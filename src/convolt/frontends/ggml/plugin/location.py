"""Finds the plugin for this machine."""

from __future__ import annotations

import platform
import sys
from pathlib import Path

from convolt.errors import UnsupportedError
from convolt.frontends.ggml.plugin.build import SOURCE_FOLDER, TARGETS, build, is_stale, library_path
from convolt.notices import notices

_PROCESSORS = {"amd64": "x86_64", "arm64": "aarch64"}


def plugin_path() -> Path:
    """A checkout first rebuilds a stale plugin; a wheel has no source to compare it with."""
    machine = platform.machine().lower()
    target = sys.platform, _PROCESSORS.get(machine, machine)
    if target not in TARGETS:
        raise UnsupportedError(f"there is no ggml plugin for {sys.platform} on {machine}")
    if SOURCE_FOLDER.exists() and is_stale(*target):
        notices.warning("convolt: building the ggml plugin")
        build(*target)
    return library_path(*target)
