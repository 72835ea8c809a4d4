"""Elementwise work in the shape of the node that makes its operand, where the compiler can fuse the two."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from convolt.frontends.ggml.translation.runs import Axes, Axis, locate, merged, remembered
from convolt.frontends.ggml.translation.strided import Strided
from convolt.graph.node import Shape
from convolt.graph.tensor import Tensor, node_of
from convolt.graph.view import dense_strides


class _Factor(NamedTuple):
    """A part of one axis, along which every operand has one stride."""

    axis: int
    unit: int  # how many of the axis's positions one step covers
    length: int
    strides: Shape


class _Alignment(NamedTuple):
    operands: list[Axes]  # as the function gets them
    result: Axes  # leads from what it returns back to the operands' own shape


def elementwise(function: Callable[..., Tensor], *operands: Strided) -> Strided:
    """Applies `function` to operands of one shape, with the others arranged as the first one's node is."""
    first = operands[0]
    if len(operands) == 1 and first.is_whole:
        return Strided(node_of(function(Tensor(first.node))), first.axes)
    alignment = _align(first.node.shape or (1,), first.offset, *(operand.axes for operand in operands))
    if alignment is None:
        return Strided.of(function(*(operand.tensor() for operand in operands)))
    pairs = zip(operands, alignment.operands, strict=True)
    result = function(*(Strided(each.node, axes, each.offset).unrepeated().tensor() for each, axes in pairs))
    return Strided(node_of(result), alignment.result)


@remembered
def _align(shape: Shape, offset: int, *operands: Axes) -> _Alignment | None:
    """`shape` and `offset` are those of the first operand's node. What only repeats is computed once."""
    factors = _factors(shape, offset, operands)
    if factors is None:
        return None
    moving = sorted((each for each in factors if any(each.strides)), key=lambda each: -each.strides[0])
    arranged = _arranged(len(operands), _by_axis(moving, shape))
    if not arranged[0] or any(len(axis) > 1 for axes in arranged for axis in axes):
        arranged = _arranged(len(operands), [[factor] for factor in moving] or [[]])

    strides = dict(zip(moving, dense_strides(tuple(factor.length for factor in moving)), strict=True))
    axes = (
        merged((factor.length, strides.get(factor, 0)) for factor in factors if factor.axis == axis)
        for axis in range(len(operands[0]))
    )
    return _Alignment(arranged, tuple(axes))


def _factors(shape: Shape, offset: int, operands: Sequence[Axes]) -> list[_Factor] | None:
    """Cuts each axis wherever an operand's run or an axis of the first one's node ends, if those nest."""
    found = locate(shape, operands[0], offset)
    if found is None:
        return None
    factors = []
    for axis, moves in enumerate(found.moves):
        cuts = {1}
        for runs in moves, *(axes[axis] for axes in operands):
            cuts.update(itertools.accumulate((run[0] for run in reversed(runs)), operator.mul))
        for outer, unit in itertools.pairwise(sorted(cuts, reverse=True)):
            if outer % unit:
                return None
            strides = tuple(_stride_at(axes[axis], unit) for axes in operands)
            factors.append(_Factor(axis, unit, outer // unit, strides))
    return factors


def _stride_at(axis: Axis, unit: int) -> int:
    length, stride = axis[-1]
    return stride * unit if unit < length else _stride_at(axis[:-1], unit // length)


def _by_axis(factors: Sequence[_Factor], shape: Shape) -> list[list[_Factor]]:
    """The factors that make up each axis of the first operand's node; nothing unless they make up all."""
    if merged((each.length, each.strides[0]) for each in factors) != merged([(math.prod(shape), 1)]):
        return []
    return [
        [factor for factor in factors if unit <= factor.strides[0] < unit * length]
        for length, unit in zip(shape, dense_strides(shape), strict=True)
    ]


def _arranged(operands: int, groups: Sequence[Sequence[_Factor]]) -> list[Axes]:
    """Each operand with one axis for each group of factors."""
    return [
        tuple(merged((each.length, each.strides[operand]) for each in group) for group in groups)
        for operand in range(operands)
    ]
