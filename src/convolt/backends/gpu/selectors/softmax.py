"""Selects the launches of a `Softmax`."""

from __future__ import annotations

import math

from convolt.backends.gpu.launch import GpuLaunch, KernelTarget, ceil_div, launch_threads, selectors
from convolt.backends.gpu.library import Kernel
from convolt.backends.gpu.selectors.boxes import arranged, boxes
from convolt.backends.gpu.selectors.operands import (
    GATHER,
    OCTET,
    VECTOR,
    divisor,
    extent,
    has_aligned_octets,
    operand,
    type_code,
)
from convolt.graph.definitions.matrix import Softmax
from convolt.graph.step import Step
from convolt.graph.view import View

_OCTETS_A_THREAD = 4  # enough work to make up for joining the threads' sums
_BUSY_THREADS = 1024  # on each core


@selectors.register(Softmax)
def select_softmax(step: Step[Softmax], target: KernelTarget) -> list[GpuLaunch]:
    return [_rows(target, *box) for box in boxes(step.output, step.inputs[0], [step.op.axis])]


def attention_weights(target: KernelTarget, output: View, scores: View) -> list[GpuLaunch]:
    """Returns the launches of a softmax along the last axis that gives zeros for a wholly masked row."""
    parts = boxes(output, scores, [len(output.shape) - 1])
    return [_rows(target, *box, masked_rows_are_zero=True) for box in parts]


def row_lanes(target: KernelTarget, kernel: Kernel, source: View) -> int:
    """Returns how many neighbouring threads should share each row along axis 1, as a power of two."""
    length = source.shape[1]
    if source.size // length < _BUSY_THREADS * target.capabilities.cores // kernel.threads:
        doublings = (ceil_div(length, OCTET) - 1).bit_length()
    elif source.strides[1] == 1:
        doublings = round(math.log2(ceil_div(length, OCTET * _OCTETS_A_THREAD)))
    else:
        doublings = 0
    return min(1 << doublings, kernel.threads)


def _rows(target: KernelTarget, output: View, source: View, masked_rows_are_zero: bool = False) -> GpuLaunch:
    """Makes the launch of a softmax along the last axis."""
    kernel, last = target.kernel("softmax"), len(output.shape) - 1
    output, source = (arranged(view, last, range(last)) for view in (output, source))
    length = output.shape[1]
    rows, lanes = output.size // length, row_lanes(target, kernel, source)

    access = VECTOR if has_aligned_octets(source) and has_aligned_octets(output) else GATHER
    constants = {
        "INPUT_FORMAT": type_code(source) | access,
        "OUTPUT_FORMAT": type_code(output) | access,
        "MASKED_ROWS_ARE_ZERO": masked_rows_are_zero,
    }
    arguments = {
        "input": operand(source),
        "output": operand(output),
        "positions": extent(*output.shape[2:]),
        "lanes": divisor(lanes),
        "rows": rows,
        "length": length,
    }
    return launch_threads(kernel, rows * lanes, constants, arguments, output)
