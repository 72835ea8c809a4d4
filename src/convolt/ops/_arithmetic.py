"""Mathematical functions, element by element."""

from __future__ import annotations

from convolt.graph.tensor import Tensor, TensorLike, as_tensor, pointwise


def abs(input: TensorLike) -> Tensor:
    """Returns the absolute value."""
    return pointwise("abs", input)


def exp(input: TensorLike) -> Tensor:
    """Computes `e ** x`."""
    return pointwise("exp", input)


def log(input: TensorLike) -> Tensor:
    """Returns the natural logarithm."""
    return pointwise("log", input)


def sqrt(input: TensorLike) -> Tensor:
    """Returns the square root."""
    return pointwise("sqrt", input)


def rsqrt(input: TensorLike) -> Tensor:
    """Computes `1 / sqrt(x)`."""
    return 1 / sqrt(input)


def pow(input: TensorLike, exponent: float) -> Tensor:
    """Computes `x ** exponent`, where the exponent is a number."""
    return as_tensor(input) ** exponent


def erf(input: TensorLike) -> Tensor:
    """Returns the error function."""
    return pointwise("erf", input)


def sin(input: TensorLike) -> Tensor:
    """Returns the sine of an angle in radians."""
    return pointwise("sin", input)


def cos(input: TensorLike) -> Tensor:
    """Returns the cosine of an angle in radians."""
    return pointwise("cos", input)


def maximum(input: TensorLike, other: TensorLike) -> Tensor:
    """Returns the larger of each pair, or NaN if either is."""
    return pointwise("max", input, other)


def minimum(input: TensorLike, other: TensorLike) -> Tensor:
    """Returns the smaller of each pair, or NaN if either is."""
    return pointwise("min", input, other)
