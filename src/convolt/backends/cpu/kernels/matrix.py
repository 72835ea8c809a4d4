"""Runs matrix products, row look-ups and softmax. Quantised rows are decoded a tile at a time."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.backends.cpu.epilogue import Output
from convolt.backends.cpu.floats import as_f32
from convolt.backends.cpu.launch import CpuLaunch, Run, launch, selectors
from convolt.backends.cpu.products import blas_operand, cut_product, result_for
from convolt.backends.cpu.threads import for_each
from convolt.backends.cpu.tiling import Floats, Tile, limits, memory_order, scratch_like, tiles
from convolt.formats.codecs import decode
from convolt.formats.dtypes import I32, DType
from convolt.graph.definitions.matrix import GetRows, MatMul, Softmax
from convolt.graph.step import Step


@selectors.register(MatMul)
def select_matmul(step: Step[MatMul]) -> list[CpuLaunch]:
    batch = step.output.shape[:-2]
    x, weight = (view.broadcast((*batch, *view.shape[-2:])) for view in step.inputs)
    return [launch("matmul", step, [x, weight], partial(_bind_matmul, weight.dtype))]


def _bind_matmul(dtype: DType, x: NDArray[Any], weight: NDArray[Any], output: Output) -> Run:
    def run(tile: Tile) -> None:
        *batch, rows, columns = tile
        left = blas_operand(_once(x[*batch, rows], len(batch)), "columns")
        right = _once(weight[*batch, columns], len(batch))
        right = _decoded(right, dtype) if dtype.is_blocked else blas_operand(right, "weights")
        result = result_for(output.array[tile])
        np.matmul(np.broadcast_to(left, (*result.shape[:-1], left.shape[-1])), right.mT, out=result)
        output.write(tile, result)

    *batch, height, width = output.array.shape
    depth = x.shape[-1]
    # Converted weights take scratch memory; for a few rows of input they should not even leave the cache.
    room = min(limits.scratch, limits.cache * height)
    most_columns = width if weight.dtype == np.float32 and 4 in weight.strides[-2:] else room // depth
    rows, columns = cut_product(math.prod(batch) * height, depth, width, most_columns)
    if any(weight.strides[: len(batch)]):
        rows = min(rows, height * max(room // (depth * width), 1))
    return partial(for_each, run, [(*tile, cut) for tile in tiles((*batch, height), rows) for cut in columns])


def _once(array: NDArray[Any], batch_axes: int) -> NDArray[Any]:
    """Cuts each broadcast batch axis to one item, so that its repeats are not converted one by one."""
    return array[tuple(slice(None) if stride else slice(1) for stride in array.strides[:batch_axes])]


def _decoded(blocks: NDArray[np.uint8], dtype: DType) -> Floats:
    return decode(blocks, dtype).reshape(*blocks.shape[:-2], -1)


@selectors.register(GetRows)
def select_get_rows(step: Step[GetRows]) -> list[CpuLaunch]:
    return [launch("get_rows", step, step.inputs, partial(_bind_get_rows, step.inputs[0].dtype))]


def _bind_get_rows(dtype: DType, table: NDArray[Any], indices: NDArray[np.int32], output: Output) -> Run:
    count, missing = table.shape[indices.ndim - 1], -1 if dtype == I32 else math.nan

    def run(tile: Tile) -> None:
        chosen = indices[tile]
        outside = (chosen < 0) | (chosen >= count)
        if count:
            *batch, _ = np.ogrid[tile]
            rows = table[*batch, np.where(outside, 0, chosen)]
            output.write(tile, _decoded(rows, dtype) if dtype.is_blocked else rows)
        if outside.any():
            output.write(tile, np.where(outside[..., None], missing, _read(output.array[tile])))

    return partial(for_each, run, tiles(indices.shape, limits.cache // output.array.shape[-1]))


def _read(array: NDArray[Any]) -> NDArray[Any]:
    return array if array.dtype == np.int32 else as_f32(array, "values")


@selectors.register(Softmax)
def select_softmax(step: Step[Softmax]) -> list[CpuLaunch]:
    return [launch("softmax", step, step.inputs, partial(_bind_softmax, step.op.axis))]


def _bind_softmax(axis: int, x: NDArray[Any], output: Output) -> Run:
    def run(tile: Tile) -> None:
        values = as_f32(x[tile], "result")
        result = np.subtract(values, values.max(axis, keepdims=True), out=scratch_like("result", values))
        np.exp(result, out=result)
        result *= 1 / result.sum(axis, keepdims=True)
        output.write(tile, result)

    order = [other for other in memory_order(x) if other != axis]
    return partial(for_each, run, tiles(x.shape, limits.cache, order))
