"""A tensor as a choice of another's elements, so that a chain of views and CONTs becomes one view, or none.

ggml lays data out again before most ops. Here that only changes how a node's elements are addressed, and
the compiler chooses the layouts.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from convolt import ops
from convolt.frontends.ggml.translation.runs import (
    Axes,
    Location,
    as_box,
    axes_of,
    composed,
    counts_up,
    shape_of,
    tiled,
)
from convolt.graph.definitions.movement import Reshape
from convolt.graph.node import Node, Shape
from convolt.graph.tensor import Tensor, node_of
from convolt.graph.view import dense_strides


class Strided(NamedTuple):
    """The offset and the strides count the node's elements in row-major order, wherever they will lie."""

    node: Node
    axes: Axes
    offset: int = 0

    @staticmethod
    def of(tensor: Tensor) -> Strided:
        return Strided(node_of(tensor), axes_of(tensor.shape, dense_strides(tensor.shape)))

    @property
    def shape(self) -> Shape:
        return shape_of(self.axes)

    @property
    def is_in_order(self) -> bool:
        """Whether it is its node under another shape."""
        return counts_up(self.axes, self.node.size)

    @property
    def is_whole(self) -> bool:
        """Whether it has each of its node's elements exactly once."""
        return counts_up(self.axes, self.node.size, True)

    def permuted(self, order: Iterable[int]) -> Strided:
        return Strided(self.node, tuple(self.axes[axis] for axis in order), self.offset)

    def reshaped(self, shape: Shape) -> Strided:
        return self if shape == self.shape else self.window(shape, dense_strides(shape))

    def sliced(self, axis: int, start: int, length: int) -> Strided:
        shape = self.shape
        if length == shape[axis]:
            return self
        strides = dense_strides(shape)
        return self.window((*shape[:axis], length, *shape[axis + 1 :]), strides, start * strides[axis])

    def tiled(self, shape: Shape) -> Strided:
        """Repeats each axis as a whole, which is how ggml broadcasts."""
        return Strided(self.node, tiled(self.axes, shape), self.offset)

    def window(self, shape: Shape, strides: Shape, offset: int = 0) -> Strided:
        """A view of this tensor's elements as they would lie if it were dense."""
        if (found := composed(self.axes, shape, strides, offset)) is None:
            return Strided(node_of(self.tensor()), axes_of(shape, strides), offset)
        return Strided(self.node, found[0], self.offset + found[1])

    def unrepeated(self) -> Strided:
        """Returns the value with length 1 on each axis that only repeats, for an op that broadcasts."""
        axes = (axis if any(stride for _, stride in axis) else () for axis in self.axes)
        return Strided(self.node, tuple(axes), self.offset)

    def tensor(self) -> Tensor:
        if self.is_in_order:
            return reshaped(Tensor(self.node), self.shape)
        # The node's own axes come first, as merging two of them may take a copy.
        for shape in self.node.shape or (1,), (self.node.size,):
            if boxed := as_box(shape, self.axes, self.offset):
                return reshaped(_cut_box(self.node, *boxed), self.shape)
        return self._gathered()

    def image(self) -> Tensor:
        """Returns the value as `[N, C, *spatial]`. If that takes a copy, its channels are last."""
        if all(len(axis) <= 1 for axis in self.axes):
            return self.tensor()
        last = len(self.axes) - 1
        return self.permuted([0, *range(2, last + 1), 1]).tensor().permute(0, last, *range(1, last))

    def _gathered(self) -> Tensor:
        """Rows that overlap, or that straddle the node's, are no slice of any reshape."""
        indices = np.array(self.offset, np.int32)
        for length, stride in itertools.chain(*self.axes):
            indices = indices[..., None] + np.arange(length, dtype=np.int32) * stride
        rows = ops.get_rows(reshaped(Tensor(self.node), (self.node.size, 1)), indices.reshape(-1))
        same_type = rows if rows.dtype == self.node.dtype.name else ops.cast(rows, self.node.dtype.name)
        return same_type.reshape(self.shape)


def reshaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Skips any reshape that came just before, which might have needed a copy."""
    node = node_of(tensor)
    if node.shape == shape:
        return tensor
    return Tensor(node.inputs[0] if isinstance(node.op, Reshape) else node).reshape(shape)


def _cut_box(node: Node, shape: Shape, location: Location) -> Tensor:
    moves = list(itertools.chain(*location.moves))
    slices = [slice(start, start + 1) for start in location.starts]
    used = []
    for length, axis, step in moves:
        if step:
            start = location.starts[axis]
            slices[axis] = slice(start, start + (length - 1) * step + 1, step)
            used.append(axis)
    x = reshaped(Tensor(node), shape)[tuple(slices)]
    if used != sorted(used):
        x = x.permute([axis for axis in range(len(shape)) if axis not in used] + used)
    if len(used) == len(moves):
        return x
    return reshaped(x, [move.length if move.step else 1 for move in moves]).expand([n for n, _, _ in moves])
