"""Runs any convolution by gathering a tile's windows into a matrix and multiplying it by the weights."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convolt.backends.cpu.epilogue import Output
from convolt.backends.cpu.kernels.copy import copy
from convolt.backends.cpu.launch import CpuLaunch, Run, launch
from convolt.backends.cpu.products import cut_product, suits_blas
from convolt.backends.cpu.threads import for_each
from convolt.backends.cpu.tiling import Floats, Tile, limits, scratch, shape_of, tiles
from convolt.backends.cpu.windows import Patch, Window
from convolt.formats.dtypes import F32
from convolt.graph.node import Op
from convolt.graph.step import Step
from convolt.graph.view import View


def select(step: Step[Op], x: View, weight: View, window: Window) -> list[CpuLaunch]:
    by_pixel = _gathers_by_pixel(x, weight, window, step.output)
    taps = range(3, len(weight.shape))
    ordered = weight.permuted((0, *taps, 2, 1) if by_pixel else (0, 2, *taps, 1))
    packed = ordered.derived("dense", F32, ordered.shape)
    kernel = "conv_gemm_pixels" if by_pixel else "conv_gemm_planes"
    return [*copy(ordered, packed), launch(kernel, step, [x, packed], partial(_bind, window, by_pixel))]


def _gathers_by_pixel(x: View, weight: View, window: Window, output: View) -> bool:
    """Says whether windows are cheaper to gather pixel by pixel than plane by plane.

    Long runs of adjacent elements are cheap: a row of taps with their channels, or a row of a plane.
    """
    groups, _, channels, *_, width = weight.shape
    channel_run = channels * (width if groups == 1 and window.dilation[-1] == 1 else 1)
    if x.strides[1] == 1 and x.shape[1] > 1:
        return channel_run >= 8
    if math.prod(window.kernel) == 1 or channels < 8:
        return False
    return channel_run > (output.shape[-1] if window.stride[-1] == 1 else 16)


class _Task(NamedTuple):
    tile: Tile
    patch: Patch
    weight: Floats  # [groups, depth, outputs]
    matrix: Floats | None  # [groups, pixels, depth], if the input already is that matrix
    product: Floats | None  # [groups, pixels, outputs], if the output can take it directly


def _bind(window: Window, by_pixel: bool, x: NDArray[Any], weight: Floats, output: Output) -> Run:
    groups, width, axes = weight.shape[0], weight.shape[-1], len(window.kernel)
    channels, weight = x.shape[1] // groups, weight.reshape(groups, -1, width)
    depth = weight.shape[1]
    channels_last = (0, *range(2, 2 + axes), 1)

    # Windows come as [image, group, channel, *taps, *positions], and become [group, *pixel, *depth].
    taps, pixel = range(3, 3 + axes), (0, *range(3 + axes, 3 + 2 * axes))
    as_matrix = (1, *pixel, *taps, 2) if by_pixel else (1, *pixel, 2, *taps)
    matrix_order = None if by_pixel else (0, *range(2 + axes, 3 + 2 * axes), *range(1, 2 + axes))
    result_order = channels_last if _is_channels_last(output.array) else (1, 0, *range(2, 2 + axes))

    def arranged(windows: Floats) -> Floats:
        return windows.reshape(windows.shape[0], -1, channels, *windows.shape[2:]).transpose(as_matrix)

    def run(task: _Task) -> None:
        tile, patch, weights, matrix, product = task
        if matrix is None:
            windows = arranged(patch.windows())
            gathered = scratch("columns", windows.shape, matrix_order)
            gathered[...] = windows
            matrix = gathered.reshape(len(weights), -1, depth)
        if product is None:
            result = scratch("result", shape_of(tile), result_order)
            np.matmul(matrix, weights, out=_by_group(result, len(weights)).reshape(*matrix.shape[:2], -1))
        else:
            result = output.array[tile]
            np.matmul(matrix, weights, out=product)
        output.write(tile, result)

    batch, _, *positions = output.array.shape
    pixels, cuts = cut_product(groups * batch * math.prod(positions), depth, width, limits.scratch // 1024)
    # The gather reads each element once for every tap, so the patch is first put in the order that it wants.
    patch_order = None
    if by_pixel != _is_channels_last(x) and depth > channels:
        patch_order = channels_last if by_pixel else tuple(range(x.ndim))
    tasks = []
    for chosen, images, *box in tiles((groups, batch, *positions), pixels):
        patch = Patch(
            x[images, chosen.start * channels : chosen.stop * channels], window, tuple(box), patch_order
        )
        count, in_place = chosen.stop - chosen.start, patch.windows_in_place
        matrix = None if in_place is None else _as_matrices(arranged(in_place), depth)
        for cut in cuts if count == 1 else [slice(0, width)]:
            tile = (
                images,
                slice(chosen.start * width + cut.start, (chosen.stop - 1) * width + cut.stop),
                *box,
            )
            product = _as_matrices(_by_group(output.array[tile], count), cut.stop - cut.start)
            tasks.append(_Task(tile, patch, weight[chosen, :, cut], matrix, product))
    return partial(for_each, run, tasks)


def _is_channels_last(array: NDArray[Any]) -> bool:
    return array.shape[1] > 1 and array.strides[1] == array.itemsize


def _by_group(result: NDArray[Any], groups: int) -> NDArray[Any]:
    """Rearranges `[image, channel, *positions]` as `[group, image, *positions, channel of the group]`."""
    split = result.reshape(result.shape[0], groups, -1, *result.shape[2:])
    return split.transpose(1, 0, *range(3, split.ndim), 2)


def _as_matrices(array: NDArray[Any], width: int) -> Floats | None:
    """Returns the array as `[groups, rows, width]`, or None if BLAS could not use that without a copy."""
    try:
        matrices = array.reshape(len(array), -1, width, copy=False)
    except ValueError:
        return None
    return matrices if suits_blas(matrices) else None
