"""Cuts work into tiles that stay in cache, and lends each thread the scratch memory for one."""

from __future__ import annotations

import functools
import itertools
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.cores import thread_count
from convolt.graph.node import Shape
from convolt.graph.view import dense_strides

Tile = tuple[slice, ...]
Floats = NDArray[np.float32]


@dataclass
class TileLimits:
    """The sizes of one thread's tiles, in f32 elements. Tests lower them to cut up small problems too."""

    # What a tile should come to. Smaller ones stay nearer the core, but lose more to the interpreter's lock.
    cache: int = 2**19
    scratch: int = 2**22  # what it may grow to where a large matrix must be read again for each tile


limits = TileLimits()


def tiles(shape: Shape, most: int, order: Sequence[int] | None = None) -> list[Tile]:
    """Covers `shape` with boxes of like size, of `most` elements at most. Slow axes are cut first."""
    cuts = [[slice(0, length)] for length in shape]
    inner, count = math.prod(shape), 1
    for axis in range(len(shape)) if order is None else order:
        if inner <= max(most, 1):
            break
        inner //= shape[axis]
        pieces = -(-shape[axis] // max(most // inner, 1))
        # A few tiles must come out even among the threads; with many it does not matter.
        while (
            count * pieces % thread_count() and count * pieces < 4 * thread_count() and pieces < shape[axis]
        ):
            pieces += 1
        cuts[axis], count = split(shape[axis], pieces), count * pieces
    return list(itertools.product(*cuts))


def split(length: int, pieces: int) -> list[slice]:
    return [slice(length * piece // pieces, length * (piece + 1) // pieces) for piece in range(pieces)]


def shape_of(tile: Tile) -> Shape:
    return tuple([cut.stop - cut.start for cut in tile])


def memory_order(array: NDArray[Any]) -> Shape:
    """Returns the array's axes, from the slowest in memory to the fastest."""
    return _order_of(array.strides)


@functools.lru_cache(maxsize=1024)
def _order_of(strides: Shape) -> Shape:
    return tuple(sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]) or -math.inf))


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.slots: dict[str, Floats] = {}


_scratch = _Scratch()


def scratch(slot: str, shape: Shape, order: Shape | None = None) -> Floats:
    """Returns an uninitialised array, which is this thread's until it asks for the same slot again."""
    size, strides = _dense(shape, order)
    memory = _scratch.slots.get(slot)
    if memory is None or memory.size < size:
        raw = np.empty(size + 16, np.float32)
        memory = _scratch.slots[slot] = raw[-raw.ctypes.data % 64 // 4 :]  # starts on a cache line
    return np.ndarray(shape, np.float32, memory, 0, strides)


def scratch_like(slot: str, array: NDArray[Any]) -> Floats:
    return scratch(slot, array.shape, memory_order(array))


@functools.lru_cache(maxsize=4096)
def _dense(shape: Shape, order: Shape | None) -> tuple[int, Shape]:
    return math.prod(shape), tuple(4 * stride for stride in dense_strides(shape, order))
