"""Helps the kernels built on BLAS to cut a product up, and to tell where its operands may lie."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.backends.cpu.floats import convert
from convolt.backends.cpu.tiling import Floats, limits, memory_order, scratch, split
from convolt.cores import thread_count

# BLAS repacks both operands on every call, which takes about as long as this many rows or columns.
_PACKING_ROWS = 24
# Multiply-adds that take about as long as waking another thread.
_WORTH_A_THREAD = 2**22


def cut_product(rows: int, depth: int, width: int, most_columns: int) -> tuple[int, list[slice]]:
    """Cuts up `[rows, depth] @ [depth, width]`: returns the most rows in a tile, and the column slices."""
    pieces = -(-width // max(most_columns, 1))
    row_size = depth + -(-width // pieces)
    height = limits.cache // row_size
    if depth * width > limits.cache // 8:
        height = max(height, min(40 * _PACKING_ROWS, limits.scratch // row_size))
    height = max(min(height, rows), 1)

    threads = min(thread_count(), max(rows * depth * width // _WORTH_A_THREAD, 1))
    bands = -(-rows // height)
    while bands * pieces < min(threads, rows * width):
        # Cut the longer side. Rows are the cheaper cut, as every cut of the columns gathers them anew.
        if bands < rows and 2 * rows / bands >= width / pieces:
            bands += 1
        else:
            pieces += 1
    return -(-rows // bands), split(width, min(pieces, width))


def suits_blas(matrices: NDArray[Any]) -> bool:
    """Says whether BLAS takes the last two axes as they lie. Otherwise NumPy copies, or loops slowly."""
    (height, width), (down, across) = matrices.shape[-2:], matrices.strides[-2:]
    by_rows, by_columns = across == 4 and down >= 4 * width, down == 4 and across >= 4 * height
    return matrices.dtype == np.float32 and (by_rows or by_columns)


def blas_operand(matrices: NDArray[Any], slot: str) -> Floats:
    if suits_blas(matrices):
        return matrices
    copy = _like(matrices, slot)
    convert(matrices, copy)
    return copy


def result_for(target: NDArray[Any]) -> Floats:
    """Returns the array for BLAS to write a product to: `target` if it can, or else scratch memory."""
    return target if suits_blas(target) else _like(target, "result")


def _like(matrices: NDArray[Any], slot: str) -> Floats:
    last = [axis for axis in memory_order(matrices) if axis >= matrices.ndim - 2]
    return scratch(slot, matrices.shape, (*range(matrices.ndim - 2), *last))
