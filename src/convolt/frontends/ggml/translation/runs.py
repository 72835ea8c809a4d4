"""The arithmetic of nested strides. Networks repeat their layers, so most answers are remembered."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from convolt.graph.node import Shape
from convolt.graph.view import dense_strides

Run = tuple[int, int]  # a length and a stride, where a stride of 0 repeats
Axis = tuple[Run, ...]  # nested runs, the slowest first; an axis of length 1 has none
Axes = tuple[Axis, ...]

remembered = functools.lru_cache(4096)


class Move(NamedTuple):
    """A run that stays within one axis of some shape."""

    length: int
    axis: int
    step: int  # 0 repeats


class Location(NamedTuple):
    starts: list[int]  # the first element's index
    moves: list[list[Move]]  # for each axis that was located, the slowest first


@remembered
def axes_of(shape: Shape, strides: Shape) -> Axes:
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


@remembered
def shape_of(axes: Axes) -> Shape:
    return tuple(math.prod(length for length, _ in axis) for axis in axes)


@remembered
def counts_up(axes: Axes, size: int, in_any_order: bool = False) -> bool:
    """Whether the runs visit each of `size` elements once, from the first to the last."""
    runs = list(itertools.chain(*axes))
    if in_any_order:
        runs.sort(key=lambda run: -run[1])
    return merged(runs) == merged([(size, 1)])


@remembered
def tiled(axes: Axes, shape: Shape) -> Axes:
    """Repeats each axis as a whole, as often as fits in `shape`."""
    repeats = (new // old for new, old in zip(shape, shape_of(axes), strict=True))
    return tuple(merged([(count, 0), *axis]) for count, axis in zip(repeats, axes, strict=True))


@remembered
def composed(inner: Axes, shape: Shape, strides: Shape, offset: int) -> tuple[Axes, int] | None:
    """The runs and offset of a view of the elements that `inner` visits, if runs can describe that."""
    runs = merged(itertools.chain(*inner)) or ((1, 1),)
    found = locate([length for length, _ in runs], axes_of(shape, strides), offset)
    if found is None:
        return None
    axes = tuple(merged((n, step * runs[axis][1]) for n, axis, step in moves) for moves in found.moves)
    return axes, sum(index * stride for index, (_, stride) in zip(found.starts, runs, strict=True))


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


@remembered
def as_box(shape: Shape, axes: Axes, offset: int) -> tuple[Shape, Location] | None:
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
