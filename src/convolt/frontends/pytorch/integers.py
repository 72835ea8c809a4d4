"""Keeps integers and booleans exact. All are traced as i32, holding the values that PyTorch's type would."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from convolt import ops
from convolt.frontends.composites.exact import truth, wrapped
from convolt.graph.definitions.checks import require
from convolt.graph.tensor import Tensor, as_floats


def converted(name: str, result: Tensor, dtype: Any, source_dtypes: Sequence[Any]) -> Tensor:
    """Gives the result of the op `name` the values of `dtype`, where some of its sources had other types."""
    others = [source for source in source_dtypes if source != dtype]
    if dtype.is_floating_point:
        return result if all(source.is_floating_point for source in others) else as_floats(result)
    if not others:
        return result
    require(result.dtype == "i32", name, "from floats into integers")
    if dtype.itemsize < 4:
        return in_range_of(dtype, result)
    require(dtype.is_signed or not any(source.is_signed for source in others), name, f"to {dtype}")
    return result


def in_range_of(dtype: Any, result: Tensor) -> Tensor:
    """Gives integers the values that they have in `dtype`."""
    if dtype == torch.bool:
        return truth(result)
    return wrapped(result, np.dtype(str(dtype).removeprefix("torch.")))


def reduced_axes(x: Tensor, dims: int | Sequence[int] | None) -> list[int]:
    """Lists in order the axes that a reduction names. Naming none means all."""
    named = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return [axis for axis in range(x.ndim) if axis in named or axis - x.ndim in named]


def extreme(name: str, x: Tensor, dims: int | Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
    """Takes the `amax` or `amin`. Those ops give floats, so an integer is picked out by its index instead."""
    if x.dtype != "i32":
        result: Tensor = getattr(ops, f"a{name}")(x, dims, keepdim)
        return result
    reduced = reduced_axes(x, dims)
    kept = [axis for axis in range(x.ndim) if axis not in reduced]
    sizes = (math.prod(x.shape[axis] for axis in axes) for axes in (kept, reduced))
    table = x.permute(kept + reduced).reshape(*sizes, 1)
    shape = [size if axis in kept else 1 for axis, size in enumerate(x.shape) if keepdim or axis in kept]
    return ops.get_rows(table, getattr(ops, f"arg{name}")(table, 1)).reshape(shape)
