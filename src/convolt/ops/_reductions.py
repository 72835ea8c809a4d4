"""Reductions along axes."""

from __future__ import annotations

import math

import numpy as np

from convolt.graph.definitions.checks import require
from convolt.graph.definitions.ordering import ArgExtreme
from convolt.graph.definitions.spatial import Pool
from convolt.graph.definitions.statistics import Mean
from convolt.graph.node import Shape
from convolt.graph.tensor import (
    Tensor,
    TensorLike,
    apply,
    as_floats,
    as_tensor,
    axis_index,
    integers,
)
from convolt.ops._arguments import Sizes
from convolt.ops._arithmetic import exp, log

_WINDOW = 64  # one GPU thread reads a whole window, so a long axis takes several rounds


def mean(input: TensorLike, dim: Sizes | None = None, keepdim: bool = False) -> Tensor:
    """Returns the average along one axis, several, or all of them."""
    x = as_floats(input)
    axes = _axes("mean", x, dim)
    return _shaped(_mean(x, axes), axes, keepdim)


def sum(input: TensorLike, dim: Sizes | None = None, keepdim: bool = False) -> Tensor:
    """Returns the total along one axis, several, or all of them."""
    x = as_floats(input)
    axes = _axes("sum", x, dim)
    return _shaped(_mean(x, axes) * _count("sum", x, axes), axes, keepdim)


def var(
    input: TensorLike, dim: Sizes | None = None, *, correction: float = 1, keepdim: bool = False
) -> Tensor:
    """Returns the summed squares about the mean, divided by their number less `correction`."""
    x = as_floats(input)
    axes = _axes("var", x, dim)
    count = _count("var", x, axes)
    result = _mean((x - _mean(x, axes)) ** 2, axes)
    if correction:
        result = result / (max(count - correction, 0) / count)
    return _shaped(result, axes, keepdim)


def amax(input: TensorLike, dim: Sizes | None = None, keepdim: bool = False) -> Tensor:
    """Returns the largest value along one axis, several, or all of them."""
    x = as_floats(input)
    axes = _axes("amax", x, dim)
    return _shaped(_largest("amax", x, axes), axes, keepdim)


def amin(input: TensorLike, dim: Sizes | None = None, keepdim: bool = False) -> Tensor:
    """Returns the smallest value along one axis, several, or all of them."""
    x = as_floats(input)
    axes = _axes("amin", x, dim)
    return _shaped(-_largest("amin", -x, axes), axes, keepdim)


def argmax(input: TensorLike, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """Returns the index, as i32, of the first largest value along `dim`, or in the flattened input."""
    return _first_extreme(ArgExtreme(largest=True), as_tensor(input), dim, keepdim)


def argmin(input: TensorLike, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """Returns the index, as i32, of the first smallest value along `dim`, or in the flattened input."""
    return _first_extreme(ArgExtreme(largest=False), as_tensor(input), dim, keepdim)


def log_softmax(input: TensorLike, dim: int = -1) -> Tensor:
    """Returns the logarithm of `softmax`, which stays finite where that underflows."""
    x = as_floats(input)
    shifted = x - _largest("log_softmax", x, _axes("log_softmax", x, [dim]))
    return shifted - log(sum(exp(shifted), dim, keepdim=True))


def _first_extreme(op: ArgExtreme, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    axes = _axes(op.name, x, None if dim is None else [dim])
    outer = math.prod(x.shape[: min(axes, default=0)])
    inner = math.prod(x.shape[max(axes, default=0) + 1 :])
    lines = (x if x.dtype == "i32" else as_floats(x)).reshape(outer, _count(op.name, x, axes), inner)
    return _shaped(
        apply(op, lines).reshape([1 if a in axes else n for a, n in enumerate(x.shape)]), axes, keepdim
    )


def _axes(op: str, x: Tensor, dim: Sizes | None) -> Shape:
    given = () if dim is None else integers(op, "dim", dim if np.ndim(dim) else [dim])
    axes = tuple(axis_index(op, axis, max(x.ndim, 1)) for axis in given or range(x.ndim))
    require(len(set(axes)) == len(axes), op, f"{list(axes)} names an axis twice")
    return axes if x.ndim else ()  # PyTorch lets a tensor without axes name axis 0


def _count(op: str, x: Tensor, axes: Shape) -> int:
    count = math.prod(x.shape[axis] for axis in axes)
    require(count > 0, op, f"{list(x.shape)} has no values along {list(axes)}")
    return count


def _shaped(result: Tensor, axes: Shape, keepdim: bool) -> Tensor:
    return result if keepdim else result.reshape([n for a, n in enumerate(result.shape) if a not in axes])


def _mean(x: Tensor, axes: Shape) -> Tensor:
    return apply(Mean(axes), x) if axes else x


def _largest(op: str, x: Tensor, axes: Shape) -> Tensor:
    """Finds the largest values by max pooling down each axis in turn, until its length is 1."""
    _count(op, x, axes)
    for axis in axes:
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        columns = x.reshape(1, math.prod(before), x.shape[axis], math.prod(after))
        while columns.shape[2] > 1 and 0 not in columns.shape:
            window = (min(columns.shape[2], _WINDOW), 1)
            columns = apply(Pool("max", window, window, (0, 0), ceil_mode=True), columns)
        x = columns[:, :, :1].reshape(*before, 1, *after)
    return x
