"""Pools down the columns, and then along the rows."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from convolt.backends.cpu.epilogue import Output
from convolt.backends.cpu.launch import CpuLaunch, Run, launch, selectors
from convolt.backends.cpu.threads import for_each
from convolt.backends.cpu.tiling import Floats, Tile, limits, memory_order, scratch, tiles
from convolt.backends.cpu.windows import Patch, Window
from convolt.graph.definitions.spatial import Pool
from convolt.graph.step import Step

# With more taps than this, one NumPy reduction beats a pass for each tap.
_FEW_TAPS = 8


@selectors.register(Pool)
def select_pool(step: Step[Pool]) -> list[CpuLaunch]:
    return [launch(f"{step.op.kind}_pool", step, step.inputs, partial(_bind, step.op))]


def _bind(op: Pool, x: NDArray[Any], output: Output) -> Run:
    shape, order = output.array.shape, memory_order(x)
    window = Window(op.kernel, op.stride, op.dilation, op.padding)
    combine, fill = (np.maximum, -math.inf) if op.kind == "max" else (np.add, 0)
    rows, columns = (_taps_counted(op, axis, x.shape[2 + axis], shape[2 + axis]) for axis in (0, 1))
    some_only_pad = not (rows.all() and columns.all())

    def reduce(values: Floats, axis: int, slot: str) -> Floats:
        count, stride, dilation = op.kernel[axis - 2], op.stride[axis - 2], op.dilation[axis - 2]
        windows = sliding_window_view(values, (count - 1) * dilation + 1, axis)
        taps = windows[(slice(None),) * axis + (slice(None, None, stride), ..., slice(None, None, dilation))]
        result = scratch(slot, taps.shape[:-1], order)
        if not 1 < count <= _FEW_TAPS:
            combine.reduce(taps, axis=-1, out=result)
            return result
        for tap in range(1, count):
            combine(taps[..., 0] if tap == 1 else result, taps[..., tap], out=result)
        return result

    def run(item: tuple[Tile, Patch]) -> None:
        tile, patch = item
        result = reduce(reduce(patch.values(), 2, "columns"), 3, "result")
        if op.kind == "avg":
            result /= np.outer(rows[tile[2]], columns[tile[3]])
        elif some_only_pad:
            result[:, :, np.outer(rows[tile[2]], columns[tile[3]]) == 0] = np.finfo(np.float32).min
        output.write(tile, result)

    work = tiles(shape, 2 * limits.cache // math.prod(op.stride), order)
    return partial(for_each, run, [(tile, Patch(x[tile[:2]], window, tile[2:], fill=fill)) for tile in work])


def _taps_counted(op: Pool, axis: int, size: int, positions: int) -> Floats:
    """Returns how many taps count at each position along an axis."""
    padding = op.padding[axis]
    margin = padding if op.kind == "avg" and op.count_padding else 0
    starts = np.arange(positions) * op.stride[axis] - padding
    taps = starts[:, None] + np.arange(op.kernel[axis]) * op.dilation[axis]
    counts: Floats = ((taps >= -margin) & (taps < size + margin)).sum(axis=1, dtype=np.float32)
    return counts
