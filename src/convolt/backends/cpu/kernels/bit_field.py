"""Reads a run of bits out of each integer."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.backends.cpu.epilogue import Output
from convolt.backends.cpu.launch import CpuLaunch, Run, launch, selectors
from convolt.graph.definitions.bit_field import BitField
from convolt.graph.step import Step


@selectors.register(BitField)
def select_bit_field(step: Step[BitField]) -> list[CpuLaunch]:
    return [launch("bit_field", step, step.inputs, partial(_bind, step.op))]


def _bind(op: BitField, x: NDArray[Any], output: Output) -> Run:
    bits = output.array if op.signed else output.array.view(np.uint32)

    def run() -> None:
        np.left_shift(x, 32 - op.start - op.width, out=output.array)
        np.right_shift(bits, 32 - op.width, out=bits)

    return run
