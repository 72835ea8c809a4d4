"""Copies between arrays and a device's mapped memory. One core alone cannot fill a bus."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.backends.cpu.threads import for_each

_SHARE_BYTES = 2**21  # the least that is worth waking a thread for, and a huge page
_MOST_THREADS = 8  # which fill the memory's bandwidth

_Pair = tuple[NDArray[Any], NDArray[Any]]  # a source and its target


def copy_in(source: NDArray[Any], memory: NDArray[np.uint8]) -> None:
    """Writes an array's elements, whatever its strides, densely in row-major order."""
    _copy(source, np.ndarray(source.shape, source.dtype, memory))


def copy_each_in(pairs: Sequence[tuple[NDArray[Any], NDArray[np.uint8]]]) -> None:
    """Does so for several arrays, which share the cores even if each is too small to be split."""
    parts = [
        part
        for array, memory in pairs
        for part in _parts(array, np.ndarray(array.shape, array.dtype, memory))
    ]
    shares: list[list[_Pair]] = []
    taken = _SHARE_BYTES
    for part in parts:
        if taken >= _SHARE_BYTES:
            shares.append([])
            taken = 0
        shares[-1].append(part)
        taken += part[0].nbytes
    if shares:
        for_each(lambda share: _copy_parts(*share), shares)


def copy_out(memory: NDArray[np.uint8], target: NDArray[Any]) -> None:
    """Fills a dense array."""
    _copy(np.ndarray(target.shape, target.dtype, memory), target)


def _copy(source: NDArray[Any], target: NDArray[Any]) -> None:
    if source.nbytes < 2 * _SHARE_BYTES:
        target[...] = source
    else:
        for_each(_copy_parts, _parts(source, target))


def _copy_parts(*parts: _Pair) -> None:
    for source, target in parts:
        target[...] = source


def _parts(source: NDArray[Any], target: NDArray[Any]) -> list[_Pair]:
    shares = min(source.nbytes // _SHARE_BYTES, _MOST_THREADS)
    if shares < 2:
        return [(source, target)]
    if source.flags.c_contiguous:
        source, target = source.reshape(-1), target.reshape(-1)
    axis = max(range(source.ndim), key=lambda axis: min(source.shape[axis], shares))
    return list(zip(np.array_split(source, shares, axis), np.array_split(target, shares, axis), strict=True))
