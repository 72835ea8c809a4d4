"""Runs a deformable convolution: it samples a tile's taps into rows, which BLAS multiplies by the weight."""

from __future__ import annotations

import itertools
import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.backends.cpu.epilogue import Output
from convolt.backends.cpu.floats import as_f32, convert
from convolt.backends.cpu.launch import CpuLaunch, Run, launch, selectors
from convolt.backends.cpu.threads import for_each
from convolt.backends.cpu.tiling import Floats, Tile, limits, scratch, tiles
from convolt.formats.dtypes import F32
from convolt.graph.definitions.convolution import DeformConv
from convolt.graph.step import Step


@selectors.register(DeformConv)
def select_deform_conv(step: Step[DeformConv]) -> list[CpuLaunch]:
    launches: list[CpuLaunch] = []
    dense = []
    for view in step.inputs[:2]:
        source = view.permuted((0, 2, 3, 1))
        if source.dtype == F32 and source.is_dense:
            dense.append(source)
        else:
            dense.append(source.derived("dense", F32, source.shape))
            launches.append(CpuLaunch("copy", (source,), (dense[-1],), partial(partial, convert)))
    return [*launches, launch("deform_conv", step, [*dense, *step.inputs[2:]], partial(_bind, step.op))]


def _bind(
    op: DeformConv, x: Floats, weight: Floats, offset: NDArray[Any], mask: NDArray[Any], output: Output
) -> Run:
    """Prepares the convolution for an image and a weight that are dense, with their channels last."""
    batch, height, width, channels = x.shape
    outputs, *kernel, group_channels = weight.shape
    taps, groups = math.prod(kernel), channels // group_channels
    offset_groups = mask.shape[1] // taps
    table = x.reshape(-1, channels // offset_groups)
    filters = weight.reshape(groups, outputs // groups, -1).mT
    tap_places = np.indices(kernel).reshape(2, taps, 1)

    def by_tap(array: NDArray[Any], slot: str) -> Floats:
        """Rearranges offsets or factors as `[N, rows, columns, taps, offset groups]`."""
        values = as_f32(array, slot)
        return values.reshape(len(values), offset_groups, taps, *values.shape[2:]).transpose(0, 3, 4, 2, 1)

    def neighbours(axis: int, place: NDArray[Any], moves: Floats) -> list[tuple[NDArray[Any], Floats]]:
        """Returns the two pixels around each tap along an axis, each with its share of the value."""
        size, whole = x.shape[1 + axis], np.floor(moves)
        first = place * op.stride[axis] - op.padding[axis] + tap_places[axis] * op.dilation[axis]
        low = first + np.nan_to_num(whole).clip(-(2**30), 2**30).astype(np.intp)
        pairs = (low, 1 - (moves - whole)), (low + 1, moves - whole)
        return [(at.clip(0, size - 1), np.where((at >= 0) & (at < size), share, 0)) for at, share in pairs]

    def run(tile: Tile) -> None:
        items, *box = tile
        item, row, column = (index[..., None, None] for index in np.ogrid[tile])
        rows = neighbours(0, row, by_tap(offset[items, 0::2, *box], "values"))
        columns = neighbours(1, column, by_tap(offset[items, 1::2, *box], "values"))
        factor = by_tap(mask[items, :, *box], "values")
        sampled, corner = (scratch(slot, (*factor.shape, table.shape[1])) for slot in ("columns", "weights"))
        sampled.fill(0)
        for (down, row_share), (across, column_share) in itertools.product(rows, columns):
            pixel = (item * height + down) * width + across
            table.take(pixel * offset_groups + np.arange(offset_groups), 0, corner, "clip")
            corner *= (row_share * column_share * factor)[..., None]
            sampled += corner
        unfolded = sampled.reshape(-1, taps, groups, group_channels).transpose(2, 0, 1, 3)
        result = unfolded.reshape(groups, -1, taps * group_channels) @ filters
        result = result.transpose(1, 0, 2).reshape(*factor.shape[:3], outputs)
        output.write((items, slice(None), *box), result.transpose(0, 3, 1, 2))

    pixels = max(limits.cache, min(weight.size, limits.scratch)) // (taps * channels)
    return partial(for_each, run, tiles((batch, *output.array.shape[2:]), pixels))
