"""Normalisations."""

from __future__ import annotations

import math

import numpy as np

from convolt.errors import UsageError
from convolt.graph.definitions.checks import require
from convolt.graph.definitions.statistics import GroupNorm, RowNorm
from convolt.graph.tensor import Tensor, TensorLike, apply, as_floats, integers
from convolt.ops._arguments import Sizes, per_channel
from convolt.ops._elementwise import batch_norm


def layer_norm(
    input: TensorLike,
    normalized_shape: Sizes,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Gives the last axes, whose lengths are `normalized_shape`, mean 0 and variance 1."""
    return _row_norm(RowNorm(True, float(eps)), input, normalized_shape, weight, bias)


def rms_norm(
    input: TensorLike, normalized_shape: Sizes, weight: TensorLike | None = None, eps: float | None = None
) -> Tensor:
    """Divides by the root mean square of the last axes. `eps` defaults to that of f32."""
    op = RowNorm(False, float(np.finfo(np.float32).eps if eps is None else eps))
    return _row_norm(op, input, normalized_shape, weight, None)


def group_norm(
    input: TensorLike,
    num_groups: int,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Gives each group of channels of `[N, C, *spatial]` mean 0 and variance 1."""
    (groups,) = integers("group_norm", "num_groups", [num_groups])
    x = apply(GroupNorm(groups, float(eps)), as_floats(input))
    if weight is not None:
        x = x * per_channel("group_norm", "the weight", weight, x)
    return x if bias is None else x + per_channel("group_norm", "the bias", bias, x)


def instance_norm(
    input: TensorLike,
    running_mean: TensorLike | None = None,
    running_var: TensorLike | None = None,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Gives each channel of each item of `[N, C, *spatial]` mean 0 and variance 1.

    Without `use_input_stats` it is `batch_norm`. The running statistics are never updated.
    """
    name, x = "instance_norm", as_floats(input)
    require(3 <= x.ndim <= 5, name, f"the input needs 3 to 5 axes, not {list(x.shape)}")
    if use_input_stats:
        return group_norm(x, x.shape[1], weight, bias, eps)
    require(running_mean is not None and running_var is not None, name, "needs running_mean and running_var")
    return batch_norm(x, running_mean, running_var, weight, bias, eps=eps)


def _row_norm(
    op: RowNorm, input: TensorLike, sizes: Sizes, weight: TensorLike | None, bias: TensorLike | None
) -> Tensor:
    listed = [sizes] if type(sizes) is int or not np.ndim(sizes) else sizes
    x, shape = as_floats(input), integers(op.name, "normalized_shape", listed)
    if not shape or x.shape[-len(shape) :] != shape:
        raise UsageError(f"{op.name}: the input {list(x.shape)} does not end in {list(shape)}")

    def row(what: str, values: TensorLike) -> Tensor:
        given = as_floats(values)
        if given.shape != shape:
            raise UsageError(f"{op.name}: {what} needs shape {list(shape)}, not {list(given.shape)}")
        return given if len(shape) == 1 else given.reshape(math.prod(shape))

    rows = apply(op, x if len(shape) == 1 else x.reshape(*x.shape[: -len(shape)], math.prod(shape)))
    if weight is not None:
        rows = rows * row("the weight", weight)
    return (rows if bias is None else rows + row("the bias", bias)).reshape(x.shape)
