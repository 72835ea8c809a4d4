"""Runs convolutions with one filter for each channel, on channels-last data and with no matrix product."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.backends.cpu.epilogue import Output
from convolt.backends.cpu.kernels.copy import copy
from convolt.backends.cpu.launch import CpuLaunch, Run, launch
from convolt.backends.cpu.threads import for_each
from convolt.backends.cpu.tiling import Floats, Tile, limits, scratch, shape_of, tiles
from convolt.backends.cpu.windows import Patch, Window
from convolt.formats.dtypes import F32
from convolt.graph.node import Op
from convolt.graph.step import Step
from convolt.graph.view import View

_ROWS_TO_REPEAT = 4  # in a tile, for repeating the filters to pay


def suits(output: View, weight: View) -> bool:
    return weight.shape[0] >= 8 and weight.shape[1:3] == (1, 1) and output.strides[1] == 1


def select(step: Step[Op], x: View, weight: View, window: Window) -> list[CpuLaunch]:
    by_tap = weight.permuted((*range(1, len(weight.shape)), 0))
    packed = by_tap.derived("dense", F32, by_tap.shape)
    return [*copy(by_tap, packed), launch("conv_depthwise", step, [x, packed], partial(_bind, window))]


def _bind(window: Window, x: NDArray[Any], weight: Floats, output: Output) -> Run:
    axes = len(window.kernel)
    channels_last = (0, *range(2, 2 + axes), 1)
    taps = "ijk"[:axes]
    formula = f"{taps}...c,{taps}c->...c"
    taps_first = (*range(2, 2 + axes), 0, *range(2 + axes, 2 + 2 * axes), 1)

    def run(item: tuple[Tile, Patch]) -> None:
        tile, patch = item
        result = scratch("result", shape_of(tile), channels_last)
        windows, filters = patch.windows().transpose(taps_first), weight[0, 0, ..., tile[1]]
        sums = result.transpose(channels_last)
        if window.stride[-1] == 1 and math.prod(sums.shape[:-2]) >= _ROWS_TO_REPEAT:
            # With the filters repeated along a row, NumPy's inner loop is the row and not one pixel.
            repeated = scratch("weights", (*window.kernel, *sums.shape[-2:]))
            repeated[...] = filters[..., None, :]
            windows, filters, sums = (
                a.reshape(*a.shape[:-2], -1, copy=False) for a in (windows, repeated, sums)
            )
        np.einsum(formula, windows, filters, out=sums)
        output.write(tile, result)

    work = tiles(output.array.shape, limits.cache, channels_last)
    return partial(
        for_each, run, [(tile, Patch(x[tile[:2]], window, tile[2:], channels_last)) for tile in work]
    )
