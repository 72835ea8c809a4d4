"""Holds a matrix product on which quantised kernels have gone wrong on one driver or another."""

import numpy as np

import convolt
from convolt import ops
from support import nmse, uniform

LIMITS = {"f32": 1e-9, "f16": 1e-6}


def assert_quantised_product_repeats(device, dtype, rows, precision, runs=10):
    weight, x = convolt.quantize(uniform(33, 1280), dtype), uniform(rows, 1280)
    program = convolt.compile(lambda x: ops.linear(x, weight), device, precision, fallback=False)
    first, *again = (program(x) for _ in range(runs))
    assert nmse(first, x.astype(np.float64) @ weight.dequantize().T) <= LIMITS[precision]
    assert all(np.array_equal(first, result) for result in again)
