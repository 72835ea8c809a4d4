"""PyTorch's conventions for arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from convolt.errors import UsageError
from convolt.graph.definitions.checks import require
from convolt.graph.node import Shape
from convolt.graph.tensor import Tensor, TensorLike, as_floats, integers

Sizes = int | Sequence[int]


def per_axis(op: str, what: str, value: Sizes, axes: int) -> Shape:
    """Returns a number for each axis, from one number for them all or from one for each."""
    if type(value) is int:
        return (value,) * axes
    values = integers(op, what, [value] if not np.ndim(value) else value)
    require(len(values) in (1, axes), op, f"{what} needs 1 or {axes} values, not {len(values)}")
    return values * (axes // len(values))


def per_channel(op: str, what: str, values: TensorLike, like: Tensor) -> Tensor:
    """Shapes a vector, which has one value for each channel of `like`, to broadcast against it."""
    vector, channels = as_floats(values), like.shape[1]
    if vector.shape != (channels,):
        raise UsageError(f"{op}: {what} needs shape [{channels}], not {list(vector.shape)}")
    return vector.reshape(channels, *[1] * (like.ndim - 2))


def batched(x: Tensor, axes: int, compute: Callable[[Tensor], Tensor]) -> Tensor:
    """Lets `compute`, which takes `[N, C, *axes]`, take an input without the batch axis too."""
    return compute(x[None])[0] if x.ndim == axes + 1 else compute(x)
