"""Runs `Attention` as one fused kernel or, for large heads, as products and a softmax in chunks."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from convolt.backends.gpu.launch import GpuLaunch, KernelTarget, ceil_div, launch, round_up, selectors
from convolt.backends.gpu.library import Kernel
from convolt.backends.gpu.selectors import cost
from convolt.backends.gpu.selectors.choosing import Candidate, Choice, choose, form
from convolt.backends.gpu.selectors.elementwise import map_launches
from convolt.backends.gpu.selectors.matmul import select_matmul
from convolt.backends.gpu.selectors.operands import OCTET, extent, format_of, nearest_f32, operand
from convolt.backends.gpu.selectors.registers import LARGEST_TILED_HEAD, fits_registers
from convolt.backends.gpu.selectors.rows import as_channels, pieces, row_format, rows
from convolt.backends.gpu.selectors.scratch import chunks, operand_type, part
from convolt.backends.gpu.selectors.softmax import attention_weights
from convolt.formats.dtypes import F32
from convolt.graph.definitions.attention import BASE_2_SCALE, Attention, operand_shapes
from convolt.graph.definitions.matrix import MatMul
from convolt.graph.node import Stage
from convolt.graph.step import Step
from convolt.graph.view import View, merge_axes

FAMILIES = ("attention_gemm", "attention_registers", "attention_tiled")

_SHARED_BYTES_A_SCORE = 12  # stored and read in f32, then in f16


@selectors.register(Attention)
def select_attention(step: Step[Attention], target: KernelTarget) -> list[GpuLaunch]:
    query, key, value, *masks = step.inputs
    fitting = (each for each in target.usable("attention_gemm") if fits_registers(each, target.capabilities))
    largest = max([LARGEST_TILED_HEAD, *(each.parameters["HEAD"] for each in fitting)])
    fuses = _head_size(key, value) <= largest
    # Keys and values are read again for every tile of queries, so their rows must be quick to load.
    key, launches = _with_dense_rows(key, target)
    value, more = _with_dense_rows(value if fuses else _transposed(value), target)
    inputs = [query, key, value if fuses else _transposed(value), *masks]
    shapes = operand_shapes(step.output.shape, *(view.shape for view in inputs))
    views = _with_merged_batch([step.output, *map(View.broadcast, inputs, shapes)])
    return [*launches, *more, *(_fused if fuses else _in_chunks)(step.op.scale, views, target)]


def _head_size(key: View, value: View) -> int:
    return max(key.shape[-1], value.shape[-1])


def _fused(scale: float, views: Sequence[View], target: KernelTarget) -> list[GpuLaunch]:
    def candidate(kernel: Kernel, cycles: float) -> Candidate:
        fits = fits_registers(kernel, target.capabilities)
        return Candidate(cycles, lambda: list(_launches(scale, views, kernel, target)), kernel.name, fits)

    output, _, key, value, *masks = views
    unmasked = [] if masks else target.usable("attention_registers")
    found = [
        candidate(kernel, _cycles(kernel, views, target))
        for kernel in (*target.usable("attention_gemm"), *unmasked)
        if kernel.parameters.get("LEAST_HEAD", 0) <= _head_size(key, value) <= kernel.parameters["HEAD"]
    ]
    layer = (
        f"attention at {target.precision}, keys of {key.shape[-1]} {form(key, len(key.shape) - 1)}, "
        f"values of {value.shape[-1]}, {'masked' if masks else 'unmasked'}"
    )
    found = found or [candidate(kernel, 0) for kernel in target.usable("attention_tiled")]
    if not found:
        raise target.refusal(*FAMILIES)
    return choose(Choice(layer, output.size * key.shape[-2], output, found), target)


def _launches(
    scale: float, views: Sequence[View], kernel: Kernel, target: KernelTarget
) -> Iterator[GpuLaunch]:
    tile_queries = cost.MatrixTile.of(kernel).rows if kernel.matrix_size else kernel.parameters["QUERIES"]
    for output, query, key, value, *masks in pieces(views):
        *batch, queries, value_size = output.shape
        written, tiles = as_channels(output), ceil_div(queries, tile_queries)
        workgroups = math.prod(batch) * tiles
        operands = dict(zip(("query", "key", "value", "mask"), (query, key, value, *masks), strict=False))
        constants = {f"{name.upper()}_FORMAT": row_format(view) for name, view in operands.items()} | {
            "OUTPUT_FORMAT": format_of(written),
            "MASKED": len(masks),
            "IS_BASE_2": scale == BASE_2_SCALE,
            "KEY_OCTETS": ceil_div(key.shape[-1], OCTET),
            "VALUE_OCTETS": ceil_div(value_size, OCTET),
        }
        arguments = {name: rows(view) for name, view in operands.items()} | {
            "output": operand(written),
            "tiles": extent(batch[1], batch[2], tiles),
            "queries": queries,
            "keys": key.shape[-2],
            "valueSize": value_size,
            "workgroups": workgroups,
            "scale": nearest_f32(scale),
        }
        yield launch(kernel, workgroups, constants, arguments, written)


def _cycles(kernel: Kernel, views: Sequence[View], target: KernelTarget) -> float:
    """Estimates the fused kernel's cycles from what it does, at the rates fitted to the convolutions."""
    _, query, key, value, *_ = views
    tile, warps = cost.MatrixTile.of(kernel), kernel.threads // 32
    key_size, value_size = (round_up(view.shape[-1], kernel.matrix_size) for view in (key, value))
    scores, staged = tile.rows * tile.columns, 2 * tile.columns * (key_size + value_size)
    registers = tile.rows * (key_size // 2 + value_size) + scores + staged // 4
    registers += kernel.threads * cost.SPARE_REGISTERS
    through_shared = 0 if kernel.family == "attention_registers" else scores
    shared = through_shared * _SHARED_BYTES_A_SCORE + staged * (1 + warps)
    busy = scores * (key_size + value_size) / cost.MATRIX_PRODUCTS + shared / cost.SHARED_BYTES
    turns = cost.Phase(ceil_div(key.shape[-2], tile.columns), busy, staged, cost.MEMORY_LATENCY)
    workgroups = math.prod(query.shape[:-2]) * ceil_div(query.shape[-2], tile.rows)
    return cost.estimate(target.capabilities, workgroups, registers, kernel.shared_bytes, turns)


def _in_chunks(scale: float, views: Sequence[View], target: KernelTarget) -> Iterator[GpuLaunch]:
    output, query, key, value, *masks = views
    keys = key.shape[-2]
    for chunk in chunks(output.shape[:-1], F32.nbytes(keys)):
        shape = (*map(len, chunk), keys)
        scores, weights = View.fresh(F32, shape), View.fresh(operand_type(target), shape)
        stages: list[Stage[View]] = [Stage("mul", scale), *(Stage("add", part(m, chunk)) for m in masks)]
        operands = part(query, chunk), part(key, chunk[:-1])
        yield from select_matmul(Step(MatMul(), operands, scores, tuple(stages)), target)
        yield from attention_weights(target, weights, scores)
        operands = weights, _transposed(part(value, chunk[:-1]))
        yield from select_matmul(Step(MatMul(), operands, part(output, chunk)), target)


def _with_dense_rows(view: View, target: KernelTarget) -> tuple[View, list[GpuLaunch]]:
    if view.strides[-1] == 1 or view.shape[-1] == 1:
        return view, []
    dense = view.derived("dense", operand_type(target), view.shape)
    return dense, map_launches(target, view, dense)


def _transposed(view: View) -> View:
    *batch, row, column = range(len(view.shape))
    return view.permuted((*batch, column, row))


def _with_merged_batch(views: Sequence[View]) -> list[View]:
    batches = merge_axes([replace(view, shape=view.shape[:-2], strides=view.strides[:-2]) for view in views])
    return [
        replace(view, shape=batch.shape + view.shape[-2:], strides=batch.strides + view.strides[-2:])
        for view, batch in zip(views, batches, strict=True)
    ]
