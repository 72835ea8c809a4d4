"""Arrays of the types that NumPy lacks."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from convolt.errors import UsageError
from convolt.formats.codecs import decode, encode
from convolt.formats.dtypes import DType, dtype_named


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Quantized:
    """An array of a ggml block type or bf16. `data` is uint8 as in GGUF, `[*shape[:-1], bytes per row]`.

    The constructor takes bytes or a uint8 array of any shape, and shares its memory where it can.
    """

    data: NDArray[np.uint8]
    dtype: str
    shape: tuple[int, ...]

    def __init__(self, data: ArrayLike, dtype: str | DType, shape: Sequence[int]) -> None:
        packed_type, shape, raw = _packed_type(dtype), _as_shape(shape), _as_bytes(data)
        byte_shape = packed_type.byte_shape(shape)
        if raw.size != math.prod(byte_shape):
            raise UsageError(
                f"{packed_type} of shape {shape} takes {math.prod(byte_shape)} bytes, but data has {raw.size}"
            )
        object.__setattr__(self, "data", raw.reshape(byte_shape))
        object.__setattr__(self, "dtype", packed_type.name)
        object.__setattr__(self, "shape", shape)

    def dequantize(self) -> NDArray[np.float32]:
        """Decodes the values into a fresh float32 array."""
        dtype = dtype_named(self.dtype)
        return decode(_split_rows(self.data, dtype.block_bytes), dtype).reshape(self.shape)

    def __repr__(self) -> str:
        return f"Quantized(dtype={self.dtype!r}, shape={self.shape})"


def quantize(array: ArrayLike, dtype: str | DType) -> Quantized:
    """Packs `array` in blocks along its last axis, to the same bytes as ggml's reference quantiser."""
    packed_type, values = _packed_type(dtype), _as_array(array)
    if values.dtype.kind not in "fiub":
        raise UsageError(f"expected an array of real numbers, not {type(array).__name__} of {values.dtype}")
    packed_type.require_whole_blocks(values.shape)
    if packed_type.is_blocked and values.size and not np.isfinite([values.min(), values.max()]).all():
        raise UsageError(f"the array holds NaN or infinity, which {packed_type} cannot store")
    blocks = encode(_split_rows(np.atleast_1d(values), packed_type.block_size), packed_type)
    return Quantized(blocks, packed_type, values.shape)


def _split_rows(array: NDArray[Any], length: int) -> NDArray[Any]:
    """Cuts the last axis into rows of `length`, which never copies the array."""
    return array.reshape(*array.shape[:-1], array.shape[-1] // length, length)


def _packed_type(name: str | DType) -> DType:
    dtype = dtype_named(name)
    if dtype.numpy is not None:
        raise UsageError(f"{dtype} is not a quantised type: use a NumPy array of {np.dtype(dtype.numpy)}")
    return dtype


def _as_shape(shape: Sequence[int]) -> tuple[int, ...]:
    try:
        sizes = tuple(operator.index(size) for size in shape)
    except TypeError:
        raise UsageError(f"shape must be a sequence of integers, not {shape!r}") from None
    if any(size < 0 for size in sizes):
        raise UsageError(f"shape {sizes} has a negative size")
    return sizes


def _as_bytes(data: Any) -> NDArray[np.uint8]:
    array = np.frombuffer(data, np.uint8) if isinstance(data, bytes) else _as_array(data)
    if array.dtype != np.uint8:
        raise UsageError(f"data must be bytes or uint8, not {array.dtype}; convolt.quantize packs numbers")
    return array


def _as_array(value: Any) -> NDArray[Any]:
    try:
        if hasattr(value, "detach"):  # PyTorch exports neither a parameter nor bfloat16
            value = value.detach().float() if value.is_floating_point() else value.detach()
        return np.asarray(value)
    except (RuntimeError, TypeError, ValueError) as error:
        raise UsageError(f"cannot read this {type(value).__name__} as an array: {error}") from error
