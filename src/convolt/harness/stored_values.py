"""Converts between plain numbers and the arrays in which an element or block type stores them."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.formats import codecs
from convolt.formats.dtypes import I32, DType


def stored(values: NDArray[Any], dtype: DType) -> NDArray[Any]:
    if dtype.numpy is not None:
        return values.astype(dtype.numpy, copy=False)
    blocks = values.reshape(values.size // dtype.block_size, dtype.block_size)
    return codecs.encode(blocks, dtype).reshape(dtype.byte_shape(values.shape))


def decoded(data: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """Returns stored data as f32, which holds every float type's values exactly, or as i32."""
    if dtype.numpy is not None:
        return data if dtype == I32 else data.astype(np.float32, copy=False)
    values = codecs.decode(data.reshape(data.size // dtype.block_bytes, dtype.block_bytes), dtype)
    return values.reshape(*data.shape[:-1], data.shape[-1] // dtype.block_bytes * dtype.block_size)
