"""Defines the ops over the rows of matrices. Their weights and tables may be quantised."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from convolt.formats.dtypes import F32, I32, DType
from convolt.graph.definitions.checks import broadcast_shapes, require, require_floats
from convolt.graph.node import Cut, Node, Op, OpPart, Shape


@dataclass(frozen=True)
class MatMul(Op):
    """Multiplies `x [..., M, K]` by the transpose of `weight [..., N, K]`. The leading axes broadcast."""

    name = "matmul"
    takes_epilogue = True
    is_contraction = True

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        x, weight = inputs
        require_floats(self.name, x)
        require(weight.dtype != I32, self.name, "the weight cannot be i32; cast it first")
        require(min(len(x.shape), len(weight.shape)) >= 2, self.name, "both operands need 2 axes or more")
        require(
            x.shape[-1] == weight.shape[-1] > 0,
            self.name,
            f"the input {list(x.shape)} has rows of {x.shape[-1]}, "
            f"but the other operand expects {weight.shape[-1]}",
        )
        batch = broadcast_shapes(self.name, x.shape[:-2], weight.shape[:-2])
        return (*batch, x.shape[-2], weight.shape[-2]), F32

    def flops(self, result: Shape, *inputs: Shape) -> int:
        return 2 * math.prod(result) * inputs[0][-1]

    def cut_unit(self, axis: int, result: Shape) -> int:
        return 1

    def part(self, axis: int, span: range, result: Shape, *inputs: Shape) -> OpPart:
        rows, columns = (Cut(len(shape) - 2, span) for shape in inputs)
        if axis < len(result) - 2:
            return super().part(axis, span, result, *inputs)
        return OpPart(self, (rows, None) if axis == len(result) - 2 else (None, columns))


@dataclass(frozen=True)
class GetRows(Op):
    """Looks up `indices [*batch, R]` in `table [*batch, rows, N]`, giving `[*batch, R, N]`, decoded.

    Indices that the host can see are checked before a run. One that is out of range all the same gives a
    row of NaN (all bits set, so -1 in an i32 table) and reads nothing.
    """

    name = "get_rows"

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        table, indices = inputs
        require(indices.dtype == I32, self.name, f"indices must be integers, not {indices.dtype}")
        require(
            len(table.shape) == len(indices.shape) + 1 >= 2 and table.shape[:-2] == indices.shape[:-1],
            self.name,
            f"indices {list(indices.shape)} do not share the batch axes of the table {list(table.shape)}",
        )
        return (*indices.shape, table.shape[-1]), I32 if table.dtype == I32 else F32

    def index_limits(self, *shapes: Shape) -> Mapping[int, int]:
        return {1: shapes[0][-2]}

    def cut_unit(self, axis: int, result: Shape) -> int:
        return int(axis < len(result) - 1)

    def part(self, axis: int, span: range, result: Shape, *inputs: Shape) -> OpPart:
        return OpPart(self, (Cut(axis, span) if axis < len(result) - 2 else None, Cut(axis, span)))


@dataclass(frozen=True)
class Softmax(Op):
    name = "softmax"
    follows_input_layout = True
    axis: int

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        (x,) = inputs
        require_floats(self.name, x)
        return x.shape, F32

    def cut_unit(self, axis: int, result: Shape) -> int:
        return int(axis != self.axis)
