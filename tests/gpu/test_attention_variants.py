"""Forces every attention variant in the manifest, on ragged tiles, with masks and with scores that soar."""

import math

import numpy as np
import pytest
from support import nmse, uniform
from support.gpu import forcing, restricted, run_watched, variants
from support.oracle import reference

from convolt import ops
from convolt.backends.gpu.selectors.attention import FAMILIES


@pytest.fixture(params=variants(*FAMILIES))
def check(request, gpu):
    device = forcing(gpu, request.param, FAMILIES)
    if device is None:
        pytest.skip("this device has no matrix units of that size")

    (kernel,) = (each for each in device.kernels if each.name == request.param)

    def run(function, *arrays):
        (result,), kernels = run_watched(device, lambda *t: function(ops, *t), *arrays, precision="f16")
        assert kernels == {request.param}
        assert nmse(result, reference(function, *arrays)) < 1e-6  # matrix units round the weights

    run.small_head = 80 if "LEAST_HEAD" in kernel.parameters else 16
    run.largest_head = kernel.parameters.get("HEAD", 128)
    return run


def halves(*shape, seed=0):
    """Exact in f16, so that all variants must agree."""
    return uniform(*shape, seed=seed, dtype=np.float16)


def attend(o, *operands):
    return o.scaled_dot_product_attention(*operands)


@pytest.mark.slow("m8_8x8-1$")
@pytest.mark.parametrize("sharpness", [1, 16])
def test_heads_cut_from_one_projection(check, sharpness):
    def function(o, x):
        return attend(o, *x.permute(2, 0, 3, 1, 4)).transpose(1, 2).reshape(2, 139, -1)

    x = halves(2, 139, 3, 2, min(72, check.largest_head))
    x[:, :, 0] *= sharpness
    check(function, x)


@pytest.mark.parametrize("check", variants("attention_gemm", "attention_tiled"), indirect=True)
@pytest.mark.parametrize("slope", [0.2, 3, -3])
def test_masks_that_move_the_highest_score(check, slope):
    mask = uniform(3, 49, 101) + np.arange(101, dtype=np.float32) * slope
    mask[:, 5], mask[:, 6, :70], mask[:, 7, 1:] = -np.inf, -np.inf, -np.inf
    mask[:, 8, :40] = np.finfo(np.float32).min
    values = np.float32(halves(2, 3, 101, 37))
    check(attend, halves(2, 3, 49, 12), halves(2, 3, 101, 12), values, mask)


@pytest.mark.parametrize("slope", [0.1, 1, -1])
def test_keys_that_move_the_highest_score(check, slope):
    """With no mask, the steps between the first and the last weigh their products in the fragments."""
    size = check.small_head
    queries, keys = halves(2, 49, size), halves(2, 230, size, seed=1)
    queries[..., 0], keys[..., 0] = math.sqrt(size) * slope, np.arange(230)
    check(attend, queries, keys, halves(2, 230, 32, seed=2))


@pytest.mark.parametrize("check", variants("attention_registers"), indirect=True)
@pytest.mark.parametrize("spare", [8, 0])
def test_scores_to_base_2(check, spare):
    """A spare octet in the heads' fragments holds the references. Some of these are too large for it."""
    size = max(check.small_head, 32) - spare
    queries, keys = halves(2, 49, size), halves(2, 230, size, seed=1)
    queries[..., 0], keys[..., 0] = 0.3, np.arange(230)
    queries[1, :, 0], keys[1, :, 0] = np.linspace(-4000, 4000, 49), np.linspace(1, 60, 230).round()
    queries[1, :, 1:] = 0  # f32 could not add these to such scores exactly

    def function(o, *operands):
        return o.scaled_dot_product_attention(*operands, scale=math.log(2))

    check(function, queries, keys, halves(2, 230, 32, seed=2))


@pytest.mark.slow("m8")
def test_the_largest_head(check):
    size = check.largest_head
    check(attend, halves(5, size) * 16, halves(70, size), halves(70, size, seed=1))


def test_the_least_device(gpu):
    device = restricted(gpu, features=frozenset({"int16", "storage16"}), matrix_sizes=frozenset())
    x = halves(40, 32)
    (result,), kernels = run_watched(device, lambda x: attend(ops, x, x, x), x, precision="f16")
    assert kernels == {"attention_tiled_32"}
    assert nmse(result, reference(attend, x, x, x)) < 1e-11
