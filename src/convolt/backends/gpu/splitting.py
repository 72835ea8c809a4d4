"""Runs a step in parts when one launch would take too long, or reach further than its 32-bit indices do."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import convolt.backends.gpu.selectors  # noqa: F401
from convolt.backends.base import TooLarge
from convolt.backends.gpu.host import MAX_INDEX
from convolt.backends.gpu.launch import GpuLaunch, KernelTarget, reach, selectors
from convolt.backends.gpu.pacing import Pace
from convolt.graph.definitions.elementwise import Copy
from convolt.graph.node import Op
from convolt.graph.parts import Halves, halved, halvings, restaged
from convolt.graph.step import Step
from convolt.graph.view import View
from convolt.graph.work import work_of

_MAX_HALVINGS = 12
_PROGRESS = 0.9  # a cut that leaves more than this of the time or of the widest operand is not worth making


def select_in_parts(step: Step[Op], target: KernelTarget, pace: Pace) -> list[GpuLaunch]:
    """Each launch comes with an estimate of its time."""
    launches: list[GpuLaunch] = []
    for part in _short_parts(step, target, pace):
        own = _select_narrow(part, target, pace)
        # Later parts lean towards the same kernels, as each other one packs the weights again.
        target = replace(target, familiar=target.familiar | {launch.choice for launch in own})
        launches += own
    return launches


def _short_parts(step: Step[Op], target: KernelTarget, pace: Pace) -> list[Step[Op]]:
    """Parts that each fit in a submission, as far as cuts shorten them.

    They form a grid, so that all which need the same weights take the same slice, and it is packed once.
    """

    def seconds(part: Step[Op]) -> float:
        return pace.seconds(work_of(part), target.uses_matrices)

    parts = [step]
    for _ in range(_MAX_HALVINGS):
        longest = max(parts, key=seconds)
        if seconds(longest) <= pace.budget:
            break
        bar = _PROGRESS * seconds(longest)
        options = {axis: halves for axis, halves in halvings(longest) if max(map(seconds, halves)) < bar}
        if not options:
            break
        axis = _least_wasteful(options)
        parts = [half for part in parts for half in halved(part, axis) or [part]]
    return parts


def _select_narrow(step: Step[Op], target: KernelTarget, pace: Pace, depth: int = 0) -> list[GpuLaunch]:
    """Launches whose indices and grids fit the device."""
    try:
        launches = _within_reach(selectors.of(step.op)(_without_idle_strides(step), target), target)
    except TooLarge:
        if depth < _MAX_HALVINGS and (smaller := _narrower(step, target.capabilities.max_index)):
            return [launch for part in smaller for launch in _select_narrow(part, target, pace, depth + 1)]
        raise
    seconds = pace.seconds(work_of(step), target.uses_matrices)
    share = seconds / max(sum(not launch.is_setup for launch in launches), 1)
    return [
        replace(each, seconds=pace.copying(each.writes[0]) if each.is_setup else share) for each in launches
    ]


def _without_idle_strides(step: Step[Op]) -> Step[Op]:
    """A part keeps the whole's strides. One that is never stepped along need not fit in an argument."""

    def trimmed(view: View) -> View:
        if max(view.strides, default=0) <= MAX_INDEX:
            return view
        strides = (
            0 if n == 1 and stride > MAX_INDEX else stride
            for n, stride in zip(view.shape, view.strides, strict=True)
        )
        return replace(view, strides=tuple(strides))

    epilogue = tuple(stage.mapped(trimmed) for stage in step.epilogue)
    return Step(step.op, tuple(map(trimmed, step.inputs)), trimmed(step.output), epilogue)


def _within_reach(launches: Sequence[GpuLaunch], target: KernelTarget) -> Sequence[GpuLaunch]:
    for view in (view for launch in launches for view in launch.reads + launch.writes):
        if reach(view) > target.capabilities.max_index:
            raise TooLarge(f"{view!r} is too large for the device's indices")
    return launches


def _least_wasteful(options: Mapping[int, Halves]) -> int:
    """The axis whose halves read least twice."""
    return min(options, key=lambda axis: sum(work_of(half).nbytes for half in options[axis]))


def _narrower(step: Step[Op], max_index: int) -> Sequence[Step[Op]]:
    """Steps that come closer to fitting, or none."""
    before = _excess(step, max_index)
    options = dict(halvings(step))
    if not options:
        return ()
    if not before:  # a grid or a scratch tensor is too large, and shrinks with the result
        return options[_least_wasteful(options)]
    excess = {axis: max(_excess(half, max_index) for half in halves) for axis, halves in options.items()}
    if min(excess.values()) < _PROGRESS * before:
        return options[min(excess, key=excess.__getitem__)]
    if isinstance(step.op, Copy):
        return ()
    # An axis may leave an operand whole, as the output channels do a convolution's input.
    longest_first = sorted(options, key=lambda axis: -step.output.shape[axis])
    steps = max(
        (restaged(step, axis, lambda view: reach(view) > max_index) for axis in longest_first), key=len
    )
    return steps if len(steps) > 1 else ()


def _excess(step: Step[Op], max_index: int) -> int:
    return sum(length for length in map(reach, {*step.sources, step.output}) if length > max_index)
