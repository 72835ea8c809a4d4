"""Defines the ops that rearrange elements. They become views or copies, so they need no kernels."""

from __future__ import annotations

import math
from dataclasses import dataclass

from convolt.formats.dtypes import F32, DType
from convolt.graph.definitions.checks import require, require_floats, require_whole_blocks
from convolt.graph.node import Node, Op, Shape
from convolt.graph.view import View


class ViewOp(Op):
    def forward(self, source: View) -> View | None:
        """Returns the result as a view of its input's storage, or None if the input must be dense first."""
        raise NotImplementedError

    def backward(self, result: View, source_shape: Shape) -> View | None:
        """Returns where the input would have to lie for the result to be `result`, or None if nowhere."""
        return None


@dataclass(frozen=True)
class Reshape(ViewOp):
    name = "reshape"
    shape: Shape

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        (x,) = inputs
        fits = math.prod(self.shape) == x.size and min(self.shape, default=0) >= 0
        require(fits, self.name, f"{list(x.shape)} cannot become {list(self.shape)}")
        require_whole_blocks(self.name, self.shape, x.dtype)
        return self.shape, x.dtype

    def forward(self, source: View) -> View | None:
        return source.reshaped(self.shape)

    def backward(self, result: View, source_shape: Shape) -> View | None:
        return result.reshaped(source_shape)


@dataclass(frozen=True)
class Permute(ViewOp):
    name = "permute"
    axes: Shape

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        (x,) = inputs
        rank = len(x.shape)
        is_order = sorted(self.axes) == list(range(rank))
        require(is_order, self.name, f"{list(self.axes)} is not an order of {rank} axes")
        keeps_blocks = not x.dtype.is_blocked or self.axes[-1] == rank - 1
        require(keeps_blocks, self.name, f"the last axis holds {x.dtype}'s blocks and must stay last")
        return tuple(x.shape[axis] for axis in self.axes), x.dtype

    def forward(self, source: View) -> View:
        return source.permuted(self.axes)

    def backward(self, result: View, source_shape: Shape) -> View:
        return result.permuted([self.axes.index(axis) for axis in range(len(self.axes))])


@dataclass(frozen=True)
class Slice(ViewOp):
    name = "slice"
    ranges: tuple[range, ...]  # one for each axis, in bounds, with a positive step

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        (x,) = inputs
        shape = tuple(len(kept) for kept in self.ranges)
        if x.dtype.is_blocked:
            last, block = self.ranges[-1], x.dtype.block_size
            whole = last.step == 1 and last.start % block == 0 and len(last) % block == 0
            require(whole, self.name, f"{x.dtype} can only be cut between its blocks of {block}")
        return shape, x.dtype

    def forward(self, source: View) -> View:
        for axis, kept in enumerate(self.ranges):
            if len(kept) != source.shape[axis] or kept.step != 1:
                source = source.sliced(axis, kept.start, len(kept), kept.step)
        return source


@dataclass(frozen=True)
class Expand(ViewOp):
    name = "expand"
    follows_input_layout = True
    shape: Shape  # with as many axes as the input

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        (x,) = inputs
        fits = all(new >= 0 and old in (1, new) for old, new in zip(x.shape, self.shape, strict=True))
        require(fits, self.name, f"{list(x.shape)} cannot become {list(self.shape)}")
        return self.shape, x.dtype

    def forward(self, source: View) -> View:
        return source.broadcast(self.shape)


@dataclass(frozen=True)
class Concat(Op):
    """Joins its inputs along an axis. Where it can, each input's producer writes straight into its slice."""

    name = "cat"
    follows_input_layout = True
    axis: int

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        first, axis = inputs[0], self.axis
        rest = {(len(x.shape), x.shape[:axis], x.shape[axis + 1 :]) for x in inputs}
        shapes = [list(x.shape) for x in inputs]
        require(len(rest) == 1, self.name, f"shapes {shapes} differ beyond axis {axis}")
        shape = (*first.shape[:axis], sum(x.shape[axis] for x in inputs), *first.shape[axis + 1 :])
        if all(x.dtype == first.dtype for x in inputs):
            return shape, first.dtype
        require_floats(self.name, *inputs)
        return shape, F32
