"""Comparisons, choices, rounding and integer arithmetic."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.backends.cpu.epilogue import Output
from convolt.backends.cpu.floats import as_f32, convert
from convolt.backends.cpu.launch import CpuLaunch, Run, launch, selectors
from convolt.graph.definitions.exact import Exact
from convolt.graph.step import Step

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "where": lambda first, second, condition: np.where(condition, first, second),
    "equal": np.equal,
    "less": np.less,
    "less_equal": np.less_equal,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": lambda x, y: np.abs(x, dtype=np.int64) // np.abs(y, dtype=np.int64) * np.sign(x) * np.sign(y),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shift_left": lambda x, bits: x << (bits & 31),
    "shift_right": lambda x, bits: x >> (bits & 31),
}


@selectors.register(Exact)
def select_exact(step: Step[Exact]) -> list[CpuLaunch]:
    return [numpy_launch("exact", step, _FUNCTIONS[step.op.function])]


def numpy_launch(kernel: str, step: Step[Any], function: Callable[..., Any]) -> CpuLaunch:
    """Makes the launch that stores a function of the step's inputs, which it gets as int32 or float32."""
    return launch(kernel, step, step.inputs, partial(_bind, function))


def _bind(function: Callable[..., Any], *arrays: Any) -> Run:
    inputs: tuple[NDArray[Any], ...] = arrays[:-1]
    output: Output = arrays[-1]

    def run() -> None:
        given = (x if x.dtype == np.int32 else as_f32(x, f"exact {at}") for at, x in enumerate(inputs))
        with np.errstate(all="ignore"):
            convert(np.asarray(function(*given)), output.array)

    return run
