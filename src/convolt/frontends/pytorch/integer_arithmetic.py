"""The ATen ops that compute integers from integers, with their arguments as `translations` describes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from convolt import ops
from convolt.frontends.composites import exact
from convolt.frontends.composites.functions import floor_divide
from convolt.frontends.pytorch.integers import reduced_axes
from convolt.graph.definitions.checks import require
from convolt.graph.tensor import Tensor, as_tensor


def _times(x: Any, factor: int) -> Any:
    return x if factor == 1 else exact.multiply(x, factor)


def _power(x: Any, exponent: Any) -> Tensor:
    require(isinstance(exponent, int) and exponent >= 0, "pow", "with a tensor as the exponent")
    if exponent < 2:
        return as_tensor(x) if exponent else as_tensor(1).expand(x.shape)
    half = _power(x, exponent // 2)
    return exact.multiply(exact.multiply(half, half), x) if exponent % 2 else exact.multiply(half, half)


def _clamp(x: Tensor, low: Any, high: Any) -> Tensor:
    x = x if low is None else exact.maximum(x, low)
    return x if high is None else exact.minimum(x, high)


def reduction(combine: exact.Pairwise, x: Tensor, *options: Any) -> Tensor:
    """Reduces along the given axes. The overload over all axes has one option only, which is a type."""
    dims, keepdim = (None, False) if len(options) == 1 else options[:2]
    axes = reduced_axes(x, dims)
    require(all(x.shape[axis] for axis in axes), "sum", "of no values")
    found = exact.reduced(x, axes, combine)
    return found if keepdim else found.reshape([n for axis, n in enumerate(x.shape) if axis not in axes])


def _padded(x: Tensor, amounts: Sequence[int], value: int) -> Tensor:
    for axis, before, after in zip(reversed(range(x.ndim)), amounts[::2], amounts[1::2], strict=False):
        x = x.transpose(0, axis)
        first, last = (as_tensor(int(value)).expand(max(n, 0), *x.shape[1:]) for n in (before, after))
        x = ops.cat([first, x[max(-before, 0) : x.shape[0] + min(after, 0)], last]).transpose(0, axis)
    return x


def _pad(x: Tensor, amounts: Sequence[int], mode: str, value: int | None) -> Tensor:
    require(mode == "constant", "pad", f"of integers in the mode {mode}")
    return _padded(x, amounts, value or 0)


ON_INTEGERS: dict[str, Callable[..., Tensor]] = {
    "abs": exact.absolute,
    "add": lambda x, other, alpha: exact.add(x, _times(other, alpha)),
    "clamp": _clamp,
    "constant_pad_nd": _padded,
    "div": lambda x, other, rounding: (floor_divide if rounding == "floor" else exact.divide)(x, other),
    "maximum": exact.maximum,
    "minimum": exact.minimum,
    "mul": exact.multiply,
    "neg": exact.negative,
    "pad": _pad,
    "pow": _power,
    "relu": lambda x: exact.maximum(x, 0),
    "rsub": lambda x, other, alpha: exact.subtract(other, _times(x, alpha)),
    "sub": lambda x, other, alpha: exact.subtract(x, _times(other, alpha)),
    "sum": functools.partial(reduction, exact.add),
}

# These can give more than 32 bits hold.
GROWING = {"abs", "add", "cumprod", "cumsum", "mul", "neg", "pow", "prod", "rsub", "sub", "sum"}
GROWING |= {"index_put", "scatter_add", "scatter_reduce"}
