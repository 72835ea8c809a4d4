"""Defines the ops that find, sort and scatter by index. Of equal values, the earlier always comes first."""

from __future__ import annotations

from dataclasses import dataclass

from convolt.formats.dtypes import F32, I32, DType
from convolt.graph.definitions.checks import FLOATS, require
from convolt.graph.node import Node, Op, Shape

COMBINATIONS = ("replace", "add", "multiply", "max", "min")


def _lines(op: str, x: Node) -> Shape:
    """Checks an input `[outer, length, inner]`, whose lines lie along the middle axis."""
    require(len(x.shape) == 3, op, f"the input needs 3 axes, not {list(x.shape)}")
    require(x.dtype in (*FLOATS, I32), op, f"cannot take {x.dtype}; cast it first")
    return x.shape


@dataclass(frozen=True)
class ArgExtreme(Op):
    """Gives the index of each line's largest or smallest value. A NaN counts as both."""

    largest: bool

    @property
    def name(self) -> str:  # type: ignore[override]
        return "argmax" if self.largest else "argmin"

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        outer, length, inner = _lines(self.name, *inputs)
        require(length > 0, self.name, "there are no values to choose from")
        return (outer, 1, inner), I32

    def cut_unit(self, axis: int, result: Shape) -> int:
        return int(axis != 1)


@dataclass(frozen=True)
class ArgSort(Op):
    """Gives the indices that would sort each line. A NaN is larger than any number."""

    name = "argsort"
    descending: bool

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        return _lines(self.name, *inputs), I32

    def cut_unit(self, axis: int, result: Shape) -> int:
        return int(axis != 1)


@dataclass(frozen=True)
class ScatterRows(Op):
    """Combines `updates [count, width]`, in turn, with the rows of `table [rows, width]` that `places` names.

    `places [count]` must ascend. If one is out of range, the whole result is NaN, or -1 for integers.
    """

    name = "scatter"
    combination: str

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        table, places, updates = inputs
        require(self.combination in COMBINATIONS, self.name, f"there is no combination {self.combination!r}")
        fits = len(table.shape) == 2 and len(places.shape) == 1 and places.size > 0
        shapes = [list(node.shape) for node in inputs]
        require(fits and updates.shape == (places.size, table.shape[1]), self.name, f"{shapes} do not fit")
        are_integers = table.dtype == updates.dtype == I32
        are_floats = table.dtype in FLOATS and updates.dtype in FLOATS
        types = ", ".join(str(node.dtype) for node in inputs)
        require(places.dtype == I32 and (are_integers or are_floats), self.name, f"cannot take {types}")
        return table.shape, I32 if are_integers else F32
