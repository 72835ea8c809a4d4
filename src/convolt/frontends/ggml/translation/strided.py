"""A tensor as a choice of another's elements, so that a chain of views and CONTs becomes one view, or none.

ggml lays data out again before most ops. Here that only changes how a node's elements are addressed, and
the compiler chooses the layouts.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from convolt import ops
from convolt.graph.definitions.movement import Reshape
from convolt.graph.node import Node, Shape
from convolt.graph.tensor import Tensor, node_of
from convolt.graph.view import dense_strides

Run = tuple[int, int]  # a length and a stride, where a stride of 0 repeats
Axis = tuple[Run, ...]  # nested runs, the slowest first; an axis of length 1 has none


class Move(NamedTuple):
    """A run that stays within one axis of some shape."""

    length: int
    axis: int
    step: int  # 0 repeats


class Location(NamedTuple):
    starts: list[int]  # the first element's index
    moves: list[list[Move]]  # for each axis that was located, the slowest first


class Strided(NamedTuple):
    """The offset and the strides count the node's elements in row-major order, wherever they will lie."""

    node: Node
    axes: tuple[Axis, ...]
    offset: int = 0

    @staticmethod
    def of(tensor: Tensor) -> Strided:
        return Strided(node_of(tensor), axes_of(tensor.shape, dense_strides(tensor.shape)))

    @property
    def shape(self) -> Shape:
        return tuple(math.prod(length for length, _ in axis) for axis in self.axes)

    @property
    def is_in_order(self) -> bool:
        """Whether it is its node under another shape."""
        return merged(itertools.chain(*self.axes)) == merged([(self.node.size, 1)])

    @property
    def is_whole(self) -> bool:
        """Whether it has each of its node's elements exactly once."""
        runs = sorted(itertools.chain(*self.axes), key=lambda run: -run[1])
        return merged(runs) == merged([(self.node.size, 1)])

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
        repeats = (new // old for new, old in zip(shape, self.shape, strict=True))
        axes = (merged([(count, 0), *axis]) for count, axis in zip(repeats, self.axes, strict=True))
        return Strided(self.node, tuple(axes), self.offset)

    def window(self, shape: Shape, strides: Shape, offset: int = 0) -> Strided:
        """A view of this tensor's elements as they would lie if it were dense."""
        runs = merged(itertools.chain(*self.axes)) or ((1, 1),)
        found = locate([length for length, _ in runs], axes_of(shape, strides), offset)
        if found is None:
            return Strided(node_of(self.tensor()), axes_of(shape, strides), offset)
        axes = (merged((n, step * runs[axis][1]) for n, axis, step in moves) for moves in found.moves)
        start = sum(index * stride for index, (_, stride) in zip(found.starts, runs, strict=True))
        return Strided(self.node, tuple(axes), self.offset + start)

    def unrepeated(self) -> Strided:
        """With length 1 on each axis that only repeats, for an op that broadcasts."""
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
        """As `[N, C, *spatial]`. If that takes a copy, the copy has its channels last."""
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


def axes_of(shape: Shape, strides: Shape) -> tuple[Axis, ...]:
    return tuple(((n, stride),) if n > 1 else () for n, stride in zip(shape, strides, strict=True))


def merged(runs: Iterable[Run]) -> Axis:
    """The fewest runs that visit the same elements in the same order."""
    result: list[Run] = []
    for length, stride in runs:
        if length == 1:
            continue
        if result and result[-1][1] == length * stride:
            length *= result.pop()[0]
        result.append((length, stride))
    return tuple(result)


def locate(shape: Sequence[int], axes: Sequence[Axis], offset: int) -> Location | None:
    """Splits runs over a dense tensor into moves along its axes, or gives None if one would wrap round."""
    units = dense_strides(tuple(shape))
    starts = [offset // unit % length for unit, length in zip(units, shape, strict=True)]
    ends = starts.copy()
    located = []
    for runs in axes:
        moves: list[Move] = []
        for length, stride in reversed(runs):
            if not stride:
                moves.append(Move(length, 0, 0))
                continue
            while length > 1:
                axis = next(axis for axis, unit in enumerate(units) if unit <= stride)
                step, stray = divmod(stride, units[axis])
                count = length if (length - 1) * step < shape[axis] else shape[axis] // step
                ends[axis] += (count - 1) * step
                fills_axis = count > 1 and count * step == shape[axis] and length % count == 0
                if stray or ends[axis] >= shape[axis] or not (count == length or fills_axis):
                    return None
                moves.append(Move(count, axis, step))
                length, stride = length // count, stride * count
        located.append(moves[::-1])
    return Location(starts, located)


def as_box(shape: Shape, axes: Sequence[Axis], offset: int) -> tuple[Shape, Location] | None:
    """Splits the axes of `shape` until each has one move at most, so that the elements are one slice."""
    found = locate(shape, axes, offset)
    if found is None:
        return None
    moves = [move for move in itertools.chain(*found.moves) if move.step]
    if len({move.axis for move in moves}) == len(moves):
        return shape, found
    finer: list[int] = []
    for axis, length in enumerate(shape):
        steps = sorted((move.step for move in moves if move.axis == axis), reverse=True)
        for outer, inner in itertools.pairwise([length, *steps[:-1], 1]):
            if outer % inner or outer == inner > 1 or len(set(steps)) < len(steps):
                return None
            finer.append(outer // inner)
    return as_box(tuple(finer), axes, offset)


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
