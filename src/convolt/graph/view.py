"""Where a tensor's elements lie: a storage, an offset and strides."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from convolt.formats.dtypes import F32, DType
from convolt.graph.host_bytes import HostBytes
from convolt.graph.node import Shape


class Role(enum.Enum):
    INPUT = "input"
    OUTPUT = "output"
    CONSTANT = "constant"
    TEMPORARY = "temporary"


_CONSTANT = Role.CONSTANT  # an enum's members are slow to look up


@dataclass(eq=False, slots=True)
class Storage:
    """A run of bytes that has no address yet.

    Constants with equal `key`s hold equal bytes, so a device keeps one copy of them. A constant either has
    `data`, until a device holds it, or is made from its `source` by a set-up launch, as packed weights are.
    """

    nbytes: int
    role: Role = Role.TEMPORARY
    key: Hashable = None
    data: HostBytes | None = None
    source: Storage | None = None
    recipe: str = ""  # how it is made from its source

    @staticmethod
    def holding(data: HostBytes) -> Storage:
        return Storage(data.nbytes, _CONSTANT, data.key, data)

    def derived(self, recipe: str, nbytes: int) -> Storage:
        """A constant that a set-up launch makes from this one."""
        return Storage(nbytes, _CONSTANT, (self.key, recipe), None, self, recipe)


@dataclass(unsafe_hash=True, slots=True)
class View:
    """Offset and strides count elements.

    For a block type the last axis has stride 1, and its length, the offset and the other strides are
    whole blocks.
    """

    storage: Final[Storage]
    dtype: Final[DType]
    shape: Final[Shape]
    strides: Final[Shape]
    offset: Final[int] = 0

    @staticmethod
    def fresh(dtype: DType, shape: Shape, strides: Shape | None = None, role: Role = Role.TEMPORARY) -> View:
        """A view of a new storage just large enough for it; dense unless `strides` are given."""
        strides = dense_strides(shape) if strides is None else strides
        return View(Storage(_byte_range(dtype, shape, strides, 0)[1], role), dtype, shape, strides)

    @staticmethod
    def constant(array: NDArray[Any], dtype: DType) -> View:
        """A dense view of a table that a kernel needs beside its operands."""
        return View(Storage.holding(HostBytes.owning(array)), dtype, array.shape, dense_strides(array.shape))

    def derived(self, recipe: object, dtype: DType, shape: Shape) -> View:
        """A dense view for something computed from this view alone: a constant if this one is.

        The recipe's `repr` says how it is computed.
        """
        result = View.fresh(dtype, shape)
        if not self.is_constant:
            return result
        whole_recipe = repr((self.geometry, recipe, dtype, shape))
        return result.moved_to(self.storage.derived(whole_recipe, result.storage.nbytes))

    def moved_to(self, storage: Storage) -> View:
        return View(storage, self.dtype, self.shape, self.strides, self.offset)

    def _with_axes(self, shape: Shape, strides: Shape) -> View:
        return View(self.storage, self.dtype, shape, strides, self.offset)

    @property
    def geometry(self) -> tuple[str, Shape, Shape, int]:
        """All about the view but its storage."""
        return self.dtype.name, self.shape, self.strides, self.offset

    @property
    def is_constant(self) -> bool:
        return self.storage.role is _CONSTANT

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_dense(self) -> bool:
        expected = dense_strides(self.shape)
        return self.strides == expected or all(
            n == 1 or a == b for n, a, b in zip(self.shape, self.strides, expected, strict=True)
        )

    @property
    def byte_offset(self) -> int:
        return self.dtype.nbytes(self.offset)

    @property
    def byte_range(self) -> tuple[int, int]:
        """The bytes of the storage from the first element to just past the last, gaps included."""
        return _byte_range(self.dtype, self.shape, self.strides, self.offset)

    @property
    def axis_order(self) -> Shape:
        """The axes from slowest to fastest in memory."""
        return tuple(sorted(range(len(self.shape)), key=lambda axis: -abs(self.strides[axis])))

    def permuted(self, axes: Sequence[int]) -> View:
        shape, strides = self.shape, self.strides
        return self._with_axes(tuple([shape[axis] for axis in axes]), tuple([strides[axis] for axis in axes]))

    def sliced(self, axis: int, start: int, length: int, step: int = 1) -> View:
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        strides = (*self.strides[:axis], self.strides[axis] * step, *self.strides[axis + 1 :])
        return View(self.storage, self.dtype, shape, strides, self.offset + start * self.strides[axis])

    def broadcast(self, shape: Shape) -> View:
        if shape == self.shape:
            return self
        return View(
            self.storage, self.dtype, shape, _broadcast_strides(self.shape, self.strides, shape), self.offset
        )

    def unsqueezed(self, axis: int, count: int = 1) -> View:
        """The same elements, with `count` new axes of length 1 before `axis`."""
        shape = self.shape[:axis] + (1,) * count + self.shape[axis:]
        return self._with_axes(shape, self.strides[:axis] + (0,) * count + self.strides[axis:])

    def reshaped(self, shape: Shape) -> View | None:
        """The same elements in row-major order under another shape, or None if that takes a copy."""
        strides = _reshaped_strides(self.shape, self.strides, shape)
        return None if strides is None else View(self.storage, self.dtype, shape, strides, self.offset)

    def array(self, memory: NDArray[np.uint8]) -> NDArray[Any]:
        """This view over its storage's bytes.

        Types that NumPy lacks come as uint8 with two last axes, blocks and a block's bytes; for bf16 a
        block is one element.
        """
        dtype = self.dtype
        shape = self.shape
        strides = tuple(stride // dtype.block_size * dtype.block_bytes for stride in self.strides)
        if dtype.is_blocked:
            shape, strides = (*shape[:-1], shape[-1] // dtype.block_size), (*strides[:-1], dtype.block_bytes)
        if dtype.numpy is None:
            shape, strides = (*shape, dtype.block_bytes), (*strides, 1)
        if self.size == 0:
            return np.empty(shape, dtype.numpy or np.uint8)
        return np.ndarray(shape, dtype.numpy or np.uint8, memory, self.byte_offset, strides)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


# Networks repeat a few geometries, so what follows from one is worked out once.
@functools.lru_cache(4096)
def _byte_range(dtype: DType, shape: Shape, strides: Shape, offset: int) -> tuple[int, int]:
    if 0 in shape:
        return 0, 0
    reaches = [(n - 1) * stride for n, stride in zip(shape, strides, strict=True)]
    first = offset + sum(reach for reach in reaches if reach < 0)
    last = offset + sum(reach for reach in reaches if reach > 0)
    return dtype.nbytes(first), dtype.nbytes(last + 1)


@functools.lru_cache(4096)
def _reshaped_strides(old: Shape, old_strides: Shape, new: Shape) -> Shape | None:
    view = View(Storage(0), F32, old, old_strides)
    if view.size == 0 or view.is_dense:
        return dense_strides(new)
    (merged,) = merge_axes([view])
    runs = list(zip(merged.shape, merged.strides, strict=True))
    strides: list[int] = []
    length, stride = runs.pop()
    for n in reversed(new):
        if length == 1 and n > 1:
            length, stride = runs.pop()
        if length % n:
            return None
        strides.insert(0, stride)
        length, stride = length // n, stride * n
    return tuple(strides)


@functools.lru_cache(4096)
def _broadcast_strides(old: Shape, strides: Shape, new: Shape) -> Shape:
    added = len(new) - len(old)
    kept = zip(old, new[added:], strides, strict=True)
    return (0,) * added + tuple(stride if before == after else 0 for before, after, stride in kept)


@functools.lru_cache(4096)
def dense_strides(shape: Shape, order: Shape | None = None) -> Shape:
    """Strides without gaps, with the axes in `order` from slowest to fastest."""
    strides = [0] * len(shape)
    step = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def merge_axes(views: Sequence[View]) -> list[View]:
    """Views of one shape with as few axes as keep their elements paired in order; one axis at least."""
    shape: list[int] = []
    strides: list[list[int]] = []
    for axis, length in enumerate(views[0].shape):
        if length == 1:
            continue
        current = [view.strides[axis] for view in views]
        if shape and strides[-1] == [stride * length for stride in current]:
            shape[-1] *= length
            strides[-1] = current
        else:
            shape.append(length)
            strides.append(current)
    if not shape:
        shape, strides = [1], [[1] * len(views)]
    return [
        view._with_axes(tuple(shape), tuple([axis[index] for axis in strides]))
        for index, view in enumerate(views)
    ]
