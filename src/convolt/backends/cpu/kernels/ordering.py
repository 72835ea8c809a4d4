"""Finds, sorts and scatters by index."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.backends.cpu.kernels.exact import numpy_launch
from convolt.backends.cpu.launch import CpuLaunch, selectors
from convolt.graph.definitions.ordering import ArgExtreme, ArgSort, ScatterRows
from convolt.graph.step import Step

_COMBINE: dict[str, np.ufunc] = {"add": np.add, "multiply": np.multiply, "max": np.maximum, "min": np.minimum}


@selectors.register(ArgExtreme)
def select_arg_extreme(step: Step[ArgExtreme]) -> list[CpuLaunch]:
    find = partial(np.argmax if step.op.largest else np.argmin, axis=1, keepdims=True)
    return [numpy_launch("arg_extreme", step, find)]


@selectors.register(ArgSort)
def select_arg_sort(step: Step[ArgSort]) -> list[CpuLaunch]:
    return [numpy_launch("arg_sort", step, partial(_order, step.op.descending))]


@selectors.register(ScatterRows)
def select_scatter_rows(step: Step[ScatterRows]) -> list[CpuLaunch]:
    return [numpy_launch("scatter", step, partial(_scattered, step.op.combination))]


def _order(descending: bool, x: NDArray[Any]) -> Any:
    if descending:  # mirrored twice, so that equal values keep their order
        return x.shape[1] - 1 - np.argsort(x[:, ::-1], 1, stable=True)[:, ::-1]
    return np.argsort(x, 1, stable=True)


def _scattered(combination: str, table: NDArray[Any], places: NDArray[Any], updates: NDArray[Any]) -> Any:
    if places.min() < 0 or places.max() >= len(table):
        return np.full_like(table, -1 if table.dtype == np.int32 else np.nan)
    result = table.copy()
    if combination == "replace":
        is_last = np.append(places[:-1] != places[1:], True)
        result[places[is_last]] = updates[is_last]
    else:
        _COMBINE[combination].at(result, places, updates)
    return result
