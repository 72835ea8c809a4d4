"""Defines copies and casts. Elementwise arithmetic is a copy with an epilogue, so chains of it fuse."""

from __future__ import annotations

import math
from dataclasses import dataclass

from convolt.formats.dtypes import F32, I32, DType
from convolt.graph.definitions.checks import (
    FLOATS,
    broadcast_shapes,
    require,
    require_floats,
    require_whole_blocks,
)
from convolt.graph.node import Node, Op, Shape, Stage

# A stage's functions, computed in f32. NaN passes through all but `reaches` and a power of 0.
UNARY = (
    *("relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh", "hardswish", "mish"),
    *("abs", "exp", "log", "sqrt", "erf", "sin", "cos"),
)
BINARY = (
    *("add", "sub", "rsub", "mul", "div", "rdiv", "max", "min", "prelu", "pow"),
    "elu",  # the operand is alpha
    "softplus",  # the operand is the threshold above which a value stays as it is
    "reaches",  # 1 where the value is NaN or at least the operand, else 0
)

# The function that gives the same result with value and operand swapped.
SWAPPED = {
    "add": "add",
    "mul": "mul",
    "max": "max",
    "min": "min",
    "sub": "rsub",
    "rsub": "sub",
    "div": "rdiv",
    "rdiv": "div",
}


@dataclass(frozen=True)
class Copy(Op):
    """Converts each element to `dtype`. Floats become i32 by truncation.

    As a step, it converts to the output view's type, and copies raw bytes if both views have one type
    and there is no epilogue. Only floats have an epilogue.
    """

    name = "copy"
    takes_epilogue = True
    names_its_type = True
    follows_input_layout = True
    dtype: DType = F32

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        (x,) = inputs
        require_whole_blocks("cast", x.shape, self.dtype)
        types = {x.dtype, self.dtype}
        convertible = I32 not in types or types <= {I32, *FLOATS}
        require(convertible, "cast", f"{x.dtype} does not convert to {self.dtype}; go through f32")
        return x.shape, self.dtype

    def cut_unit(self, axis: int, result: Shape) -> int:
        return 1


@dataclass(frozen=True)
class MixPairs(Op):
    """Turns each pair `(x, y)` of neighbours on the last axis into `x * first + y * second`.

    The inputs are the pairs, `first` and `second`. Their last axes have one length, and the others broadcast.
    Only a pass makes this op, so saved programs have no name for it.
    """

    name = "mix_pairs"
    follows_input_layout = True

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        require_floats(self.name, *inputs)
        shape = inputs[0].shape
        fits = broadcast_shapes(self.name, *(node.shape for node in inputs)) == shape and shape[-1] % 2 == 0
        require(fits, self.name, f"{list(shape)} needs whole pairs, and factors that are no larger")
        return shape, F32

    def flops(self, result: Shape, *inputs: Shape) -> int:
        return 3 * math.prod(result)

    def cut_unit(self, axis: int, result: Shape) -> int:
        return 2 if axis == len(result) - 1 else 1


_TO_F32 = Copy()


def elementwise(x: Node, stage: Stage[Node]) -> Node:
    other = stage.tensor or x
    if x.dtype is not F32 or other.dtype is not F32:
        require_floats(stage.function, x, other)
    shape = x.shape if other.shape == x.shape else broadcast_shapes(stage.function, x.shape, other.shape)
    return Node(_TO_F32, (x,), shape, F32, (stage,))
