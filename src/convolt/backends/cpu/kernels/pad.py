"""Pads with one strided copy for the middle, and one for each side and corner."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from convolt.backends.cpu.kernels.copy import copy, filled
from convolt.backends.cpu.launch import CpuLaunch, selectors
from convolt.graph.definitions.spatial import Pad, PadMode
from convolt.graph.step import Step


class _Stretch(NamedTuple):
    start: int  # in the output
    length: int
    source: int  # where its first element comes from
    step: int


@selectors.register(Pad)
def select_pad(step: Step[Pad]) -> list[CpuLaunch]:
    (x,), op = step.inputs, step.op
    if op.mode == "constant":
        return _with_constant(step)
    axes = [_stretches(op.mode, size, *pair) for size, pair in zip(x.shape, op.padding, strict=True)]
    launches = []
    for box in itertools.product(*axes):
        source, target = x, step.output
        for axis, stretch in enumerate(box):
            source = source.sliced(axis, stretch.source, stretch.length, stretch.step)
            target = target.sliced(axis, stretch.start, stretch.length)
        launches += copy(source, target)
    return launches


def _stretches(mode: PadMode, size: int, before: int, after: int) -> list[_Stretch]:
    left, right, step = {
        "reflect": (before, size - 2, -1),
        "replicate": (0, size - 1, 0),
        "circular": (size - before, 0, 1),
    }[mode]
    stretches = (
        _Stretch(0, before, left, step),
        _Stretch(before, size, 0, 1),
        _Stretch(before + size, after, right, step),
    )
    return [stretch for stretch in stretches if stretch.length]


def _with_constant(step: Step[Pad]) -> list[CpuLaunch]:
    (x,), middle = step.inputs, step.output
    copies = []
    for axis, (size, (before, after)) in enumerate(zip(x.shape, step.op.padding, strict=True)):
        for side in middle.sliced(axis, 0, before), middle.sliced(axis, before + size, after):
            copies.append((filled(step.op.value, side), side))
        middle = middle.sliced(axis, before, size)
    return [
        launch for source, target in [*copies, (x, middle)] if target.size for launch in copy(source, target)
    ]
