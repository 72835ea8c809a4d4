"""ONNX files as programs. The `onnx` package, which parses them, is imported when one is read."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from convolt.errors import UsageError

if TYPE_CHECKING:
    from convolt.frontends.onnx.function import OnnxFunction


def is_onnx_name(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def read_onnx(path: Path) -> OnnxFunction:
    if find_spec("onnx") is None:
        raise UsageError(f"reading {path.name} needs the package `onnx`: install convolt[onnx]")
    from convolt.frontends.onnx.function import OnnxFunction
    from convolt.frontends.onnx.model_file import read_model

    return OnnxFunction(read_model(path), path.name)
