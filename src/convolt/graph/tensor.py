"""The stand-in for an array while a function is traced."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from convolt.errors import UsageError
from convolt.formats.dtypes import F32, I32
from convolt.graph.definitions.checks import require
from convolt.graph.definitions.elementwise import Copy, elementwise
from convolt.graph.definitions.leaves import constant
from convolt.graph.definitions.matrix import MatMul
from convolt.graph.definitions.movement import Expand, Permute, Reshape, Slice
from convolt.graph.host_array import host_array
from convolt.graph.host_bytes import HostBytes
from convolt.graph.node import Node, Op, Shape, Stage

# A Tensor, or anything that `host_array` accepts, which becomes a constant.
TensorLike = Any


class Tensor:
    """Has a shape and a type but no values. Takes arithmetic, `@`, slices, `reshape` and `permute`."""

    __slots__ = ("_node",)
    __array_ufunc__ = None  # makes `array + tensor` come here

    def __init__(self, node: Node) -> None:
        self._node = node

    @property
    def shape(self) -> Shape:
        return self._node.shape

    @property
    def ndim(self) -> int:
        return len(self._node.shape)

    @property
    def dtype(self) -> str:
        return self._node.dtype.name

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        sizes = _flatten("reshape", shape)
        if (
            -1 in sizes
            and sizes.count(-1) == 1
            and (known := -math.prod(sizes)) > 0
            and self._node.size % known == 0
        ):
            sizes = tuple(self._node.size // known if size == -1 else size for size in sizes)
        return self if sizes == self._node.shape else Tensor(Node.apply(_reshape(sizes), self._node))

    def permute(self, *axes: int | Sequence[int]) -> Tensor:
        op = _permute(_flatten("permute", axes), self.ndim)
        return self if op is None else Tensor(Node.apply(op, self._node))

    def transpose(self, dim0: int, dim1: int) -> Tensor:
        order = list(range(self.ndim))
        first, second = (axis_index("transpose", dim, self.ndim) for dim in (dim0, dim1))
        order[first], order[second] = second, first
        return self.permute(order)

    def expand(self, *shape: int | Sequence[int]) -> Tensor:
        """Repeats axes of length 1, and adds axes in front, without a copy. -1 keeps a length."""
        sizes = _flatten("expand", shape)
        added = len(sizes) - self.ndim
        require(added >= 0, "expand", f"{list(self.shape)} cannot become {list(sizes)}")
        x = self.reshape((1,) * added + self.shape)
        sizes = tuple(old if new == -1 else new for old, new in zip(x.shape, sizes, strict=True))
        return x if sizes == x.shape else apply(Expand(sizes), x)

    def __getitem__(self, key: Any) -> Tensor:
        if type(key) is int and self.ndim and -(size := self.shape[0]) <= key < size:  # as in unpacking
            picked = self if size == 1 else apply(_row(key % size, self.shape), self)
            return picked.reshape(self.shape[1:])
        ranges: list[range] = []
        shape: list[int] = []
        for item in _spell_out(key if isinstance(key, tuple) else (key,), self.ndim):
            if item is None or isinstance(item, bool):  # as in PyTorch, False adds an empty axis
                shape.append(int(item is not False))
                continue
            size = self.shape[len(ranges)]
            if isinstance(item, slice):
                require(item.step is None or item.step > 0, "slice", "the step must be positive")
                ranges.append(range(size)[item])
                shape.append(len(ranges[-1]))
            else:
                require(-size <= item < size, "slice", f"index {item} is outside an axis of {size}")
                ranges.append(range(item % size, item % size + 1))
        whole = all(len(kept) == size for kept, size in zip(ranges, self.shape, strict=True))
        picked = self if whole else apply(Slice(tuple(ranges)), self)
        return (picked if math.prod(shape) == picked._node.size else picked[None][:0]).reshape(shape)

    def __eq__(self, other: object) -> bool:
        """Refuses numbers and arrays, as Python would answer False and `x * (x == 0)` would be all zeros."""
        require(not isinstance(other, Real | np.ndarray), "==", "a traced tensor has no values to compare")
        return self is other

    __hash__ = object.__hash__

    def __iter__(self) -> Any:
        return (self[index] for index in range(self.shape[0]))

    def __add__(self, other: TensorLike) -> Tensor:
        return pointwise("add", self, other)

    def __sub__(self, other: TensorLike) -> Tensor:
        return pointwise("sub", self, other)

    def __rsub__(self, other: TensorLike) -> Tensor:
        return pointwise("rsub", self, other)

    def __mul__(self, other: TensorLike) -> Tensor:
        return pointwise("mul", self, other)

    def __truediv__(self, other: TensorLike) -> Tensor:
        return pointwise("div", self, other)

    def __rtruediv__(self, other: TensorLike) -> Tensor:
        return pointwise("rdiv", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __pow__(self, exponent: float) -> Tensor:
        require(isinstance(exponent, Real), "pow", f"the exponent must be a number, not {exponent!r}")
        x = as_floats(self)
        if exponent in (1, 2, 3):  # a GPU's general power goes through a logarithm, and is not exact
            return functools.reduce(operator.mul, [x] * int(exponent))
        if exponent in (0.5, -0.5):
            return pointwise("sqrt", x) if exponent > 0 else 1 / pointwise("sqrt", x)
        return pointwise("pow", x, exponent)

    def __neg__(self) -> Tensor:
        return self * -1

    def __matmul__(self, other: TensorLike) -> Tensor:
        return matmul(self, other)

    def __rmatmul__(self, other: TensorLike) -> Tensor:
        return matmul(other, self)

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise UsageError("a traced tensor has no values: use convolt.ops on it, inside convolt.compile")

    __bool__ = __float__ = __array__

    def __repr__(self) -> str:
        return f"Tensor({self.dtype}{list(self.shape)})"


_ARRAYS = (Tensor, np.ndarray)

# Networks repeat a few of these ops, and to make one takes longer than to find it.
_reshape = functools.lru_cache(1024)(Reshape)


@functools.lru_cache(1024)
def _permute(axes: Shape, rank: int) -> Permute | None:
    order = tuple(axis_index("permute", axis, rank) for axis in axes)
    return None if order == tuple(range(rank)) else Permute(order)


@functools.lru_cache(1024)
def _row(index: int, shape: Shape) -> Slice:
    return Slice((range(index, index + 1), *map(range, shape[1:])))


def node_of(value: TensorLike) -> Node:
    """A tensor's node, or a constant with the values that an array has now."""
    if isinstance(value, Tensor):
        return value._node
    data, shape, dtype = host_array(value)
    if dtype.numpy is not None and not data.flags.c_contiguous:
        # A transposed array is a view of a dense one, which takes no reordering and shares its copy.
        order = sorted(range(data.ndim), key=lambda axis: -data.strides[axis])
        if (dense := data.transpose(order)).flags.c_contiguous:
            return Node.apply(Permute(tuple(map(order.index, range(data.ndim)))), node_of(dense))
    return constant(HostBytes.snapshot(data), shape, dtype)


def from_file(values: object, read_again: Callable[[], object], path: Path) -> Tensor:
    """A constant that takes over values from a file. The host lets go of them once a device has them."""
    data, shape, dtype = host_array(values)
    return Tensor(
        constant(HostBytes.from_file(data, lambda: host_array(read_again()).data, path), shape, dtype)
    )


def as_tensor(value: TensorLike) -> Tensor:
    return value if isinstance(value, Tensor) else Tensor(node_of(value))


def as_floats(value: TensorLike) -> Tensor:
    """Converts integers and blocks to floats, for the ops that have no kernel for them."""
    tensor = value if isinstance(value, Tensor) else Tensor(node_of(value))
    dtype = tensor._node.dtype
    return apply(Copy(F32), tensor) if dtype.is_blocked or dtype == I32 else tensor


def apply(op: Op, *inputs: TensorLike) -> Tensor:
    return Tensor(Node.apply(op, *map(node_of, inputs)))


def pointwise(function: str, x: TensorLike, operand: TensorLike | None = None) -> Tensor:
    second: Node | float | None = None
    if operand is not None:
        is_number = not isinstance(operand, _ARRAYS) and isinstance(operand, Real)  # which is slow to tell
        second = float(operand) if is_number else as_floats(operand)._node
    return Tensor(elementwise(as_floats(x)._node, Stage(function, second)))


def matmul(input: TensorLike, other: TensorLike) -> Tensor:
    """The matrix product, with NumPy's rules for vectors and batches."""
    left, right = as_floats(input), as_floats(other)
    require(min(left.ndim, right.ndim) > 0, "matmul", "an operand has no axes")
    rows = left[None] if left.ndim == 1 else left
    columns = right[None] if right.ndim == 1 else right.transpose(-1, -2)
    product = apply(MatMul(), rows, columns)
    *batch, height, width = product.shape
    return product.reshape(batch + [height] * (left.ndim > 1) + [width] * (right.ndim > 1))


def axis_index(op: str, axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise UsageError(f"{op}: there is no axis {axis} in a tensor of {rank} axes")
    return axis % rank


def integers(op: str, what: str, values: Any) -> Shape:
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise UsageError(f"{op}: {what} must be whole numbers, not {values!r}") from None


def _flatten(op: str, arguments: tuple[Any, ...]) -> Shape:
    listed = (
        len(arguments) == 1
        and type(arguments[0]) is not int
        and isinstance(arguments[0], (tuple, list, Sequence))
    )
    return integers(op, "the arguments", arguments[0] if listed else arguments)


def _spell_out(key: tuple[Any, ...], rank: int) -> list[Any]:
    """An index with one item for each axis, besides its `None`s."""
    for item in key:
        basic = item is None or item is ... or isinstance(item, slice | int | np.integer)
        require(basic, "slice", f"cannot index with {type(item).__name__}; see ops.get_rows")
    require(sum(isinstance(item, bool) for item in key) <= 1, "slice", "takes True or False only once")
    missing = rank - sum(not (item is None or item is ... or isinstance(item, bool)) for item in key)
    require(missing >= 0 and key.count(...) <= 1, "slice", f"too many indices for {rank} axes")
    at = key.index(...) if ... in key else len(key)
    return [*key[:at], *[slice(None)] * missing, *key[at + 1 :]]
