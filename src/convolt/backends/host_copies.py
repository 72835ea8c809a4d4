"""Copies between arrays and a device's mapped memory. One core alone cannot fill a bus."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.backends.cpu.threads import for_each

_SHARE_BYTES = 2**21  # the least that is worth waking a thread for, and a huge page
_MOST_THREADS = 8  # which fill the memory's bandwidth


def copy_in(source: NDArray[Any], memory: NDArray[np.uint8]) -> None:
    """Writes an array's elements, whatever its strides, densely in row-major order."""
    _copy(source, np.ndarray(source.shape, source.dtype, memory))


def copy_out(memory: NDArray[np.uint8], target: NDArray[Any]) -> None:
    """Fills a dense array."""
    _copy(np.ndarray(target.shape, target.dtype, memory), target)


def _copy(source: NDArray[Any], target: NDArray[Any]) -> None:
    if source.nbytes < 2 * _SHARE_BYTES:
        target[...] = source
        return
    shares = min(source.nbytes // _SHARE_BYTES, _MOST_THREADS)
    if source.flags.c_contiguous:
        source, target = source.reshape(-1), target.reshape(-1)
    axis = max(range(source.ndim), key=lambda axis: min(source.shape[axis], shares))
    pairs = zip(np.array_split(target, shares, axis), np.array_split(source, shares, axis), strict=True)
    for_each(lambda pair: np.copyto(*pair), list(pairs))
