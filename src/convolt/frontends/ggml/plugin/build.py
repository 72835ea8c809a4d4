"""Compiles the plugin with Zig's C compiler, which builds for every system from any one."""

from __future__ import annotations

import hashlib
import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path

from convolt.errors import Error

SOURCE_FOLDER = Path(__file__).with_name("source")
LIBRARY_FOLDER = Path(__file__).with_name("library")

# Zig's name for each system and processor, with the oldest C library or system that it must run on.
TARGETS = {
    ("linux", "x86_64"): "x86_64-linux-gnu.2.17",
    ("linux", "aarch64"): "aarch64-linux-gnu.2.17",
    ("darwin", "x86_64"): "x86_64-macos.12.0",
    ("darwin", "aarch64"): "aarch64-macos.12.0",
    ("win32", "x86_64"): "x86_64-windows-gnu",
    ("win32", "aarch64"): "aarch64-windows-gnu",
}
_SUFFIXES = {"linux": "so", "darwin": "dylib", "win32": "dll"}
_FLAGS = ("-std=gnu11", "-O2", "-s", "-shared", "-fvisibility=hidden", "-Wall", "-Wextra", "-Werror")


def library_path(system: str, processor: str) -> Path:
    return LIBRARY_FOLDER / f"convolt-ggml-{processor}.{_SUFFIXES[system]}"


def is_stale(system: str, processor: str) -> bool:
    library = library_path(system, processor)
    stamp = _stamp_of(library)
    return not (library.exists() and stamp.exists() and stamp.read_text() == _digest())


def build(system: str, processor: str) -> None:
    zig = importlib.util.find_spec("ziglang")
    if zig is None or zig.origin is None:
        raise Error("a checkout needs Zig to build the ggml plugin: pip install ziglang")
    library, digest = library_path(system, processor), _digest()
    LIBRARY_FOLDER.mkdir(exist_ok=True)
    # A running program may have the old library open, so the new one is moved into its place.
    with tempfile.TemporaryDirectory(dir=LIBRARY_FOLDER) as folder:
        built = Path(folder, library.name)
        compiler = [sys.executable, "-m", "ziglang", "cc", "-target", TARGETS[system, processor], *_FLAGS]
        if system == "win32":
            compiler += _windows_flags(Path(zig.origin).parent)
        sources = map(str, sorted(SOURCE_FOLDER.glob("*.c")))
        done = subprocess.run([*compiler, *sources, "-o", str(built)], capture_output=True, text=True)
        if done.returncode:
            raise Error(f"the ggml plugin did not compile: {done.stderr.strip()}")
        built.replace(library)
    _stamp_of(library).write_text(digest)


def build_all() -> None:
    for target in TARGETS:
        if is_stale(*target):
            build(*target)


def _windows_flags(zig_folder: Path) -> list[str]:
    """They leave out MinGW's runtime, for which source/windows_runtime.c stands in."""
    headers = zig_folder / "lib" / "libc" / "include" / "any-windows-any"
    parts = "convert", "environment", "heap", "private", "stdio", "string"
    libraries = "-lkernel32", *(f"-lapi-ms-win-crt-{part}-l1-1-0" for part in parts)
    return ["-nostdlib", "-D__MSVCRT_VERSION__=0xE00", "-isystem", str(headers), *libraries]


def _stamp_of(library: Path) -> Path:
    return library.with_name(f"{library.name}.digest")


def _digest() -> str:
    paths = [Path(__file__), *sorted(SOURCE_FOLDER.iterdir())]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
