"""Makes launches that do nothing but arithmetic, or nothing but copy, to measure a device's ceilings."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convolt.backends.gpu.launch import GpuLaunch, KernelTarget, launch
from convolt.backends.gpu.library import Kernel
from convolt.formats.dtypes import F16, F32, DType
from convolt.graph.view import View

MAX_ROUNDS = 2**14  # keeps every sum an integer that f32 holds exactly


class Arithmetic(NamedTuple):
    """A launch that reads one constant and writes `[groups, threads]`, whose rows each sum to `total`."""

    launch: GpuLaunch
    flops: int
    total: float


def arithmetic_kernel(target: KernelTarget) -> Kernel:
    """Picks the arithmetic kernel for the widest matrix units that the precision allows, or else for f32."""
    matrices = target.usable("peak_matrix")
    return max(matrices, key=lambda kernel: kernel.matrix_size) if matrices else target.kernel("peak_scalar")


def arithmetic(kernel: Kernel, groups: int, rounds: int) -> Arithmetic:
    """Makes a launch of pure arithmetic. `groups` must fill its grid, as spare ones are not skipped."""
    sizes, random = kernel.parameters, np.random.default_rng(0)
    operands: NDArray[Any]
    dtype: DType
    if edge := kernel.matrix_size:
        rows, columns = sizes["FRAGMENTS_M"] * edge, sizes["FRAGMENTS_N"] * edge
        repeats = sizes["WARPS_M"] * sizes["WARPS_N"] * rounds
        bits = random.integers(0, 2, (rows + columns, edge))
        operands, dtype = bits.astype(np.float16), F16
        products, total = repeats * rows * columns * edge, repeats * int((bits[:rows] @ bits[rows:].T).sum())
    else:
        starts = random.integers(0, 4, sizes["CHAINS"] * kernel.threads)
        operands, dtype = np.array([1, 1, *starts], np.float32), F32
        products = starts.size * sizes["STEPS"] * rounds
        total = products + int(starts.sum())
    totals = View.fresh(F32, (groups, kernel.threads))
    arguments = {"operands": View.constant(operands, dtype), "totals": totals, "rounds": rounds}
    return Arithmetic(_filling_its_grid(kernel, groups, arguments, totals), 2 * products * groups, total)


def dense_copy(kernel: Kernel, source: View, output: View) -> GpuLaunch:
    """Makes the launch of a plain copy, between storages whose size is a power of two of 8 KiB or more."""
    groups = output.storage.nbytes // (16 * kernel.parameters["EACH"] * kernel.threads)
    return _filling_its_grid(kernel, groups, {"input": source, "output": output}, output)


def _filling_its_grid(kernel: Kernel, groups: int, arguments: dict[str, Any], output: View) -> GpuLaunch:
    launched = launch(kernel, groups, {}, arguments, output)
    assert launched.groups[0] * launched.groups[1] == groups > 0
    return launched
