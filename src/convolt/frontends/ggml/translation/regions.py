"""Where a ggml tensor's elements lie in the tensor that owns its bytes."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convolt.formats.dtypes import ALL, DType
from convolt.frontends.ggml.description import GgmlTensor, ProgramMemory
from convolt.frontends.ggml.translation.declining import Untranslatable, decline_unless
from convolt.frontends.ggml.translation.runs import remembered
from convolt.graph.node import Shape
from convolt.graph.view import Storage, View, dense_strides

_DTYPES = {dtype.name: dtype for dtype in ALL}


class Region(NamedTuple):
    """The axes are in NumPy's order, the reverse of ggml's. The strides and the offset count elements."""

    dtype: DType
    shape: Shape
    strides: Shape  # 0 on an axis of length 1
    offset: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def end(self) -> int:
        """Just past the last element."""
        return self.offset + _span(self.shape, self.strides)

    @property
    def axis_order(self) -> Shape:
        """The axes from slowest to fastest in memory."""
        return _axis_order(self.strides)

    @property
    def is_packed(self) -> bool:
        """Whether it has every element from its first to its last, once."""
        return _is_packed(self.shape, self.strides)

    def in_memory_order(self) -> Region:
        order = self.axis_order
        shape, strides = (tuple(values[axis] for axis in order) for values in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)

    def covers(self, other: Region) -> bool:
        return self == other or (self.is_packed and self.offset <= other.offset and other.end <= self.end)

    def may_overlap(self, other: Region) -> bool:
        return self.offset < other.end and other.offset < self.end


class Window(NamedTuple):
    """A region of the program's memory that is an input or an output of a translated graph."""

    owner: int
    region: Region

    def array(self, memory: ProgramMemory) -> NDArray[Any]:
        """The program's own bytes, to read or to write."""
        data: NDArray[np.uint8] = memory.bytes_of(self.owner)
        return View(Storage(data.nbytes), *self.region).array(data)


def dtype_of(tensor: GgmlTensor) -> DType:
    if tensor.type not in _DTYPES:
        raise Untranslatable(f"convolt has no type {tensor.type}")
    return _DTYPES[tensor.type]


def region_of(tensor: GgmlTensor) -> Region:
    offset = 0 if tensor.owner is None else tensor.owner_offset
    return region_at(dtype_of(tensor), tensor.ne, tensor.nb, offset)


@remembered
def region_at(dtype: DType, ne: Shape, nb: Shape, byte_offset: int) -> Region:
    decline_unless(0 not in ne, "an operand is empty")
    steps = [step if length > 1 else 0 for length, step in zip(ne, nb, strict=True)]
    is_aligned = all(nbytes % dtype.block_bytes == 0 for nbytes in (byte_offset, *steps))
    decline_unless(is_aligned, "a view starts inside an element")
    offset, *strides = (nbytes // dtype.block_bytes * dtype.block_size for nbytes in (byte_offset, *steps))
    if dtype.is_blocked:
        has_rows = nb[0] == dtype.block_bytes and ne[0] % dtype.block_size == 0
        decline_unless(has_rows, f"the rows of a {dtype} tensor are not runs of whole blocks")
        strides[0] = 1
    return Region(dtype, ne[::-1], tuple(strides[::-1]), offset)


@remembered
def _span(shape: Shape, strides: Shape) -> int:
    return sum((n - 1) * step for n, step in zip(shape, strides, strict=True)) + 1


@remembered
def _axis_order(strides: Shape) -> Shape:
    """Axes without a stride stay where they are."""
    moving = iter(
        sorted((axis for axis, step in enumerate(strides) if step), key=lambda axis: -strides[axis])
    )
    return tuple(next(moving) if step else axis for axis, step in enumerate(strides))


@remembered
def _is_packed(shape: Shape, strides: Shape) -> bool:
    dense = dense_strides(shape, _axis_order(strides))
    return all(n == 1 or given == step for n, given, step in zip(shape, strides, dense, strict=True))
