"""Picks elements by index. Negative indices count from the end."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from convolt import ops
from convolt.frontends.composites.exact import add, less, multiply, where
from convolt.graph.definitions.checks import require
from convolt.graph.tensor import Tensor, TensorLike, as_tensor, axis_index


def from_start(indices: TensorLike, length: int) -> Tensor:
    """Turns negative indices into positive ones. Those that are out of range stay so."""
    if isinstance(indices, Tensor):
        return where(less(indices, 0), add(indices, length), indices)
    fits = np.all((-length <= indices) & (indices < length))
    require(bool(fits), "gather", f"an index is outside an axis of {length}")
    return as_tensor(np.where(indices < 0, indices + length, indices))


def take(x: Tensor, indices: TensorLike, axis: int) -> Tensor:
    """Replaces an axis by the axes of `indices`."""
    axis = axis_index("gather", axis, x.ndim)
    before, (length, *after) = x.shape[:axis], x.shape[axis:]
    if not isinstance(indices, Tensor) and np.ndim(indices) == 0:
        return x[(slice(None),) * axis + (int(indices),)]
    chosen, outer, inner = from_start(indices, length), math.prod(before), math.prod(after)
    table = x.reshape(outer, length, inner).transpose(0, 1).reshape(length, outer * inner)
    count = math.prod(chosen.shape)
    rows = ops.get_rows(table, chosen.reshape(count)).reshape(count, outer, inner)
    return rows.transpose(0, 1).reshape(*before, *chosen.shape, *after)


def take_along(x: Tensor, indices: TensorLike, axis: int) -> Tensor:
    """Picks an element for each index, at that index's own position on the other axes."""
    axis = axis_index("gather", axis, x.ndim)
    chosen = from_start(indices, x.shape[axis]).transpose(axis, -1)
    table = x.transpose(axis, -1)[tuple(map(slice, chosen.shape[:-1]))]
    return ops.get_rows(table[..., None], chosen)[..., 0].transpose(axis, -1)


def take_at(x: Tensor, coordinates: Sequence[TensorLike]) -> Tensor:
    """Indexes the first axes, each by one of `coordinates`. Those broadcast."""
    flat = from_start(coordinates[0], x.shape[0])
    for indices, length in zip(coordinates[1:], x.shape[1:], strict=False):
        flat = add(multiply(flat, length), from_start(indices, length))
    indexed, rest = x.shape[: len(coordinates)], x.shape[len(coordinates) :]
    table = x.reshape(math.prod(indexed), math.prod(rest))
    return ops.get_rows(table, flat.reshape(math.prod(flat.shape))).reshape(*flat.shape, *rest)


def sliced(x: Tensor, axis: int, kept: range) -> Tensor:
    if kept.step < 0 and len(kept):
        return take(x, np.array(kept), axis)
    stop = kept[-1] + 1 if kept else 0
    return x[(slice(None),) * axis + (slice(kept.start if kept else 0, stop, abs(kept.step)),)]


def tiled(x: Tensor, repeats: Sequence[int]) -> Tensor:
    pairs = list(zip(repeats, x.shape, strict=True))
    spread = x.reshape([n for _, size in pairs for n in (1, size)]).expand(
        [n for pair in pairs for n in pair]
    )
    return spread.reshape([count * size for count, size in pairs])
