"""Writes elements by index. Negative indices count from the end, and updates of one place apply in turn."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from convolt import ops
from convolt.frontends.composites.exact import alike
from convolt.frontends.composites.indexing import flat_index
from convolt.graph.definitions.checks import require
from convolt.graph.definitions.ordering import ArgSort, ScatterRows
from convolt.graph.node import Shape
from convolt.graph.tensor import Tensor, TensorLike, apply, as_tensor, axis_index


def put_at(x: Tensor, coordinates: Sequence[TensorLike], updates: TensorLike, combination: str) -> Tensor:
    """Combines `updates` with what `take_at` would pick. They broadcast to its shape."""
    places, rest = flat_index(coordinates, x.shape), x.shape[len(coordinates) :]
    count, width = math.prod(places.shape), math.prod(rest)
    if not count * width:
        return x
    table, given = alike(x, updates)
    rows = given.expand(*places.shape, *rest).reshape(count, width)
    order = apply(ArgSort(descending=False), places.reshape(1, count, 1)).reshape(count)
    ascending = ops.get_rows(places.reshape(count, 1), order).reshape(count)
    op = ScatterRows(combination)
    return apply(op, table.reshape(-1, width), ascending, ops.get_rows(rows, order)).reshape(x.shape)


def put(x: Tensor, indices: TensorLike, updates: Tensor, axis: int, combination: str = "replace") -> Tensor:
    """Combines `updates` with the slices along an axis that a vector of indices names."""
    return put_at(x.transpose(0, axis), [indices], updates.transpose(0, axis), combination).transpose(0, axis)


def put_along(x: Tensor, indices: TensorLike, updates: TensorLike, axis: int, combination: str) -> Tensor:
    """Combines `updates` with what `take_along` would pick."""
    coordinates: list[TensorLike] = list(np.indices(as_tensor(indices).shape, sparse=True))
    coordinates[axis_index("scatter", axis, x.ndim)] = indices
    return put_at(x, coordinates, updates, combination)


def fold(
    columns: Tensor, size: Shape, kernel: Shape, dilation: Shape, padding: Shape, stride: Shape
) -> Tensor:
    """Adds `[N, C * taps, windows]` into `[N, C, *size]`, each window where it was cut from.

    `padding` has the amounts before each axis, and then those after.
    """
    axes = len(size)
    padded = [length + padding[axis] + padding[axes + axis] for axis, length in enumerate(size)]
    counts = [
        (n - gap * (k - 1) - 1) // step + 1
        for n, k, gap, step in zip(padded, kernel, dilation, stride, strict=True)
    ]
    batch, values, windows = columns.shape
    channels, spare = divmod(values, math.prod(kernel))
    require(
        not spare and windows == math.prod(counts),
        "fold",
        f"{list(columns.shape)} are no windows of {list(size)}",
    )
    grid = np.indices((*kernel, *counts), sparse=True)
    coordinates = [grid[axis] * dilation[axis] + grid[axes + axis] * stride[axis] for axis in range(axes)]
    planes = batch * channels
    updates = columns.reshape(planes, -1).transpose(0, 1).reshape(*kernel, *counts, planes)
    sums = put_at(as_tensor(0.0).expand(*padded, planes), coordinates, updates, "add")
    inside = sums[tuple(slice(start, start + length) for start, length in zip(padding, size, strict=False))]
    return inside.permute(axes, *range(axes)).reshape(batch, channels, *size)
