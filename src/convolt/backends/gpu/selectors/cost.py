"""Estimates a launch's time, so that tiles are chosen from the problem and the device and from no list.

Times are in clock cycles of one core. `benchmarks/fit_costs.py` fits the rates. Over its 877 timings of 112
layers on an H200, an estimate is off by 10%, and a choice takes 2% longer than the best. They are no peak
rates, as the model adds up work that a core overlaps. Only their ratios matter on other GPUs.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from convolt.backends.gpu.host import Capabilities
from convolt.backends.gpu.launch import ceil_div
from convolt.backends.gpu.library import Kernel
from convolt.formats.dtypes import F16
from convolt.graph.view import View

LAUNCH = 3400  # a dependent dispatch that does nothing
MEMORY_LATENCY = 310
SPARE_REGISTERS = 54  # a thread's, besides its sums and the operands that it has in flight

# What a core does in a cycle.
MATRIX_PRODUCTS = 1900
STREAMED_PRODUCTS = 5100  # with no staging of weights between them
SCALAR_PRODUCTS = 138
SHARED_BYTES = 120
MEMORY_BYTES = 30  # when all cores load at once
CONVERTED_BYTES = 9  # likewise, from one layout to another
GATHERED_ELEMENTS = 32
NARROWED_ELEMENTS = 19
SPILLED_REGISTERS = 20
FINISHED_SUMS = 5.3
STAGED_PRODUCTS = 90  # of a depthwise filter, from shared memory

# Waits that only other workgroups can hide.
FINISHING_LATENCY = 120  # for each octet that a thread finishes
BARRIER_LATENCY = 49  # for each step's input
WEIGHT_LATENCY = 430  # for each turn of the queue of weights
COLUMN_LATENCY = 340  # for each tap of a depthwise filter's column
LONE_SLOWDOWN = 1.4  # of a warp alone at its matrix unit, if its weights come from beyond the cache

_REGISTERS = 65536
_THREAD_REGISTERS = 256
_MATRIX_UNITS = 4
_SHARED_MEMORY = 100 * 1024
_MOST_RESIDENT = 16
_CACHED_WEIGHTS = 2**23


class Phase(NamedTuple):
    """What a workgroup does after each of several waits for memory, or with no wait."""

    repeats: float
    busy: float  # cycles of the core's units
    memory_bytes: float
    latency: float


class MatrixTile(NamedTuple):
    """The sizes of a workgroup's tile in matrix_tile.slang. The fragments are those of one warp."""

    rows: int
    columns: int
    fragments_m: int
    fragments_n: int

    @staticmethod
    @functools.cache
    def of(kernel: Kernel) -> MatrixTile:
        sizes = kernel.parameters
        m, n, edge = sizes["FRAGMENTS_M"], sizes["FRAGMENTS_N"], kernel.matrix_size
        return MatrixTile(sizes["WARPS_M"] * m * edge, sizes["WARPS_N"] * n * edge, m, n)


class StreamedStep(NamedTuple):
    """What a workgroup does between two barriers, in a kernel that streams its weights."""

    depth: int  # columns of the weights
    inputs: int  # elements that it stages
    input_bytes: int  # that it loads for them
    lefts: int  # fragments of them that a warp loads
    unpacking: float  # cycles to gather or decode them
    all_weights: int  # elements, over all steps and workgroups


def estimate(
    device: Capabilities, workgroups: int, registers: int, shared_bytes: int, *phases: Phase
) -> float:
    """Estimates the cycles of a launch whose workgroups each go through `phases`.

    `registers` are a whole workgroup's. Workgroups that share a core hide most of each other's waits.
    """
    resident = max(1, min(_REGISTERS // registers, _SHARED_MEMORY // max(shared_bytes, 1), _MOST_RESIDENT))

    def wave(together: int) -> float:
        return 2 * MEMORY_LATENCY + sum(
            repeats * math.hypot(together * max(busy, memory_bytes / MEMORY_BYTES), latency)
            for repeats, busy, memory_bytes, latency in phases
        )

    full, rest = divmod(ceil_div(workgroups, device.cores), resident)
    return LAUNCH + full * wave(resident) + (wave(rest) if rest else 0)


def converting(device: Capabilities, nbytes: int) -> float:
    """Estimates the cycles of a launch that only converts a tensor."""
    return LAUNCH + nbytes / (CONVERTED_BYTES * device.cores)


def streamed(
    device: Capabilities, kernel: Kernel, workgroups: int, steps: int, step: StreamedStep, epilogue: Phase
) -> float:
    """Estimates the cycles of a kernel that stages its input and streams its weights."""
    tile, edge, ahead = MatrixTile.of(kernel), kernel.matrix_size, kernel.parameters["AHEAD"]
    slices, warps = step.depth // edge, kernel.threads // 32
    fragments = tile.fragments_m // 2 + (ahead + 1) * tile.fragments_n  # in registers at once
    registers = tile.rows * tile.columns + warps * fragments * edge**2 // 2 + step.input_bytes // 4
    registers += kernel.threads * SPARE_REGISTERS
    spilled = max(registers - kernel.threads * _THREAD_REGISTERS, 0)

    fragment_bytes = warps * (step.lefts + slices * tile.fragments_n) * 2 * edge**2
    busy = tile.rows * tile.columns * step.depth / STREAMED_PRODUCTS + step.unpacking
    busy += (4 * step.inputs + fragment_bytes) / SHARED_BYTES + spilled / SPILLED_REGISTERS
    if ceil_div(workgroups, device.cores) * warps <= _MATRIX_UNITS and step.all_weights > _CACHED_WEIGHTS:
        busy *= LONE_SLOWDOWN
    latency = BARRIER_LATENCY + WEIGHT_LATENCY * slices / (ahead + 1)
    # Small workgroups leave some of a core's matrix units idle, unless they come in whole teams.
    team = ceil_div(_MATRIX_UNITS, warps)
    phases = Phase(steps, busy, step.input_bytes, latency), epilogue
    return estimate(
        device,
        ceil_div(workgroups, team),
        team * (registers - spilled),
        team * kernel.shared_bytes,
        *(each._replace(busy=team * each.busy, memory_bytes=team * each.memory_bytes) for each in phases),
    )


def narrowing(view: View, elements: float) -> float:
    """Estimates the cycles to turn loaded elements into f16."""
    return 0 if view.dtype == F16 else elements / NARROWED_ELEMENTS


def matrix_step(kernel: Kernel, depth: int) -> float:
    """Estimates the cycles to stage `depth` columns of both operands and multiply them on matrix units."""
    tile, edge = MatrixTile.of(kernel), kernel.matrix_size
    staged = 2 * (tile.rows + tile.columns) * depth
    loaded = kernel.threads // 32 * (tile.fragments_m + tile.fragments_n) * depth * 2 * edge
    return tile.rows * tile.columns * depth / MATRIX_PRODUCTS + (2 * staged + loaded) / SHARED_BYTES


def scalar_step(kernel: Kernel, rows: int, columns: int, depth: int) -> float:
    """Estimates the cycles to stage `depth` columns of both operands and multiply them in f32 registers.

    A thread has eight columns of some rows.
    """
    staged = 4 * (rows + columns) * depth
    loaded = 2 * (rows * columns // 8 + 8 * kernel.threads) * depth  # half are broadcasts
    return rows * columns * depth / SCALAR_PRODUCTS + (2 * staged + loaded) / SHARED_BYTES


def storing(kernel: Kernel, output: View, sums: int, stored: int) -> Phase:
    """Describes the phase that finishes a tile of `sums`, of which `stored` lie inside the result."""
    latency = FINISHING_LATENCY * sums / (8 * kernel.threads)
    return Phase(1, sums / FINISHED_SUMS, stored * output.dtype.block_bytes, latency)
