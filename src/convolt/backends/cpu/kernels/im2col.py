"""Runs the `Im2Col` op, which writes out each window of the input as a row."""

from __future__ import annotations

from functools import partial
from typing import Any

from numpy.typing import NDArray

from convolt.backends.cpu.epilogue import Output
from convolt.backends.cpu.floats import convert
from convolt.backends.cpu.launch import CpuLaunch, Run, launch, selectors
from convolt.backends.cpu.threads import for_each
from convolt.backends.cpu.tiling import Tile, limits, scratch, tiles
from convolt.backends.cpu.windows import Patch, Window
from convolt.graph.definitions.convolution import Im2Col
from convolt.graph.step import Step


@selectors.register(Im2Col)
def select_im2col(step: Step[Im2Col]) -> list[CpuLaunch]:
    op = step.op
    window = Window(op.kernel, op.stride, op.dilation, tuple(before for before, _ in op.padding))
    return [launch("im2col", step, step.inputs, partial(_bind, window))]


def _bind(window: Window, x: NDArray[Any], output: Output) -> Run:
    axes, (*positions, row) = len(window.kernel), output.array.shape
    as_rows = (0, *range(2 + axes, 2 + 2 * axes), *range(1, 2 + axes))
    taps_slowest = (*range(1 + axes, 2 + 2 * axes), *range(1 + axes))

    def run(item: tuple[Tile, Patch]) -> None:
        tile, patch = item
        windows, target = patch.windows().transpose(as_rows), output.array[tile]
        # NumPy copies in the target's order, and a row of taps is too short a run: gather, then transpose.
        gathered = scratch("columns", windows.shape, taps_slowest)
        gathered[...] = windows
        convert(gathered.reshape(target.shape), target)

    work = tiles(tuple(positions), limits.cache // row)
    return partial(for_each, run, [(tile, Patch(x[tile[0]], window, tile[1:])) for tile in work])
