"""Offers dense 3x3 convolutions by Winograd's F(4x4, 3x3), for the kernels that multiply in f32.

An infinity or NaN in the input spoils every 4x4 block of outputs that it touches.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from convolt.backends.gpu.launch import GpuLaunch, KernelTarget, ceil_div, launch_threads, round_up
from convolt.backends.gpu.library import Kernel
from convolt.backends.gpu.selectors import cost
from convolt.backends.gpu.selectors.choosing import Candidate
from convolt.backends.gpu.selectors.convolution.families import tiled
from convolt.backends.gpu.selectors.convolution.problem import COLUMNS_AS_CHANNELS, ConvProblem
from convolt.backends.gpu.selectors.elementwise import map_launches
from convolt.backends.gpu.selectors.operands import (
    OCTET,
    divisor,
    extent,
    has_aligned_octets,
    operand,
    result,
    type_code,
)
from convolt.backends.gpu.selectors.scratch import chunks
from convolt.formats.dtypes import F16, F32
from convolt.graph.node import Shape
from convolt.graph.view import View, dense_strides

_BLOCK, _SPECTRUM = 4, 36
_LEAST_CHANNELS = 32  # with fewer, the transforms take longer than the products that they save
_CHANNELS_LAST = (0, 2, 3, 4, 1)


def winograd(problem: ConvProblem, kernel: Kernel, target: KernelTarget) -> Candidate | None:
    """The 36 products run on `kernel`, a `conv_tiled`, as the groups of one pointwise convolution.

    The weights are transformed at each call, as their spectra are four times as large.
    """
    if not _suits(problem) or problem.inputs % kernel.parameters["DEPTH"] or not target.usable("winograd"):
        return None
    x, output = problem.input, problem.output
    padded_outputs = round_up(problem.outputs, kernel.parameters["OUTPUT_OCTETS"] * OCTET)
    filters = View.fresh(F32, (_SPECTRUM, problem.inputs, padded_outputs))
    as_weight = filters.sliced(2, 0, problem.outputs).permuted((0, 2, 1)).unsqueezed(3, 3)
    block_bytes = F32.nbytes(_SPECTRUM * max(problem.inputs, problem.outputs))
    runs = _runs(output, block_bytes)

    def products(blocks: range) -> ConvProblem:
        spectra = _spectra(x, len(blocks)), _spectra(output, len(blocks))
        return ConvProblem(spectra[0], as_weight, spectra[1], (), (1, 1, 1), (1, 1, 1), (0, 0, 0))

    def launches() -> Iterator[GpuLaunch]:
        yield from _of_weights(problem.weight, filters, target)
        for blocks in runs:
            inner = products(blocks)
            yield _of_input(problem, inner.input, blocks, target)
            yield from tiled(inner, kernel, target, filters).launches()
            yield _of_products(problem, inner.output, blocks, target)

    first, device = products(runs[0]), target.capabilities
    moved = (
        spectra.storage.nbytes + view.dtype.nbytes(view.size) // len(runs)
        for spectra, view in ((first.input, x), (first.output, output))
    )
    each_run = tiled(first, kernel, target).cycles + sum(cost.converting(device, nbytes) for nbytes in moved)
    cycles = len(runs) * each_run + cost.converting(device, filters.storage.nbytes)
    return Candidate(cycles, lambda: list(launches()), is_lavish=True)


def _suits(problem: ConvProblem) -> bool:
    is_plain = problem.stride == problem.dilation == (1, 1, 1) and not problem.padded_axes & 1
    channels = problem.inputs, problem.outputs
    is_wide = all(count >= _LEAST_CHANNELS and count % OCTET == 0 for count in channels)
    is_forward = min(problem.weight.strides) >= 0 and not problem.padding[0] and problem.input.size > 0
    return problem.taps == (1, 3, 3) and problem.groups == 1 and is_plain and is_wide and is_forward


def _grid(output: View) -> Shape:
    depth, rows, columns = output.shape[2:]
    return depth, ceil_div(rows, _BLOCK), ceil_div(columns, _BLOCK)


def _abreast(output: View) -> int:
    """Counts the blocks of outputs that one thread takes: two, where it can then store whole octets."""
    return OCTET // _BLOCK if has_aligned_octets(output, 4) else 1


def _runs(output: View, block_bytes: int) -> list[range]:
    """Divides the blocks into runs whose spectra fit the scratch memory."""
    abreast, blocks = _abreast(output), output.shape[0] * math.prod(_grid(output))
    shares = chunks((blocks // abreast,), abreast * block_bytes)
    return [range(each.start * abreast, each.stop * abreast) for (each,) in shares]


def _is_planar(view: View) -> bool:
    return view.strides[1] != 1


def _spectra(pixels: View, blocks: int) -> View:
    """Returns scratch memory for so many blocks' spectra, in the order in which threads meet the pixels."""
    shape = (1, _SPECTRUM * pixels.shape[1], 1, 1, blocks)
    return View.fresh(F32, shape, dense_strides(shape, None if _is_planar(pixels) else _CHANNELS_LAST))


def _of_weights(weight: View, filters: View, target: KernelTarget) -> Iterator[GpuLaunch]:
    """Each output channel's filters are one block."""
    planes = replace(weight, shape=weight.shape[1:], strides=weight.strides[1:])
    if target.narrows_weights and planes.is_constant and planes.dtype == F32:
        given, planes = planes, planes.derived("dense", F16, planes.shape)
        yield from map_launches(target, given, planes)
    value, channel, block = filters.strides
    fields = _threads(planes, (1, 1, 1), range(planes.shape[0]), is_planar=True)
    strides = {"valueStride": value, "blockStride": block, "channelStride": channel}
    arguments = fields | strides | {"input": operand(planes), "spectra": filters}
    yield _launch("weights", {"INPUT_FORMAT": type_code(planes), "PLANAR": True}, arguments, filters, target)


def _of_input(problem: ConvProblem, spectra: View, blocks: range, target: KernelTarget) -> GpuLaunch:
    x, is_planar = problem.input, _is_planar(problem.input)
    fields = _threads(x, _grid(problem.output), blocks, is_planar) | _spectra_fields(spectra)
    arguments = fields | {"input": operand(x), "padding": problem.padding[1:]}
    return _launch("input", {"INPUT_FORMAT": type_code(x), "PLANAR": is_planar}, arguments, spectra, target)


def _of_products(problem: ConvProblem, spectra: View, blocks: range, target: KernelTarget) -> GpuLaunch:
    output, is_planar, abreast = problem.output, _is_planar(problem.output), _abreast(problem.output)
    if abreast > 1:
        finish = problem.permuted_result(COLUMNS_AS_CHANNELS)
    else:
        finish = result(output, problem.epilogue, groups=problem.outputs)  # a thread has a single channel
    fields = _threads(output, _grid(output), blocks, is_planar, abreast) | _spectra_fields(spectra)
    constants = finish.constants | {"PLANAR": is_planar, "IN_PAIRS": abreast > 1}
    return _launch("output", constants, fields | {"result": finish.fields}, output, target)


def _threads(pixels: View, grid: Shape, blocks: range, is_planar: bool, abreast: int = 1) -> dict[str, Any]:
    channels, each_channel = pixels.shape[1], len(blocks) // abreast
    return {
        "blocks": extent(*grid),
        "inner": divisor(each_channel if is_planar else channels),
        "size": pixels.shape[3:],
        "firstBlock": blocks.start,
        "threads": channels * each_channel,
    }


def _spectra_fields(spectra: View) -> dict[str, Any]:
    _, channel, _, _, block = spectra.strides
    value = spectra.shape[1] // _SPECTRUM * channel
    return {"spectra": spectra, "valueStride": value, "blockStride": block, "channelStride": channel}


def _launch(
    variant: str, constants: dict[str, int], arguments: dict[str, Any], output: View, target: KernelTarget
) -> GpuLaunch:
    (kernel,) = (each for each in target.usable("winograd") if each.name == f"winograd_{variant}")
    return launch_threads(kernel, arguments["threads"], constants, arguments, output)
