"""Inputs on which other runtimes have overflowed, lost a NaN or aborted."""

import numpy as np
import pytest
from support.oracle import reference, run
from support.products import assert_quantised_product_repeats

import convolt
from convolt import ops


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_does_not_overflow(approximate, device):
    result = run(lambda x: ops.gelu(x, approximate), [-100, -13.25, 0, 20.625, 100], device=device)
    np.testing.assert_allclose(result, [0, 0, 0, 20.625, 100], rtol=0, atol=1e-6)


def test_exponentials_do_not_overflow(device):
    np.testing.assert_allclose(run(ops.tanh, [-100.0, 100.0], device=device), [-1, 1], atol=1e-6)
    np.testing.assert_allclose(run(ops.sigmoid, [-200.0, 200.0], device=device), [0, 1], atol=1e-6)
    np.testing.assert_allclose(run(ops.silu, [-200.0, 200.0], device=device), [0, 200], atol=1e-6)
    np.testing.assert_allclose(run(ops.softmax, [1000.0, 1000.0], device=device), [0.5, 0.5], atol=1e-6)


@pytest.mark.parametrize("function", [ops.silu, lambda x: ops.gelu(x, "tanh")], ids=["silu", "gelu"])
def test_a_gate_is_shut_or_open_however_large_its_input(function, device):
    sizes = np.float32([200, 1e5, 1e15, 3e38])
    np.testing.assert_array_equal(run(function, [-sizes, sizes], device=device), [0 * sizes, sizes])


def test_a_sigmoid_keeps_its_digits_in_the_tail(device):
    x = np.linspace(-80, 20, 401, dtype=np.float32)
    expected = reference(lambda o, x: o.sigmoid(x), x)
    np.testing.assert_allclose(run(ops.sigmoid, x, device=device), expected, rtol=2e-5)


def test_a_quotient_is_rounded_as_numpy_rounds_it(device):
    """Otherwise `floor(x / y)` and `round(x / y)` can land a step away."""
    random = np.random.default_rng(0)
    y = random.standard_normal(4096, np.float32) * 2.0 ** random.integers(-40, 40, 4096).astype("f")
    near_halves = y * random.integers(-600, 600, 4096).astype("f") / 2
    for x in near_halves, random.permutation(y):
        np.testing.assert_array_equal(run(lambda x, y: x / y, x, y, device=device), x / y)
    np.testing.assert_array_equal(run(lambda y: y / 49, y, device=device), y / np.float32(49))
    np.testing.assert_array_equal(run(lambda y: 49 / y, y, device=device), np.float32(49) / y)


def test_division_keeps_zeros_infinities_and_nan(device):
    values = np.float32([0, -0.0, 3, -3, 1e30, -1e-30, np.inf, -np.inf, np.nan])
    x, y = np.meshgrid(values, values)
    with np.errstate(all="ignore"):
        expected = x / y
    result = run(lambda x, y: x / y, x, y, device=device)
    np.testing.assert_array_equal(result, expected)
    np.testing.assert_array_equal(np.signbit(result[expected == 0]), np.signbit(expected[expected == 0]))


def test_gelu_is_accurate_everywhere(device):
    x = np.linspace(-9, 9, 2001, dtype=np.float32)
    np.testing.assert_allclose(
        run(ops.gelu, x, device=device), reference(lambda o, x: o.gelu(x), x), atol=1e-6
    )


@pytest.mark.parametrize(
    "function",
    [ops.relu, ops.leaky_relu, ops.gelu, ops.silu, ops.sigmoid, ops.tanh, lambda x: ops.clamp(x, 0, 1)],
)
def test_nan_passes_through(function, device):
    assert np.isnan(run(function, [np.nan, 1], device=device)).tolist() == [True, False]


def test_a_pool_window_of_padding_alone_gives_the_lowest_float(device):
    result = run(lambda x: ops.max_pool2d(x, 1, padding=(0, 1)), np.ones((1, 1, 1, 1)), device=device)
    assert result.ravel().tolist() == [np.finfo(np.float32).min, 1, np.finfo(np.float32).min]


def test_causal_convolution(device):
    frames, kernel = np.array([1.0, 2, 3]).reshape(1, 1, 3, 1, 1), np.ones((1, 1, 3, 1, 1))
    result = run(lambda x: ops.conv3d(ops.pad(x, (0, 0, 0, 0, 2, 0)), kernel), frames, device=device)
    assert result.ravel().tolist() == [1, 3, 6]


@pytest.mark.parametrize("image_type", [np.float32, np.float16])
@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
def test_a_patch_layer_of_any_float_type(dtype, image_type, device):
    ones, image = np.ones((2, 3, 14, 14), np.float32), np.ones((1, 3, 28, 28), image_type)
    weight = {"f32": ones, "f16": np.float16(ones), "bf16": convolt.quantize(ones, "bf16")}[dtype]
    result = run(lambda x: ops.conv2d(x, weight, stride=14), image, device=device)
    np.testing.assert_array_equal(result, np.full((1, 2, 2, 2), 588))


def test_a_cast_to_i32_truncates_saturates_and_turns_nan_into_zero(device):
    x = [-1.9, 1.9, 2.0**31 - 128, 2.0**31, np.inf, -(2.0**31), -3e9, -np.inf, np.nan]
    most, least = 2**31 - 1, -(2**31)
    result = run(lambda x: ops.cast(x, "i32"), x, device=device)
    assert result.tolist() == [-1, 1, 2**31 - 128, most, most, least, least, least, 0]


@pytest.mark.parametrize("rows", [1, 7, 1500])
@pytest.mark.parametrize("dtype", ["q8_0", "q5_0"])
def test_products_with_quantised_weights_repeat_exactly(dtype, rows, device):
    assert_quantised_product_repeats(device, dtype, rows, "f32")
