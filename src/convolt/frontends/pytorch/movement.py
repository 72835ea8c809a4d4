"""The ATen ops that only move values, with their arguments as `translations` describes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from convolt import ops
from convolt.frontends.composites.indexing import sort, take, take_along, take_at, tiled
from convolt.graph.tensor import Tensor, as_tensor


def along(x: Any, dim: int, item: int | slice) -> Tensor:
    return as_tensor(x)[(slice(None),) * (dim % x.ndim) + (item,)]


def _squeeze(x: Tensor, dims: int | Sequence[int] | None = None) -> Tensor:
    axes = range(x.ndim) if dims is None else np.atleast_1d(dims) % max(x.ndim, 1)
    return x.reshape([size for axis, size in enumerate(x.shape) if size != 1 or axis not in axes])


def unsqueezed(x: Any, dim: int) -> Tensor:
    return as_tensor(x)[(slice(None),) * (dim % (x.ndim + 1)) + (None,)]


def joined(parts: Sequence[Any], dim: int) -> Tensor:
    """Leaves empty parts out, as PyTorch lets an empty vector join tensors of any shape."""
    return ops.cat([part for part in parts if 0 not in part.shape] or parts, dim)


def _repeat(x: Tensor, counts: Sequence[int]) -> Tensor:
    return tiled(x.reshape((1,) * (len(counts) - x.ndim) + x.shape), counts)


def _index_select(x: Any, dim: int, indices: Any) -> Tensor:
    if x.ndim == 0:
        return _index_select(as_tensor(x)[None], 0, indices)[0]
    axis, source = dim % x.ndim, as_tensor(x)
    before, after = source.shape[:axis], source.shape[axis + 1 :]
    rows = source.permute(axis, *range(axis), *range(axis + 1, x.ndim))
    rows = rows.reshape(x.shape[axis], math.prod(before + after))
    chosen = ops.get_rows(rows, indices.reshape(-1)).reshape(math.prod(indices.shape), *before, *after)
    return chosen.permute(*range(1, axis + 1), 0, *range(axis + 1, x.ndim))


def _index(x: Any, indices: Sequence[Any]) -> Tensor:
    """Indexes with integers. `x[True]` does so too, on an axis that it adds."""
    axes = [axis for axis, item in enumerate(indices) if item is not None]
    others = [axis for axis in range(x.ndim) if axis not in axes]
    picked = take_at(as_tensor(x).permute(axes + others), [indices[axis] for axis in axes])
    added = picked.ndim - len(others)
    first = axes[0] if axes[-1] - axes[0] < len(axes) else 0  # where neighbouring axes were, or else in front
    return picked.permute(*range(added, added + first), *range(added), *range(added + first, picked.ndim))


def _flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims if x.ndim else ():
        x = _index_select(x, dim, np.arange(x.shape[dim])[::-1])
    return x


def _unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    """Cuts an axis into windows, whose contents become the last axis."""
    axis = dim % x.ndim
    windows = take(x, np.arange(0, x.shape[axis] - size + 1, step)[:, None] + np.arange(size), axis)
    return windows.permute(*range(axis + 1), *range(axis + 2, windows.ndim), axis + 1)


def _im2col(x: Tensor, kernel: Any, dilation: Any, padding: Any, stride: Any) -> Tensor:
    windows = ops.im2col(x if x.ndim == 4 else x[None], kernel, stride, padding, dilation)
    return windows.reshape(*x.shape[:-3], -1, windows.shape[-1]).transpose(-2, -1)


def _sort(x: Tensor, *options: Any) -> list[Tensor]:
    return sort(x, *options[-2:])  # one overload starts with `stable`, which ours always is


MOVEMENTS: dict[str, Callable[..., Any]] = {
    "alias": lambda x: x,
    "clone": lambda x, _: x,
    "detach": lambda x: x,
    "view": lambda x, shape: x.reshape(shape),
    "permute": lambda x, axes: x.permute(axes),
    "expand": lambda x, shape, _: x.expand(shape),
    "squeeze": _squeeze,
    "unsqueeze": unsqueezed,
    "select": along,
    "slice": lambda x, dim, start, stop, step: along(x, dim, slice(start, stop, step)),
    "split_with_sizes": lambda x, sizes, dim: list(ops.split(x, sizes, dim)),
    "cat": joined,
    "roll": lambda x, shifts, dims: ops.roll(x, shifts, dims or None),
    "repeat": _repeat,
    "flip": _flip,
    "index_select": _index_select,
    "index": _index,
    "gather": lambda x, dim, indices, _: take_along(as_tensor(x), indices, dim),
    "pixel_shuffle": ops.pixel_shuffle,
    "pixel_unshuffle": ops.pixel_unshuffle,
    "embedding": lambda table, indices, *_: ops.get_rows(table, indices),
    "unfold": _unfold,
    "im2col": _im2col,
    "sort": _sort,
    "topk": lambda x, count, dim, largest, _: sort(x, dim, largest, count),
}
