"""Slang's compiler library, called through ctypes.

`slangpy` only delivers the library. Importing the package itself would load a whole device layer.
"""

from __future__ import annotations

import ctypes
import functools
import importlib.util
from collections.abc import Mapping
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any, Literal

from convolt.errors import DeviceError

ENTRY_POINT = "run"
_COMPUTE_STAGE = 6
_SLANG_SOURCE = 1
_TARGET_OPTIONS = {
    # Vulkan 1.2 takes SPIR-V 1.5. The driver optimises after specialising, so doing it here only bloats.
    "spirv": ["-target", "spirv", "-profile", "spirv_1_5", "-O0"],
    "metal": ["-target", "metal", "-line-directive-mode", "none"],
}
# Slang reports each capability that it adds to the profile; the manifest reads them from the SPIR-V.
# It also warns that its own reflection, which we do not use, misses link-time array sizes.
_QUIET = ["-warnings-disable", "41012,31010"]

_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "spCreateSession": (c_void_p, c_char_p),
    "spCreateCompileRequest": (c_void_p, c_void_p),
    "spDestroyCompileRequest": (None, c_void_p),
    "spProcessCommandLineArguments": (c_int, c_void_p, POINTER(c_char_p), c_int),
    "spAddTranslationUnit": (c_int, c_void_p, c_int, c_char_p),
    "spAddTranslationUnitSourceFile": (None, c_void_p, c_int, c_char_p),
    "spAddEntryPoint": (c_int, c_void_p, c_int, c_char_p, c_int),
    "spCompile": (c_int, c_void_p),
    "spGetDiagnosticOutput": (c_char_p, c_void_p),
    "spGetEntryPointCode": (c_void_p, c_void_p, c_int, POINTER(c_size_t)),
    "spGetTargetCodeBlob": (c_int, c_void_p, c_int, POINTER(c_void_p)),
}


def compile_kernel(source: Path, defines: Mapping[str, int], target: Literal["spirv", "metal"]) -> bytes:
    slang, session = _session()
    request = slang.spCreateCompileRequest(session)
    try:
        options = [*_TARGET_OPTIONS[target], *_QUIET, "-I", str(source.parent / "modules")]
        options += [f"-D{name}={value}" for name, value in defines.items()]
        encoded = (c_char_p * len(options))(*(option.encode() for option in options))
        slang.spProcessCommandLineArguments(request, encoded, len(options))
        unit = slang.spAddTranslationUnit(request, _SLANG_SOURCE, source.stem.encode())
        slang.spAddTranslationUnitSourceFile(request, unit, bytes(source))
        slang.spAddEntryPoint(request, unit, ENTRY_POINT.encode(), _COMPUTE_STAGE)
        if slang.spCompile(request) < 0:
            diagnostics = slang.spGetDiagnosticOutput(request).decode()
            raise DeviceError(f"{source.name} {dict(defines)} does not compile to {target}:\n{diagnostics}")
        return _code(slang, request)
    finally:
        slang.spDestroyCompileRequest(request)


def _code(slang: ctypes.CDLL, request: int) -> bytes:
    size = c_size_t()
    code = slang.spGetEntryPointCode(request, 0, ctypes.byref(size))
    if size.value:
        return ctypes.string_at(code, size.value)
    # SPIR-V comes as one blob for the whole target: a COM object, whose methods 2 to 4 are
    # release, getBufferPointer and getBufferSize.
    blob = c_void_p()
    slang.spGetTargetCodeBlob(request, 0, ctypes.byref(blob))
    methods = ctypes.cast(blob, POINTER(POINTER(c_void_p)))[0]
    release, pointer, length = (ctypes.CFUNCTYPE(c_size_t, c_void_p)(methods[slot]) for slot in (2, 3, 4))
    data = ctypes.string_at(pointer(blob), length(blob))
    release(blob)
    return data


@functools.cache
def _session() -> tuple[ctypes.CDLL, int]:
    package = importlib.util.find_spec("slangpy")
    folders = (package.submodule_search_locations if package else None) or []
    libraries = [path for folder in folders for path in Path(folder).glob("*slang-compiler*")]
    libraries = [path for path in libraries if path.suffix not in (".lib", ".pdb")]
    if not libraries:
        raise DeviceError("the GPU kernels have changed, and building them needs Slang: pip install slangpy")
    slang = ctypes.CDLL(str(libraries[0]))
    for name, (result, *parameters) in _SIGNATURES.items():
        function = getattr(slang, name)
        function.restype, function.argtypes = result, parameters
    return slang, slang.spCreateSession(None)
