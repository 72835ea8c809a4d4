"""Finds ggml's shared libraries and calls them through ctypes. Only one backend's library is loaded."""

from __future__ import annotations

import ctypes
import os
import re
import shutil
import struct
import sys
import tempfile
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from convolt.errors import UsageError
from convolt.formats.dtypes import DType

_HOW_TO_INSTALL = (
    "install it with `conda install -c conda-forge llama.cpp`, or pass --ggml with the folder of a build "
    "that has shared libraries"
)
_SUBFOLDERS = ("", "lib/", "bin/", "src/", "src/*/", "build/bin/", "build/src/", "build/src/*/")
_SHARED_LIBRARY = re.compile(r"(?:lib)?ggml-([a-z0-9_-]+)[.0-9]*\.(?:so[.0-9]*|dylib|dll)")

# Where a backend's library or registration function is not named after its devices.
_LIBRARY_NAMES = {"mtl": "metal", "rocm": "hip", "gpuopencl": "opencl"}
_FUNCTION_NAMES = {"vulkan": "vk", "hip": "cuda"}


class Pointer(c_void_p):
    """A C pointer that keeps all its bits when returned, as ctypes converts no subclass to an int."""


class TensorHead(ctypes.Structure):
    """The leading fields of `struct ggml_tensor`."""

    _fields_ = (("type", c_int), ("buffer", c_void_p), ("ne", c_int64 * 4), ("nb", c_size_t * 4))


class ContextParameters(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class _GgufParameters(ctypes.Structure):
    _fields_ = (("no_alloc", c_bool), ("context", c_void_p))


# What each Vulkan device's line in ggml's log says that it multiplies with, by the device's name.
matrix_cores: dict[str, str] = {}


@ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)  # type: ignore[untyped-decorator]
def _read_log(level: int, text: bytes | None, user: int | None) -> None:
    if match := re.match(rb"ggml_vulkan: (\d+) = .* matrix cores: (\w+)", text or b""):
        matrix_cores[f"Vulkan{int(match[1])}"] = match[2].decode()


class GgmlLibrary:
    def __init__(self, folder: Path | None) -> None:
        self._files = _find_libraries(folder)
        self.path = self._files["base"]
        self._base = _load(self.path)
        self._known_types: dict[DType, bool] = {}
        self.call("ggml_log_set", _read_log, None, returns=None)

    def has(self, function: str) -> bool:
        return hasattr(self._base, function)

    def call(self, function: str, *arguments: Any, returns: Any = Pointer) -> Any:
        """Calls a ggml function. An int, float, bool or `DType` goes as C's int, float, bool or enum."""
        if not self.has(function):
            raise UsageError(f"{self.path} has no {function}; a newer ggml is needed")
        target = getattr(self._base, function)
        target.restype = returns
        return target(*map(_c_value, arguments))

    def text(self, function: str, *arguments: Any) -> str:
        return (self.call(function, *arguments, returns=c_char_p) or b"").decode(errors="replace").strip()

    @property
    def version(self) -> str:
        parts = [self.text(function) for function in ("ggml_version", "ggml_commit") if self.has(function)]
        packages = (self.path.parent.parent / "conda-meta").glob("llama.cpp-*.json")
        parts += [f"(conda's llama.cpp {package.name.split('-')[1]})" for package in packages]
        return " ".join(parts) or "unknown"

    def backend(self, device: str) -> tuple[Pointer, Path]:
        """Loads the backend of a device such as `Vulkan0`, and returns its registry and its file."""
        family = device.lower().rstrip("0123456789")
        family = _LIBRARY_NAMES.get(family, family)
        paths = [path for name, path in self._files.items() if name.split("-")[0] == family]
        if not paths:
            present = ", ".join(sorted(self._files.keys() - {"base"})) or "none"
            raise UsageError(f"the ggml in {self.path.parent} has no {family} backend; it has {present}")
        # A portable build has a library for each kind of processor, and each rates itself.
        path = max(paths, key=lambda each: getattr(_load(each), "ggml_backend_score", lambda: 1)())
        library = _load(path)
        for name in f"ggml_backend_{_FUNCTION_NAMES.get(family, family)}_reg", "ggml_backend_init":
            if hasattr(library, name):
                register = getattr(library, name)
                register.restype = Pointer
                if registry := register():
                    return registry, path
        raise UsageError(f"{path} did not start")

    def knows(self, dtype: DType) -> bool:
        if dtype not in self._known_types:
            named = self._accepts_id(dtype) and self.text("ggml_type_name", dtype) == dtype.name
            size = self.call("ggml_type_size", dtype, returns=c_size_t) if named else 0
            self._known_types[dtype] = size == dtype.block_bytes
        return self._known_types[dtype]

    def _accepts_id(self, dtype: DType) -> bool:
        """Says whether this ggml knows a type's id.

        It asks the GGUF reader, which alone turns down an unknown id without aborting.
        """
        header = struct.pack("<4sIQQ", b"GGUF", 3, 1, 0)
        tensor = struct.pack("<Q1sIQIQ", 1, b"t", 1, 256, dtype.gguf_id, 0)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "probe.gguf")
            path.write_bytes((header + tensor).ljust(2048, b"\0"))
            opened = self.call("gguf_init_from_file", os.fsencode(path), _GgufParameters(True, None))
        if opened:
            self.call("gguf_free", opened, returns=None)
        return bool(opened)


def _c_value(value: Any) -> Any:
    if isinstance(value, DType):
        return value.gguf_id
    return c_float(value) if isinstance(value, float) else c_bool(value) if isinstance(value, bool) else value


def _load(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise UsageError(f"cannot load {path}: {error}") from None


def _find_libraries(folder: Path | None) -> dict[str, Path]:
    """Returns the libraries of the first installation that is found, by the name after `ggml-`."""
    for root in [folder] if folder else _usual_folders():
        files: dict[str, Path] = {}
        for subfolder in _SUBFOLDERS:
            for path in sorted(root.glob(f"{subfolder}*ggml-*")):
                if match := _SHARED_LIBRARY.fullmatch(path.name):
                    files.setdefault(match[1], path.resolve())
        if "base" in files:
            return files
    raise UsageError(f"ggml was not found{f' in {folder}' if folder else ''}: {_HOW_TO_INSTALL}")


def _usual_folders() -> list[Path]:
    folders = [Path(prefix) for prefix in (os.environ.get("CONDA_PREFIX"), sys.prefix) if prefix]
    if program := shutil.which("llama-cli"):
        folders += Path(program).resolve().parents[:2]
    return [*folders, Path("/opt/homebrew"), Path("/usr/local"), Path("/usr")]
