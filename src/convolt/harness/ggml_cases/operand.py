"""Describes a case's tensors as ggml makes them: a dense allocation, then a view and a permutation."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from convolt.errors import UsageError
from convolt.formats import codecs
from convolt.formats.dtypes import I32, DType
from convolt.graph.node import Shape
from convolt.graph.view import dense_strides
from convolt.harness.stored_values import stored

Ne = tuple[int, int, int, int]  # ggml's sizes, fastest axis first
IDENTITY: Ne = (0, 1, 2, 3)

# A weight is a constant, packed beforehand. Of a "shape" operand nothing else is read.
Use = Literal["input", "weight", "shape"]


@dataclass(frozen=True)
class Allocation:
    name: str
    dtype: DType
    shape: Shape
    use: Use = "input"
    values: tuple[int, int] = (-1, 1)  # the range that random values are drawn from

    def random(self, rng: np.random.Generator) -> NDArray[Any]:
        """Draws random data in its stored form, which is rows of uint8 for the types that NumPy lacks."""
        low, high = self.values
        if self.dtype == I32:
            return rng.integers(low, high, self.shape, np.int32)
        if not codecs.can_encode(self.dtype):
            return codecs.random_blocks(rng, self.dtype, self.shape)
        values = rng.random(self.shape, np.float32)
        values *= high - low
        values += low
        return stored(values, self.dtype)

    def zeros(self) -> NDArray[Any]:
        if self.dtype.numpy is not None:
            return np.zeros(self.shape, self.dtype.numpy)
        return np.zeros(self.dtype.byte_shape(self.shape), np.uint8)


@dataclass(frozen=True)
class Operand:
    """A tensor of a case, which stands for `allocation[window].permute(axes)`.

    Its fields are in NumPy's order of axes, and its methods take ggml's.
    """

    allocation: Allocation
    window: tuple[slice, ...]
    axes: Shape = IDENTITY

    def __post_init__(self) -> None:
        dtype = self.dtype
        lengths = (self.allocation.shape[-1], self.shape[-1])
        if any(length % dtype.block_size for length in lengths) or (dtype.is_blocked and self.axes[-1] != 3):
            raise UsageError(f"axis 0 of {self.allocation.name} must hold whole {dtype} blocks")

    @property
    def dtype(self) -> DType:
        return self.allocation.dtype

    @property
    def shape(self) -> Shape:
        return tuple(self.window[axis].stop - self.window[axis].start for axis in self.axes)

    @property
    def ne(self) -> Shape:
        return self.shape[::-1]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def strides(self) -> Shape:
        """The operand's strides, counted in elements."""
        dense = dense_strides(self.allocation.shape)
        return tuple(dense[axis] for axis in self.axes)

    @property
    def is_dense(self) -> bool:
        return self.strides == dense_strides(self.shape)

    def viewed(self, ne: Shape, first_column: int = 0) -> Operand:
        """Returns the corner of the allocation that has the sizes `ne`."""
        starts = (0, 0, 0, first_column)
        window = tuple(slice(start, start + size) for start, size in zip(starts, ne[::-1], strict=True))
        if min(ne) < 0 or any(kept.stop > n for kept, n in zip(window, self.allocation.shape, strict=True)):
            raise UsageError(f"a view of {list(ne)} does not fit in {list(self.allocation.shape[::-1])}")
        return Operand(self.allocation, window)

    def permuted(self, destinations: Shape) -> Operand:
        """Permutes the axes as `ggml_permute` does: axis `i` goes to position `destinations[i]`."""
        _require_permutation(destinations)
        return replace(self, axes=tuple(self.axes[3 - destinations.index(3 - axis)] for axis in range(4)))


def tensor(
    name: str,
    dtype: DType,
    ne: Shape,
    use: Use = "input",
    *,
    order: Shape = IDENTITY,
    values: tuple[int, int] = (-1, 1),
) -> Operand:
    """Makes an operand of sizes `ne` without gaps. `order` lists its axes from fastest to slowest."""
    _require_permutation(order)
    if min(ne) < 0:
        raise UsageError(f"{name} would have the sizes {list(ne)}")
    shape = tuple(ne[axis] for axis in reversed(order))
    whole = tuple(slice(0, size) for size in shape)
    return Operand(Allocation(name, dtype, shape, use, values), whole).permuted(order)


def _require_permutation(axes: Shape) -> None:
    if sorted(axes) != list(IDENTITY):
        raise UsageError(f"{list(axes)} is not an order of four axes")
