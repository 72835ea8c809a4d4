"""Defines means and norms. A norm's scale and shift are epilogue stages, as is an activation after it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from convolt.formats.dtypes import F32, DType
from convolt.graph.definitions.checks import require, require_floats
from convolt.graph.node import Cut, Node, Op, OpPart, Shape


@dataclass(frozen=True)
class RowNorm(Op):
    """Divides each row along the last axis by its root mean square, after removing its mean if `centred`."""

    takes_epilogue = True
    centred: bool
    eps: float

    @property
    def name(self) -> str:  # type: ignore[override]
        return "layer_norm" if self.centred else "rms_norm"

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        (x,) = inputs
        require_floats(self.name, x)
        return x.shape, F32

    def cut_unit(self, axis: int, result: Shape) -> int:
        return int(axis < len(result) - 1)


@dataclass(frozen=True)
class GroupNorm(Op):
    """Gives each group of channels of each item of `[N, C, *spatial]` mean 0 and variance 1."""

    name = "group_norm"
    takes_epilogue = True
    follows_input_layout = True
    groups: int
    eps: float

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        (x,) = inputs
        require_floats(self.name, x)
        require(2 <= len(x.shape) <= 5, self.name, f"the input needs 2 to 5 axes, not {list(x.shape)}")
        divides = self.groups > 0 and x.shape[1] % self.groups == 0
        require(divides, self.name, f"{self.groups} groups do not divide {x.shape[1]} channels")
        return x.shape, F32

    def cut_unit(self, axis: int, result: Shape) -> int:
        return {0: 1, 1: result[1] // self.groups}.get(axis, 0)

    def part(self, axis: int, span: range, result: Shape, *inputs: Shape) -> OpPart:
        groups = self.groups * len(span) // result[1] if axis else self.groups
        return OpPart(replace(self, groups=groups), (Cut(axis, span),))


@dataclass(frozen=True)
class Mean(Op):
    """Averages along `axes`, which stay in the result with length 1."""

    name = "mean"
    follows_input_layout = True
    axes: Shape

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        (x,) = inputs
        require_floats(self.name, x)
        require(len(set(self.axes)) == len(self.axes), self.name, f"{list(self.axes)} names an axis twice")
        require(
            all(x.shape[axis] for axis in self.axes), self.name, f"{list(x.shape)} has nothing to average"
        )
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(x.shape)), F32

    def cut_unit(self, axis: int, result: Shape) -> int:
        return int(axis not in self.axes)
