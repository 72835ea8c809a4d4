"""Compares a GPU quickly with the CPU, where we have not been able to try its kind ourselves."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt import ops
from convolt.backends.base import Device, Precision
from convolt.errors import DeviceError
from convolt.graph.host_array import host_array
from convolt.graph.tensor import Tensor
from convolt.graph.trace import TensorType, trace
from convolt.runtime.executable import Executable
from convolt.runtime.placement import place

_LIMIT = 1e-7  # of the normalised mean squared error, as in the harness


def self_check(device: Device, cpu: Device) -> None:
    """Runs a pool, two convolutions and a product, and raises `DeviceError` for a wrong result."""
    random = np.random.default_rng(0)

    def values(*shape: int) -> NDArray[np.float32]:
        """Draws values that are exact in f16, so that both precisions must give the CPU's result."""
        return random.uniform(-1, 1, shape).astype(np.float16).astype(np.float32)

    x, weight, bias = values(1, 64, 13, 11), values(64, 64, 3, 3), values(64)

    def convolution(x: Tensor) -> Tensor:
        return ops.relu(ops.conv2d(x, weight, bias, padding=1))

    def product(x: Tensor) -> Tensor:
        rows = x.reshape(-1, 64)
        return ops.linear(rows, rows)  # weights that are not constant reach the matrix units another way

    checks: list[tuple[Callable[[Tensor], Tensor], Precision]] = [
        (lambda x: ops.max_pool2d(x, 2), "f32"),
        (convolution, "f32"),
        (convolution, "f16"),
        (product, "f16"),
    ]
    for function, precision in checks:
        result, kernels = _run(function, x, device, precision)
        expected, _ = _run(function, x, cpu, "f32")
        with np.errstate(all="ignore"):
            error = np.square(result - expected).sum() / np.square(expected).sum()
        if not error < _LIMIT:
            raise DeviceError(
                f"{device.info.name} failed its self-check: {kernels} differs from the CPU (NMSE {error:.1e})"
            )


def _run(
    function: Callable[[Tensor], Tensor], x: NDArray[Any], device: Device, precision: Precision
) -> tuple[NDArray[Any], str]:
    graph = trace(function, [TensorType(x.shape, host_array(x).dtype)]).graph
    placement = place(graph, device, precision)
    kernels = "+".join(kernel for placed in placement.steps for kernel in placed.kernels)
    return Executable(placement).run([x])[0], kernels
