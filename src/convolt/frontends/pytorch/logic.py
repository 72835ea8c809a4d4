"""The ATen ops that compare, choose and round, with their arguments as `translations` describes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from convolt.frontends.composites import exact
from convolt.graph.tensor import Tensor, as_tensor


def _truth(x: Any) -> Tensor:
    return exact.truth(as_tensor(x))


def _any(x: Tensor, dims: Any = None, keepdim: bool = False) -> Tensor:
    named = range(x.ndim) if dims is None else [dims] if isinstance(dims, int) else dims
    axes = [axis for axis in range(x.ndim) if axis in named or axis - x.ndim in named]
    found = exact.reduced(_truth(x), axes, lambda first, second: exact.exact("or", first, second))
    return found if keepdim else found.reshape([n for axis, n in enumerate(x.shape) if axis not in axes])


def _rounding(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: x if x.dtype == "i32" else function(x)


def _round(x: Tensor, decimals: int = 0) -> Tensor:
    rounded = _rounding(exact.round_to_even)
    return rounded(x * 10.0**decimals) / 10.0**decimals if decimals else rounded(x)


LOGIC: dict[str, Callable[..., Any]] = {
    "eq": exact.equal,
    "ne": lambda x, y: exact.negation(exact.equal(x, y)),
    "lt": exact.less,
    "le": exact.less_equal,
    "gt": lambda x, y: exact.less(y, x),
    "ge": lambda x, y: exact.less_equal(y, x),
    "isnan": exact.is_nan,
    "where": exact.where,
    "any": _any,
    "logical_not": exact.negation,
    "bitwise_not": lambda x: exact.exact("xor", x, -1),
    **{f"bitwise_{name}": lambda x, y, name=name: exact.exact(name, x, y) for name in ("and", "or", "xor")},
    **{
        f"logical_{name}": lambda x, y, name=name: exact.exact(name, _truth(x), _truth(y))
        for name in ("and", "or", "xor")
    },
    "sign": exact.sign,
    "floor": _rounding(exact.floor),
    "ceil": _rounding(exact.ceil),
    "trunc": _rounding(exact.truncated),
    "round": _round,
}
