"""Reads bits out of integers without going through f32, which rounds them past 2²⁴."""

from __future__ import annotations

from dataclasses import dataclass

from convolt.formats.dtypes import I32, DType
from convolt.graph.definitions.checks import require
from convolt.graph.node import Node, Op, Shape


@dataclass(frozen=True)
class BitField(Op):
    """Reads `width` bits of each i32, from bit `start` up, as a signed or an unsigned number."""

    name = "bit_field"
    start: int
    width: int
    signed: bool

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        (x,) = inputs
        require(x.dtype == I32, self.name, f"needs i32, not {x.dtype}")
        fits = self.start >= 0 and 0 < self.width < 32 and self.start + self.width <= 32
        require(fits, self.name, f"{self.width} bits from bit {self.start} are no part of an i32")
        return x.shape, I32

    def cut_unit(self, axis: int, result: Shape) -> int:
        return 1
