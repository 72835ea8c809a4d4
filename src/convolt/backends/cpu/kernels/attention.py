"""Computes attention for a tile of queries at a time."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from convolt.backends.cpu.floats import as_f32
from convolt.backends.cpu.launch import CpuLaunch, Run, launch, selectors
from convolt.backends.cpu.products import blas_operand, result_for
from convolt.backends.cpu.threads import for_each
from convolt.backends.cpu.tiling import Tile, limits, scratch, tiles
from convolt.graph.definitions.attention import Attention, operand_shapes
from convolt.graph.step import Step

# BLAS repacks the keys and values for every tile, which this many queries make up for.
_ENOUGH_QUERIES = 256
_FLOATS = np.finfo(np.float32)
# Weights below this count for nothing, and their products would be subnormal, which is slow.
_LEAST_EXPONENT = -60


@selectors.register(Attention)
def select_attention(step: Step[Attention]) -> list[CpuLaunch]:
    shapes = operand_shapes(step.output.shape, *(view.shape for view in step.inputs))
    inputs = [view.broadcast(shape) for view, shape in zip(step.inputs, shapes, strict=True)]
    return [launch("attention", step, inputs, partial(_bind, step.op.scale))]


def _bind(scale: float, *operands: Any) -> Run:
    query, key, value, *masks, output = operands
    keys = key.shape[-2]

    def run(tile: Tile) -> None:
        asked = as_f32(query[tile], "values")
        asked = np.multiply(asked, scale, out=scratch("values scaled", asked.shape))
        scores = scratch("columns", (*asked.shape[:-1], keys))
        np.matmul(asked, blas_operand(key[tile[:-1]], "weights").mT, out=scores)
        for mask in masks:
            scores += as_f32(mask[tile], "operand")
        scores -= scores.max(-1, keepdims=True, initial=_FLOATS.min)
        np.copyto(scores, -np.inf, where=scores < _LEAST_EXPONENT)
        np.exp(scores, out=scores)
        result = result_for(output.array[tile])
        np.matmul(scores, blas_operand(value[tile[:-1]], "weights"), out=result)
        result /= np.maximum(scores.sum(-1, keepdims=True), _FLOATS.tiny)
        output.write(tile, result)

    most = max(limits.cache // keys, min(_ENOUGH_QUERIES, query.shape[-2], limits.scratch // keys))
    return partial(for_each, run, tiles(query.shape[:-1], most))
