"""At f16 precision, values that f16 cannot hold are not stored in it."""

import numpy as np
import pytest
import torch
from support import uniform
from support.oracle import reference
from torch.nn import functional

import convolt
from convolt import ops
from convolt.formats.dtypes import F16
from convolt.graph.host_bytes import HostBytes

X, WEIGHT = uniform(1, 8, 6, 6), uniform(8, 8, 1, 1)
LARGE = uniform(1, 8, 6, 6, seed=1) * 1e6


def twice(o, y):
    """A second reader keeps `y` from being fused away, so that it has to be stored."""
    return y - o.mean(y, (2, 3), keepdim=True) * 0.5


# Each takes the library of ops, a convolution's result of up to 900, and a far larger input.
FUNCTIONS = {
    "root mean square": lambda o, y, z: y * o.rsqrt(o.mean(y * y, 1, keepdim=True)),
    "variance": lambda o, y, z: o.var(y, 1),
    "sum": lambda o, y, z: twice(o, o.sum(o.abs(y).expand(1024, 8, 6, 6), 0, keepdim=True)),
    "cube": lambda o, y, z: twice(o, y**3),
    "exponential": lambda o, y, z: twice(o, o.exp(y * 0.02)),
    "large factor": lambda o, y, z: twice(o, y * 1e4),
    "large constant": lambda o, y, z: twice(
        o, y * (np.full((8, 1, 1), 1e4, np.float32) if o is ops else 1e4)
    ),
    "small factor": lambda o, y, z: twice(o, y * 1e-12),
    "small constant": lambda o, y, z: twice(
        o, y * (np.full((8, 1, 1), 1e-10, np.float32) if o is ops else 1e-10)
    ),
    "large constant within the weights' range": lambda o, y, z: twice(
        o, y * (np.full((8, 1, 1), 100, np.float32) if o is ops else 100)
    ),
    "small divisor": lambda o, y, z: twice(o, y / 1e-4),
    "reciprocal": lambda o, y, z: twice(o, 1e9 / (o.abs(y) + 500)),
    "large offset": lambda o, y, z: twice(o, y + 1e6) - 5e5,
    "large input": lambda o, y, z: twice(o, y + z),
    "joined to a large input": lambda o, y, z: twice(o, o.cat([y, z], 1)),
    "padded with a large value": lambda o, y, z: twice(o, o.pad(y, (1, 1), value=1e6)),
    "logarithm of a softmax": lambda o, y, z: o.log(o.softmax(y * 0.03, 1)),
    "magnified tail": lambda o, y, z: twice(o, o.sigmoid(-0.002 * o.abs(y) - 20)) * 1e9,
}


class Torch:
    pad = staticmethod(functional.pad)

    def __getattr__(self, name):
        return getattr(torch, name)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_f16_gives_what_f32_does_within_its_rounding(gpu, name):
    y = functional.conv2d(torch.from_numpy(X).double(), torch.from_numpy(WEIGHT).double())
    scale = float(900 / y.abs().max())
    expected = FUNCTIONS[name](Torch(), y * scale, torch.from_numpy(LARGE).double()).numpy()
    program = convolt.compile(
        lambda x, z: FUNCTIONS[name](ops, ops.conv2d(x, WEIGHT * scale), z), gpu, "f16", fallback=False
    )
    np.testing.assert_allclose(program(X, LARGE), expected, rtol=0, atol=5e-3 * np.abs(expected).max())


@pytest.mark.parametrize("factor", [1e-3, np.full((1, 1, 1), 1e-3, np.float32), np.full((8, 1, 1), 1e-3)])
def test_a_small_result_keeps_its_digits_when_it_is_scaled_down(gpu, factor):
    def function(o, x, weight, factor):
        return twice(o, o.conv2d(x, weight) * factor)

    expected = reference(function, X, WEIGHT * 1e-3, factor)
    result = convolt.compile(lambda x: function(ops, x, WEIGHT * 1e-3, factor), gpu, "f16")(X)
    np.testing.assert_allclose(result, expected, rtol=0, atol=2e-3 * np.abs(expected).max())


def test_ordinary_activations_and_operands_of_products_are_still_narrow(gpu):
    def network(x):
        y = ops.relu(ops.conv2d(x, WEIGHT))
        y = ops.max_pool2d(ops.conv2d(y, WEIGHT) * 0.2 + y, 2, 1)
        return ops.conv2d(y * y, WEIGHT)

    lines = convolt.compile(network, gpu, "f16").explain(X).splitlines()[1:-2]
    assert [line.split()[1][:3] for line in lines] == ["f16", "f16", "f16", "f16", "f32"]


@pytest.mark.parametrize(
    "values", [[], [0.0, -0.0], [3, -2], [2, -3], [-5], [1, -np.inf], [1, np.nan], [-np.nan, 1]]
)
def test_the_peak_of_halves_is_that_of_their_values(values):
    halves = np.array(values, np.float16)
    expected = np.nan_to_num(np.abs(np.float64(values)).max(initial=0), nan=np.inf, posinf=np.inf)
    assert HostBytes.owning(halves).peak(F16) == expected
