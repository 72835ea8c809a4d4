"""Reads an ONNX file, with the weights that lie beside it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from convolt.errors import FileError
from convolt.input_limits import ONNX_BYTES, TENSORS


def read_model(path: Path) -> Any:
    """The package refuses external weights from outside the model's folder."""
    try:
        model = onnx.load_model_from_string(ONNX_BYTES.read_file(path))
    except DecodeError as error:
        raise FileError(f"cannot read {path}: it is damaged, or no ONNX file") from error
    if not model.graph.output or not model.opset_import:
        raise FileError(f"cannot read {path}: it holds no ONNX graph")
    TENSORS.check(len(model.graph.node) + len(model.graph.initializer), path)
    try:
        onnx.load_external_data_for_model(model, str(path.parent))
    except (onnx.checker.ValidationError, OSError, ValueError) as error:
        raise FileError(f"cannot read the weights of {path}: {error}") from error
    return model
