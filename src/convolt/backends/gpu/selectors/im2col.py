"""Selects the launches of an `Im2Col`."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convolt.backends.gpu.launch import GpuLaunch, KernelTarget, ceil_div, launch, round_up, selectors
from convolt.backends.gpu.selectors.elementwise import map_launches
from convolt.backends.gpu.selectors.operands import divisor, extent, five_axes, type_code
from convolt.backends.gpu.selectors.resample import select_pad
from convolt.formats.dtypes import I32
from convolt.graph.definitions.convolution import Im2Col
from convolt.graph.definitions.spatial import Pad
from convolt.graph.step import Step
from convolt.graph.view import View

# As in im2col.slang.
_VECTOR_BYTES, _VECTORS, _RUN = 16, 8, 32
_TAP_BITS = 32


class _Axis(NamedTuple):
    size: int
    positions: int
    taps: int
    stride: int
    dilation: int
    padding: int  # before the input

    @property
    def missing_taps(self) -> list[int]:
        """The taps that fall outside the input at some position."""
        first, reach = -self.padding, (self.positions - 1) * self.stride
        return [tap for tap in range(self.taps) if not 0 <= first + tap * self.dilation < self.size - reach]


@selectors.register(Im2Col)
def select_im2col(step: Step[Im2Col], target: KernelTarget) -> list[GpuLaunch]:
    op, (x,), output = step.op, step.inputs, step.output
    before = [padding for padding, _ in op.padding]
    geometry = x.shape[2:], output.shape[1:-1], op.kernel, op.stride, op.dilation, before
    axes = [_Axis(1, 1, 1, 1, 1, 0)] * (3 - len(op.kernel)) + [
        _Axis(*each) for each in zip(*geometry, strict=True)
    ]

    if sum(len(axis.missing_taps) for axis in axes) > _TAP_BITS:
        pad = Pad(((0, 0), (0, 0), *op.padding))
        padded = View.fresh(
            x.dtype, tuple(n + sum(pair) for n, pair in zip(x.shape, pad.padding, strict=True))
        )
        unpadded = Step(replace(op, padding=((0, 0),) * len(op.padding)), (padded,), output)
        return [*select_pad(Step(pad, (x,), padded), target), *select_im2col(unpadded, target)]

    length, unit = output.shape[-1], _VECTOR_BYTES // output.dtype.block_bytes
    if output.is_dense and output.offset % unit == 0 and length >= unit:
        return [_unfold(target, five_axes(x), axes, output)]
    rows = View.fresh(output.dtype, (*output.shape[:-1], round_up(length, unit)))
    filled = rows.sliced(len(rows.shape) - 1, 0, length)
    return [_unfold(target, five_axes(x), axes, rows), *map_launches(target, filled, output)]


def _unfold(target: KernelTarget, x: View, axes: list[_Axis], output: View) -> GpuLaunch:
    """Makes the im2col launch. Rows of `output` that are longer than a window repeat its first columns."""
    kernel, (depth, rows, columns) = target.kernel("im2col"), axes
    length, unit = output.shape[-1], _VECTOR_BYTES // output.dtype.block_bytes
    pixels = output.size // length
    steps = [axis.stride * stride for axis, stride in zip(axes, x.strides[2:], strict=True)]

    # Pixels one image row apart read much the same input, so they are best in one workgroup.
    overlap = rows.positions > 1 and rows.taps > rows.stride
    strips = max(round(columns.positions / _RUN), 1) if overlap else 1
    chunks = ceil_div(length, _VECTORS * unit)
    workgroups = chunks * strips * ceil_div(pixels, kernel.threads * strips)
    # Wide windows that lie far apart, such as a vision transformer's patches, are read along their own rows.
    far_apart = abs(steps[2]) * x.dtype.block_bytes >= 32 and columns.taps >= 8 and columns.dilation == 1

    offsets, bits, misses = _tables(x, axes)
    entries = np.resize(np.stack([offsets, bits], axis=1), (length + unit, 2))
    arguments = {
        "input": {"address": x, "strides": (x.strides[0], *steps)},
        "positions": extent(*(axis.positions for axis in axes)),
        "chunks": divisor(chunks),
        "strips": divisor(strips),
        "missesAt": (0, 0, depth.positions, depth.positions + rows.positions),
        "output": output,
        "columns": View.constant(entries.astype(np.int32), I32),
        "misses": View.constant(misses.astype(np.int32), I32),
        "pixels": pixels,
        "length": length,
    }
    constants = {
        "INPUT_FORMAT": type_code(x),
        "OUTPUT_FORMAT": type_code(output),
        "RAGGED": length % unit != 0,
        "ABREAST": _VECTORS if far_apart else _VECTORS // 2,
    }
    return launch(kernel, workgroups, constants, arguments, output)


def _tables(x: View, axes: list[_Axis]) -> tuple[NDArray[np.int64], ...]:
    """Returns the kernel's three look-up tables.

    They hold each column's offset in the input, each column's tap bits, and, axis after axis, the bits of the
    taps that fall outside the input at each position.
    """
    offsets, bits = np.arange(x.shape[1]) * x.strides[1], np.zeros(x.shape[1], np.int64)
    misses, bit = [], 1
    for axis, stride in zip(axes, x.strides[2:], strict=True):
        tap_bits, missed = np.zeros(axis.taps, np.int64), np.zeros(axis.positions, np.int64)
        for tap in axis.missing_taps:
            index = np.arange(axis.positions) * axis.stride + tap * axis.dilation - axis.padding
            missed[(index < 0) | (index >= axis.size)] |= bit
            tap_bits[tap], bit = bit, bit << 1
        offsets = np.add.outer(
            offsets, (np.arange(axis.taps) * axis.dilation - axis.padding) * stride
        ).ravel()
        bits = np.add.outer(bits, tap_bits).ravel()
        misses.append(missed)
    return offsets, bits, np.concatenate(misses)
