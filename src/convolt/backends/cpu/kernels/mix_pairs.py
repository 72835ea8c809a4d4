"""The `MixPairs` op, as two elementwise passes over each half of the pairs."""

from __future__ import annotations

from convolt.backends.cpu.kernels.copy import select_copy
from convolt.backends.cpu.launch import CpuLaunch, selectors
from convolt.formats.dtypes import F32
from convolt.graph.definitions.elementwise import Copy, MixPairs
from convolt.graph.node import Stage
from convolt.graph.step import Step
from convolt.graph.view import View


@selectors.register(MixPairs)
def select_mix_pairs(step: Step[MixPairs]) -> list[CpuLaunch]:
    shape = step.output.shape
    launches: list[CpuLaunch] = []

    def half(view: View, position: int) -> View:
        return view.broadcast(shape).sliced(len(shape) - 1, position, shape[-1] // 2, 2)

    pairs, first, second = step.inputs
    for position in 0, 1:
        output = half(step.output, position)
        term = View.fresh(F32, output.shape)
        launches += select_copy(Step(Copy(), (half(pairs, 0),), term, (Stage("mul", half(first, position)),)))
        stages = Stage("mul", half(second, position)), Stage("add", term)
        launches += select_copy(Step(Copy(), (half(pairs, 1),), output, stages))
    return launches
