"""Packs weights into the layout that a kernel reads. Constant weights are packed once."""

from __future__ import annotations

import math
from typing import NamedTuple

from convolt.backends.gpu.launch import GpuLaunch, KernelTarget, ceil_div, launch, launch_threads, round_up
from convolt.backends.gpu.library import Kernel
from convolt.backends.gpu.selectors.cost import MatrixTile
from convolt.backends.gpu.selectors.operands import divisor, extent, type_code
from convolt.backends.gpu.selectors.rows import row_format
from convolt.backends.gpu.selectors.rows import rows as row_fields
from convolt.formats.dtypes import F16, DType
from convolt.graph.view import View


class Packing(NamedTuple):
    """Describes a layout for pack_weights.slang to write."""

    dtype: DType
    output_tile: int  # outputs are padded to a multiple of this
    slice: int  # input channels that stay together across a plane's taps
    length: int = 1  # columns in a chunk
    column_multiple: int = 1


def pack_weights(target: KernelTarget, weight: View, packing: Packing) -> GpuLaunch:
    groups, outputs, inputs, depth, rows, columns = weight.shape
    group_stride, output_stride, input_stride, *tap_strides = weight.strides
    slices = ceil_div(inputs, packing.slice)
    total = round_up(_terms(weight, packing.slice), packing.column_multiple)
    chunks, padded_outputs = ceil_div(total, packing.length), round_up(outputs, packing.output_tile)
    packed = weight.derived(packing, packing.dtype, (groups, chunks, padded_outputs, packing.length))
    ascending = _ascending(weight)
    arguments = {
        "weights": {
            "address": ascending,
            "channelStride": input_stride,
            "strides": (output_stride, *tap_strides),
        },
        "length": divisor(packing.length),
        "paddedOutputs": divisor(padded_outputs),
        "chunks": divisor(chunks),
        "slice": divisor(packing.slice),
        "columns": divisor(columns),
        "rows": divisor(rows),
        "slices": divisor(slices),
        "packed": packed,
        "pairs": packed.size // 2,
        "depth": depth,
        "inputs": inputs,
        "outputs": outputs,
        "groupStride": group_stride,
        "origin": weight.offset - ascending.offset,
    }
    constants = {"INPUT_FORMAT": type_code(weight), "TO_HALVES": packing.dtype == F16}
    return launch_threads(target.kernel("pack_weights"), packed.size // 2, constants, arguments, packed)


def pack_fragments(
    target: KernelTarget, weight: View, kernel: Kernel, channel_slice: int, depth: int
) -> list[GpuLaunch]:
    """Packs filters for weight_stream.slang, in runs of `depth` columns. The last launch writes them."""
    length = round_up(_terms(weight, channel_slice), depth)
    pack = pack_weights(target, weight, Packing(F16, 1, channel_slice, length))
    return [pack, order_fragments(target, pack.writes[0].permuted((1, 0, 2, 3)), kernel, depth)]


def order_fragments(
    target: KernelTarget, matrices: View, kernel: Kernel, depth: int, is_kept: bool = True
) -> GpuLaunch:
    """Makes the fragments for `kernel` from `[1, matrices, columns, terms]` of any type.

    Those of constants are constants too, if they are kept.
    """
    edge, (_, count, columns, terms) = kernel.matrix_size, matrices.shape
    ordering = next((each for each in target.usable("order_fragments") if each.matrix_size == edge), None)
    if ordering is None:
        raise target.refusal("order_fragments")
    padded_columns, length = round_up(columns, MatrixTile.of(kernel).columns), round_up(terms, depth)
    overrun = kernel.parameters["AHEAD"] * edge
    shape = (count * length + overrun, padded_columns)
    ordered = matrices.derived(("fragments", length), F16, shape) if is_kept else View.fresh(F16, shape)
    grid = count, padded_columns // edge, ceil_div(length, ordering.parameters["DEPTH"])
    arguments = {
        "weights": row_fields(matrices),
        "grid": extent(*grid),
        "ordered": ordered,
        "columns": columns,
        "slices": length // edge,
        "workgroups": math.prod(grid),
    }
    return launch(ordering, math.prod(grid), {"WEIGHT_FORMAT": row_format(matrices)}, arguments, ordered)


def _terms(weight: View, channel_slice: int) -> int:
    """Counts the terms of one output's sum, with the input channels padded to whole slices."""
    return math.prod(weight.shape[3:]) * round_up(weight.shape[2], channel_slice)


def _ascending(view: View) -> View:
    """Returns a view of the same elements, with every reversed axis turned round."""
    for axis, (length, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
        if stride < 0:
            view = view.sliced(axis, length - 1, length, -1)
    return view
