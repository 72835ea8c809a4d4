"""Runs 3x3 convolutions by Winograd's F(4x4, 3x3), which takes 36 products for 16 outputs, not 144.

The matrices are those of Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks". The
transforms are matrix products too, over arrays laid out so that each is a few long calls to BLAS. An
infinity or NaN in the input spoils every 4x4 block of outputs that it touches.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.backends.cpu.epilogue import Output
from convolt.backends.cpu.floats import convert
from convolt.backends.cpu.launch import CpuLaunch, Run, launch
from convolt.backends.cpu.threads import for_each
from convolt.backends.cpu.tiling import Floats, Tile, limits, scratch, shape_of, tiles
from convolt.backends.cpu.windows import Patch, Window
from convolt.cores import thread_count
from convolt.formats.dtypes import F32
from convolt.graph.node import Op
from convolt.graph.step import Step
from convolt.graph.view import View

_INPUT = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ],
    np.float32,
)
_WEIGHT = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_OUTPUT = np.array(
    [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]], np.float32
)

# A tile needs this many blocks to repay reading the transformed weights, which are four times as large.
_FEWEST_BLOCKS = 16


def suits(output: View, weight: View, window: Window) -> bool:
    if (window.kernel, window.stride, window.dilation) != ((3, 3), (1, 1), (1, 1)):
        return False
    (groups, outputs, inputs, _, _), (batch, _, height, width) = weight.shape, output.shape
    worthwhile = min(inputs, outputs) >= 16 and min(height, width) >= 6
    return groups == 1 and worthwhile and batch * height * width >= 2 * 16 * _FEWEST_BLOCKS


def select(step: Step[Op], x: View, weight: View, window: Window) -> list[CpuLaunch]:
    _, outputs, inputs, _, _ = weight.shape
    packed = weight.derived("winograd", F32, (36, inputs, outputs))
    return [
        CpuLaunch("winograd_weights", (weight,), (packed,), _bind_weights),
        launch("conv_winograd", step, [x, packed], partial(_bind, window)),
    ]


def _bind_weights(weight: NDArray[Any], packed: Floats) -> Run:
    transform = np.kron(_WEIGHT, _WEIGHT).astype(np.float32)

    def run(tile: Tile) -> None:
        by_tap = weight[0, :, tile[0]].transpose(2, 3, 1, 0)
        values = scratch("weights", by_tap.shape)
        convert(by_tap, values)
        np.matmul(transform, values.reshape(9, -1), out=packed[:, tile[0]].reshape(36, -1))

    return partial(for_each, run, tiles(packed.shape[1:2], limits.cache // (9 * packed.shape[2])))


def _bind(window: Window, x: NDArray[Any], weight: Floats, output: Output) -> Run:
    _, inputs, outputs = weight.shape
    batch, _, height, width = output.array.shape

    def run(item: tuple[Tile, Tile, Patch]) -> None:
        blocks, tile, patch = item
        images, rows, columns = shape_of(blocks)
        spectra = _transform_input(patch, images, rows, columns * inputs).reshape(36, -1, inputs)
        products = np.matmul(spectra, weight, out=scratch("weights", (36, spectra.shape[1], outputs)))
        result = _transform_output(products, images * rows, columns, outputs)
        _, _, kept_rows, kept_columns = shape_of(tile)
        pixels = result.reshape(images, 4 * rows, 4 * columns, outputs)[:, :kept_rows, :kept_columns]
        output.write(tile, pixels.transpose(0, 3, 1, 2))

    grid = (batch, -(-height // 4), -(-width // 4))
    block_size = 36 * max(inputs, outputs)
    most = min(max(limits.cache // block_size, 4 * _FEWEST_BLOCKS), limits.scratch // block_size)
    most = min(most, max(-(-math.prod(grid) // thread_count()), _FEWEST_BLOCKS))
    # Six columns at every fourth, for each single row: the rows of a block are picked after the first pass.
    strips = Window((1, 6), (1, 4), (1, 1), window.before)
    order = None if x.strides[1] == x.itemsize else (0, 2, 3, 1)
    work = []
    for blocks in tiles(grid, most):
        images, rows, columns = blocks
        down = slice(4 * rows.start, min(4 * rows.stop, height))
        across = slice(4 * columns.start, min(4 * columns.stop, width))
        patch = Patch(x[images], strips, (slice(4 * rows.start, 4 * rows.stop + 2), columns), order)
        work.append((blocks, (images, slice(0, outputs), down, across), patch))
    return partial(for_each, run, work)


def _transform_input(patch: Patch, images: int, rows: int, run: int) -> Floats:
    """Applies Winograd's input transform to a patch.

    The result is `[6 down, 6 across, image, row of blocks, run]`, a run being that row's blocks by channels.
    """
    strips = patch.windows()[:, :, 0].transpose(2, 0, 3, 4, 1)
    gathered = scratch("columns", strips.shape)
    gathered[...] = strips
    across = np.matmul(_INPUT, gathered.reshape(6, -1), out=scratch("weights", (6, gathered.size // 6)))
    line, image = run * across.itemsize, (4 * rows + 2) * run * across.itemsize
    strides = (images * image, image, 4 * line, line, across.itemsize)
    overlapping = np.ndarray((6, images, rows, 6, run), np.float32, across, 0, strides)
    spectra = scratch("columns", (6, 6, images, rows, run))
    np.matmul(_INPUT, overlapping, out=spectra.transpose(1, 2, 3, 0, 4))
    return spectra


def _transform_output(products: Floats, rows: int, columns: int, channels: int) -> Floats:
    """Applies Winograd's output transform, giving `[row of blocks, 4, column of blocks, 4, channel]`."""
    size = rows * columns * channels
    down = np.matmul(_OUTPUT, products.reshape(6, -1), out=scratch("columns", (4, 6 * size)))
    both = np.matmul(_OUTPUT, down.reshape(4, 6, size), out=scratch("weights", (4, 4, size)))
    result = scratch("result", (rows, 4, columns, 4, channels))
    result[...] = both.reshape(4, 4, rows, columns, channels).transpose(2, 0, 3, 1, 4)
    return result
