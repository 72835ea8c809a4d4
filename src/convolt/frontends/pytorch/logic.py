"""The ATen ops that compare, choose and round, with their arguments as `translations` describes."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from convolt.frontends.composites import exact
from convolt.frontends.pytorch.integer_arithmetic import reduction
from convolt.graph.tensor import Tensor, as_tensor


def _truth(x: Any) -> Tensor:
    return exact.truth(as_tensor(x))


def _any(x: Tensor, dims: Any = None, keepdim: bool = False) -> Tensor:
    return reduction(partial(exact.exact, "or"), _truth(x), dims, keepdim)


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
    "isinf": lambda x: exact.equal(exact.absolute(x), math.inf),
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
