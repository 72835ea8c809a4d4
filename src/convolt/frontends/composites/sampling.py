"""Samples a tensor at positions that another gives."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from typing import Literal

from convolt import ops
from convolt.frontends.composites.exact import add, equal, floor, multiply, round_to_even
from convolt.graph.tensor import Tensor, as_floats

Mode = Literal["nearest", "linear", "cubic"]
Padding = Literal["zeros", "border", "reflection"]
_CUBIC = -0.75  # the parameter of Keys' filter


def grid_sample(x: Tensor, grid: Tensor, mode: Mode, padding: Padding, align_corners: bool) -> Tensor:
    """Samples `[N, C, *spatial]` at `[N, *out, axes]`, whose last axis runs from -1 to 1, columns first."""
    batch, channels, *lengths = x.shape
    table = x.reshape(batch, channels, math.prod(lengths)).transpose(1, 2)
    positions = grid.reshape(batch, math.prod(grid.shape[1:-1]), len(lengths))
    axes = [
        _taps(positions[..., -1 - at], length, mode, padding, align_corners)
        for at, length in enumerate(lengths)
    ]
    terms = []
    for corner in itertools.product(*axes):
        flat, weight = corner[0]
        for (index, factor), length in zip(corner[1:], lengths[1:], strict=True):
            flat, weight = add(multiply(flat, length), index), weight * factor
        terms.append(ops.get_rows(table, flat) * weight[..., None])
    return functools.reduce(operator.add, terms).transpose(1, 2).reshape(batch, channels, *grid.shape[1:-1])


def _taps(
    position: Tensor, length: int, mode: Mode, padding: Padding, align_corners: bool
) -> list[tuple[Tensor, Tensor]]:
    """Returns the indices along one axis that make up each sample, each with its weight."""

    def padded(at: Tensor) -> Tensor:
        first, span = (0, length - 1) if align_corners else (-0.5, length)
        if padding == "reflection" and span:
            turns = floor((at - first) / (2 * span))
            at = first + span - ops.abs(at - first - turns * (2 * span) - span)
        return at if padding == "zeros" else ops.clamp(at, 0, length - 1)

    at = (position + 1) * ((length - 1) / 2) if align_corners else ((position + 1) * length - 1) / 2
    if mode == "nearest":
        taps = [(round_to_even(padded(at)), as_floats(1.0))]
    elif mode == "linear":
        below = floor(at := padded(at))
        taps = [(below, 1 - (at - below)), (below + 1, at - below)]
    else:
        below = floor(at)
        taps = [
            (padded(below + step), _cubic(ops.abs(at - below - step), step in (0, 1)))
            for step in range(-1, 3)
        ]
    inside = [ops.clamp(index, 0, length - 1) for index, _ in taps]
    return [
        (ops.cast(kept, "i32"), weight * equal(kept, index))
        for kept, (index, weight) in zip(inside, taps, strict=True)
    ]


def _cubic(distance: Tensor, is_near: bool) -> Tensor:
    if is_near:
        return ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance * distance + 1
    return (((distance - 5) * distance + 8) * distance - 4) * _CUBIC
