"""Defines the elementwise functions, and applies an epilogue of them to a tile while it is in cache."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.backends.cpu.floats import as_f32, convert
from convolt.backends.cpu.tiling import Floats, Tile, scratch_like
from convolt.graph.node import Stage
from convolt.graph.view import View

# Abramowitz and Stegun 7.1.26: erfc(z) = t * polynomial(t) * exp(-z²) within 1.5e-7, for t = 1 / (1 + p z).
_ERFC_P = 0.3275911
_ERFC_POLYNOMIAL = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def _relu(x: Floats, out: Floats) -> Floats:
    return x.clip(0, math.inf, out=out)  # three times as fast as `np.maximum` with a scalar


def _prelu(x: Floats, slope: Floats | float, out: Floats) -> None:
    scaled = scratch_like("first", x)
    if isinstance(slope, float) and 0 < slope <= 1:
        np.maximum(x, np.multiply(x, slope, out=scaled), out=out)
        return
    x.clip(-math.inf, 0, out=scaled)
    scaled *= slope
    np.add(_relu(x, scratch_like("second", x)), scaled, out=out)


def _one_plus_exp(x: Floats) -> Floats:
    np.exp(x, out=x)
    x += 1
    return x


def _sigmoid(x: Floats, out: Floats) -> None:
    np.divide(1, _one_plus_exp(np.negative(x, out=scratch_like("first", x))), out=out)


def _silu(x: Floats, out: Floats) -> None:
    np.divide(x, _one_plus_exp(np.negative(x, out=scratch_like("first", x))), out=out)


def _gelu_tanh(x: Floats, out: Floats) -> None:
    # (1 + tanh(u)) / 2 is sigmoid(2u).
    factor = -2 * math.sqrt(2 / math.pi)
    exponent = np.square(x, out=scratch_like("first", x))
    exponent *= 0.044715 * factor
    exponent += factor
    exponent *= x
    np.divide(x, _one_plus_exp(exponent), out=out)


def _erf(x: Floats, out: Floats) -> None:
    t = 1 / (1 + _ERFC_P * np.abs(x))
    square = np.square(x)
    tail = np.polyval(np.array(_ERFC_POLYNOMIAL, np.float32), t) * t * np.exp(-square)
    series = 2 / math.sqrt(math.pi) * x * (1 + square * (-1 / 3 + square * (1 / 10 - square / 42)))
    out[...] = np.where(square < 1 / 16, series, np.copysign(1 - tail, x))  # 1 - tail cancels near 0


def _hardswish(x: Floats, out: Floats) -> None:
    gate = np.add(x, 3, out=scratch_like("first", x))
    gate.clip(0, 6, out=gate)
    gate /= 6
    np.multiply(x, gate, out=out)


def _mish(x: Floats, out: Floats) -> None:
    """Computes `x * tanh(softplus(x))` with a single exponential.

    The tanh is `n / (n + 2)` for `n = exp(x) * (exp(x) + 2)`, which is 1 in f32 long before `x` is 20.
    """
    grown, n = scratch_like("first", x), scratch_like("second", x)
    np.exp(x.clip(-math.inf, 20, out=grown), out=grown)
    np.multiply(np.add(grown, 2, out=n), grown, out=n)
    n /= np.add(n, 2, out=grown)
    np.multiply(x, n, out=out)


def _elu(x: Floats, alpha: Floats | float, out: Floats) -> None:
    below = x.clip(-math.inf, 0, out=scratch_like("first", x))
    np.expm1(below, out=below)
    below *= alpha
    np.add(_relu(x, scratch_like("second", x)), below, out=out)


def _softplus(x: Floats, threshold: Floats | float, out: Floats) -> None:
    rest = np.abs(x, out=scratch_like("first", x))
    np.log1p(np.exp(np.negative(rest, out=rest), out=rest), out=rest)
    rest += _relu(x, scratch_like("second", x))
    out[...] = np.where(x > threshold, x, rest)


def _gelu(x: Floats, out: Floats) -> None:
    """Computes GELU as `relu(x) - |x| * erfc(|x| / sqrt(2)) / 2`, which stays accurate in both tails."""
    size, t, tail = (scratch_like(slot, x) for slot in ("first", "second", "third"))
    np.abs(x, out=size).clip(0, 12, out=size)  # the tail is nil there, and infinity stays out of it
    scale = math.sqrt(2) / _ERFC_P
    np.divide(scale, np.add(size, scale, out=t), out=t)
    np.multiply(t, _ERFC_POLYNOMIAL[0] / 2, out=tail)
    for coefficient in _ERFC_POLYNOMIAL[1:]:
        tail += coefficient / 2
        tail *= t
    tail *= size
    np.square(size, out=size)
    size *= -0.5
    tail *= np.exp(size, out=size)
    np.subtract(_relu(x, t), tail, out=out)


# Each is called as `function(x, out=out)` or `function(x, operand, out=out)`, and `out` may be `x`.
FUNCTIONS: dict[str, Callable[..., object]] = {
    "relu": _relu,
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "silu": _silu,
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
    "hardswish": _hardswish,
    "mish": _mish,
    "abs": np.abs,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "erf": _erf,
    "sin": np.sin,
    "cos": np.cos,
    "add": np.add,
    "sub": np.subtract,
    "rsub": lambda x, operand, out: np.subtract(operand, x, out=out),
    "mul": np.multiply,
    "div": np.divide,
    "rdiv": lambda x, operand, out: np.divide(operand, x, out=out),
    "max": np.maximum,
    "min": np.minimum,
    "prelu": _prelu,
    "pow": np.power,
    "elu": _elu,
    "softplus": _softplus,
    "reaches": lambda x, operand, out: np.logical_or(x >= operand, np.isnan(x), out=out),
}


class Output:
    """A step's output array together with its epilogue."""

    def __init__(
        self, array: NDArray[Any], epilogue: Sequence[Stage[View]], operands: Sequence[NDArray[Any]]
    ) -> None:
        self.array = array
        arrays = iter(operands)
        self._stages = [
            (FUNCTIONS[stage.function], stage.operand if stage.tensor is None else next(arrays))
            for stage in epilogue
        ]

    def write(self, tile: Tile, values: NDArray[Any], overwrite: bool = True) -> None:
        """Applies the epilogue to one tile's values, and stores them in the output.

        With `overwrite`, `values` may be changed, and must be f32 scratch or this very tile of the output.
        """
        target = self.array[tile]
        if not self._stages:
            convert(values, target)
            return
        values = as_f32(values, "epilogue")
        work = values if overwrite else scratch_like("epilogue", values)
        for position, (function, operand) in enumerate(self._stages, 1):
            out = target if position == len(self._stages) and target.dtype == np.float32 else work
            if operand is None:
                function(values, out=out)
            elif isinstance(operand, np.ndarray):
                function(values, as_f32(operand[tile], "operand"), out=out)
            else:
                function(values, operand, out=out)
            values = out
        if values is not target:
            convert(values, target)
