"""Runs `DeformConv`: it samples the taps of a chunk of positions, and multiplies them by the weight."""

from __future__ import annotations

import math

from convolt.backends.gpu.launch import GpuLaunch, KernelTarget, ceil_div, launch_threads, selectors
from convolt.backends.gpu.selectors.elementwise import map_launches
from convolt.backends.gpu.selectors.matmul import select_matmul
from convolt.backends.gpu.selectors.operands import (
    OCTET,
    divisor,
    extent,
    five_axes,
    format_of,
    operand,
    type_code,
    with_views,
)
from convolt.backends.gpu.selectors.scratch import Chunk, chunks, operand_type, part
from convolt.graph.definitions.convolution import DeformConv
from convolt.graph.definitions.matrix import MatMul
from convolt.graph.step import Step
from convolt.graph.view import View

_CHANNELS_LAST = (0, 2, 3, 1)
_CHANNELS_FIRST = (0, 3, 1, 2)


@selectors.register(DeformConv)
def select_deform_conv(step: Step[DeformConv], target: KernelTarget) -> list[GpuLaunch]:
    x, weight = (view.permuted(_CHANNELS_LAST) for view in step.inputs[:2])
    dtype, groups = operand_type(target), x.shape[-1] // weight.shape[-1]
    filters = weight.derived("dense", dtype, weight.shape)
    launches = map_launches(target, weight, filters)
    if x.strides[-1] != 1 and x.shape[-1] % OCTET == 0:  # each pixel is read four times a tap
        given, x = x, x.derived("dense", dtype, x.shape)
        launches += map_launches(target, given, x)

    depth = math.prod(weight.shape[1:])
    matrices = filters.reshaped((groups, 1, 1, weight.shape[0] // groups, depth))
    assert matrices is not None
    finished = [view.permuted(_CHANNELS_LAST) for view in (step.output, *step.epilogue_operands)]
    for chunk in chunks(finished[0].shape[:-1], dtype.nbytes(groups * depth)):
        sampled = View.fresh(dtype, (*map(len, chunk), groups * depth))
        launches.append(_sample(step, x, chunk, sampled, target))
        output, *operands = (_by_group(part(view, chunk), groups) for view in finished)
        epilogue = with_views(step.epilogue, operands)
        launches += select_matmul(
            Step(MatMul(), (_by_group(sampled, groups), matrices), output, epilogue), target
        )
    return launches


def _sample(step: Step[DeformConv], x: View, chunk: Chunk, sampled: View, target: KernelTarget) -> GpuLaunch:
    """Makes the launch that samples one chunk's taps. `x` and `sampled` have their channels last."""
    op, (_, weight, *moves) = step.op, step.inputs
    channels, (_, group_channels, *kernel) = x.shape[-1], weight.shape
    taps = math.prod(kernel)
    offset_group_channels = channels // (moves[1].shape[1] // taps)
    segment = math.gcd(group_channels, offset_group_channels)
    segments, octets = channels // segment, ceil_div(segment, OCTET)
    items, rows, columns = chunk
    threads = math.prod(map(len, chunk)) * taps * segments * octets

    views = part(x, (items,)), sampled, *(part(view.permuted(_CHANNELS_LAST), chunk) for view in moves)
    image, output, offsets, mask = (five_axes(view.permuted(_CHANNELS_FIRST)) for view in views)
    constants = {
        "INPUT_FORMAT": format_of(image, segments),
        "OFFSET_FORMAT": type_code(offsets),
        "MASK_FORMAT": type_code(mask),
        "OUTPUT_FORMAT": format_of(output, segments * taps),
    }
    starts = zip((rows.start, columns.start), op.stride, op.padding, strict=True)
    arguments = {
        "input": operand(image),
        "offsets": operand(offsets),
        "mask": operand(mask),
        "output": operand(output),
        "positions": extent(1, len(rows), len(columns)),
        "segmentOctets": divisor(octets),
        "segments": divisor(segments),
        "taps": divisor(taps),
        "kernelColumns": divisor(kernel[1]),
        "groupChannels": divisor(group_channels),
        "offsetGroupChannels": divisor(offset_group_channels),
        "size": x.shape[1:3],
        "origin": tuple(start * stride - padding for start, stride, padding in starts),
        "stride": op.stride,
        "dilation": op.dilation,
        "segmentChannels": segment,
        "threads": threads,
    }
    return launch_threads(target.kernel("deform_sample"), threads, constants, arguments, output)


def _by_group(view: View, groups: int) -> View:
    """Rearranges `[N, rows, columns, C]` as `[groups, N, rows, columns, C / groups]`."""
    split = view.reshaped((*view.shape[:-1], groups, view.shape[-1] // groups))
    assert split is not None
    return split.permuted((3, 0, 1, 2, 4))
