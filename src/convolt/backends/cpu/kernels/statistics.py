"""Runs means and norms. Variances are summed about the mean, so a large mean costs no accuracy."""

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
from convolt.backends.cpu.tiling import Tile, limits, memory_order, scratch, scratch_like, tiles
from convolt.graph.definitions.statistics import GroupNorm, Mean, RowNorm
from convolt.graph.node import Shape
from convolt.graph.step import Step


@selectors.register(RowNorm)
def select_row_norm(step: Step[RowNorm]) -> list[CpuLaunch]:
    return [launch(step.op.name, step, step.inputs, partial(_bind_row_norm, step.op))]


def _bind_row_norm(op: RowNorm, x: NDArray[Any], output: Output) -> Run:
    def run(tile: Tile) -> None:
        values = as_f32(x[tile], "values")
        result = scratch("result", values.shape)
        if op.centred:
            values = np.subtract(values, values.mean(-1, keepdims=True), out=result)
        squares = np.vecdot(values, values)[..., None]
        output.write(tile, np.multiply(values, 1 / np.sqrt(squares / x.shape[-1] + op.eps), out=result))

    return partial(for_each, run, _tiles_keeping(x, (x.ndim - 1,)))


@selectors.register(GroupNorm)
def select_group_norm(step: Step[GroupNorm]) -> list[CpuLaunch]:
    return [launch("group_norm", step, step.inputs, partial(_bind_group_norm, step.op))]


def _bind_group_norm(op: GroupNorm, x: NDArray[Any], output: Output) -> Run:
    """Prepares a group norm in two passes: one measures each channel's moments, and one normalises."""
    work, pixels = tiles(x.shape, limits.cache, memory_order(x)), tuple(range(2, x.ndim))
    counts = [math.prod(cut.stop - cut.start for cut in tile[2:]) for tile in work]
    moments: list[Any] = [None] * len(work)
    centre, scale = np.empty((2, *x.shape[:2], *[1] * len(pixels)), np.float32)

    def measure(index: int) -> None:
        values = as_f32(x[work[index]], "values")
        means = values.mean(pixels, np.float64, keepdims=True)
        rest = np.subtract(values, means.astype(np.float32), out=scratch_like("result", values))
        moments[index] = means, np.square(rest, out=rest).sum(pixels, np.float64, keepdims=True)

    def group_means(sums: list[NDArray[np.float64]]) -> NDArray[np.float64]:
        totals = np.zeros(centre.shape)
        for tile, part in zip(work, sums, strict=True):
            totals[tile[:2]] += part
        grouped = totals.reshape(len(x), op.groups, -1)
        grouped[...] = grouped.mean(-1, keepdims=True) / math.prod(x.shape[2:])
        return totals

    def normalise(tile: Tile) -> None:
        values = as_f32(x[tile], "values")
        result = np.subtract(values, centre[tile[:2]], out=scratch_like("result", values))
        result *= scale[tile[:2]]
        output.write(tile, result)

    def run() -> None:
        for_each(measure, range(len(work)))
        parts = list(zip(work, counts, moments, strict=True))
        centre[...] = group_means([count * means for _, count, (means, _) in parts])
        spreads = [own + count * (means - centre[tile[:2]]) ** 2 for tile, count, (means, own) in parts]
        scale[...] = 1 / np.sqrt(group_means(spreads) + op.eps)
        for_each(normalise, work)

    return run


@selectors.register(Mean)
def select_mean(step: Step[Mean]) -> list[CpuLaunch]:
    return [launch("mean", step, step.inputs, partial(_bind_mean, step.op.axes))]


def _bind_mean(axes: Shape, x: NDArray[Any], output: Output) -> Run:
    def run(tile: Tile) -> None:
        output.write(tile, as_f32(x[tile], "values").mean(axes, np.float64, keepdims=True))

    return partial(for_each, run, _tiles_keeping(x, axes))


def _tiles_keeping(x: NDArray[Any], whole: Shape) -> list[Tile]:
    return tiles(x.shape, limits.cache, [axis for axis in memory_order(x) if axis not in whole])
