"""What users pass in, brought to one of our types."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convolt.errors import UsageError
from convolt.formats.dtypes import F16, F32, I32, DType, dtype_named
from convolt.formats.quantized import Quantized
from convolt.graph.node import Shape

_NATIVE_F32 = np.dtype(np.float32)


class HostArray(NamedTuple):
    data: NDArray[Any]  # may be strided, and may share the caller's memory
    shape: Shape
    dtype: DType


def host_array(value: object) -> HostArray:
    """float16 stays, other floats become f32 and integers i32."""
    if type(value) is np.ndarray and value.dtype == _NATIVE_F32:  # as most are
        return HostArray(value, value.shape, F32)
    if isinstance(value, HostArray):
        return value
    if isinstance(value, Quantized):
        return HostArray(value.data, value.shape, dtype_named(value.dtype))
    array = _as_numpy(value)
    if array.dtype.kind == "f":
        dtype = F16 if array.itemsize == 2 else F32
    elif array.dtype.kind in "iub":
        dtype = I32
        _require_32_bits(array)
    else:
        raise UsageError(f"expected an array of real numbers, not {type(value).__name__} of {array.dtype}")
    return HostArray(array.astype(dtype.numpy, copy=False), array.shape, dtype)


def _as_numpy(value: Any) -> NDArray[Any]:
    if type(value) is np.ndarray:
        return value
    try:
        if hasattr(value, "detach"):  # PyTorch refuses to export a parameter
            value = value.detach()
        if str(getattr(value, "dtype", "")) == "torch.bfloat16":  # NumPy has no such type
            value = value.float()
        if not isinstance(value, np.ndarray) and hasattr(value, "__dlpack__"):
            return np.from_dlpack(value)
        return np.asarray(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise UsageError(f"cannot read this {type(value).__name__} as an array: {error}") from error


def _require_32_bits(array: NDArray[Any]) -> None:
    if array.size and not np.can_cast(array.dtype, np.int32):
        for extreme in int(array.min()), int(array.max()):
            if not -(2**31) <= extreme < 2**31:
                raise UsageError(f"integers are taken as i32, and {extreme} does not fit")
