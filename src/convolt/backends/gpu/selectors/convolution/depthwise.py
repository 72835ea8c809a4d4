"""Offers the kernels for convolutions with one input and one output channel in each group."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from convolt.backends.gpu.launch import GpuLaunch, KernelTarget, ceil_div, launch, launch_threads
from convolt.backends.gpu.library import Kernel
from convolt.backends.gpu.selectors import cost
from convolt.backends.gpu.selectors.choosing import Candidate
from convolt.backends.gpu.selectors.convolution.problem import COLUMNS_AS_CHANNELS, ConvProblem
from convolt.backends.gpu.selectors.cost import Phase
from convolt.backends.gpu.selectors.operands import (
    OCTET,
    format_of,
    has_aligned_octets,
    operand,
    sweep,
    type_code,
)
from convolt.backends.gpu.selectors.packing import Packing, pack_weights
from convolt.formats.dtypes import F16, F32
from convolt.graph.node import Shape
from convolt.graph.view import View

_MAX_SPAN, _MAX_STRIDE = 7, 2  # as in conv_depthwise.slang
_SPARE_REGISTERS = 40
_DEPTH_IS_PADDED = 1
_ROWS_AS_CHANNELS = (0, 3, 2, 1, 4)
_CACHE_LINE = 128
_QUAD = 4
_GROUPS_AS_OUTPUTS = (1, 0, 2, 3, 4, 5)
_HALO_EDGE, _HALO_CHANNELS = 8, 32  # as in conv_depthwise_halo.slang
_COLUMN_EFFICIENCY = 0.8  # where memory bounds both, conv_depthwise has this share of conv_planes' speed


def depthwise(problem: ConvProblem, kernel: Kernel, target: KernelTarget) -> Candidate | None:
    if not problem.inputs == problem.outputs == 1 or not problem.input.size:
        return None
    channels, rows = kernel.parameters["CHANNELS"], kernel.parameters["ROWS"]
    x, output = problem.input, problem.output
    threads = problem.pixels // output.shape[3] * ceil_div(output.shape[3], rows)
    threads *= ceil_div(problem.groups, channels)

    taps, (_, stride, column_stride) = math.prod(problem.taps), problem.stride
    high, dilation = problem.taps[1], problem.dilation[1]
    span = high if high <= _MAX_SPAN and stride <= _MAX_STRIDE and dilation == 1 else 1
    loads = taps // span * ((stride if span > 1 else 1) * (rows - 1) + span)
    lines = loads * _lines(x, channels, column_stride) + rows * _lines(output, channels, 1)
    lines += taps * (1 if channels == 1 else 2)
    cycles = _cycles(problem, kernel, target, threads, rows * channels, lines, taps // span)
    return Candidate(cycles / _COLUMN_EFFICIENCY, lambda: _column_launches(problem, kernel, target))


def planes(problem: ConvProblem, kernel: Kernel, target: KernelTarget) -> Candidate | None:
    x, output, limits = problem.input, problem.output, kernel.parameters
    (_, high, wide), (_, row_stride, column_stride) = problem.taps, problem.stride
    fits = _is_small_plane_filter(problem, kernel) and 0 <= problem.padding[2] <= OCTET
    if not fits or not has_aligned_octets(x, 4):
        return None
    rows, (height, width) = limits["ROWS"], output.shape[3:]
    threads = output.size // (height * width) * ceil_div(height, rows) * ceil_div(width, OCTET)
    read, written = (view.permuted(COLUMNS_AS_CHANNELS) for view in (x, output))
    loads = ((rows - 1) * row_stride + high) * (column_stride + 1) * column_stride
    lines = loads * _lines(read, OCTET, 1) + rows * _lines(written, OCTET, 1) + high * wide

    def launches() -> list[GpuLaunch]:
        first_rows = written.sliced(4, 0, ceil_div(height, rows), rows)
        order = sweep(first_rows, near=ceil_div(width, OCTET))
        pack = pack_weights(target, problem.weight, Packing(F32, 1, 1, column_multiple=_QUAD))
        return _launches(problem, kernel, pack, order, COLUMNS_AS_CHANNELS, read, format_of(read))

    return Candidate(_cycles(problem, kernel, target, threads, rows * OCTET, lines), launches)


def depthwise_halo(problem: ConvProblem, kernel: Kernel, target: KernelTarget) -> Candidate | None:
    x, output, limits = problem.input, problem.output, kernel.parameters
    if not _is_small_plane_filter(problem, kernel) or x.dtype != F16 or not has_aligned_octets(x):
        return None
    batch, channels, depth, rows, columns = output.shape
    grid = (depth, ceil_div(rows, _HALO_EDGE), ceil_div(columns, _HALO_EDGE))
    workgroups = batch * math.prod(grid) * ceil_div(channels, _HALO_CHANNELS)

    def launches() -> list[GpuLaunch]:
        one_group = replace(problem, weight=problem.weight.permuted(_GROUPS_AS_OUTPUTS))
        pack = pack_weights(target, one_group.weight, Packing(F32, _HALO_CHANNELS, 1))
        fields, constants = one_group.bind(pack.writes[0], workgroups, grid)
        return [pack, launch(kernel, workgroups, constants | one_group.filter_constants(), fields, output)]

    sums, taps = _HALO_EDGE**2 * _HALO_CHANNELS, math.prod(problem.taps)
    spans = (
        (_HALO_EDGE - 1) * step + n for step, n in zip(problem.stride[1:], problem.taps[1:], strict=True)
    )
    patch = F16.nbytes(math.prod(spans) * _HALO_CHANNELS)
    summing = Phase(
        1, sums * taps / cost.STAGED_PRODUCTS + 2 * patch / cost.SHARED_BYTES, patch, cost.MEMORY_LATENCY
    )
    registers = kernel.threads * (_SPARE_REGISTERS + 4 * limits["MAX_TAPS"])
    phases = summing, cost.storing(kernel, output, sums, sums)
    cycles = cost.estimate(target.capabilities, workgroups, registers, kernel.shared_bytes, *phases)
    return Candidate(cycles, launches)


def _is_small_plane_filter(problem: ConvProblem, kernel: Kernel) -> bool:
    return (
        problem.inputs == problem.outputs == problem.taps[0] == 1
        and problem.input.size > 0
        and not problem.padded_axes & _DEPTH_IS_PADDED
        and max(problem.taps) <= kernel.parameters["MAX_TAPS"]
        and max(problem.stride[1:]) <= kernel.parameters["MAX_STRIDE"]
        and problem.dilation[1:] == (1, 1)
    )


def _cycles(
    problem: ConvProblem,
    kernel: Kernel,
    target: KernelTarget,
    threads: int,
    sums: int,
    lines: float,
    waits: int = 1,
) -> float:
    """Estimates cycles, where a thread keeps `sums` sums and a warp touches `lines` cache lines."""
    busy = kernel.threads * max(lines / 32, math.prod(problem.taps) * sums / cost.SCALAR_PRODUCTS)
    moved = sum(view.size * view.dtype.block_bytes for view in (problem.input, problem.output))
    latency = cost.MEMORY_LATENCY + cost.COLUMN_LATENCY * (problem.taps[1] if waits > 1 else 0)
    work = Phase(waits, busy / waits, moved * kernel.threads / threads / waits, latency)
    registers = kernel.threads * (2 * sums + _SPARE_REGISTERS)
    return cost.estimate(target.capabilities, ceil_div(threads, kernel.threads), registers, 0, work)


def _lines(view: View, channels: int, step: int) -> float:
    """Counts the cache lines that a warp's instructions touch to move `channels` for each thread."""
    size = view.dtype.block_bytes
    if channels == OCTET and has_aligned_octets(view):
        return size * size
    gap = OCTET if channels == OCTET and view.strides[1] == 1 else abs(view.strides[4]) * step
    return min(channels, view.shape[1]) * min(1 + 32 * gap * size / _CACHE_LINE, 32)


def _column_launches(problem: ConvProblem, kernel: Kernel, target: KernelTarget) -> list[GpuLaunch]:
    x, output, rows = problem.input, problem.output, kernel.parameters["ROWS"]
    pack = pack_weights(target, problem.weight.permuted(_GROUPS_AS_OUTPUTS), Packing(F32, OCTET, 1))
    if kernel.parameters["CHANNELS"] == 1:
        order = sweep(output.permuted(_ROWS_AS_CHANNELS), near=1)
        return _launches(problem, kernel, pack, order, _ROWS_AS_CHANNELS, x, type_code(x))
    # With few octets abreast, a workgroup spans several columns, which share their inputs.
    abreast = math.gcd(ceil_div(problem.groups, OCTET), 8)
    near = abreast if abreast >= 4 and x.strides[1] == output.strides[1] == 1 else 0
    order = sweep(output.sliced(3, 0, ceil_div(output.shape[3], rows), rows), x, near)
    return _launches(problem, kernel, pack, order, tuple(range(5)), x, format_of(x))


def _launches(
    problem: ConvProblem,
    kernel: Kernel,
    pack: GpuLaunch,
    order: dict[str, Any],
    result_axes: Shape,
    read: View,
    input_format: int,
) -> list[GpuLaunch]:
    """Returns the packing launch, then the convolution's. `read` is the input as the kernel takes it."""
    x, output = problem.input, problem.output
    written = output.permuted(result_axes)
    finish = problem.permuted_result(result_axes)
    constants = finish.constants | problem.filter_constants() | {"INPUT_FORMAT": input_format}
    arguments = {
        "sweep": order,
        "input": operand(read),
        "result": finish.fields,
        "inputSize": (x.shape[0], *x.shape[2:]),
        "weights": pack.writes[0],
        "outputRows": output.shape[3],
    }
    return [pack, launch_threads(kernel, order["threads"], constants, arguments, written)]
