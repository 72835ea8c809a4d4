"""Packs weights into the layout that a kernel reads. Constant weights are packed once."""

from __future__ import annotations

from typing import NamedTuple

from convolt.backends.gpu.launch import GpuLaunch, KernelTarget, ceil_div, launch, launch_threads, round_up
from convolt.backends.gpu.library import Kernel
from convolt.backends.gpu.selectors.cost import MatrixTile
from convolt.backends.gpu.selectors.operands import divisor, type_code
from convolt.formats.dtypes import F16, DType
from convolt.graph.view import View


class Packing(NamedTuple):
    """Describes a layout for pack_weights.slang to write."""

    dtype: DType
    output_tile: int  # outputs are padded to a multiple of this
    slice: int  # input channels that stay together across a plane's taps
    length: int = 1  # columns in a chunk
    pitch: int = 1  # elements that a chunk takes
    column_multiple: int = 1


def pack_weights(target: KernelTarget, weight: View, packing: Packing) -> GpuLaunch:
    groups, outputs, inputs, depth, rows, columns = weight.shape
    group_stride, output_stride, input_stride, *tap_strides = weight.strides
    slices = ceil_div(inputs, packing.slice)
    total = round_up(depth * slices * rows * columns * packing.slice, packing.column_multiple)
    chunks, padded_outputs = ceil_div(total, packing.length), round_up(outputs, packing.output_tile)
    packed = weight.derived(packing, packing.dtype, (groups, chunks, padded_outputs, packing.pitch))
    ascending = _ascending(weight)
    arguments = {
        "weights": {
            "address": ascending,
            "channelStride": input_stride,
            "strides": (output_stride, *tap_strides),
        },
        "pitch": divisor(packing.pitch),
        "paddedOutputs": divisor(padded_outputs),
        "chunks": divisor(chunks),
        "slice": divisor(packing.slice),
        "columns": divisor(columns),
        "rows": divisor(rows),
        "slices": divisor(slices),
        "packed": packed,
        "pairs": packed.size // 2,
        "length": packing.length,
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
    """Packs weights for weight_stream.slang, in runs of `depth` columns. The last launch writes them."""
    edge, tile_columns = kernel.matrix_size, MatrixTile.of(kernel).columns
    pack = pack_weights(target, weight, Packing(F16, tile_columns, channel_slice, edge, edge, depth))
    (plain,) = pack.writes
    overrun = kernel.parameters["AHEAD"] * plain.strides[1]
    ordered = plain.derived("fragments", F16, (plain.size + overrun,))
    ordering = next((each for each in target.usable("order_fragments") if each.matrix_size == edge), None)
    if ordering is None:
        raise target.refusal("order_fragments")
    fragments = plain.size // edge**2
    arguments = {"plain": plain, "ordered": ordered, "fragments": fragments}
    return [pack, launch(ordering, fragments, {}, arguments, ordered)]


def _ascending(view: View) -> View:
    """Returns a view of the same elements, with every reversed axis turned round."""
    for axis, (length, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
        if stride < 0:
            view = view.sliced(axis, length - 1, length, -1)
    return view
