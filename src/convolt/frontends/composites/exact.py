"""Arithmetic, comparisons and choices that keep integers exact. A truth value is an i32 of 0 or 1."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from convolt import ops
from convolt.graph.definitions.bit_field import BitField
from convolt.graph.definitions.exact import Exact
from convolt.graph.tensor import Tensor, TensorLike, apply, as_floats, as_tensor

Pairwise = Callable[[Tensor, Tensor], Tensor]


def alike(*values: TensorLike) -> list[Tensor]:
    """Returns tensors that are all integers, or else all floats."""
    tensors = list(map(as_tensor, values))
    return tensors if all(x.dtype == "i32" for x in tensors) else list(map(as_floats, tensors))


def exact(function: str, *values: TensorLike) -> Tensor:
    return apply(Exact(function), *alike(*values))


def where(condition: TensorLike, first: TensorLike, second: TensorLike) -> Tensor:
    return apply(Exact("where"), *alike(first, second), condition)


def _arithmetic(
    on_integers: Pairwise, on_floats: Callable[[Any, Any], Tensor]
) -> Callable[[TensorLike, TensorLike], Tensor]:
    def compute(first: TensorLike, second: TensorLike) -> Tensor:
        if isinstance(first, float) != isinstance(second, float):  # a number needs no tensor
            return on_floats(*(x if isinstance(x, float) else as_floats(x) for x in (first, second)))
        x, y = alike(first, second)
        return (on_integers if x.dtype == "i32" else on_floats)(x, y)

    return compute


equal, less, less_equal = (functools.partial(exact, name) for name in ("equal", "less", "less_equal"))
floor, ceil, round_to_even = (functools.partial(exact, name) for name in ("floor", "ceil", "round"))
add = _arithmetic(functools.partial(exact, "add"), lambda x, y: x + y)
subtract = _arithmetic(functools.partial(exact, "subtract"), lambda x, y: x - y)
multiply = _arithmetic(functools.partial(exact, "multiply"), lambda x, y: x * y)
divide = _arithmetic(functools.partial(exact, "divide"), lambda x, y: x / y)  # integers towards 0
maximum = _arithmetic(lambda x, y: where(less(x, y), y, x), ops.maximum)
minimum = _arithmetic(lambda x, y: where(less(y, x), y, x), ops.minimum)


def negation(x: Tensor) -> Tensor:
    return equal(x, 0)


def truth(x: Tensor) -> Tensor:
    return negation(negation(x))


def negative(x: Tensor) -> Tensor:
    return multiply(x, -1)


def absolute(x: Tensor) -> Tensor:
    return maximum(x, negative(x)) if x.dtype == "i32" else ops.abs(x)


def sign(x: Tensor) -> Tensor:
    return where(less(0, x), 1, where(less(x, 0), -1, x))


def is_nan(x: Tensor) -> Tensor:
    return negation(equal(x, x))


def truncated(x: Tensor) -> Tensor:
    return where(less(x, 0), ceil(x), floor(x))


def integer_remainder(x: Tensor, y: TensorLike, has_divisors_sign: bool) -> Tensor:
    rest = subtract(x, multiply(divide(x, y), y))
    if not has_divisors_sign:
        return rest
    return where(exact("and", truth(rest), less(exact("xor", rest, y), 0)), add(rest, y), rest)


def wrapped(x: Tensor, dtype: np.dtype[np.generic]) -> Tensor:
    """Gives integers the values that they would have in a narrower type."""
    return apply(BitField(0, 8 * dtype.itemsize, dtype.kind == "i"), x) if dtype.itemsize < 4 else x


def reduced(x: Tensor, axes: Iterable[int], combine: Pairwise) -> Tensor:
    """Halves each of these axes until its length is 1."""
    for axis in axes:
        x = x.transpose(0, axis)
        while half := x.shape[0] // 2:
            paired = combine(x[:half], x[half : 2 * half])
            x = ops.cat([paired, x[-1:]]) if x.shape[0] % 2 else paired
        x = x.transpose(0, axis)
    return x


def running(x: Tensor, axis: int, combine: Pairwise) -> Tensor:
    """Combines each element with all before it on an axis, in rounds that double their reach."""
    x, reach = x.transpose(0, axis), 1
    while reach < x.shape[0]:
        x, reach = ops.cat([x[:reach], combine(x[reach:], x[:-reach])]), 2 * reach
    return x.transpose(0, axis)
