"""Selects the launches of `Resize` and `Pad`. Both come down to a table of taps for each changed axis."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from convolt.backends.gpu.launch import GpuLaunch, KernelTarget, launch_threads, selectors
from convolt.backends.gpu.selectors.boxes import AXES, arranged, boxes
from convolt.backends.gpu.selectors.elementwise import filled, map_launches
from convolt.backends.gpu.selectors.operands import (
    OCTET,
    format_of,
    has_aligned_octets,
    nearest_f32,
    operand,
    sweep,
)
from convolt.formats.dtypes import F32, I32
from convolt.graph.definitions.resize import Resize, Taps
from convolt.graph.definitions.spatial import Pad, PadMode
from convolt.graph.step import Step
from convolt.graph.view import View, dense_strides

_MAX_TAPS_IN_A_PASS = 16  # beyond this, a pass for each axis does less work
_MANY_TAPS = 5  # as in resample.slang
_NUMPY_MODES: dict[PadMode, Any] = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@selectors.register(Resize)
def select_resize(step: Step[Resize], target: KernelTarget) -> list[GpuLaunch]:
    (x,), axes = step.inputs, step.op.axes
    tables = {axis: each.taps(x.shape[axis]) for axis, each in enumerate(axes, len(x.shape) - len(axes))}
    return _resample(target, x, step.output, tables)


@selectors.register(Pad)
def select_pad(step: Step[Pad], target: KernelTarget) -> list[GpuLaunch]:
    (x,), op = step.inputs, step.op
    if not x.size:
        return map_launches(target, filled(op.value, step.output), step.output)
    tables = {
        axis: _padded(op.mode, x.shape[axis], *pair) for axis, pair in enumerate(op.padding) if any(pair)
    }
    return _resample(target, x, step.output, tables, op.value)


def _padded(mode: PadMode, size: int, before: int, after: int) -> Taps:
    inside = np.arange(size, dtype=np.int32)
    if mode == "constant":
        indices = np.pad(inside, (before, after), constant_values=-1)
    else:
        indices = np.pad(inside, (before, after), _NUMPY_MODES[mode])
    return Taps(indices[:, None], np.ones((len(indices), 1), np.float32))


def _resample(
    target: KernelTarget, source: View, output: View, tables: Mapping[int, Taps], fill: float = 0.0
) -> list[GpuLaunch]:
    tables = {axis: taps for axis, taps in tables.items() if not _keeps(taps, source.shape[axis])}
    if not tables:
        return map_launches(target, source, output)
    products = math.prod(taps.indices.shape[1] for taps in tables.values())
    if len(tables) == 1 or (len(tables) < AXES and products <= _MAX_TAPS_IN_A_PASS):
        return [
            _pass(target, *box, list(tables.values()), fill) for box in boxes(output, source, list(tables))
        ]
    # The axis that shrinks most goes first, which leaves the least for the others.
    first = min(tables, key=lambda axis: output.shape[axis] / source.shape[axis])
    shape = (*source.shape[:first], output.shape[first], *source.shape[first + 1 :])
    between = View.fresh(F32, shape, dense_strides(shape, output.axis_order))
    head = _resample(target, source, between, {first: tables.pop(first)}, fill)
    return head + _resample(target, between, output, tables, fill)


def _keeps(taps: Taps, size: int) -> bool:
    return np.array_equal(taps.indices, np.arange(size)[:, None])


def _pass(target: KernelTarget, output: View, source: View, tables: list[Taps], fill: float) -> GpuLaunch:
    """Makes the launch that resamples the last axes of `source`, with a table of taps for each."""
    unchanged, order = len(output.shape) - len(tables), output.axis_order
    channel = max(
        range(unchanged),
        key=lambda axis: (
            has_aligned_octets(output, axis),
            axis != order[-1],
            min(output.shape[axis], OCTET),
        ),
    )
    positions = [axis for axis in order if axis != channel]
    output, source = arranged(output, channel, positions), arranged(source, channel, positions)

    constants = {"INPUT_FORMAT": format_of(source), "OUTPUT_FORMAT": format_of(output)}
    axes: list[dict[str, Any]] = [{} for _ in range(AXES - 1)]
    for slot, axis in enumerate(positions, len(axes) - len(positions)):
        if axis >= unchanged:
            indices, weights = tables[axis - unchanged]
            table = View.constant(np.stack([indices, weights.view(np.int32)], axis=-1), I32)
            axes[slot] = {"table": table, "taps": indices.shape[1]}
            constants[f"TAPS_{slot}"] = min(indices.shape[1], _MANY_TAPS)
    threads = sweep(output, source)
    arguments = {
        "sweep": threads,
        "input": operand(source),
        "output": operand(output),
        "axes": axes,
        "fill": nearest_f32(fill),
    }
    return launch_threads(target.kernel("resample"), threads["threads"], constants, arguments, output)
