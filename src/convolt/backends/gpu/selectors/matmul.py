"""Selects the kernel and operand types for a `MatMul` that the cost model expects to be quickest."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from convolt.backends.gpu.launch import GpuLaunch, KernelTarget, ceil_div, launch, selectors
from convolt.backends.gpu.library import Kernel
from convolt.backends.gpu.selectors import cost
from convolt.backends.gpu.selectors.choosing import Candidate, Choice, choose, form
from convolt.backends.gpu.selectors.cost import Phase, StreamedStep
from convolt.backends.gpu.selectors.elementwise import map_launches
from convolt.backends.gpu.selectors.operands import (
    OCTET,
    divisor,
    extent,
    has_aligned_octets,
    result,
    with_views,
)
from convolt.backends.gpu.selectors.packing import order_fragments, pack_fragments
from convolt.backends.gpu.selectors.registers import fits_registers
from convolt.backends.gpu.selectors.rows import as_channels, merge_positions, pieces, row_format, rows
from convolt.formats.dtypes import F16, F32
from convolt.graph.definitions.matrix import MatMul
from convolt.graph.node import Stage
from convolt.graph.step import Step
from convolt.graph.view import View

FAMILIES = ("matmul_vector", "matmul_tiled", "matmul_gemm", "matmul_streamed")

_BAND_TILES = 16  # about the square root of the tiles that a large GPU has in flight
_DECODED_ELEMENTS = 24  # a cycle
_MOST_REPACKED_BYTES = 2**28  # of scratch memory


@dataclass(frozen=True)
class Product:
    """The operands of product.slang. All share their batch axes."""

    input: View  # [*batch, rows, depth]
    weights: View  # [*batch, columns, depth]
    output: View  # [*batch, rows, columns]
    epilogue: tuple[Stage[View], ...]

    @staticmethod
    def of(step: Step[MatMul]) -> Product:
        """Arranges a step's operands, merging batch axes that share weights into the rows where it can."""
        x, weight = step.inputs
        *positions, columns = step.output.shape
        shape = (*positions, x.shape[-1])
        first_column = weight.sliced(len(weight.shape) - 2, 0, 1).broadcast(shape)
        views = merge_positions([first_column, x.broadcast(shape), step.output, *step.epilogue_operands])
        if views[0].strides[-2]:
            views = [view.unsqueezed(len(view.shape) - 1) for view in views]
        first_column, x, output, *others = views
        weights = replace(
            first_column,
            shape=(*first_column.shape[:-2], columns, shape[-1]),
            strides=(*first_column.strides[:-2], *weight.strides[-2:]),
        )
        return Product(x, weights, output, with_views(step.epilogue, others))


class _Feed(NamedTuple):
    """A step's operands as a kernel gets them, and the cycles of any copies that make them."""

    inputs: tuple[View, View]
    product: Product
    cycles: float


@selectors.register(MatMul)
def select_matmul(step: Step[MatMul], target: KernelTarget) -> list[GpuLaunch]:
    # Kernels of one family and matrix size are fed alike.
    feeds: dict[tuple[str, int], list[_Feed]] = {}
    found = []
    for kernel in (kernel for family in FAMILIES for kernel in target.usable(family)):
        if (sort := (kernel.family, kernel.matrix_size)) not in feeds:
            feeds[sort] = list(_feeds(step, kernel, target))
        found += [_candidate(step, feed, kernel, target) for feed in feeds[sort]]
    if not found:
        raise target.refusal(*FAMILIES)
    x, weight, output = (form(view, len(view.shape) - 1) for view in (*step.inputs, step.output))
    depth, columns = step.inputs[0].shape[-1], step.output.shape[-1]
    kind = "constant" if step.inputs[1].is_constant else "variable"
    layer = f"matmul at {target.precision}, {depth} {x} by {kind} {weight} to {columns} {output}"
    return choose(Choice(layer, step.output.size * depth, step.output, found), target)


def _streams(kernel: Kernel) -> bool:
    return kernel.family == "matmul_streamed"


def _is_packed_once(weight: View) -> bool:
    """Quantised weights are packed anew at each call, as they would be several times as large."""
    return weight.is_constant and not weight.dtype.is_blocked


def _can_pack(weight: View, target: KernelTarget) -> bool:
    batch = zip(weight.shape[:-2], weight.strides[:-2], strict=True)
    is_one_matrix = all(length == 1 or not stride for length, stride in batch)
    room = min(_MOST_REPACKED_BYTES, target.capabilities.max_buffer_bytes // 2)
    fits = _is_packed_once(weight) or F16.nbytes(math.prod(weight.shape[-2:])) <= room
    return weight.size > 0 and is_one_matrix and fits


def _candidate(step: Step[MatMul], feed: _Feed, kernel: Kernel, target: KernelTarget) -> Candidate:
    pairs = zip(("input", "weight"), step.inputs, feed.inputs, strict=True)
    copied = {name: (given, used) for name, given, used in pairs if used is not given}

    def launches() -> list[GpuLaunch]:
        copies = [launch for pair in copied.values() for launch in map_launches(target, *pair)]
        return [*copies, *_launches(feed.product, kernel, target)]

    name = kernel.name + (f" on a copy of the {' and '.join(copied)}" if copied else "")
    cycles = feed.cycles + _cycles(feed.product, kernel, target)
    is_repacked = _streams(kernel) and not _is_packed_once(step.inputs[1])
    return Candidate(cycles, launches, name, fits_registers(kernel, target.capabilities), is_repacked)


def _feeds(step: Step[MatMul], kernel: Kernel, target: KernelTarget) -> Iterator[_Feed]:
    """Yields the step's own operands, and copies of them that load faster."""

    def forms(view: View) -> Iterator[tuple[float, View]]:
        yield 0, view
        is_narrow = kernel.matrix_size or view.dtype == F16 or (view.is_constant and target.narrows_weights)
        dtype = F16 if is_narrow else F32
        is_best = view.dtype.is_blocked or (
            _loads_octets(view) and view.dtype.block_bytes <= dtype.block_bytes
        )
        if not is_best and view.shape[-1] % OCTET == 0 and target.usable("map"):
            moved = view.size * (view.dtype.block_bytes + dtype.block_bytes)
            cycles = 0 if view.is_constant else cost.converting(target.capabilities, moved)
            yield cycles, view.derived("dense", dtype, view.shape)

    weights = list(forms(step.inputs[1]))
    if target.narrows_weights and step.inputs[1].is_constant:
        weights = weights[-1:]
    if _streams(kernel):
        weights = weights[:1] if _can_pack(step.inputs[1], target) else []
    for input_cycles, x in forms(step.inputs[0]):
        for weight_cycles, weight in weights:
            yield _Feed(
                (x, weight), Product.of(replace(step, inputs=(x, weight))), input_cycles + weight_cycles
            )


def _launches(product: Product, kernel: Kernel, target: KernelTarget) -> Iterator[GpuLaunch]:
    operands = [stage.tensor for stage in product.epilogue if stage.tensor is not None]
    tile_rows, tile_columns, _ = _tile(kernel)
    packs = _packs(product.weights, kernel, target) if _streams(kernel) else []
    yield from packs
    for output, x, weights, *others in pieces([product.output, product.input, product.weights, *operands]):
        *batch, height, width = output.shape
        written = as_channels(output)
        finish = result(written, with_views(product.epilogue, [as_channels(view) for view in others]))
        row_tiles, column_tiles = ceil_div(height, tile_rows), ceil_div(width, tile_columns)
        bands = ceil_div(row_tiles, _BAND_TILES)
        band_tiles = ceil_div(row_tiles, bands)
        workgroups = math.prod(batch) * bands * band_tiles * column_tiles
        arguments = {
            "input": rows(x),
            "weights": {"operand": {"address": packs[-1].writes[0]}} if packs else rows(weights),
            "result": finish.fields,
            "bandTiles": divisor(band_tiles),
            "columnTiles": divisor(column_tiles),
            "bands": extent(batch[1], batch[2], bands),
            "rows": height,
            "columns": width,
            "octets": ceil_div(x.shape[-1], OCTET),
            "workgroups": workgroups,
        }
        formats = {"INPUT_FORMAT": row_format(x), "WEIGHT_FORMAT": 0 if packs else row_format(weights)}
        yield launch(kernel, workgroups, finish.constants | formats, arguments, written)


def _packs(weights: View, kernel: Kernel, target: KernelTarget) -> list[GpuLaunch]:
    """Returns the launches that pack a matrix of weights. The last one writes the fragments."""
    matrix = replace(weights, shape=weights.shape[-2:], strides=weights.strides[-2:])
    depth = kernel.parameters["DEPTH"]
    if _is_packed_once(weights):
        return pack_fragments(target, matrix.unsqueezed(0).unsqueezed(3, 3), kernel, matrix.shape[-1], depth)
    return [order_fragments(target, matrix.unsqueezed(0, 2), kernel, depth, is_kept=False)]


def _tile(kernel: Kernel) -> tuple[int, int, int]:
    """Returns a workgroup's rows and columns, and how many terms of the sum it takes at a time."""
    sizes = kernel.parameters
    if kernel.family == "matmul_vector":
        return sizes["ROWS"], OCTET, kernel.threads // 2 * OCTET
    if kernel.family == "matmul_tiled":
        return sizes["ROWS"] * sizes["ROW_LANES"], sizes["COLUMN_OCTETS"] * OCTET, sizes["DEPTH"]
    tile = cost.MatrixTile.of(kernel)
    return tile.rows, tile.columns, sizes["DEPTH"]


def _cycles(product: Product, kernel: Kernel, target: KernelTarget) -> float:
    tile_rows, tile_columns, depth = _tile(kernel)
    *batch, height, width = product.output.shape
    workgroups = math.prod(batch) * ceil_div(height, tile_rows) * ceil_div(width, tile_columns)
    steps, sums = ceil_div(product.input.shape[-1], depth), tile_rows * tile_columns
    storing = cost.storing(kernel, product.output, max(sums, kernel.threads * OCTET), sums)
    if _streams(kernel):
        step = _streamed_step(product, kernel)
        cycles = cost.streamed(target.capabilities, kernel, workgroups, steps, step, storing)
        return cycles + _repacking(product.weights, target)

    loads = (product.input, tile_rows * depth), (product.weights, tile_columns * depth)
    loaded_bytes = sum(view.dtype.nbytes(elements) for view, elements in loads)
    if kernel.matrix_size:
        busy = cost.matrix_step(kernel, depth) + sum(cost.narrowing(*load) for load in loads)
    elif kernel.family == "matmul_tiled":
        busy = cost.scalar_step(kernel, tile_rows, tile_columns, depth)
    else:
        busy = sums * depth / cost.SCALAR_PRODUCTS
    summing = Phase(steps, busy + sum(_unpacking(*load) for load in loads), loaded_bytes, cost.MEMORY_LATENCY)
    registers = sums + loaded_bytes // 4 + kernel.threads * cost.SPARE_REGISTERS
    return cost.estimate(target.capabilities, workgroups, registers, kernel.shared_bytes, summing, storing)


def _repacking(weights: View, target: KernelTarget) -> float:
    if _is_packed_once(weights):
        return 0
    elements = math.prod(weights.shape[-2:])
    return cost.converting(target.capabilities, weights.dtype.nbytes(elements) + F16.nbytes(elements))


def _streamed_step(product: Product, kernel: Kernel) -> StreamedStep:
    x, weights = product.input, math.prod(product.weights.shape[-2:])
    tile, depth = cost.MatrixTile.of(kernel), kernel.parameters["DEPTH"]
    inputs, lefts = tile.rows * depth, tile.fragments_m * depth // kernel.matrix_size
    unpacking = _unpacking(x, inputs) + cost.narrowing(x, inputs)
    return StreamedStep(depth, inputs, x.dtype.nbytes(inputs), lefts, unpacking, weights)


def _unpacking(view: View, elements: int) -> float:
    """Estimates the cycles to decode elements, or to load them one by one."""
    if view.dtype.is_blocked:
        return elements / _DECODED_ELEMENTS
    return 0 if _loads_octets(view) else elements / cost.GATHERED_ELEMENTS


def _loads_octets(view: View) -> bool:
    return has_aligned_octets(view, len(view.shape) - 1)
