"""Runs a translated graph on the program's own memory, and at f16 checks that its results are finite."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from convolt import ops
from convolt.formats.dtypes import I32
from convolt.frontends.ggml.description import ProgramMemory
from convolt.frontends.ggml.translation import Window
from convolt.graph.node import Graph
from convolt.graph.tensor import Tensor, node_of
from convolt.runtime.executable import Executable

Arrays = Sequence[NDArray[Any]]


def with_overflow_check(graph: Graph) -> Graph:
    """Adds a last output that has the mean of each result, so that the host need not read them all."""
    means = [ops.mean(Tensor(node)).reshape(1) for node in graph.outputs if node.dtype is not I32]
    return Graph(graph.inputs, (*graph.outputs, node_of(ops.cat(means)))) if means else graph


def run_in_place(
    executable: Executable, inputs: Sequence[Window], outputs: Sequence[Window], memory: ProgramMemory
) -> bool:
    """Returns False if the graph has an overflow check and fails it. The inputs are then as they were."""
    arguments, targets = ([window.array(memory) for window in windows] for windows in (inputs, outputs))
    is_checked = len(executable.placement.outputs) > len(targets)
    is_staged = (_overlaps(targets, targets).sum(1) > 1) | [not each.flags.c_contiguous for each in targets]
    backups = []
    if is_checked:
        # The program gives a result the address of an input that it is done with. The smaller is copied.
        clashes = _overlaps(targets, arguments) & ~is_staged[:, None]
        endangered, endangering = _chosen(arguments, clashes.any(0)), _chosen(targets, clashes.any(1))
        if _nbytes(endangered) < _nbytes(endangering):
            backups = [(argument, argument.copy()) for argument in endangered]
        else:
            is_staged |= clashes.any(1)

    landings = [
        np.empty_like(each, order="C") if staged else each
        for each, staged in zip(targets, is_staged, strict=True)
    ]
    results = executable.run(
        arguments, into=[_as_rows(*pair) for pair in zip(landings, outputs, strict=True)]
    )
    is_finite = not is_checked or bool(np.isfinite(results[-1]).all())
    for target, source in zip(targets, landings, strict=True) if is_finite else backups:
        if target is not source:
            target[...] = source
    return is_finite


def _as_rows(array: NDArray[Any], window: Window) -> NDArray[Any]:
    """The types that NumPy lacks come back as one run of bytes for each row."""
    return array.reshape(*window.region.shape[:-1], -1)


def _overlaps(rows: Arrays, columns: Arrays) -> NDArray[np.bool_]:
    first, second = (
        np.array([byte_bounds(each) for each in arrays], np.uint64).reshape(-1, 2)
        for arrays in (rows, columns)
    )
    return np.asarray((first[:, :1] < second[:, 1]) & (second[:, 0] < first[:, 1:]))


def _chosen(arrays: Arrays, flags: NDArray[np.bool_]) -> Arrays:
    return [array for array, is_chosen in zip(arrays, flags, strict=True) if is_chosen]


def _nbytes(arrays: Arrays) -> int:
    return sum(array.nbytes for array in arrays)
