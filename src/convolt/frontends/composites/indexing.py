"""Picks elements by index. Negative indices count from the end."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from convolt import ops
from convolt.frontends.composites.exact import add, exact, less, multiply, where
from convolt.graph.definitions.checks import require
from convolt.graph.definitions.ordering import ArgSort
from convolt.graph.node import Shape
from convolt.graph.tensor import Tensor, TensorLike, apply, as_tensor, axis_index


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
    return _picked_along(x, from_start(indices, x.shape[axis]), axis)


def _picked_along(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    chosen = indices.transpose(axis, -1)
    table = x.transpose(axis, -1)[tuple(map(slice, chosen.shape[:-1]))]
    return ops.get_rows(table[..., None], chosen)[..., 0].transpose(axis, -1)


def flat_index(coordinates: Sequence[TensorLike], shape: Shape) -> Tensor:
    """Numbers places in a tensor's first axes. One that is out of range on any axis gets -1."""
    flat = from_start(coordinates[0], shape[0])
    for axis, indices in enumerate(coordinates[1:], 1):
        inner = from_start(indices, shape[axis])
        joined = add(multiply(flat, shape[axis]), inner)
        is_known = not any(isinstance(each, Tensor) for each in coordinates[: axis + 1])
        fits = exact("and", _is_within(flat, math.prod(shape[:axis])), _is_within(inner, shape[axis]))
        flat = joined if is_known else where(fits, joined, -1)
    return flat


def _is_within(indices: Tensor, length: int) -> Tensor:
    return exact("and", less(-1, indices), less(indices, length))


def take_at(x: Tensor, coordinates: Sequence[TensorLike]) -> Tensor:
    """Indexes the first axes, each by one of `coordinates`. Those broadcast."""
    flat = flat_index(coordinates, x.shape)
    indexed, rest = x.shape[: len(coordinates)], x.shape[len(coordinates) :]
    table = x.reshape(math.prod(indexed), math.prod(rest))
    return ops.get_rows(table, flat.reshape(math.prod(flat.shape))).reshape(*flat.shape, *rest)


def sort(x: Tensor, axis: int, descending: bool, count: int | None = None) -> list[Tensor]:
    """Returns the values in order along an axis, or the first `count` of them, and then their indices."""
    if x.ndim == 0:
        return [x, as_tensor(0)]
    axis = axis_index("sort", axis, x.ndim)
    length = x.shape[axis]
    require(0 <= (count or 0) <= length, "topk", f"cannot take {count} of {length} values")
    lines = x.reshape(math.prod(x.shape[:axis]), length, math.prod(x.shape[axis + 1 :]))
    indices = sliced(apply(ArgSort(descending), lines).reshape(x.shape), axis, range(length)[:count])
    return [_picked_along(x, indices, axis), indices]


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
