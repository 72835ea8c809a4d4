"""Forces every matrix product variant in the manifest, on ragged tiles, with batches and epilogues."""

import numpy as np
import pytest
from support import nmse, uniform
from support.gpu import forcing, planned, restricted, run_watched, variants

import convolt
from convolt import ops
from convolt.backends.gpu.selectors.matmul import FAMILIES
from convolt.backends.gpu.selectors.rows import DECODED
from convolt.formats.codecs.sampling import random_blocks
from convolt.formats.dtypes import dtype_named
from convolt.runtime.devices import open_device


@pytest.fixture(params=variants(*FAMILIES))
def forced(request, gpu):
    """Runs a function with one variant. Without `map`, no copy can stand in for its own loader."""
    device = forcing(gpu, request.param, [*FAMILIES, "map"])
    if device is None:
        pytest.skip("this device has no matrix units of that size")

    def run(function, *arrays):
        (result,), kernels = run_watched(device, function, *arrays, precision="f16")
        assert {name for name in kernels if not name.startswith("order_fragments")} == {request.param}
        return result

    return run


# The variants that take batches of weights.
unpacked = pytest.mark.parametrize("forced", variants(*set(FAMILIES) - {"matmul_streamed"}), indirect=True)


def halves(*shape, seed=0):
    """Exact in f16, so that all variants must agree."""
    return uniform(*shape, seed=seed, dtype=np.float16)


def weights(name, *shape):
    return convolt.Quantized(random_blocks(np.random.default_rng(0), dtype_named(name), shape), name, shape)


def test_layer_with_an_epilogue(forced):
    x, weight, bias, residual = halves(2, 67, 552), halves(136, 552), uniform(136), uniform(2, 67, 136)
    result = forced(lambda x, r: ops.relu(ops.linear(x, weight, bias)) + r, x, residual)
    assert nmse(result, np.maximum(np.float64(x) @ weight.T + bias, 0) + residual) < 1e-11


@pytest.mark.slow("m8_64x64")
@unpacked
def test_broadcast_batches_with_a_transposed_operand(forced):
    x, other = np.float32(halves(2, 1, 131, 77)), np.float32(halves(3, 77, 133))
    assert nmse(forced(lambda a, b: a @ b, x, other), np.float64(x) @ other) < 1e-11


@pytest.mark.slow("m8_64x64")
@pytest.mark.parametrize("forced", variants("matmul_streamed"), indirect=True)
def test_transposed_operands_are_packed_and_gathered(forced):
    x, matrix = np.float32(halves(2, 77, 131)), np.float32(halves(77, 133))
    result = forced(lambda x: x.permute(0, 2, 1) @ matrix, x)
    assert nmse(result, np.float64(x).transpose(0, 2, 1) @ matrix) < 1e-11


def test_one_matrix_is_streamed_and_only_plain_constants_stay_packed(gpu):
    if not open_device(gpu).capabilities.matrix_size:
        pytest.skip("this device has no matrix units")

    device = restricted(
        gpu, lambda kernel: kernel.family == "matmul_streamed" or kernel.family not in FAMILIES
    )

    def stays_packed(function, *shapes):
        launches = planned(device, function, (2, 256, 128), *shapes, precision="f16")
        (packing,) = (launch for launch in launches if launch.kernel.startswith("order_fragments"))
        return packing.is_setup

    assert stays_packed(lambda x: ops.linear(x, halves(256, 128)))
    assert not stays_packed(lambda x: ops.linear(x, weights("q8_0", 256, 128)))
    assert not stays_packed(ops.linear, (256, 128))
    with pytest.raises(convolt.UnsupportedError):
        stays_packed(lambda x: x @ halves(2, 128, 256))


@pytest.mark.slow("m8_64x64")
def test_quantised_weights(forced):
    x, weight = np.float32(halves(9, 768)), weights("q6_K", 136, 768)
    result = forced(lambda x: ops.linear(x, weight), x)
    assert nmse(result, np.float64(x) @ weight.dequantize().T) < 1e-6  # matrix units round the weights


@pytest.mark.slow("m8_64x64")
def test_many_rows_and_an_infinity_in_the_last_step(forced):
    x, weight = halves(2200, 8), halves(8, 8)
    x[5, 7] = np.inf
    result = forced(lambda x: ops.linear(x, weight), x)
    np.testing.assert_allclose(result, np.float64(x) @ weight.T, atol=1e-6)


@pytest.mark.parametrize("name", ["bf16", *DECODED])
def test_every_type_on_the_least_device(gpu, name):
    device = restricted(gpu, features=frozenset({"int16", "storage16"}), matrix_sizes=frozenset())
    x, weight = uniform(1, 768), weights(name, 11, 768)
    (result,), kernels = run_watched(device, lambda x: ops.linear(x, weight), x)
    assert kernels == {"matmul_vector_1"}
    assert nmse(result, np.float64(x) @ weight.dequantize().T) < 1e-11


def test_more_batch_axes_than_one_launch_takes(gpu):
    x, other = uniform(2, 1, 3, 1, 2, 5, 16), uniform(1, 3, 1, 2, 2, 16, 8)
    (result,), _ = run_watched(gpu, lambda a, b: a @ b, x, other)
    assert nmse(result, np.float64(x) @ other) < 1e-11


def test_a_transposed_constant(gpu):
    x, matrix = uniform(40, 512), uniform(512, 64)
    (result,), kernels = run_watched(gpu, lambda x: x @ matrix, x)
    assert any(name.startswith(FAMILIES) for name in kernels)
    assert nmse(result, np.float64(x) @ matrix) < 1e-11
