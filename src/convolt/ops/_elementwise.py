"""Activations, casts and the batch norm."""

from __future__ import annotations

import numpy as np

from convolt.formats.dtypes import dtype_named
from convolt.graph.definitions.checks import require
from convolt.graph.definitions.elementwise import Copy
from convolt.graph.host_array import host_array
from convolt.graph.tensor import Tensor, TensorLike, apply, as_floats, pointwise
from convolt.ops._arguments import per_channel


def cast(x: TensorLike, dtype: str) -> Tensor:
    """Converts to a ggml type: decodes, quantises along the last axis, or truncates to i32."""
    return apply(Copy(dtype_named(dtype)), x)


def relu(input: TensorLike) -> Tensor:
    """Computes `max(x, 0)`."""
    return pointwise("relu", input)


def leaky_relu(input: TensorLike, negative_slope: float = 0.01) -> Tensor:
    """Scales negative values by `negative_slope`."""
    return pointwise("prelu", input, negative_slope)


def prelu(input: TensorLike, weight: TensorLike) -> Tensor:
    """Scales negative values by one slope, or by one for each channel."""
    x, slopes = as_floats(input), as_floats(weight)
    shared = slopes.shape in ((), (1,))
    require(shared or x.ndim >= 2, "prelu", f"the input {list(x.shape)} has no channel axis")
    return pointwise(
        "prelu", x, slopes.reshape() if shared else per_channel("prelu", "the weight", slopes, x)
    )


def gelu(input: TensorLike, approximate: str = "none") -> Tensor:
    """Returns the exact GELU, or with `approximate="tanh"` the form that ggml calls GELU."""
    require(approximate in ("none", "tanh"), "gelu", f'approximate is "none" or "tanh", not {approximate!r}')
    return pointwise("gelu" if approximate == "none" else "gelu_tanh", input)


def silu(input: TensorLike) -> Tensor:
    """Computes `x * sigmoid(x)`."""
    return pointwise("silu", input)


def sigmoid(input: TensorLike) -> Tensor:
    """Computes `1 / (1 + exp(-x))`."""
    return pointwise("sigmoid", input)


def tanh(input: TensorLike) -> Tensor:
    """Returns the hyperbolic tangent."""
    return pointwise("tanh", input)


def relu6(input: TensorLike) -> Tensor:
    """Limits values to `[0, 6]`."""
    return clamp(input, 0, 6)


def hardtanh(input: TensorLike, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    """Limits values to `[min_val, max_val]`."""
    require(min_val <= max_val, "hardtanh", f"min_val {min_val} is above max_val {max_val}")
    return clamp(input, min_val, max_val)


def hardsigmoid(input: TensorLike) -> Tensor:
    """Computes `relu6(x + 3) / 6`."""
    return relu6(as_floats(input) + 3) / 6


def hardswish(input: TensorLike) -> Tensor:
    """Computes `x * hardsigmoid(x)`."""
    return pointwise("hardswish", input)


def elu(input: TensorLike, alpha: float = 1.0) -> Tensor:
    """Turns negative values into `alpha * (exp(x) - 1)`."""
    return pointwise("elu", input, alpha)


def softplus(input: TensorLike, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """Computes `log(1 + exp(beta * x)) / beta`, or `x` itself where `beta * x` is above `threshold`."""
    if beta == 1:
        return pointwise("softplus", input, threshold)
    return pointwise("softplus", as_floats(input) * beta, threshold) / beta


def mish(input: TensorLike) -> Tensor:
    """Computes `x * tanh(softplus(x))`."""
    return pointwise("mish", input)


def clamp(input: TensorLike, min: TensorLike | None = None, max: TensorLike | None = None) -> Tensor:
    """Limits values to `[min, max]`."""
    require(min is not None or max is not None, "clamp", "needs min, max or both")
    x = as_floats(input) if min is None else pointwise("max", input, min)
    return x if max is None else pointwise("min", x, max)


def batch_norm(
    input: TensorLike,
    running_mean: TensorLike,
    running_var: TensorLike,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises by running statistics, which must be arrays. After a convolution it costs nothing."""
    require(not training, "batch_norm", "only inference is supported")
    x = as_floats(input)
    require(x.ndim >= 2, "batch_norm", f"the input {list(x.shape)} has no channel axis")

    def vector(what: str, values: TensorLike) -> np.ndarray:
        require(not isinstance(values, Tensor), "batch_norm", f"{what} must be an array, not a traced tensor")
        data, shape, dtype = host_array(values)
        fits = shape == x.shape[1:2] and dtype.numpy is not None
        require(fits, "batch_norm", f"{what} needs {x.shape[1]} floats, not {dtype}{list(shape)}")
        return data.astype(np.float64)

    scale = 1 / np.sqrt(vector("running_var", running_var) + eps)
    if weight is not None:
        scale *= vector("weight", weight)
    shift = (0 if bias is None else vector("bias", bias)) - vector("running_mean", running_mean) * scale
    return x * per_channel("batch_norm", "scale", scale, x) + per_channel("batch_norm", "shift", shift, x)
