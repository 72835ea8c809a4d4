"""Functions of floats that no kernel has, from those that one does."""

from __future__ import annotations

import math
from collections.abc import Sequence

from convolt import ops
from convolt.frontends.composites import exact
from convolt.graph.definitions.statistics import Mean
from convolt.graph.patterns.matching import is_stage, unscaled
from convolt.graph.tensor import Tensor, TensorLike, as_floats, node_of

_ATAN_TERMS = 9  # of its series, which below tan(pi / 8) then holds all of f32's digits


def log1p(x: Tensor) -> Tensor:
    """Here and in `expm1`, a series keeps the digits that adding 1 would lose."""
    series = x * (1 + x * (-1 / 2 + x * (1 / 3 + x * (-1 / 4 + x / 5))))
    return exact.where(exact.less(ops.abs(x), 0.04), series, ops.log(1 + x))


def expm1(x: Tensor) -> Tensor:
    series = x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x / 120))))
    return exact.where(exact.less(ops.abs(x), 0.1), series, ops.exp(x) - 1)


def tan(x: Tensor) -> Tensor:
    return ops.sin(x) / ops.cos(x)


def cosh(x: Tensor) -> Tensor:
    return (ops.exp(x) + ops.exp(-x)) / 2


def sinh(x: Tensor) -> Tensor:
    return (expm1(x) - expm1(-x)) / 2


def atan(x: Tensor) -> Tensor:
    size = ops.abs(x)
    is_steep, is_middling = (exact.less(math.tan(eighths * math.pi / 8), size) for eighths in (3, 1))
    small = exact.where(is_steep, -1 / size, exact.where(is_middling, (size - 1) / (size + 1), size))
    square, series = small * small, as_floats(0.0)
    for term in reversed(range(_ATAN_TERMS)):
        series = 1 / (2 * term + 1) - series * square
    turned = exact.where(is_steep, math.pi / 2, exact.where(is_middling, math.pi / 4, 0.0))
    return (series * small + turned) * exact.sign(x)


def asin(x: Tensor) -> Tensor:
    return 2 * atan(x / (1 + ops.sqrt((1 - x) * (1 + x))))


def acos(x: Tensor) -> Tensor:
    return 2 * atan(ops.sqrt((1 - x) / (1 + x)))


def log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Keeps the axes. The largest term is left out of the sum, so that the others keep their digits."""
    if not axes:
        return x
    peak = ops.amax(x, axes, True)
    is_peak = exact.equal(x, peak)
    others = ops.sum(exact.where(is_peak, 0, ops.exp(x - peak)), axes, True)
    return peak + log1p(others + (exact.round_to_even(ops.sum(is_peak, axes, True)) - 1))


def log(x: Tensor) -> Tensor:
    """Takes the logarithm of a sum of exponentials as `log_sum_exp` does, as that is how files spell it."""
    mean, count = unscaled(node_of(x))
    if (
        isinstance(mean.op, Mean)
        and is_stage(terms := mean.inputs[0], "exp")
        and count * mean.size == terms.size
    ):
        return log_sum_exp(Tensor(terms.inputs[0]), mean.op.axes)
    return ops.log(x)


def remainder(first: TensorLike, second: TensorLike, has_divisors_sign: bool) -> Tensor:
    """Is exact for integers. For floats, it is off by the rounding of the multiple that it takes away."""
    x, y = exact.alike(first, second)
    if x.dtype == "i32":
        return exact.integer_remainder(x, y, has_divisors_sign)
    size, unit = ops.abs(x), ops.abs(y)
    times = exact.floor(size / unit)  # which rounding may leave one off
    rest = exact.where(exact.equal(times, 0), size, size - times * unit)
    rest = exact.where(
        exact.less(rest, 0), rest + unit, exact.where(exact.less(rest, unit), rest, rest - unit)
    )
    rest = rest * exact.sign(x)
    return exact.where(exact.less(rest * exact.sign(y), 0), rest + y, rest) if has_divisors_sign else rest


def floor_divide(first: TensorLike, second: TensorLike) -> Tensor:
    x, y = exact.alike(first, second)
    whole = exact.divide(exact.subtract(x, remainder(x, y, has_divisors_sign=True)), y)
    return whole if whole.dtype == "i32" else exact.round_to_even(whole)
