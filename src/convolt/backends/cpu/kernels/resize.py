"""Resizes one axis after the other, by each axis's table of taps."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.backends.cpu.epilogue import Output
from convolt.backends.cpu.floats import as_f32
from convolt.backends.cpu.launch import CpuLaunch, Run, launch, selectors
from convolt.backends.cpu.threads import for_each
from convolt.backends.cpu.tiling import Floats, Tile, limits, memory_order, scratch, tiles
from convolt.graph.definitions.resize import Resize, Taps
from convolt.graph.step import Step


@selectors.register(Resize)
def select_resize(step: Step[Resize]) -> list[CpuLaunch]:
    return [launch("resize", step, step.inputs, partial(_bind, step.op))]


def _bind(op: Resize, x: NDArray[Any], output: Output) -> Run:
    shape, order = output.array.shape, memory_order(output.array)
    first = x.ndim - len(op.axes)
    tables = {axis: resize.taps(x.shape[axis]) for axis, resize in enumerate(op.axes, first)}
    # The axis that grows most comes last, and of equals the slowest, whose gather moves the longest runs.
    axes = sorted(tables, key=lambda axis: (shape[axis] / x.shape[axis], -order.index(axis)))

    def run(tile: Tile) -> None:
        reach, local = list(tile), {}
        for axis, (indices, weights) in tables.items():
            wanted = indices[tile[axis]]
            reach[axis] = slice(wanted.min(), wanted.max() + 1)
            local[axis] = Taps(wanted - reach[axis].start, weights[tile[axis]])
        values = as_f32(x[tuple(reach)], "patch").transpose(order)
        for turn, axis in enumerate(axes):
            values = _resample(values, order.index(axis), local[axis], ("columns", "result")[turn % 2])
        output.write(tile, values.transpose(np.argsort(order)))

    shrinkage = math.prod(max(old / new, 1) for old, new in zip(x.shape, shape, strict=True))
    return partial(for_each, run, tiles(shape, int(2 * limits.cache / shrinkage), order))


def _resample(values: Floats, axis: int, taps: Taps, slot: str) -> Floats:
    values = np.ascontiguousarray(values)
    shape = (*values.shape[:axis], len(taps.indices), *values.shape[axis + 1 :])
    total = scratch(slot, shape)
    for tap, (indices, weights) in enumerate(zip(taps.indices.T, taps.weights.T, strict=True)):
        # Only "raise", the default mode, gathers into a buffer of its own first.
        term = np.take(values, indices, axis, scratch("first", shape) if tap else total, mode="clip")
        if taps.indices.shape[1] > 1:
            term *= weights.reshape(-1, *[1] * (values.ndim - axis - 1))
        if tap:
            total += term
    return total
