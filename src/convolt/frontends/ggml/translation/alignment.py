"""Elementwise work in the shape of the node that makes its operand, where the compiler can fuse the two."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from convolt.frontends.ggml.translation.strided import Axis, Strided, locate, merged
from convolt.graph.node import Shape
from convolt.graph.tensor import Tensor, node_of
from convolt.graph.view import dense_strides


class _Factor(NamedTuple):
    """A part of one axis, along which every operand has one stride."""

    axis: int
    unit: int  # how many of the axis's positions one step covers
    length: int
    strides: Shape


def elementwise(function: Callable[..., Tensor], *operands: Strided) -> Strided:
    """Applies `function` to operands of one shape, with the others arranged as the first one's node is."""
    first = operands[0]
    if len(operands) == 1 and first.is_whole:
        return first._replace(node=node_of(function(Tensor(first.node))))
    factors = _factors(operands)
    if factors is None:
        return Strided.of(function(*(operand.tensor() for operand in operands)))

    moving = sorted((each for each in factors if any(each.strides)), key=lambda each: -each.strides[0])
    arranged = _arranged(operands, _by_axis(moving, first.node.shape))
    if not arranged or any(len(axis) > 1 for operand in arranged for axis in operand.axes):
        arranged = _arranged(operands, [[factor] for factor in moving] or [[]])
    result = function(*(operand.unrepeated().tensor() for operand in arranged))

    strides = dict(zip(moving, dense_strides(tuple(factor.length for factor in moving)), strict=True))
    axes = (
        merged((factor.length, strides.get(factor, 0)) for factor in factors if factor.axis == axis)
        for axis in range(len(first.axes))
    )
    return Strided(node_of(result), tuple(axes))


def _factors(operands: Sequence[Strided]) -> list[_Factor] | None:
    """Cuts each axis wherever an operand's run or an axis of the first one's node ends, if those nest."""
    first = operands[0]
    found = locate(first.node.shape or (1,), first.axes, first.offset)
    if found is None:
        return None
    factors = []
    for axis, moves in enumerate(found.moves):
        cuts = {1}
        for runs in moves, *(operand.axes[axis] for operand in operands):
            cuts.update(itertools.accumulate((run[0] for run in reversed(runs)), int.__mul__))
        for outer, unit in itertools.pairwise(sorted(cuts, reverse=True)):
            if outer % unit:
                return None
            strides = tuple(_stride_at(operand.axes[axis], unit) for operand in operands)
            factors.append(_Factor(axis, unit, outer // unit, strides))
    return factors


def _stride_at(axis: Axis, unit: int) -> int:
    *slower, (length, stride) = axis
    return stride * unit if unit < length else _stride_at(tuple(slower), unit // length)


def _by_axis(factors: Sequence[_Factor], shape: Shape) -> list[list[_Factor]]:
    """The factors that make up each axis of the first one's node; nothing unless they make up all of it."""
    if merged((each.length, each.strides[0]) for each in factors) != merged([(math.prod(shape), 1)]):
        return []
    return [
        [factor for factor in factors if unit <= factor.strides[0] < unit * length]
        for length, unit in zip(shape, dense_strides(shape), strict=True)
    ]


def _arranged(operands: Sequence[Strided], groups: Sequence[Sequence[_Factor]]) -> list[Strided]:
    return [
        operand._replace(
            axes=tuple(merged((each.length, each.strides[at]) for each in group) for group in groups)
        )
        for at, operand in enumerate(operands if groups else ())
    ]
