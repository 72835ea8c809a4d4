"""Converts between f32, which kernels compute in, and the other float types. uint16 stands for bf16."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.backends.cpu.tiling import Floats, scratch_like
from convolt.formats.codecs import encode
from convolt.formats.dtypes import BF16


def convert(source: NDArray[Any], target: NDArray[Any]) -> None:
    if source.dtype == target.dtype or np.uint16 not in (source.dtype, target.dtype):
        target[...] = source
    elif target.dtype == np.uint16:
        target[...] = encode(np.ascontiguousarray(source, np.float32)[..., None], BF16).view(np.uint16)[
            ..., 0
        ]
    elif target.dtype == np.float32:
        np.left_shift(source, 16, out=target.view(np.uint32), dtype=np.uint32)
    else:
        target[...] = as_f32(source, "widened")


def as_f32(array: NDArray[Any], slot: str) -> Floats:
    """Returns the array itself if it is f32, or else an f32 copy in this scratch slot."""
    if array.dtype == np.float32:
        return array
    values = scratch_like(slot, array)
    convert(array, values)
    return values
