"""Elementwise ops whose results are exact on every device: comparisons, choices, rounding, and integers."""

from __future__ import annotations

from dataclasses import dataclass

from convolt.formats.dtypes import F32, I32, DType
from convolt.graph.definitions.checks import FLOATS, broadcast_shapes, require, require_floats
from convolt.graph.node import Node, Op, Shape

COMPARISONS = ("equal", "less", "less_equal")  # 1 or 0, of two integers or two floats; 0 beside a NaN
ROUNDINGS = ("floor", "ceil", "round")  # `round` takes halves to even
# These wrap round. `divide` truncates, and by 0 gives 0. Shifts count modulo 32, and keep the sign.
INTEGER_FUNCTIONS = ("add", "subtract", "multiply", "divide", "and", "or", "xor", "shift_left", "shift_right")
FUNCTIONS = ("where", *COMPARISONS, *ROUNDINGS, *INTEGER_FUNCTIONS)


@dataclass(frozen=True)
class Exact(Op):
    """Applies a function to inputs that broadcast. `where` takes its first where its third is not 0."""

    function: str

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.function

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        name = self.function
        require(name in FUNCTIONS, "exact", f"there is no function {name!r}")
        count = 3 if name == "where" else 1 if name in ROUNDINGS else 2
        require(len(inputs) == count, name, f"needs {count} inputs, not {len(inputs)}")
        values, types = inputs[:2], ", ".join(str(node.dtype) for node in inputs)
        are_integers = all(node.dtype == I32 for node in values)
        if name in ROUNDINGS:
            require_floats(name, *inputs)
        are_floats = name not in INTEGER_FUNCTIONS and all(node.dtype in FLOATS for node in values)
        fits = (are_integers or are_floats) and all(node.dtype == I32 for node in inputs[2:])
        require(fits, name, f"cannot take {types}")
        shape = broadcast_shapes(name, *(node.shape for node in inputs))
        return shape, I32 if are_integers or name in COMPARISONS else F32

    def cut_unit(self, axis: int, result: Shape) -> int:
        return 1
