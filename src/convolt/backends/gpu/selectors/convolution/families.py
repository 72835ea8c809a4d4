"""Says, for each family of convolution kernels, which problems it takes, at what cost, and how."""

from __future__ import annotations

import math
from collections.abc import Callable

from convolt.backends.gpu.launch import GpuLaunch, KernelTarget, ceil_div, launch, round_up
from convolt.backends.gpu.library import Kernel
from convolt.backends.gpu.selectors import cost
from convolt.backends.gpu.selectors.choosing import Candidate
from convolt.backends.gpu.selectors.convolution.depthwise import depthwise, depthwise_halo, planes
from convolt.backends.gpu.selectors.convolution.problem import ConvProblem
from convolt.backends.gpu.selectors.cost import MatrixTile, Phase, StreamedStep
from convolt.backends.gpu.selectors.operands import OCTET, has_aligned_octets
from convolt.backends.gpu.selectors.packing import Packing, pack_fragments, pack_weights
from convolt.formats.dtypes import F16, F32
from convolt.graph.node import Shape
from convolt.graph.view import View

# Below this many products, a pipeline of its own would take far longer to compile than it could ever save.
TINY_PRODUCTS = 2**16
_COLUMNS_FIRST = (0, 1, 2, 3, 5, 4)  # a weight's axes, in the order that conv_halo.slang takes its taps


def is_tiny(problem: ConvProblem) -> bool:
    return problem.products <= TINY_PRODUCTS


def direct(problem: ConvProblem, kernel: Kernel, target: KernelTarget) -> Candidate:
    sizes, taps = kernel.parameters, math.prod(problem.taps)
    channels, columns, parts = sizes["OUTPUT_OCTETS"] * OCTET, taps * problem.inputs, _steps(problem, OCTET)
    workgroups = _channel_tiles(problem, channels) * ceil_div(problem.pixels, kernel.threads)
    staged = parts <= sizes["STAGED_PARTS"] and columns <= sizes["STAGED_COLUMNS"]

    def launches() -> list[GpuLaunch]:
        pack = pack_weights(target, problem.weight, Packing(F32, channels, problem.inputs))
        fields, constants = problem.bind(pack.writes[0], workgroups)
        if not is_tiny(problem):
            constants |= problem.filter_constants() | {"SPECIALISED": 1, "STAGED": staged}
        arguments = {"conv": fields, "filter": problem.filter_fields()}
        return [pack, launch(kernel, workgroups, constants, arguments, problem.output)]

    # Loads bound it. For each column a warp loads one input, slowly if its pixels lie apart, and the weights.
    input_cycles = 2 if abs(problem.input.strides[4]) == 1 else 9
    weight_cycles = (1 if problem.outputs <= 4 else channels // 4) * (2 if staged else 4)
    busy, waits = columns * (input_cycles + weight_cycles) * kernel.threads / 32, 1 if staged else parts
    loading = Phase(waits, busy / waits, kernel.threads * problem.inputs * 4 / waits, cost.MEMORY_LATENCY)
    phases = loading, _storing(problem, kernel, kernel.threads, channels)
    registers = kernel.threads * (channels + cost.SPARE_REGISTERS // 2)
    return Candidate(cost.estimate(target.capabilities, workgroups, registers, 0, *phases), launches)


def tiled(
    problem: ConvProblem, kernel: Kernel, target: KernelTarget, packed: View | None = None
) -> Candidate:
    """`packed` has the weights in f32, if they are laid out for the kernel already."""
    own, depth = kernel.parameters["PIXELS"], kernel.parameters["DEPTH"]
    pixels, channels = own * kernel.parameters["PIXEL_LANES"], kernel.parameters["OUTPUT_OCTETS"] * OCTET
    workgroups = _channel_tiles(problem, channels) * ceil_div(problem.pixels, pixels)
    weight_type = F16 if target.narrows_weights else F32
    packing = Packing(weight_type, channels, round_up(problem.inputs, OCTET), column_multiple=depth)

    busy = cost.scalar_step(kernel, pixels, channels, depth) + _gathering(problem, pixels * depth, OCTET)
    step = Phase(_steps(problem, depth), busy, (pixels + channels) * depth * 4, cost.MEMORY_LATENCY)
    registers = kernel.threads * (own * 14 + cost.SPARE_REGISTERS)
    phases = step, _storing(problem, kernel, pixels, channels)
    cycles = cost.estimate(target.capabilities, workgroups, registers, kernel.shared_bytes, *phases)

    def launches() -> list[GpuLaunch]:
        packs = [] if packed else [pack_weights(target, problem.weight, packing)]
        fields, constants = problem.bind(packed or packs[0].writes[0], workgroups)
        constants |= problem.filter_constants() | {"HALF_WEIGHTS": not packed and weight_type == F16}
        return [*packs, launch(kernel, workgroups, constants, fields, problem.output)]

    return Candidate(cycles, launches)


def gemm(problem: ConvProblem, kernel: Kernel, target: KernelTarget) -> Candidate:
    tile, depth = MatrixTile.of(kernel), kernel.parameters["DEPTH"]
    workgroups = _channel_tiles(problem, tile.columns) * ceil_div(problem.pixels, tile.rows)
    lefts = tile.fragments_m * depth // kernel.matrix_size
    step = _matrix_step(problem, depth, tile.rows * depth, OCTET, lefts)

    def launches() -> list[GpuLaunch]:
        packs = pack_fragments(target, problem.weight, kernel, round_up(problem.inputs, OCTET), depth)
        return _launches(problem, kernel, packs, workgroups)

    steps, storing = _steps(problem, depth), _storing(problem, kernel, tile.rows, tile.columns)
    return Candidate(cost.streamed(target.capabilities, kernel, workgroups, steps, step, storing), launches)


def halo(problem: ConvProblem, kernel: Kernel, target: KernelTarget) -> Candidate | None:
    depth, high, wide = problem.taps
    unit_steps = problem.stride[1:] == problem.dilation[1:] == (1, 1)
    if not unit_steps or max(high, wide) > kernel.parameters["MAX_TAPS"] or high * wide == 1:
        return None
    tile, edge = MatrixTile.of(kernel), kernel.matrix_size
    batch, _, out_depth, out_rows, out_columns = problem.output.shape
    grid = (out_depth, ceil_div(out_rows, tile.rows // edge), ceil_div(out_columns, edge))
    workgroups = _channel_tiles(problem, tile.columns) * batch * math.prod(grid)
    columns, patch = high * wide * edge, (tile.rows // edge + high - 1) * (edge + wide - 1) * edge
    step = _matrix_step(problem, columns, patch, edge, (tile.fragments_m + high - 1) * wide)

    def launches() -> list[GpuLaunch]:
        packs = pack_fragments(target, problem.weight.permuted(_COLUMNS_FIRST), kernel, edge, columns)
        return _launches(problem, kernel, packs, workgroups, grid)

    steps, storing = (
        depth * ceil_div(problem.inputs, edge),
        _storing(problem, kernel, tile.rows, tile.columns),
    )
    return Candidate(cost.streamed(target.capabilities, kernel, workgroups, steps, step, storing), launches)


FAMILIES: dict[str, Callable[[ConvProblem, Kernel, KernelTarget], Candidate | None]] = {
    "conv_direct": direct,
    "conv_tiled": tiled,
    "conv_gemm": gemm,
    "conv_halo": halo,
    "conv_depthwise": depthwise,
    "conv_depthwise_halo": depthwise_halo,
    "conv_planes": planes,
}


def _launches(
    problem: ConvProblem, kernel: Kernel, packs: list[GpuLaunch], workgroups: int, grid: Shape | None = None
) -> list[GpuLaunch]:
    fields, constants = problem.bind(packs[-1].writes[0], workgroups, grid)
    constants |= problem.filter_constants()
    return [*packs, launch(kernel, workgroups, constants, fields, problem.output)]


def _channel_tiles(problem: ConvProblem, channels: int) -> int:
    return problem.groups * ceil_div(problem.outputs, channels)


def _steps(problem: ConvProblem, depth: int) -> int:
    return ceil_div(math.prod(problem.taps) * round_up(problem.inputs, OCTET), depth)


def _gathering(problem: ConvProblem, staged: int, channel_multiple: int) -> float:
    """Estimates the cycles to load input elements one by one, where octets cannot be loaded whole."""
    if has_aligned_octets(problem.input, groups=problem.groups):
        return 0
    return staged * problem.inputs / round_up(problem.inputs, channel_multiple) / cost.GATHERED_ELEMENTS


def _storing(problem: ConvProblem, kernel: Kernel, pixels: int, channels: int) -> Phase:
    return cost.storing(kernel, problem.output, pixels * channels, pixels * min(channels, problem.outputs))


def _matrix_step(
    problem: ConvProblem, depth: int, inputs: int, channel_multiple: int, lefts: int
) -> StreamedStep:
    """Describes for the cost model what a matrix kernel does between two barriers.

    It stages `inputs` elements, among which the input's channels are padded to `channel_multiple`.
    """
    filled = problem.inputs / round_up(problem.inputs, channel_multiple)
    input_bytes = round(inputs * filled) * problem.input.dtype.block_bytes
    unpacking = _gathering(problem, inputs, channel_multiple) + cost.narrowing(problem.input, inputs * filled)
    return StreamedStep(depth, inputs, input_bytes, lefts, unpacking, problem.weight.size)
