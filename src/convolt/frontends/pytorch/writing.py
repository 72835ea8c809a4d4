"""The ATen ops that write into a tensor, with their arguments as `translations` describes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from convolt.frontends.composites import exact
from convolt.frontends.composites.scattering import fold, put, put_along, put_at
from convolt.frontends.pytorch.movement import along, joined, unsqueezed
from convolt.graph.definitions.checks import require
from convolt.graph.tensor import Tensor, as_floats, as_tensor

_COMBINATIONS = {
    None: "replace",
    "sum": "add",
    "prod": "multiply",
    "amax": "max",
    "amin": "min",
    "mean": "add",
}


def _slice_scatter(x: Any, part: Any, dim: int, start: int | None, stop: int | None, step: int) -> Tensor:
    start, stop, _ = slice(start, stop).indices(x.shape[dim])
    if step != 1:
        return put(as_tensor(x), np.arange(start, stop, step), as_tensor(part), dim)
    return joined([along(x, dim, slice(start)), part, along(x, dim, slice(max(start, stop), None))], dim)


def _select_scatter(x: Any, part: Any, dim: int, index: int) -> Tensor:
    start = index % x.shape[dim]
    return _slice_scatter(x, unsqueezed(part, dim), dim, start, start + 1, 1)


def _copy(target: Any, source: Any, _: bool) -> Tensor:
    into, values = as_tensor(target), as_tensor(source)
    return (values if into.dtype == "i32" else as_floats(values)).expand(into.shape)


def _scatter(x: Any, dim: int, indices: Any, source: Any, reduce: str | None = None) -> Tensor:
    target, updates = as_tensor(x), as_tensor(source)
    require(target.dtype != "i32" or updates.dtype == "i32", "scatter", "of floats into integers")
    used = updates[tuple(map(slice, indices.shape))] if updates.ndim else updates
    return put_along(target, indices, used, dim, _COMBINATIONS.get(reduce, reduce) or "")


def _scatter_reduce(x: Any, dim: int, indices: Any, source: Any, reduce: str, includes_self: bool) -> Tensor:
    # Without its own value, an element starts from a neutral one, or for an extreme from one of its updates.
    start = (
        x
        if includes_self
        else _scatter(x, dim, indices, {"sum": 0, "mean": 0, "prod": 1}.get(reduce, source))
    )
    combined = _scatter(start, dim, indices, source, reduce)
    if reduce != "mean":
        return combined
    require(combined.dtype != "i32", "scatter_reduce", "to a mean of integers")
    counts = _scatter(as_tensor(int(includes_self)).expand(x.shape), dim, indices, 1, "sum")
    return combined / exact.maximum(counts, 1)


def _index_put(x: Any, indices: Sequence[Any], values: Any, accumulates: bool) -> Tensor:
    axes = [axis for axis, item in enumerate(indices) if item is not None]
    others = [axis for axis in range(x.ndim) if axis not in axes]
    places = np.broadcast_shapes(*(indices[axis].shape for axis in axes))
    first = axes[0] if axes[-1] - axes[0] < len(axes) else 0  # where `index` would put the axes that it adds
    sizes, added = [x.shape[axis] for axis in others], range(first, first + len(places))
    updates = _spread(as_tensor(values), [*sizes[:first], *places, *sizes[first:]])
    updates = updates.permute(*added, *(axis for axis in range(updates.ndim) if axis not in added))
    order, combination = axes + others, "add" if accumulates else "replace"
    written = put_at(as_tensor(x).permute(order), [indices[axis] for axis in axes], updates, combination)
    return written.permute([order.index(axis) for axis in range(x.ndim)])


def _spread(values: Tensor, shape: Sequence[int]) -> Tensor:
    """Broadcasts, after dropping surplus leading axes of length 1 as an assignment does."""
    return values.reshape(values.shape[max(values.ndim - len(shape), 0) :]).expand(shape)


def put_by_mask(x: Any, indices: Sequence[Any], values: Any, accumulates: bool) -> Tensor:
    """Translates `x[mask] = value`, which needs no count of the places if there is one value."""
    *skipped, mask = indices
    is_plain = all(item is None for item in skipped) and math.prod(values.shape) == 1
    require(is_plain, "index_put", "by booleans, of several values")
    chosen, value = as_tensor(mask), as_tensor(values).reshape(())
    chosen = chosen.reshape(*chosen.shape, *[1] * (x.ndim - len(skipped) - chosen.ndim))
    return exact.where(chosen, exact.add(x, value) if accumulates else value, x)


def _col2im(x: Tensor, size: Any, kernel: Any, dilation: Any, padding: Any, stride: Any) -> Tensor:
    folded = fold(x if x.ndim == 3 else x[None], size, kernel, dilation, (*padding, *padding), stride)
    return folded if x.ndim == 3 else folded[0]


WRITES: dict[str, Callable[..., Tensor]] = {
    "col2im": _col2im,
    "copy": _copy,
    "index_put": _index_put,
    "scatter": _scatter,
    "scatter_add": partial(_scatter, reduce="sum"),
    "scatter_reduce": _scatter_reduce,
    "select_scatter": _select_scatter,
    "slice_scatter": _slice_scatter,
}
