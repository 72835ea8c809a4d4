"""Checks that a large GPU computes right past the limits of a grid and of 32-bit indices. Times nothing.

Each large input is made on the device, as the sum of random values for its rows and for its columns, so an
index that wraps reads other values. The first, middle and last rows of every channel are compared with NumPy.
It needs about 25 GB of device memory.
"""

from __future__ import annotations

import argparse
import itertools
import math
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from sections.run import in_new_process

import convolt
from convolt import ops
from convolt.backends.base import Precision
from convolt.backends.gpu.launch import MAX_GROUPS_PER_AXIS
from convolt.formats.dtypes import dtype_named
from convolt.graph.trace import TensorType, trace
from convolt.harness.ggml_cases import references
from convolt.harness.ggml_cases.accuracy import compare
from convolt.runtime.devices import open_device
from convolt.runtime.plan import plan_graph

CHANNELS = 16
LIMIT = 1e-5  # of the NMSE; f16 rounding gives about 1e-7, and a wrong index about 1
WEIGHT = np.random.default_rng(0).uniform(-1, 1, (CHANNELS, CHANNELS, 3, 3)).astype(np.float32)
WINDOW = references.Window((3, 3), (1, 1), (0, 1), (1, 1))  # on three rows, already padded


class Size(NamedTuple):
    elements: float  # of the result
    dtype: str
    many_groups: bool = False


class Operation(NamedTuple):
    function: Callable[[Any, str], Any]
    reference: Callable[[Any], Any]  # one row of the result, from the three input rows around it
    precision: Precision = "f32"
    growth: int = 1  # of the result over the input


SIZES = {
    "over 65535 workgroups": Size(1.05 * 2**30, "f16", many_groups=True),
    "over 2^31 elements": Size(1.1 * 2**31, "f16"),
    "over 4 GiB": Size(1.1 * 2**30, "f32"),
}


def _elementwise(x: Any, dtype: str) -> Any:
    return ops.cast(ops.leaky_relu(x, 0.5) * 3, dtype)


def _convolved(x: Any, dtype: str) -> Any:
    return ops.cast(ops.conv2d(x, WEIGHT, padding=1), dtype)


def _unfolded(x: Any, dtype: str) -> Any:
    return ops.im2col(x, 3, padding=1, dtype=dtype)


OPERATIONS = {
    "elementwise": Operation(_elementwise, lambda rows: 3 * np.maximum(rows, rows / 2)[:, :, 1]),
    "conv2d at f32": Operation(_convolved, lambda rows: references.conv(rows, WEIGHT, WINDOW)),
    "conv2d at f16": Operation(_convolved, lambda rows: references.conv(rows, WEIGHT, WINDOW), "f16"),
    "im2col": Operation(_unfolded, lambda rows: references.im2col(rows, WINDOW), growth=9),
}


def input_shape(operation: Operation, elements: float) -> tuple[int, int, int, int]:
    """Returns an input shape for about this many elements.

    The width is odd, so that no power of two is a whole number of rows.
    """
    pixels = elements / CHANNELS / operation.growth
    width = math.isqrt(int(pixels)) | 1
    return 1, CHANNELS, math.ceil(pixels / width), width


def most_workgroups(device: Any, operation: Operation, shape: tuple[int, ...], dtype: str) -> int:
    graph = trace(operation.function, [TensorType(shape, dtype_named(dtype)), dtype]).graph
    steps = plan_graph(graph, open_device(device), operation.precision).placement.steps
    return max(math.prod(getattr(launch, "groups", [0])) for placed in steps for launch in placed.launches)


def check(device: str, operation_name: str, size_name: str, small: bool) -> str:
    """Checks one op at one size and describes what it checked. A wrong result raises `convolt.Error`."""
    operation, size = OPERATIONS[operation_name], SIZES[size_name]
    _, _, height, width = shape = input_shape(operation, 30_000 if small else size.elements)
    groups = most_workgroups(device, operation, shape, size.dtype)
    if size.many_groups and not small and groups <= MAX_GROUPS_PER_AXIS:
        raise convolt.Error(f"its largest launch has only {groups} workgroups")

    def run(function: Callable[..., Any], *arguments: Any, keep: bool = True) -> Any:
        return convolt.compile(function, device, operation.precision, fallback=False)(*arguments, keep=keep)

    # Multiples of 1/512, whose sums f16 holds exactly.
    rng = np.random.default_rng(1)
    by_row = rng.integers(-512, 512, (1, CHANNELS, height, 1)).astype(np.float32) / 512
    by_column = rng.integers(-512, 512, (1, CHANNELS, 1, width)).astype(np.float32) / 512
    x = run(lambda a, b: ops.cast(a + b, size.dtype), by_row, by_column)
    result = run(operation.function, x, size.dtype)
    del x
    rows = (0, height // 2, height - 1)
    crops = run(lambda whole: _crops(whole, rows, is_planar=operation.growth == 1), result, keep=False)

    worst = 0.0
    for row, values in zip(rows, np.reshape(crops, (len(rows), -1)), strict=True):
        near = np.arange(row - 1, row + 2)
        around = (by_row.take(near, 2, mode="clip") + by_column) * ((near >= 0) & (near < height))[:, None]
        verdict = compare(values, operation.reference(around).reshape(-1), LIMIT)
        if verdict.problem:
            raise convolt.Error(f"row {row} of {height}: {verdict.problem}")
        worst = max(worst, verdict.nmse)
    return f"{size.dtype}{list(result.shape)}, {groups} workgroups in a launch, NMSE {worst:.1g}"


def _crops(whole: Any, rows: tuple[int, ...], is_planar: bool) -> tuple[Any, ...]:
    """Cuts out the rows to compare.

    Each is a short run of memory, so reading it needs no large index that could hide a wrong one.
    """
    if is_planar:
        return tuple(whole[0, channel, row] for row in rows for channel in range(CHANNELS))
    return tuple(whole[0, row] for row in rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-b", "--device", default="auto")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to try this script")
    options = parser.parse_args()
    os.environ["CONVOLT_TUNING"] = "off"
    failures = 0
    for size, operation in itertools.product(SIZES, OPERATIONS):
        try:
            outcome = f"ok: {in_new_process(check, options.device, operation, size, options.small)}"
        except convolt.UsageError as error:
            print(f"large_tensors: {error}", file=sys.stderr)
            return 2
        except convolt.Error as error:
            outcome, failures = f"FAILED: {error}", failures + 1
        print(f"{operation}, {size}: {outcome}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    import large_tensors  # under its own name, by which a worker process finds `check`

    sys.exit(large_tensors.main())
