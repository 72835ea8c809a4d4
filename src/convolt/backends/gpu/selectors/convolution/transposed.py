"""Selects the launches of a `ConvTranspose`.

Outputs that lie a stride apart get their terms from the same taps. Each such phase is an ordinary convolution
with those taps in reverse, so no product is spent on a zero between inputs.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from convolt.backends.base import Refusal
from convolt.backends.gpu.launch import GpuLaunch, KernelTarget, selectors
from convolt.backends.gpu.selectors.convolution.choice import convolve
from convolt.backends.gpu.selectors.convolution.problem import ConvProblem, split_groups
from convolt.backends.gpu.selectors.elementwise import filled, map_launches
from convolt.backends.gpu.selectors.operands import five_axes
from convolt.graph.definitions.convolution import ConvTranspose, PreciseConvTranspose
from convolt.graph.step import Step
from convolt.graph.view import View

_MAX_PHASES = 4096


class _Phase(NamedTuple):
    """The outputs along one axis that lie a stride apart, and the plain convolution that gives them."""

    outputs: range
    taps: range  # from the last to the first
    dilation: int
    padding: int


@selectors.register(ConvTranspose)
@selectors.register(PreciseConvTranspose)
def select_conv_transpose(step: Step[ConvTranspose], target: KernelTarget) -> list[GpuLaunch]:
    op, (x, weight) = step.op, step.inputs
    sizes = step.output.shape[2:]
    if (count := math.prod(map(min, op.stride, sizes))) > _MAX_PHASES:
        raise Refusal(f"a stride of {list(op.stride)} would take {count} launches")
    axes = [
        _phases(*axis)
        for axis in zip(sizes, weight.shape[2:], op.stride, op.dilation, op.padding, strict=True)
    ]
    axes = [_phases(1, 1, 1, 1, 0)] * (3 - len(axes)) + axes
    weight = split_groups(five_axes(weight), op.groups).permuted((0, 2, 1, 3, 4, 5))
    return [
        launch
        for phases in itertools.product(*axes)
        for launch in _launches(step, five_axes(x), weight, phases, target)
    ]


def _phases(size: int, taps: int, stride: int, dilation: int, padding: int) -> list[_Phase]:
    common = math.gcd(stride, dilation)
    # Tap `k` reaches the outputs at `k * dilation - padding`, modulo the stride. The last such tap stays.
    last_taps = {(tap * dilation - padding) % stride: tap for tap in range(taps)}
    phases = []
    for first in range(min(stride, size)):
        last = last_taps.get(first, -1)
        before = (last * dilation - padding - first) // stride
        phases.append(
            _Phase(range(first, size, stride), range(last, -1, -stride // common), dilation // common, before)
        )
    return phases


def _launches(
    step: Step[ConvTranspose], x: View, weight: View, phases: Sequence[_Phase], target: KernelTarget
) -> list[GpuLaunch]:
    def share(view: View) -> View:
        return _cut(five_axes(view), [phase.outputs for phase in phases])

    output, epilogue = share(step.output), tuple(stage.mapped(share) for stage in step.epilogue)
    weight = _cut(weight, [phase.taps for phase in phases])
    if not weight.size:
        return map_launches(target, filled(0, output), output, epilogue)
    dilation, padding = tuple(phase.dilation for phase in phases), tuple(phase.padding for phase in phases)
    return convolve(ConvProblem(x, weight, output, epilogue, (1, 1, 1), dilation, padding), target)


def _cut(view: View, ranges: Sequence[range]) -> View:
    """Returns the part of `view` with these indices on its last axes."""
    for axis, kept in enumerate(ranges, len(view.shape) - len(ranges)):
        view = view.sliced(axis, kept.start, len(kept), kept.step)
    return view
