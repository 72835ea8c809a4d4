"""The values that pass between ONNX's nodes: arrays that are known while tracing, and traced tensors."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convolt.graph.tensor import Tensor

_TRACED_TYPES = ("float32", "float16", "bool", "int8", "uint8", "int16", "uint16", "int32", "int64")


class Refused(Exception):
    """A form of an op that has no translation. The message completes the op's name."""


class NeedsValues(Exception):
    """Some shape depends on the values of the model's inputs at these positions."""

    def __init__(self, positions: frozenset[int]) -> None:
        self.positions = positions


class Traced(NamedTuple):
    """A tensor with its type in ONNX. Integers and truth values of every width are held as i32."""

    tensor: Tensor
    dtype: np.dtype[Any]
    inputs: frozenset[int]  # the positions of the model's inputs on whose values it depends

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape


Value = NDArray[Any] | Traced


def refuse_unless(condition: object, reason: str) -> None:
    if not condition:
        raise Refused(reason)


def require_traceable(dtype: np.dtype[Any]) -> None:
    refuse_unless(dtype.name in _TRACED_TYPES, f"on {'strings' if dtype.kind in 'OU' else dtype.name}")
