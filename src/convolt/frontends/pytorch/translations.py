"""Translates the ops of ATen, which is PyTorch's core, into ours.

Each takes all the arguments of its schema by position. A constant comes as an array or as a tensor.
PyTorch rewrites most other ops in these.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from convolt import ops
from convolt.frontends.composites import exact, functions
from convolt.frontends.composites.pooling import PoolAxis, pooled
from convolt.frontends.composites.sampling import Mode, Padding, grid_sample
from convolt.frontends.pytorch.integer_arithmetic import reduction
from convolt.frontends.pytorch.integers import extreme
from convolt.frontends.pytorch.logic import LOGIC
from convolt.frontends.pytorch.movement import MOVEMENTS
from convolt.frontends.pytorch.writing import WRITES
from convolt.graph.definitions.checks import require
from convolt.graph.tensor import Tensor, as_floats, pointwise

_SAME_ARGUMENTS = """
    abs adaptive_avg_pool1d adaptive_avg_pool2d argmax argmin clamp conv1d conv2d conv3d conv_transpose1d
    conv_transpose2d conv_transpose3d cos erf exp gelu hardsigmoid hardswish hardtanh leaky_relu linear log
    matmul maximum minimum mish pad prelu relu relu6 rms_norm rsqrt sigmoid silu sin softplus sqrt tanh
"""
_COMPOSED = "acos asin atan cosh expm1 log1p sinh tan"


def name_of(op: Any) -> str:
    """Returns `add` for every overload of `aten.add`. Other libraries' ops keep their prefix."""
    if hasattr(op, "overloadpacket"):
        return str(op.overloadpacket).removeprefix("aten.")
    return str(getattr(op, "__name__", op))


def _first(count: int, function: Callable[..., Any]) -> Callable[..., Any]:
    """Drops the later arguments, which only choose a float type or an implementation."""
    return lambda *arguments: function(*arguments[:count])


def _of_floats(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: function(as_floats(x))


def _scaled(x: Any, factor: float) -> Any:
    if factor == 1:
        return x
    return (x if isinstance(x, int | float) else as_floats(x)) * factor  # NumPy would wrap a uint8 around


def _addmm(x: Any, a: Any, b: Any, beta: float, alpha: float) -> Any:
    """Computes `beta * x + alpha * a @ b`. A factor of 0 leaves its term out, with any NaN in it."""
    if alpha == 0:
        return as_floats(_scaled(x, beta) if beta else 0.0).expand(a.shape[0], b.shape[1])
    product = _scaled(ops.matmul(a, b), alpha)
    return product + _scaled(x, beta) if beta else product


def _left(x: Any, other: Any) -> Any:
    """Returns the left operand of arithmetic, as a tensor unless the right one is a tensor already."""
    return x if isinstance(other, Tensor) else as_floats(x)


def _divide(x: Any, other: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return functions.floor_divide(x, other)
    return exact.truncated(_left(x, other) / other) if rounding_mode else _left(x, other) / other


def _power(x: Any, exponent: Any) -> Tensor:
    if isinstance(exponent, int | float):
        return ops.pow(x, exponent)
    return pointwise("pow", as_floats(x), exponent)


def _elu(x: Any, alpha: float, scale: float, input_scale: float) -> Any:
    if input_scale == 1:
        return _scaled(ops.elu(x, alpha), scale)
    return _scaled(ops.relu(x) + ops.elu(ops.clamp(x, max=0) * input_scale, alpha), scale)


def _convolution(x: Any, weight: Any, bias: Any, *options: Any) -> Any:
    stride, padding, dilation, transposed, output_padding, groups = options
    axes = weight.ndim - 2
    if transposed:
        transpose = getattr(ops, f"conv_transpose{axes}d")
        return transpose(x, weight, bias, stride, padding, output_padding, groups, dilation)
    return getattr(ops, f"conv{axes}d")(x, weight, bias, stride, padding, dilation, groups)


def _batch_norm(x: Any, weight: Any, bias: Any, mean: Any, var: Any, _: float, eps: float) -> list[Tensor]:
    return [ops.batch_norm(x, mean, var, weight, bias, eps=eps)]


def _instance_norm(x: Any, weight: Any, bias: Any, mean: Any, var: Any, *options: Any) -> Tensor:
    use_input_stats, _, eps, _ = options
    if use_input_stats:
        return ops.group_norm(x, x.shape[1], weight, bias, eps)
    return ops.batch_norm(x, mean, var, weight, bias, eps=eps)


def _attention(query: Any, key: Any, value: Any, *options: Any) -> Tensor:
    *options_of_ours, enable_gqa = options
    shares_heads = enable_gqa and key.shape[-3] != query.shape[-3]
    require(not shares_heads, "scaled_dot_product_attention", "with enable_gqa")
    return ops.scaled_dot_product_attention(query, key, value, *options_of_ours)


def _pool(function: Callable[..., Tensor], x: Any, kernel: Any, stride: Any, *options: Any) -> Tensor:
    return function(x, kernel, stride or kernel, *options)


def _pool_any(kind: Any, axes: int, x: Any, *options: Any) -> Tensor:
    """Pools over two or three axes. An average's options end in a divisor, if it has one."""
    kernel, stride, padding, *rest = options
    dilation, ceil_mode, counts_padding, divisor = (*rest, True, None) if kind == "max" else (1, *rest)
    sizes = (
        np.broadcast_to(np.array(each), axes).tolist()
        for each in (kernel, stride or kernel, dilation, padding, padding)
    )
    batch = x if x.ndim == axes + 2 else x[None]
    y = pooled(
        batch, "sum" if divisor else kind, list(map(PoolAxis, *sizes)), bool(ceil_mode), bool(counts_padding)
    )
    y = y / divisor if divisor else y
    return y if x.ndim == axes + 2 else y[0]


def _avg_pool2d(*arguments: Any) -> Tensor:
    return _pool_any("avg", 2, *arguments) if arguments[-1] else _pool(ops.avg_pool2d, *arguments[:-1])


def _adaptive_avg_pool3d(x: Tensor, size: Any) -> Tensor:
    depth, height, width = size
    planes = ops.adaptive_avg_pool2d(x.reshape(-1, *x.shape[-3:]), (height, width))
    columns = planes.reshape(1, -1, x.shape[-3], height * width)
    return ops.adaptive_avg_pool2d(columns, (depth, height * width)).reshape(*x.shape[:-3], *size)


def _grid_sample(x: Any, grid: Any, mode: int, padding: int, align_corners: bool) -> Tensor:
    modes: tuple[Mode, ...] = ("linear", "nearest", "cubic")
    paddings: tuple[Padding, ...] = ("zeros", "border", "reflection")
    return grid_sample(as_floats(x), as_floats(grid), modes[mode], paddings[padding], align_corners)


def _running(combine: exact.Pairwise, x: Tensor, dim: int, dtype: Any) -> Tensor:
    x = _convert(x, dtype)
    return exact.running(x, dim, combine) if x.ndim else x


def _upsample(mode: str, antialias: bool, x: Any, size: Any, *options: Any) -> Tensor:
    align_corners, scales = (None, options) if mode.startswith("nearest") else (options[0], options[1:])
    if size and all(scale is not None for scale in scales):  # the overload that takes both
        sizes = [int(old * scale) for old, scale in zip(x.shape[2:], scales, strict=True)]
        require(sizes == list(size), "upsample", "with scales that do not give its size")
        return ops.interpolate(x, None, scales, mode, align_corners, antialias=antialias)
    return ops.interpolate(x, size, None if size else options[-1], mode, align_corners, antialias=antialias)


def _reduce(function: Callable[..., Tensor], x: Any, *options: Any) -> Tensor:
    """Reduces along the given axes. The overload over all axes has one option only, which is a type."""
    return function(x) if len(options) == 1 else function(x, options[0] or None, options[1])


def _variance(x: Any, *options: Any) -> Tensor:
    """Translates `var`, whose overloads take `(unbiased)`, or `(dim, unbiased or correction, keepdim)`."""
    dim, correction, keepdim = (None, options[0], False) if len(options) == 1 else options
    return ops.var(x, dim or None, correction=1 if correction is None else correction + 0, keepdim=keepdim)


def _vector_norm(x: Any, order: float, dim: Any, keepdim: bool, _: Any) -> Tensor:
    require(order in (1, 2), "linalg_vector_norm", f"of order {order}")
    return ops.sum(ops.abs(x), dim, keepdim) if order == 1 else ops.sqrt(ops.sum(x * x, dim, keepdim))


def _extreme(name: str, x: Any, *options: Any) -> Any:
    """Translates `max` or `min`, which may be of all values, of two tensors, or along an axis."""
    if len(options) == 1:
        return getattr(exact, f"{name}imum")(x, options[0])
    values = extreme(name, x, *options)
    return [values, getattr(ops, f"arg{name}")(x, *options)] if options else values


def _convert(x: Tensor, dtype: Any, *_: Any) -> Tensor:
    """Translates a cast. The program's precision, and not the module, chooses among float types."""
    if dtype is None:
        return x
    if dtype.is_floating_point:
        return as_floats(x)
    if x.dtype != "i32" and str(dtype) == "torch.bool":
        return exact.truth(x)
    return x if x.dtype == "i32" else ops.cast(x, "i32")


_UPSAMPLING = {
    **{f"upsample_nearest{axes}d": ("nearest", False) for axes in (1, 2, 3)},
    **{f"_upsample_nearest_exact{axes}d": ("nearest-exact", False) for axes in (1, 2, 3)},
    "upsample_linear1d": ("linear", False),
    "upsample_bilinear2d": ("bilinear", False),
    "upsample_trilinear3d": ("trilinear", False),
    "upsample_bicubic2d": ("bicubic", False),
    "_upsample_bilinear2d_aa": ("bilinear", True),
    "_upsample_bicubic2d_aa": ("bicubic", True),
}

# Where ATen returns several tensors, a translation lists the first ones, which inference uses.
TRANSLATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(ops, name) for name in _SAME_ARGUMENTS.split()},
    **{name: partial(_upsample, *how) for name, how in _UPSAMPLING.items()},
    **MOVEMENTS,
    **WRITES,
    **LOGIC,
    **{name: _of_floats(getattr(functions, name)) for name in _COMPOSED.split()},
    "log2": lambda x: ops.log(x) / math.log(2),
    "log10": lambda x: ops.log(x) / math.log(10),
    "remainder": partial(functions.remainder, has_divisors_sign=True),
    "fmod": partial(functions.remainder, has_divisors_sign=False),
    "add": lambda x, other, alpha: _left(x, other) + _scaled(other, alpha),
    "sub": lambda x, other, alpha: _left(x, other) - _scaled(other, alpha),
    "rsub": lambda x, other, alpha: other - _scaled(as_floats(x), alpha),
    "mul": lambda x, other: _left(x, other) * other,
    "div": _divide,
    "neg": lambda x: -x,
    "reciprocal": lambda x: 1 / x,
    "pow": _power,
    "elu": _elu,
    "mm": ops.matmul,
    "bmm": ops.matmul,
    "addmm": _addmm,
    "scaled_dot_product_attention": _attention,
    "softmax": _first(2, ops.softmax),
    "_softmax": _first(2, ops.softmax),
    "log_softmax": _first(2, ops.log_softmax),
    "_log_softmax": _first(2, ops.log_softmax),
    "convolution": _convolution,
    "_native_batch_norm_legit_no_training": _batch_norm,
    "instance_norm": _instance_norm,
    "layer_norm": _first(5, ops.layer_norm),
    "group_norm": _first(5, ops.group_norm),
    "max_pool1d": partial(_pool, ops.max_pool1d),
    "max_pool2d": partial(_pool, ops.max_pool2d),
    "avg_pool1d": partial(_pool, ops.avg_pool1d),
    "avg_pool2d": _avg_pool2d,
    "avg_pool3d": partial(_pool_any, "avg", 3),
    "max_pool3d": partial(_pool_any, "max", 3),
    "grid_sampler_2d": _grid_sample,
    "grid_sampler_3d": _grid_sample,
    "cumsum": partial(_running, exact.add),
    "cumprod": partial(_running, exact.multiply),
    "prod": lambda x, *options: reduction(exact.multiply, _convert(x, options[-1]), *options),
    "adaptive_avg_pool3d": _adaptive_avg_pool3d,
    "adaptive_max_pool2d": lambda x, size: [ops.adaptive_max_pool2d(x, size)],
    "constant_pad_nd": lambda x, amounts, value: ops.pad(x, amounts, value=value),
    "mean": partial(_reduce, ops.mean),
    "sum": partial(_reduce, ops.sum),
    "var": _variance,
    "linalg_vector_norm": _vector_norm,
    "amax": partial(extreme, "max"),
    "amin": partial(extreme, "min"),
    "max": partial(_extreme, "max"),
    "min": partial(_extreme, "min"),
    "_to_copy": _convert,
}

EXACT_ON_INTEGERS = {
    *MOVEMENTS,
    *WRITES,
    *LOGIC,
    "_to_copy",
    "amax",
    "amin",
    "argmax",
    "argmin",
    "max",
    "min",
}
EXACT_ON_INTEGERS |= {"cumprod", "cumsum", "fmod", "prod", "remainder"}
EXACT_ON_INTEGERS -= {"col2im", "im2col"}

# These may write values into a tensor of another type, which `integers.converted` then accounts for.
CONVERTING = {"_to_copy", "cat", "copy", "select_scatter", "slice_scatter"}

# These compute with their constants' values while they are traced, and so take them as arrays.
TAKE_ARRAYS = {"_native_batch_norm_legit_no_training", "instance_norm"}
