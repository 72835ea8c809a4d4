"""Chooses the algorithm for a convolution, and turns a transposed one into plain ones."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from typing import NamedTuple

from convolt.backends.cpu.kernels import depthwise, unfolded, winograd
from convolt.backends.cpu.kernels.copy import filled, select_copy
from convolt.backends.cpu.launch import CpuLaunch, selectors
from convolt.backends.cpu.windows import Window
from convolt.graph.definitions.convolution import Conv, ConvTranspose, PreciseConvTranspose
from convolt.graph.definitions.elementwise import Copy
from convolt.graph.node import Op
from convolt.graph.step import Step
from convolt.graph.view import View


@selectors.register(Conv)
def select_conv(step: Step[Conv]) -> list[CpuLaunch]:
    op, (x, weight) = step.op, step.inputs
    window = Window(weight.shape[2:], op.stride, op.dilation, tuple(before for before, _ in op.padding))
    return _convolve(step, x, _grouped(weight, op.groups), window)


def _convolve(step: Step[Op], x: View, weight: View, window: Window) -> list[CpuLaunch]:
    """Picks the algorithm for a weight `[groups, outputs of a group, inputs of a group, *kernel]`."""
    if depthwise.suits(step.output, weight):
        return depthwise.select(step, x, weight, window)
    if winograd.suits(step.output, weight, window):
        return winograd.select(step, x, weight, window)
    return unfolded.select(step, x, weight, window)


def _grouped(weight: View, groups: int) -> View:
    each = weight.shape[0] // groups
    return replace(
        weight, shape=(groups, each, *weight.shape[1:]), strides=(each * weight.strides[0], *weight.strides)
    )


class _Phase(NamedTuple):
    """The outputs along one axis that leave the same remainder by the stride, and the taps they use."""

    outputs: range
    taps: range  # those that reach them, last first, which makes the sum a plain convolution
    before: int


@selectors.register(ConvTranspose)
@selectors.register(PreciseConvTranspose)
def select_conv_transpose(step: Step[ConvTranspose]) -> list[CpuLaunch]:
    op, (x, weight) = step.op, step.inputs
    axes = len(op.stride)
    weight = _grouped(weight, op.groups).permuted((0, 2, 1, *range(3, 3 + axes)))
    geometry = zip(step.output.shape[2:], weight.shape[3:], op.stride, op.dilation, op.padding, strict=True)
    dilation = tuple(gap // math.gcd(gap, stride) for gap, stride in zip(op.dilation, op.stride, strict=True))
    launches = []
    for phases in itertools.product(*(_phases(*axis) for axis in geometry)):
        part = _restricted(step, [phase.outputs for phase in phases])
        taps = _sliced(weight, [phase.taps for phase in phases])
        if taps.size:
            window = Window(taps.shape[3:], (1,) * axes, dilation, tuple(phase.before for phase in phases))
            launches += _convolve(part, x, taps, window)
        else:
            launches += select_copy(Step(Copy(), (filled(0, part.output),), part.output, part.epilogue))
    return launches


def _phases(size: int, kernel: int, stride: int, dilation: int, padding: int) -> list[_Phase]:
    phases = []
    for first in range(min(stride, size)):
        last = max((k for k in range(kernel) if (first + padding - k * dilation) % stride == 0), default=-1)
        taps = range(last, -1, -(stride // math.gcd(stride, dilation)))
        phases.append(_Phase(range(first, size, stride), taps, (last * dilation - first - padding) // stride))
    return phases


def _restricted(step: Step[Op], outputs: list[range]) -> Step[Op]:
    epilogue = tuple(stage.mapped(lambda view: _sliced(view, outputs)) for stage in step.epilogue)
    return replace(step, output=_sliced(step.output, outputs), epilogue=epilogue)


def _sliced(view: View, ranges: list[range]) -> View:
    """Returns the part of `view` with these indices on its last axes."""
    for axis, kept in enumerate(ranges, len(view.shape) - len(ranges)):
        view = view.sliced(axis, kept.start, len(kept), kept.step)
    return view
